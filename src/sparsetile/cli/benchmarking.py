"""Carry out a benchmark command: check, run, show, write."""

from collections.abc import Sequence
from typing import Any

import torch

from sparsetile.bench import runner, table
from sparsetile.bench.attention.cases import SUITES, build_cases
from sparsetile.bench.attention.jobs import make_jobs
from sparsetile.bench.attention.peers import DISTRIBUTIONS, Peer, default_families, find_peers
from sparsetile.bench.environment import best_device, describe_environment, installed_versions
from sparsetile.bench.files import Output, check_outputs
from sparsetile.bench.limits import Limits
from sparsetile.bench.results import Report, describe
from sparsetile.bench.timing import Effort
from sparsetile.cli.options import Reporting
from sparsetile.cli.terminal import INTERRUPTED, complain, console
from sparsetile.runtime.backends import forced_backend
from sparsetile.runtime.progress import progress

_SWEEP_BUDGET_MS = 25.0


def _outputs(reporting: Reporting) -> list[Output]:
    paths = {"json": reporting.json, "xlsx": reporting.xlsx, "plot": reporting.plot}
    return [Output(kind, path, reporting.overwrite) for kind, path in paths.items() if path is not None]


def _write(outputs: Sequence[Output], report: Report) -> list[str]:
    """Write every file that can be written, and return what went wrong with the others."""
    problems = []
    for output in outputs:
        try:
            output.write(report)
        except (OSError, ValueError, ImportError) as error:
            problems.append(f"{output} was not written: {error}")
    return problems


def run_jobs(jobs: Sequence[runner.Job], report: Report, effort: Effort, reporting: Reporting) -> int:
    """Run any operation's jobs, and return the exit status."""
    outputs = _outputs(reporting)
    check_outputs(outputs)
    varying = [key for key, value in jobs[0].parameters.items() if any(j.parameters[key] != value for j in jobs)]
    with progress(len(jobs)) as starting:
        runner.run(jobs, report, effort, lambda job: starting(describe(job.parameters, varying)))
    problems = []
    if report.rows:  # Files come first: a closed pipe must not lose them.
        problems = _write(outputs, report)
        table.show(report, console())
    if report.interrupted:
        problems.append(f"interrupted after {len(report.rows)} of {len(jobs)} cases")
    elif report.failed():
        problems.append("not every case ran and passed its check")
    for problem in problems:
        complain(problem)
    return INTERRUPTED if report.interrupted else 1 if problems else 0


def attention_report(suite: str, device: torch.device, reporting: Reporting) -> tuple[Report, list[Peer]]:
    """An empty report for a suite, and the attention peers that are here to race in it."""
    forced_backend()  # Refuses a bad SPARSETILE_BACKEND once, and not in every row.
    sparse = SUITES[suite].sparsities is not None
    families: Sequence[str] = default_families(device, sparse)
    if reporting.peers is not None:
        families = [] if reporting.peers == "none" else [name.strip() for name in reporting.peers.split(",")]
    peers, absent = find_peers(families, device, sparse)
    environment = describe_environment(device) | installed_versions(*DISTRIBUTIONS)
    return Report(SUITES[suite].title, environment, Limits(device), absent, memory_bound=suite == "decode"), peers


def run_attention(suite: str, keywords: dict[str, Any], variants: Sequence[str], reporting: Reporting) -> int:
    device = best_device()
    cases = build_cases(suite, device, **keywords)
    for case in cases if "drop-in" in variants else ():
        case.check_drop_in()
    report, peers = attention_report(suite, device, reporting)
    # A sweep's row is a mean over masks, each of which is a round of its own.
    effort = Effort(_SWEEP_BUDGET_MS, 1, reporting.repeats) if suite == "sweep" else Effort(repeats=reporting.repeats)
    return run_jobs(make_jobs(cases, device, peers, variants), report, effort, reporting)
