"""Loading, storing and multiplying tiles."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.ops.attention.portable.launch import View
from sparsetile.runtime.triton_launch import reveal


class Plane(NamedTuple):
    """The `(token, channel)` matrix of one sequence and head."""

    data: Any
    token_stride: Any
    channel_stride: Any


@triton.jit
def select_plane(view: View, batch: tl.tensor, token: tl.tensor, head: tl.tensor, spec: tl.constexpr) -> Plane:
    """The plane that starts at `token`. Vectors of indices give one start for each row of a tile."""
    batch_stride, token_stride, head_stride = reveal(view.strides)
    token_stride = token_stride.to(tl.int64)
    offset = batch.to(tl.int64) * batch_stride + token * token_stride + head.to(tl.int64) * head_stride
    channel_stride = 1 if view.channel_stride is None else view.channel_stride
    return Plane(view.data + offset * spec.align, token_stride * spec.align, channel_stride)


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
def operand(x: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """`x` in the call's precision. Tensor cores truncate to tf32, which biases sums, so it is rounded here."""
    if spec.precision == "fp16":
        result = x.to(tl.float16)
    elif spec.precision == "bf16":
        result = _round_off(x.to(tl.float32), 16) if spec.emulated else x.to(tl.bfloat16)
    elif spec.precision == "tf32" and x.dtype == tl.float32:
        result = _round_off(x, 13)
    else:
        result = x.to(tl.float32)
    return result


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """`total + a @ b` in fp32, for two `operand`s. `total` may be None."""
    if spec.precision == "ieee":
        result = tl.dot(a, b, total, input_precision="ieee")
    else:
        result = tl.dot(a, b, total, input_precision="tf32")
    return result
