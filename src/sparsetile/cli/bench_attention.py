"""`sparsetile bench block-sparse`, `attention` and `decode`. Options that are not given take the suite's values."""

from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import torch
import typer

from sparsetile.bench.results import Report
from sparsetile.bench.timing import Effort
from sparsetile.cli.benchmarking import Benchmark, bench_device
from sparsetile.cli.options import Dtype, Reporting, listed, option_groups, parse_list, parse_sizes, torch_dtype

if TYPE_CHECKING:
    from sparsetile.bench.attention.peers import Peer

_SWEEP_EFFORT = Effort(budget_ms=25.0, min_rounds=1)  # A row is a mean over masks, each of which is a round of its own.


class Precision(StrEnum):
    ieee = "ieee"
    tf32 = "tf32"
    fp16 = "fp16"
    bf16 = "bf16"


class SparseSuite(StrEnum):
    core = "core"
    video = "video"


@dataclass
class Sizes:
    lengths: Annotated[str | None, listed("Tokens in each sequence, such as 4096,16384.")] = None
    batch: Annotated[int | None, typer.Option(min=1, help="Sequences in a call.")] = None
    heads: Annotated[int | None, typer.Option(min=1, help="Query heads.")] = None
    kv_heads: Annotated[int | None, typer.Option(min=1, help="Key and value heads.")] = None
    head_dim: Annotated[str | None, listed("Channels in a head, such as 64,128.")] = None
    dtype: Annotated[Dtype | None, typer.Option(help="The type of q, k and v.")] = None

    def keywords(self) -> dict[str, Any]:
        return {
            "lengths": parse_sizes("--lengths", self.lengths),
            "head_dims": parse_list("--head-dim", self.head_dim, int, lambda n: 0 < n <= 256, "integers from 1 to 256"),
            "batch": self.batch,
            "heads": self.heads,
            "kv_heads": self.kv_heads,
            "dtype": self.dtype and torch_dtype(self.dtype),
        }


@dataclass
class Shape(Sizes):
    precision: Annotated[Precision | None, typer.Option(help="The operand type of our inner products.")] = None

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | {"precision": self.precision and self.precision.value}


@dataclass
class Training:
    causal: Annotated[bool | None, typer.Option("--causal/--no-causal", help="Hide later keys.")] = None
    backward: Annotated[bool, typer.Option("--backward", help="Time the backward pass.")] = False
    forward_backward: Annotated[bool, typer.Option("--forward-backward", help="Time both passes together.")] = False
    dropout: Annotated[float, typer.Option(help="The probability of dropping a weight.")] = 0.0
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Also race our deterministic backward pass. Implies --backward.")
    ] = False

    def keywords(self) -> dict[str, Any]:
        if self.backward and self.forward_backward:
            raise ValueError("choose one of --backward and --forward-backward")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"--dropout must be at least 0 and below 1, got {self.dropout}")
        alone = "backward" if self.backward or self.deterministic else "forward"
        passes = "forward+backward" if self.forward_backward else alone
        return {"causal": self.causal, "dropout": self.dropout, "passes": passes}

    def variants(self) -> list[str]:
        return ["deterministic"] if self.deterministic else []


def _is_block_size(size: int) -> bool:
    return size in (16, 32) or (size > 0 and size % 64 == 0)


def parse_block_sizes(text: str | None) -> list[int]:
    return parse_list("--block-size", text, int, _is_block_size, "16, 32 or multiples of 64")


@dataclass
class Masks:
    suite: Annotated[SparseSuite | None, typer.Option(help="The cases to run. By default, core.")] = None
    sweep: Annotated[bool, typer.Option("--sweep", help="The full grid, in place of a suite.")] = False
    sparsities: Annotated[str | None, listed("Shares of the visible blocks to skip, such as 0.5,0.9.")] = None
    block_size: Annotated[str | None, listed("Tokens on a block's side, such as 64,128.")] = None
    drop_in: Annotated[
        bool, typer.Option("--drop-in", help="Also race the varlen drop-in, which builds its mask in every call.")
    ] = False

    def suite_name(self) -> str:
        if self.sweep and self.suite:
            raise ValueError(f"--sweep contradicts --suite {self.suite}")
        if self.sweep and self.drop_in:
            raise ValueError("the sweep already goes through the drop-in; use --drop-in without --sweep")
        return "sweep" if self.sweep else (self.suite or SparseSuite.core).value

    def keywords(self) -> dict[str, Any]:
        shares = "numbers of at least 0 and below 1"
        return {
            "sparsities": parse_list("--sparsities", self.sparsities, float, lambda s: 0 <= s < 1, shares),
            "blocks": parse_block_sizes(self.block_size),
        }


def attention_report(suite: str, device: torch.device, reporting: Reporting) -> tuple[Report, list["Peer"]]:
    """An empty report for a suite, and the attention peers that are here to race in it."""
    from sparsetile.bench.attention.cases import SUITES
    from sparsetile.bench.attention.peers import DISTRIBUTIONS, FAMILIES, default_families, find_peers

    sparse = SUITES[suite].sparsities is not None
    peers, absent = find_peers(reporting.families(FAMILIES, default_families(device, sparse)), device, sparse)
    return Report.empty(SUITES[suite].title, device, DISTRIBUTIONS, absent, memory_bound=suite == "decode"), peers


def _benchmark(suite: str, keywords: dict[str, Any], variants: list[str], reporting: Reporting) -> Benchmark:
    from sparsetile.bench.attention.cases import build_cases
    from sparsetile.bench.attention.jobs import make_jobs

    device = bench_device()
    cases = build_cases(suite, device, **keywords)
    for case in cases if "drop-in" in variants else ():
        case.check_drop_in()
    report, peers = attention_report(suite, device, reporting)
    effort = _SWEEP_EFFORT if suite == "sweep" else Effort()
    return Benchmark(make_jobs(cases, device, peers, variants), report, reporting, effort)


@option_groups
def block_sparse(masks: Masks, shape: Shape, training: Training, reporting: Reporting) -> Benchmark:
    """Block-sparse attention, and its speed-up over dense."""
    variants = training.variants() + (["drop-in"] if masks.drop_in else [])
    return _benchmark(
        masks.suite_name(), masks.keywords() | shape.keywords() | training.keywords(), variants, reporting
    )


@option_groups
def attention(shape: Shape, training: Training, reporting: Reporting) -> Benchmark:
    """Dense attention."""
    return _benchmark("dense", shape.keywords() | training.keywords(), training.variants(), reporting)


@option_groups
def decode(shape: Shape, reporting: Reporting) -> Benchmark:
    """One new token against a cache of --lengths tokens."""
    return _benchmark("decode", shape.keywords(), [], reporting)
