"""FlashAttention-2's seven functions, and the single passes that ring attention and context parallelism call.

With `return_attn_probs` they give `(out, lse, S_dmask)`. `lse` is `(B, H, Sq)`, or `(H, total_q)` for packed tokens,
and +inf on an empty row. `S_dmask` is empty without dropout.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

import sparsetile
from sparsetile.compat._attend import Result, Window, attend, packing_of, score_options, unstack
from sparsetile.compat.flash_attn._cache import attend_cached_keys, cached_lengths, rotate_new_tokens
from sparsetile.compat.flash_attn._passes import Forward, backward_pass, forward_pass
from sparsetile.integrations._flash import original_lse
from sparsetile.runtime import faults

USE_TRITON_ROCM = False


def _get_block_size_n(device: torch.device | str, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """How many columns of S_dmask share one row maximum: all of them."""
    return 2**30


def _options(
    scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    deterministic: bool,
) -> dict[str, Any]:
    options = score_options(scale, causal, window_size, softcap, alibi_slopes)
    options["dropout"], options["deterministic"] = float(dropout_p), bool(deterministic)
    return options


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Attention for q `(B, Sq, H, D)` over k and v `(B, Sk, Hkv, D)`."""
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, deterministic)
    return attend(q, k, v, None, options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Self-attention for qkv `(B, S, 3, H, D)`."""
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, deterministic)
    q, k, v = unstack("qkv", qkv, packed=False)
    return attend(q, k, v, None, options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Attention for q `(B, Sq, H, D)` over kv `(B, Sk, 2, Hkv, D)`."""
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, deterministic)
    k, v = unstack("kv", kv, packed=False)
    return attend(q, k, v, None, options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    """Attention for packed sequences. With `block_table`, k and v are paged caches, and there is no backward."""
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, deterministic)
    packing = packing_of(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    if block_table is not None:
        return attend_cached_keys(q, k, v, packing, options, return_attn_probs, block_table)
    return attend(q, k, v, packing, options, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Self-attention for packed sequences, qkv `(tokens, 3, H, D)`."""
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, deterministic)
    q, k, v = unstack("qkv", qkv, packed=True)
    return attend(q, k, v, packing_of(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen), options, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Attention for packed sequences, q `(total_q, H, D)` over kv `(total_k, 2, Hkv, D)`."""
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, deterministic)
    k, v = unstack("kv", kv, packed=True)
    packing = packing_of(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return attend(q, k, v, packing, options, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Write k and v into the caches at `cache_seqlens`, then attend to them. There is no backward.

    `num_splits` is accepted and ignored: the library chooses how to split the keys.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    lengths = cached_lengths(cache_seqlens, q, k_cache, k, block_table)
    rotates = rotary_cos is not None or rotary_sin is not None
    if rotates:
        with torch.no_grad():
            positions = lengths if cache_seqlens is None else cache_seqlens  # The host checks an int.
            q, k = rotate_new_tokens(q, k, rotary_cos, rotary_sin, positions, rotary_interleaved, options)
    with torch.no_grad(), faults.postponed() if rotates else nullcontext():
        out, lse = sparsetile.attention_with_cache(
            q,
            k_cache,
            v_cache,
            lengths,
            k=k,
            v=v,
            block_table=block_table,
            cache_rows=cache_batch_idx,
            cache_starts=cache_leftpad,
            return_lse=True,
            **options,
        )
    return (out, original_lse(lse)) if return_softmax_lse else out


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Forward:
    """`(out, lse, S_dmask, rng_state)`. Callers read these four signatures, so no parameter is keyword-only."""
    window = window_size_left, window_size_right
    options = _options(softmax_scale, causal, window, softcap, alibi_slopes, dropout_p, False)
    return forward_pass(q, k, v, None, options, return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> Forward:
    """The same for packed sequences. Each sees its keys from `leftpad_k` up to `seqused_k`.

    Tokens outside every sequence always give zeros, as `zero_tensors` asks.
    """
    window = window_size_left, window_size_right
    options = _options(softmax_scale, causal, window, softcap, alibi_slopes, dropout_p, False)
    packing = packing_of(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    if block_table is None and leftpad_k is None and seqused_k is None:
        return forward_pass(q, k, v, packing, options, return_softmax)
    out, lse, s_dmask = attend_cached_keys(q, k, v, packing, options, True, block_table, seqused_k, leftpad_k)
    return out, lse, s_dmask, out.new_zeros(2, dtype=torch.int64)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Fill dq, dk and dv, and return `softmax_d`, each row's sum of `dout * out`.

    `out` and `softmax_lse` may belong to more keys than k holds, as in ring attention. The gradients are then the share
    of these keys.
    """
    window = window_size_left, window_size_right
    options = _options(softmax_scale, causal, window, softcap, alibi_slopes, dropout_p, deterministic)
    return backward_pass((dout, q, k, v, out, softmax_lse), (dq, dk, dv), None, options, rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """The same for packed sequences."""
    window = window_size_left, window_size_right
    options = _options(softmax_scale, causal, window, softcap, alibi_slopes, dropout_p, deterministic)
    packing = packing_of(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return backward_pass((dout, q, k, v, out, softmax_lse), (dq, dk, dv), packing, options, rng_state)


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
