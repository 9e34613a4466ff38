"""Block-Sparse-Attention's functions: dense, streaming and block-sparse heads in one launch."""

from typing import Any

import torch
from torch import Tensor

from sparsetile import BlockMask
from sparsetile.compat import flash_attn as _flash
from sparsetile.compat._attend import Result, attend, packing_of
from sparsetile.compat._probabilities import TILE
from sparsetile.compat.block_sparse_attn._conventions import convert_results, early_version
from sparsetile.ops.attention.mask_building.call import BLOCK, Patterns
from sparsetile.ops.attention.mask_building.operation import FROM_PATTERNS, mask_backend
from sparsetile.runtime import faults
from sparsetile.runtime.scalars import check_count
from sparsetile.runtime.tensors import check_tensor

flash_attn_func = early_version(_flash.flash_attn_func)
flash_attn_kvpacked_func = early_version(_flash.flash_attn_kvpacked_func)
flash_attn_qkvpacked_func = early_version(_flash.flash_attn_qkvpacked_func)
flash_attn_varlen_func = early_version(_flash.flash_attn_varlen_func)
flash_attn_varlen_kvpacked_func = early_version(_flash.flash_attn_varlen_kvpacked_func)
flash_attn_varlen_qkvpacked_func = early_version(_flash.flash_attn_varlen_qkvpacked_func)
flash_attn_with_kvcache = early_version(_flash.flash_attn_with_kvcache)

__all__ = ["block_sparse_attn_func", "block_streaming_attn_func", "token_streaming_attn_func"]
__all__ += _flash.__all__


def _get_block_size(device: torch.device | str, head_dim: int, is_dropout: bool, is_causal: bool) -> tuple[int, int]:
    """The rows and columns of the tiles in which S_dmask is shuffled."""
    return TILE


def block_sparse_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    head_mask_type: Tensor,
    streaming_info: Tensor | None,
    base_blockmask: Tensor | None,
    max_seqlen_q_: int,
    max_seqlen_k_: int,
    p_dropout: float = 0.0,
    deterministic: bool = False,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    exact_streaming: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Attention for packed sequences, with a pattern for each head.

    `head_mask_type (H,)` is 0 for a dense head, negative for a streaming one and 1 for a block-sparse one. The n-th
    head marked 1 uses plane n - 1 of `base_blockmask (B, planes, ceil(max_q / 128), ceil(max_k / 128))`, and a head
    marked m >= 2 uses plane m - 1. `streaming_info (2H,)` holds each head's sink and local sizes: in blocks of 128, or
    in tokens with `exact_streaming`. Either tensor may be None if no head uses it.

    With `return_attn_probs`, returns `(out, lse, S_dmask)`, where lse is `(B, H, max_q)`.
    """
    causal = bool(is_causal)
    packing = packing_of(cu_seqlens_q, cu_seqlens_k, max_seqlen_q_, max_seqlen_k_)
    check_tensor("q", q)
    if q.dim() != 3:
        raise ValueError(f"q must be (tokens, heads, dim), got shape {tuple(q.shape)}")
    check_tensor("head_mask_type", head_mask_type, device=q.device)
    rows = (check_count("max_seqlen_q_", packing.max_seqlen_q) + BLOCK - 1) // BLOCK
    cols = (check_count("max_seqlen_k_", packing.max_seqlen_k) + BLOCK - 1) // BLOCK
    tensors = head_mask_type, streaming_info, base_blockmask, cu_seqlens_q, cu_seqlens_k
    patterns = Patterns(*tensors, q.shape[1], rows, cols, causal, bool(exact_streaming), mask_backend())
    keep, lefts, sinks = FROM_PATTERNS(patterns)
    options: dict[str, Any] = {
        "causal": causal,
        "scale": None if softmax_scale is None else float(softmax_scale),
        "dropout": float(p_dropout),
        "deterministic": bool(deterministic),
    }
    if patterns.has_blocks:
        options["block_mask"] = BlockMask(keep, (BLOCK, BLOCK))
    if patterns.has_windows:
        options["window"], options["sink_tokens"] = (lefts, None), sinks
    with faults.postponed():
        results = attend(q, k, v, packing, options, return_attn_probs)
    return convert_results(results, cu_seqlens_q, packing.max_seqlen_q) if isinstance(results, tuple) else results


def block_streaming_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    head_mask_type: Tensor,
    streaming_info: Tensor | None,
    max_seqlen_q_: int,
    max_seqlen_k_: int,
    p_dropout: float = 0.0,
    deterministic: bool = False,
    softmax_scale: float | None = None,
    is_causal: bool = True,
    return_attn_probs: bool = False,
) -> Result:
    """Dense and streaming heads, whose sink and local sizes count blocks of 128."""
    tensors = q, k, v, cu_seqlens_q, cu_seqlens_k, head_mask_type, streaming_info, None
    settings = p_dropout, deterministic, softmax_scale, is_causal, False, return_attn_probs
    return block_sparse_attn_func(*tensors, max_seqlen_q_, max_seqlen_k_, *settings)


def token_streaming_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    head_mask_type: Tensor,
    streaming_info: Tensor | None,
    max_seqlen_q_: int,
    max_seqlen_k_: int,
    deterministic: bool = False,
    softmax_scale: float | None = None,
    return_attn_probs: bool = False,
) -> Result:
    """Causal dense and streaming heads, whose sink and local sizes count tokens."""
    tensors = q, k, v, cu_seqlens_q, cu_seqlens_k, head_mask_type, streaming_info, None
    settings = 0.0, deterministic, softmax_scale, True, True, return_attn_probs
    return block_sparse_attn_func(*tensors, max_seqlen_q_, max_seqlen_k_, *settings)
