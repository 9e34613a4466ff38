"""Where a sequence's tokens lie in a KV cache, what can be wrong with that, and the kernel that appends new ones."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.ops.attention.portable.cuts import Cuts, hide, visible_pairs
from sparsetile.ops.attention.portable.fp8 import NO_SCALES, Scale, load_scale, narrow
from sparsetile.ops.attention.portable.problem import Span, find_span, locate
from sparsetile.ops.attention.portable.scores import visible
from sparsetile.ops.attention.portable.tiles import View, load_rows, select_plane, store_rows
from sparsetile.ops.attention.portable.tiling import Tiling
from sparsetile.ops.attention.portable.walk import Reach, Walk, Window, count_legs, plan_leg, take_step
from sparsetile.runtime.triton_launch import values_of

COPY_TILING = Tiling(own=16, step=16, warps=4, stages=1)

_CHUNK = tl.constexpr(512)  # entries that a program checks at once


class Cache(NamedTuple):
    """A contiguous cache is treated as one page for each sequence. A call without a cache has None throughout."""

    lengths: Any = None
    starts: Any = None
    pages: Any = None  # the page table, the rows, or None where sequence `b` has row `b`
    sizes: Any = None  # unspecialized: the capacity, the pages, the batch stride of `pages`, tiles of new tokens
    new: Any = None  # the Side of the new tokens, which has length 0 if there are none
    clashes: Any = None  # a byte for each of those tiles: it shares a slot with another. None if none can
    flags: Any = None  # of the faults: a length, a start, a missing page, a shared slot
    k_scale: Any = NO_SCALES[0]
    v_scale: Any = NO_SCALES[1]


@triton.jit
def _read(cache: Cache, batch: tl.tensor) -> tl.tuple:
    """Of one sequence or many: the start, the cached length, the new tokens, and whether each of the two is bad."""
    length, new = tl.load(cache.lengths + batch), find_span(cache.new, batch).length
    start = length * 0 if cache.starts is None else tl.load(cache.starts + batch)
    no_keys = length == -new  # Engines pad a batch with such sequences, whose new tokens go nowhere.
    start, length, new = tl.where(no_keys, 0, start), tl.where(no_keys, 0, length), tl.where(no_keys, 0, new)
    bad_length = (length < 0) | (length > values_of(cache.sizes)[0] - new)
    bad_start = ~bad_length & ((start < 0) | (start > length))
    good = ~(bad_length | bad_start)
    start, length = tl.where(good, start, 0).to(tl.int32), tl.where(good, length, 0).to(tl.int32)
    return start, length, tl.where(good, new, 0).to(tl.int32), bad_length, bad_start


@triton.jit
def key_span(cache: Cache, batch: tl.tensor) -> Span:
    """The valid positions, once the new tokens are in. A sequence with a bad length or start has none."""
    start, length, new, _, _ = _read(cache, batch)
    return Span(start, length + new - start)


@triton.jit
def find_slot(
    cache: Cache, batch: tl.tensor, position: tl.tensor, page_size: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For one position or many: the page that is named, the slot in it, and whether that page exists.

    `page_size` is 0 for a contiguous cache.
    """
    capacity, pages, batch_stride, _ = values_of(cache.sizes)
    page, slot = batch, position
    if cache.pages is not None:
        entry = cache.pages + batch.to(tl.int64) * batch_stride
        if page_size:
            entry += tl.minimum(position, capacity - 1) // page_size
            slot = position % page_size
        page = tl.load(entry)
    return page, slot, (page >= 0) & (page < pages)


@triton.jit
def is_refused(cache: Cache, batch: tl.tensor) -> tl.tensor:
    """Whether a sequence has a bad length or start, which is noted here, or was appended to a slot that it shares."""
    _, _, _, bad_length, bad_start = _read(cache, batch)
    tl.store(cache.flags[0], 1, bad_length)
    tl.store(cache.flags[1], 1, bad_start)
    refused = bad_length | bad_start
    if cache.clashes is not None:
        tiles = values_of(cache.sizes)[3]
        for base in range(0, tiles, 32):
            tile = base + tl.arange(0, 32)
            refused |= tl.max(tl.load(cache.clashes + batch.to(tl.int64) * tiles + tile, tile < tiles, 0)) > 0
    return refused


@triton.jit
def may_miss_pages(
    cache: Cache, batch: tl.tensor, keys: Span, reach: Reach, split: tl.tensor, splits: tl.tensor, size: tl.constexpr
) -> tl.tensor:
    """Whether this split's share of a sequence's entries names a missing page within a tile's reach."""
    if size:
        missing = batch < 0
        end = keys.start + tl.minimum(keys.length, reach.end)
        for base in range(keys.start // size + split * _CHUNK, (end + size - 1) // size, splits * _CHUNK):
            low = (base + tl.arange(0, _CHUNK)) * size
            in_sinks = tl.maximum(low - keys.start, 0) < reach.sinks
            reached = (low < end) & (in_sinks | (low + size > keys.start + reach.begin))
            missing |= tl.max((reached & ~find_slot(cache, batch, low, size)[2]).to(tl.int32)) > 0
    else:
        missing = ~find_slot(cache, batch, keys.start, size)[2]
    return missing


@triton.jit
def rows_that_miss_pages(
    cache: Cache,
    batch: tl.tensor,
    keys: Span,
    walk: Walk,
    cuts: Cuts,
    window: Window,
    i: tl.tensor,
    size: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """1 for each of a tile's queries `i` that sees a key in a missing page, which is noted here."""
    lost, position = i * 0, 0
    for _leg in range(count_legs(walk, cuts, None, config)):
        leg = plan_leg(walk, cuts, position, None, config)
        position = leg.next
        for masked in tl.static_range(2):
            remaining = leg.tiles[masked]
            for step in range(leg.end[masked]):
                first_key, remaining = take_step(walk, cuts, leg, step, remaining, masked, config)
                j = first_key + tl.arange(0, config.step)[None, :]
                missing = ~find_slot(cache, batch, keys.start + j, size)[2]
                seen = (visible(window, i[:, None], j) & missing).to(tl.int32)
                if masked and cuts is not None:
                    seen = hide(seen, visible_pairs(cuts, walk.owner, first_key, i, window.queries, config), 0, config)
                lost = tl.maximum(lost, tl.max(seen, 1))
    tl.store(cache.flags[2], 1, tl.max(lost) > 0)
    return lost


@triton.jit
def _clashes(
    cache: Cache, batch: tl.tensor, begin: tl.tensor, end: tl.tensor, sizes: tl.tuple, page_size: tl.constexpr
) -> tl.tensor:
    """Whether another new token of the call goes to a slot of these positions, which span at most two pages."""
    _, sequences, pages_written = values_of(sizes)
    size = page_size if page_size else tl.maximum(values_of(cache.sizes)[0], 1)
    found = batch < 0
    for base in range(0, sequences * pages_written, _CHUNK):
        index = tl.minimum(base + tl.arange(0, _CHUNK), sequences * pages_written - 1)
        other = index // pages_written
        _, length, new, _, _ = _read(cache, other)
        low = (length // size + index % pages_written) * size  # where that page starts in the other sequence
        other_page = find_slot(cache, other, low, page_size)[0]
        first, last = tl.maximum(length - low, 0), tl.minimum(length + new - low, size)
        for part in tl.static_range(2 if page_size else 1):
            own_low = (begin // size + part) * size
            page, _, exists = find_slot(cache, batch, own_low, page_size)
            overlap = tl.maximum(first, begin - own_low) < tl.minimum(last, end - own_low)
            shared = exists & (other_page == page) & overlap & ((other != batch) | (low != own_low))
            found |= tl.max(shared.to(tl.int32)) > 0
    return found


@triton.jit
def copy_tokens(
    new: View,
    source: tl.tuple,
    cache: View,
    target: tl.tuple,
    scale: Scale,
    head: tl.tensor,
    valid: tl.tensor,
    dim: tl.constexpr,
    width: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """Of one head. `source` holds the sequence and the tokens, and `target` their pages and slots."""
    given = select_plane(new, source[0], source[1], head, config)
    rows = load_rows(given.data, given.channel_stride, valid, dim, width)
    if scale.number is not None:
        rows = narrow(rows, load_scale(scale, head)).to(cache.data.dtype.element_ty, bitcast=True)
    stored = select_plane(cache, target[0], target[1], head, config)
    store_rows(stored.data, stored.channel_stride, valid, rows, dim)


@triton.jit
def sparsetile_attention_append(
    cache: Cache,
    k_cache: View,
    v_cache: View,
    k: View,
    v: View,
    sizes: tl.tuple,
    page_size: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """Each program copies a tile of one head's new tokens. `sizes` holds the heads, the sequences, and the most pages
    that one of them writes to."""
    batch, head, tile, tiles = locate(cache.new, values_of(sizes)[0], config.own)
    span = find_span(cache.new, batch)
    _, length, new, bad_length, bad_start = _read(cache, batch)
    tl.store(cache.flags[0], 1, bad_length & (span.length > 0))
    tl.store(cache.flags[1], 1, bad_start & (span.length > 0))
    token = tile * config.own + tl.arange(0, config.own)
    page, slot, exists = find_slot(cache, batch, length + token, page_size)
    valid = (token < new) & exists
    if cache.pages is not None:
        tl.store(cache.flags[2], 1, tl.max(((token < new) & ~exists).to(tl.int32)) > 0)
        clash = batch < 0
        if tile * config.own < new:
            end = length + tl.minimum((tile + 1) * config.own, new)
            clash = _clashes(cache, batch, length + tile * config.own, end, sizes, page_size)
        tl.store(cache.clashes + batch.to(tl.int64) * tiles + tile, clash.to(tl.int8), head == 0)
        tl.store(cache.flags[3], 1, clash)
        valid &= ~clash
    source, target = (batch, span.start + token), (page, slot)
    copy_tokens(k, source, k_cache, target, cache.k_scale, head, valid, config.dim, config.width, config)
    copy_tokens(v, source, v_cache, target, cache.v_scale, head, valid, config.dim_v, config.width_v, config)
