"""Masks of every kind, each with the pairs that its own formula keeps. The oracle reads those, and not the mask."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from sparsetile import BlockMask
from sparsetile.ops.attention import mask_parts
from sparsetile.ops.attention.mask_building.lists import in_order
from sparsetile.ops.attention.mask_parts import LIST_END, MaskParts
from tests.planning import planning_with


def _aligned(a, b):
    heads = max(a.shape[1], b.shape[1])
    return (x.repeat_interleave(heads // x.shape[1], 1) if x.shape[1] > 1 else x for x in (a, b))


class Known(BlockMask):
    """`pairs` is bool `(B or 1, H or Hkv or 1, queries, keys)`, on the CPU."""

    def __init__(self, mask, pairs):
        vars(self).update(vars(mask), pairs=pairs)

    def __and__(self, other):
        return Known(super().__and__(other), torch.logical_and(*_aligned(self.pairs, other.pairs)))

    def __or__(self, other):
        return Known(super().__or__(other), torch.logical_or(*_aligned(self.pairs, other.pairs)))


def short_lists():
    """The constructors list the blocks of any row that keeps at most a quarter of them."""
    return planning_with(mask_parts, "_LONGEST_ROW_OF_BYTES", 0)


@dataclass
class Masks:
    queries: int
    keys: int
    block: int | tuple[int, int] = 128
    planes: tuple[int, int] = (1, 1)
    device: torch.device | str = "cpu"
    generator: torch.Generator | None = None

    def __post_init__(self):
        self.block_q, self.block_k = (self.block, self.block) if isinstance(self.block, int) else self.block
        self.rows, self.columns = -(-self.queries // self.block_q), -(-self.keys // self.block_k)
        self.i, self.j = torch.arange(self.queries), torch.arange(self.keys)
        self.diagonal = self.i * self.keys // max(self.queries, 1)

    def over(self, batch, heads):
        return replace(self, planes=(batch, heads))

    def _integers(self, end, *shape):
        return torch.randint(max(end, 1), (*self.planes, *shape), generator=self.generator)

    def _flags(self, share, *shape):
        return torch.rand((*self.planes, *shape), generator=self.generator) < share

    def _spread(self, keep):
        return keep[:, :, self.i[:, None] // self.block_q, self.j // self.block_k]

    def blocks(self, share=0.5, *, keep=None, listed=False, lengths=None):
        """Random blocks, or those of `keep`. With the queries' `lengths`, each sequence stores only its own rows."""
        keep = self._flags(share, self.rows, self.columns) if keep is None else keep[(None,) * (4 - keep.dim())].bool()
        if not listed and lengths is None:
            return Known(BlockMask.from_dense(keep.to(self.device), self.block), self._spread(keep))
        stored, starts, width = keep.to(torch.uint8), None, max([1, *keep.sum(3).flatten().tolist()])
        if listed:
            stored = in_order(torch.where(keep, torch.arange(self.columns), LIST_END).int())[..., :width]
        if lengths is not None:
            rows = [-(-length // self.block_q) for length in lengths]
            stored = torch.cat([planes[:, :count] for planes, count in zip(stored, rows, strict=True)], 1)[None]
            starts = torch.tensor([0, *accumulate(rows)], dtype=torch.int32, device=self.device)
            keep = keep & (torch.arange(self.rows) < torch.tensor(rows)[:, None])[:, None, :, None]
        sizes = {"block_q": self.block_q, "block_k": self.block_k, "mask_width": width, "packed": starts is not None}
        sizes |= {"mask_q": self.rows * self.block_q, "mask_k": self.columns * self.block_k}
        return Known(BlockMask.of(MaskParts(stored.contiguous().to(self.device), starts, **sizes)), self._spread(keep))

    def lists(self, share=0.5, **options):
        return self.blocks(share, listed=True, **options)

    def indices(self, count):
        """Through `from_indices`, with repeats and -1."""
        indices = self._integers(self.columns + 1, self.rows, count) - 1
        mask = BlockMask.from_indices(indices.to(self.device), key_blocks=self.columns, block_size=self.block)
        return Known(mask, self._spread((indices[..., None] == torch.arange(self.columns)).any(3)))

    def ranges(self, starts, ends):
        starts, ends, _ = torch.broadcast_tensors(torch.as_tensor(starts), torch.as_tensor(ends), self.i[None, None])
        mask = BlockMask.from_ranges(starts.to(self.device), ends.to(self.device), self.keys, block_size=self.block)
        return Known(mask, (starts[..., None] <= self.j) & (self.j < ends[..., None]))

    def band(self, share=0.6):
        """Around the diagonal, with ragged edges. It reaches past both ends of the keys."""
        width = int(share * self.keys)
        starts = self.diagonal - self._integers(width, 1) + self._integers(5, self.queries)
        return self.ranges(starts, starts + width)

    def scattered(self):
        """Neighbours have nothing in common, and about half of the queries see nothing."""
        return self.ranges(*(self._integers(self.keys + 40, self.queries) - 20 for _ in range(2)))

    def documents(self, count=3):
        edges = self._integers(self.keys, 1, count - 1)
        earlier = edges <= self.diagonal[:, None]
        return self.ranges((edges * earlier).amax(3), edges.masked_fill(earlier, self.keys).amin(3))

    def table(self, pairs):
        """Any pairs, through `from_function`."""
        there, (batch, heads) = pairs.to(self.device), pairs.shape[:2]
        sizes = {"batch": batch, "heads": heads, "block_size": self.block, "device": self.device}
        return Known(BlockMask.from_function(lambda *at: there[at], self.queries, self.keys, **sizes), pairs)

    def bits(self):
        """Blocks that are empty, whole and cut at random, side by side. The first is always cut."""
        kinds = self._integers(4, self.rows, self.columns)
        kinds[..., :1, :1] = 2
        kinds = self._spread(kinds)
        return self.table((kinds == 1) | ((kinds > 1) & self._flags(0.5, self.queries, self.keys)))


CUTTING = {
    "band": lambda m: m.band(),
    "scattered": lambda m: m.scattered(),
    "documents": lambda m: m.documents(),
    "ranges with gaps": lambda m: m.ranges(0, 5) | m.band(0.1) | m.ranges(m.keys - 9, m.keys),
    "ranges that overlap": lambda m: m.band() | m.documents(),
    "bits": lambda m: m.bits(),
    "blocks & ranges": lambda m: m.blocks(0.7) & m.band(),
    "blocks | ranges": lambda m: m.blocks(0.3) | m.band(0.2),
    "bits & ranges": lambda m: m.bits() & m.band(),
    "lists & ranges": lambda m: m.lists(0.7) & m.band(),
    "lists & bits": lambda m: m.lists(0.7) & m.bits(),
    "every part": lambda m: (m.bits() & (m.band(0.3) | m.documents())) | m.blocks(0.2),
}
"""From a `Masks`, a mask that cuts through blocks, for each way in which one can be stored."""
