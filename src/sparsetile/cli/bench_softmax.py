"""`sparsetile bench softmax`."""

from dataclasses import dataclass
from typing import Annotated

import typer

from sparsetile.bench.results import Report
from sparsetile.cli.benchmarking import Benchmark, bench_device
from sparsetile.cli.options import Dtype, Reporting, listed, option_groups, parse_choices, parse_shapes, torch_dtype

_KINDS = ("padding", "additive", "causal", "unmasked", "backward")


@dataclass
class Scores:
    kinds: Annotated[str | None, listed(f"Any of {', '.join(_KINDS)}. By default, padding, causal and backward.")] = (
        None
    )
    shapes: Annotated[str | None, listed("BATCHxHEADSxQUERIESxKEYS, such as 32x16x512x512.")] = None
    dtype: Annotated[Dtype, typer.Option(help="The type of the scores.")] = Dtype.fp16
    odd: Annotated[bool, typer.Option("--odd", help="Also run each shape with one key fewer.")] = False


@option_groups
def softmax(scores: Scores, reporting: Reporting) -> Benchmark:
    """Scaled and masked softmax, and its backward pass."""
    from sparsetile.bench.softmax.cases import build_cases
    from sparsetile.bench.softmax.jobs import make_jobs
    from sparsetile.bench.softmax.peers import DISTRIBUTIONS, FAMILIES, default_families, find_peers

    kinds = parse_choices("--kinds", scores.kinds, _KINDS)
    shapes = parse_shapes("--shapes", scores.shapes, "BATCH", "HEADS", "QUERIES", "KEYS")
    device = bench_device()
    cases = build_cases(device, kinds, shapes, torch_dtype(scores.dtype), scores.odd)
    peers, absent = find_peers(reporting.families(FAMILIES, default_families(device)), device)
    report = Report.empty("Softmax", device, DISTRIBUTIONS, absent, memory_bound=True)
    return Benchmark(make_jobs(cases, device, peers), report, reporting)
