"""A call as the kernels receive it: its sequences, and the rules that decide scores and visibility."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.ops.attention.call import SINKS_ONLY, Call
from sparsetile.ops.attention.portable.tiles import clamp
from sparsetile.ops.attention.portable.walk import Window
from sparsetile.runtime.form import broadcast_strides
from sparsetile.runtime.triton_launch import unspecialized, values_of


class Side(NamedTuple):
    """The sequences of the queries or of the keys."""

    cu_seqlens: Any
    sizes: Any  # unspecialized: the longest length, and the size of the token dimension
    sound: Any = None  # a byte for each packed sequence, which is 0 if bad values spoil it


class Problem(NamedTuple):
    q: Any
    k: Any
    v: Any
    queries: Any
    keys: Any
    heads: Any  # unspecialized: query heads, and those to each key head
    rules: Any
    dropout: Any


class Span(NamedTuple):
    """Where a sequence lies along the token dimension."""

    start: Any
    length: Any


@triton.jit
def find_span(side: Side, batch: tl.tensor) -> Span:
    """Whatever `cu_seqlens` holds, the span is inside the tensor and no longer than the mask and the bias."""
    longest, total = values_of(side.sizes)
    if side.cu_seqlens is None:
        span = Span(0, longest)
    else:
        start = clamp(tl.load(side.cu_seqlens + batch), 0, total)
        end = clamp(tl.load(side.cu_seqlens + batch + 1), start, total)
        length = tl.minimum(end - start, longest).to(tl.int32)
        span = Span(start, length if side.sound is None else length * tl.load(side.sound + batch))
    return span


@triton.jit
def row_offset(side: Side, span: Span, batch: tl.tensor, head: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """Where a sequence and head start in a tensor that is shaped like the log-sum-exp."""
    plane = head.to(tl.int64)
    if side.cu_seqlens is None:
        plane += batch.to(tl.int64) * heads
    return plane * values_of(side.sizes)[1] + span.start


@triton.jit
def locate(side: Side, heads: tl.tensor, own: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's sequence, head and tile, and the number of tiles. Neighbours share a head, and so the L2 cache."""
    tiles = (values_of(side.sizes)[0] + own - 1) // own
    plane = tl.program_id(0) // tiles
    return plane // heads, plane % heads, tl.program_id(0) % tiles, tiles


_FAR = 2**30 - 1
FAR = tl.constexpr(_FAR)
"""A bound that hides nothing, and overflows nothing when it is added to a position."""

_SINKS_ONLY = tl.constexpr(SINKS_ONLY)


class Bias(NamedTuple):
    data: Any
    strides: Any  # unspecialized: of batch, head and query
    key_stride: Any  # None for 1


NO_BIAS = Bias(None, None, None)


class Rules(NamedTuple):
    """Of the whole call. What is not in use is None."""

    scale: Any
    softcap: Any
    bias: Any
    slopes: Any
    lefts: Any
    sinks: Any
    sizes: Any  # unspecialized: left, right, sink tokens, the batch stride of `slopes`


class HeadRules(NamedTuple):
    """Of one head of one sequence. What is not in use is 0."""

    window: Any
    slope: Any
    bias_offset: Any


def make_rules(call: Call) -> Rules:
    bounds = [_FAR if bound < 0 else bound for bound in (call.left, call.right, call.sink_tokens)]
    slopes, bias = call.alibi_slopes, call.bias
    sizes = unspecialized(*bounds, 0 if slopes is None or slopes.shape[0] == 1 else slopes.shape[1])
    planes = NO_BIAS
    if bias is not None:
        *strides, key_stride = broadcast_strides(bias)
        planes = Bias(bias, unspecialized(*strides), None if key_stride == 1 else key_stride)
    return Rules(float(call.scale), float(call.softcap) or None, planes, slopes, call.lefts, call.sinks, sizes)


@triton.jit
def head_rules(rules: Rules, batch: tl.tensor, head: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> HeadRules:
    """`head` is one index, or a column with one for each row of the tile."""
    left, right, sinks, slope_stride = values_of(rules.sizes)
    if rules.lefts is not None:
        left = tl.load(rules.lefts + head)
        left = tl.where(left == _SINKS_ONLY, -1, tl.where(left < 0, FAR, tl.minimum(left, FAR)))
    if rules.sinks is not None:
        sinks = clamp(tl.load(rules.sinks + head), 0, FAR)
    slope = 0.0 if rules.slopes is None else tl.load(rules.slopes + batch.to(tl.int64) * slope_stride + head)
    bias_offset = 0
    if rules.bias.data is not None:
        strides = values_of(rules.bias.strides)
        bias_offset = batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
    return HeadRules(Window(queries, keys, keys - queries, left, right, sinks), slope, bias_offset)
