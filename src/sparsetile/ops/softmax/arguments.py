"""Checks the arguments of the softmax functions, and builds their `Call`."""

import torch
from torch import Tensor

from sparsetile.ops.softmax.call import Call
from sparsetile.runtime.backends import forced_backend
from sparsetile.runtime.scalars import check_finite, check_int
from sparsetile.runtime.tensors import ALL_FLOATS, check_tensor

_MASKS = (torch.bool, *ALL_FLOATS)


def forward_call(
    x: Tensor, scale: float, mask: Tensor | None, key_mask: Tensor | None, causal: bool, causal_offset: int | None
) -> Call:
    _check_rows("x", x)
    if key_mask is not None:
        if mask is not None:
            raise ValueError("give mask or key_mask, not both; to use both, combine them into one mask")
        mask = _key_mask_as_mask(key_mask, x)
    elif mask is not None:
        _check_mask(mask, x)
    offset = _diagonal(x, check_flag("causal", causal), causal_offset)
    return Call(x, None, mask, check_finite("scale", scale), offset, forced_backend())


def backward_call(grad: Tensor, probs: Tensor, scale: float) -> Call:
    _check_rows("grad", grad)
    check_tensor("probs", probs, (grad.dtype,), grad.device)
    if probs.shape != grad.shape:
        raise ValueError(f"probs must have grad's shape {tuple(grad.shape)}, got {tuple(probs.shape)}")
    return Call(grad, probs, None, check_finite("scale", scale), None, forced_backend())


def check_flag(name: str, value: bool) -> bool:
    if value is not True and value is not False:
        raise TypeError(f"{name} must be True or False, got {type(value).__name__}")
    return value


def _check_rows(name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor, ALL_FLOATS)
    if tensor.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension, got a scalar")


def _check_mask(mask: Tensor, x: Tensor) -> None:
    check_tensor("mask", mask, _MASKS, x.device)
    pairs = zip(mask.shape[::-1], x.shape[::-1], strict=False)
    if mask.dim() > x.dim() or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(f"mask must broadcast to x's shape {tuple(x.shape)}, got {tuple(mask.shape)}")


def _key_mask_as_mask(key_mask: Tensor, x: Tensor) -> Tensor:
    check_tensor("key_mask", key_mask, _MASKS, x.device)
    if x.dim() < 2:
        raise ValueError(f"key_mask needs an x of shape (B, ..., Sk), got {tuple(x.shape)}; use mask")
    batch, width = x.shape[0], x.shape[-1]
    if key_mask.dim() != 2 or key_mask.shape[1] != width or (key_mask.shape[0] != batch and key_mask.shape[0] != 1):
        raise ValueError(f"key_mask must have shape (B, Sk) = {(batch, width)}, got {tuple(key_mask.shape)}")
    return key_mask.view(key_mask.shape[0], *(1,) * (x.dim() - 2), width)


def _diagonal(x: Tensor, causal: bool, offset: int | None) -> int | None:
    if not causal:
        if offset is not None:
            raise ValueError("causal_offset needs causal=True")
        return None
    queries, width = x.shape[-2] if x.dim() > 1 else 1, x.shape[-1]
    return width - queries if offset is None else max(-queries, min(check_int("causal_offset", offset), width))
