"""Groups of options that several commands share, each a dataclass, and the parsing of their values."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, TypeVar

import torch
import typer

T = TypeVar("T")

_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "int8": "int8", "fp8": "float8_e4m3fn"}


class Dtype(StrEnum):
    fp16 = "fp16"
    bf16 = "bf16"
    fp32 = "fp32"


class Half(StrEnum):
    bf16 = "bf16"
    fp16 = "fp16"


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, _DTYPES[name])


def option_groups(command: Callable[..., T]) -> Callable[..., T]:
    """Present the fields of each of the command's dataclass arguments to Typer as options."""
    groups = [parameter.annotation for parameter in inspect.signature(command).parameters.values()]
    fields = [inspect.signature(group).parameters for group in groups]

    def flat(**values: Any) -> T:
        pairs = zip(groups, fields, strict=True)
        return command(*(group(**{name: values[name] for name in names}) for group, names in pairs))

    parameters = [parameter for names in fields for parameter in names.values()]
    vars(flat)["__signature__"] = inspect.Signature(parameters)
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    flat.__doc__ = command.__doc__
    return flat


def listed(help: str, *names: str) -> Any:
    """An option whose value is a list separated by commas."""
    return typer.Option(*names, help=help, metavar="LIST")


def parse_list(
    option: str, text: str | None, kind: Callable[[str], T], valid: Callable[[T], bool], want: str
) -> list[T]:
    if text is None:
        return []
    try:
        values = [kind(item.strip()) for item in text.split(",")]
    except ValueError:
        values = []
    if not values or not all(map(valid, values)):
        raise ValueError(f"{option} takes {want}, separated by commas; got {text!r}")
    return list(dict.fromkeys(values))


def parse_choices(option: str, text: str | None, choices: Collection[str]) -> list[str]:
    return parse_list(option, text, str, choices.__contains__, f"any of {', '.join(choices)}")


def _is_size(size: int) -> bool:
    return 0 < size <= 2**30


def parse_sizes(option: str, text: str | None) -> list[int]:
    return parse_list(option, text, int, _is_size, "integers from 1 to 2**30")


def parse_shapes(option: str, text: str | None, *dimensions: str) -> list[tuple[int, ...]]:
    """Each is a size for each of `dimensions`, joined by x."""
    return parse_list(
        option,
        text,
        lambda item: tuple(map(int, item.lower().split("x"))),
        lambda shape: len(shape) == len(dimensions) and all(map(_is_size, shape)),
        f"{'x'.join(dimensions)} with sizes from 1 to 2**30",
    )


@dataclass
class Recording:
    """What every benchmark takes."""

    repeats: Annotated[
        int | None, typer.Option(min=1, help="Timed calls of each contender. By default, fewer for longer calls.")
    ] = None
    json: Annotated[Path | None, typer.Option(help="Write every figure and version as JSON.")] = None
    xlsx: Annotated[Path | None, typer.Option(help="Write them as a spreadsheet.")] = None
    plot: Annotated[Path | None, typer.Option(help="Draw a chart: .png, .svg or .pdf.")] = None
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace output files that exist.")] = False


@dataclass
class Reporting(Recording):
    """What a benchmark with peers takes."""

    peers: Annotated[str | None, listed("Whom to race, or none. By default, every peer that suits the device.")] = None

    def families(self, known: Sequence[str], default: Sequence[str]) -> Sequence[str]:
        """The peers that were asked for."""
        if self.peers is None:
            return default
        if self.peers.strip() == "none":
            return []
        return parse_list("--peers", self.peers, str, known.__contains__, f"none, or any of {', '.join(known)}")
