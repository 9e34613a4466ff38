"""Reads a FlexAttention block mask."""

from typing import Any

import torch
from torch import Tensor

_PAIRS_AT_ONCE = 1 << 24


def read_blocks(mask: Any) -> tuple[Tensor, bool, bool]:
    """The kept blocks, and whether they mean what `mask` means without `causal=True`, and with it.

    FlexAttention applies `mask_mod` inside its partial blocks. Each of those must turn out all kept, all hidden, or cut
    exactly as `causal` cuts it.
    """
    from torch.nn.attention.flex_attention import BlockMask

    if not isinstance(mask, BlockMask):
        raise TypeError(f"flex_block_mask must be a FlexAttention BlockMask, got {type(mask).__name__}")
    (block_q, block_k), (queries, keys) = mask.BLOCK_SIZE, mask.seq_lengths
    rows, columns = -(-queries // block_q), -(-keys // block_k)
    partial = _listed(mask.kv_num_blocks, mask.kv_indices, rows, columns)
    full = torch.zeros_like(partial)
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        full = _listed(mask.full_kv_num_blocks, mask.full_kv_indices, rows, columns)

    first_query = torch.arange(rows, device=full.device)[:, None] * block_q
    last_key = (torch.arange(1, columns + 1, device=full.device) * block_k).clamp(max=keys) - 1
    plain, causal = True, not (full & (last_key > first_query + keys - queries)).any()
    keep = full.clone()
    for blocks in partial.nonzero().split(max(1, _PAIRS_AT_ONCE // (block_q * block_k))):
        if len(blocks):
            seen, inside, below = _evaluate(mask, blocks)
            kept = seen.any((1, 2), keepdim=True)
            keep[tuple(blocks.T)] |= kept.flatten()
            plain = plain and torch.equal(seen, kept & inside)
            causal = causal and torch.equal(seen, kept & inside & below)
        if not plain and not causal:
            raise ValueError(
                "flex_block_mask's mask_mod hides parts of blocks in a way that causal=True (aligned bottom-right) "
                "does not; for sliding windows use attention's `window`, and for documents use attention_varlen"
            )
    return keep, plain, causal


def _listed(counts: Tensor, indices: Tensor, rows: int, columns: int) -> Tensor:
    """FlexAttention's lists as bool `(B, H, rows, columns)`."""
    used = (torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]) & (indices < columns)
    dense = torch.zeros((*indices.shape[:-1], columns + 1), dtype=torch.bool, device=indices.device)
    dense.scatter_(-1, torch.where(used, indices, columns).long(), True)
    return dense[(None,) * (4 - dense.dim())][..., :rows, :columns].contiguous()


def _evaluate(mask: Any, blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For `(n, 4)` block positions: the pairs that mask_mod keeps, that exist, and that `causal` keeps."""
    (block_q, block_k), (queries, keys) = mask.BLOCK_SIZE, mask.seq_lengths
    b, h, row, column = blocks.T
    i = row[:, None] * block_q + torch.arange(block_q, device=blocks.device)
    j = column[:, None] * block_k + torch.arange(block_k, device=blocks.device)
    over_block = torch.vmap(torch.vmap(mask.mask_mod, (None, None, None, 0)), (None, None, 0, None))
    seen = torch.vmap(over_block)(b, h, i.clamp(max=queries - 1), j.clamp(max=keys - 1))
    i, j = i[:, :, None], j[:, None, :]
    inside = (i < queries) & (j < keys)
    return seen.bool() & inside, inside, j <= i + keys - queries
