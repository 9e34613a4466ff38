"""The description of a call that writes to a KV cache, and its checks."""

from typing import Annotated, NamedTuple

from torch import Tensor

from sparsetile.ops.attention import cache_format
from sparsetile.ops.attention.cache_format import check_scale, scales_of
from sparsetile.runtime.faults import Fault
from sparsetile.runtime.tensors import ALL_FLOATS, INDICES, check_tensor, check_writable

SKIPPED = -1

BAD_SLOT = Fault("write_cache", "slots", "that the cache does not have, whose tokens were not written")
BAD_SCALES = cache_format.scale_faults("write_cache")


class Call(NamedTuple):
    """Token `t` goes to offset `slots[t] % page_size` of page `slots[t] // page_size`. Any strides are allowed."""

    k_cache: Tensor  # (pages, page_size, Hkv, D), in k's dtype or in fp8
    v_cache: Tensor  # the same with Dv
    k: Tensor  # (tokens, Hkv, D)
    v: Tensor
    slots: Tensor  # (tokens,) int32 or int64
    k_scales: Tensor | None  # this and the next three are as `cache_format` explains
    v_scales: Tensor | None
    k_scale: Annotated[float, check_scale]
    v_scale: Annotated[float, check_scale]
    backend: str

    @property
    def capacity(self) -> int:
        return self.k_cache.shape[0] * self.k_cache.shape[1]


def check_slots(slots: Tensor, cache: Tensor) -> None:
    check_tensor("slots", slots, INDICES, cache.device)
    if slots.dim() != 1:
        raise ValueError(f"slots must have shape (tokens,), got {tuple(slots.shape)}")


def check(call: Call) -> Call:
    k = call.k
    check_tensor("k", k, ALL_FLOATS)
    check_tensor("v", call.v, (k.dtype,), k.device)
    cache_format.check_caches(call.k_cache, call.v_cache, scales_of(call), k)
    check_slots(call.slots, call.k_cache)
    for name, new, cache in (("k", k, call.k_cache), ("v", call.v, call.v_cache)):
        shape = (call.slots.shape[0], cache.shape[2], cache.shape[3])
        if new.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, with a token for each slot, got {tuple(new.shape)}")
        check_writable(f"{name}_cache", cache)
    return call


def bad_slots(slots: Tensor, cache: Tensor) -> Tensor:
    slots = slots.long()
    return (slots < SKIPPED) | (slots >= cache.shape[0] * cache.shape[1])


def check_slot_values(slots: Tensor, cache: Tensor) -> None:
    for at in bad_slots(slots, cache).nonzero()[:1, 0].tolist():
        capacity = cache.shape[0] * cache.shape[1]
        raise ValueError(f"slots[{at}] must be -1 or one of the cache's {capacity} slots, got {slots[at]}")


def check_values(call: Call) -> None:
    """Reads the values, and so waits for the GPU."""
    cache_format.check_scale_values(scales_of(call))
    check_slot_values(call.slots, call.k_cache)
