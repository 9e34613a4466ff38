"""How a KV cache holds its values: as they are, or in fp8 with a scale, such that stored value x scale is the real one.

A call describes the scale of each cache by a tensor `(1,)` or `(Hkv,)`, and by a number that applies without one.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.attention.arguments import check_head_dim
from sparsetile.runtime.checks import autocast
from sparsetile.runtime.faults import Fault
from sparsetile.runtime.numerics import LARGEST
from sparsetile.runtime.scalars import check_finite
from sparsetile.runtime.tensors import FLOATS, check_tensor

FP8 = torch.float8_e4m3fn

_SMALLEST_SCALE = torch.finfo(torch.float32).tiny


class Scale(NamedTuple):
    name: str
    tensor: Tensor | None
    number: float


def scales_of(call: Any) -> tuple[Scale, Scale]:
    """For any call with the fields `k_scales`, `v_scales`, `k_scale` and `v_scale`."""
    return Scale("k_scale", call.k_scales, call.k_scale), Scale("v_scale", call.v_scales, call.v_scale)


def scale_fields(scale: float | Tensor | None) -> tuple[Tensor | None, float]:
    """An argument as a call's tensor and number."""
    if isinstance(scale, Tensor):
        return scale if scale.dim() else scale.unsqueeze(0), 1.0
    return None, 1.0 if scale is None else scale


def scale_faults(operation: str) -> tuple[Fault, ...]:
    return tuple(Fault(operation, f"a {side}_scale", "that is not finite and positive") for side in "kv")


def cast_for(k_cache: Tensor, *tensors: Any) -> tuple[Any, ...]:
    """A cache is updated in place and cannot be cast, so under autocast the other tensors take its dtype.

    Beside an fp8 cache they take autocast's own.
    """
    if not isinstance(k_cache, Tensor) or k_cache.is_meta or not torch.is_autocast_enabled(k_cache.device.type):
        return tensors
    if k_cache.dtype not in FLOATS:
        return autocast(*tensors) if k_cache.dtype == FP8 else tensors
    return tuple(t.to(k_cache.dtype) if isinstance(t, Tensor) and t.dtype in FLOATS else t for t in tensors)


def check_scale(name: str, scale: float) -> float:
    scale = check_finite(name, scale)
    if scale < _SMALLEST_SCALE:
        raise ValueError(f"{name} must be positive in float32, got {scale}")
    return scale


def check_cache_shape(name: str, cache: Tensor) -> None:
    if len(cache.shape) != 4:
        raise ValueError(f"{name} must be (rows or pages, tokens, heads, dim), got shape {tuple(cache.shape)}")
    check_head_dim(name, cache.shape[3])


def check_caches(k_cache: Tensor, v_cache: Tensor, scales: tuple[Scale, Scale], like: Tensor) -> None:
    """`like` has the device and the dtype of the real values."""
    check_tensor("k_cache", k_cache, (like.dtype, FP8) if like.dtype in FLOATS else (like.dtype,), like.device)
    check_tensor("v_cache", v_cache, (k_cache.dtype,), like.device)
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        check_cache_shape(name, cache)
    (pages, page_size, heads, _), v_shape = k_cache.shape, v_cache.shape
    if pages != v_shape[0] or page_size != v_shape[1] or heads != v_shape[2]:
        raise ValueError(f"v_cache must start with k_cache's sizes {(pages, page_size, heads)}, got {tuple(v_shape)}")
    for name, tensor, number in scales:
        if k_cache.dtype != FP8 and (tensor is not None or number != 1):
            raise ValueError(f"{name} is for a cache of {FP8}, but the caches are {k_cache.dtype}")
        if tensor is not None:
            check_tensor(name, tensor, (torch.float32,), like.device)
            if len(tensor.shape) != 1 or (tensor.shape[0] != 1 and tensor.shape[0] != heads):
                raise ValueError(f"{name} must be a number, or have shape () or ({heads},), got {tuple(tensor.shape)}")


def _is_valid(scales: Tensor) -> Tensor:
    return (scales > 0) & (scales < math.inf)


def check_scale_values(scales: tuple[Scale, Scale]) -> None:
    """Reads the values, and so waits for the GPU."""
    for name, tensor, _ in scales:
        if tensor is not None and not _is_valid(tensor).all():
            raise ValueError(f"{name} must be finite and positive, got {tensor.tolist()}")


def head_scales(scale: Scale, cache: Tensor, fault: Fault) -> Tensor:
    """fp32 `(Hkv, 1)`. A bad value is noted, and becomes NaN."""
    if scale.tensor is None:
        return torch.full((cache.shape[2], 1), scale.number, dtype=torch.float32, device=cache.device)
    valid = _is_valid(scale.tensor)
    fault.note_if(~valid)
    return scale.tensor.where(valid, math.nan).expand(cache.shape[2])[:, None]


def write(cache: Tensor, index: tuple[Any, ...], values: Tensor, scales: Tensor) -> None:
    """`cache[index] = values`, which are `(..., Hkv, dim)`. An fp8 cache gets them divided by `scales`, saturated."""
    if cache.dtype == FP8:
        stored = (values.float() / scales).clamp_(-LARGEST[FP8], LARGEST[FP8]).to(FP8)
        cache, values = cache.view(torch.uint8), stored.view(torch.uint8)
    cache[index] = values


def read(cache: Tensor, index: tuple[Any, ...], scales: Tensor) -> Tensor:
    """The real values of `cache[index]`. Those of an fp8 cache are fp32."""
    if cache.dtype != FP8:
        return cache[index]
    return cache.view(torch.uint8)[index].view(FP8).float().mul_(scales)
