"""Builds a mask by asking a function about pairs of tokens, a few blocks at a time. It waits for the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsetile.ops.attention.mask_parts import MaskParts

PAIRS_AT_ONCE = 1 << 24

Pairs = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From batch entries and heads `(n, 1, 1)`, queries `(n, q, 1)` and keys `(n, 1, k)`: which pairs are visible."""


def pair_by_pair(keep: Callable[..., Tensor]) -> Pairs:
    """For a function of four 0-D tensors, as FlexAttention's `mask_mod` is."""

    def checked(*indices: Tensor) -> Tensor:
        seen = keep(*indices)
        if not isinstance(seen, Tensor) or seen.dtype != torch.bool or seen.numel() != 1:
            got = f"{seen.dtype} of shape {tuple(seen.shape)}" if isinstance(seen, Tensor) else type(seen).__name__
            raise TypeError(f"a mask's function must return one bool, as a tensor, for each pair; got {got}")
        return seen.reshape(())

    over_block = torch.vmap(torch.vmap(checked, (None, None, None, 0)), (None, None, 0, None))
    return lambda b, h, i, j: torch.vmap(over_block)(b[:, 0, 0], h[:, 0, 0], i[:, :, 0], j[:, 0])


def evaluate(pairs: Pairs, keep: Tensor, asked: Tensor, blocks: tuple[int, int], lengths: tuple[int, int]) -> MaskParts:
    """`pairs` decides the blocks that are `asked`. The others stay as in the bytes `keep`, which has the same shape."""
    (block_q, block_k), (queries, keys), device = blocks, lengths, keep.device
    if block_q * block_k > PAIRS_AT_ONCE:
        raise ValueError(f"a mask that cuts through blocks takes a block_size of up to 2**24 pairs, got {blocks}")
    keep = keep.clone(memory_format=torch.contiguous_format)
    cuts, tables, count = torch.full(keep.shape, -1, dtype=torch.int32, device=device), [], 0
    for places in asked.flatten().nonzero()[:, 0].split(PAIRS_AT_ONCE // (block_q * block_k)):
        if not len(places):
            break
        b, h, row, column = torch.unravel_index(places[:, None, None], keep.shape)
        i = row * block_q + torch.arange(block_q, device=device)[:, None]
        j = column * block_k + torch.arange(block_k, device=device)
        # Repeating the last token changes neither whether a block is empty nor whether it is whole.
        seen = pairs(b, h, i.clamp(max=queries - 1), j.clamp(max=keys - 1)).expand(len(places), block_q, block_k)
        some = seen.any((1, 2))
        cut = (some & ~seen.all((1, 2))).nonzero()[:, 0]
        keep.view(-1)[places] = some.to(torch.uint8)
        cuts.view(-1)[places[cut]] = torch.arange(count, count + len(cut), dtype=torch.int32, device=device)
        tables.append(as_words(seen[cut]))
        count += len(cut)
    mask = MaskParts(keep, block_q=block_q, block_k=block_k, mask_q=queries, mask_k=keys, by_pairs=True)
    return mask._replace(cuts=cuts, bits=torch.cat(tables)) if count else mask


def as_words(seen: Tensor) -> Tensor:
    """Packs the last dimension of a bool tensor into int32 words, lowest bit first."""
    seen = torch.nn.functional.pad(seen, (0, -seen.shape[-1] % 32)).unflatten(-1, (-1, 8))
    weights = 2 ** torch.arange(8, dtype=torch.uint8, device=seen.device)
    return (seen * weights).sum(-1, dtype=torch.uint8).contiguous().view(torch.int32)
