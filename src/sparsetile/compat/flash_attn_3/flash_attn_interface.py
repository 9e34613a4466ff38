"""FlashAttention-3's functions.

`lse` is `(B, H, Sq)`, or `(H, total_q)` for packed queries, and -inf on an empty row. `s_aux` holds a sink logit for
each head. `num_splits`, `pack_gqa`, `sm_margin` and `scheduler_metadata` only tune the original, and have no effect.
"""

from contextlib import nullcontext

import torch
from torch import Tensor

from sparsetile import merge_attention
from sparsetile.compat._attend import Window, as_int, unstack
from sparsetile.compat.flash_attn._cache import cached_lengths, rotate_new_tokens
from sparsetile.compat.flash_attn_3._calls import (
    Result,
    append_and_attend,
    attend,
    check_layout,
    chunk_size,
    options_of,
    placement,
)
from sparsetile.compat.flash_attn_3._fp8 import FP8, Descales, widened
from sparsetile.compat.flash_attn_3._pieces import Side
from sparsetile.runtime import faults
from sparsetile.runtime.tensors import ALL_FLOATS, INDICES, check_tensor

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
) -> Result:
    """Attention for q `(B, Sq, H, D)` over k and v `(B, Sk, Hkv, D)`. `return_attn_probs` gives `(out, lse)`."""
    options = options_of(softmax_scale, causal, window_size, softcap, qv, s_aux)
    descales = Descales(q_descale, k_descale, v_descale)
    return attend((q, k, v), Side(), Side(), descales, attention_chunk, options, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
) -> Result:
    """Self-attention for qkv `(B, S, 3, H, D)`, or `(B, S, num_heads_q + 2 Hkv, D)`."""
    options = options_of(softmax_scale, causal, window_size, softcap, None, s_aux)
    check_tensor("qkv", qkv)
    if qkv.dim() != 4:
        parts = unstack("qkv", qkv, packed=False)
    else:
        heads = as_int("num_heads_q", num_heads_q)
        rest = qkv.shape[2] - heads
        if heads <= 0 or rest <= 0 or rest % 2:
            raise ValueError(f"num_heads_q must leave k and v equal shares of qkv's {qkv.shape[2]} heads, got {heads}")
        parts = qkv.split([heads, rest // 2, rest // 2], 2)
    descales = Descales(q_descale, k_descale, v_descale)
    return attend(parts, Side(), Side(), descales, attention_chunk, options, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
) -> Result:
    """Attention for packed sequences, of which `seqused_q` and `seqused_k` keep the first tokens.

    A side whose `cu_seqlens` is None is a batch, `(B, S, H, D)`. Unused queries give zeros.
    """
    options = options_of(softmax_scale, causal, window_size, softcap, qv, s_aux)
    queries, keys = Side(cu_seqlens_q, max_seqlen_q, seqused_q), Side(cu_seqlens_k, max_seqlen_k, seqused_k)
    descales = Descales(q_descale, k_descale, v_descale)
    return attend((q, k, v), queries, keys, descales, attention_chunk, options, deterministic, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    s_aux: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor, Tensor]:
    """Write k and v into the caches at `cache_seqlens`, then attend to them. A backward pass raises.

    `return_softmax_lse` gives `(out, lse, out_accum, lse_accum)`. The last two are empty, as after one split.
    """
    options = options_of(softmax_scale, causal, window_size, softcap, qv, s_aux)
    chunk = chunk_size(attention_chunk)
    check_layout("q", q, "cu_seqlens_q", cu_seqlens_q)
    check_tensor("k_cache", k_cache)
    if k_cache.dim() != 4:
        raise ValueError(f"k_cache must be (rows or pages, tokens, heads, dim), got shape {tuple(k_cache.shape)}")
    if k is not None or v is not None or cu_seqlens_k_new is not None:
        check_layout("k", k, "cu_seqlens_k_new", cu_seqlens_k_new)
        check_layout("v", v, "cu_seqlens_k_new", cu_seqlens_k_new)
    descales = Descales(q_descale, k_descale, v_descale)
    descales.check(q, k_cache, cu_seqlens_q)
    place = placement(page_table, cache_batch_idx, cache_leftpad, q.device)
    lengths = cached_lengths(cache_seqlens, q, k_cache, k, page_table, cu_seqlens_q, cu_seqlens_k_new is not None)
    caches = k_cache, v_cache
    if fp8 := FP8 in (q.dtype, k_cache.dtype):
        check_tensor("k_cache", k_cache, (FP8,))
        q = widened("q", q)
        if k is not None and v is not None:
            k, v = widened("k", k), widened("v", v)
        else:  # The new tokens are stored values already, and appending would divide them by the scales.
            descales, scales = descales.shared_by_batch()
            options |= scales
    if rotates := rotary_cos is not None or rotary_sin is not None:
        name, positions = ("cache_seqlens", lengths) if rotary_seqlens is None else ("rotary_seqlens", rotary_seqlens)
        check_tensor(name, positions, INDICES, q.device)
        batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
        if positions.shape != (batch,):
            raise ValueError(f"{name} must have shape ({batch},), got {tuple(positions.shape)}")
        rule = options | {"causal": True} if chunk else options  # Chunks advance the queries' positions, as windows do.
        q, k = rotate_new_tokens(
            q, k, rotary_cos, rotary_sin, positions, rotary_interleaved, rule, cu_seqlens_q, cu_seqlens_k_new
        )
    if fp8:
        q = descales.queries(q, cu_seqlens_q)
    with faults.postponed() if rotates else nullcontext():
        queries = Side(cu_seqlens_q, max_seqlen_q)
        out, lse = append_and_attend(q, caches, k, v, lengths, queries, cu_seqlens_k_new, place, chunk, options)
    if fp8:
        out = descales.result(out, cu_seqlens_q)
    return (out, lse, lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else out


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Join results `(splits, B, Sq, H, Dv)` over separate keys. Here heads come last in lse: `(splits, B, Sq, H)`."""
    check_tensor("out_partial", out_partial, ALL_FLOATS)
    check_tensor("lse_partial", lse_partial, ALL_FLOATS, out_partial.device)
    if out_partial.dim() != 5 or lse_partial.shape != out_partial.shape[:-1]:
        raise ValueError(
            "out_partial must be (splits, batch, tokens, heads, dim) and lse_partial (splits, batch, tokens, heads), "
            f"got shapes {tuple(out_partial.shape)} and {tuple(lse_partial.shape)}"
        )
    if out_dtype is not None and out_dtype not in ALL_FLOATS:
        raise TypeError(f"out_dtype must be a floating-point dtype of 16 bits or more, got {out_dtype}")
    if out is not None:
        check_tensor("out", out, ALL_FLOATS if out_dtype is None else (out_dtype,), out_partial.device)
        if out.shape != out_partial.shape[1:]:
            raise ValueError(f"out must have shape {tuple(out_partial.shape[1:])}, got {tuple(out.shape)}")
    merged, lse = merge_attention(out_partial, lse_partial.mT)
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """A tensor to pass as `scheduler_metadata`. It holds one zero, because each call divides its own work."""
    check_tensor("cache_seqlens", cache_seqlens, INDICES)
    return cache_seqlens.new_zeros(1, dtype=torch.int32)
