"""Summarises spans of the cache, one program for each span and head."""

import triton
import triton.language as tl

from sparsetile.ops.attention.portable.cache import Cache, find_slot, is_refused, key_span
from sparsetile.ops.attention.portable.fp8 import as_stored, cache_alignment, narrow, widen
from sparsetile.ops.attention.portable.tiles import Plane, View, configure, load_rows, select_plane, view
from sparsetile.ops.attention.portable.tiling import Tiling
from sparsetile.ops.attention.selection.portable.cache import describe_cache
from sparsetile.ops.attention.summaries.call import BAD_SLOTS, CLASSES, SPAN, UPDATE_FAULTS, Update
from sparsetile.runtime.plan import Plan, Steps
from sparsetile.runtime.triton_launch import TritonKernel, unspecialized, values_of

_SPAN = tl.constexpr(SPAN)
_CLASSES = tl.constexpr(CLASSES)
_TILING = Tiling(own=SPAN, step=SPAN, warps=4, stages=1)


@triton.jit
def _span_of_slot(slots: tl.tensor, bad_slots: tl.tensor, item: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """A page, a span in it, and whether to summarise that. Of neighbouring slots in one span, the last one does."""
    _, items, pages, size, _ = values_of(sizes)
    slot, following = tl.load(slots + item).to(tl.int64), tl.load(slots + item + 1, item + 1 < items, -1).to(tl.int64)
    exists = (slot >= 0) & (slot < pages.to(tl.int64) * size)
    tl.store(bad_slots, 1, ~exists & (slot != -1))
    page, span = slot // tl.maximum(size, 1), slot % tl.maximum(size, 1) // _SPAN
    first = page * size + span * _SPAN
    return page, span, exists & ((following < first) | (following >= tl.minimum(first + _SPAN, (page + 1) * size)))


@triton.jit
def _span_of_new_tokens(cache: Cache, item: tl.tensor, sizes: tl.tuple, page_size: tl.constexpr) -> tl.tuple:
    """The same, where a sequence has an item for every span that its new tokens may reach, the last one first."""
    new = values_of(sizes)[4]
    each = (new + 2 * _SPAN - 2) // _SPAN
    batch = item // each
    refused, length = is_refused(cache, batch), key_span(cache, batch).length
    first = ((length + _SPAN - 1) // _SPAN - 1 - item % each) * _SPAN
    written = ~refused & (first >= 0) & (first + _SPAN > length - new)
    page, slot, exists = find_slot(cache, batch, tl.maximum(first, 0), page_size)
    tl.store(cache.flags[2], 1, written & ~exists)
    return page, slot // _SPAN, written & exists


@triton.jit
def class_means(channels: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """From `(rows, channels)` to `(rows, classes)`."""
    classes = tl.reshape(channels, (channels.shape[0], config.width // _CLASSES, _CLASSES))
    return tl.sum(classes, 1) / ((config.dim + _CLASSES - 1) // _CLASSES)


@triton.jit
def _summarize(keys: tl.tensor, config: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The centre and the spreads. Offsets are measured in units of the largest, so that no power of them overflows."""
    mean = tl.sum(keys, 0) / _SPAN
    offsets = keys - mean[None, :]
    unit = tl.max(tl.abs(offsets))
    ratios = offsets / tl.where(unit > 0, unit, 1.0)
    distances = tl.sum(ratios * ratios, 1)
    weights = distances * distances
    weights /= tl.maximum(tl.sum(weights, 0), 1.0)
    variances = tl.sum(class_means(ratios * ratios, config), 0) / _SPAN
    return mean + tl.sum(offsets * weights[:, None], 0), unit * tl.sqrt(variances)


@triton.jit
def _store(target: Plane, first: tl.constexpr, values: tl.tensor, count: tl.constexpr) -> None:
    kind: tl.constexpr = target.data.dtype.element_ty
    stored = narrow(values, 1.0).to(kind, bitcast=True) if kind.primitive_bitwidth == 8 else values.to(kind)
    channels = tl.arange(0, values.shape[0]).to(tl.int64)
    tl.store(target.data + (first + channels) * target.channel_stride, stored, channels < count)


@triton.jit
def sparsetile_summarize_keys(
    k: View,
    summaries: View,
    slots: tl.tensor,
    bad_slots: tl.tensor,
    cache: Cache,
    sizes: tl.tuple,
    page_size: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """`sizes` holds the heads, the items, the pages, the slots of a page, and the new tokens of a sequence.

    Programs that take the same span store the same bits.
    """
    heads, _, _, size, _ = values_of(sizes)
    item, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    if slots is not None:
        page, span, wanted = _span_of_slot(slots, bad_slots, item, sizes)
    elif cache.lengths is not None:
        page, span, wanted = _span_of_new_tokens(cache, item, sizes, page_size)
    else:
        page, span, wanted = item // tl.cdiv(size, _SPAN), item % tl.cdiv(size, _SPAN), item >= 0
    if wanted:
        source = select_plane(k, page, tl.minimum(span * _SPAN + tl.arange(0, _SPAN), size - 1), head, config)
        keys = load_rows(source.data, source.channel_stride, None, config.dim, config.width)
        centre, spreads = _summarize(widen(keys).to(tl.float32), config)
        target = select_plane(summaries, page, span, head, config)
        _store(target, 0, centre, config.dim)
        _store(target, config.dim, spreads, _CLASSES)


def plan(call: Update) -> Plan:
    steps, (pages, size, heads, dim) = Steps(call), call.k.shape
    cache, page_size = Cache(), 0
    if call.cache_seqlens is not None:
        cache, page_size = describe_cache(steps, call.reader, UPDATE_FAULTS)
    align = cache_alignment(call.k, call.summaries)
    arguments = (
        *[view(as_stored(x), align) for x in (call.k, call.summaries)],
        steps.contiguous(call.slots),
        BAD_SLOTS.flag(steps.device),
        cache,
        unspecialized(heads, call.spans, pages, size, call.new_tokens),
        page_size,
        configure((dim, dim), _TILING, (0, 0), align, "ieee"),
    )
    steps.launch(TritonKernel(sparsetile_summarize_keys, _TILING.warps), call.spans * heads, arguments)
    return steps.returning()
