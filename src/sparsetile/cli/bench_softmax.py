"""`sparsetile bench softmax`."""

from dataclasses import dataclass
from typing import Annotated

import typer

from sparsetile.bench.results import Report
from sparsetile.cli.benchmarking import Benchmark, bench_device
from sparsetile.cli.options import Dtype, Reporting, listed, option_groups, parse_list, torch_dtype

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
def softmax(scores: Scores, reporting: Reporting) -> Benchmark:
    """Scaled and masked softmax, and its backward pass."""
    from sparsetile.bench.softmax import cases, jobs, peers

    kinds = parse_list("--kinds", scores.kinds, str, _KINDS.__contains__, f"any of {', '.join(_KINDS)}")
    shapes = parse_list("--shapes", scores.shapes, _shape, _is_shape, "four positive sizes each, such as 2x16x64x64")
    device = bench_device()
    present, absent = peers.find_peers(reporting.peer_names(), device)
    report = Report.empty("Softmax", device, peers.DISTRIBUTIONS, absent, memory_bound=True)
    chosen = cases.build_cases(device, kinds, shapes, torch_dtype(scores.dtype), scores.odd)
    return Benchmark(jobs.make_jobs(chosen, device, present), report, reporting)
