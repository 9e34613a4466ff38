"""The public function."""

import torch
from torch import Tensor

from sparsetile.ops.moe.call import QuantCall
from sparsetile.ops.moe.operation import SMOOTHQUANT, SMOOTHQUANT_INTO
from sparsetile.runtime.backends import forced_backend
from sparsetile.runtime.checks import is_plain
from sparsetile.runtime.private import is_alias_of
from sparsetile.runtime.tensors import check_tensor


def _can_write_directly(targets: tuple[Tensor, ...], inputs: tuple[Tensor | None, ...]) -> bool:
    """A kernel could overwrite an input before it has read it, and PyTorch cannot hand it a lazily negated target."""
    return not any(t.is_neg() or any(x is not None and is_alias_of(t, x) for x in inputs) for t in targets)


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
        out: `(q, scales)` to write into.

    Returns:
        `q (K * T, hidden)` and `scales (K * T,)`. Token `t`'s slot `k` is row `k * T + t`.
    """
    if out is None:
        q, scales = SMOOTHQUANT(QuantCall(x, smooth, topk_ids, None, None, dtype, forced_backend()))
        return q, scales
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise TypeError(f"out must be a pair (q, scales), got {type(out).__name__}")
    q, scales = out
    for name, tensor in (("q", q), ("scales", scales)):
        check_tensor(f"out's {name}", tensor)
        if tensor.requires_grad:
            raise ValueError(f"out's {name} must not require a gradient; pass {name}.detach()")
    call = QuantCall(x, smooth, topk_ids, q, scales, dtype, forced_backend())
    if is_plain(x, smooth, topk_ids, q, scales) and not _can_write_directly((q, scales), (x, smooth, topk_ids)):
        for target, result in zip(
            out, SMOOTHQUANT(SMOOTHQUANT.checked(call)._replace(q=None, scales=None)), strict=True
        ):
            target.copy_(result)
    else:
        SMOOTHQUANT_INTO(call)
    return q, scales
