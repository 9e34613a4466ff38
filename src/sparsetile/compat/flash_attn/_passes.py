"""Attention's two passes on their own, for programs that bring their own autograd function."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetile.compat._attend import Packing, attend_with_state, sequence_of_each_token
from sparsetile.compat._probabilities import ROUNDING
from sparsetile.integrations._flash import native_lse
from sparsetile.ops.attention.api import attention_backward
from sparsetile.runtime.tensors import check_tensor, check_writable

Forward = tuple[Tensor, Tensor, Tensor, Tensor]


def _without_idle_dropout(options: dict[str, Any]) -> dict[str, Any]:
    """diffusers 0.36 asks for a dropout of 1e-30 to get the log-sum-exp. S_dmask would take memory for every pair."""
    return options | {"dropout": 0.0} if options["dropout"] > 0 and 1 - options["dropout"] == 1 else options


def forward_pass(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, options: dict[str, Any], return_softmax: bool
) -> Forward:
    out, lse, s_dmask, rng_state = attend_with_state(q, k, v, packing, _without_idle_dropout(options), return_softmax)
    return out, lse, s_dmask, out.new_zeros(2, dtype=torch.int64) if rng_state is None else rng_state


def _softmax_d(delta: Tensor, packing: Packing | None) -> Tensor:
    """The original's padding: rows are rounded up to 128, and packed sequence `b` starts `128 b` columns late."""
    delta = delta.float()
    if packing is None:
        return F.pad(delta, (0, -delta.shape[-1] % ROUNDING))
    starts, (heads, total) = packing.cu_seqlens_q, delta.shape
    columns = torch.arange(total, device=delta.device) + ROUNDING * sequence_of_each_token(starts, total)
    return delta.new_zeros(heads, total + ROUNDING * (starts.shape[0] - 1)).index_copy_(1, columns, delta)


def backward_pass(
    tensors: tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor],
    targets: tuple[Tensor | None, Tensor | None, Tensor | None],
    packing: Packing | None,
    options: dict[str, Any],
    rng_state: Tensor | None,
) -> Tensor:
    """`tensors` are dout, q, k, v, out and softmax_lse. `targets` are dq, dk and dv, where None is skipped."""
    for name, tensor in zip(("dout", "q", "k", "v", "out", "softmax_lse"), tensors, strict=True):
        check_tensor(name, tensor)
    dout, q, k, v, out, lse = tensors
    for name, target, like in zip("qkv", targets, (q, k, v), strict=True):
        if target is not None:
            check_tensor(f"d{name}", target, (like.dtype,), like.device)
            if target.shape != like.shape:
                raise ValueError(f"d{name} must have {name}'s shape {tuple(like.shape)}, got {tuple(target.shape)}")
            check_writable(f"d{name}", target)
    options = _without_idle_dropout(options)
    if options["dropout"] and rng_state is None:
        raise ValueError("dropout_p needs the rng_state that the forward pass returned, to drop the same entries")
    seed_offset = rng_state if options["dropout"] else None
    with torch.no_grad():
        dout, q, k, v = (x.to(out.dtype) for x in (dout, q, k, v))  # Autocast may have cast the forward pass's.
        gradients = attention_backward(
            dout, q, k, v, out, native_lse(lse), packing=packing, seed_offset=seed_offset, **options
        )
        for target, gradient in zip(targets, gradients[:3], strict=True):
            if target is not None:
                target.copy_(gradient)
        return _softmax_d(gradients.delta, packing)
