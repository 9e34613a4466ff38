"""FlashAttention's conventions for key-value caches, in the terms of `attention_with_cache`."""

from typing import Any

import torch
from torch import Tensor

from sparsetile.compat._attend import Packing, Result, as_int, sequence_of_each_token
from sparsetile.compat.flash_attn.layers.rotary import apply_rotary_emb
from sparsetile.integrations._flash import attend_used_keys, original_lse
from sparsetile.runtime import faults
from sparsetile.runtime.tensors import check_tensor


def cached_lengths(
    cache_seqlens: int | Tensor | None,
    q: Tensor,
    k_cache: Tensor,
    k: Tensor | None,
    block_table: Tensor | None,
    cu_seqlens_q: Tensor | None = None,
    packed_k: bool = False,
) -> Tensor:
    """One length for each sequence. None stands for the whole cache. An int is checked here, where the host has it."""
    if isinstance(cache_seqlens, Tensor):
        return cache_seqlens
    if k is not None and cache_seqlens is None:
        raise ValueError("new k and v need cache_seqlens, which says where in the cache they go")
    k = None if packed_k else k  # Only the device knows how many tokens each sequence gets.
    optional = [entry for entry in (("k", k, 4), ("block_table", block_table, 2)) if entry[1] is not None]
    for name, tensor, rank in (("q", q, 4 if cu_seqlens_q is None else 3), ("k_cache", k_cache, 4), *optional):
        check_tensor(name, tensor)
        if tensor is not None and tensor.dim() != rank:
            raise ValueError(f"{name} must have {rank} dimensions, got shape {tuple(tensor.shape)}")
    capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    length = capacity if cache_seqlens is None else as_int("cache_seqlens", cache_seqlens)
    new = 0 if k is None else k.shape[1]
    if not 0 <= length <= capacity - new:
        raise ValueError(
            f"cache_seqlens must be at least 0 and leave room for {new} new tokens in the cache's capacity of "
            f"{capacity}, got {length}"
        )
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    return torch.full((batch,), length, dtype=torch.int32, device=q.device)


def rotate_new_tokens(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    lengths: int | Tensor,
    interleaved: bool,
    options: dict[str, Any],
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Keys rotate at `lengths + t`. So do queries when a mask orders them; otherwise all rotate at `lengths`."""
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin must be given together")
    if k is None:
        raise ValueError("rotary_cos and rotary_sin need new k and v to append")
    k = apply_rotary_emb(k, cos, sin, interleaved, seqlen_offsets=lengths, cu_seqlens=cu_seqlens_k)
    queries = q
    if not options["causal"] and max(options["window"]) < 0:
        if cu_seqlens_q is None:
            queries = q.flatten(1, 2).unsqueeze(1)
        else:  # Each token becomes a sequence.
            if isinstance(lengths, Tensor):
                lengths = lengths[sequence_of_each_token(cu_seqlens_q, q.shape[0])]
                lengths = lengths * (torch.arange(q.shape[0], device=q.device) < cu_seqlens_q[-1])
            queries, cu_seqlens_q = q.unsqueeze(1), None
    with faults.postponed():
        queries = apply_rotary_emb(queries, cos, sin, interleaved, seqlen_offsets=lengths, cu_seqlens=cu_seqlens_q)
    return queries.reshape(q.shape), k


def attend_cached_keys(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing,
    options: dict[str, Any],
    probs: bool,
    block_table: Tensor | None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
) -> Result:
    """Packed queries over keys that are paged or only partly used. There is no backward pass."""
    if options["dropout"]:
        cause = "a block_table" if block_table is not None else "seqused_k or leftpad_k"
        raise ValueError(f"dropout_p must be 0 with {cause}, got {options['dropout']}")
    options = {name: value for name, value in options.items() if name not in ("dropout", "deterministic")}
    out, lse = attend_used_keys(q, k, v, packing, block_table, seqused_k, leftpad_k, **options)
    return (out, original_lse(lse), out.new_empty(0)) if probs else out
