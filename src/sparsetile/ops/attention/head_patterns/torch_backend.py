"""The patterns in plain PyTorch, for every call that the kernel does not take."""

import torch
from torch import Tensor

from sparsetile.ops.attention.call import SINKS_ONLY, UNBOUNDED
from sparsetile.ops.attention.head_patterns.call import BLOCK, Patterns, plane_numbers

_MAX_BOUND = 2**30  # as in head_patterns.cu


def _streaming_blocks(p: Patterns, streaming: Tensor) -> Tensor:
    sink, local = streaming.long().reshape(-1, 2, 1, 1).unbind(1)
    queries, keys = (cu.long().diff().clamp(0, _MAX_BOUND).view(-1, 1, 1, 1) for cu in (p.cu_seqlens_q, p.cu_seqlens_k))
    rows, cols = (torch.arange(n, device=streaming.device) for n in (p.rows, p.cols))
    if p.causal:
        ahead, behind = (keys - queries).clamp(min=0), (queries - keys).clamp(min=0)
        end = (ahead + BLOCK - 1) // BLOCK + 1 + rows[:, None] - behind // BLOCK
    else:
        end = (keys + BLOCK - 1) // BLOCK
    return (cols < sink) | ((cols < end) & (cols >= end - local))


def build_in_torch(p: Patterns) -> list[Tensor]:
    results, types = p.allocate(), p.types
    if p.has_blocks:
        keep, kinds = results[0].fill_(True), types[:, None, None]
        if p.base is not None:
            planes = p.base[:, plane_numbers(types).clamp(0, p.base.shape[1] - 1)]
            keep &= planes.bool() | (kinds <= 0)
        if p.streaming is not None and not p.in_tokens:
            keep &= _streaming_blocks(p, p.streaming) | (kinds >= 0)
    if p.streaming is not None and p.in_tokens:
        sink, local = p.streaming.clamp(0, _MAX_BOUND).reshape(-1, 2).unbind(1)
        results[-2].copy_(torch.where(types < 0, torch.where(local == 0, SINKS_ONLY, local - 1), UNBOUNDED))
        results[-1].copy_(torch.where(types < 0, sink, 0))
    return results
