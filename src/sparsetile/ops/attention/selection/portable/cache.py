"""A KV cache that is only read, in the form that attention's device functions take."""

import triton
import triton.language as tl

from sparsetile.ops.attention.call import Call as Attention
from sparsetile.ops.attention.portable.cache import Cache, is_refused, key_span, may_miss_pages
from sparsetile.ops.attention.portable.problem import Side
from sparsetile.ops.attention.portable.walk import Reach
from sparsetile.ops.attention.selection.cache import CacheFaults
from sparsetile.runtime.plan import Steps
from sparsetile.runtime.triton_launch import unspecialized


def describe_cache(steps: Steps, call: Attention, faults: CacheFaults) -> tuple[Cache, int]:
    """The cache, and the page size that `find_slot` takes."""
    table = call.block_table
    pages = call.cache_rows if table is None else table
    if pages is not None and not pages.numel():
        pages = None  # Such a cache holds no token, so no page is ever looked up.
    elif table is not None and table.stride(1) != 1:
        pages = steps.copy(table)
    cache = Cache(
        lengths=steps.contiguous(call.cache_seqlens),
        starts=steps.contiguous(call.cache_starts),
        pages=pages,
        sizes=unspecialized(call.longest_k, call.k.shape[0], 0 if pages is None else pages.stride(0), 0),
        new=Side(None, unspecialized(0, 0)),
        flags=tuple(fault.flag(steps.device) for fault in faults),
    )
    return cache, 0 if table is None or pages is None else call.k.shape[1]


@triton.jit
def is_spoiled(cache: Cache, batch: tl.tensor, page_size: tl.constexpr) -> tl.tensor:
    """Whether a sequence has a bad length or a missing page, which is noted here."""
    spoiled = is_refused(cache, batch)
    if page_size:
        keys = key_span(cache, batch)
        missing = may_miss_pages(cache, batch, keys, Reach(0, 0, 0, 0, keys.length), 0, 1, page_size)
        tl.store(cache.flags[2], 1, missing)
        spoiled |= missing
    return spoiled
