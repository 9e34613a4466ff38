"""The arguments of `sparsetile prune`."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from sparsetile.cli.options import listed, option_groups

Method = StrEnum("Method", ["magnitude", "wanda", "sparsegpt"])
Half = StrEnum("Half", ["bf16", "fp16"])
Byte = StrEnum("Byte", ["int8", "fp8"])


@dataclass
class Pruning:
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a name on the Hugging Face Hub.")]
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder to create.")]
    method: Annotated[Method, typer.Option(help="From the quickest to the most accurate.")] = Method.sparsegpt
    skip: Annotated[str | None, listed("Modules to leave dense, such as down_proj,layers.0.")] = None
    dtype: Annotated[Half | None, typer.Option(help="By default the model's own, or bf16 for float32.")] = None
    quantize: Annotated[Byte | None, typer.Option(help="Store the pruned weights in 8 bits.")] = None
    device: Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. By default, a GPU if there is one.")] = None
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result in OUT.")] = False


@dataclass
class Texts:
    text: Annotated[Path | None, typer.Option(help="Calibration text: plain, JSON Lines or JSON.")] = None
    eval_text: Annotated[
        Path | None, typer.Option(help="Text for perplexity. By default, the last tenth of --text is held out.")
    ] = None
    field: Annotated[str | None, typer.Option(help="The field of each JSON record that holds its text.")] = None
    encoding: Annotated[str | None, typer.Option(help="Such as cp1252. UTF-8 and UTF-16 are recognised.")] = None
    length: Annotated[
        int | None, typer.Option(min=2, help="Tokens in a window. By default 2048, or the model's limit.")
    ] = None
    samples: Annotated[int, typer.Option(min=1, help="The most windows to calibrate on.")] = 128
    eval_samples: Annotated[int, typer.Option(min=1, help="The most windows to measure perplexity on.")] = 32


@option_groups
def prune(pruning: Pruning, texts: Texts) -> None:
    """Prune a causal language model to 2:4, and print its perplexity before and after."""
    from sparsetile.cli.pruning_run import run_prune

    run_prune(pruning, texts)
