"""`write_cache` in PyTorch operations. On an accelerator it waits for the device, to leave out the skipped tokens."""

from sparsetile.ops.attention import cache_format
from sparsetile.ops.attention.cache_writing.call import BAD_SCALES, BAD_SLOT, SKIPPED, Call, bad_slots
from sparsetile.runtime.plan import Plan, eagerly


def plan(spec: Call) -> Plan:
    return eagerly(_write, spec)


def _write(call: Call) -> None:
    bad = bad_slots(call.slots, call.k_cache)
    BAD_SLOT.note_if(bad)
    tokens = (~bad & (call.slots != SKIPPED)).nonzero()[:, 0]
    slots, page_size = call.slots[tokens].long(), call.k_cache.shape[1]
    index = slots // page_size, slots % page_size
    sides = (call.k_cache, call.v_cache), (call.k, call.v), cache_format.scales_of(call), BAD_SCALES
    for cache, new, scale, fault in zip(*sides, strict=True):
        cache_format.write(cache, index, new[tokens], cache_format.head_scales(scale, cache, fault))
