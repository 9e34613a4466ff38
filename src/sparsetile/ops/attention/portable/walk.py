"""Which tiles a program visits, and which of them need masking.

Along the walked side a program meets, in order: sink tiles, a gap, tiles cut by one edge of the window, clear tiles in
which everything is visible, and tiles cut by the other edge or by the sequence's end. It runs two loops, one over the
clear tiles and one over all the others. With a block mask, both count positions in the list of kept tiles.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sparsetile.ops.attention.portable.tiles import broadcast_strides
from sparsetile.runtime.plan import Steps
from sparsetile.runtime.triton_launch import TritonKernel, unspecialized, values_of

_CHUNK = tl.constexpr(256)


class Lists(NamedTuple):
    """For each row of a mask with `n` columns, `2 n + 2` integers.

    Entry `c <= n` counts the kept blocks before column `c`, so any range of columns maps to a range of the list.
    The kept columns follow, in rising order. The last entry is 1 for a row that was built from bad values.
    """

    data: Any
    sizes: Any  # unspecialized: rows from one batch to the next, the same for heads, and `n`


@triton.jit
def sparsetile_attention_list_blocks(keep: tl.tensor, lists: tl.tensor, sizes: tl.tuple) -> None:
    heads, rows, columns, batch_stride, head_stride, row_stride, column_stride = values_of(sizes)
    program = tl.program_id(0).to(tl.int64)
    plane = program // rows
    keep += plane // heads * batch_stride + plane % heads * head_stride + program % rows * row_stride
    lists += program * (2 * columns + 2)
    count = 0
    for first in range(0, columns, _CHUNK):
        column = first + tl.arange(0, _CHUNK)
        kept = (tl.load(keep + column.to(tl.int64) * column_stride, column < columns, 0) != 0).to(tl.int32)
        rank = count + tl.cumsum(kept, 0) - kept
        tl.store(lists + column, rank, column < columns)
        tl.store(lists + columns + 1 + rank, column, kept != 0)
        count += tl.sum(kept, 0)
    tl.store(lists + columns, count)
    tl.store(lists + 2 * columns + 1, (tl.load(keep, columns > 0, 0) > 1).to(tl.int32))


def list_blocks(steps: Steps, keep: Any, transposed: bool = False) -> Lists | None:
    """The key blocks of each query block, or the reverse. Planes that share their memory share their lists."""
    if keep is None:
        return None
    strides, (rows, columns) = broadcast_strides(keep), keep.shape[2:]
    if transposed:
        strides[2:], rows, columns = strides[:1:-1], columns, rows
    batch, heads = (keep.shape[axis] if strides[axis] else 1 for axis in (0, 1))
    lists = steps.empty((batch * heads * rows, 2 * columns + 2), torch.int32)
    arguments = keep.seen_as(dtype=torch.uint8), lists, unspecialized(heads, rows, columns, *strides)
    steps.launch(TritonKernel(sparsetile_attention_list_blocks, warps=1), lists.shape[0], arguments)
    return Lists(lists, unspecialized(heads * rows if batch > 1 else 0, rows if heads > 1 else 0, columns))


class Window(NamedTuple):
    """Query `i` sees key `j < keys` if `j <= i + shift + right`, and `j >= i + shift - left` or `j < sinks`."""

    queries: Any
    keys: Any
    shift: Any
    left: Any
    right: Any
    sinks: Any


class Reach(NamedTuple):
    """Tokens that some owned token meets: `[0, sinks)` and `[begin, end)`. All meet `[clear_begin, clear_end)`."""

    sinks: Any
    begin: Any
    clear_begin: Any
    clear_end: Any
    end: Any


class Walk(NamedTuple):
    steps: Any  # of the clear loop and of the masked one
    positions: Any  # a Reach, in tiles or in positions of the list
    blocks: Any  # the kept blocks, if there is a mask


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def reach_of_queries(window: Window, first: tl.tensor, count: tl.constexpr) -> Reach:
    low = first + window.shift
    high = tl.minimum(first + count, window.queries) - 1 + window.shift
    return Reach(window.sinks, low - window.left, high - window.left, low + window.right + 1, high + window.right + 1)


@triton.jit
def reach_of_keys(window: Window, first: tl.tensor, count: tl.constexpr) -> Reach:
    last = tl.minimum(first + count, window.keys) - 1
    low, high = first - window.shift, last - window.shift
    clear_end = tl.where(last < window.sinks, window.queries, low + window.left + 1)
    end = tl.where(first < window.sinks, window.queries, high + window.left + 1)
    return Reach(0, low - window.right, high - window.right, clear_end, end)


@triton.jit
def _in_tiles(reach: Reach, length: tl.tensor, step: tl.constexpr) -> Reach:
    """Whole tiles, inside the sequence and in rising order."""
    stop = clamp(reach.end, 0, length)
    end = (stop + step - 1) // step
    begin = tl.where(reach.begin < stop, tl.maximum(reach.begin, 0) // step, end)
    sinks = tl.minimum((tl.minimum(reach.sinks, stop) + step - 1) // step, begin)
    clear_begin = clamp((reach.clear_begin + step - 1) // step, begin, end)
    clear_end = clamp(tl.minimum(reach.clear_end, length) // step, clear_begin, end)
    return Reach(sinks, begin, clear_begin, clear_end, end)


@triton.jit
def _rank(ranks: tl.tensor, tile: tl.tensor, per_block: tl.constexpr) -> tl.tensor:
    """How many tiles before `tile` are kept."""
    rank = tl.load(ranks + tile // per_block)
    if per_block > 1:
        kept = tl.load(ranks + (tile + per_block - 1) // per_block) - rank
        rank = rank * per_block + kept * (tile % per_block)
    return rank


@triton.jit
def _find_list(lists: Lists, batch: tl.tensor, head: tl.tensor, own_tile: tl.tensor, config: tl.constexpr) -> tl.tensor:
    batch_rows, head_rows, columns = values_of(lists.sizes)
    row = batch * batch_rows + head * head_rows + own_tile // config.owners_per_block
    return lists.data + row.to(tl.int64) * (2 * columns + 2)


@triton.jit
def is_bad_row(lists: Lists, batch: tl.tensor, head: tl.tensor, own_tile: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Whether the tile's row of the block mask was built from bad values."""
    return tl.load(_find_list(lists, batch, head, own_tile, config) + 2 * values_of(lists.sizes)[2] + 1) != 0


@triton.jit
def plan_walk(
    reach: Reach,
    length: tl.tensor,
    lists: Lists,
    batch: tl.tensor,
    head: tl.tensor,
    own_tile: tl.tensor,
    config: tl.constexpr,
) -> Walk:
    at = _in_tiles(reach, length, config.step)
    blocks = 0
    if lists is not None:
        ranks = _find_list(lists, batch, head, own_tile, config)
        at = Reach(
            _rank(ranks, at.sinks, config.steps_per_block),
            _rank(ranks, at.begin, config.steps_per_block),
            _rank(ranks, at.clear_begin, config.steps_per_block),
            _rank(ranks, at.clear_end, config.steps_per_block),
            _rank(ranks, at.end, config.steps_per_block),
        )
        blocks = ranks + values_of(lists.sizes)[2] + 1
    clear = at.clear_end - at.clear_begin
    return Walk((clear, at.sinks + at.end - at.begin - clear), at, blocks)


@triton.jit
def first_token(walk: Walk, step: tl.tensor, masked: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    """Where the tile of one step of the clear or the masked loop starts."""
    at = walk.positions
    if masked:
        tile = step + tl.where(step < at.sinks, 0, at.begin - at.sinks)
        tile += tl.where(tile < at.clear_begin, 0, at.clear_end - at.clear_begin)
    else:
        tile = at.clear_begin + step
    if config.steps_per_block:
        block = tl.load(walk.blocks + tile // config.steps_per_block)
        tile = block * config.steps_per_block + tile % config.steps_per_block
    return tile * config.step
