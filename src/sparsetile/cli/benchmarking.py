"""What every benchmark command returns, and how it is carried out: check, run, show, write."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from sparsetile.bench import runner, text
from sparsetile.bench.files import Output, check_outputs
from sparsetile.bench.results import Report, Survey, best_device, describe, varying
from sparsetile.bench.timing import Effort
from sparsetile.cli.options import Recording
from sparsetile.cli.terminal import INTERRUPTED, complain, console, signals_held
from sparsetile.runtime.backends import forced_backend
from sparsetile.runtime.progress import progress


def bench_device() -> torch.device:
    forced_backend()  # Refuses a bad SPARSETILE_BACKEND once, and not in every row.
    return best_device()


@dataclass
class Benchmark:
    """Jobs that have not run yet, and the empty report that they will fill."""

    jobs: Sequence[runner.Job]
    report: Report
    reporting: Recording
    effort: Effort = Effort()  # noqa: RUF009  # It is frozen.
    remarks: Callable[[Report], list[str]] = lambda report: []  # what the operation has to say of its rows

    def run(self) -> None:
        jobs, effort = self.jobs, replace(self.effort, repeats=self.reporting.repeats or self.effort.repeats)
        keys = varying([job.parameters for job in jobs])
        with progress(len(jobs)) as starting:
            runner.run(jobs, self.report, effort, lambda job: starting(describe(job.parameters, keys)))

    def problem(self) -> str:
        """Why the run was no success, or ""."""
        if self.report.interrupted:
            return f"interrupted after {len(self.report.rows)} of {len(self.jobs)} cases"
        return "not every case ran and passed its check" if self.report.failed() else ""

    def show(self) -> None:
        if self.report.rows:
            text.show(self.report, console())
        for line in self.remarks(self.report):
            print(line)


def write(outputs: Sequence[Output], results: Report | Survey) -> list[str]:
    """Write every file that can be written, and return what went wrong with the others."""
    problems = []
    for output in outputs:
        try:
            output.write(results)
        except (OSError, ValueError, ImportError) as error:
            problems.append(f"{output} was not written: {error}")
    return problems


def exit_status(problems: Sequence[str], interrupted: bool) -> int:
    for problem in filter(None, problems):
        complain(problem)
    return INTERRUPTED if interrupted else 1 if any(problems) else 0


def outputs_of(reporting: Recording) -> list[Output]:
    paths = {"json": reporting.json, "xlsx": reporting.xlsx, "plot": reporting.plot}
    return [Output(kind, path, reporting.overwrite) for kind, path in paths.items() if path is not None]


def carry_out(benchmark: Benchmark) -> int:
    outputs, report = outputs_of(benchmark.reporting), benchmark.report
    check_outputs(outputs)
    try:
        benchmark.run()
    finally:  # Files come first: a closed pipe or terminal must not lose them.
        with signals_held():
            problems = write(outputs, report) if report.rows else []
    benchmark.show()
    return exit_status([*problems, benchmark.problem()], report.interrupted)
