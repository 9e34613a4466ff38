"""Block-Sparse-Attention's functions: dense, streaming and block-sparse heads in one launch."""

from typing import Any

import torch
from torch import Tensor

from sparsetile import BlockMask
from sparsetile.compat import flash_attn as _flash
from sparsetile.compat._attend import Packing, Result, as_int, attend_with_state
from sparsetile.compat._probabilities import TILE
from sparsetile.compat.block_sparse_attn._conventions import convert_results, early_version
from sparsetile.ops.attention.api import describe
from sparsetile.ops.attention.arguments import as_int32
from sparsetile.ops.attention.mask_building.call import BLOCK
from sparsetile.ops.attention.mask_building.operation import FROM_PATTERNS, mask_backend
from sparsetile.ops.attention.operation import FORWARD
from sparsetile.runtime import faults
from sparsetile.runtime.checks import autocast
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
    if not (isinstance(q, Tensor) and isinstance(head_mask_type, Tensor) and q.device == head_mask_type.device):
        check_tensor("q", q)
        check_tensor("head_mask_type", head_mask_type, device=q.device)
    if q.dim() != 3:
        raise ValueError(f"q must be (tokens, heads, dim), got shape {tuple(q.shape)}")
    queries, keys = as_int("max_seqlen_q", max_seqlen_q_), as_int("max_seqlen_k", max_seqlen_k_)
    if queries < 0 or keys < 0:
        raise ValueError(f"max_seqlen_q_ and max_seqlen_k_ must be at least 0, got {queries} and {keys}")
    causal, tensors = bool(is_causal), (head_mask_type, streaming_info, base_blockmask, cu_seqlens_q, cu_seqlens_k)
    sizes = q.shape[1], (queries + BLOCK - 1) // BLOCK, (keys + BLOCK - 1) // BLOCK
    keep, lefts, sinks = FROM_PATTERNS((*tensors, *sizes, causal, bool(exact_streaming), mask_backend()))
    has_blocks = keep.dim() == 4
    options: dict[str, Any] = {
        "causal": causal,
        "scale": None if softmax_scale is None else float(softmax_scale),
        "dropout": float(p_dropout),
        "deterministic": bool(deterministic),
    }
    if not has_blocks or (exact_streaming and streaming_info is not None):
        options["window"], options["sink_tokens"] = (lefts, -1), sinks
    with faults.postponed():  # A fault in the patterns is for a later call to raise.
        if return_attn_probs:
            options["block_mask"] = BlockMask(keep, BLOCK) if has_blocks else None
            packing = Packing(cu_seqlens_q, cu_seqlens_k, queries, keys)
            return convert_results(attend_with_state(q, k, v, packing, options, True)[:3], cu_seqlens_q, queries)
        # These are the fields of attention's call. Going through a BlockMask would only check them again.
        if has_blocks:
            options["keep"], options["block_q"], options["block_k"] = keep, BLOCK, BLOCK
        options["cu_seqlens_q"], options["cu_seqlens_k"] = as_int32(cu_seqlens_q), as_int32(cu_seqlens_k)
        return FORWARD(describe(*autocast(q, k, v), max_seqlen_q=queries, max_seqlen_k=keys, **options))[0]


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
