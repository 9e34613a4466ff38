"""The arguments, the attention call and the return values that the drop-ins share."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile import attention, attention_varlen, dropout_state
from sparsetile.compat._probabilities import signed_probabilities
from sparsetile.integrations._flash import original_lse

Result = Tensor | tuple[Tensor, Tensor, Tensor]
Window = Sequence[int] | Tensor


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


def _window(window_size: Window) -> tuple[int, int]:
    if window_size is None or isinstance(window_size, (int, float)):
        raise TypeError(f"window_size must be a pair (left, right), got {type(window_size).__name__}")
    if len(window_size) != 2:
        raise ValueError(f"window_size must be a pair (left, right), got {len(window_size)} values")
    return as_int("window_size[0]", window_size[0]), as_int("window_size[1]", window_size[1])


def score_options(
    scale: float | None, causal: bool, window_size: Window, softcap: float, alibi_slopes: Tensor | None
) -> dict[str, Any]:
    return {
        "scale": None if scale is None else float(scale),
        "causal": bool(causal),
        "window": _window(window_size),
        "softcap": 0.0 if isinstance(softcap, numbers.Real) and softcap < 0 else softcap,
        "alibi_slopes": alibi_slopes.detach() if isinstance(alibi_slopes, Tensor) else alibi_slopes,
    }


def unstack(name: str, stacked: Tensor, packed: bool) -> tuple[Tensor, ...]:
    """The tensors stacked in `qkv` or `kv`, one for each letter of the name."""
    if not isinstance(stacked, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(stacked).__name__}")
    if stacked.dim() != (4 if packed else 5) or stacked.shape[-3] != len(name):
        layout = f"({'tokens' if packed else 'batch, length'}, {len(name)}, heads, head_dim)"
        raise ValueError(f"{name} must have shape {layout}, got {tuple(stacked.shape)}")
    return stacked.unbind(-3)


def sequence_of_each_token(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Tokens outside every sequence count to the nearest one."""
    positions = torch.arange(tokens, device=cu_seqlens.device)
    return torch.bucketize(positions, cu_seqlens[1:-1].long().contiguous(), right=True)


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
