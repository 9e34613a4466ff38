"""Checks of arguments that are tensors. All of them take forms too, and can be traced by torch.compile."""

from typing import Any

import torch
from torch import Tensor

from sparsetile.runtime.form import Form

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
ALL_FLOATS = (*FLOATS, torch.float64)
INDICES = (torch.int32, torch.int64)


def check_tensor(
    name: str, tensor: Any, dtypes: tuple[torch.dtype, ...] | None = None, device: torch.device | None = None
) -> None:
    """None allows any dtype or device."""
    if not isinstance(tensor, (Tensor, Form)):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if dtypes is not None and tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join([str(dtype) for dtype in dtypes])}, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device} with the other tensors, got {tensor.device}")


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def may_overlap_itself(tensor: Tensor) -> bool:
    """False if each dimension steps over all those with smaller strides, as it does in any slice or permutation."""
    if tensor.is_contiguous():
        return False
    axes = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    for at, (_, stride) in enumerate(axes):
        if stride <= sum([(size - 1) * step for size, step in axes[:at] + axes[at + 1 :] if step <= stride]):
            return True
    return False


def check_writable(name: str, tensor: Tensor) -> None:
    if may_overlap_itself(tensor):
        raise ValueError(
            f"{name} is written to, so its elements must not share memory, got shape {tuple(tensor.shape)} with "
            f"strides {tensor.stride()}; clone it first"
        )
