"""A band as the kernels receive it, and what its groups of queries see."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.ops.attention.portable.problem import Span
from sparsetile.runtime.triton_launch import reveal


class Work(NamedTuple):
    queries: Any
    keys: Any
    heads: Any  # concealed: query heads, and those to each key head
    band: Any  # concealed: a `plan.Band`
    space: Any  # fp32 (planes, query groups, cells): log2 of the sum of exp(score) over each visible cell


@triton.jit
def group_row(work: Work, plane: tl.tensor, group: tl.tensor, geometry: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """The start of a query group's cells in the workspace. The plane and the group count from the band's first."""
    _, _, _, rows, key_tiles = reveal(work.band)
    row = plane.to(tl.int64) * rows * (geometry.block_q // geometry.group_q) + group
    return work.space + row * key_tiles * (spec.step // geometry.cell)


@triton.jit
def keys_seen(queries: Span, keys: Span, first: tl.tensor, count: tl.constexpr, causal: tl.constexpr) -> tl.tensor:
    """How many keys the `count` queries from `first` on see between them."""
    seen = keys.length
    if causal:
        seen = tl.maximum(seen - tl.maximum(queries.length - first - count, 0), 0)
    return tl.where(first < queries.length, seen, 0)


@triton.jit
def query_span(queries: Span, first: tl.tensor, count: tl.constexpr, geometry: tl.constexpr) -> Span:
    """The queries that choose blocks for the `count` queries from `first` on. Its length may be negative."""
    start = tl.maximum(first - geometry.lag, 0)
    return Span(start, tl.minimum(first - geometry.lag + count, queries.length) - start)


@triton.jit
def key_groups_seen(
    queries: Span, keys: Span, first: tl.tensor, count: tl.constexpr, geometry: tl.constexpr
) -> tl.tensor:
    """By that span. Without lookahead, causal queries see only the key groups that end by the last of them."""
    span, seen = query_span(queries, first, count, geometry), keys.length
    if geometry.causal:
        seen = tl.maximum(seen - (queries.length - span.start - span.length), 0)
    if geometry.lag == 0 or not geometry.causal:
        seen += geometry.group_k - 1
    return tl.where(span.length > 0, seen // geometry.group_k, 0)


@triton.jit
def finite_peak(peak: tl.tensor) -> tl.tensor:
    """What to subtract before exponentiating. Where nothing is visible, -inf would give NaN."""
    return tl.where(peak == float("-inf"), 0.0, peak)
