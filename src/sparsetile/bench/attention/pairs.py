"""Masks that cut through blocks. Each is defined at 16,384 tokens, and scaled to any other length."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""Whether query `i` sees key `j`, as a function of `(b, h, i, j)`. Here no rule reads `b` or `h`."""

LENGTH = 16384
_PREFIX, _FRAME, _REACH = 3000, 1560, 6
_DOCUMENTS, _SHORTEST, _LONGEST = 32, 200, 4000


class PairMask(NamedTuple):
    rule: Rule
    ranges: tuple[Tensor | int, Tensor] | None = None  # each query's first key and end, if its keys are one range

    def sees(self, queries: Tensor, length: int) -> Tensor:
        """Bool `(queries, length)`."""
        keys = torch.arange(length, dtype=torch.int32, device=queries.device)
        return self.rule(keys[0], keys[0], queries.int()[:, None], keys)

    def pairs_in_blocks(self, length: int, block: int, device: torch.device) -> Tensor:
        """How many pairs each block keeps, as `(blocks, blocks)`."""
        rows = [self.sees(queries, length).sum(0) for queries in torch.arange(length, device=device).split(block)]
        return torch.nn.functional.pad(torch.stack(rows), (0, -length % block)).unflatten(1, (-1, block)).sum(-1)


def _scaled(size: int, tokens: Tensor) -> int:
    return max(1, size * len(tokens) // LENGTH)


def _prefix(tokens: Tensor) -> PairMask:
    prefix = _scaled(_PREFIX, tokens)
    return PairMask(lambda b, h, i, j: (j < prefix) | (i >= j), (0, (tokens + 1).clamp(min=prefix)))


def _documents(tokens: Tensor) -> PairMask:
    sizes = torch.randint(_SHORTEST, _LONGEST, (_DOCUMENTS,), generator=torch.Generator().manual_seed(0))
    ends = (sizes.cumsum(0) * len(tokens) // LENGTH).to(tokens)
    document = torch.bucketize(tokens, ends, right=True, out_int32=True)
    starts = torch.nn.functional.pad(ends, (1, 0))[document]
    return PairMask(lambda b, h, i, j: (document[i] == document[j]) & (i >= j), (starts, tokens + 1))


def _frames(tokens: Tensor) -> PairMask:
    frame = _scaled(_FRAME, tokens)
    return PairMask(lambda b, h, i, j: i // frame >= j // frame, (0, (tokens // frame + 1) * frame))


def _neighbourhood(tokens: Tensor) -> PairMask:
    side, reach = math.isqrt(len(tokens)), _REACH
    return PairMask(
        lambda b, h, i, j: ((i // side - j // side).abs() <= reach) & ((i % side - j % side).abs() <= reach)
    )


MASKS = {"prefix": _prefix, "documents": _documents, "frames": _frames, "neighbourhood": _neighbourhood}


def pair_mask(name: str, length: int, device: torch.device) -> PairMask:
    return MASKS[name](torch.arange(length, dtype=torch.int32, device=device))
