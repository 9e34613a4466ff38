"""Checks of the arguments that the function and the layer share."""

import torch
from torch import Tensor

from .call import LARGEST

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
MAX_SLOTS = 2**30
"""Of tokens times top-k. Slot numbers then stay within 32 bits."""


def check_tensor(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], x: Tensor | None = None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(str(dtype) for dtype in dtypes)}, got {tensor.dtype}")
    if x is not None and tensor.device != x.device:
        raise ValueError(f"{name} must be on {x.device} like x, got {tensor.device}")


def check_quantized_dtype(dtype: torch.dtype) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in LARGEST:
        raise TypeError(f"dtype must be torch.int8 or torch.float8_e4m3fn, got {dtype!r}")


def check_routed(x: Tensor, topk_ids: Tensor, hidden: int | None = None) -> None:
    """Tokens `(T, hidden)` and the experts that each goes to."""
    check_tensor("x", x, FLOATS)
    check_tensor("topk_ids", topk_ids, (torch.int32, torch.int64), x)
    if x.dim() != 2 or (hidden is not None and x.shape[1] != hidden):
        raise ValueError(f"x must have shape (tokens, {hidden or 'hidden'}), got {tuple(x.shape)}")
    if topk_ids.dim() != 2 or topk_ids.shape[0] != x.shape[0]:
        raise ValueError(f"topk_ids must have shape ({x.shape[0]}, top-k), got {tuple(topk_ids.shape)}")
    if topk_ids.numel() > MAX_SLOTS:
        raise ValueError(f"topk_ids may have at most {MAX_SLOTS} entries, got {topk_ids.numel()}; split the tokens")
