"""Shares a budget of blocks among heads, so that their summed error is least."""

import torch
from torch import Tensor


def frontier(blocks: Tensor, errors: Tensor) -> Tensor:
    """The best choices of a level for each head, as `(choices, heads)`, from the fewest blocks to the last level.

    `blocks` and `errors` are `(heads, levels)`, and `blocks` does not fall along a row. Each choice raises one head of
    the choice before it: the one that saves the most error for each block that it adds.
    """
    heads, levels = blocks.shape
    added, saved = blocks[:, None] - blocks[:, :, None], errors[:, :, None] - errors[:, None]
    gains = torch.where(added > 0, saved / added, torch.inf)  # A level that adds no block is free, and safer.
    gains = gains.masked_fill(torch.ones(levels, levels, dtype=torch.bool).tril(), -torch.inf)
    best, targets = gains.max(2)
    every, choices = torch.arange(heads), [torch.zeros(heads, dtype=torch.int64)]
    while (choices[-1] < levels - 1).any():
        choice = choices[-1].clone()
        head = best[every, choice].argmax()
        choice[head] = targets[head, choice[head]]
        choices.append(choice)
    return torch.stack(choices)
