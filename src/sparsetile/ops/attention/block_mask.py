"""Which blocks of keys each block of queries attends to."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor

from sparsetile.ops.attention import flex
from sparsetile.ops.attention.arguments import MAX_TOKENS
from sparsetile.ops.attention.mask_building.call import BAD_ROW, check_rows
from sparsetile.ops.attention.mask_building.operation import FROM_INDICES, FROM_NUMBERS, mask_backend
from sparsetile.runtime.checks import is_plain
from sparsetile.runtime.scalars import check_count, check_int

_SHADES = "·░▒▓█"
_DRAWN_BLOCKS = 32


def block_pair(block_size: int | tuple[int, int], most: int = MAX_TOKENS) -> tuple[int, int]:
    """`block_size` as a checked (query, key) pair."""
    pair = tuple(block_size) if isinstance(block_size, (tuple, list)) else (block_size, block_size)
    if len(pair) != 2:
        raise TypeError(f"block_size must be an int or a (query, key) pair of ints, got {block_size!r}")
    sizes = check_int("block_size", pair[0]), check_int("block_size", pair[1])
    for size in sizes:
        if size != 16 and size != 32 and (size <= 0 or size % 64):
            raise ValueError(f"block_size must be 16, 32 or a multiple of 64, got {block_size!r}")
        check_count("block_size", size, most)
    return sizes


def has_later_keys(causal: bool, queries: int) -> bool:
    """Whether `causal` hides anything. A single query sits on the last key."""
    return bool(causal and queries > 1)


def _distinct_planes(planes: Tensor) -> Tensor:
    """Undoes `expand` over batch and heads, so that a shared pattern is stored once."""
    for dim in (0, 1):
        if planes.stride(dim) == 0 and planes.shape[dim] > 1:
            planes = planes.narrow(dim, 0, 1)
    return planes


def _intersect(a: Tensor, b: Tensor) -> Tensor:
    return (a | b).to(torch.uint8).bitwise_and_(BAD_ROW).bitwise_or_(a & b)


class BlockMask:
    """A pattern of kept blocks, for each batch entry and head or shared by them.

    It holds one byte for each pair of blocks, which the kernels read as it is, forward and backward. Building one is
    a few small operations on the pattern's device, and never waits for it. Use the constructors below.

    A row that was built from bad values on a GPU is marked, and attention gives NaN for its queries.

    Attributes:
        block_size: Tokens in a block of queries and in a block of keys.
        needs_causal: The mask keeps blocks that the diagonal crosses, and is meant without their later keys.
            Attention refuses it unless it hides those.
    """

    _fixes_causal = False
    """Whether a FlexAttention mask said pair by pair that later keys are hidden, or that some are seen."""

    def __init__(
        self, keep: Tensor, block_size: int | tuple[int, int], needs_causal: bool = False, fixes_causal: bool = False
    ) -> None:
        self.keep = keep  # uint8 (B or 1, H or 1, rows, cols) of 0, 1 and BAD_ROW, each plane contiguous; or bool
        self.block_size = block_pair(block_size)
        self.needs_causal = needs_causal
        self._fixes_causal = fixes_causal

    @staticmethod
    def from_dense(keep: Tensor, block_size: int | tuple[int, int] = 128) -> BlockMask:
        """From a bool or 0/1 tensor `(rows, cols)`, `(H, rows, cols)` or `(B, H, rows, cols)`, which is copied."""
        check_rows("keep", keep, "cols")
        planes = keep[(None,) * (4 - keep.dim())]
        distinct = _distinct_planes(planes)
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
        return BlockMask(FROM_INDICES((indices, counts, key_blocks, mask_backend()))[0], block_size)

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
        it, and an even number has one more before it than after. A mask hides whole blocks only, so a causal one
        needs `causal=True` in `attention` too.
        """
        block_q, block_k = block_pair(block_size)
        seqlen_q = check_count("seqlen_q", seqlen_q, MAX_TOKENS)
        seqlen_k = check_count("seqlen_k", seqlen_k, MAX_TOKENS)
        sink_blocks, local_blocks = check_count("sink_blocks", sink_blocks), check_count("local_blocks", local_blocks)
        ends = torch.arange(1, (seqlen_q + block_q - 1) // block_q + 1, device=device)[:, None] * block_q
        diagonal = (ends.clamp(max=seqlen_q) + (seqlen_k - seqlen_q - 1)) // block_k
        columns = torch.arange((seqlen_k + block_k - 1) // block_k, device=device)
        last = diagonal if causal else diagonal + (local_blocks - 1) // 2
        sinks, reached, near = columns < sink_blocks, columns <= last, columns > last - local_blocks
        keep = reached & (sinks | near) if causal else sinks | (reached & near)
        return BlockMask(keep.to(torch.uint8)[None, None], (block_q, block_k), has_later_keys(causal, seqlen_q))

    @staticmethod
    def from_flex(flex_block_mask: Any) -> BlockMask:
        """From a FlexAttention mask that whole blocks express, alone or with `causal`. Waits for the GPU."""
        keep, plain, causal = flex.read_blocks(flex_block_mask)
        return BlockMask(keep.to(torch.uint8), flex_block_mask.BLOCK_SIZE, not plain, plain != causal)

    @property
    def shape(self) -> torch.Size:
        """`(B or 1, H or 1, rows, cols)`."""
        return self.keep.shape

    @property
    def device(self) -> torch.device:
        return self.keep.device

    @property
    def density(self) -> float:
        """The share of all blocks that is kept. Waits for the GPU."""
        distinct = _distinct_planes(self.keep)
        return int((distinct == 1).count_nonzero()) / max(distinct.numel(), 1)

    def to_dense(self) -> Tensor:
        """A new bool tensor `(B or 1, H or 1, rows, cols)`. A row that was built from bad values keeps nothing."""
        return (self.keep == 1).contiguous()

    def to(self, device: torch.device | str | int) -> BlockMask:
        moved = _distinct_planes(self.keep).to(torch.device(device))
        return BlockMask(moved.expand(self.shape), self.block_size, self.needs_causal, self._fixes_causal)

    def __and__(self, other: BlockMask) -> BlockMask:
        if not isinstance(other, BlockMask):
            return NotImplemented
        return self._combine(other, _intersect)

    def __or__(self, other: BlockMask) -> BlockMask:
        if not isinstance(other, BlockMask):
            return NotImplemented
        if self._fixes_causal and other._fixes_causal and self.needs_causal != other.needs_causal:
            raise ValueError(
                "`|` cannot join a causal FlexAttention mask and one that sees later keys: the first needs "
                "causal=True, which would hide those keys. If they are meant to be hidden, make both masks causal; "
                "if not, pass the union to attention as a bool `bias`"
            )
        return self._combine(other, torch.maximum)

    def _combine(self, other: BlockMask, operation: Callable[[Tensor, Tensor], Tensor]) -> BlockMask:
        if self.block_size != other.block_size:
            raise ValueError(f"masks must have the same block_size, got {self.block_size} and {other.block_size}")
        if self.device != other.device:
            raise ValueError(f"masks must be on the same device, got {self.device} and {other.device}")
        broadcasts = all(a == b or a == 1 or b == 1 for a, b in zip(self.shape[:2], other.shape[:2], strict=True))
        if self.shape[2:] != other.shape[2:] or not broadcasts:
            raise ValueError(
                "masks must have the same rows and columns, and batch and heads that broadcast; "
                f"got shapes {tuple(self.shape)} and {tuple(other.shape)}"
            )
        keep = operation(_distinct_planes(self.keep), _distinct_planes(other.keep)).contiguous()
        planes = [b if a == 1 else a for a, b in zip(self.shape[:2], other.shape[:2], strict=True)]
        needs_causal = self.needs_causal or other.needs_causal
        fixes_causal = any(mask._fixes_causal and mask.needs_causal == needs_causal for mask in (self, other))
        return BlockMask(keep.expand(*planes, -1, -1), self.block_size, needs_causal, fixes_causal)

    def __repr__(self) -> str:
        """Draws the first plane. A large one is shrunk, and a cell's shade is then its share of kept blocks."""
        title = f"BlockMask(shape={tuple(self.shape)}, block_size={self.block_size}"
        if not is_plain(self.keep) or self.keep.is_meta or not self.keep.numel():
            return title + ")"
        plane = self.keep[0, 0].cpu()
        step = math.ceil(max(plane.shape) / _DRAWN_BLOCKS)
        shares = torch.nn.functional.avg_pool2d((plane[None] == 1).float(), step, ceil_mode=True)[0]
        levels = torch.where(shares == 1, len(_SHADES) - 1, (shares * (len(_SHADES) - 2)).ceil().long())
        bad = [BAD_ROW in firsts for firsts in plane[:, 0].split(step)]
        rows = [
            "".join("!!" if marked else _SHADES[level] * 2 for level in row)
            for row, marked in zip(levels.tolist(), bad, strict=True)
        ]
        return "\n".join((f"{title}, density={self.density:.3f})", *rows))


def _context(mask: BlockMask) -> list[Any]:
    return [*mask.block_size, mask.needs_causal, mask._fixes_causal]


torch.serialization.add_safe_globals([BlockMask])
pytree.register_pytree_node(
    BlockMask,
    lambda mask: ([mask.keep], _context(mask)),
    lambda leaves, context: BlockMask(next(iter(leaves)), (context[0], context[1]), *context[2:]),
    serialized_type_name="sparsetile.BlockMask",
    flatten_with_keys_fn=lambda mask: ([(pytree.GetAttrKey("keep"), mask.keep)], _context(mask)),
)
