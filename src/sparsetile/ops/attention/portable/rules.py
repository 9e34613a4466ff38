"""What decides the scores and their visibility, but for the block mask."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.ops.attention.call import SINKS_ONLY, Call
from sparsetile.ops.attention.portable.launch import broadcast_strides
from sparsetile.ops.attention.portable.walk import Window, clamp
from sparsetile.runtime.triton_launch import conceal, reveal

_FAR = 2**30 - 1
FAR = tl.constexpr(_FAR)
"""A bound that hides nothing, and overflows nothing when it is added to a position."""

_SINKS_ONLY = tl.constexpr(SINKS_ONLY)


class Bias(NamedTuple):
    data: Any
    strides: Any  # concealed: of batch, head and query
    key_stride: Any  # None for 1


_NO_BIAS = Bias(None, None, None)


class Rules(NamedTuple):
    """Of the whole call. What is not in use is None."""

    scale: Any
    softcap: Any
    bias: Any
    slopes: Any
    lefts: Any
    sinks: Any
    sizes: Any  # concealed: left, right, sink tokens, the batch stride of `slopes`


class HeadRules(NamedTuple):
    """Of one head of one sequence. What is not in use is 0."""

    window: Any
    slope: Any
    bias_offset: Any


def make_rules(call: Call) -> Rules:
    bounds = [_FAR if bound < 0 else bound for bound in (call.left, call.right, call.sink_tokens)]
    slopes, bias = call.alibi_slopes, call.bias
    sizes = conceal(*bounds, 0 if slopes is None or slopes.shape[0] == 1 else slopes.shape[1])
    planes = _NO_BIAS
    if bias is not None:
        *strides, key_stride = broadcast_strides(bias)
        planes = Bias(bias, conceal(*strides), None if key_stride == 1 else key_stride)
    return Rules(float(call.scale), float(call.softcap) or None, planes, slopes, call.lefts, call.sinks, sizes)


@triton.jit
def head_rules(rules: Rules, batch: tl.tensor, head: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> HeadRules:
    """`head` is one index, or a column with one for each row of the tile."""
    left, right, sinks, slope_stride = reveal(rules.sizes)
    if rules.lefts is not None:
        left = tl.load(rules.lefts + head)
        left = tl.where(left == _SINKS_ONLY, -1, tl.where(left < 0, FAR, tl.minimum(left, FAR)))
    if rules.sinks is not None:
        sinks = clamp(tl.load(rules.sinks + head), 0, FAR)
    slope = 0.0 if rules.slopes is None else tl.load(rules.slopes + batch.to(tl.int64) * slope_stride + head)
    bias_offset = 0
    if rules.bias.data is not None:
        strides = reveal(rules.bias.strides)
        bias_offset = batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
    return HeadRules(Window(queries, keys, keys - queries, left, right, sinks), slope, bias_offset)
