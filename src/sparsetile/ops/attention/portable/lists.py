"""The blocks that a mask's `keep` leaves to each program, as a list in rising order."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.mask_building.turning import distinct_sizes, lists_by_column
from sparsetile.ops.attention.mask_parts import BAD_ROW
from sparsetile.ops.attention.portable.tiles import clamp
from sparsetile.runtime.form import broadcast_strides
from sparsetile.runtime.plan import Steps
from sparsetile.runtime.triton_launch import TritonKernel, unspecialized, values_of

_CHUNK = tl.constexpr(256)
_BAD_ROW = tl.constexpr(BAD_ROW)

COUNTED = tl.constexpr(0)
"""Made from `n` bytes: the bad row's mark, room for `n` blocks, and two integers for every 32 of the columns 0 to `n`.
Those are the number of kept blocks before them, and a bit for each."""

SEARCHED = tl.constexpr(1)
"""The mask's own lists of `n` entries, or what `lists_by_column` makes of them for `n` columns."""

EVERY_BLOCK = tl.constexpr(2)
"""There is no `keep`."""


class Part(NamedTuple):
    """A tensor of the mask, with a contiguous plane for each sequence and head."""

    data: Any
    sizes: Any  # unspecialized: the batch and head strides in some unit, that unit, and the heads that share a plane


def make_part(x: Any, heads: int) -> Part:
    batch_stride, head_stride = broadcast_strides(x)[:2]
    unit = math.gcd(batch_stride, head_stride) or 1
    return Part(x, unspecialized(batch_stride // unit, head_stride // unit, unit, max(heads // max(x.shape[1], 1), 1)))


@triton.jit
def plane_of(part: Part, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    batch_stride, head_stride, unit, sharing = values_of(part.sizes)
    return part.data + (batch.to(tl.int64) * batch_stride + (head // sharing).to(tl.int64) * head_stride) * unit


class Lists(NamedTuple):
    """Their form is a run-time value, since a mask's length decides how it is stored."""

    planes: Any
    row_starts: Any  # any address if the mask has none
    sizes: Any  # unspecialized: the form, `n`, the rows of `keep`, and the entries of `row_starts`


@triton.jit
def _counted_size(columns: tl.tensor) -> tl.tensor:
    return columns + columns // 32 * 2 + 3


@triton.jit
def sparsetile_attention_list_blocks(keep: tl.tensor, lists: tl.tensor, sizes: tl.tuple) -> None:
    heads, rows, columns, batch_stride, head_stride, row_stride, column_stride = values_of(sizes)
    program = tl.program_id(0).to(tl.int64)
    plane = program // rows
    keep += plane // heads * batch_stride + plane % heads * head_stride + program % rows * row_stride
    lists += program * _counted_size(columns)
    count = 0
    for first in range(0, columns + 1, _CHUNK):
        column = first + tl.arange(0, _CHUNK)
        kept = (tl.load(keep + column.to(tl.int64) * column_stride, column < columns, 0) != 0).to(tl.int32)
        tl.store(lists + 1 + count + tl.cumsum(kept, 0) - kept, column, kept != 0)
        word, words = first // 32 + tl.arange(0, _CHUNK // 32), tl.reshape(kept, (_CHUNK // 32, 32))
        counts, summaries = tl.sum(words, 1), lists + 1 + columns + 2 * word
        tl.store(summaries, count + tl.cumsum(counts, 0) - counts, word <= columns // 32)
        tl.store(summaries + 1, tl.sum(words << tl.arange(0, 32)[None, :], 1), word <= columns // 32)
        count += tl.sum(counts, 0)
    tl.store(lists, -(tl.load(keep, columns > 0, 0) == _BAD_ROW).to(tl.int32))


def _count_bytes(steps: Steps, keep: Any, transposed: bool) -> tuple[Any, int]:
    strides, (rows, columns), (batch, heads) = [*broadcast_strides(keep)], keep.shape[2:], distinct_sizes(keep)
    if transposed:
        strides[2:], rows, columns = strides[:1:-1], columns, rows
    lists = steps.empty((batch, heads, rows, _counted_size.fn(columns)), torch.int32)
    arguments = keep.seen_as(dtype=torch.uint8), lists, unspecialized(heads, rows, columns, *strides)
    steps.launch(TritonKernel(sparsetile_attention_list_blocks, warps=1), batch * heads * rows, arguments)
    return lists, columns


def list_blocks(steps: Steps, spec: Call, transposed: bool = False) -> Lists:
    """The key blocks of each query block, or the reverse. Planes that share their memory share their lists."""
    keep, starts, (rows, columns) = spec.keep, spec.row_starts, spec.mask.shape[2:]
    lists: Any
    if keep is None:
        form, lists, size = EVERY_BLOCK, spec.ranges, 0
    elif not spec.mask.listed:
        form, (lists, size) = COUNTED, _count_bytes(steps, keep, transposed)
    elif transposed:
        form, lists, size = SEARCHED, lists_by_column(steps, keep, columns), columns
    else:
        form, lists, size = SEARCHED, keep, keep.shape[3]
    sizes = form.value, size, rows if keep is None else keep.shape[2], 0 if starts is None else starts.shape[0]
    return Lists(make_part(lists, spec.q.shape[-2]), lists if starts is None else starts, unspecialized(*sizes))


class List(NamedTuple):
    """That of one program. Its sequence has the blocks from `offset` to `offset + limit`."""

    form: Any
    blocks: Any
    size: Any  # `n` if it is COUNTED, and else its entries
    offset: Any
    limit: Any
    bad: Any  # its row was built from bad values


@triton.jit
def find_list(lists: Lists, batch: tl.tensor, head: tl.tensor, own_tile: tl.tensor, config: tl.constexpr) -> List:
    form, size, rows, entries = values_of(lists.sizes)
    starts = lists.row_starts + tl.where(entries > 2, batch, 0)
    start = clamp(tl.load(starts, entries > 0, 0), 0, rows)
    owned = clamp(tl.load(starts + 1, entries > 0, rows), start, rows) - start
    own, plane = own_tile // config.owners_per_block, plane_of(lists.planes, batch, head)
    if config.transposed:
        first, end = tl.load(plane + own, form == SEARCHED, 0), tl.load(plane + own + 1, form == SEARCHED, 0)
        place = tl.where(form == COUNTED, own.to(tl.int64) * _counted_size(size) + 1, first.to(tl.int64) + size + 1)
        found = List(form, plane + place, tl.where(form == COUNTED, size, end - first), start, owned, batch < 0)
    else:
        row = plane + (start + own).to(tl.int64) * tl.where(form == COUNTED, _counted_size(size), size)
        bad = tl.load(row, (own < owned) & (form != EVERY_BLOCK), 0) < 0
        found = List(form, row + (form == COUNTED).to(tl.int32), size, 0, tl.where(own < owned, 2**30, 0), bad)
    return found


@triton.jit
def _count_ones(x: tl.tensor) -> tl.tensor:
    """Of 31 bits."""
    x -= (x >> 1) & 0x55555555
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return ((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24


@triton.jit
def _rank(found: List, tile: tl.tensor, counted: tl.constexpr, per_block: tl.constexpr) -> tl.tensor:
    tile = tile.to(tl.int32)
    block = tl.minimum(tile // per_block, found.limit) + found.offset
    if counted:
        summary = found.blocks + found.size + block // 32 * 2
        word = tl.load(summary + 1, found.limit > 0, 0)
        rank = tl.load(summary, found.limit > 0, 0) + _count_ones(word & ~(-1 << block % 32))
        kept = (word >> block % 32) & 1 != 0
    else:
        size = tl.where((found.limit > 0) & ~found.bad, found.size, 0)
        rank, end = size * 0, size
        while rank < end:
            middle = rank + (end - rank) // 2
            before = tl.load(found.blocks + middle) < block
            rank, end = tl.where(before, middle + 1, rank), tl.where(before, end, middle)
        kept = tl.load(found.blocks + rank, rank < size, -1) == block
    return rank * per_block + tl.where(kept & (tile // per_block < found.limit), tile % per_block, 0)


@triton.jit
def rank_tiles(found: List, tiles: tl.tuple, config: tl.constexpr) -> tl.tuple:
    """For each of some tiles, how many of the list's tiles come before it."""
    if found.form == COUNTED:
        ranks = [_rank(found, tile, True, config.steps_per_block) for tile in tiles]
    elif found.form == SEARCHED:
        ranks = [_rank(found, tile, False, config.steps_per_block) for tile in tiles]
    else:
        ranks = [tile.to(tl.int32) for tile in tiles]
    return ranks
