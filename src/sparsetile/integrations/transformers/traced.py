"""`BlockMask.from_function` for compiled code, which cannot loop over a few blocks at a time.

All pairs go straight into one sum for each block. Inductor fuses that with the function, and stores none of them.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetile import BlockMask
from sparsetile.ops.attention.mask_building.pairs import pair_by_pair
from sparsetile.ops.attention.mask_parts import MaskParts

BLOCK = 128

BLOCKS_WITHOUT_A_WAIT = 1 << 14
"""Up to this many, all blocks get bits, which take 32 MiB. No size then depends on a value, as a CUDA graph needs."""


def from_function(
    keep: Callable[..., Tensor], queries: int, keys: int, batch: int, device: torch.device | str
) -> BlockMask:
    ask, b = pair_by_pair(keep), torch.arange(batch, device=device)
    i, j = _in_blocks(queries, device), _in_blocks(keys, device)

    def answers(b: Tensor, i: Tensor, j: Tensor) -> Tensor:
        """`(n, q, k)`, from `(n,)`, `(n, q)` and `(n, k)`."""
        return ask(b[:, None, None], torch.zeros_like(b)[:, None, None], i[:, :, None], j[:, None])

    def in_block(i: Tensor, j: Tensor) -> Tensor:
        return answers(b, i.expand(batch, -1), j.expand(batch, -1))

    seen = torch.vmap(torch.vmap(in_block, (None, 0)), (0, None))(i, j)
    counts = seen.sum((3, 4), dtype=torch.int32).permute(2, 0, 1)[:, None].contiguous()
    cut = (counts > 0) & (counts < BLOCK * BLOCK)
    if cut.numel() <= BLOCKS_WITHOUT_A_WAIT:
        places = numbers = torch.arange(cut.numel(), device=device)
    else:  # A mask with `cuts` has bits for at least one block.
        places, numbers = F.pad(cut.flatten().nonzero()[:, 0], (0, 1)), cut.flatten().cumsum(0) - 1
    rows, columns = len(i), len(j)
    by_word = j.view(columns, -1, 32)[places % columns]
    seen = torch.vmap(answers, (None, None, 1))(places // (rows * columns), i[places // columns % rows], by_word)
    words = (seen.int() << torch.arange(32, dtype=torch.int32, device=device)).sum(3, dtype=torch.int32)
    cuts, bits = numbers.view(cut.shape).where(cut, -1).int(), words.permute(1, 2, 0).contiguous()
    sizes = BLOCK, BLOCK, queries, keys
    return BlockMask.of(MaskParts((counts > 0).to(torch.uint8), None, cuts, bits, None, None, *sizes, by_pairs=True))


def _in_blocks(tokens: int, device: torch.device | str) -> Tensor:
    """Positions `(blocks, BLOCK)`. The last one repeats, which makes no block less empty or less whole.

    `clamp` would give the same, but Inductor 2.11 then writes C++ that does not compile, for dynamic shapes.
    """
    places = torch.arange((tokens + BLOCK - 1) // BLOCK * BLOCK, device=device)
    return ((places < tokens).cumsum(0) - 1).view(-1, BLOCK)
