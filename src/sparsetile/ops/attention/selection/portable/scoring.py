"""Scores groups of queries against groups of keys, and keeps one value for each query group and cell.

It is a GEMM whose inner dimension runs over a group's tokens and their channels, with the queries' tokens in
reverse. The operands are read where they lie. For the pooled estimator they are the means, one to a group.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.ops.attention.portable.cache import Cache, find_slot, key_span
from sparsetile.ops.attention.portable.fp8 import load_scale, narrow, widen
from sparsetile.ops.attention.portable.problem import Side, Span, find_span
from sparsetile.ops.attention.portable.tiles import Plane, View, load_rows, load_tile, mma, operand, select_plane
from sparsetile.ops.attention.selection.call import FILLER_KEYS
from sparsetile.runtime.triton_launch import values_of

_STRIP = tl.constexpr(16)
_FILLER_KEYS = tl.constexpr(FILLER_KEYS)


class Work(NamedTuple):
    queries: Any
    keys: Any
    heads: Any  # unspecialized: query heads, and those to each key head
    band: Any  # unspecialized: a `tiling.Band`
    space: Any  # fp32 (planes, query groups, cells): log2 of the sum of exp(score) over each visible cell
    cache: Any


@triton.jit
def find_keys(side: Side, cache: Cache, batch: tl.tensor) -> Span:
    if cache.lengths is None:  # noqa: SIM108
        span = find_span(side, batch)
    else:
        span = key_span(cache, batch)
    return span


@triton.jit
def _find_rows(
    k: View,
    cache: Cache,
    batch: tl.tensor,
    start: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    page_size: tl.constexpr,
    config: tl.constexpr,
) -> tuple[Plane, tl.tensor, tl.tensor]:
    """A plane, the rows of some tokens in it, and which of them exist. With pages, it has a start for each token."""
    if page_size:
        page, rows, exists = find_slot(cache, batch, tl.maximum(tokens, 0), page_size)
        pages = select_plane(k, page, 0, head, config)
        plane, exists = Plane(pages.data[:, None], pages.token_stride, pages.channel_stride), exists & (tokens >= 0)
    else:
        plane, rows, exists = select_plane(k, batch, start, head, config), tokens, tokens >= 0
    return plane, rows, exists


@triton.jit
def group_row(
    work: Work, plane: tl.tensor, group: tl.tensor, geometry: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    """The start of a query group's cells in the workspace. The plane and the group count from the band's first."""
    _, _, _, rows, key_tiles = values_of(work.band)
    row = plane.to(tl.int64) * rows * (geometry.block_q // geometry.group_q) + group
    return work.space + row * key_tiles * (config.step // geometry.cell)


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


@triton.jit
def sparsetile_pool_blocks(
    tokens: View,
    side: Side,
    cache: Cache,
    means: tl.tensor,
    sizes: tl.tuple,
    lag: tl.constexpr,
    page_size: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """Fills `means (B, blocks, heads, D)`. Neighbouring programs take neighbouring heads, which lie side by side."""
    blocks, heads = values_of(sizes)
    program = tl.program_id(0)
    batch, first = program // heads // blocks, program // heads % blocks * config.own - lag
    span = find_keys(side, cache, batch)
    plane = select_plane(tokens, batch, span.start, program % heads, config)
    first, end = tl.maximum(first, 0), tl.minimum(first + config.own, span.length)
    sums = tl.full((config.step, config.width), 0.0, tl.float32)
    for token in range(first, end, config.step):
        valid = token + tl.arange(0, config.step) < end
        if page_size:
            page, slot, exists = find_slot(cache, batch, token + tl.arange(0, config.step), page_size)
            rows = select_plane(tokens, page, slot, program % heads, config)
            tile = load_rows(rows.data, rows.channel_stride, valid & exists, config.dim, config.width)
        else:
            tile = load_tile(plane, token, valid, config.step, config.dim, config.width)
        sums += widen(tile).to(tl.float32)
    channels = tl.arange(0, config.width)
    mean = tl.sum(sums, 0) / tl.maximum(end - first, 1).to(tl.float32)
    tl.store(means + program.to(tl.int64) * config.dim + channels, mean, channels < config.dim)


@triton.jit
def _locate(query_tiles: tl.tensor, key_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Programs sweep strips of query tiles column by column, so that those that run together share operands in L2."""
    first = tl.program_id(0) // (_STRIP * key_tiles) * _STRIP
    within, height = tl.program_id(0) % (_STRIP * key_tiles), tl.minimum(query_tiles - first, _STRIP)
    return first + within % height, within // height


@triton.jit
def _first_tokens(plane: Plane, tokens: tl.tensor, geometry: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, geometry.channels).to(tl.int64) * plane.channel_stride
    return plane.data + tokens[:, None] * plane.token_stride + channels[None, :]


@triton.jit
def _load_step(pointers: tl.tensor, exists: tl.tensor, channel: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """The channels from `channel` on of one token of each group, or zeros where that token does not exist."""
    valid = exists[:, None]
    if config.dim // pointers.shape[1] * pointers.shape[1] != config.dim:
        valid = valid & (channel + tl.arange(0, pointers.shape[1]) < config.dim)[None, :]
    return operand(widen(tl.load(pointers, valid, 0.0)), config)


@triton.jit
def _store_filler(
    k: Plane,
    rows: tl.tensor,
    exists: tl.tensor,
    count: tl.tensor,
    filler: tl.tensor,
    geometry: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """Every program that reads a plane's filler stores it first. They all store the same bits."""
    pointers = _first_tokens(k, rows, geometry)
    kind: tl.constexpr = filler.dtype.element_ty
    for first in range(0, config.dim, geometry.channels):
        channels = first + tl.arange(0, geometry.channels)
        valid = exists[:, None] & (channels < config.dim)[None, :]
        keys = widen(tl.load(pointers + tl.cast(first, tl.int64) * k.channel_stride, valid, 0.0)).to(tl.float32)
        mean = tl.sum(keys, 0) / count.to(tl.float32)
        stored = narrow(mean, 1.0).to(kind, bitcast=True) if kind.primitive_bitwidth == 8 else mean.to(kind)
        tl.store(filler + channels, stored)
    tl.debug_barrier()


@triton.jit
def _products(
    q: Plane, k: Plane, queries: Span, keys: Span, filler: tl.tensor, geometry: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    """The sum along the antidiagonal of each pair of groups, whose spans count rows of `q` and `k`.

    Without a `filler` every group is whole or empty. With one, a short group of keys goes on with it, and a short group
    of queries repeats them evenly. Those addresses make the GEMM about 12% slower on an H100.
    """
    depth: tl.constexpr = 1 if geometry.pooled else geometry.group_q
    pieces: tl.constexpr = (config.dim + geometry.channels - 1) // geometry.channels
    q_firsts, k_firsts = _first_tokens(q, queries.start, geometry), _first_tokens(k, keys.start, geometry)
    total = tl.full((config.own, config.step), 0.0, tl.float32)
    for step in range(depth * pieces):
        token, channel = step // pieces, (step - step // pieces * pieces) * geometry.channels
        q_offset, k_offset = (
            tl.cast(channel, tl.int64) * q.channel_stride,
            tl.cast(channel, tl.int64) * k.channel_stride,
        )
        k_pointers = k_firsts + (token * k.token_stride + k_offset)
        if filler is None:
            q_pointers = q_firsts + ((depth - 1 - token) * q.token_stride + q_offset)
            q_exists, k_exists = depth - 1 - token < queries.length, token < keys.length
        else:
            q_tokens = tl.cast(depth - 1 - token, tl.uint32) * tl.maximum(queries.length, 0).to(tl.uint32) // depth
            q_pointers = q_firsts + q_offset + q_tokens.to(tl.int64)[:, None] * q.token_stride
            filling = filler + channel + tl.arange(0, geometry.channels)[None, :]
            k_pointers = tl.where((token < keys.length)[:, None], k_pointers, filling)
            q_exists, k_exists = queries.length > 0, keys.length > 0
        left, right = (
            _load_step(q_pointers, q_exists, channel, config),
            _load_step(k_pointers, k_exists, channel, config),
        )
        total = mma(left, tl.trans(right), total, config)
    return total


@triton.jit
def sparsetile_score_groups(
    q: View,
    k: View,
    fillers: tl.tensor,
    work: Work,
    window: tl.tuple,
    scale: tl.tensor,
    geometry: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """One tile of one plane. `scale` turns a product into a score in base 2. Tiles that nothing sees are left unset.

    `fillers` is None for a `tiling.Window` without short groups.
    """
    first_plane, planes, first_row, rows, _ = values_of(work.band)
    first_tile, tiles, first_key_tile, key_tiles = values_of(window)
    heads, sharing = values_of(work.heads)
    per_block: tl.constexpr = geometry.block_q // geometry.group_q
    cells: tl.constexpr = config.step // geometry.cell
    query_tile, key_tile = _locate(planes * tiles, key_tiles)
    plane, first = query_tile // tiles, (first_tile + query_tile % tiles) * config.own
    key_tile += first_key_tile
    batch, head = (first_plane + plane) // heads, (first_plane + plane) % heads
    queries, keys = find_span(work.queries, batch), find_keys(work.keys, work.cache, batch)
    first_query = (first_row * per_block + first) * geometry.group_q
    reach = key_groups_seen(queries, keys, first_query, config.own * geometry.group_q, geometry)
    if key_tile * config.step >= reach:
        return

    if work.cache.k_scale.number is not None:
        scale *= load_scale(work.cache.k_scale, head // sharing)
    in_band, columns = first + tl.arange(0, config.own), tl.arange(0, config.step)
    query_groups = first_row * per_block + in_band
    # A cell's groups lie `cells` columns apart. One thread then holds them all, and sums them without an exchange.
    key_groups = key_tile * config.step + columns % cells * geometry.cell + columns // cells
    key_counts = keys.length - key_groups * geometry.group_k
    if geometry.pooled:
        q_plane, k_plane = select_plane(q, batch, 0, head, config), select_plane(k, batch, 0, head // sharing, config)
        query_spans = Span(query_groups, queries.length - query_groups * geometry.group_q)
        products = _products(q_plane, k_plane, query_spans, Span(key_groups, key_counts), None, geometry, config)
        # A short block counts for the keys that it has.
        shares = tl.minimum(tl.maximum(key_counts, 1), geometry.group_k).to(tl.float32) / geometry.group_k
        scores = products * scale + tl.where(key_counts < geometry.group_k, tl.log2(shares), 0.0)[None, :]
    else:
        q_plane = select_plane(q, batch, queries.start, head, config)
        k_plane, k_rows, exists = _find_rows(
            k, work.cache, batch, keys.start, head // sharing, key_groups * geometry.group_k, geometry.page_size, config
        )
        key_spans = Span(k_rows, tl.where(exists, key_counts, 0) if geometry.page_size else key_counts)
        if fillers is None:
            starts = query_groups * geometry.group_q - geometry.lag
            query_spans = Span(starts, queries.length - starts)
            filler: tl.constexpr = None
        else:
            query_spans = query_span(queries, query_groups * geometry.group_q, geometry.group_q, geometry)
            filler = fillers + plane.to(tl.int64) * config.width
            if (keys.length % geometry.group_k != 0) & (keys.length // geometry.group_k // config.step == key_tile):
                last = keys.length - _FILLER_KEYS + tl.arange(0, _FILLER_KEYS)
                found = _find_rows(k, work.cache, batch, keys.start, head // sharing, last, geometry.page_size, config)
                _store_filler(
                    found[0], found[1], found[2], tl.minimum(keys.length, _FILLER_KEYS), filler, geometry, config
                )
        products = _products(q_plane, k_plane, query_spans, key_spans, filler, geometry, config)
        scores = products * scale

    seen = key_groups_seen(queries, keys, query_groups * geometry.group_q, geometry.group_q, geometry)
    # This also keeps the product with `scale` from fusing with the subtraction, which must give 0 at the peak.
    scores = tl.where(key_groups[None, :] < seen[:, None], scores, float("-inf"))
    if geometry.cell > 1:
        peak = finite_peak(tl.max(scores, 1))[:, None]
        weights = tl.reshape(tl.exp2(scores - peak), (config.own, geometry.cell, cells))
        scores = peak + tl.log2(tl.sum(weights, 1))
    starts = group_row(work, plane, in_band, geometry, config) + key_tile * cells
    tl.store(starts[:, None] + tl.arange(0, cells)[None, :], scores, (in_band < rows * per_block)[:, None])
