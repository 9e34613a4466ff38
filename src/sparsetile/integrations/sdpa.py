"""Routes the flash back end of `torch.nn.functional.scaled_dot_product_attention` to sparsetile.

It replaces the ATen operators behind that back end. In them `is_causal` is aligned bottom-right, as ours is. SDPA's own
rule is top-left, and it keeps that rule by never sending them a causal call with unequal lengths.
"""

import math
import warnings
from typing import Any

import torch
import torch.nn.attention
from torch import Tensor

import sparsetile
from sparsetile.ops.attention.api import make_call
from sparsetile.runtime.checks import needs_gradient

__all__ = ["activate", "deactivate", "register"]

_NAME = "sparsetile"
"""Its name in `torch.nn.attention.list_flash_attention_impls()`."""


def _laid_out_like(result: Tensor, original: Tensor) -> Tensor:
    """Compiled graphs count on these operators' results having the strides of `empty_like`."""
    return result if result.stride() == original.stride() else torch.empty_like(original).copy_(result)


def _attend_used_keys(
    q: Tensor, k: Tensor, v: Tensor, packing: tuple[Any, ...], used: Tensor | None, table: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor]:
    """The calls of a server: k and v are caches, perhaps paged, and each sequence has filled `used` slots."""
    cu_seqlens_q, cu_seqlens_k, max_q, _ = packing
    lengths = cu_seqlens_k.diff() if used is None else used
    if cu_seqlens_q is not None:
        options.update(cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_q)
        if table is None:  # Every sequence gets the whole packed tensor as its cache, and starts at its own token.
            options["cache_starts"] = starts = cu_seqlens_k[:-1]
            k, v, lengths = k.expand(len(starts), *k.shape), v.expand(len(starts), *v.shape), starts + lengths
    return sparsetile.attention_with_cache(q, k, v, lengths, block_table=table, return_lse=True, **options)


def _refuse_unsupported(
    inputs: tuple[Tensor, ...], dropout_p: float, debug_mask: bool, **extras: Tensor | None
) -> None:
    if debug_mask:
        raise ValueError("sparsetile's flash back end does not support return_debug_mask; use sparsetile.dropout_mask")
    for name, extra in extras.items():
        if extra is not None and needs_gradient(*inputs):
            raise ValueError(f"PyTorch does not pass {name} to the backward pass; call this under torch.no_grad()")
        if extra is not None and dropout_p and name != "alibi_slopes":
            raise ValueError(f"dropout_p must be 0 with {name}, got {dropout_p}")


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *positional: Any,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, ...]:
    """`aten::_flash_attention_forward`, in our layouts. Its random state holds our seed and offset."""
    packing, (dropout_p, causal, debug_mask) = positional[:4], positional[4:]
    _refuse_unsupported(
        (q, k, v), dropout_p, debug_mask, seqused_k=seqused_k, block_table=block_table, alibi_slopes=alibi_slopes
    )
    options: dict[str, Any] = {"causal": causal, "scale": scale, "alibi_slopes": alibi_slopes}
    options["window"] = window_size_left, window_size_right
    state = sparsetile.dropout_state(q.device) if dropout_p else q.new_empty(2, dtype=torch.int64)
    with torch.no_grad(), torch._C._DisableAutocast():
        if seqused_k is not None or block_table is not None:
            out, lse = _attend_used_keys(q, k, v, packing, seqused_k, block_table, **options)
        else:
            options.update(dropout=dropout_p, seed_offset=state, return_lse=True)
            dense = packing[0] is None
            function: Any = sparsetile.attention if dense else sparsetile.attention_varlen
            out, lse = function(q, k, v, *(() if dense else packing), **options)
    lse.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=math.inf)  # PyTorch's kernels mark an empty row with +inf.
    return _laid_out_like(out, q), lse, state.view(torch.uint64), q.new_empty((), dtype=torch.uint64), q.new_empty(0)


def _backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *positional: Any,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    """`aten::_flash_attention_backward`."""
    packing, (dropout_p, causal, state, _) = positional[:4], positional[4:]
    with torch._C._DisableAutocast():
        call = make_call(
            q,
            k,
            v,
            None if packing[0] is None else packing,
            causal=causal,
            window=(window_size_left, window_size_right),
            scale=scale,
            dropout=dropout_p,
            seed_offset=state.view(torch.int64) if dropout_p else None,
        )
        lse = lse.nan_to_num(nan=math.nan, posinf=-math.inf, neginf=-math.inf)
        gradients = torch.ops.sparsetile.attention_backward(out, lse, grad_out, None, False, *call)
    return tuple(map(_laid_out_like, gradients, (q, k, v)))


def _swap_heads_and_tokens(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


def _sdpa_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """`aten::_scaled_dot_product_flash_attention`, whose tensors are `(B, H, S, D)`."""
    packing = None, None, q.shape[2], k.shape[2]
    q, k, v = _swap_heads_and_tokens(q, k, v)
    out, lse, *rest = _forward(q, k, v, *packing, dropout_p, is_causal, return_debug_mask, scale=scale)
    return out.transpose(1, 2), lse, *packing, *rest


def _sdpa_backward(*positional: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    """`aten::_scaled_dot_product_flash_attention_backward`: grad_out, q, k, v and out, then as `_backward`."""
    grad_out, q, k, v, out = _swap_heads_and_tokens(*positional[:5])
    return tuple(_swap_heads_and_tokens(*_backward(grad_out, q, k, v, out, *positional[5:], scale=scale)))


_OPERATORS: dict[str, Any] = {
    "_flash_attention_forward": _forward,
    "_flash_attention_backward": _backward,
    "_scaled_dot_product_flash_attention": _sdpa_forward,
    "_scaled_dot_product_flash_attention_backward": _sdpa_backward,
}


class _Routing:
    """While one exists the operators run here. PyTorch has no CPU kernels for them, so that device costs nothing."""

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, kernel in _OPERATORS.items():
                for device in ("CUDA", "CPU"):
                    self._library.impl(name, kernel, device)

    def remove(self) -> None:
        self._library._destroy()


def register() -> None:
    """Offer "sparsetile" to `torch.nn.attention.activate_flash_attention_impl`, without activating it."""
    torch.nn.attention.register_flash_attention_impl(_NAME, register_fn=_Routing)


def activate() -> None:
    """Run SDPA's flash back end on sparsetile, in every thread, until `deactivate`."""
    register()
    torch.nn.attention.activate_flash_attention_impl(_NAME)


def deactivate() -> None:
    """Give the flash back end back to PyTorch. Does nothing unless sparsetile has it."""
    if torch.nn.attention.current_flash_attention_impl() == _NAME:
        torch.nn.attention.restore_flash_attention_impl()
