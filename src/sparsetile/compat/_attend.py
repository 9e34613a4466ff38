"""The attention call behind the flash_attn and block_sparse_attn modules, and the return values that they share."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile import attention, attention_varlen, dropout_state
from sparsetile.compat._probabilities import signed_probabilities
from sparsetile.integrations._flash import original_lse

Result = Tensor | tuple[Tensor, Tensor, Tensor]


class Packing(NamedTuple):
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


def as_int(name: str, value: Any) -> int:
    """The originals also take NumPy integers and one-element tensors where they want a Python int."""
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}") from None


def packing_of(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: Any, max_seqlen_k: Any) -> Packing:
    return Packing(
        cu_seqlens_q, cu_seqlens_k, as_int("max_seqlen_q", max_seqlen_q), as_int("max_seqlen_k", max_seqlen_k)
    )


def attend_with_state(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, options: dict[str, Any], probs: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The output, the log-sum-exp, S_dmask, which takes `probs` and dropout, and dropout's random state."""
    function: Any = attention if packing is None else attention_varlen
    seed_offset = dropout_state(q.device) if options["dropout"] else None
    out, lse = function(q, k, v, *packing or (), **options, seed_offset=seed_offset, return_lse=True)
    if seed_offset is None or not probs:
        return out, original_lse(lse), out.new_empty(0), seed_offset
    s_dmask = signed_probabilities(q.detach(), k.detach(), packing, seed_offset, options)
    return out, original_lse(lse), s_dmask.to(out.dtype), seed_offset


def attend(q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, options: dict[str, Any], probs: bool) -> Result:
    """The output, or with `probs` also the log-sum-exp and a row-major S_dmask. `options` are the API's keywords."""
    if probs:
        return attend_with_state(q, k, v, packing, options, probs)[:3]
    function: Any = attention if packing is None else attention_varlen
    return function(q, k, v, *packing or (), **options)
