"""`sparsetile bench moe-smoothquant` and `sparsetile bench moe`."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

import typer

from sparsetile.cli.bench import Dtype
from sparsetile.cli.options import Reporting, listed, option_groups, parse_list

_SMOOTHQUANT_REPEATS = 20


class EightBit(StrEnum):
    int8 = "int8"
    fp8 = "fp8"


def _torch_dtype(name: str) -> Any:
    import torch

    floats = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
    return (floats | {"int8": torch.int8, "fp8": torch.float8_e4m3fn})[name]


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


def _setting(reporting: Reporting) -> tuple[Any, dict[str, str], list[str]]:
    """The device, its description and the peers."""
    from sparsetile.bench.environment import best_device, describe_environment
    from sparsetile.bench.moe.peers import choose_peers
    from sparsetile.runtime.backends import forced_backend

    forced_backend()  # Refuses a bad SPARSETILE_BACKEND before the run.
    device = best_device()
    return device, describe_environment(device), choose_peers(reporting.peers, device)


@option_groups
def moe_smoothquant(quantizing: Quantizing, mixture: Mixture, reporting: Reporting) -> None:
    """MoE smooth-quant. --repeats is 20 by default."""
    from sparsetile.bench.limits import Limits
    from sparsetile.bench.moe.smoothquant import Case, VerdictReport, make_job
    from sparsetile.bench.timing import Effort
    from sparsetile.cli.benchmarking import run_jobs

    case = Case(
        tokens=quantizing.tokens,
        **vars(mixture),
        stride=quantizing.stride or mixture.hidden,
        source=_torch_dtype(quantizing.input_dtype),
        target=_torch_dtype(quantizing.output_dtype),
        validate=quantizing.validate,
        warmup=quantizing.warmup,
        repeats=reporting.repeats or _SMOOTHQUANT_REPEATS,
    )
    device, environment, peers = _setting(reporting)
    report = VerdictReport("MoE smooth-quant", environment, Limits(device), memory_bound=True)
    status = run_jobs([make_job(case, device, peers)], report, Effort(repeats=case.repeats), reporting)
    for line in report.verdicts():
        print(line)
    raise typer.Exit(status)


@option_groups
def moe(layer: Layer, mixture: Mixture, reporting: Reporting) -> None:
    """The 8-bit MoE layer, against bf16 on PyTorch's grouped product."""
    from sparsetile.bench.moe.layer import EightBitLimits, Shape, make_jobs
    from sparsetile.bench.results import Report
    from sparsetile.bench.timing import Effort
    from sparsetile.cli.benchmarking import run_jobs

    lengths = parse_list("--tokens", layer.tokens, int, lambda n: 0 < n <= 2**30, "integers from 1 to 2**30")
    shape = Shape(**vars(mixture), intermediate=layer.intermediate, dtype=_torch_dtype(layer.dtype))
    device, environment, peers = _setting(reporting)
    report, effort = Report("8-bit MoE layer", environment, EightBitLimits(device)), Effort(repeats=reporting.repeats)
    raise typer.Exit(run_jobs(make_jobs(shape, lengths, device, peers), report, effort, reporting))
