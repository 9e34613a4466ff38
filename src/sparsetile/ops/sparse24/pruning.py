"""Makes a matrix 2:4, and finds where one is not."""

import itertools

import torch
from torch import Tensor

from sparsetile.ops.sparse24.groups import as_groups, bits, ceil_div, non_zero, padded, slabs
from sparsetile.runtime.tensors import check_tensor, check_writable

_ROWS_OF_TWO = [row for row in itertools.product((1, 0), repeat=4) if sum(row) == 2]
_TILE_PATTERNS = [
    sum(rows, ())
    for rows in itertools.product(_ROWS_OF_TWO, repeat=4)
    if all(sum(column) == 2 for column in zip(*rows, strict=True))
]
_HUGE = 1e300  # Stands for infinity and NaN, and eight of them still have a finite sum.


def check_matrix(weight: Tensor) -> None:
    check_tensor("weight", weight)
    if weight.dim() != 2:
        raise ValueError(f"weight must be a matrix (rows, columns), got shape {tuple(weight.shape)}")
    if not (weight.is_floating_point() or weight.dtype == torch.int8):
        raise TypeError(f"weight must be a dense tensor of floats or int8, got {weight.dtype}")


def _magnitudes(matrix: Tensor) -> Tensor:
    return matrix.double().abs().nan_to_num_(_HUGE, _HUGE)


def _keep_in_strips(matrix: Tensor) -> Tensor:
    sizes = _magnitudes(as_groups(matrix))
    stronger = torch.zeros_like(sizes, dtype=torch.uint8)
    for earlier, later in itertools.combinations(range(4), 2):
        wins = sizes[..., earlier] >= sizes[..., later]
        stronger[..., later] += wins
        stronger[..., earlier] += ~wins
    return (stronger < 2).flatten(1)


def _keep_in_tiles(matrix: Tensor) -> Tensor:
    down, across = ceil_div(matrix.shape[0], 4), ceil_div(matrix.shape[1], 4)
    tiles = _magnitudes(padded(matrix, 4 * down, 4 * across)).view(down, 4, across, 4).transpose(1, 2)
    patterns = tiles.new_tensor(_TILE_PATTERNS)
    best = (tiles.reshape(-1, 16) @ patterns.T).argmax(1)
    return patterns.bool()[best].view(down, across, 4, 4).transpose(1, 2).reshape(4 * down, 4 * across)


_METHODS = {"strip": _keep_in_strips, "tile": _keep_in_tiles}


def prune_2_4(weight: Tensor, *, method: str = "strip", inplace: bool = False) -> Tensor:
    """Zero two of every four entries along each row. No gradient flows through it.

    `"strip"` keeps the two largest magnitudes, and of equal ones the earlier. `"tile"` keeps, in each 4 x 4 block, the
    eight with the largest sum of magnitudes that leave two in every row and column, so the transpose is 2:4 as well.
    """
    check_matrix(weight)
    if method not in _METHODS:
        raise ValueError(f"method must be 'strip' or 'tile', got {method!r}")
    if inplace:
        check_writable("with inplace=True the weight", weight)
    result = weight if inplace else weight.detach().clone(memory_format=torch.contiguous_format)
    for rows in slabs(weight.shape[0], weight.shape[1], weight.device, multiple=4, cost=4):
        slab = result.detach()[rows]
        bits(slab).masked_fill_(~_METHODS[method](slab)[: slab.shape[0], : slab.shape[1]], 0)
    return result


def first_crowded_group(weight: Tensor) -> tuple[int, int] | None:
    """The row and first column of the first group with more than two non-zeros."""
    for rows in slabs(weight.shape[0], weight.shape[1], weight.device):
        crowded = non_zero(as_groups(weight.detach()[rows])).sum(-1, dtype=torch.uint8) > 2
        if crowded.any():
            row, group = crowded.nonzero()[0].tolist()
            return rows.start + row, 4 * group
    return None


def is_2_4(weight: Tensor) -> bool:
    """Whether every group of four columns in every row has at most two non-zeros. -0.0 is zero, and NaN is not."""
    check_matrix(weight)
    return first_crowded_group(weight) is None
