"""Turns the workspace into masses, and keeps the heaviest blocks. One warp takes one row of the mask.

Nothing is sorted. Masses are not negative, so their bits order them as integers do, and bisection on the bits closes in
on the lightest kept block. It ends with one block undecided, or several of equal mass, which are taken from the left.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.ops.attention.mask_parts import BAD_ROW
from sparsetile.ops.attention.portable.cache import Cache
from sparsetile.ops.attention.portable.problem import find_span
from sparsetile.ops.attention.selection.portable.cache import is_spoiled
from sparsetile.ops.attention.selection.portable.scoring import (
    Work,
    find_keys,
    finite_peak,
    group_row,
    key_groups_seen,
    keys_seen,
)
from sparsetile.runtime.triton_launch import values_of

_CHUNK = tl.constexpr(512)
_BAD_ROW = tl.constexpr(BAD_ROW)
_INFINITY_BITS = tl.constexpr(0x7F800000)


class Target(NamedTuple):
    keep: Any  # bytes or lists that keep nothing, `(B, H, rows, width)`
    row_starts: Any  # with these, B is 1
    sizes: Any  # unspecialized: the last three
    scores: Any  # fp32 zeros `(B, H, rows, cols)`, or None
    score_sizes: Any  # unspecialized: the last two


class Limits(NamedTuple):
    """A value for each head, or None."""

    top_ps: Any
    top_ks: Any


class Candidates(NamedTuple):
    """The blocks of a row that compete, which are neighbours."""

    masses: Any
    first: Any
    count: Any
    held: Any  # the first chunk of `masses`, which stays in registers


class Amount(NamedTuple):
    mass: Any
    blocks: Any


@triton.jit
def _own_rows(target: Target, batch: tl.tensor, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where a sequence's rows for one head begin, and their number."""
    heads, rows, width = values_of(target.sizes)
    if target.row_starts is None:
        first = (batch.to(tl.int64) * heads + head) * rows
    else:
        start = tl.load(target.row_starts + batch)
        first = head.to(tl.int64) * rows + start
        rows = tl.load(target.row_starts + batch + 1) - start
    return target.keep + first * width, rows


@triton.jit
def _own_scores(target: Target, batch: tl.tensor, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    rows, columns = values_of(target.score_sizes)
    return target.scores + ((batch.to(tl.int64) * values_of(target.sizes)[0] + head) * rows + row) * columns


@triton.jit
def _add_masses(
    masses: tl.tensor, starts: tl.tensor, cells: tl.tensor, blocks: tl.tensor, begun: tl.tensor, parts: tl.constexpr
) -> None:
    """Adds the softmax of the groups whose `cells` visible values begin at `starts`. A block has `parts` cells."""
    groups: tl.constexpr = starts.shape[0]
    width: tl.constexpr = _CHUNK // groups
    peak, total = tl.full((groups,), float("-inf"), tl.float32), tl.full((groups,), 0.0, tl.float32)
    for first in range(0, blocks * parts, width):
        cell = (first + tl.arange(0, width))[None, :]
        values = tl.load(starts[:, None] + cell, cell < cells[:, None], float("-inf"))
        higher = tl.maximum(peak, tl.max(values, 1))
        base = finite_peak(higher)
        total = total * tl.exp2(peak - base) + tl.sum(tl.exp2(values - base[:, None]), 1)
        peak = higher
    peak, factor = finite_peak(peak)[:, None], 1 / tl.where(cells > 0, total, 1.0)[:, None]
    for first in range(0, blocks, width):
        block = first + tl.arange(0, width)
        mass = tl.load(masses + block, (block < blocks) & begun, 0.0)
        for part in range(parts):
            cell = block[None, :] * parts + part
            values = tl.load(starts[:, None] + cell, cell < cells[:, None], float("-inf"))
            mass += tl.sum(tl.exp2(values - peak) * factor, 0)
        tl.debug_barrier()  # The masses replace the first group's values, which every thread must have read.
        tl.store(masses + block, mass, block < blocks)
    tl.debug_barrier()  # Other threads read them next.


@triton.jit
def _sum(masses: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    sums = tl.full((_CHUNK,), 0.0, tl.float32)
    for first in range(begin, end, _CHUNK):
        block = first + tl.arange(0, _CHUNK)
        sums += tl.load(masses + block, block < end, 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _store_shares(scores: tl.tensor, masses: tl.tensor, blocks: tl.tensor, total: tl.tensor) -> None:
    for first in range(0, blocks, _CHUNK):
        block = first + tl.arange(0, _CHUNK)
        shares = tl.load(masses + block, block < blocks) / tl.where(total == 0, 1.0, total)
        tl.store(scores + block, shares, block < blocks)


@triton.jit
def _load_chunk(masses: tl.tensor, first: tl.tensor, count: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Past the end stands a negative number, which is below every threshold."""
    block = first + tl.arange(0, size)
    return tl.load(masses + block, block < count, -1.0)


@triton.jit
def find_candidates(masses: tl.tensor, first: tl.tensor, count: tl.tensor, chunk: tl.constexpr) -> Candidates:
    return Candidates(masses, first, count, _load_chunk(masses, 0, count, chunk))


@triton.jit
def _amount_above(candidates: Candidates, bits: tl.tensor, forced: Amount) -> Amount:
    """Of the forced blocks and the candidates above `bits`. The sum has a fixed order, so it never rises with them."""
    above = candidates.held.to(tl.int32, bitcast=True) > bits
    masses, blocks = tl.where(above, candidates.held, 0.0), above.to(tl.int32)
    size: tl.constexpr = candidates.held.shape[0]
    for first in range(size, candidates.count, size):
        chunk = _load_chunk(candidates.masses, first, candidates.count, size)
        above = chunk.to(tl.int32, bitcast=True) > bits
        masses += tl.where(above, chunk, 0.0)
        blocks += above.to(tl.int32)
    return Amount(forced.mass + tl.sum(masses, 0), forced.blocks + tl.sum(blocks, 0))


@triton.jit
def keep_heaviest(keep: tl.tensor, candidates: Candidates, forced: Amount, goal: Amount) -> tl.tensor:
    """Candidates whose bits are above `high` are kept, those below `low` are not, and the others are undecided.

    `keep` is the first candidate's place. Returns how many entries it has added to a list.
    """
    low, high = tl.cast(0, tl.int32), tl.cast(_INFINITY_BITS, tl.int32)
    kept_mass, kept_blocks, possible_blocks = forced.mass, forced.blocks, forced.blocks + candidates.count
    while (low < high) & (possible_blocks - kept_blocks > 1):
        middle = low + (high - low) // 2
        above = _amount_above(candidates, middle, forced)
        if (above.mass >= goal.mass) | (above.blocks >= goal.blocks):
            low, possible_blocks = middle + 1, above.blocks
        else:
            high, kept_mass, kept_blocks = middle, above.mass, above.blocks
    earlier, listed = 0, 0
    size: tl.constexpr = candidates.held.shape[0]
    for first in range(0, candidates.count, size):
        chunk = _load_chunk(candidates.masses, first, candidates.count, size)
        bits = chunk.to(tl.int32, bitcast=True)
        undecided = ((bits >= low) & (bits <= high)).to(tl.int32)
        rank = earlier + tl.cumsum(undecided, 0) - undecided
        needed = (kept_mass + rank * chunk < goal.mass) & (kept_blocks + rank < goal.blocks)
        block = first + tl.arange(0, size)
        kept = (bits > high) | ((bits >= low) & needed)
        if keep.dtype.element_ty == tl.int32:
            tl.store(keep + listed + tl.cumsum(kept.to(tl.int32), 0) - 1, candidates.first + block, kept)
            listed += tl.sum(kept.to(tl.int32), 0)
        else:
            tl.store(keep + block, kept, block < candidates.count)
        earlier += tl.sum(undecided, 0)
    return listed


@triton.jit
def keep_all(keep: tl.tensor, begin: tl.tensor, end: tl.tensor) -> None:
    """Each block goes to the place of its own number, in a list too."""
    for first in range(begin, end, _CHUNK):
        block = first + tl.arange(0, _CHUNK)
        tl.store(keep + block, block if keep.dtype.element_ty == tl.int32 else block < end, block < end)


@triton.jit
def fill(keep: tl.tensor, entries: tl.tensor, value: tl.constexpr) -> None:
    for first in range(0, entries, _CHUNK):
        at = first + tl.arange(0, _CHUNK).to(tl.int64)
        tl.store(keep + at, value, at < entries)


@triton.jit
def _mark(keep: tl.tensor, entries: tl.tensor) -> None:
    fill(keep, entries, -1 if keep.dtype.element_ty == tl.int32 else _BAD_ROW)


@triton.jit
def sparsetile_choose_blocks(
    work: Work,
    target: Target,
    limits: Limits,
    top_p: tl.tensor,
    cap: tl.tuple,
    geometry: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """`cap` holds `top_k`. Blocks that are not visible are left as they are."""
    first_plane, _, first_row, rows, _ = values_of(work.band)
    top_k, width = values_of(cap)[0], values_of(target.sizes)[2]
    lists: tl.constexpr = target.keep.dtype.element_ty == tl.int32
    heads = values_of(work.heads)[0]
    sharing = values_of(work.heads)[1] if geometry.share_heads else 1
    plane, in_band = tl.program_id(0) // rows * sharing, tl.program_id(0) % rows
    batch, head, row = (first_plane + plane) // heads, (first_plane + plane) % heads // sharing, first_row + in_band
    queries, keys = find_span(work.queries, batch), find_keys(work.keys, work.cache, batch)
    reach = keys_seen(queries, keys, row * geometry.block_q, geometry.block_q, geometry.causal)
    blocks = tl.cdiv(reach, geometry.block_k)
    if blocks == 0:
        return

    per_block: tl.constexpr = geometry.block_q // geometry.group_q
    at_once: tl.constexpr = min(per_block, 4)
    cell_tokens: tl.constexpr = geometry.cell * geometry.group_k
    masses = group_row(work, plane, in_band * per_block, geometry, config)
    for first in range(0, sharing * per_block, at_once):
        group = in_band * per_block + first % per_block + tl.arange(0, at_once)
        first_query = first_row * geometry.block_q + group * geometry.group_q
        cells = tl.cdiv(key_groups_seen(queries, keys, first_query, geometry.group_q, geometry), geometry.cell)
        starts = group_row(work, plane + first // per_block, group, geometry, config)
        _add_masses(masses, starts, cells, blocks, first > 0, geometry.block_k // cell_tokens)

    keep = _own_rows(target, batch, head)[0] + row.to(tl.int64) * width
    total = _sum(masses, 0, blocks)
    if target.scores is not None:
        _store_shares(_own_scores(target, batch, head, row), masses, blocks, total)
    if total != total:
        if blocks <= width:
            keep_all(keep, 0, blocks)
        else:  # A list has no room for them all. The mark also makes attention show the NaN.
            _mark(keep, width)
        return
    if limits.top_ks is not None:
        top_k = tl.minimum(tl.maximum(tl.load(limits.top_ks + head), 1), top_k)
    begin, end, forced_mass = 0, blocks, 0.0
    if geometry.causal:
        diagonal = row * geometry.block_q + keys.length - queries.length
        begin, end = 1, tl.maximum(diagonal // geometry.block_k, 1)
        if geometry.lag > 0:  # A short last row counts as a whole one, or it would depend on the tokens that follow.
            top_k -= tl.cdiv(diagonal + geometry.block_q, geometry.block_k) - blocks
        forced_mass = tl.load(masses) + _sum(masses, end, blocks)
        keep_all(keep, 0, 1)
        if not lists:
            keep_all(keep, end, blocks)
    if limits.top_ps is not None:
        top_p = tl.load(limits.top_ps + head)
    goal = Amount(tl.where(top_p < 1, top_p * total, float("inf")), top_k)
    candidates = find_candidates(masses + begin, begin, end - begin, _CHUNK)
    listed = keep_heaviest(keep + begin, candidates, Amount(forced_mass, blocks - (end - begin)), goal)
    if lists:
        keep_all(keep + (begin + listed - end), end, blocks)


@triton.jit
def sparsetile_mark_bad_rows(
    target: Target, sound: tl.tensor, limits: Limits, flags: Limits, cache: Cache, page_size: tl.constexpr
) -> None:
    """One program for each sequence and head, after the other kernels."""
    heads, _, width = values_of(target.sizes)
    batch, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    bad = head < 0
    if limits.top_ps is not None:
        share = tl.load(limits.top_ps + head)
        bad = (share <= 0) | (share > 1) | (share != share)
        tl.store(flags.top_ps, 1, bad)
    if limits.top_ks is not None:
        too_few = tl.load(limits.top_ks + head) < 1
        tl.store(flags.top_ks, 1, too_few)
        bad |= too_few
    if sound is not None:
        bad |= tl.load(sound + batch) == 0
    keep, rows = _own_rows(target, batch, head)
    if cache.lengths is not None:  # noqa: SIM102
        if ~bad & (rows > 0):
            bad = is_spoiled(cache, batch, page_size)
    _mark(keep, tl.where(bad, rows.to(tl.int64) * width, 0))
    if target.scores is not None:
        all_rows, columns = values_of(target.score_sizes)
        fill(_own_scores(target, batch, head, 0), tl.where(bad, all_rows.to(tl.int64) * columns, 0), float("nan"))
