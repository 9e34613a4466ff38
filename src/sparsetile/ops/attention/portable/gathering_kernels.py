"""Copies the sequences of a KV cache into packed tensors, and spoils the results of those that could not be copied."""

import triton
import triton.language as tl

from sparsetile.ops.attention.portable.cache import Cache, find_slot, is_refused, key_span, may_miss_pages
from sparsetile.ops.attention.portable.fp8 import Scale, load_scale, widen
from sparsetile.ops.attention.portable.problem import Problem, Side, find_span, locate, row_offset
from sparsetile.ops.attention.portable.tiles import View, load_rows, select_plane, store_rows
from sparsetile.ops.attention.portable.tiling import Tiling
from sparsetile.ops.attention.portable.walk import Reach
from sparsetile.runtime.triton_launch import values_of

TILING = Tiling(own=64, step=64, warps=4, stages=1)


@triton.jit
def _first_seen(problem: Problem, batch: tl.tensor, keys: tl.tensor, left: tl.tensor) -> tl.tensor:
    return tl.maximum(keys - find_span(problem.queries, batch).length - left, 0)


@triton.jit
def sparsetile_attention_measure_cache(
    problem: Problem, cache: Cache, counts: tl.tensor, refused: tl.tensor, window: tl.tuple, page_size: tl.constexpr
) -> None:
    """Each program counts one sequence's keys, after a 0 for the offsets' start. `window` is `left` and the sinks."""
    batch = tl.program_id(0)
    left, sinks = values_of(window)
    keys, count, bad = key_span(cache, batch), 0, batch < 0
    if find_span(problem.queries, batch).length > 0:
        bad = is_refused(cache, batch)
        reach = Reach(sinks, _first_seen(problem, batch, keys.length, left), 0, 0, keys.length)
        missing = may_miss_pages(cache, batch, keys, reach, 0, 1, page_size) & (keys.length > 0)
        tl.store(cache.flags[2], 1, missing)
        bad |= missing
        count = tl.where(bad, 0, keys.length)
    tl.store(counts, 0, batch == 0)
    tl.store(counts + batch + 1, count)
    tl.store(refused + batch, bad.to(tl.int8))


@triton.jit
def _copy(
    stored: View,
    source: tl.tuple,
    packed: View,
    tokens: tl.tensor,
    scale: Scale,
    head: tl.tensor,
    valid: tl.tensor,
    dim: tl.constexpr,
    width: tl.constexpr,
    config: tl.constexpr,
) -> None:
    given = select_plane(stored, source[0], source[1], head, config)
    rows = load_rows(given.data, given.channel_stride, valid, dim, width)
    if scale.number is not None:
        rows = widen(rows).to(tl.float32) * load_scale(scale, head)
    store_rows(select_plane(packed, head * 0, tokens, head, config).data, 1, valid, rows, dim)


@triton.jit
def sparsetile_attention_gather_cache(
    problem: Problem,
    cache: Cache,
    k: View,
    v: View,
    keys: Side,
    window: tl.tuple,
    page_size: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """Each program copies a tile of one head. The pages behind a window may be gone, so its first key fills in."""
    heads, group = values_of(problem.heads)
    batch, head, tile, _ = locate(keys, heads // group, config.own)
    span = find_span(keys, batch)
    left, sinks = values_of(window)
    if tile * config.own < span.length:
        token = tile * config.own + tl.arange(0, config.own)
        position = tl.where(token < sinks, token, tl.maximum(token, _first_seen(problem, batch, span.length, left)))
        page, slot, exists = find_slot(cache, batch, key_span(cache, batch).start + position, page_size)
        source, tokens, valid = (page, slot), span.start + token, (token < span.length) & exists
        _copy(problem.k, source, k, tokens, cache.k_scale, head, valid, config.dim, config.width, config)
        _copy(problem.v, source, v, tokens, cache.v_scale, head, valid, config.dim_v, config.width_v, config)


@triton.jit
def sparsetile_attention_spoil_rows(
    queries: Side,
    refused: tl.tensor,
    k_scale: Scale,
    v_scale: Scale,
    out: View,
    lse: tl.tensor,
    sizes: tl.tuple,
    config: tl.constexpr,
) -> None:
    """Each program fills one head of a sequence, if that is refused or has a bad scale. `sizes` is `Problem.heads`."""
    heads, group = values_of(sizes)
    batch, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    spoiled = tl.load(refused + batch) != 0
    if k_scale.number is not None:  # A bad scale is NaN.
        spoiled = tl.where(load_scale(k_scale, head // group) + load_scale(v_scale, head // group) > 0, spoiled, True)
    if spoiled:
        span = find_span(queries, batch)
        for first in range(0, span.length, config.own):
            token = first + tl.arange(0, config.own)
            rows = select_plane(out, batch, span.start + token, head, config).data
            nans = tl.full((config.own, config.width_v), float("nan"), tl.float32)
            store_rows(rows, 1, token < span.length, nans, config.dim_v)
            tl.store(lse + row_offset(queries, span, batch, head, heads) + token, float("nan"), token < span.length)
