"""`sparsetile bench softmax`."""

from dataclasses import dataclass
from typing import Annotated

import typer

from sparsetile.cli.bench import _TORCH_NAMES, Dtype
from sparsetile.cli.options import Reporting, listed, option_groups, parse_list

_KINDS = ("padding", "additive", "causal", "unmasked", "backward")


@dataclass
class Scores:
    kinds: Annotated[str | None, listed(f"Any of {', '.join(_KINDS)}. By default, padding, causal and backward.")] = (
        None
    )
    shapes: Annotated[str | None, listed("Batch x heads x queries x keys, such as 32x16x512x512.")] = None
    dtype: Annotated[Dtype, typer.Option(help="The type of the scores.")] = Dtype.fp16
    odd: Annotated[bool, typer.Option("--odd", help="Also run each shape with one key fewer.")] = False


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x")))


def _is_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) == 4 and all(0 < size <= 2**30 for size in shape)


@option_groups
def softmax(scores: Scores, reporting: Reporting) -> None:
    """Scaled and masked softmax, and its backward pass."""
    kinds = parse_list("--kinds", scores.kinds, str, _KINDS.__contains__, f"any of {', '.join(_KINDS)}")
    shapes = parse_list("--shapes", scores.shapes, _shape, _is_shape, "four positive sizes each, such as 2x16x64x64")
    raise typer.Exit(_run(kinds, shapes, scores, reporting))


def _run(kinds: list[str], shapes: list[tuple[int, ...]], scores: Scores, reporting: Reporting) -> int:
    import torch

    from sparsetile.bench import environment
    from sparsetile.bench.limits import Limits
    from sparsetile.bench.results import Report
    from sparsetile.bench.softmax import cases, jobs, peers
    from sparsetile.bench.timing import Effort
    from sparsetile.cli.benchmarking import run_jobs
    from sparsetile.runtime.backends import forced_backend

    forced_backend()  # Refuses a bad SPARSETILE_BACKEND once, and not in every row.
    device = environment.best_device()
    names = None if reporting.peers is None else [name.strip() for name in reporting.peers.split(",")]
    present, absent = peers.find_peers([] if names == ["none"] else names, device)
    versions = environment.describe_environment(device) | environment.installed_versions(*peers.DISTRIBUTIONS)
    report = Report("Softmax", versions, Limits(device), absent, memory_bound=True)
    chosen = cases.build_cases(device, kinds, shapes, getattr(torch, _TORCH_NAMES[scores.dtype]), scores.odd)
    return run_jobs(jobs.make_jobs(chosen, device, present), report, Effort(repeats=reporting.repeats), reporting)
