"""What every benchmark command returns, and how it is carried out: check, run, show, write."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from sparsetile.bench import runner
from sparsetile.bench.environment import best_device
from sparsetile.bench.files import Output, check_outputs
from sparsetile.bench.results import Report, describe
from sparsetile.bench.survey import Survey
from sparsetile.bench.timing import Effort
from sparsetile.cli.options import Reporting
from sparsetile.cli.terminal import INTERRUPTED, complain, console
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
    reporting: Reporting
    effort: Effort = Effort()  # noqa: RUF009  # It is frozen.
    remarks: Callable[[Report], list[str]] = lambda report: []  # what the operation has to say of its rows

    def run(self) -> None:
        jobs, effort = self.jobs, replace(self.effort, repeats=self.reporting.repeats or self.effort.repeats)
        varying = [key for key, value in jobs[0].parameters.items() if any(j.parameters[key] != value for j in jobs)]
        with progress(len(jobs)) as starting:
            runner.run(jobs, self.report, effort, lambda job: starting(describe(job.parameters, varying)))

    def problem(self) -> str:
        """Why the run was no success, or ""."""
        if self.report.interrupted:
            return f"interrupted after {len(self.report.rows)} of {len(self.jobs)} cases"
        return "not every case ran and passed its check" if self.report.failed() else ""

    def show(self) -> None:
        from sparsetile.bench import table

        if self.report.rows:
            table.show(self.report, console())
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


def carry_out(benchmark: Benchmark) -> int:
    reporting, report = benchmark.reporting, benchmark.report
    paths = {"json": reporting.json, "xlsx": reporting.xlsx, "plot": reporting.plot}
    outputs = [Output(kind, path, reporting.overwrite) for kind, path in paths.items() if path is not None]
    check_outputs(outputs)
    benchmark.run()
    problems = write(outputs, report) if report.rows else []  # Files come first: a closed pipe must not lose them.
    benchmark.show()
    return exit_status([*problems, benchmark.problem()], report.interrupted)
