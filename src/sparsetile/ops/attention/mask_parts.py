"""How a mask is stored, and how PyTorch operations read it. docs/design/masks.md gives the reasons.

A query sees a key if all of these hold. A part that is None hides nothing.

- `keep` keeps their block.
- The block has no entry in `cuts`, or the pair's bit is set.
- One of the query's `ranges` holds the key, or the block's byte in `keep` is WHOLE.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

BAD_ROW = 2
"""The byte in every column of a row that was built from bad values. Attention gives NaN in such a row."""

WHOLE = 3
"""The byte of a kept block to which the ranges do not apply."""

LIST_END = 2**31 - 1
"""Fills a list after its last block. Every entry of a bad row is -1."""

RANGE_GROUP = 64
"""The queries that share one entry of `range_bounds`."""

_LONGEST_ROW_OF_BYTES = 512


class MaskParts(NamedTuple):
    """The first two sizes of a tensor are the batch, or 1, and the heads, the KV heads or 1. They may differ by part.

    Blocks and positions count from each sequence's first token. `Call` has the fields before `needs_causal`.
    """

    keep: Tensor | None = None
    """Bytes `(B, H, rows, cols)` of 0, 1, BAD_ROW and WHOLE, or bools. Or int32 lists `(B, H, rows, n)`, with n >= 1:
    each row's blocks, distinct and in rising order."""

    row_starts: Tensor | None = None
    """int32 `(B + 1,)`, rising. With it, `keep` has a batch of 1, and sequence `b` owns the rows from entry `b` to
    entry `b + 1`. A row that a sequence does not own keeps nothing. Such a mask has no bits and no ranges."""

    cuts: Tensor | None = None
    """int32 `(B, H, rows, cols)`: a block's place in `bits`, or -1. A mask with it has a `keep`."""

    bits: Tensor | None = None
    """int32 `(P, block_q, ceil(block_k / 32))`, with P >= 1. Key `j` of a block is bit `j % 32` of word `j // 32`."""

    ranges: Tensor | None = None
    """int32 `(B, H, R, queries rounded up to RANGE_GROUP, 2)`: each range's first key, and the key after its last.
    Both lie within the keys. An empty range is (0, 0)."""

    range_bounds: Tensor | None = None
    """int32 `(B, H, R, groups, 4)`. The first two bound the keys that any of the group's queries has in that range, and
    the others those that all have. Each pair is a first key and an end, and holds nothing unless the first is less."""

    block_q: int = 0
    block_k: int = 0
    mask_q: int = -1  # the queries and keys that it covers; if -1, `keep` is bytes for all blocks, and says that
    mask_k: int = -1
    mask_width: int = 0  # the most blocks that a row is expected to keep, or 0. It steers choices, and bounds no index

    needs_causal: bool = False
    form: str = "&"  # "&" if no byte is WHOLE; "|" if the mask is exactly its WHOLE blocks and its ranges; else ""
    by_pairs: bool = False  # it was stated for single pairs, and so knows its lengths even if it cuts no block
    packed: bool = False  # it was made for packed sequences, each of which has its own diagonal

    @property
    def listed(self) -> bool:
        return self.keep is not None and self.keep.dtype == torch.int32

    @property
    def cuts_blocks(self) -> bool:
        return self.cuts is not None or self.ranges is not None

    @property
    def exact(self) -> bool:
        return self.by_pairs or self.cuts_blocks

    @property
    def planes(self) -> list[Tensor]:
        return [x for x in (self.keep, self.cuts, self.ranges) if x is not None]

    @property
    def device(self) -> torch.device:
        return self.planes[0].device

    @property
    def lengths(self) -> tuple[int, int]:
        if self.mask_q >= 0 or self.keep is None:
            return self.mask_q, self.mask_k
        return self.keep.shape[2] * self.block_q, self.keep.shape[3] * self.block_k

    @property
    def shape(self) -> tuple[int, int, int, int]:
        batch, heads = 1, 1
        for x in self.planes:
            batch, heads = joint_size(batch, x.shape[0]), joint_size(heads, x.shape[1])
        queries, keys = self.lengths
        batch = batch if self.row_starts is None else self.row_starts.shape[0] - 1
        return batch, heads, (queries + self.block_q - 1) // self.block_q, (keys + self.block_k - 1) // self.block_k


TENSORS = MaskParts._fields[: MaskParts._fields.index("block_q")]
OF_CALL = MaskParts._fields[: MaskParts._fields.index("needs_causal")]
OF_ALGEBRA = MaskParts._fields[len(OF_CALL) + 1 :]


def joint_size(a: int, b: int) -> int:
    return b if a == 1 or (b != 1 and b > a) else a


def prefers_lists(width: int, columns: int) -> bool:
    """Whether rows of up to `width` blocks are better listed. Short rows of bytes are as fast, and need no sort."""
    return columns > _LONGEST_ROW_OF_BYTES and 4 * width <= columns


def check(
    mask: MaskParts, device: torch.device, scores: tuple[int, ...], kv_heads: int, packed: tuple[bool, bool]
) -> None:
    """`scores` is their shape, `(B, H, Sq, Sk)`. A `packed` side's length is a bound, which it need not cover."""
    _check_storage(mask)
    batch, heads, queries, keys = scores
    fits = mask.row_starts is None or mask.row_starts.shape[0] in (2, batch + 1)
    for x in mask.planes:
        fits = fits and (x.shape[0] == 1 or x.shape[0] == batch)
        fits = fits and (x.shape[1] == 1 or x.shape[1] == heads or x.shape[1] == kv_heads)
    for x in [getattr(mask, name) for name in TENSORS]:
        if x is not None and x.device != device:
            raise ValueError(f"block_mask must be on {device} like q, got {x.device}; use block_mask.to(q.device)")
    got, covered = mask.shape, mask.lengths
    blocks = (queries + mask.block_q - 1) // mask.block_q, (keys + mask.block_k - 1) // mask.block_k
    if not fits or any(
        got[2 + side] > blocks[side] if packed[side] else got[2 + side] != blocks[side] for side in (0, 1)
    ):
        raise ValueError(
            f"block_mask must have shape ({batch}, {heads}, {blocks[0]}, {blocks[1]}) for {queries} queries and {keys} "
            f"keys in blocks of {mask.block_q} x {mask.block_k}, where batch may be 1, and heads 1 or k's {kv_heads}; "
            f"got {tuple(got)}"
        )
    if (covered[0] < queries and not packed[0]) or (covered[1] < keys and not packed[1]):
        raise ValueError(
            f"block_mask was built for {covered[0]} queries and {covered[1]} keys, but got {queries} and {keys}"
        )


def _check_storage(mask: MaskParts) -> None:
    """Kernels index the parts by these sizes."""
    keep = mask.keep
    if keep is not None and (keep.dtype not in (torch.uint8, torch.bool, torch.int32) or keep.dim() != 4):
        raise TypeError(
            f"block_mask.keep must be a 4-D tensor of bytes, got {keep.dim()}-D {keep.dtype}; use BlockMask.from_dense"
        )
    if keep is not None and not mask.listed and mask.mask_q < 0 and mask.row_starts is None and not mask.cuts_blocks:
        return
    valid = len(mask.planes) > 0 and mask.mask_q >= 0 and mask.mask_k >= 0
    if valid:
        rows, columns = mask.shape[2:]
        groups, words = (mask.mask_q + RANGE_GROUP - 1) // RANGE_GROUP, (mask.block_k + 31) // 32
        expected: list[tuple[Any, int, tuple[int, ...]]] = []
        if mask.row_starts is not None:
            expected, valid = (
                [(mask.row_starts, 1, ())],
                keep is not None and keep.shape[0] == 1 and not mask.cuts_blocks,
            )
        if mask.cuts is not None:
            valid = valid and keep is not None and mask.bits is not None and mask.bits.numel() > 0
            expected += [(mask.cuts, 4, (rows, columns)), (mask.bits, 3, (mask.block_q, words))]
        if mask.ranges is not None:
            bounds = (*mask.ranges.shape[:3], groups, 4)
            expected += [(mask.ranges, 5, (groups * RANGE_GROUP, 2)), (mask.range_bounds, 5, bounds)]
        for x, rank, end in expected:
            valid = valid and x is not None and x.dtype == torch.int32 and x.dim() == rank
            valid = valid and tuple(x.shape[rank - len(end) :]) == end
        if keep is not None:
            valid = valid and (keep.shape[3] > 0 if mask.listed else keep.shape[3] == columns)
            valid = valid and (keep.shape[2] == rows or mask.row_starts is not None)
    if not valid:
        raise ValueError("block_mask's parts do not fit together; build it with one of BlockMask's constructors")


def plane_index(x: Tensor, heads: int, b: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """Where these batch entries and heads, of `heads` in all, are in a part."""
    return b if x.shape[0] > 1 else torch.zeros_like(b), h // (heads // x.shape[1] if heads else 1)


def with_heads(x: Tensor, heads: int) -> Tensor:
    """A part in a form that broadcasts to this many heads."""
    return x if x.shape[1] == 1 or x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def of_sequence(mask: MaskParts, b: int) -> MaskParts:
    if mask.row_starts is not None:
        return mask._replace(row_starts=mask.row_starts[b : b + 2] if len(mask.row_starts) > 2 else mask.row_starts)
    parts = {name: getattr(mask, name) for name in ("keep", "cuts", "ranges", "range_bounds")}
    return mask._replace(**{name: x[None, b % len(x)] for name, x in parts.items() if x is not None})


def rows_of(mask: MaskParts, heads: int, b: Tensor, h: Tensor, row: Tensor) -> Tensor:
    """These rows of `keep`, whose last dimension follows those of the indices."""
    keep, starts = mask.keep, mask.row_starts
    assert keep is not None
    if starts is None:
        return keep[(*plane_index(keep, heads, b, h), row)]
    entry = b if len(starts) > 2 else torch.zeros_like(b)
    row, nothing = row + starts[entry], LIST_END if mask.listed else 0
    owned = (row < starts[entry + 1]) & (row < keep.shape[2])
    keep = keep if keep.shape[2] else keep.new_zeros(1, keep.shape[1], 1, keep.shape[3])
    return keep[(*plane_index(keep, heads, b, h), row * owned)].masked_fill(~owned[..., None], nothing)


def with_own_rows(mask: MaskParts) -> MaskParts:
    """The same mask without `row_starts`."""
    if mask.row_starts is None:
        return mask
    b, h, row = (torch.arange(size, device=mask.device) for size in mask.shape[:3])
    return mask._replace(keep=rows_of(mask, mask.shape[1], b[:, None, None], h[:, None], row), row_starts=None)


def kept_entries(keep: Tensor) -> Tensor:
    """Which entries of the bytes or lists of a mask without ranges stand for a kept block. A bad row has none."""
    return (keep >= 0) & (keep < LIST_END) if keep.dtype == torch.int32 else keep == 1


def keep_as_bytes(mask: MaskParts) -> Tensor:
    """uint8 `(B or 1, H or 1, rows, cols)`, whatever `keep` is. Blocks that only the ranges hide are still kept."""
    keep, (rows, columns) = with_own_rows(mask).keep, mask.shape[2:]
    if keep is None:
        return torch.ones(1, 1, rows, columns, dtype=torch.uint8, device=mask.device)
    if not mask.listed:
        return keep.to(torch.uint8)
    marks = keep.new_zeros((*keep.shape[:-1], columns + 1), dtype=torch.uint8)  # The last column takes the filling.
    marks = marks.scatter(-1, keep.clamp(0, columns).long(), 1)[..., :columns]
    return marks.masked_fill(keep[..., :1] < 0, BAD_ROW).contiguous()


def blocks_in_ranges(mask: MaskParts) -> Tensor:
    """Bool `(B or 1, H or 1, rows, cols)`: the blocks that hold a pair of some range."""
    assert mask.ranges is not None
    (rows, columns), ranges = mask.shape[2:], mask.ranges[..., : mask.mask_q, :].long()
    row = torch.arange(mask.mask_q, device=mask.device) // mask.block_q * (columns + 1)
    first, end = ranges[..., 0] // mask.block_k, (ranges[..., 1] + mask.block_k - 1) // mask.block_k
    steps = mask.ranges.new_zeros((*ranges.shape[:2], rows * (columns + 1)))
    for column, step in ((first, 1), (end, -1)):
        places = (row + column).flatten(2)
        steps = steps.scatter_add(2, places, steps.new_full((), step).expand(places.shape))
    return steps.unflatten(2, (rows, columns + 1)).cumsum(3, dtype=torch.int32)[..., :columns] > 0


def as_bytes(mask: MaskParts) -> Tensor:
    """`keep_as_bytes` without the blocks that the ranges hide."""
    keep = keep_as_bytes(mask)
    if mask.ranges is None:
        return keep
    keep, reached = (with_heads(x, mask.shape[1]) for x in (keep, blocks_in_ranges(mask)))
    return keep * (reached | (keep > 1))


def passes(mask: MaskParts, heads: int, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """Which pairs the bits and the ranges leave visible. The indices broadcast, and lie within the mask's lengths."""
    seen = torch.ones((), dtype=torch.bool, device=j.device)
    row, column = i // mask.block_q, j // mask.block_k
    if mask.ranges is not None:
        seen = ~seen
        for ranges in mask.ranges.unbind(2):
            first, end = ranges[(*plane_index(ranges, heads, b, h), i)].unbind(-1)
            seen = seen | ((first <= j) & (j < end))
        if mask.keep is not None and mask.keep.dtype == torch.uint8:
            seen = seen | (mask.keep[(*plane_index(mask.keep, heads, b, h), row, column)] == WHOLE)
    if mask.cuts is not None and mask.bits is not None:
        place, key = mask.cuts[(*plane_index(mask.cuts, heads, b, h), row, column)], j % mask.block_k
        words = mask.bits[place.clamp(min=0), i % mask.block_q, key // 32]
        seen = seen & ((place < 0) | ((words >> (key % 32).int()) & 1).bool())
    return seen


def sees(mask: MaskParts, keep: Tensor, heads: int, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """`passes` for the whole mask, given its `keep_as_bytes`. A bad row sees nothing."""
    kept = keep[(*plane_index(keep, heads, b, h), i // mask.block_q, j // mask.block_k)]
    return (kept & 1).bool() & passes(mask, heads, b, h, i, j)
