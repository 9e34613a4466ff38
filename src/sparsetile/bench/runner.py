"""Run jobs: prepare and check each contender, race them, and keep whatever was measured."""

import gc
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import torch

from sparsetile.bench.errors import one_line
from sparsetile.bench.limits import Work
from sparsetile.bench.results import OURS, Measurement, Record, Report, Row, Status
from sparsetile.bench.timing import Call, Effort, Timing, capturable_stream, race

Prepare = Callable[[], Call]
"""Runs a contender once, checks its result, and returns the call to time."""


class CheckFailedError(Exception):
    """A result differs from the reference."""


class NotApplicableError(Exception):
    """A peer has no kernel for this job. The message follows the peer's name."""


@dataclass(frozen=True)
class Trial:
    """One input, and everything that races on it."""

    backend: str
    work: Work
    ours: Prepare
    peers: Mapping[str, Prepare] = field(default_factory=dict)
    variants: Mapping[str, Prepare] = field(default_factory=dict)
    facts: dict[str, float] = field(default_factory=dict)  # further columns, such as the real sparsity


@dataclass(frozen=True)
class Job:
    """One row of a report. Trials are built when their turn comes, because they hold large tensors."""

    parameters: Record
    trials: Sequence[Callable[[], Trial]]
    dense: Callable[[], Trial] | None = None
    dense_key: Hashable = None  # Jobs with equal keys share one measurement of `dense`.
    overhead: bool = False  # Ours does not replace `dense`, but is a cost to weigh against it.


def _out_of_memory(error: Exception) -> bool:
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "can't allocate memory" in str(error)


def _prepare_peers(peers: Mapping[str, Prepare], left_out: dict[str, str]) -> dict[str, Call]:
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
    trial: Trial, device: torch.device, effort: Effort, left_out: dict[str, str], host: bool = False
) -> Measurement:
    """Race one trial. A peer that cannot run is entered in `left_out`; a failure of ours is raised."""
    ours = trial.ours()
    variants = {name: prepare() for name, prepare in trial.variants.items()}
    peers = _prepare_peers(trial.peers, left_out)
    timings = race({OURS: ours, **variants, **peers}, device, effort, host)
    return Measurement(
        backend=trial.backend,
        work=trial.work,
        ours=timings[OURS],
        peers={name: timings[name] for name in peers},
        variants={name: timings[name] for name in variants},
        facts=trial.facts,
    )


def _mean_timing(timings: Sequence[Timing]) -> Timing:
    return Timing(
        ms=fmean(t.ms for t in timings),
        host_us=timings[0].host_us,
        graph=all(t.graph for t in timings),
        calls=sum(t.calls for t in timings),
    )


def _mean(parts: Sequence[Measurement]) -> Measurement:
    last = parts[-1]  # A peer that dropped out on the way is missing from the last part.
    return replace(
        last,
        work=replace(last.work, flops=fmean(p.work.flops for p in parts), bytes=fmean(p.work.bytes for p in parts)),
        ours=_mean_timing([p.ours for p in parts]),
        peers={name: _mean_timing([p.peers[name] for p in parts]) for name in last.peers},
        variants={name: _mean_timing([p.variants[name] for p in parts]) for name in last.variants},
        facts={name: fmean(p.facts[name] for p in parts) for name in last.facts},
    )


class _Runner:
    def __init__(self, report: Report, effort: Effort) -> None:
        self.limits, self.device, self.effort = report.limits, report.limits.device, effort
        self.dense: dict[Hashable, tuple[Measurement, dict[str, str]]] = {}

    def row(self, job: Job) -> Row:
        try:
            with capturable_stream(self.device):
                return self._measured_row(job)
        except CheckFailedError as error:
            row = Row(job.parameters, Status.WRONG, str(error))
        except Exception as error:
            row = Row(job.parameters, Status.OUT_OF_MEMORY if _out_of_memory(error) else Status.ERROR, one_line(error))
        gc.collect()  # The traceback's frames hold the failed case's tensors.
        return row

    def _measured_row(self, job: Job) -> Row:
        row = Row(job.parameters, overhead=job.overhead)
        parts = [  # A call costs the host the same in every trial.
            _measure(build(), self.device, self.effort, row.left_out, host=index == 0)
            for index, build in enumerate(job.trials)
        ]
        row.measurement = _mean(parts)
        row.limit_ms = self.limits.least_ms(row.measurement.work)
        if job.dense:
            if job.dense_key not in self.dense:
                left_out: dict[str, str] = {}
                effort = replace(self.effort, min_rounds=max(3, self.effort.min_rounds))  # Many rows rest on it.
                self.dense[job.dense_key] = _measure(job.dense(), self.device, effort, left_out), left_out
            row.dense, left_out = self.dense[job.dense_key]
            row.left_out |= {f"dense {name}": reason for name, reason in left_out.items()}
        return row


def run(jobs: Sequence[Job], report: Report, effort: Effort, starting: Callable[[Job], None] | None = None) -> None:
    """Add a row to `report` for each job. Ctrl-C ends the run and keeps the finished rows."""
    runner = _Runner(report, effort)
    try:
        for job in jobs:
            if starting:
                starting(job)
            report.rows.append(runner.row(job))
    except KeyboardInterrupt:
        report.interrupted = True
