"""Sends a product that repeats an earlier one straight to its kernel, without checking and planning it again."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.sparse24.call import Call
from sparsetile.ops.sparse24.cuda.launch import Launch
from sparsetile.ops.sparse24.operators import can_write_directly
from sparsetile.runtime.checks import needs_gradient
from sparsetile.runtime.parameters import address
from sparsetile.runtime.repeats import remember, repeat_key
from sparsetile.runtime.tensor_map import ALIGNMENT


class _Shortcut(NamedTuple):
    launch: Launch
    shape: torch.Size
    dtype: torch.dtype


shortcuts: dict[Hashable, _Shortcut] = {}


class Attempt:
    """Runs a repeated product, and then has a `result`. Otherwise the caller runs it, and lets this `learn`.

    `tensors` are the caller's unchecked arguments, in the order of `Call`.
    """

    __slots__ = ("_key", "_tensors", "result")

    def __init__(self, tensors: tuple[Any, ...], out: Any, scalars: tuple[Any, ...]) -> None:
        self._tensors = tensors
        self.result: Tensor | None = None
        self._key = None if torch.compiler.is_compiling() else repeat_key((*tensors, out), scalars)
        shortcut = self._key and shortcuts.get(self._key)
        if not isinstance(shortcut, _Shortcut):
            return
        x = tensors[0]
        if needs_gradient(*tensors, out) or (x.data_ptr() | address(out)) % ALIGNMENT:
            return
        if out is None:
            out = x.new_empty(shortcut.shape, dtype=shortcut.dtype)
        elif can_write_directly(out, x, tensors[2]):
            torch.autograd.graph.increment_version(out)
        else:
            return
        shortcut.launch.run(out, *tensors)
        self.result = out

    def learn(self, call: Call, launch: Launch | None, result: Tensor) -> Tensor:
        """Keeps the launch if it read the caller's own tensors, and no copy of one. Returns `result`."""
        if self._key is None or launch is None or result.data_ptr() % ALIGNMENT:
            return result
        if all(address(given) == address(read) for given, read in zip(self._tensors, call, strict=False)):  # type: ignore[arg-type]
            remember(shortcuts, self._key, _Shortcut(launch, result.shape, result.dtype))
        return result
