"""Orders a video's tokens so that each block of them is a small 3-D box, which makes a 3-D window block-sparse.

The frames are cut into slabs and each slab's rows into bands. The order sweeps along a band column by column, turns,
and sweeps back along the next, so every run of tokens is compact. Any grid works, without padding.
Tokens that form no grid, or one whose size only the device knows, are ordered by their places.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsetile.runtime.scalars import check_count

Grid = tuple[int, int, int]
"""Tokens along frames, rows and columns."""

Reach = tuple[int, int, int]
"""How far a window extends to either side along each of them."""

_WHOLE_AXIS = 2**30


def reach_of(window: Sequence[int | None]) -> Reach:
    if not isinstance(window, (tuple, list)) or len(window) != 3:
        raise TypeError(f"window must be (frames, rows, columns), each an int or None; got {window!r}")
    frames, rows, columns = (
        _WHOLE_AXIS if size is None else min(check_count("each size in window", size), _WHOLE_AXIS) for size in window
    )
    return frames, rows, columns


@functools.lru_cache(maxsize=4096)
def _near_share(size: int, parts: int, distance: int) -> float:
    """Cuts an axis into parts: the share of its pairs of places whose parts come within `distance` of each other."""
    spans = list(itertools.pairwise(-(-size * part // parts) for part in range(parts + 1)))
    return sum((b - a) * (d - c) for a, b in spans for c, d in spans if max(c - b, a - d) < distance) / size**2


@functools.lru_cache(maxsize=256)
def _best_cuts(grid: Grid, reach: Reach | None, block_size: int) -> tuple[int, int]:
    """The numbers of slabs and bands at which a window keeps the fewest blocks; then, the one nearest to cubes."""
    frames, rows, columns = grid

    def cost(cuts: tuple[int, int]) -> tuple[float, float]:
        slabs, bands = cuts
        depth, height = frames / slabs, rows / bands
        width = block_size / (depth * height)
        if not 1 <= width <= columns:  # A block would not fill one column of a band, or not fit in the band.
            return 2, abs(width - columns)
        if reach is None:
            return 0, depth + height + width
        across = _near_share(frames, slabs, reach[0]) * _near_share(rows, bands, reach[1])
        if frames % slabs or rows % bands or width % 1 or columns % width:
            # Blocks then start anywhere in a column, and those at a turn lie in two bands.
            wider = _near_share(rows, bands, reach[1] + math.ceil(height)) / _near_share(rows, bands, reach[1])
            along = (1 - max(1 - (reach[2] + width) / columns, 0) ** 2) * (1 + width / columns * (wider - 1))
        else:
            along = _near_share(columns, int(columns // width), reach[2])
        return across * along, depth + height + width

    return min(itertools.product(range(1, frames + 1), range(1, rows + 1)), key=cost)


@torch.compiler.assume_constant_result
def _cuts(grid: Grid, reach: Reach | None, block_size: int) -> tuple[int, int]:
    return _best_cuts(grid, reach, block_size)


def _numbers(sizes: Grid) -> Grid:
    """Under torch.compile these may be symbols, which this fixes at their present values."""
    return operator.index(sizes[0]), operator.index(sizes[1]), operator.index(sizes[2])


def _places(tokens: Tensor, grid: Grid) -> Tensor:
    return torch.stack((tokens // (grid[1] * grid[2]), tokens // grid[2] % grid[1], tokens % grid[2]))


def _sweep(places: Tensor, sizes: Grid | Tensor, slabs: int | Tensor, bands: int | Tensor) -> Tensor:
    frames, rows, columns = sizes[0], sizes[1], sizes[2]
    slab, band, column = places[0] * slabs // frames, places[1] * bands // rows, places[2]
    sweep = slab * bands + torch.where(slab % 2 == 0, band, bands - 1 - band)
    return (sweep * columns + torch.where(sweep % 2 == 0, column, columns - 1 - column)).argsort(stable=True)


def tile_order(grid: Grid, reach: Reach | None, block_size: int, device: torch.device) -> Tensor:
    """The model's index of each token, in the new order."""
    grid = _numbers(grid)
    slabs, bands = _cuts(grid, reach and _numbers(reach), operator.index(block_size))
    return _sweep(_places(torch.arange(grid[0] * grid[1] * grid[2], device=device), grid), grid, slabs, bands)


def places_of(coordinates: Tensor) -> Tensor:
    """Numbers the distinct values along the last dimension from 0, so that neighbours are 1 apart in any unit."""
    values, tokens = coordinates.sort(-1)
    ranks = (values.diff(prepend=values[..., :1]) != 0).cumsum(-1)
    return torch.zeros_like(ranks).scatter(-1, tokens, ranks)


def order_by_places(places: Tensor, reach: Reach | None, block_size: int) -> Tensor:
    """`tile_order` for `places (3, tokens)`. Its boxes are near to cubes, or flat if the window is."""
    sizes = places.amax(1) + 1
    depth = 1 if reach is not None and reach[0] == 0 else round(block_size ** (1 / 3))
    slabs = (sizes[0] + depth - 1) // depth
    height = (block_size * slabs / sizes[0]).sqrt()
    return _sweep(places, sizes, slabs, (sizes[1] / height).round().long().clamp(min=1))


def near_blocks(places: Tensor, reach: Reach, block_size: int) -> Tensor:
    """bool `(blocks, blocks)`: the pairs whose bounding boxes come within `reach` of each other.

    `places` is `(3, batch, tokens)`, in the new order. A box holds its block's tokens of the whole batch.
    """
    filler = places[..., -1:].expand(-1, -1, -places.shape[2] % block_size)
    blocks = torch.cat((places, filler), 2).unflatten(2, (-1, block_size))
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    frames, rows, columns = (low[axis, :, None] - high[axis] <= reach[axis] for axis in range(3))
    near = frames & rows & columns
    return near & near.T


def window_blocks(order: Tensor, grid: Grid, reach: Reach, block_size: int) -> Tensor:
    """`near_blocks` for a grid."""
    return near_blocks(_places(order, grid)[:, None], reach, block_size)
