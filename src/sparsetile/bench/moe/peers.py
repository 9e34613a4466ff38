"""The peers are PyTorch's own operators, run eagerly or compiled."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")

_NAMES = ("compiled", "eager")


def choose_peers(names: list[str] | None, device: torch.device) -> list[str]:
    """From the value of --peers. Compiling for a CPU needs a C++ compiler, so there it is not the default."""
    if names is None:
        return ["compiled" if device.type == "cuda" else "eager"]
    if not set(names) <= set(_NAMES):
        raise ValueError(f"--peers takes {', '.join(_NAMES)} or none; got {','.join(names)!r}")
    return names


def as_peer(name: str, function: Callable[..., T]) -> Callable[..., T]:
    if name == "eager":
        return function
    torch.compiler.reset()  # Each shape is compiled for itself, and the compiler refuses more than a few.
    return torch.compile(function, fullgraph=True, dynamic=False)
