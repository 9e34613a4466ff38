"""Brings lists of blocks into the stored form."""

import torch
from torch import Tensor

from sparsetile.ops.attention.mask_parts import LIST_END


def in_order(blocks: Tensor, bad: Tensor | None = None) -> Tensor:
    """Rows of int32 blocks in any order, with repeats and LIST_END among them, as stored. `bad` is `(..., rows, 1)`."""
    if blocks.shape[-1] == 0:
        blocks = blocks.new_full((*blocks.shape[:-1], 1), LIST_END)
    blocks = blocks.sort().values
    repeated = torch.nn.functional.pad(blocks[..., 1:] == blocks[..., :-1], (1, 0))
    blocks = blocks.masked_fill(repeated, LIST_END).sort().values
    return (blocks if bad is None else blocks.masked_fill(bad, -1)).contiguous()
