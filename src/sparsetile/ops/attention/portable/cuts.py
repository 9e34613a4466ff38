"""A mask's ranges and bits: which tiles they cut through, and which pairs they leave visible in such a tile."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.mask_building.turning import STRIP, spans_of_keys
from sparsetile.ops.attention.mask_parts import RANGE_GROUP, WHOLE
from sparsetile.ops.attention.portable.lists import make_part, plane_of
from sparsetile.ops.attention.portable.tiles import clamp
from sparsetile.runtime.plan import Steps
from sparsetile.runtime.triton_launch import unspecialized, values_of

_GROUP = tl.constexpr(RANGE_GROUP)
_WHOLE = tl.constexpr(WHOLE)
_STRIP = tl.constexpr(STRIP)


class Cuts(NamedTuple):
    """The parts that `MaskParts` explains. One that is absent has any address, so that all masks share a kernel."""

    keep: Any
    places: Any
    ranges: Any
    bounds: Any
    spans: Any  # what `spans_of_keys` gives, where programs own keys and the mask has no `keep`
    bits: Any
    blocks: Any  # unspecialized: the queries and the keys of a block, and the mask's columns
    lengths: Any  # unspecialized: the groups of queries, and the keys
    counts: Any  # unspecialized: the ranges, the blocks of bits, and whether a byte can be WHOLE


def describe_cuts(steps: Steps, spec: Call, transposed: bool = False) -> Cuts | None:
    mask: Any = spec.mask
    if not mask.cuts_blocks:
        return None
    absent = steps.empty((1, 1), torch.int32)
    spans, (count, groups) = None, (0, 0) if mask.ranges is None else mask.range_bounds.shape[2:4]
    if transposed and mask.keep is None:
        spans = spans_of_keys(steps, mask)
    exempts = count > 0 and mask.keep is not None and mask.keep.dtype == torch.uint8
    tensors = mask.keep if exempts else absent.seen_as(dtype=torch.uint8), mask.cuts, mask.ranges, mask.range_bounds
    parts = [make_part(absent if x is None else x, spec.q.shape[-2]) for x in (*tensors, spans)]
    return Cuts._make(
        (
            *parts,
            absent if mask.cuts is None else mask.bits,
            unspecialized(mask.block_q, mask.block_k, mask.shape[3]),
            unspecialized(groups, mask.mask_k),
            unspecialized(count, 0 if mask.cuts is None else mask.bits.shape[0], int(exempts)),
        )
    )


class Owner(NamedTuple):
    """The tokens of a program, which lie in one block."""

    batch: Any
    head: Any
    first: Any
    last: Any


@triton.jit
def _look_up(cuts: Cuts, owner: Owner, query: tl.tensor, key: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """Of the blocks that hold these pairs: whether no range applies to them, and their places among the bits."""
    block_q, block_k, columns = values_of(cuts.blocks)
    ranges, stored, exempts = values_of(cuts.counts)
    block = (query // block_q).to(tl.int64) * columns + key // block_k
    byte = tl.load(plane_of(cuts.keep, owner.batch, owner.head) + block, wanted & (exempts != 0), 0)
    place = tl.load(plane_of(cuts.places, owner.batch, owner.head) + block, wanted & (stored > 0), -1)
    return (byte == _WHOLE) | (ranges == 0), tl.minimum(place, stored - 1)


@triton.jit
def _bounds_of(cuts: Cuts, owner: Owner, index: tl.tensor, query: tl.tensor) -> tl.tensor:
    groups = values_of(cuts.lengths)[0]
    group = tl.cast(index, tl.int64) * groups + tl.minimum(query // _GROUP, groups - 1)
    return plane_of(cuts.bounds, owner.batch, owner.head) + 4 * group


@triton.jit
def next_in_ranges(cuts: Cuts, owner: Owner, token: tl.tensor, none: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """The first token from `token` on that some range's bounds leave to the owner, but at most `none`."""
    nearest = none
    for index in range(values_of(cuts.counts)[0]):
        for side in tl.static_range(1 if config.transposed else 2):
            if config.transposed:
                strips = (values_of(cuts.lengths)[1] + _STRIP - 1) // _STRIP
                strip = tl.cast(index, tl.int64) * strips + owner.first // _STRIP
                span = plane_of(cuts.spans, owner.batch, owner.head) + 2 * strip
            else:
                span = _bounds_of(cuts, owner, index, owner.last if side else owner.first)
            first = tl.maximum(tl.load(span), token)
            nearest = tl.where(first < tl.load(span + 1), tl.minimum(nearest, first), nearest)
    return nearest


@triton.jit
def classify(cuts: Cuts, owner: Owner, firsts: tl.tensor, wanted: tl.tensor, config: tl.constexpr) -> tl.tuple:
    """Of the tiles that start at `firsts`: those that may hold a visible pair, and those that hide none."""
    own, walked = (owner.first, owner.last), (firsts, firsts + config.step - 1)
    queries, keys = walked if config.transposed else own, own if config.transposed else walked
    exempt, place = _look_up(cuts, owner, queries[0], keys[0], wanted)
    last_key = tl.minimum(keys[1], values_of(cuts.lengths)[1] - 1)
    some, whole = exempt, exempt
    for index in range(values_of(cuts.counts)[0]):
        covered = wanted
        for side in tl.static_range(2):  # A tile spans at most two groups.
            bounds = _bounds_of(cuts, owner, index, queries[side])
            some |= tl.maximum(tl.load(bounds), keys[0]) < tl.minimum(tl.load(bounds + 1), last_key + 1)
            covered &= (tl.load(bounds + 2) <= keys[0]) & (last_key < tl.load(bounds + 3))
        whole |= covered
    return wanted & some, whole & (place < 0)


@triton.jit
def _ones_below(count: tl.tensor) -> tl.tensor:
    return tl.where(count >= 32, -1, ~(-1 << clamp(count, 0, 31).to(tl.int32)))


@triton.jit
def visible_pairs(
    cuts: Cuts, owner: Owner, first: tl.tensor, i: tl.tensor, queries: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """A bit for each pair of the owner's tile at `first`, as words `(query, 32 keys)`. `i` holds the tile's queries."""
    first_query, first_key = first if config.transposed else owner.first, owner.first if config.transposed else first
    keys: tl.constexpr = config.own if config.transposed else config.step
    block_q, block_k, _ = values_of(cuts.blocks)
    exempt, place = _look_up(cuts, owner, first_query, first_key, first >= 0)
    word, valid = tl.arange(0, (keys + 31) // 32)[None, :], (i < queries)[:, None]
    words = tl.where(valid & exempt, -1, word * 0)
    for index in range(tl.where(exempt, 0, values_of(cuts.counts)[0])):
        row = tl.cast(index, tl.int64) * values_of(cuts.lengths)[0] * _GROUP + i[:, None]
        ranges, low = plane_of(cuts.ranges, owner.batch, owner.head) + 2 * row, first_key + 32 * word
        words |= _ones_below(tl.load(ranges + 1, valid, 0) - low) & ~_ones_below(tl.load(ranges, valid, 0) - low)
    key = (first_key % block_k).to(tl.int32)
    rows = place.to(tl.int64) * block_q + (i - first_query // block_q * block_q)[:, None]
    words &= tl.load(cuts.bits + rows * ((block_k + 31) // 32) + key // 32 + word, valid & (place >= 0), -1) >> key % 32
    return words if keys >= 32 else words & (2**keys - 1)


@triton.jit
def any_visible(pairs: tl.tensor) -> tl.tensor:
    return tl.max(tl.max((pairs != 0).to(tl.int32), 1), 0) != 0


@triton.jit
def hide(tile: tl.tensor, pairs: tl.tensor, value: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    """A tile, owned side first, with `value` outside `pairs`, which is what `visible_pairs` gave, or None."""
    if pairs is not None:
        query_axis: tl.constexpr = 0 if config.transposed else 1
        key = tl.expand_dims(tl.arange(0, tile.shape[query_axis]), 1 - query_axis)
        # If the words were joined first, Triton would pass a whole tile of bools through shared memory.
        for word in tl.static_range(pairs.shape[1]):
            hidden = ~tl.sum(tl.where(tl.arange(0, pairs.shape[1])[None, :] == word, pairs, 0), 1)
            bit = tl.where(key // 32 == word, 1 << key % 32, 0)
            tile = tl.where(tl.expand_dims(hidden, query_axis) & bit != 0, value, tile)
    return tile
