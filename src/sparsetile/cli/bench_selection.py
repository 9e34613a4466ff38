"""`sparsetile bench select-blocks`."""

import itertools
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from sparsetile.cli.bench_attention import Sizes, attention_report, parse_block_sizes
from sparsetile.cli.benchmarking import Benchmark, bench_device
from sparsetile.cli.options import Reporting, listed, option_groups, parse_choices, parse_list

_METHODS = ("pooled", "antidiagonal")


@dataclass
class Estimators:
    methods: Annotated[str | None, listed("Any of pooled and antidiagonal. By default, both.")] = None
    strides: Annotated[str | None, listed("Of the antidiagonal estimator: 8, 16 or both. By default, 16.")] = None
    block_size: Annotated[str | None, listed("Tokens on a block's side. By default, 128.")] = None
    top_p: Annotated[float | None, typer.Option(help="The share of a row's mass to keep. By default, 0.9.")] = None
    top_k: Annotated[int | None, typer.Option(min=1, help="Blocks to keep in a row; with --top-p, a cap.")] = None
    causal: Annotated[bool, typer.Option("--causal/--no-causal", help="Hide later keys.")] = True

    def settings(self) -> list[tuple[Any, ...]]:
        """Each row's method, stride, block size, top-p and top-k."""
        methods = parse_choices("--methods", self.methods, _METHODS)
        strides = parse_list("--strides", self.strides, int, lambda stride: stride in (8, 16), "8 or 16")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"--top-p takes a number above 0 and at most 1, got {self.top_p}")
        top_p = self.top_p or (None if self.top_k else 0.9)
        return [
            (method, stride, block, top_p, self.top_k)
            for block, method in itertools.product(parse_block_sizes(self.block_size) or [128], methods or _METHODS)
            for stride in ((None,) if method == "pooled" else strides or (16,))
        ]


@option_groups
def select_blocks(estimators: Estimators, sizes: Sizes, reporting: Reporting) -> Benchmark:
    """Block selection, as a share of dense attention's time."""
    from sparsetile.bench.attention.cases import build_cases
    from sparsetile.bench.selection.cases import Selection
    from sparsetile.bench.selection.jobs import make_jobs

    settings, device = estimators.settings(), bench_device()
    cases = build_cases("selection", device, causal=estimators.causal, **sizes.keywords())
    selections = [Selection(case, *setting) for case in cases for setting in settings]
    report, peers = attention_report("selection", device, reporting)
    return Benchmark(make_jobs(selections, device, peers), report, reporting)
