"""The public function."""

import torch
from torch import Tensor

from sparsetile.runtime.backends import forced_backend

from . import smoothquant
from .arguments import check_quantized_dtype, check_routed, check_tensor
from .call import QuantCall


def _smooth_rows(smooth: Tensor, x: Tensor) -> Tensor:
    check_tensor("smooth", smooth, (torch.float32,), x)
    hidden = x.shape[1]
    if smooth.dim() == 2 and smooth.shape[1] == hidden:
        return smooth
    if smooth.dim() == 1 and (smooth.shape[0] % hidden if hidden else smooth.shape[0]) == 0:
        return smooth.unflatten(0, (smooth.shape[0] // max(hidden, 1), hidden))
    raise ValueError(f"smooth must have shape (experts, {hidden}) or (experts * {hidden},), got {tuple(smooth.shape)}")


def _checked_out(out: tuple[Tensor, Tensor], x: Tensor, rows: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise TypeError(f"out must be a pair (q, scales), got {type(out).__name__}")
    q, scales = out
    for name, tensor, kind, shape in (("q", q, dtype, (rows, x.shape[1])), ("scales", scales, torch.float32, (rows,))):
        check_tensor(f"out's {name}", tensor, (kind,), x)
        if tensor.shape != shape:
            raise ValueError(f"out's {name} must have shape {shape}, got {tuple(tensor.shape)}")
        if tensor.requires_grad:
            raise ValueError(f"out's {name} must not require a gradient; pass {name}.detach()")
        if _overlaps_itself(tensor):
            raise ValueError(f"out's {name} must not overlap itself, got shape {shape} with strides {tensor.stride()}")
    return q, scales


def _overlaps_itself(tensor: Tensor) -> bool:
    """Whether a vector or a matrix is anything but whole lines with gaps between them."""
    if tensor.numel() == 0:
        return False
    axes = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    if any(stride == 0 for _, stride in axes):
        return True
    return (
        len(axes) == 2 and axes[0][1] <= (axes[1][0] - 1) * axes[1][1] and axes[1][1] <= (axes[0][0] - 1) * axes[0][1]
    )


def moe_smoothquant(
    x: Tensor,
    smooth: Tensor,
    topk_ids: Tensor,
    *,
    dtype: torch.dtype = torch.int8,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Multiply each token by the smoothing row of each of its experts, and quantise every product with its own scale.

    In fp32, `y = x[t] * smooth[topk_ids[t, k]]`, `scale = max|y| / qmax` and `q = round(y / scale)`, where `qmax` is
    127 or 448. A zero row, or an id outside `[0, E)`, gives `q = 0` and `scale = 0`. The results carry no gradient.

    Args:
        x: `(T, hidden)` in fp16, bf16 or fp32.
        smooth: `(E, hidden)` or flat, in fp32. It multiplies, so it is the reciprocal of SmoothQuant's factor.
        topk_ids: `(T, K)`, int32 or int64.
        dtype: `torch.int8` or `torch.float8_e4m3fn`.
        out: `(q, scales)` to write into. They must share no memory with the inputs.

    Returns:
        `q (K * T, hidden)` and `scales (K * T,)`. Token `t`'s slot `k` is row `k * T + t`.
    """
    check_routed(x, topk_ids)
    check_quantized_dtype(dtype)
    smooth, rows = _smooth_rows(smooth, x), topk_ids.numel()
    q, scales = smoothquant.allocate(x, rows, dtype) if out is None else _checked_out(out, x, rows, dtype)
    smoothquant.write(QuantCall(x, smooth, topk_ids, q, scales, forced_backend()))
    return q, scales
