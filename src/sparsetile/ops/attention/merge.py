"""Joins attention results that were computed over separate sets of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor


def merge_attention(outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` of attention over all the parts' keys together. Gradients flow to every part.

    Each part is what `attention` or `attention_varlen` returned with `return_lse=True`, for the same queries. Parts
    may also be stacked along a new first dimension. Give `sink_logits` to one part only. An empty row's
    log-sum-exp may also be `+inf`, as FlashAttention reports it.
    """
    outs, lses = list(outs), list(lses)
    _check_parts(outs, lses)
    stacked = torch.stack(lses)
    stacked = stacked.to(torch.promote_types(stacked.dtype, torch.float32))
    stacked = stacked.masked_fill(stacked.isposinf(), -torch.inf)
    top = stacked.detach().amax(0)
    empty = top.isneginf()
    weights = (stacked - top.masked_fill(empty, 0)).exp()
    total = weights.sum(0).masked_fill(empty, 1)
    shares = (weights / total).transpose(-1, -2).unsqueeze(-1)
    # A part with no keys for a row adds nothing to it, whatever its output holds there.
    absent = stacked.isneginf().transpose(-1, -2).unsqueeze(-1)
    merged = outs[0].masked_fill(absent[0], 0) * shares[0]
    for index in range(1, len(outs)):
        merged = merged + outs[index].masked_fill(absent[index], 0) * shares[index]
    return merged.to(outs[0].dtype).contiguous(), top + total.log()


def _check_parts(outs: list[Tensor], lses: list[Tensor]) -> None:
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"outs and lses must hold the same number of parts, at least 1; got {len(outs)} and {len(lses)}"
        )
    if not all(isinstance(part, Tensor) and part.is_floating_point() for part in outs + lses):
        raise TypeError("outs and lses must hold floating-point tensors")
    first = outs[0]
    if first.dim() not in (3, 4):
        raise ValueError(f"outs[0] must be (B, Sq, H, Dv) or (total_q, H, Dv), got shape {tuple(first.shape)}")
    lse_shape = (*first.shape[:-3], first.shape[-2], first.shape[-3])
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        if out.shape != first.shape:
            raise ValueError(f"outs[{index}] must have shape {tuple(first.shape)} like outs[0], got {tuple(out.shape)}")
        if lse.shape != lse_shape:
            raise ValueError(f"lses[{index}] must have shape {lse_shape}, got {tuple(lse.shape)}")
        if out.dtype != first.dtype:
            raise TypeError(f"outs[{index}] must be {first.dtype} like outs[0], got {out.dtype}")
        if out.device != first.device or lse.device != first.device:
            raise ValueError(f"part {index} must be on {first.device} like outs[0], got {out.device} and {lse.device}")
