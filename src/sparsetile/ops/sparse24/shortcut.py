"""Sends a product that repeats an earlier one straight to its kernel, without checking and planning it again.

`tensors` are the caller's unchecked arguments, in the order of `Call`, and then `out`.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.sparse24.call import Call
from sparsetile.ops.sparse24.cuda import quantizer
from sparsetile.ops.sparse24.cuda.launch import Launch
from sparsetile.ops.sparse24.operators import can_write_directly
from sparsetile.runtime.checks import needs_gradient
from sparsetile.runtime.parameters import address
from sparsetile.runtime.repeats import remember
from sparsetile.runtime.tensor_map import ALIGNMENT


class _Shortcut(NamedTuple):
    launch: Launch
    quantizer: quantizer.Quantizer | None
    shape: tuple[int, ...]  # PyTorch reads a tuple faster than a Size, and allocates faster when given the strides.
    strides: tuple[int, ...]
    dtype: torch.dtype


shortcuts: dict[Hashable, _Shortcut] = {}

# PyTorch's allocator hands out the same addresses again and again, so most calls find their parameters packed.
_bound: Callable[..., Callable[[], None]] = functools.lru_cache(maxsize=4096)(Launch.bind)


def repeat(key: Hashable, tensors: tuple[Any, ...]) -> Tensor | None:
    """The result, or None if the caller has to take the whole way."""
    shortcut = shortcuts.get(key)
    if shortcut is None or needs_gradient(*tensors):
        return None
    launch, quantize, shape, strides, dtype = shortcut
    x, bias, c, packed, x_scale, weight_scale, out = tensors
    if x.data_ptr() % ALIGNMENT:
        return None
    if out is None:
        out = x.new_empty_strided(shape, strides, dtype=dtype)
    elif out.data_ptr() % ALIGNMENT or not can_write_directly(out, x, c):
        return None
    else:
        torch.autograd.graph.increment_version(out)
    if quantize:
        x, x_scale = quantize.run(x)
    _bound(
        launch,
        out.data_ptr(),
        x.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        0 if c is None else c.data_ptr(),
        packed.data_ptr(),
        0 if x_scale is None else x_scale.data_ptr(),
        0 if weight_scale is None else weight_scale.data_ptr(),
    )()
    return out


def learn(key: Hashable, tensors: tuple[Any, ...], call: Call, launch: Launch | None, result: Tensor) -> Tensor:
    """Keeps the launch if it read the caller's own tensors, and no copy of one. Returns `result`."""
    if key is None or launch is None or result.data_ptr() % ALIGNMENT:
        return result
    if all(address(given) == address(read) for given, read in zip(tensors[:-1], call, strict=False)):  # type: ignore[arg-type]
        quantize = None if call.x.dtype == call.dtype else quantizer.prepare(call.x, call.dtype)
        remember(shortcuts, key, _Shortcut(launch, quantize, tuple(result.shape), result.stride(), result.dtype))
    return result
