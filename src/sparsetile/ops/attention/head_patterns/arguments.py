"""Checks the drop-in's arguments that describe the heads, and builds their `Patterns`."""

import torch
from torch import Tensor

from sparsetile.ops.attention.arguments import sequence_starts
from sparsetile.ops.attention.head_patterns.call import BLOCK, Patterns, plane_numbers
from sparsetile.runtime.scalars import check_count
from sparsetile.runtime.tensors import INDICES, check_tensor


def _check_vector(name: str, vector: Tensor, device: torch.device, size: int, meaning: str) -> None:
    check_tensor(name, vector, INDICES, device)
    if vector.shape != (size,):
        raise ValueError(f"{name} must have shape ({size},), {meaning}; got {tuple(vector.shape)}")


def _checked_base(base: Tensor, device: torch.device, batch: int, rows: int, cols: int) -> Tensor | None:
    check_tensor("base_blockmask", base, device=device)
    shape = base.shape
    if len(shape) != 4 or (shape[0] != batch and shape[0] != 1) or shape[2] != rows or shape[3] != cols:
        raise ValueError(
            f"base_blockmask must have shape ({batch}, block-sparse heads, {rows}, {cols}): the batch, and the maximum "
            f"lengths in blocks of {BLOCK}; got {tuple(shape)}"
        )
    return base if shape[1] else None


def checked_patterns(
    q: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    types: Tensor,
    streaming: Tensor | None,
    base: Tensor | None,
    causal: bool,
    in_tokens: bool,
) -> Patterns:
    check_tensor("q", q)
    if q.dim() != 3:
        raise ValueError(f"q must be (tokens, heads, dim), got shape {tuple(q.shape)}")
    if in_tokens and not causal:
        raise ValueError("exact_streaming needs is_causal=True")
    device, heads = q.device, q.shape[1]
    cu_seqlens_q = sequence_starts("cu_seqlens_q", cu_seqlens_q, device)
    batch = cu_seqlens_q.shape[0] - 1
    _check_vector("cu_seqlens_k", cu_seqlens_k, device, batch + 1, "like cu_seqlens_q")
    _check_vector("head_mask_type", types, device, heads, "one entry for each query head")
    if streaming is not None:
        _check_vector("streaming_info", streaming, device, 2 * heads, "a sink and a local size for each query head")
    rows = (check_count("max_seqlen_q_", max_seqlen_q) + BLOCK - 1) // BLOCK
    cols = (check_count("max_seqlen_k_", max_seqlen_k) + BLOCK - 1) // BLOCK
    if base is not None:
        base = _checked_base(base, device, batch, rows, cols)
    return Patterns(types, streaming, base, cu_seqlens_q, cu_seqlens_k, rows, cols, causal, in_tokens)


def check_values(p: Patterns) -> None:
    """Reads the values, and so waits for the GPU."""
    types = p.types.cpu()
    planes = 0 if p.base is None else p.base.shape[1]
    for head, (kind, plane) in enumerate(zip(types.tolist(), plane_numbers(types).tolist(), strict=True)):
        if kind > 0 and plane >= planes:
            found = "is None or empty" if p.base is None else f"has only {planes}"
            raise ValueError(f"head_mask_type gives head {head} plane {plane}, but base_blockmask {found}")
    if p.streaming is None and (types < 0).any():
        raise ValueError(f"head_mask_type {types.tolist()} marks streaming heads, but streaming_info is None")
    if p.streaming is not None and (p.streaming.cpu().reshape(-1, 2)[types < 0] < 0).any():
        raise ValueError(f"streaming_info must be at least 0 for streaming heads, got {p.streaming.tolist()}")
