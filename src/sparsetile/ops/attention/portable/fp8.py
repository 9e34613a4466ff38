"""fp8 caches in the kernels: their scales, and the conversions to and from e4m3.

Triton has no e4m3 before sm89, and Triton 3.6 converts it to bf16 with an instruction that needs sm90. Before sm90,
and in the interpreter, a kernel therefore sees the cache as bytes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sparsetile.ops.attention.cache_format import FP8, scales_of
from sparsetile.ops.attention.portable.tiles import alignment
from sparsetile.runtime.faults import Fault
from sparsetile.runtime.numerics import LARGEST
from sparsetile.runtime.triton_launch import unspecialized, values_of
from sparsetile.runtime.triton_support import gpu_of, triton_mode

_LARGEST = tl.constexpr(LARGEST[FP8])
_NAN = tl.constexpr(0x7F)  # with either sign
_SMALLEST_NORMAL = tl.constexpr(2.0**-6)
_ROUNDER = tl.constexpr(2.0**14)  # Adding it leaves a count of e4m3's smallest steps in the last bits of fp32.


class Scale(NamedTuple):
    """Of one cache. One that is not fp8 has None throughout."""

    number: Any = None
    heads: Any = None  # a tensor that replaces the number, or None
    sizes: Any = None  # unspecialized: its stride
    flag: Any = None  # of the fault that it holds a bad value


NO_SCALES = Scale(), Scale()


def describe_scales(spec: Any, cache: Any, faults: Sequence[Fault]) -> tuple[Scale, ...]:
    if cache.dtype != FP8:
        return NO_SCALES
    return tuple(
        Scale(number)
        if heads is None
        else Scale(number, heads, unspecialized(heads.stride(0) * (heads.shape[0] > 1)), fault.flag(cache.device))
        for (_, heads, number), fault in zip(scales_of(spec), faults, strict=True)
    )


def as_stored(cache: Any) -> Any:
    """The form of a cache, in the type that kernels see."""
    if cache.dtype == FP8 and (triton_mode() == "interpreted" or gpu_of(cache.device).sm < 90):
        return cache.seen_as(dtype=torch.uint8)
    return cache


def cache_alignment(cache: Any, *others: Any) -> int:
    """`alignment`, or 16 where an fp8 cache can be read 16 values at a time."""
    align = alignment(cache, *others)
    if cache.dtype != FP8:
        return align
    sizes = [size for x in (cache, *others) for size in (x.shape[-1], *x.stride()[:-1])]
    return align if math.gcd(*sizes) % 16 else 16


@triton.jit
def load_scale(scale: Scale, head: tl.tensor) -> tl.tensor:
    """A bad value is noted here, and becomes NaN."""
    if scale.heads is None:
        value = tl.full((), scale.number, tl.float32)
    else:
        value = tl.load(scale.heads + head.to(tl.int64) * values_of(scale.sizes)[0])
        valid = (value > 0) & (value < float("inf"))
        tl.store(scale.flag, 1, ~valid)
        value = tl.where(valid, value, float("nan"))
    return value


@triton.jit
def widen(tile: tl.tensor) -> tl.tensor:
    """Turns bytes into fp16, and leaves other types. A byte, shifted, is the fp16 number that is 256 times smaller."""
    if tile.dtype == tl.uint8:
        bits = tile.to(tl.int8, bitcast=True).to(tl.int16)
        shifted = tl.where((bits & _NAN) == _NAN, 0x7FFF, (bits << 7) & -0x4001).to(tl.int16)
        result = shifted.to(tl.float16, bitcast=True) * 256
    else:
        result = tile
    return result


@triton.jit
def narrow(tile: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The e4m3 bytes of `tile / scale`, saturated, and rounded to the nearest even number."""
    x = tl.div_rn(tile.to(tl.float32), tl.full(tile.shape, 1.0, tl.float32) * scale)
    size = tl.minimum(tl.abs(x), _LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = (size + _ROUNDER).to(tl.int32, bitcast=True) & 0xF
    byte = tl.where(size < _SMALLEST_NORMAL, subnormal, normal) | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)
    return tl.where(x == x, byte, _NAN).to(tl.uint8)
