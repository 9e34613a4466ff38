"""Which tiles a program visits, and which of them need masking.

Along the walked side a program meets, in order: sink tiles, a gap, tiles cut by one edge of the window, clear tiles in
which everything is visible, and tiles cut by the other edge or by the sequence's end. It runs two loops, one over the
clear tiles and one over all the others. With a block mask, both count positions in the list of kept tiles.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.ops.attention.portable.block_lists import Lists
from sparsetile.runtime.triton_launch import reveal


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
def _find_list(lists: Lists, batch: tl.tensor, head: tl.tensor, own_tile: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    batch_rows, head_rows, columns = reveal(lists.sizes)
    row = batch * batch_rows + head * head_rows + own_tile // spec.owners_per_block
    return lists.data + row.to(tl.int64) * (2 * columns + 2)


@triton.jit
def is_bad_row(lists: Lists, batch: tl.tensor, head: tl.tensor, own_tile: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Whether the tile's row of the block mask was built from bad values."""
    return tl.load(_find_list(lists, batch, head, own_tile, spec) + 2 * reveal(lists.sizes)[2] + 1) != 0


@triton.jit
def plan_walk(
    reach: Reach,
    length: tl.tensor,
    lists: Lists,
    batch: tl.tensor,
    head: tl.tensor,
    own_tile: tl.tensor,
    spec: tl.constexpr,
) -> Walk:
    at = _in_tiles(reach, length, spec.step)
    blocks = 0
    if lists is not None:
        ranks = _find_list(lists, batch, head, own_tile, spec)
        at = Reach(
            _rank(ranks, at.sinks, spec.steps_per_block),
            _rank(ranks, at.begin, spec.steps_per_block),
            _rank(ranks, at.clear_begin, spec.steps_per_block),
            _rank(ranks, at.clear_end, spec.steps_per_block),
            _rank(ranks, at.end, spec.steps_per_block),
        )
        blocks = ranks + reveal(lists.sizes)[2] + 1
    clear = at.clear_end - at.clear_begin
    return Walk((clear, at.sinks + at.end - at.begin - clear), at, blocks)


@triton.jit
def first_token(walk: Walk, step: tl.tensor, masked: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """Where the tile of one step of the clear or the masked loop starts."""
    at = walk.positions
    if masked:
        tile = step + tl.where(step < at.sinks, 0, at.begin - at.sinks)
        tile += tl.where(tile < at.clear_begin, 0, at.clear_end - at.clear_begin)
    else:
        tile = at.clear_begin + step
    if spec.steps_per_block:
        block = tl.load(walk.blocks + tile // spec.steps_per_block)
        tile = block * spec.steps_per_block + tile % spec.steps_per_block
    return tile * spec.step
