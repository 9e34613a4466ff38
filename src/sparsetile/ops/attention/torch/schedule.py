"""Which keys each tile of queries visits, and which tiles are computed together.

A tile is up to 128 queries of one sequence and head. Tiles with similar amounts of work form a batch, whatever their
sequence or head, so a few large matrix products serve per-head masks, small blocks and many short sequences alike.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.attention.call import SINKS_ONLY, Call
from sparsetile.ops.attention.mask_building.lists import in_order
from sparsetile.ops.attention.mask_parts import BAD_ROW, LIST_END, RANGE_GROUP, WHOLE, plane_index, rows_of

_TILE = 128
_FAR = 2**40  # a window bound that hides nothing
_PLANNED_PAIRS = 2**20  # pairs of tiles that are classified at once
_LEAST_FILL = 0.75  # a batch pads its tiles to the widest; none has less than this share of real keys


class Tiles(NamedTuple):
    """Tiles of queries. Each field is a column `(N, 1)`."""

    batch: Tensor
    head: Tensor
    first: Tensor  # the first query's position in its sequence
    height: Tensor
    diagonal: Tensor  # the key that the sequence's query 0 sits on
    start_q: Tensor  # the sequence's first token, among those of all sequences
    start_k: Tensor
    keys: Tensor  # of the sequence
    left: Tensor
    sinks: Tensor
    spoiled: Tensor  # bool: its row of the block mask, or its head's number of sink tokens, was a bad value

    def take(self, index: Tensor) -> "Tiles":
        return Tiles(*(field[index] for field in self))


class Span(NamedTuple):
    """Some of the keys that a batch visits. Each tensor is `(N, width)`."""

    positions: Tensor  # in aligned runs of 16; padding lies past the sequence's end
    sources: Tensor  # the same, but padding repeats a key that the tile visits anyway, and so brings in no NaN
    rows: Tensor  # where `sources` are in k and v, flattened to (tokens * heads, channels)
    unmasked: int  # this many leading keys are seen by every query


class Batch(NamedTuple):
    """Tiles that are computed together. Each tensor is `(N, height)`."""

    tiles: Tiles
    positions: Tensor  # padding repeats the tile's last query
    real: Tensor  # False for padding
    rows: Tensor  # where the queries are in q, flattened to (tokens * heads, channels)
    spans: list[Span]


class _Visits(NamedTuple):
    """For each tile a list of key tiles: first those that need no masking, then the others, each in rising order."""

    lists: Tensor  # end to end
    start: Tensor  # (N,), as are the rest
    length: Tensor  # in tiles
    unmasked: Tensor
    width: Tensor  # in keys


def batches(call: Call, sound: Tensor | None) -> Iterator[Batch]:
    """Every query of every `sound` sequence, once. Those that see no key come in batches without spans."""
    budget = _step_elements(call.q)
    channels = call.q.shape[-1] + call.v.shape[-1]
    for tiles in _alike(call, _all_tiles(call, sound)):
        visits = _visits(call, tiles)
        height = int(tiles.height.max())
        keys_per_step = max(budget // (height + channels), _TILE)
        for members, width in _pack(visits.width, keys_per_step, least_width=channels):
            yield _batch(call, tiles.take(members), height, _spans(call, tiles, visits, members, width, keys_per_step))


def right_bound(call: Call) -> int:
    return _FAR if call.right < 0 else call.right


def _step_elements(q: Tensor) -> int:
    """Scores and gathered keys in one step: what the CPU's caches hold, or enough to hide an accelerator's launches."""
    return 2**20 * min(torch.get_num_threads(), 8) if q.is_cpu else 2**24


def _tile_size(block: int) -> int:
    return math.gcd(block, _TILE)  # A call without a mask has blocks of 0, which gives _TILE.


def sequences(x: Tensor, cu_seqlens: Tensor | None, sound: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each sequence's first token and length. One that is not sound has no tokens."""
    if cu_seqlens is None or sound is None:
        starts = torch.arange(len(x), device=x.device) * x.shape[1]
        return starts, torch.full_like(starts, x.shape[1])
    bounds = cu_seqlens.long()
    return bounds[:-1], bounds.diff() * sound.to(x.device)


def _windows(call: Call) -> tuple[Tensor, Tensor]:
    """Each head's left bound, such that `j >= c - left` always applies, and its number of sink tokens."""
    lefts, sinks = (
        torch.full((call.q.shape[-2],), shared, device=call.q.device) if own is None else own.long()
        for own, shared in ((call.lefts, call.left), (call.sinks, call.sink_tokens))
    )
    return torch.where(lefts == SINKS_ONLY, -1, lefts.masked_fill(lefts < 0, _FAR)), sinks


def _all_tiles(call: Call, sound: Tensor | None) -> Tiles:
    heads, size = call.q.shape[-2], _tile_size(call.block_q)
    start_q, queries = sequences(call.q, call.cu_seqlens_q, sound)
    start_k, keys = sequences(call.k, call.cu_seqlens_k, sound)
    per_head = (queries + size - 1) // size
    counts = per_head * heads
    b = torch.repeat_interleave(counts)
    rank = torch.arange(len(b), device=b.device) - (counts.cumsum(0) - counts)[b]
    head, first = rank // per_head[b], rank % per_head[b] * size
    height = (queries[b] - first).clamp_max(size)
    lefts, sinks = _windows(call)
    fields = (b, head, first, height, (keys - queries)[b], start_q[b], start_k[b], keys[b], lefts[head], sinks[head])
    spoiled = sinks[head] < 0
    if call.keep is not None and call.keep.shape[3]:
        marks = rows_of(call.mask._replace(keep=call.keep[..., :1]), heads, b, head, first // call.block_q)[:, 0]
        spoiled |= marks == (-1 if call.mask.listed else BAD_ROW)
    return Tiles(*(field[:, None] for field in (*fields, spoiled)))


def _alike(call: Call, tiles: Tiles) -> Iterator[Tiles]:
    """Groups, small enough to plan at once, in which heights and sequence lengths differ by at most a factor of 2."""
    columns = (tiles.keys[:, 0] // _tile_size(call.block_k) + 1).float()
    if call.keep is not None and call.mask.listed:
        columns.fill_(call.keep.shape[3] * call.block_k // _tile_size(call.block_k))
    elif call.keep is None and call.ranges is not None:
        columns = (_reach(call, tiles)[1].sum(1) + 1).float()
    classes = columns.log2().ceil() * 16 + tiles.height[:, 0].float().log2().ceil()
    for value in classes.unique().tolist():
        members = (classes == value).nonzero()[:, 0]
        for part in members.split(max(_PLANNED_PAIRS // int(columns[members].max()), 1)):
            yield tiles.take(part)


def _range_bounds(call: Call, tiles: Tiles) -> Tensor:
    """`(N, 2, R, 4)`, for the groups of each tile's first and last query. A tile spans at most two."""
    assert call.range_bounds is not None
    b, h = plane_index(call.range_bounds, call.q.shape[-2], tiles.batch, tiles.head)
    return call.range_bounds[b, h, :, torch.cat((tiles.first, tiles.first + tiles.height - 1), 1) // RANGE_GROUP]


def _reach(call: Call, tiles: Tiles) -> tuple[Tensor, Tensor]:
    """The first key tile that each range reaches, and the number from there to its last. Both are `(N, R)`."""
    size, bounds = _tile_size(call.block_k), _range_bounds(call, tiles)
    first = bounds[..., 0].amin(1) // size
    return first, ((bounds[..., 1].amax(1) + size - 1) // size - first).clamp(min=0)


def _candidates(call: Call, tiles: Tiles) -> tuple[Tensor, Tensor | None]:
    """The first keys of the key tiles that each tile may visit, and their blocks' bytes in a mask of bytes."""
    size, mask, keys = _tile_size(call.block_k), call.mask, int(tiles.keys.max())
    if call.keep is None and call.ranges is not None:
        first, count = (x[..., None] for x in _reach(call, tiles))
        steps = torch.arange(int(count.max()), device=count.device)
        return in_order((first + steps).masked_fill(steps >= count, LIST_END).flatten(1)).long() * size, None
    if call.keep is None or keys == 0:
        return torch.arange(0, max(keys, 1), size, device=tiles.keys.device).expand(len(tiles.keys), -1), None
    rows = rows_of(mask, call.q.shape[-2], tiles.batch[:, 0], tiles.head[:, 0], tiles.first[:, 0] // call.block_q)
    if mask.listed:
        within = torch.arange(0, min(call.block_k, keys), size, device=rows.device)
        return (rows.long().masked_fill(rows < 0, keys)[..., None] * call.block_k + within).flatten(1), None
    low = torch.arange(0, keys, size, device=rows.device)
    return low.expand(len(rows), -1), rows[:, low // call.block_k]


def _in_ranges(call: Call, tiles: Tiles, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The key tiles in which the ranges leave a pair visible, and those in which they hide none."""
    some, whole = torch.zeros_like(low, dtype=torch.bool), torch.zeros_like(low, dtype=torch.bool)
    for bounds in _range_bounds(call, tiles).unbind(2):
        first, end, shared_first, shared_end = bounds[..., None].unbind(2)
        some |= ((first <= high[:, None]) & (low[:, None] < end)).any(1)
        whole |= ((shared_first <= low[:, None]) & (high[:, None] < shared_end)).all(1)
    # The bounds also span the gaps between the queries' ranges, so a tile that they cut needs a closer look.
    assert call.ranges is not None
    for pairs in (some & ~whole).nonzero().split(_PLANNED_PAIRS // _TILE):
        tile, place = pairs.unbind(1)
        own, offsets = tiles.take(tile), torch.arange(_tile_size(call.block_q), device=low.device)
        b, h = plane_index(call.ranges, call.q.shape[-2], own.batch, own.head)
        first, end = call.ranges[b, h, :, own.first + torch.minimum(offsets, own.height - 1)].flatten(1, 2).unbind(2)
        some[tile, place] = ((first <= high[tile, place, None]) & (low[tile, place, None] < end)).any(1)
    return some, whole


def _visits(call: Call, tiles: Tiles) -> _Visits:
    size, right, (low, kept) = _tile_size(call.block_k), right_bound(call), _candidates(call, tiles)
    high = torch.minimum(low + size, tiles.keys) - 1
    top = tiles.first + tiles.diagonal
    bottom = top + tiles.height - 1
    some = (low <= high) & (low <= bottom + right) & ((high >= top - tiles.left) | (low < tiles.sinks))
    whole = (high == low + size - 1) & (high <= top + right) & ((low >= bottom - tiles.left) | (high < tiles.sinks))
    if kept is not None:
        some &= kept != 0
    if call.ranges is not None:
        reached, covered = _in_ranges(call, tiles, low, high)
        exempt = False if kept is None else kept == WHOLE
        some, whole = some & (reached | exempt), whole & (covered | exempt)
    if call.cuts is not None:
        planes = plane_index(call.cuts, call.q.shape[-2], tiles.batch, tiles.head)
        whole &= call.cuts[(*planes, tiles.first // call.block_q, low * some // call.block_k)] < 0
    whole &= some
    tile, _, place = torch.stack((whole, some & ~whole), 1).nonzero().unbind(1)
    count = some.sum(1)
    widths = ((high - low + 1) * some).sum(1)
    return _Visits(low[tile, place] // size, count.cumsum(0) - count, count, whole.sum(1), widths)


def _pack(widths: Tensor, keys_per_step: int, least_width: int) -> Iterator[tuple[Tensor, int]]:
    """The members of each batch, and the widest one's number of keys. Even a narrow tile takes room for its queries."""
    ordered, order = widths.sort(descending=True, stable=True)
    negated, begin = (-ordered).tolist(), 0
    while begin < len(negated):
        width = -negated[begin]
        room = max(keys_per_step // max(width, least_width), 1)
        end = min(bisect_right(negated, -width * _LEAST_FILL), begin + room)
        yield order[begin:end], width
        begin = end


def _batch(call: Call, tiles: Tiles, height: int, spans: Iterator[Span]) -> Batch:
    offsets = torch.arange(height, device=tiles.first.device)
    positions = tiles.first + torch.minimum(offsets, tiles.height - 1)
    rows = (tiles.start_q + positions) * call.q.shape[-2] + tiles.head
    return Batch(tiles, positions, offsets < tiles.height, rows, list(spans))


def _spans(call: Call, tiles: Tiles, visits: _Visits, members: Tensor, width: int, most: int) -> Iterator[Span]:
    if width == 0:
        return
    size, device = _tile_size(call.block_k), members.device
    keys, count = tiles.keys[members], visits.length[members, None]
    slots = torch.arange((width + size - 1) // size, device=device)
    listed = visits.lists[visits.start[members, None] + torch.minimum(slots, count - 1)]
    low = torch.where(slots < count, listed, keys // size + 1) * size
    positions = (low[..., None] + torch.arange(min(size, width), device=device)).flatten(1)[:, :width]
    sources = torch.where(positions < keys, positions, positions[:, :1])
    heads, key_heads = call.q.shape[-2], call.k.shape[-2]
    rows = (tiles.start_k[members] + sources) * key_heads + tiles.head[members] // (heads // key_heads)
    unmasked, step = int(visits.unmasked[members].min()) * size, most // size * size
    for begin in range(0, width, step):
        part = slice(begin, begin + step)
        yield Span(positions[:, part], sources[:, part], rows[:, part], max(unmasked - begin, 0))
