"""The public function."""

import torch
from torch import Tensor

from sparsetile.ops.moe import smoothquant
from sparsetile.ops.moe.arguments import check_quantized_dtype, check_routed, checked_out, smooth_rows
from sparsetile.ops.moe.call import QuantCall
from sparsetile.runtime.backends import forced_backend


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
    smooth, rows = smooth_rows(smooth, x), topk_ids.numel()
    q, scales = smoothquant.allocate(x, rows, dtype) if out is None else checked_out(out, x, rows, dtype)
    smoothquant.write(QuantCall(x, smooth, topk_ids, q, scales, forced_backend()))
    return q, scales
