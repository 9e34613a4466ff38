"""FlashAttention-2's conventions that both the drop-ins and PyTorch's flash operators follow."""

import math
from typing import Any

import torch
from torch import Tensor

import sparsetile
from sparsetile.runtime.checks import checks_values, is_plain
from sparsetile.runtime.tensors import INDICES, check_tensor


def original_lse(lse: Tensor) -> Tensor:
    """FlashAttention reports an empty row as +inf."""
    return lse.nan_to_num(nan=math.nan, posinf=math.inf, neginf=math.inf)


def native_lse(lse: Tensor) -> Tensor:
    """Undo `original_lse`."""
    return lse.nan_to_num(nan=math.nan, posinf=-math.inf, neginf=-math.inf)


def _position_in_packed_keys(name: str, count: Tensor, cu_seqlens_k: Tensor) -> Tensor:
    """Each sequence's first token plus its `count`. Outside the sequence it is -1, a fault for the kernel."""
    slots = cu_seqlens_k.diff()
    outside = (count < 0) | (count > slots)
    if is_plain(outside) and checks_values(outside) and outside.any():
        raise ValueError(f"{name} must be from 0 to each sequence's keys, {slots.tolist()}; got {count.tolist()}")
    return torch.where(outside, -1, cu_seqlens_k[:-1] + count)


def attend_used_keys(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: tuple[Any, ...],
    block_table: Tensor | None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The calls of a server: k and v are KV caches, and a sequence sees its slots from `leftpad_k` to `seqused_k`."""
    cu_seqlens_q, cu_seqlens_k, max_seqlen_q, _ = packing
    if cu_seqlens_q is not None:
        options.update(cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q)
    starts, ends = leftpad_k, seqused_k
    if cu_seqlens_q is not None and block_table is None:
        # Every sequence gets the whole packed tensor as its cache, and starts at its own token.
        batch = cu_seqlens_k.shape[0] - 1
        bounds = {"leftpad_k": cu_seqlens_k[:-1], "seqused_k": cu_seqlens_k[1:]}
        for name, count in (("leftpad_k", leftpad_k), ("seqused_k", seqused_k)):
            if count is not None:
                check_tensor(name, count, INDICES, q.device)
                if count.shape != (batch,):
                    raise ValueError(f"{name} must have shape ({batch},), got {tuple(count.shape)}")
                bounds[name] = _position_in_packed_keys(name, count, cu_seqlens_k)
        starts, ends = bounds.values()
        k, v = k.expand(batch, *k.shape), v.expand(batch, *v.shape)
    lengths = cu_seqlens_k.diff() if ends is None else ends
    return sparsetile.attention_with_cache(
        q, k, v, lengths, block_table=block_table, cache_starts=starts, return_lse=True, **options
    )
