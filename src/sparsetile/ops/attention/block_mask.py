"""Which keys each query attends to, organised in blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor

from sparsetile.ops.attention import flex, mask_parts
from sparsetile.ops.attention.arguments import MAX_TOKENS, is_block_size
from sparsetile.ops.attention.mask_building import algebra, pairs
from sparsetile.ops.attention.mask_building.algebra import distinct_planes
from sparsetile.ops.attention.mask_building.call import check_range_sides, check_rows
from sparsetile.ops.attention.mask_building.lists import in_order
from sparsetile.ops.attention.mask_building.operation import FROM_INDICES, FROM_NUMBERS, FROM_RANGES, mask_backend
from sparsetile.ops.attention.mask_parts import BAD_ROW, LIST_END, OF_ALGEBRA, TENSORS, MaskParts, prefers_lists
from sparsetile.runtime.checks import is_plain
from sparsetile.runtime.scalars import check_count, check_int

_SHADES = "·░▒▓█"
_DRAWN_BLOCKS = 32
_MOST_BLOCKS_TO_DRAW = 2**26


def block_pair(block_size: int | tuple[int, int], most: int = MAX_TOKENS) -> tuple[int, int]:
    """`block_size` as a checked (query, key) pair."""
    pair = tuple(block_size) if isinstance(block_size, (tuple, list)) else (block_size, block_size)
    if len(pair) != 2:
        raise TypeError(f"block_size must be an int or a (query, key) pair of ints, got {block_size!r}")
    sizes = check_int("block_size", pair[0]), check_int("block_size", pair[1])
    for size in sizes:
        if not is_block_size(size):
            raise ValueError(f"block_size must be 16, 32 or a multiple of 64, got {block_size!r}")
        check_count("block_size", size, most)
    return sizes


def has_later_keys(causal: bool, queries: int) -> bool:
    """Whether `causal` hides anything. A single query sits on the last key."""
    return bool(causal and queries > 1)


def _lengths(seqlen_q: int, seqlen_k: int) -> tuple[int, int]:
    return check_count("seqlen_q", seqlen_q, MAX_TOKENS), check_count("seqlen_k", seqlen_k, MAX_TOKENS)


class BlockMask:
    """The keys that each query sees, for each batch entry and head or shared by them. Use the constructors below.

    Attention skips the blocks in which a mask keeps nothing, and masks single pairs only in those kept in part.
    A row of blocks that was built from bad values on a GPU is marked, and attention gives NaN for its queries.

    Attributes:
        block_size: Tokens in a block of queries and in a block of keys.
        needs_causal: The mask keeps blocks that the diagonal crosses, and is meant without their later keys.
            Attention refuses it unless it hides those.
    """

    more: Mapping[str, Any] = MappingProxyType({})
    """The other fields of `MaskParts` that attention gets, where they differ from their defaults."""

    notes: Mapping[str, Any] = MappingProxyType({})
    """The same for those that only `&` and `|` read."""

    def __init__(
        self, keep: Tensor | None, block_size: int | tuple[int, int], needs_causal: bool = False, **more: Any
    ) -> None:
        self.keep, self.block_size, self.needs_causal = keep, block_pair(block_size), needs_causal
        self.notes = {name: more.pop(name) for name in OF_ALGEBRA if name in more}
        self.more = more

    @staticmethod
    def of(parts: MaskParts) -> BlockMask:
        more: dict[str, Any] = {name: getattr(parts, name) for name in TENSORS[1:] if getattr(parts, name) is not None}
        if parts.listed or parts.by_pairs or more:
            more.update(mask_q=parts.mask_q, mask_k=parts.mask_k)
        if parts.mask_width:
            more["mask_width"] = parts.mask_width
        more.update({name: getattr(parts, name) for name in OF_ALGEBRA})
        return BlockMask(parts.keep, (parts.block_q, parts.block_k), parts.needs_causal, **more)

    @property
    def parts(self) -> MaskParts:
        block_q, block_k = self.block_size
        return MaskParts(
            self.keep, block_q=block_q, block_k=block_k, needs_causal=self.needs_causal, **self.notes, **self.more
        )

    @staticmethod
    def from_dense(keep: Tensor, block_size: int | tuple[int, int] = 128) -> BlockMask:
        """From a bool or 0/1 tensor `(rows, cols)`, `(H, rows, cols)` or `(B, H, rows, cols)`, which is copied."""
        check_rows("keep", keep, "cols")
        planes = keep[(None,) * (4 - keep.dim())]
        distinct = distinct_planes(planes)
        if keep.dtype == torch.bool:
            copy = distinct.to(torch.uint8, memory_format=torch.contiguous_format)
        else:
            (copy,) = FROM_NUMBERS((distinct, mask_backend()))
        return BlockMask(copy.expand(planes.shape), block_size)

    @staticmethod
    def from_indices(
        indices: Tensor, counts: Tensor | None = None, *, key_blocks: int, block_size: int | tuple[int, int] = 128
    ) -> BlockMask:
        """From each row's key blocks, `(..., rows, n)`, in any order. Duplicates and -1 are ignored.

        `counts (..., rows)` says how many of a row's entries to read; by default all are.
        """
        block_q, block_k = block_pair(block_size)
        (keep,) = FROM_INDICES((indices, counts, key_blocks, mask_backend()))
        sizes = block_q, block_k, keep.shape[2] * block_q, check_int("key_blocks", key_blocks) * block_k
        return BlockMask.of(MaskParts(keep, None, None, None, None, None, *sizes, indices.shape[-1]))

    @staticmethod
    def streaming(
        seqlen_q: int,
        seqlen_k: int,
        *,
        sink_blocks: int,
        local_blocks: int,
        causal: bool = True,
        block_size: int | tuple[int, int] = 128,
        device: torch.device | str | int | None = None,
    ) -> BlockMask:
        """Keep the first `sink_blocks` key blocks, and `local_blocks` that end at each row's diagonal block.

        That block holds the key on which the row's last query sits. If not `causal`, the local blocks are centred on
        it, and an even number has one more before it than after. This mask hides whole blocks only, so a causal one
        needs `causal=True` in `attention` too.
        """
        (block_q, block_k), (seqlen_q, seqlen_k) = block_pair(block_size), _lengths(seqlen_q, seqlen_k)
        sink_blocks, local_blocks = check_count("sink_blocks", sink_blocks), check_count("local_blocks", local_blocks)
        rows, count = (seqlen_q + block_q - 1) // block_q, (seqlen_k + block_k - 1) // block_k
        ends = torch.arange(1, rows + 1, device=device)[:, None] * block_q
        diagonal = (ends.clamp(max=seqlen_q) + (seqlen_k - seqlen_q - 1)) // block_k
        last, width = diagonal if causal else diagonal + (local_blocks - 1) // 2, sink_blocks + local_blocks
        if listed := prefers_lists(width, count):
            places = torch.arange(width, device=device)
            columns = torch.where(places < sink_blocks, places, last - (places - sink_blocks))
        else:
            columns = torch.arange(count, device=device)
        sinks, reached, near = columns < sink_blocks, columns <= last, columns > last - local_blocks
        kept = reached & (sinks | near) if causal else sinks | (reached & near)
        if listed:
            keep = in_order(columns.masked_fill(~kept | (columns < 0) | (columns >= count), LIST_END).int())
        else:
            keep = kept.to(torch.uint8)
        scalars = (
            block_q,
            block_k,
            rows * block_q,
            count * block_k,
            min(width, MAX_TOKENS),
            has_later_keys(causal, seqlen_q),
        )
        return BlockMask.of(MaskParts(keep[None, None], None, None, None, None, None, *scalars))

    @staticmethod
    def from_ranges(
        starts: Tensor | int, ends: Tensor | int, seqlen_k: int, *, block_size: int | tuple[int, int] = 128
    ) -> BlockMask:
        """Query `i` sees the keys `starts[i] <= j < ends[i]`. Its memory is linear in the tokens, and it never waits.

        `starts` and `ends` broadcast to integers `(Sq,)`, `(H, Sq)` or `(B, H, Sq)`. A range may be empty, or reach
        past either end of the keys.
        """
        blocks, (starts, ends) = block_pair(block_size), check_range_sides(starts, ends)
        queries, keys = _lengths(starts.shape[3], seqlen_k)
        ranges, bounds = FROM_RANGES((starts, ends, keys, mask_backend()))
        return BlockMask(None, blocks, ranges=ranges, range_bounds=bounds, mask_q=queries, mask_k=keys)

    @staticmethod
    def from_function(
        keep: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
        seqlen_q: int,
        seqlen_k: int,
        *,
        batch: int = 1,
        heads: int = 1,
        block_size: int | tuple[int, int] = 128,
        device: torch.device | str | int | None = None,
    ) -> BlockMask:
        """Query `i` sees key `j` where `keep(b, h, i, j)` is true, as with FlexAttention's `mask_mod`.

        It asks about every pair, a few blocks at a time, and waits for the GPU.
        """
        if not callable(keep):
            raise TypeError(f"keep must be a function of (b, h, i, j), got {type(keep).__name__}")
        blocks, lengths = block_pair(block_size), _lengths(seqlen_q, seqlen_k)
        counts = [-(-length // block) for length, block in zip(lengths, blocks, strict=True)]
        shape = check_count("batch", batch), check_count("heads", heads), *counts
        asked = torch.ones(shape, dtype=torch.bool, device=device)
        return BlockMask.of(pairs.evaluate(pairs.pair_by_pair(keep), asked.to(torch.uint8), asked, blocks, lengths))

    @staticmethod
    def from_flex(flex_block_mask: Any) -> BlockMask:
        """The pairs that a FlexAttention mask keeps, exactly. Waits for the GPU."""
        return BlockMask.of(flex.read(flex_block_mask))

    @property
    def shape(self) -> torch.Size:
        """`(B or 1, H or 1, rows, cols)`."""
        return torch.Size(self.parts.shape)

    @property
    def device(self) -> torch.device:
        return self.parts.device

    @property
    def density(self) -> float:
        """The share of all blocks that is kept, whole or in part. Waits for the GPU."""
        parts = self.parts
        if parts.keep is None or parts.ranges is not None:
            kept = (mask_parts.as_bytes(parts) & 1).bool()
        else:
            kept = mask_parts.kept_entries(distinct_planes(parts.keep))
        batch, _, rows, columns = parts.shape
        planes = kept.shape[1] * (kept.shape[0] if parts.row_starts is None else batch)
        return int(kept.count_nonzero()) / max(planes * rows * columns, 1)

    def to_dense(self) -> Tensor:
        """The blocks that are kept, whole or in part, as a new bool tensor `(B or 1, H or 1, rows, cols)`.

        A row that was built from bad values keeps nothing.
        """
        parts = self.parts
        kept = (mask_parts.as_bytes(parts) & 1).bool()
        return mask_parts.with_heads(kept, parts.shape[1]).expand(parts.shape).contiguous()

    def to_tokens(self, seqlen_q: int, seqlen_k: int) -> Tensor:
        """The visible pairs, as bool `(B or 1, H or 1, seqlen_q, seqlen_k)`. A causal mask hides later keys here."""
        parts, lengths = self.parts, _lengths(seqlen_q, seqlen_k)
        if lengths[0] > parts.lengths[0] or lengths[1] > parts.lengths[1]:
            raise ValueError(
                f"seqlen_q and seqlen_k must be at most the {parts.lengths} that the mask covers, got {lengths}"
            )
        shape = (*parts.shape[:2], *lengths)
        b, h, i, j = (torch.arange(size, device=parts.device) for size in shape)
        keep = mask_parts.keep_as_bytes(parts)
        seen = mask_parts.sees(parts, keep, shape[1], b[:, None, None, None], h[:, None, None], i[:, None], j)
        return (seen.tril(lengths[1] - lengths[0]) if self.needs_causal else seen).contiguous()

    def to(self, device: torch.device | str | int) -> BlockMask:
        def move(x: Tensor) -> Tensor:
            return (distinct_planes(x) if x.dim() > 3 else x).to(torch.device(device)).expand(x.shape)

        tensors, context = _flatten(self)
        return _unflatten([move(x) for x in tensors], context)

    def __and__(self, other: BlockMask) -> BlockMask:
        if not isinstance(other, BlockMask):
            return NotImplemented
        return BlockMask.of(algebra.intersection(self.parts, other.parts))

    def __or__(self, other: BlockMask) -> BlockMask:
        if not isinstance(other, BlockMask):
            return NotImplemented
        return BlockMask.of(algebra.union(self.parts, other.parts))

    def __repr__(self) -> str:
        """Draws the first plane. A large one is shrunk, and a cell's shade is then its share of kept blocks."""
        parts, title = self.parts, f"BlockMask(shape={tuple(self.shape)}, block_size={self.block_size}"
        # A mask of bytes is as large as its picture's source. Any other would first have to become one.
        blocks = math.prod(parts.shape if parts.listed or self.more.keys() & TENSORS else parts.shape[2:])
        if (
            not is_plain(parts.planes[0])
            or parts.planes[0].is_meta
            or 0 in parts.shape
            or blocks > _MOST_BLOCKS_TO_DRAW
        ):
            return title + ")"
        plane = mask_parts.as_bytes(parts)[0, 0].cpu()
        step = math.ceil(max(plane.shape) / _DRAWN_BLOCKS)
        shares = torch.nn.functional.avg_pool2d((plane[None] & 1).float(), step, ceil_mode=True)[0]
        levels = torch.where(shares == 1, len(_SHADES) - 1, (shares * (len(_SHADES) - 2)).ceil().long())
        bad = [BAD_ROW in firsts for firsts in plane[:, 0].split(step)]
        rows = [
            "".join("!!" if marked else _SHADES[level] * 2 for level in row)
            for row, marked in zip(levels.tolist(), bad, strict=True)
        ]
        return "\n".join((f"{title}, density={self.density:.3f})", *rows))


def _flatten(mask: BlockMask) -> tuple[list[Tensor], list[Any]]:
    parts = mask.parts
    names = [name for name in TENSORS if getattr(parts, name) is not None]
    return [getattr(parts, name) for name in names], [names, *parts[len(TENSORS) :]]


def _unflatten(tensors: Any, context: Any) -> BlockMask:
    names, *scalars = context
    given = dict(zip(names, tensors, strict=True))
    keep, more = given.pop("keep", None), dict(zip(MaskParts._fields[len(TENSORS) :], scalars, strict=True))
    blocks, needs_causal = (more.pop("block_q"), more.pop("block_k")), more.pop("needs_causal")
    more = {name: value for name, value in more.items() if value != MaskParts._field_defaults[name]}
    return BlockMask(keep, blocks, needs_causal, **given, **more)


def _flatten_with_keys(mask: BlockMask) -> tuple[list[tuple[Any, Tensor]], list[Any]]:
    tensors, context = _flatten(mask)
    return [(pytree.GetAttrKey(name), x) for name, x in zip(context[0], tensors, strict=True)], context


torch.serialization.add_safe_globals([BlockMask])
pytree.register_pytree_node(
    BlockMask,
    _flatten,
    _unflatten,
    serialized_type_name="sparsetile.BlockMask",
    flatten_with_keys_fn=_flatten_with_keys,
)
