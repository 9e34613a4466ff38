import itertools
import math

import pytest
import torch

from sparsetile.integrations.diffusers.tiles import tile_order, window_blocks

CPU = torch.device("cpu")


def places(grid):
    return torch.tensor(list(itertools.product(*map(range, grid))))


@pytest.mark.parametrize("grid", [(1, 1, 1), (1, 9, 40), (7, 1, 3), (4, 8, 8), (5, 11, 13), (40, 3, 1)])
@pytest.mark.parametrize("reach", [(0, 0, 0), (1, 2, 3), (99, 1, 0), (0, 99, 99)])
@pytest.mark.parametrize("block", [16, 64])
def test_blocks_are_kept_where_their_boxes_are_near_and_cover_the_window(grid, reach, block):
    order = tile_order(grid, reach, block, CPU)
    assert sorted(order.tolist()) == list(range(math.prod(grid)))
    keep, ordered, reach_of = window_blocks(order, grid, reach, block), places(grid)[order], torch.tensor(reach)
    in_window = ((ordered[:, None] - ordered).abs() <= reach_of).all(-1)
    block_of = torch.arange(len(order)) // block
    assert keep[block_of[:, None], block_of][in_window].all()
    for (row, a), (column, b) in itertools.product(enumerate(ordered.split(block)), repeat=2):
        gap = torch.maximum(a.amin(0) - b.amax(0), b.amin(0) - a.amax(0))
        assert keep[row, column] == (gap <= reach_of).all()


@pytest.mark.parametrize("grid", [(21, 30, 52), (21, 45, 80)], ids=["480p", "720p"])
@pytest.mark.parametrize("reach", [(2, 4, 4), (4, 8, 8), (99, 3, 3)])
def test_tiles_keep_far_fewer_blocks_than_the_models_order(grid, reach):
    orders = torch.arange(math.prod(grid)), tile_order(grid, reach, 128, CPU)
    by_rows, tiled = (window_blocks(order, grid, reach, 128).float().mean() for order in orders)
    gaps = [(torch.arange(size)[:, None] - torch.arange(size)).abs() for size in grid]
    exact = math.prod((gap <= distance).float().mean() for gap, distance in zip(gaps, reach, strict=True))
    print(f"{grid} {reach}: {exact:.1%} in the window, {by_rows:.1%} in Wan's order, {tiled:.1%} in tiles")
    assert exact < tiled < 0.6 * by_rows


def test_blocks_for_selection_are_compact():
    grid = (21, 30, 52)
    boxes = [block.amax(0) - block.amin(0) + 1 for block in places(grid)[tile_order(grid, None, 128, CPU)].split(128)]
    assert torch.stack(boxes).max() <= 12
