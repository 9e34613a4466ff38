"""The kernel that writes tokens to their slots, and its launch."""

import triton
import triton.language as tl

from sparsetile.ops.attention.cache_writing.call import BAD_SCALES, BAD_SLOT, SKIPPED, Call
from sparsetile.ops.attention.portable.cache import COPY_TILING, copy_tokens
from sparsetile.ops.attention.portable.fp8 import Scale, as_stored, cache_alignment, describe_scales
from sparsetile.ops.attention.portable.tiles import View, configure, view
from sparsetile.runtime.plan import Plan, Steps
from sparsetile.runtime.triton_launch import TritonKernel, unspecialized, values_of

_SKIPPED = tl.constexpr(SKIPPED)


@triton.jit
def sparsetile_write_cache(
    k_cache: View,
    v_cache: View,
    k: View,
    v: View,
    k_scale: Scale,
    v_scale: Scale,
    slots: tl.tensor,
    flag: tl.tensor,
    sizes: tl.tuple,
    config: tl.constexpr,
) -> None:
    """Each program copies a tile of one head's tokens."""
    tokens, heads, slot_stride, capacity, page_size = values_of(sizes)
    head, tile = tl.program_id(0) % heads, tl.program_id(0) // heads
    token = tile.to(tl.int64) * config.own + tl.arange(0, config.own)
    slot = tl.load(slots + token * slot_stride, token < tokens, _SKIPPED)
    valid = (slot >= 0) & (slot < capacity)
    tl.store(flag, 1, tl.max((~valid & (slot != _SKIPPED)).to(tl.int32)) > 0)
    slot = tl.where(valid, slot, 0).to(capacity.dtype)
    source, target = (head * 0, token), (slot // page_size, slot % page_size)
    copy_tokens(k, source, k_cache, target, k_scale, head, valid, config.dim, config.width, config)
    copy_tokens(v, source, v_cache, target, v_scale, head, valid, config.dim_v, config.width_v, config)


def plan(spec: Call) -> Plan:
    steps, (tokens, heads, dim) = Steps(spec), spec.k.shape
    tensors = spec.k_cache, spec.v_cache, spec.k, spec.v
    align = cache_alignment(*tensors)
    arguments = (
        *[view(as_stored(x), align) for x in tensors],
        *describe_scales(spec, spec.k_cache, BAD_SCALES),
        spec.slots,
        BAD_SLOT.flag(steps.device),
        unspecialized(tokens, heads, spec.slots.stride(0), spec.capacity, max(spec.k_cache.shape[1], 1)),
        configure((dim, spec.v.shape[-1]), COPY_TILING, (0, 0), align, "ieee"),
    )
    steps.launch(TritonKernel(sparsetile_write_cache), heads * -(-tokens // COPY_TILING.own), arguments)
    return steps.returning()
