"""Run jobs: prepare and check each contender, race them, and keep whatever was measured."""

import gc
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from statistics import fmean
from typing import Any, TypeVar

import torch

import sparsetile
from sparsetile.bench.limits import Work
from sparsetile.bench.results import OURS, Record, Report, Status, one_line
from sparsetile.bench.timing import Effort, Timing, capturable_stream, race, race_loops

T = TypeVar("T")

NEEDS_A_GPU = "needs a CUDA GPU"

Prepare = Callable[[], Callable[..., Any]]
"""Runs a contender once, checks its result, and returns the `timing.Call` or `timing.Loop` to time."""


class CheckFailedError(Exception):
    """A result differs from the reference."""


class NotApplicableError(Exception):
    """A peer has no kernel for this job. The message follows the peer's name."""


@dataclass(frozen=True)
class Trial:
    """One input, and everything that races on it. `peers` are other libraries; `variants` are other calls of ours."""

    work: Work
    ours: Prepare
    peers: Mapping[str, Prepare] = field(default_factory=dict)
    variants: Mapping[str, Prepare] = field(default_factory=dict)
    facts: dict[str, float] = field(default_factory=dict)  # further columns, such as sparsity; `Prepare` may add some


@dataclass(frozen=True)
class Job:
    """One row of a report: the mean of its trials. Each is built when its turn comes, as it holds large tensors."""

    parameters: Record
    trials: Sequence[Callable[[], Trial]]
    dense: Callable[[], Trial] | None = None
    dense_key: Hashable = None  # Jobs with equal keys share one measurement of `dense`.
    overhead: bool = False  # Ours does not replace `dense`, but is a cost to weigh against it.
    loop: int = 0  # If set, the contenders are `timing.Loop`s of this many eager calls, and the host's clock counts.
    more_columns: Callable[[Record], Record] = lambda row: {}


def why_missing(module: str, package: str) -> str | None:
    """Why a peer's `module` cannot be imported, or None. `package` is what to give pip."""
    try:
        with warnings.catch_warnings(action="ignore"):
            import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            return f"is not installed (pip install {package})"
        return f"cannot be imported: {one_line(error)}"
    return None


def check_norm(result: torch.Tensor, want: torch.Tensor, tolerance: float) -> None:
    """Raise `CheckFailedError` if the difference exceeds this share of the norm of `want`."""
    error = float((result.detach().float() - want.detach()).norm() / want.detach().norm())
    if not error <= tolerance:
        raise CheckFailedError(f"the result is off by {error:.2g} of its norm; {tolerance:g} is allowed")


def as_peer(name: str, function: Callable[..., T]) -> Callable[..., T]:
    """A function of PyTorch's operators, "eager" or "compiled"."""
    if name == "eager":
        return function
    torch.compiler.reset()  # Each shape is compiled for itself, and the compiler refuses more than a few.
    return torch.compile(function, fullgraph=True, dynamic=False)


def traced(function: Callable[[], T]) -> tuple[T, str]:
    """The function's result, and the back end of its last operation. Earlier ones only make that one's inputs.

    If the operation's calls or backward passes ran on different back ends, all are named.
    """
    with sparsetile.trace() as calls:
        result = function()
    backends = (call.backend for call in calls if call.operation.startswith(calls[-1].operation))
    return result, "+".join(dict.fromkeys(backends)) or "unknown"


@dataclass(frozen=True)
class _Measurement:
    backend: str
    work: Work
    ours: Timing
    peers: dict[str, Timing]
    variants: dict[str, Timing]
    facts: dict[str, float]


def _out_of_memory(error: Exception) -> bool:
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "can't allocate memory" in str(error)


def failure(error: Exception) -> tuple[Status, str]:
    """The status and the detail of a row that this error ended."""
    if isinstance(error, CheckFailedError):
        return Status.WRONG, str(error)
    return Status.OUT_OF_MEMORY if _out_of_memory(error) else Status.ERROR, one_line(error)


def _prepare_peers(peers: Mapping[str, Prepare], left_out: dict[str, str]) -> dict[str, Callable[..., Any]]:
    calls = {}
    for name, prepare in peers.items():
        if name in left_out:
            continue
        try:
            calls[name] = prepare()
        except NotApplicableError as error:
            left_out[name] = str(error)
        except CheckFailedError as error:
            left_out[name] = f"gave a wrong result: {error}"
        except Exception as error:
            left_out[name] = "ran out of memory" if _out_of_memory(error) else f"failed: {one_line(error)}"
    return calls


def _measure(
    trial: Trial, device: torch.device, effort: Effort, left_out: dict[str, str], host: bool = False, loop: int = 0
) -> _Measurement:
    """Race one trial. A peer that cannot run is entered in `left_out`; a failure of ours is raised."""
    ours, backend = traced(trial.ours)
    variants = {name: prepare() for name, prepare in trial.variants.items()}
    peers = _prepare_peers(trial.peers, left_out)
    contenders = {OURS: ours, **variants, **peers}
    timings = race_loops(contenders, loop, effort) if loop else race(contenders, device, effort, host)
    of_peers, of_variants = ({name: timings[name] for name in names} for names in (peers, variants))
    return _Measurement(backend, trial.work, timings[OURS], of_peers, of_variants, trial.facts)


def _mean_timing(timings: Sequence[Timing]) -> Timing:
    return Timing(
        ms=fmean(t.ms for t in timings),
        host_us=timings[0].host_us,
        graph=all(t.graph for t in timings),
        calls=sum(t.calls for t in timings),
    )


def _mean(parts: Sequence[_Measurement]) -> _Measurement:
    last = parts[-1]  # A peer that dropped out on the way is missing from the last part.
    return replace(
        last,
        work=replace(last.work, flops=fmean(p.work.flops for p in parts), bytes=fmean(p.work.bytes for p in parts)),
        ours=_mean_timing([p.ours for p in parts]),
        peers={name: _mean_timing([p.peers[name] for p in parts]) for name in last.peers},
        variants={name: _mean_timing([p.variants[name] for p in parts]) for name in last.variants},
        facts={name: fmean(p.facts[name] for p in parts) for name in last.facts},
    )


def _own_columns(found: _Measurement, limit_ms: float | None) -> Record:
    """Work that has no limit is not counted either."""
    ms, work = found.ours.ms, found.work
    rates = {"tflops": work.flops / ms / 1e9, "gbps": work.bytes / ms / 1e6, "share_of_limit": (limit_ms or 0) / ms}
    return {
        **found.facts,
        "backend": found.backend,
        "ms": ms,
        **(rates if limit_ms else dict.fromkeys(rates)),
        "host_us": found.ours.host_us,
        "cuda_graph": found.ours.graph,
        "timed_calls": found.ours.calls,
    }


def _dense_columns(found: _Measurement, dense: _Measurement, overhead: bool) -> Record:
    name, timing = min({OURS: dense.ours, **dense.peers}.items(), key=lambda pair: pair[1].ms)
    ms, flops = timing.ms, dense.work.flops
    record: Record = {"dense_kernel": name, "dense_ms": ms, "dense_tflops": flops / ms / 1e9}
    if overhead:
        return record | {"share_of_dense": found.ours.ms / ms}
    return record | {"dense_equivalent_tflops": flops / found.ours.ms / 1e9, "speedup": ms / found.ours.ms}


def _rival_columns(found: _Measurement) -> Record:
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


class _Runner:
    def __init__(self, report: Report, effort: Effort) -> None:
        self.limits, self.device, self.effort = report.limits, report.limits.device, effort
        self.dense: dict[Hashable, tuple[_Measurement, dict[str, str]]] = {}

    def row(self, job: Job) -> Record:
        status, detail, figures = Status.OK, "", {}
        try:
            with nullcontext() if job.loop else capturable_stream(self.device):
                figures = self._figures(job)
        except Exception as error:
            status, detail = failure(error)
        if status != Status.OK:
            gc.collect()  # The traceback's frames hold the failed case's tensors.
        row = {**job.parameters, "status": status.value, "detail": detail, **figures}
        return row | job.more_columns(row)

    def _figures(self, job: Job) -> Record:
        left_out: dict[str, str] = {}
        parts = [  # A call costs the host the same in every trial.
            _measure(build(), self.device, self.effort, left_out, index == 0, job.loop)
            for index, build in enumerate(job.trials)
        ]
        found = _mean(parts)
        figures = _own_columns(found, None if job.loop else self.limits.least_ms(found.work))
        if job.dense:
            if job.dense_key not in self.dense:
                missed: dict[str, str] = {}
                effort = replace(self.effort, min_rounds=max(3, self.effort.min_rounds))  # Many rows rest on it.
                self.dense[job.dense_key] = _measure(job.dense(), self.device, effort, missed), missed
            dense, missed = self.dense[job.dense_key]
            figures |= _dense_columns(found, dense, job.overhead)
            left_out |= {f"dense {name}": reason for name, reason in missed.items()}
        return figures | _rival_columns(found) | {f"{name} left out": reason for name, reason in left_out.items()}


def run(jobs: Sequence[Job], report: Report, effort: Effort, starting: Callable[[Job], None] | None = None) -> None:
    """Add a row to `report` for each job. A `KeyboardInterrupt` ends the run and keeps the finished rows."""
    runner = _Runner(report, effort)
    report.interrupted = True  # until every job has ended
    with suppress(KeyboardInterrupt):
        for job in jobs:
            if starting:
                starting(job)
            report.rows.append(runner.row(job))
        report.interrupted = False
