"""FlashAttention-2's conventions for key-value caches, in the terms of `attention_with_cache`."""

from typing import Any, NoReturn

import torch
from torch import Tensor

import sparsetile
from sparsetile.compat._attend import Packing, Result, as_int, original_lse
from sparsetile.compat.flash_attn.layers.rotary import apply_rotary_emb


def cached_lengths(
    cache_seqlens: int | Tensor | None, q: Tensor, k_cache: Tensor, block_table: Tensor | None
) -> Tensor:
    """One length for each sequence. None stands for the whole cache."""
    if isinstance(cache_seqlens, Tensor):
        return cache_seqlens
    for name, tensor in (("q", q), ("k_cache", k_cache)):
        if tensor.dim() != 4:
            raise ValueError(f"{name} must have 4 dimensions, got shape {tuple(tensor.shape)}")
    capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])
    length = capacity if cache_seqlens is None else as_int("cache_seqlens", cache_seqlens)
    if not 0 <= length <= capacity:
        raise ValueError(f"cache_seqlens must be from 0 to the cache's capacity of {capacity}, got {length}")
    return torch.full((q.shape[0],), length, dtype=torch.int32, device=q.device)


def rotate_new_tokens(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    lengths: Tensor,
    interleaved: bool,
    ordered: bool,
) -> tuple[Tensor, Tensor]:
    """Keys rotate at `lengths + t`. So do queries when a mask orders them; otherwise all rotate at `lengths`."""
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin must be given together")
    if k is None:
        raise ValueError("rotary_cos and rotary_sin need new k and v to append")
    queries = q if ordered else q.flatten(1, 2).unsqueeze(1)
    queries, k = (apply_rotary_emb(x, cos, sin, interleaved, seqlen_offsets=lengths) for x in (queries, k))
    return queries.reshape(q.shape), k


class _NoBackward(torch.autograd.Function):
    """Ties the output to the inputs, so that training fails loudly where it would lose their gradients."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        ctx.mark_dirty(out)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError("flash_attn_varlen_func has no backward pass with a block_table")


def attend_pages(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing, block_table: Tensor, options: dict[str, Any], probs: bool
) -> Result:
    """Packed queries over paged caches."""
    if options["dropout"]:
        raise ValueError(f"dropout_p must be 0 with a block_table, got {options['dropout']}")
    with torch.no_grad():
        out, lse = sparsetile.attention_with_cache(
            q,
            k,
            v,
            packing.cu_seqlens_k.diff(),
            block_table=block_table,
            cu_seqlens_q=packing.cu_seqlens_q,
            max_seqlen_q=packing.max_seqlen_q,
            return_lse=True,
            **{name: value for name, value in options.items() if name not in ("dropout", "deterministic")},
        )
    if not torch.compiler.is_compiling():  # The compiler traces backward ahead of time, whether or not it is used.
        out = _NoBackward.apply(out, q, k, v)
    return (out, original_lse(lse), out.new_empty(0)) if probs else out
