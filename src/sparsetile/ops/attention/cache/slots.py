"""Where a sequence's tokens lie in the cache, and the kernel that writes new ones there."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.ops.attention.portable.launch import View
from sparsetile.ops.attention.portable.problem import Span, find_span, locate
from sparsetile.ops.attention.portable.tiles import Plane, load_rows, select_plane, store_rows
from sparsetile.ops.attention.portable.walk import clamp
from sparsetile.runtime.triton_launch import reveal


class Cache(NamedTuple):
    """A contiguous cache is treated as one page for each sequence."""

    k: Any
    v: Any
    lengths: Any
    starts: Any
    pages: Any  # the page table, the rows, or None where sequence `b` has row `b`
    sizes: Any  # concealed: the capacity, the number of pages, and the batch stride of `pages`
    new: Any  # the Side of the new tokens, which has length 0 if there are none


@triton.jit
def cached_length(cache: Cache, batch: tl.tensor) -> tl.tensor:
    return clamp(tl.load(cache.lengths + batch), 0, reveal(cache.sizes)[0]).to(tl.int32)


@triton.jit
def key_span(cache: Cache, batch: tl.tensor) -> Span:
    """The valid positions, once the new tokens are in."""
    length = cached_length(cache, batch)
    start = 0 if cache.starts is None else clamp(tl.load(cache.starts + batch), 0, length).to(tl.int32)
    return Span(start, tl.minimum(length + find_span(cache.new, batch).length, reveal(cache.sizes)[0]) - start)


@triton.jit
def find_slot(
    cache: Cache, batch: tl.tensor, position: tl.tensor, page_size: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For one position or many: a page that exists, the slot in it, and whether it is the page that was named.

    `page_size` is 0 for a contiguous cache.
    """
    capacity, pages, batch_stride = reveal(cache.sizes)
    page, slot = batch, position
    if cache.pages is not None:
        entry = cache.pages + batch.to(tl.int64) * batch_stride
        if page_size:
            entry += tl.minimum(position, capacity - 1) // page_size
            slot = position % page_size
        page = tl.load(entry)
    existing = clamp(page, 0, pages - 1)
    return existing, slot, existing == page


@triton.jit
def append(cache: Cache, k: View, v: View, heads: tl.tuple, page_size: tl.constexpr, spec: tl.constexpr) -> None:
    """Each program copies a tile of one head's new tokens."""
    batch, head, tile, _ = locate(cache.new, reveal(heads)[0], spec.own)
    new = find_span(cache.new, batch)
    token = tile * spec.own + tl.arange(0, spec.own)
    position = cached_length(cache, batch) + token
    page, slot, named = find_slot(cache, batch, position, page_size)
    valid = (token < new.length) & (position < reveal(cache.sizes)[0]) & named
    for side in tl.static_range(2):
        source = select_plane(v if side else k, batch, new.start + token, head, spec)
        target = select_plane(cache.v if side else cache.k, page, slot, head, spec)
        _copy(source, target, valid, spec.dim_v if side else spec.dim, spec.width_v if side else spec.width)


@triton.jit
def _copy(source: Plane, target: Plane, valid: tl.tensor, dim: tl.constexpr, width: tl.constexpr) -> None:
    rows = load_rows(source.data, source.channel_stride, valid, dim, width)
    store_rows(target.data, target.channel_stride, valid, rows, dim)
