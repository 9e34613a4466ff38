"""What attention's kernels are compiled for, and how they receive, load, store and multiply tiles of a tensor."""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparsetile.ops.attention.portable.tiling import Tiling, padded
from sparsetile.runtime.triton_launch import unspecialized, values_of
from sparsetile.runtime.triton_support import triton_mode


class Configuration(NamedTuple):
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
    transposed: bool = False  # a program owns keys, and walks over the queries


class View(NamedTuple):
    """A `(batch, token, head, channel)` tensor."""

    data: Any
    strides: Any  # unspecialized: of batch, token and head, in units of `Configuration.align`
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
    return unspecialized(batch // align, token // align, head // align), None if channel == 1 else channel


def view(tensor: Tensor, align: int) -> View:
    """Packed tensors, which have no batch dimension, get a batch stride of 0."""
    return View(tensor, *_view_strides(tensor.stride(), align))


@functools.cache
def configure(
    dims: tuple[int, int], tiling: Tiling, blocks: tuple[int, int], align: int, precision: str, biased: bool = False
) -> Configuration:
    """`blocks` are the mask's, own side first. A bias may be near fp32's limit, where log2(e) would overflow it."""
    return Configuration(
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


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


class Plane(NamedTuple):
    """The `(token, channel)` matrix of one sequence and head."""

    data: Any
    token_stride: Any
    channel_stride: Any


@triton.jit
def select_plane(view: View, batch: tl.tensor, token: tl.tensor, head: tl.tensor, config: tl.constexpr) -> Plane:
    """The plane that starts at `token`. Vectors of indices give one start for each row of a tile."""
    batch_stride, token_stride, head_stride = values_of(view.strides)
    token_stride = token_stride.to(tl.int64)
    offset = batch.to(tl.int64) * batch_stride + token * token_stride + head.to(tl.int64) * head_stride
    channel_stride = 1 if view.channel_stride is None else view.channel_stride
    return Plane(view.data + offset * config.align, token_stride * config.align, channel_stride)


@triton.jit
def load_rows(
    starts: tl.tensor, channel_stride: tl.tensor, valid: tl.tensor, dim: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    """A row of `dim` values from each pointer, padded with zeros. `valid` is None where all rows are."""
    channels = tl.arange(0, width)[None, :]
    pointers = starts[:, None] + channels.to(tl.int64) * channel_stride
    if valid is None:
        tile = tl.load(pointers) if dim == width else tl.load(pointers, channels < dim, 0.0)
    else:
        tile = tl.load(pointers, valid[:, None] if dim == width else valid[:, None] & (channels < dim), 0.0)
    return tile


@triton.jit
def store_rows(
    starts: tl.tensor, channel_stride: tl.tensor, valid: tl.tensor, tile: tl.tensor, dim: tl.constexpr
) -> None:
    channels = tl.arange(0, tile.shape[1])[None, :]
    pointers = starts[:, None] + channels.to(tl.int64) * channel_stride
    tl.store(pointers, tile.to(starts.dtype.element_ty), valid[:, None] & (channels < dim))


@triton.jit
def load_tile(
    plane: Plane, first: tl.tensor, valid: tl.tensor, tokens: tl.constexpr, dim: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    starts = plane.data + first * plane.token_stride + tl.arange(0, tokens) * plane.token_stride
    return load_rows(starts, plane.channel_stride, valid, dim, width)


@triton.jit
def store_tile(plane: Plane, first: tl.tensor, valid: tl.tensor, tile: tl.tensor, dim: tl.constexpr) -> None:
    starts = plane.data + (first + tl.arange(0, tile.shape[0])) * plane.token_stride
    store_rows(starts, plane.channel_stride, valid, tile, dim)


@triton.jit
def _round_off(x: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """Round away the last `bits` of fp32's mantissa. The carry would turn a NaN into a number."""
    rounded = (x.to(tl.int32, bitcast=True) + (1 << (bits - 1))) & -(1 << bits)
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def operand(x: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """`x` in the call's precision. Tensor cores truncate to tf32, which biases sums, so it is rounded here."""
    if config.precision == "fp16":
        result = x.to(tl.float16)
    elif config.precision == "bf16":
        result = _round_off(x.to(tl.float32), 16) if config.emulated else x.to(tl.bfloat16)
    elif config.precision == "tf32" and x.dtype == tl.float32:
        result = _round_off(x, 13)
    else:
        result = x.to(tl.float32)
    return result


@triton.jit
def mma(a: tl.tensor, b: tl.tensor, total: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """`total + a @ b` in fp32, for two `operand`s. `total` may be None."""
    if config.precision == "ieee":
        result = tl.dot(a, b, total, input_precision="ieee")
    else:
        result = tl.dot(a, b, total, input_precision="tf32")
    return result
