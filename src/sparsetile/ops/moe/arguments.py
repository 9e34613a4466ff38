"""Checks of the arguments of the function and of the layer."""

import torch
from torch import Tensor

from sparsetile.runtime.numerics import LARGEST
from sparsetile.runtime.scalars import check_int
from sparsetile.runtime.tensors import FLOATS, INDICES, check_tensor, check_writable

MAX_SLOTS = 2**30
"""Of tokens times top-k. Slot numbers then stay within 32 bits."""


def check_quantized_dtype(dtype: torch.dtype) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in LARGEST:
        raise TypeError(f"dtype must be torch.int8 or torch.float8_e4m3fn, got {dtype!r}")


def check_routed(x: Tensor, topk_ids: Tensor, hidden: int | None = None) -> None:
    """Tokens `(T, hidden)` and the experts that each goes to."""
    check_tensor("x", x, FLOATS)
    check_tensor("topk_ids", topk_ids, INDICES, x.device)
    if x.dim() != 2 or (hidden is not None and x.shape[1] != hidden):
        raise ValueError(f"x must have shape (tokens, {hidden or 'hidden'}), got {tuple(x.shape)}")
    if topk_ids.dim() != 2 or topk_ids.shape[0] != x.shape[0]:
        raise ValueError(f"topk_ids must have shape ({x.shape[0]}, top-k), got {tuple(topk_ids.shape)}")
    if topk_ids.numel() > MAX_SLOTS:
        raise ValueError(f"topk_ids may have at most {MAX_SLOTS} entries, got {topk_ids.numel()}; split the tokens")


def smooth_rows(smooth: Tensor, x: Tensor) -> Tensor:
    check_tensor("smooth", smooth, (torch.float32,), x.device)
    hidden = x.shape[1]
    if smooth.dim() == 2 and smooth.shape[1] == hidden:
        return smooth
    if smooth.dim() == 1 and (smooth.shape[0] % hidden if hidden else smooth.shape[0]) == 0:
        return smooth.unflatten(0, (smooth.shape[0] // max(hidden, 1), hidden))
    raise ValueError(f"smooth must have shape (experts, {hidden}) or (experts * {hidden},), got {tuple(smooth.shape)}")


def checked_out(out: tuple[Tensor, Tensor], x: Tensor, rows: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise TypeError(f"out must be a pair (q, scales), got {type(out).__name__}")
    q, scales = out
    for name, tensor, kind, shape in (("q", q, dtype, (rows, x.shape[1])), ("scales", scales, torch.float32, (rows,))):
        check_tensor(f"out's {name}", tensor, (kind,), x.device)
        if tensor.shape != shape:
            raise ValueError(f"out's {name} must have shape {shape}, got {tuple(tensor.shape)}")
        if tensor.requires_grad:
            raise ValueError(f"out's {name} must not require a gradient; pass {name}.detach()")
        check_writable(f"out's {name}", tensor)
    return q, scales


def check_size(name: str, size: int) -> int:
    if (size := check_int(name, size)) < 1:
        raise ValueError(f"{name} must be at least 1, got {size}")
    return size


def check_float_weights(gate_up: Tensor, down: Tensor) -> None:
    for name, weight in (("gate_up", gate_up), ("down", down)):
        check_tensor(name, weight, FLOATS)
    if down.dim() != 3:
        raise ValueError(f"down must have shape (experts, hidden, intermediate), got {tuple(down.shape)}")
    shape = (len(down), 2 * down.shape[2], down.shape[1])
    if gate_up.shape != shape:
        raise ValueError(
            f"gate_up must have shape {shape}, which is (experts, 2 * intermediate, hidden) for a down of shape "
            f"{tuple(down.shape)}; got {tuple(gate_up.shape)}"
        )
    if gate_up.device != down.device:
        raise ValueError(f"gate_up must be on {down.device} like down, got {gate_up.device}")
    for name, weight in (("gate_up", gate_up), ("down", down)):
        for expert, matrix in enumerate(weight):
            if not matrix.isfinite().all():
                raise ValueError(f"{name} holds NaN or infinite values in expert {expert}")
