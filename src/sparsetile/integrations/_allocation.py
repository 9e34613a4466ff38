"""Shares a budget of blocks among heads, so that their summed error is least."""

import bisect
import math
from collections.abc import Callable

import torch
from torch import Tensor

from sparsetile.ops.attention.selection.call import check_share
from sparsetile.runtime.scalars import check_finite

_SEARCHED = 64
SEARCH_TRIALS = _SEARCHED.bit_length()
"""The most densities that `least_density` tries or returns, beside its `more_trials`."""


def check_goal(density: float | None, max_error: float | None) -> tuple[float | None, float | None]:
    if density is not None and max_error is not None:
        raise ValueError("give density or max_error, not both")
    if max_error is not None and (max_error := check_finite("max_error", max_error)) < 0:
        raise ValueError(f"max_error must not be negative, got {max_error}")
    return None if density is None else check_share("density", density), max_error


def raises(blocks: Tensor, errors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The steps from every head's first level to its last: the head that each raises, and its levels before and after.

    `blocks` and `errors` are `(heads, levels)`, and `blocks` does not fall along a row. Each step is the one that saves
    the most error for each block that it adds.
    """
    heads, levels = blocks.shape
    added, saved = blocks[:, None] - blocks[:, :, None], errors[:, :, None] - errors[:, None]
    gains = torch.where(added > 0, saved / added, torch.inf)  # A level that adds no block is free, and safer.
    gains = gains.masked_fill(blocks.new_ones(levels, levels, dtype=torch.bool).tril(), -torch.inf)
    best, targets = gains.max(2)
    targets[:, -1] = levels - 1
    path = targets.new_zeros(heads, levels)
    for step in range(1, levels):
        path[:, step] = targets.gather(1, path[:, step - 1, None])[:, 0]
    order = best.gather(1, path).cummin(1).values.flatten().argsort(descending=True, stable=True)
    order = order[path.flatten()[order] < levels - 1]
    return order // levels, path.flatten()[order], path.flatten()[order + 1]


class Frontier:
    """The choices that `raises` passes through. A table of them all would grow with the square of the heads."""

    def __init__(self, blocks: Tensor, errors: Tensor) -> None:
        self._count = len(blocks)
        self._heads, before, self._levels = raises(blocks, errors)
        added = (blocks[self._heads, self._levels] - blocks[self._heads, before]).cumsum(0)
        first, every = blocks[:, 0].sum(), blocks[:, -1].sum()
        self.lowest, self._densities = float(first / every), (first + added) / every

    def check(self, density: float | None) -> None:
        """The density that a refusal names is rounded up, so that it is accepted."""
        if density and density < self.lowest:
            least = math.ceil(self.lowest * 1000) / 1000
            raise ValueError(f"density must be at least {least} on these inputs, got {density}")

    def levels(self, density: float) -> Tensor:
        """Each head's level in the last choice that is within this density."""
        taken = self._densities <= density
        return self._levels.new_zeros(self._count).scatter_reduce(0, self._heads[taken], self._levels[taken], "amax")


def least_density(lowest: float, suffices: Callable[[float], bool], more_trials: int = 0) -> float:
    """Bisects densities from `lowest` to 1, at even ratios. It takes 1 to suffice."""
    steps = _SEARCHED << more_trials
    shares = [lowest ** (1 - step / steps) for step in range(steps + 1)]
    return shares[bisect.bisect_left(shares, True, hi=steps, key=suffices)]
