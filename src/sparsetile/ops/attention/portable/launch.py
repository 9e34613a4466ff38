"""How attention's kernels receive tensors, and what they are compiled for."""

import functools
from typing import Any, NamedTuple

from torch import Tensor

from sparsetile.ops.attention.portable.tiling import Tiling, padded
from sparsetile.runtime.triton_launch import conceal
from sparsetile.runtime.triton_support import triton_mode


class Spec(NamedTuple):
    """What a kernel is compiled for, beyond the types of its arguments and which of them are None."""

    dim: int
    dim_v: int
    width: int  # `dim`, padded
    width_v: int
    own: int
    step: int
    steps_per_block: int  # of the block mask, along the walked side; 0 without a mask
    owners_per_block: int
    align: int  # divides every stride of every `View`
    precision: str
    emulated: bool  # the interpreter has no bfloat16, so fp32 holds the rounded operands
    unit: float  # what the kernel's scores are multiplied by: log2(e) saves an operation, 1 is exact


class View(NamedTuple):
    """A `(batch, token, head, channel)` tensor."""

    data: Any
    strides: Any  # concealed: of batch, token and head, in units of `Spec.align`
    channel_stride: Any  # None for 1


LOG2_E = 1.4426950408889634


def alignment(*tensors: Tensor) -> int:
    """8 where rows can be read 8 values at a time, else 1."""
    bits = 0
    for tensor in tensors:
        strides = tensor.stride()
        bits |= tensor.shape[-1] | strides[0] | strides[1] | strides[-2]
    return 1 if bits % 8 else 8


@functools.lru_cache(1024)
def _view_strides(strides: tuple[int, ...], align: int) -> tuple[tuple[int, ...], int | None]:
    batch, token, head, channel = (0, *strides)[-4:]
    return conceal(batch // align, token // align, head // align), None if channel == 1 else channel


def view(tensor: Tensor, align: int) -> View:
    """Packed tensors, which have no batch dimension, get a batch stride of 0."""
    return View(tensor, *_view_strides(tensor.stride(), align))


def broadcast_strides(tensor: Tensor) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


@functools.cache
def make_spec(
    dims: tuple[int, int], tiling: Tiling, blocks: tuple[int, int], align: int, precision: str, biased: bool = False
) -> Spec:
    """`blocks` are the mask's, own side first. A bias may be near fp32's limit, where log2(e) would overflow it."""
    return Spec(
        *dims,
        padded(dims[0]),
        padded(dims[1]),
        tiling.own,
        tiling.step,
        blocks[1] // tiling.step,
        blocks[0] // tiling.own,
        align,
        precision,
        triton_mode() == "interpreted",
        1.0 if biased or precision == "ieee" else LOG2_E,
    )
