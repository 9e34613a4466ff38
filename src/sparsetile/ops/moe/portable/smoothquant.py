"""Smooth-quant in Triton. A program keeps one token in registers and writes a row for each of its experts."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsetile.ops.moe.call import SMALLEST_SCALE
from sparsetile.runtime.numerics import LARGEST
from sparsetile.runtime.plan import Steps
from sparsetile.runtime.scalars import power_of_two
from sparsetile.runtime.triton_launch import TritonKernel
from sparsetile.runtime.triton_support import gpu_of, triton_mode

_MAX_WIDTH = 16384  # Longer rows are read twice, in pieces.
_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)
_INT8_LARGEST = tl.constexpr(LARGEST[torch.int8])


@triton.jit
def _peak_bits(y: tl.tensor) -> tl.tensor:
    """The bits of the largest magnitude. As integers they order like the floats, with NaN on top."""
    return tl.max(y.to(tl.int32, bitcast=True) & 0x7FFFFFFF)


@triton.jit
def _scale_and_inverse(peak_bits: tl.tensor, valid: tl.tensor, LARGEST: tl.constexpr) -> tl.tuple:
    """The inverse is 0 for a row that becomes zeros."""
    peak = peak_bits.to(tl.float32, bitcast=True)
    largest = tl.full((), LARGEST, tl.float32)
    empty = (peak < LARGEST * _SMALLEST_SCALE) | ~valid
    usable = ~empty & (peak_bits < 0x7F800000)
    inverse = tl.div_rn(largest, tl.where(usable, peak, largest))
    return tl.where(empty, 0.0, tl.div_rn(peak, largest)), tl.where(usable, inverse, 0.0)


@triton.jit
def _fp8_bits(steps: tl.tensor) -> tl.tensor:
    """Rounds magnitudes of at most 448 to e4m3, ties to even, for where no instruction does it in one step."""
    size = tl.abs(steps)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # Floats near 2**14 are 2**-9 apart, as these are.
    return tl.where(size < 0.015625, subnormal, normal) | ((steps.to(tl.int32, bitcast=True) >> 24) & 0x80)


@triton.jit
def _to_bytes(y: tl.tensor, inverse: tl.tensor, LARGEST: tl.constexpr, NATIVE_FP8: tl.constexpr) -> tl.tensor:
    steps = tl.where(inverse > 0, y, 0.0) * inverse
    if LARGEST == _INT8_LARGEST:
        # Adding 1.5 * 2**23 rounds to an integer, ties to even, and leaves its two's complement in the low byte.
        result = (steps + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    elif NATIVE_FP8:
        result = steps.to(tl.float8e4nv).to(tl.int8, bitcast=True)
    else:
        result = _fp8_bits(steps).to(tl.int8)
    return result


@triton.jit
def _read(row: tl.tensor, columns: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    return tl.load(row + columns, columns < HIDDEN, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["tokens", "topk", "experts"])
def sparsetile_smoothquant(
    x: tl.tensor, smooth: tl.tensor, ids: tl.tensor, q: tl.tensor, scales: tl.tensor, x_stride: tl.tensor,
    q_stride: tl.tensor, tokens: tl.tensor, topk: tl.tensor, experts: tl.tensor, HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr, LARGEST: tl.constexpr, NATIVE_FP8: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    x += token * x_stride
    start = _read(x, columns, HIDDEN)
    slot = 0
    while slot < topk:
        expert = tl.load(ids + token * topk + slot).to(tl.int64)
        valid = (expert >= 0) & (expert < experts)
        factors, row = smooth + tl.where(valid, expert, 0) * HIDDEN, token + slot * tokens
        y = start * _read(factors, columns, HIDDEN)
        peak = _peak_bits(y)
        for first in range(WIDTH, HIDDEN, WIDTH):
            rest = _read(x, first + columns, HIDDEN) * _read(factors, first + columns, HIDDEN)
            peak = tl.maximum(peak, _peak_bits(rest))
        scale, inverse = _scale_and_inverse(peak, valid, LARGEST)
        tl.store(scales + row, scale)
        to = q + row * q_stride + columns
        tl.store(to, _to_bytes(y, inverse, LARGEST, NATIVE_FP8), columns < HIDDEN, eviction_policy="evict_first")
        for first in range(WIDTH, HIDDEN, WIDTH):
            rest = _read(x, first + columns, HIDDEN) * _read(factors, first + columns, HIDDEN)
            tl.store(to + first, _to_bytes(rest, inverse, LARGEST, NATIVE_FP8), first + columns < HIDDEN)
        slot += 1


def launch(steps: Steps, x: Tensor, smooth: Tensor, ids: Tensor, q: Any, scales: Tensor) -> None:
    (tokens, topk), (experts, hidden) = ids.shape, smooth.shape
    width = power_of_two(hidden) if hidden <= _MAX_WIDTH else _MAX_WIDTH // 2
    native_fp8 = triton_mode() == "compiled" and gpu_of(x.device).sm >= 90
    kernel = TritonKernel(sparsetile_smoothquant, warps=min(max(width // 512, 1), 16))
    tensors, sizes = (x, smooth, ids, q.seen_as(dtype=torch.int8), scales), (tokens, topk, experts, hidden, width)
    steps.launch(kernel, tokens, (*tensors, x.stride(0), q.stride(0), *sizes, LARGEST[q.dtype], native_fp8))
