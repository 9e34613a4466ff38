"""Reads a FlexAttention block mask."""

from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.attention.arguments import is_block_size
from sparsetile.ops.attention.mask_building import pairs
from sparsetile.ops.attention.mask_parts import MaskParts

_BLOCK = 128  # in place of a size that attention does not take


def read(mask: Any) -> MaskParts:
    """FlexAttention keeps its full blocks whole, and applies `mask_mod` inside its partial ones."""
    from torch.nn.attention.flex_attention import BlockMask

    if not isinstance(mask, BlockMask):
        raise TypeError(f"flex_block_mask must be a FlexAttention BlockMask, got {type(mask).__name__}")
    (block_q, block_k), (queries, keys) = mask.BLOCK_SIZE, mask.seq_lengths
    rows, columns = -(-queries // block_q), -(-keys // block_k)
    partial = _listed(mask.kv_num_blocks, mask.kv_indices, rows, columns)
    full = torch.zeros_like(partial)
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        full = _listed(mask.full_kv_num_blocks, mask.full_kv_indices, rows, columns)
    function = pairs.pair_by_pair(mask.mask_mod)
    if is_block_size(block_q) and is_block_size(block_k) and block_q * block_k <= pairs.PAIRS_AT_ONCE:
        return pairs.evaluate(function, full.to(torch.uint8), partial & ~full, (block_q, block_k), (queries, keys))

    def seen(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        block = b, h, i // block_q, j // block_k
        return full[block] | (partial[block] & function(b, h, i, j))

    asked = full.new_ones((*full.shape[:2], -(-queries // _BLOCK), -(-keys // _BLOCK)))
    return pairs.evaluate(seen, asked.to(torch.uint8), asked, (_BLOCK, _BLOCK), (queries, keys))


def _listed(counts: Tensor, indices: Tensor, rows: int, columns: int) -> Tensor:
    """FlexAttention's lists as bool `(B, H, rows, columns)`."""
    used = (torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]) & (indices < columns)
    dense = torch.zeros((*indices.shape[:-1], columns + 1), dtype=torch.bool, device=indices.device)
    dense.scatter_(-1, torch.where(used, indices, columns).long(), True)
    return dense[(None,) * (4 - dense.dim())][..., :rows, :columns].contiguous()
