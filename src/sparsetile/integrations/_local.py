"""The blocks that a row of a causal mask keeps, so that each of its queries sees its latest `local` tokens."""

import torch
from torch import Tensor


def local_runs(
    queries: Tensor, keys: Tensor, longest: int, block_size: tuple[int, int], local: int
) -> tuple[Tensor, Tensor]:
    """The first block and the end of each row's run, `(B, rows)`. `queries` and `keys` are the counts `(B, 1)`.

    A first block may be negative. A row past its sequence's queries ends at 0.
    """
    block_q, block_k = block_size
    first = torch.arange(0, longest, block_q, device=keys.device) + (keys - queries)
    last = torch.minimum(first + block_q, keys) - 1
    return (first - local + 1) // block_k, torch.where(first < keys, last // block_k + 1, 0)


def longest_local_run(block_size: tuple[int, int], local: int) -> int:
    return (local + sum(block_size) - 3) // block_size[1] + 1
