"""Which tiles a program visits, and which of them need masking.

Along the walked side a program meets, in order: sink tiles, a gap, tiles cut by one edge of the window, clear tiles in
which everything is visible, and tiles cut by the other edge or by the sequence's end. It runs two loops, one over the
clear tiles and one over all the others. With a block mask, both count positions in the list of kept tiles.

Ranges and bits can cut or hide any of those tiles. With them the walk is divided into legs of 64 tiles. The program
sorts a leg's tiles into a set for each loop, and runs both. Any other walk is one leg.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.ops.attention.portable.cuts import Cuts, Owner, classify, next_in_ranges
from sparsetile.ops.attention.portable.lists import EVERY_BLOCK, Lists, find_list, rank_tiles
from sparsetile.ops.attention.portable.tiles import clamp

_LEG = tl.constexpr(64)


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
    owner: Any
    positions: Any  # a Reach, in tiles or in positions of the list
    blocks: Any  # the kept blocks, if there is a mask
    offset: Any  # how many of those belong to earlier sequences
    listed: Any  # whether the mask has a `keep`
    bad: Any  # whether the owner's row of the mask was built from bad values


class Leg(NamedTuple):
    """The first three hold a value for the clear loop, and one for the masked loop."""

    begin: Any  # the loop's steps
    end: Any
    tiles: Any  # a set in 64 bits, of which bit `n` stands for position `first + n * stride`
    first: Any
    stride: Any
    next: Any  # where the search for the next leg starts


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
def plan_walk(
    reach: Reach, length: tl.tensor, lists: Lists, owner: Owner, tile: tl.tensor, config: tl.constexpr
) -> Walk:
    """`tile` is the owner's."""
    at = _in_tiles(reach, length, config.step)
    if lists is None:
        walk = Walk(owner, at, 0, 0, False, False)
    else:
        found = find_list(lists, owner.batch, owner.head, tile, config)
        ranks = rank_tiles(found, (at.sinks, at.begin, at.clear_begin, at.clear_end, at.end), config)
        earlier = ranks[0] if config.transposed else 0  # Keys have no sink tiles, so these are other sequences' rows.
        at = Reach(ranks[0] - earlier, ranks[1] - earlier, ranks[2] - earlier, ranks[3] - earlier, ranks[4] - earlier)
        blocks = found.blocks + earlier // config.steps_per_block
        walk = Walk(owner, at, blocks, found.offset, found.form != EVERY_BLOCK, found.bad)
    return walk


@triton.jit
def _token_at(walk: Walk, position: tl.tensor, listed: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Where the tiles at some positions start. `listed` says which are in the list; None stands for all."""
    if config.steps_per_block:
        entry = position // config.steps_per_block
        if listed is None:
            block = tl.load(walk.blocks + entry)
        else:
            block = tl.where(listed, tl.load(walk.blocks + entry, listed, 0), entry)
        position = (block - walk.offset) * config.steps_per_block + position % config.steps_per_block
    return position * config.step


@triton.jit
def _start_of_leg(walk: Walk, cuts: Cuts, position: tl.tensor, share: tl.tuple, config: tl.constexpr) -> tl.tensor:
    """Skips the window's gap, and those between ranges. Splits take turns, so that they share any mask evenly."""
    at = walk.positions
    if ~walk.listed & (position < at.end):
        position = next_in_ranges(cuts, walk.owner, position * config.step, at.end * config.step, config) // config.step
    position = tl.where(position < at.sinks, position, tl.maximum(position, at.begin))
    if share is not None:
        position += (share[0] + share[1] - position % share[1]) % share[1]
    return position


@triton.jit
def count_legs(walk: Walk, cuts: Cuts, share: tl.tuple, config: tl.constexpr) -> tl.tensor:
    """`share` is this program's split and the number of splits, or None if it takes the whole walk."""
    legs = 1
    if cuts is not None:
        legs, position = 0, walk.positions.end * 0
        while position < walk.positions.end:
            position = _start_of_leg(walk, cuts, position, share, config)
            legs += (position < walk.positions.end).to(tl.int32)
            position += _LEG * (1 if share is None else share[1])
    return legs


@triton.jit
def _first_step(steps: tl.tensor, split: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """The first of a loop's steps that falls to this split."""
    return steps // splits * split + tl.minimum(steps % splits, split)


@triton.jit
def plan_leg(walk: Walk, cuts: Cuts, position: tl.tensor, share: tl.tuple, config: tl.constexpr) -> Leg:
    """`position` is 0, or the last leg's `next`."""
    at = walk.positions
    if cuts is None:
        clear = at.clear_end - at.clear_begin
        begin, end = (0, 0), (clear, at.sinks + at.end - at.begin - clear)
        if share is not None:
            begin = [_first_step(steps, share[0], share[1]) for steps in end]
            end = [_first_step(steps, share[0] + 1, share[1]) for steps in end]
        leg = Leg(begin, end, (0, 0), 0, 0, position)
    else:
        first, stride = _start_of_leg(walk, cuts, position, share, config), 1 if share is None else share[1]
        places = first + tl.arange(0, _LEG) * stride
        wanted = (places < at.sinks) | ((places >= at.begin) & (places < at.end))
        firsts = tl.where(wanted, _token_at(walk, places, wanted & walk.listed, config), 0)
        some, whole = classify(cuts, walk.owner, firsts, wanted, config)
        whole &= (places >= at.clear_begin) & (places < at.clear_end)
        members = some & whole, some & ~whole
        counts = [tl.sum(member.to(tl.int32), 0) for member in members]
        sets = [tl.sum(member.to(tl.int64) << tl.arange(0, _LEG).to(tl.int64), 0) for member in members]
        leg = Leg((0, 0), counts, sets, first, stride, first + _LEG * stride)
    return leg


@triton.jit
def take_step(
    walk: Walk, cuts: Cuts, leg: Leg, step: tl.tensor, tiles: tl.tensor, masked: tl.constexpr, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where the tile of one step of the clear or the masked loop starts, and what remains of the loop's `tiles`."""
    at = walk.positions
    if cuts is not None:
        lowest = tiles & -tiles
        exponent = ((lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127
        position = leg.first + exponent * leg.stride
        tiles ^= lowest
    elif masked:
        position = step + tl.where(step < at.sinks, 0, at.begin - at.sinks)
        position += tl.where(position < at.clear_begin, 0, at.clear_end - at.clear_begin)
    else:
        position = at.clear_begin + step
    return _token_at(walk, position, None if cuts is None else walk.listed, config), tiles
