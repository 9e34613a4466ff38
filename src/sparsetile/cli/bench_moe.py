"""`sparsetile bench moe-smoothquant` and `sparsetile bench moe`."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

import typer

from sparsetile.bench.results import Report
from sparsetile.bench.timing import Effort
from sparsetile.cli.benchmarking import Benchmark, bench_device
from sparsetile.cli.options import Dtype, Reporting, listed, option_groups, parse_sizes, torch_dtype

_SMOOTHQUANT_REPEATS = 20


class EightBit(StrEnum):
    int8 = "int8"
    fp8 = "fp8"


@dataclass
class Mixture:
    hidden: Annotated[int, typer.Option(min=1, help="Channels in a token.")] = 4096
    experts: Annotated[int, typer.Option(min=1, help="Experts in the layer.")] = 32
    topk: Annotated[int, typer.Option(min=1, help="Experts for each token.")] = 5


@dataclass
class Quantizing:
    tokens: Annotated[int, typer.Option(min=1, help="Rows of x.")] = 3328
    stride: Annotated[
        int | None, typer.Option(min=1, help="Values from one row of x or q to the next. By default, the hidden size.")
    ] = None
    input_dtype: Annotated[Dtype, typer.Option(help="The type of x.")] = Dtype.fp16
    output_dtype: Annotated[EightBit, typer.Option(help="The type of q.")] = EightBit.int8
    validate: Annotated[bool, typer.Option("--validate/--no-validate", help="Compare with the CPU.")] = True
    warmup: Annotated[int, typer.Option(min=0, help="Untimed calls after the first.")] = 5


@dataclass
class Layer:
    tokens: Annotated[str, listed("Tokens in a call.")] = "16,512,4096"
    intermediate: Annotated[int, typer.Option(min=1, help="Channels between an expert's projections.")] = 1536
    dtype: Annotated[EightBit, typer.Option(help="The type of weights and quantised activations.")] = EightBit.int8


@option_groups
def moe_smoothquant(quantizing: Quantizing, mixture: Mixture, reporting: Reporting) -> Benchmark:
    """MoE smooth-quant. --repeats is 20 by default."""
    from sparsetile.bench.moe.peers import FAMILIES, default_families
    from sparsetile.bench.moe.smoothquant import Case, VerdictReport, make_job, verdicts

    case = Case(
        tokens=quantizing.tokens,
        **vars(mixture),
        stride=quantizing.stride or mixture.hidden,
        source=torch_dtype(quantizing.input_dtype),
        target=torch_dtype(quantizing.output_dtype),
        validate=quantizing.validate,
        warmup=quantizing.warmup,
        repeats=reporting.repeats or _SMOOTHQUANT_REPEATS,
    )
    device = bench_device()
    job = make_job(case, device, reporting.families(FAMILIES, default_families(device)))
    report = VerdictReport.empty("MoE smooth-quant", device, memory_bound=True)
    return Benchmark([job], report, reporting, Effort(repeats=case.repeats), verdicts)


@option_groups
def moe(layer: Layer, mixture: Mixture, reporting: Reporting) -> Benchmark:
    """The 8-bit MoE layer, against the same in bf16."""
    from sparsetile.bench.moe.layer import Shape, make_jobs
    from sparsetile.bench.moe.peers import FAMILIES, default_families

    lengths = parse_sizes("--tokens", layer.tokens)
    shape = Shape(**vars(mixture), intermediate=layer.intermediate, dtype=torch_dtype(layer.dtype))
    device = bench_device()
    jobs = make_jobs(shape, lengths, device, reporting.families(FAMILIES, default_families(device)))
    return Benchmark(jobs, Report.empty("8-bit MoE layer", device), reporting)
