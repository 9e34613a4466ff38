"""What the operations' peers have in common."""

import warnings
from collections.abc import Callable
from importlib import import_module
from typing import TypeVar

import torch

from sparsetile.bench.errors import one_line

T = TypeVar("T")

NEEDS_A_CARD = "needs a CUDA card"


def why_missing(module: str, package: str) -> str | None:
    """Why `module` cannot be imported, or None. `package` is what to give pip."""
    try:
        with warnings.catch_warnings(action="ignore"):
            import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            return f"is not installed (pip install {package})"
        return f"cannot be imported: {one_line(error)}"
    return None


def as_peer(name: str, function: Callable[..., T]) -> Callable[..., T]:
    """A function of PyTorch's operators, "eager" or "compiled"."""
    if name == "eager":
        return function
    torch.compiler.reset()  # Each shape is compiled for itself, and the compiler refuses more than a few.
    return torch.compile(function, fullgraph=True, dynamic=False)
