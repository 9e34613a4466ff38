"""What a benchmark found."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Self

import torch

from sparsetile.bench.environment import describe_environment, installed_versions
from sparsetile.bench.limits import Limits, Work
from sparsetile.bench.timing import Timing

OURS = "sparsetile"
FORMAT_VERSION = 1

Value = str | int | float | bool | None
Record = dict[str, Value]


class Status(StrEnum):
    OK = "ok"
    OUT_OF_MEMORY = "out of memory"
    WRONG = "wrong result"
    ERROR = "error"


@dataclass(frozen=True)
class Measurement:
    """One race. `peers` are other libraries; `variants` are other ways to call ours."""

    backend: str
    work: Work
    ours: Timing
    peers: dict[str, Timing]
    variants: dict[str, Timing]
    facts: dict[str, float]

    def fastest(self) -> tuple[str, float]:
        return min(((name, t.ms) for name, t in {OURS: self.ours, **self.peers}.items()), key=lambda pair: pair[1])


@dataclass
class Row:
    """One case. With several inputs, such as masks, its figures are their means."""

    parameters: Record
    status: Status = Status.OK
    detail: str = ""
    measurement: Measurement | None = None
    dense: Measurement | None = None
    limit_ms: float = 0.0
    left_out: dict[str, str] = field(default_factory=dict)  # contender: why it has no time
    overhead: bool = False  # as in `runner.Job`

    def record(self) -> Record:
        """The row as flat columns, which the table, the chart and the files share."""
        record: Record = {**self.parameters, "status": self.status.value, "detail": self.detail}
        if self.measurement:
            record |= _own_columns(self.measurement, self.limit_ms)
            record |= _dense_columns(self.measurement, self.dense, self.overhead) if self.dense else {}
            record |= _rival_columns(self.measurement)
        return record | {f"{name} left out": reason for name, reason in self.left_out.items()}


def _own_columns(found: Measurement, limit_ms: float) -> Record:
    ms = found.ours.ms
    return {
        **found.facts,
        "backend": found.backend,
        "ms": ms,
        "tflops": found.work.flops / ms / 1e9,
        "gbps": found.work.bytes / ms / 1e6,
        "share_of_limit": limit_ms / ms,
        "host_us": found.ours.host_us,
        "cuda_graph": found.ours.graph,
        "timed_calls": found.ours.calls,
    }


def _dense_columns(found: Measurement, dense: Measurement, overhead: bool) -> Record:
    name, ms = dense.fastest()
    record: Record = {"dense_kernel": name, "dense_ms": ms, "dense_tflops": dense.work.flops / ms / 1e9}
    if overhead:
        return record | {"share_of_dense": found.ours.ms / ms}
    return record | {"dense_equivalent_tflops": dense.work.flops / found.ours.ms / 1e9, "speedup": ms / found.ours.ms}


def _rival_columns(found: Measurement) -> Record:
    record: Record = {}
    for name, timing in (found.peers | found.variants).items():
        record |= {f"{name} ms": timing.ms, f"{name} host_us": timing.host_us}
        record[f"{name} over ours"] = timing.ms / found.ours.ms
    for name, timing in found.variants.items():
        record[f"{name} extra share"] = 1 - found.ours.ms / timing.ms
    if found.peers:
        best = min(found.peers, key=lambda name: found.peers[name].ms)
        record |= {"fastest_peer": best, "fastest peer over ours": record[f"{best} over ours"]}
    return record


class Ratio(NamedTuple):
    cases: int
    geometric_mean: float
    minimum: float
    maximum: float


def _in_order(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


@dataclass
class Report:
    title: str
    environment: dict[str, str]
    limits: Limits
    absent: dict[str, str] = field(default_factory=dict)  # peer: why it is not here
    memory_bound: bool = False  # Show GB/s where TFLOP/s would say little.
    rows: list[Row] = field(default_factory=list)
    interrupted: bool = False

    @classmethod
    def empty(
        cls,
        title: str,
        device: torch.device,
        distributions: Sequence[str] = (),
        absent: dict[str, str] | None = None,
        memory_bound: bool = False,
    ) -> Self:
        """For a run on `device`. It records the versions of those of the peers' `distributions` that are installed."""
        environment = describe_environment(device) | installed_versions(*distributions)
        return cls(title, environment, Limits(device), absent or {}, memory_bound)

    def records(self) -> list[Record]:
        return [row.record() for row in self.rows]

    def measured(self) -> list[Record]:
        """The records of the rows that have a time."""
        return [record for record in self.records() if record["status"] == Status.OK]

    def peers(self) -> list[str]:
        return _in_order(name for row in self.rows if row.measurement for name in row.measurement.peers)

    def variants(self) -> list[str]:
        return _in_order(name for row in self.rows if row.measurement for name in row.measurement.variants)

    def shared_parameters(self) -> Record:
        """The parameters that are the same in every row."""
        first = self.rows[0].parameters if self.rows else {}
        return {key: value for key, value in first.items() if all(r.parameters.get(key) == value for r in self.rows)}

    def varying_parameters(self) -> list[str]:
        shared = self.shared_parameters()
        return _in_order(key for row in self.rows for key in row.parameters if key not in shared)

    def ratios(self) -> dict[str, Ratio]:
        """Each rival's time over ours, across the cases that it ran."""
        records, ratios = self.records(), {}
        for name in ("fastest peer", *self.peers(), *self.variants()):
            values = [value for r in records if isinstance(value := r.get(f"{name} over ours"), float)]
            if values:
                ratios[name] = Ratio(len(values), statistics.geometric_mean(values), min(values), max(values))
        return ratios

    def failed(self) -> bool:
        """Whether ours was wrong or raised, or nothing could be measured."""
        statuses = {row.status for row in self.rows}
        return bool(statuses & {Status.WRONG, Status.ERROR}) or Status.OK not in statuses

    def document(self) -> dict[str, object]:
        return {
            "format_version": FORMAT_VERSION,
            "title": self.title,
            "interrupted": self.interrupted,
            "environment": self.environment,
            "limits": {"copy_gbps": self.limits.copy_gbps, "matmul_tflops": self.limits.matmul_tflops},
            "absent_peers": self.absent,
            "time_over_ours": {name: ratio._asdict() for name, ratio in self.ratios().items()},
            "rows": self.records(),
        }


def describe(parameters: Record, keys: Sequence[str] = ()) -> str:
    """Parameters as a phrase, such as "batch 8, float16, causal": those in `keys`, or else all that are on."""

    def phrase(key: str, value: Value) -> str:
        label = key.replace("_", " ")
        if isinstance(value, bool):
            return label if value else f"not {label}"
        return str(value) if key in ("dtype", "pass") else f"{label} {value}"

    keys = keys or [key for key, value in parameters.items() if not (value is None or value is False)]
    return ", ".join(phrase(key, parameters.get(key)) for key in keys)
