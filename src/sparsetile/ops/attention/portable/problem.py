"""A call as the kernels receive it, and one sequence and head's part of it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.ops.attention.portable.walk import clamp
from sparsetile.runtime.triton_launch import reveal


class Side(NamedTuple):
    """The sequences of the queries or of the keys."""

    cu_seqlens: Any
    sizes: Any  # concealed: the longest length, and the size of the token dimension
    sound: Any = None  # a byte for each packed sequence, which is 0 if bad values spoil it


class Problem(NamedTuple):
    q: Any
    k: Any
    v: Any
    queries: Any
    keys: Any
    heads: Any  # concealed: query heads, and those to each key head
    rules: Any
    dropout: Any


class Span(NamedTuple):
    """Where a sequence lies along the token dimension."""

    start: Any
    length: Any


@triton.jit
def find_span(side: Side, batch: tl.tensor) -> Span:
    """Whatever `cu_seqlens` holds, the span is inside the tensor and no longer than the mask and the bias."""
    longest, total = reveal(side.sizes)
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
    return plane * reveal(side.sizes)[1] + span.start


@triton.jit
def locate(side: Side, heads: tl.tensor, own: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's sequence, head and tile, and the number of tiles. Neighbours share a head, and so the L2 cache."""
    tiles = (reveal(side.sizes)[0] + own - 1) // own
    plane = tl.program_id(0) // tiles
    return plane // heads, plane % heads, tl.program_id(0) % tiles, tiles
