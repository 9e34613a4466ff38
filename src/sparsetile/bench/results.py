"""What a benchmark found, and on which machine. A row is the flat record that the JSON holds."""

import itertools
import os
import platform
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from importlib import metadata
from typing import Any, NamedTuple, Self

import torch

import sparsetile
from sparsetile.bench.limits import Limits

OURS = "sparsetile"
IN_16_BITS = "16-bit"
"""The variant that races beside 8-bit attention: our own kernel, on the same inputs."""
BUILDING = "building"
"""The variant that builds its mask in every call."""
FORMAT_VERSION = 1
_SETTINGS = ("SPARSETILE_ATTENTION_PRECISION", "SPARSETILE_BACKEND", "SPARSETILE_CHECK")

Record = dict[str, Any]
"""A case's parameters, then its `status`, then its figures. docs/benchmarks.md lists the keys."""


class Status(StrEnum):
    OK = "ok"
    OUT_OF_MEMORY = "out of memory"
    WRONG = "wrong result"
    ERROR = "error"


class Ratio(NamedTuple):
    cases: int
    geometric_mean: float
    minimum: float
    maximum: float


def one_line(error: BaseException, limit: int = 240) -> str:
    """The error's type and the start of its message."""
    text = " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")
    return text if len(text) <= limit else text[: limit - 3] + "..."


def parameters(row: Record) -> Record:
    return dict(itertools.takewhile(lambda pair: pair[0] != "status", row.items()))


def left_out(row: Record) -> dict[str, str]:
    """Why each contender that has no time in this row has none."""
    return {key.removesuffix(" left out"): reason for key, reason in row.items() if key.endswith(" left out")}


def varying(cases: Sequence[Record]) -> list[str]:
    """The keys whose values are not the same in every case."""
    keys = dict.fromkeys(key for case in cases for key in case)
    return [key for key in keys if any(case.get(key) != cases[0].get(key) for case in cases)]


def describe(case: Record, keys: Sequence[str] = ()) -> str:
    """Parameters as a phrase, such as "batch 8, float16, causal": those in `keys`, or else all that are on."""

    def phrase(key: str, value: object) -> str:
        label = key.replace("_", " ")
        if isinstance(value, bool):
            return label if value else f"not {label}"
        return str(value) if key in ("dtype", "pass", "call", "case") else f"{label} {value}"

    keys = keys or [key for key, value in case.items() if not (value is None or value is False)]
    return ", ".join(phrase(key, case.get(key)) for key in keys)


@dataclass
class Report:
    """One benchmark's rows."""

    title: str
    environment: dict[str, str]
    limits: Limits
    absent: dict[str, str] = field(default_factory=dict)  # peer: why it is not here
    rows: list[Record] = field(default_factory=list)
    interrupted: bool = False

    @classmethod
    def empty(
        cls, title: str, device: torch.device, distributions: Sequence[str] = (), absent: dict[str, str] | None = None
    ) -> Self:
        """For a run on `device`. It records the versions of those of the peers' `distributions` that are installed."""
        environment = describe_environment(device) | installed_versions(*distributions)
        return cls(title, environment, Limits(device), absent or {})

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        """A report that was written earlier, to show again."""
        limits = Limits(torch.device("meta"), **document["limits"])
        absent, rows = document["absent_peers"], document["rows"]
        return cls(document["title"], document["environment"], limits, absent, rows, document["interrupted"])

    def document(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "title": self.title,
            "interrupted": self.interrupted,
            "environment": self.environment,
            "limits": {"copy_gbps": self.limits.copy_gbps, "matmul_tflops": self.limits.matmul_tflops},
            "absent_peers": self.absent,
            "time_over_ours": {name: ratio._asdict() for name, ratio in self.ratios().items()},
            "rows": self.rows,
        }

    def measured(self) -> list[Record]:
        """The rows that have a time."""
        return [row for row in self.rows if row["status"] == Status.OK]

    def _names_with(self, suffix: str) -> list[str]:
        keys = dict.fromkeys(key for row in self.rows for key in row)
        return [key.removesuffix(suffix) for key in keys if key.endswith(suffix)]

    def peers(self) -> list[str]:
        """The other libraries that raced."""
        return [name for name in self._names_with(" ms") if name not in self.variants()]

    def variants(self) -> list[str]:
        """The other ways to call ours that raced."""
        return self._names_with(" extra share")

    def varying_parameters(self) -> list[str]:
        return varying([parameters(row) for row in self.rows])

    def shared_parameters(self) -> Record:
        first, others = parameters(self.rows[0]) if self.rows else {}, self.varying_parameters()
        return {key: value for key, value in first.items() if key not in others}

    def ratios(self) -> dict[str, Ratio]:
        """Each rival's time over ours, across the cases that it ran."""
        ratios = {}
        for name in ("fastest peer", *self.peers(), *self.variants()):
            if values := [row[key] for row in self.rows if (key := f"{name} over ours") in row]:
                ratios[name] = Ratio(len(values), statistics.geometric_mean(values), min(values), max(values))
        return ratios

    def failed(self) -> bool:
        """Whether ours was wrong or raised, or nothing could be measured."""
        return any(row["status"] in (Status.WRONG, Status.ERROR) for row in self.rows) or not self.measured()


@dataclass(eq=False)
class Section:
    name: str
    title: str
    commands: list[str]  # those that measure the same cases alone
    report: Report | None = None
    remarks: list[str] = field(default_factory=list)
    problem: str = ""  # why the report is missing, incomplete or holds a failure


@dataclass
class Survey:
    """What several benchmarks found on one machine."""

    machine: dict[str, str]
    sections: list[Section]
    started: str = field(default_factory=lambda: datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"))

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        parts = (s | {"report": s["report"] and Report.from_document(s["report"])} for s in document["sections"])
        return cls(document["environment"], [Section(**part) for part in parts], document["started"])

    def document(self) -> dict[str, Any]:
        sections = [vars(s) | {"report": s.report.document() if s.report else None} for s in self.sections]
        return {
            "format_version": FORMAT_VERSION,
            "started": self.started,
            "environment": self.environment(),
            "sections": sections,
        }

    def reports(self) -> Iterable[Report]:
        return (section.report for section in self.sections if section.report)

    def has_rows(self) -> bool:
        return any(report.rows for report in self.reports())

    def environment(self) -> dict[str, str]:
        """The machine, and the versions that any section used."""
        return self.machine | dict(pair for report in self.reports() for pair in report.environment.items())


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"CPU ({platform.machine()}, {threads} thread{'s' if threads > 1 else ''})"


def describe_machine(device: torch.device) -> dict[str, str]:
    """The GPU, and the settings that change what a benchmark runs."""
    found = {"device": device_name(device)}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        found["card"] = (
            f"sm{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs, "
            f"{gpu.total_memory / 2**30:.0f} GiB, {gpu.L2_cache_size / 2**20:.0f} MiB of L2 cache"
        )
    return found | {name: os.environ[name] for name in _SETTINGS if os.environ.get(name)}


def installed_versions(*distributions: str) -> dict[str, str]:
    """The versions of those distributions that are installed."""
    versions = {}
    for name in distributions:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions


def describe_environment(device: torch.device) -> dict[str, str]:
    found = {
        "device": device_name(device),
        "sparsetile": sparsetile.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **installed_versions("triton"),
    }
    if device.type == "cuda":
        found |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
    return found
