"""Chooses a decoding step's blocks in two launches. The first reads the summaries, and estimates each block's highest
score for each query. The second ranks one KV head's blocks in each program, and writes its whole list."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sparsetile.ops.attention.arguments import OWN_PRECISION
from sparsetile.ops.attention.mask_parts import LIST_END
from sparsetile.ops.attention.portable.cache import Cache, find_slot, is_refused, key_span
from sparsetile.ops.attention.portable.fp8 import as_stored, cache_alignment, widen
from sparsetile.ops.attention.portable.tiles import View, configure, load_rows, mma, operand, select_plane, view
from sparsetile.ops.attention.portable.tiling import Tiling, padded
from sparsetile.ops.attention.selection.portable.cache import describe_cache
from sparsetile.ops.attention.selection.portable.choosing import fill, keep_all
from sparsetile.ops.attention.summaries.call import CHOICE_FAULTS, CLASSES, SHARE_BITS, SPAN, Choice
from sparsetile.ops.attention.summaries.portable.updating import class_means
from sparsetile.runtime.plan import Plan, Steps
from sparsetile.runtime.triton_launch import TritonKernel, unspecialized, values_of

_SPAN = tl.constexpr(SPAN)
_CLASSES = tl.constexpr(CLASSES)
_SHARE_BITS = tl.constexpr(SHARE_BITS)
_LIST_END = tl.constexpr(LIST_END)
_CHUNK = tl.constexpr(1024)  # blocks that the ranking holds in registers
_ROWS = tl.constexpr(4)  # queries whose estimates it reads at once
_MARKS = tl.constexpr(8)  # thresholds that it tries at once
_TWO_BITS = tl.constexpr(0x40000000)
_RANKING_WARPS = 8


class Work(NamedTuple):
    estimates: Any  # fp32 (B * Hkv, rows, columns), where column 0 is block 1. A row is a token and a head of the group
    sizes: Any  # unspecialized: the KV heads, the heads of a group, the rows and the columns
    rule: Any  # unspecialized: the block size, and `Choice`'s `top_k`, `fixed_share` and `latest`


class Contest(NamedTuple):
    """Of one sequence. The blocks from 1 to `end` compete for `places`."""

    blocks: Any
    end: Any
    places: Any


@triton.jit
def _contest(work: Work, length: tl.tensor) -> Contest:
    """A sequence that keeps all of its blocks has no candidates."""
    size, top_k, share, latest = values_of(work.rule)
    blocks, end = tl.cdiv(length, size), tl.maximum((length - latest) // size, 1)
    budget = tl.maximum(top_k, ((blocks.to(tl.int64) * share + (2**_SHARE_BITS - 1)) >> _SHARE_BITS).to(tl.int32))
    places = tl.maximum(budget - (1 + blocks - end), 0)
    return Contest(blocks, tl.where(places < end - 1, end, 1), places)


@triton.jit
def sparsetile_estimate_blocks(
    q: View, summaries: View, cache: Cache, work: Work, page_size: tl.constexpr, config: tl.constexpr
) -> None:
    """A tile of queries by blocks. Each step takes one span of every block. A missing page gives NaN.

    Neighbouring programs take the heads of the same pages, which lie side by side.
    """
    heads, group, rows, columns = values_of(work.sizes)
    size = values_of(work.rule)[0]
    packs, tiles = tl.cdiv(rows, config.own), tl.cdiv(columns, config.step)
    pack, head, rest = tl.program_id(0) % packs, tl.program_id(0) // packs % heads, tl.program_id(0) // packs // heads
    batch, first = rest // tiles, rest % tiles * config.step
    keys = key_span(cache, batch)
    candidates = _contest(work, keys.length).end - 1
    if first >= candidates:
        return

    row, column = pack * config.own + tl.arange(0, config.own), first + tl.arange(0, config.step)
    given = select_plane(q, batch, row // group, head * group + row % group, config)
    queries = load_rows(given.data, given.channel_stride, row < rows, config.dim, config.width).to(tl.float32)
    # A class's norm may overflow fp16, so its factor is applied after the product.
    sizes, queries = operand(tl.sqrt(class_means(queries * queries, config)), config), operand(queries, config)
    to_norm: tl.constexpr = ((config.dim + _CLASSES - 1) // _CLASSES) ** 0.5
    starts = keys.start + (1 + tl.minimum(column, candidates - 1)) * size
    estimates, lost = tl.full((config.own, config.step), float("-inf"), tl.float32), column < 0
    for span in range(size // _SPAN + (cache.starts is not None)):  # A start may shift the blocks against the spans.
        page, slot, exists = find_slot(cache, batch, starts + tl.minimum(span * _SPAN, size - 1), page_size)
        valid, stored = exists & (column < candidates), select_plane(summaries, page, slot // _SPAN, head, config)
        centres = load_rows(stored.data, stored.channel_stride, valid, config.dim, config.width)
        behind = stored.data + tl.cast(stored.channel_stride, tl.int64) * config.dim
        spreads = load_rows(behind, stored.channel_stride, valid, _CLASSES, _CLASSES)
        sums = mma(sizes, tl.trans(operand(widen(spreads), config)), None, config) * to_norm
        sums = mma(queries, tl.trans(operand(widen(centres), config)), sums, config)
        estimates = tl.maximum(estimates, sums, propagate_nan=tl.PropagateNan.ALL)
        lost |= ~exists
    tl.store(cache.flags[2], 1, tl.max(lost.to(tl.int32)) > 0)
    places = ((batch.to(tl.int64) * heads + head) * rows + row[:, None]) * columns + column[None, :]
    inside = (row < rows)[:, None] & (column < candidates)[None, :]
    tl.store(work.estimates + places, tl.where(lost[None, :], float("nan"), estimates), inside)


@triton.jit
def _merge_rows(estimates: tl.tensor, rows: tl.tensor, columns: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Replaces the first row by weights that fall with a block's least distance from any query's highest estimate.

    Returns whether every estimate was finite.
    """
    finite = count >= 0
    for first_row in range(0, rows, _ROWS):
        starts = estimates + tl.minimum(first_row + tl.arange(0, _ROWS), rows - 1).to(tl.int64)[:, None] * columns
        peaks = tl.full((_ROWS,), float("-inf"), tl.float32)
        for first in range(0, count, _CHUNK):
            column = (first + tl.arange(0, _CHUNK))[None, :]
            values = tl.load(starts + column, column < count, 0.0)
            values = tl.where(tl.abs(values) < float("inf"), values, float("inf"))
            peaks = tl.maximum(peaks, tl.max(tl.where(column < count, values, float("-inf")), 1))
        finite &= tl.max(peaks, 0) < float("inf")
        for first in range(0, count, _CHUNK):
            block = first + tl.arange(0, _CHUNK)
            gaps = tl.min(peaks[:, None] - tl.load(starts + block[None, :], (block < count)[None, :], 0.0), 0)
            weights = tl.maximum(1 / (1 + gaps), tl.load(estimates + block, (block < count) & (first_row > 0), 0.0))
            tl.debug_barrier()  # Every thread must have read the first row.
            tl.store(estimates + block, weights, block < count)
        tl.debug_barrier()  # Other threads read them next.
    return finite


@triton.jit
def _load_bits(weights: tl.tensor, first: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Weights are from 0 to 1, so their bits order them. Past the end stands a negative number."""
    block = first + tl.arange(0, _CHUNK)
    return tl.load(weights + block, block < count, -1.0).to(tl.int32, bitcast=True)


@triton.jit
def _list_heaviest(keep: tl.tensor, weights: tl.tensor, count: tl.tensor, places: tl.tensor) -> None:
    """Few programs run, so the time is that of the reductions in a row, and each round tries several thresholds.

    The `sure` blocks have bits from `high` up. Those from `low` up fill the other places, the lower blocks first.
    """
    held = _load_bits(weights, 0, count)
    low, high, sure, possible = count * 0, count * 0 + _TWO_BITS, count * 0, count
    while (high - low > 1) & (possible > places):
        step = tl.cdiv(high - low, _MARKS)
        marks = tl.minimum(low + step * (1 + tl.arange(0, _MARKS)), high)[:, None]
        reached = (held[None, :] >= marks).to(tl.int32)
        for first in range(_CHUNK, count, _CHUNK):
            reached += (_load_bits(weights, first, count)[None, :] >= marks).to(tl.int32)
        counts = tl.sum(reached, 1)
        enough = counts >= places
        possible, sure = tl.min(tl.where(enough, counts, possible)), tl.max(tl.where(enough, sure, counts))
        low += step * tl.sum(enough.to(tl.int32))
        high = tl.minimum(low + step, high)
    spare = places - sure
    for first in range(0, count, _CHUNK):
        bits = _load_bits(weights, first, count)
        kinds = tl.where(bits >= high, 1 << 16, (bits >= low).to(tl.int32))  # One scan counts both.
        ranks, totals = tl.cumsum(kinds, 0), tl.sum(kinds, 0)
        kept = (bits >= high) | ((bits >= low) & ((ranks & 0xFFFF) <= spare))
        tl.store(keep + (ranks >> 16) + tl.minimum(ranks & 0xFFFF, spare) - 1, 1 + first + tl.arange(0, _CHUNK), kept)
        taken = tl.minimum(totals & 0xFFFF, spare)
        keep, spare = keep + (totals >> 16) + taken, spare - taken


@triton.jit
def sparsetile_rank_blocks(lists: tl.tensor, cache: Cache, work: Work, sizes: tl.tuple) -> None:
    """`sizes` holds the width of a list."""
    heads, _, rows, columns = values_of(work.sizes)
    width = values_of(sizes)[0]
    plane, batch = tl.program_id(0).to(tl.int64), tl.program_id(0) // heads
    keep, weights = lists + plane * width, work.estimates + plane * rows * columns
    blocks, end, places = _contest(work, key_span(cache, batch).length)
    sound, kept = ~is_refused(cache, batch), tl.minimum(blocks, 1)
    if end > 1:
        sound &= _merge_rows(weights, rows, columns, end - 1)
        if sound:
            _list_heaviest(keep + 1, weights, end - 1, places)
            kept += places
    if sound:
        keep_all(keep, 0, tl.minimum(blocks, 1))
        keep_all(keep + (kept - end), end, blocks)
        kept += tl.maximum(blocks - end, 0)
        fill(keep + kept, width - kept, _LIST_END)
    else:
        fill(keep, width, -1)


def _tiling(dim: int, element_size: int) -> Tiling:
    """Queries by blocks. A step reads 18 KB at head dim 128, so that several programs share an SM."""
    row_bytes = padded(dim) * element_size
    return Tiling(own=16, step=64 if row_bytes <= 256 else 32, warps=4, stages=3 if row_bytes <= 512 else 1)


def plan(call: Choice) -> Plan:
    steps, (batch, tokens, heads, dim), kv_heads = Steps(call), call.q.shape, call.k.shape[2]
    if not call.q.numel():
        return steps.returning(steps.full(call.lists_shape, LIST_END, torch.int32))
    lists, rows = steps.empty(call.lists_shape, torch.int32), tokens * heads // kv_heads
    cache, page_size = describe_cache(steps, call.reader, CHOICE_FAULTS)
    work = Work(
        steps.empty((batch * kv_heads, rows, call.columns), torch.float32),
        unspecialized(kv_heads, heads // kv_heads, rows, call.columns),
        unspecialized(call.block_size, call.top_k, call.fixed_share, call.latest),
    )
    align, tiling = cache_alignment(call.summaries, call.q), _tiling(dim, call.q.element_size())
    config = configure((dim, dim), tiling, (0, 0), align, OWN_PRECISION.get(call.q.dtype, "ieee"))
    programs = batch * kv_heads * -(-rows // tiling.own) * -(-call.columns // tiling.step)
    arguments = view(call.q, align), view(as_stored(call.summaries), align), cache, work, page_size, config
    steps.launch(TritonKernel(sparsetile_estimate_blocks, tiling.warps, tiling.stages), programs, arguments)
    ranking = lists, cache, work, unspecialized(lists.shape[3])
    steps.launch(TritonKernel(sparsetile_rank_blocks, _RANKING_WARPS), batch * kv_heads, ranking)
    return steps.returning(lists)
