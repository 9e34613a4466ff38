"""Lists of blocks: bringing them into the stored form, and turning them around for the backward pass."""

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


def by_column(lists: Tensor, columns: int) -> Tensor:
    """For each plane of `lists (B, H, rows, n)`, the rows that keep each block: int32 `(B, H, columns + 1 + rows n)`.

    Column `c` has its rows, in rising order, from the place that entry `c` gives to the one that entry `c + 1` gives.
    Places count from the end of those first `columns + 1` entries. A bad row is in no column.
    """
    blocks, places = lists.flatten(2).sort(stable=True)
    wanted = torch.arange(columns + 1, dtype=torch.int32, device=lists.device).expand(*lists.shape[:2], -1)
    starts = torch.searchsorted(blocks.contiguous(), wanted.contiguous(), out_int32=True)
    return torch.cat((starts, places.div_(lists.shape[3], rounding_mode="floor").int()), 2).contiguous()
