"""Shares the stored rows of a packed batch's mask among its sequences, without waiting for the device."""

import torch
from torch import Tensor


def row_starts(cu_seqlens: Tensor, sound: Tensor, block: int, longest: int, stored: int) -> Tensor:
    """`MaskParts.row_starts`, for `stored` rows in all and at most `longest` in a sequence.

    The sequences that are not `sound` have no length to go by. They share the rows that are left, to hold their marks.
    """
    bad = sound == 0
    counts = ((cu_seqlens.diff() + (block - 1)) // block).masked_fill_(bad, 0)
    share = ((stored - counts.sum()) // bad.sum().clamp(min=1)).clamp(max=longest)
    return torch.nn.functional.pad(torch.where(bad, share, counts).cumsum(0, dtype=torch.int32), (1, 0))
