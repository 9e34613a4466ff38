"""Adds to the rows of a mask of whole blocks, and counts them, in the form in which it is stored. Nothing waits."""

import torch
from torch import Tensor

from sparsetile.ops.attention.mask_building.lists import in_order
from sparsetile.ops.attention.mask_parts import LIST_END, MaskParts, kept_entries


def _as_stored(mask: MaskParts, values: Tensor) -> Tensor:
    """Values `(B, rows)` in a shape that broadcasts against `keep`, with zeros in rows that no sequence owns."""
    if mask.keep is not None and (starts := mask.row_starts) is not None:
        stored = torch.arange(mask.keep.shape[2], device=mask.device)
        sequences, owned = torch.bucketize(stored, starts[1:-1], right=True), stored < starts[-1]
        values = (values[sequences, (stored - starts[sequences]) * owned] * owned)[None]
    return values[:, None, :, None]


def with_runs(mask: MaskParts, firsts: Tensor, ends: Tensor, usual: int) -> MaskParts:
    """Each row also keeps the blocks from `firsts` up to `ends`, both `(B, rows)`. Bad rows stay marked.

    A list has room only for the last `usual` blocks of a run. Rows of bytes take any run.
    """
    keep, firsts, ends = mask.keep, _as_stored(mask, firsts).clamp(min=0), _as_stored(mask, ends)
    assert keep is not None
    if mask.listed:
        columns = ends - 1 - torch.arange(usual, device=keep.device)
        added = columns.masked_fill(columns < firsts, LIST_END).int().expand(*keep.shape[:3], -1)
        keep = in_order(torch.cat((keep, added), 3), keep[..., :1] < 0)
    else:
        columns = torch.arange(keep.shape[3], device=keep.device)
        keep = torch.maximum(keep, ((columns >= firsts) & (columns < ends)).to(keep.dtype))
    return mask._replace(keep=keep, mask_width=mask.mask_width and mask.mask_width + usual)


def of_chosen(mask: MaskParts, chosen: Tensor) -> MaskParts:
    """Lists in which only the sequences that are `chosen (B, 1)` keep anything."""
    assert mask.keep is not None and mask.listed
    return mask._replace(keep=mask.keep.where(_as_stored(mask, chosen.expand(-1, mask.shape[2])), LIST_END))


def kept_blocks(mask: MaskParts) -> Tensor:
    """`(B, H)`: how many blocks each sequence's heads keep."""
    assert mask.keep is not None
    counts = kept_entries(mask.keep).sum(3, dtype=torch.int32).long()
    if mask.row_starts is None:
        return counts.sum(2)
    sums = torch.nn.functional.pad(counts[0].cumsum(1), (1, 0))
    return sums[:, mask.row_starts].diff().T
