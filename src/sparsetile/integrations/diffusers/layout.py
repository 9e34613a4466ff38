"""The hooks that work out each forward pass's token order and window, on the device and without waiting for it."""

import math
from typing import Any

import torch
from torch import Tensor

from sparsetile.integrations.diffusers import tiles
from sparsetile.integrations.diffusers.processor import Layout


class LayoutHooks:
    def __init__(self, reach: tiles.Reach | None, block_size: int, dense_above: float | None) -> None:
        self.reach, self.block_size, self.dense_above = reach, block_size, dense_above
        self._is_sparse: Tensor | None = None  # of the pass whose timestep has yet to be seen

    def after_rope(self, rope: Any, arguments: tuple[Tensor], rotary: tuple[Tensor, Tensor]) -> Layout:
        (cos, sin), sizes, patch = rotary, arguments[0].shape[2:], rope.patch_size
        grid = sizes[0] // patch[0], sizes[1] // patch[1], sizes[2] // patch[2]
        if cos.shape[1] != math.prod(grid):
            raise ValueError(
                f"sparse_attention needs all {math.prod(grid)} tokens of the video in one process, got {cos.shape[1]}; "
                "it does not combine with diffusers' context parallelism"
            )
        order = tiles.tile_order(grid, self.reach, self.block_size, cos.device)
        if self.reach is None:
            blocks = (len(order) + self.block_size - 1) // self.block_size
            always = order.new_zeros(blocks, blocks, dtype=torch.bool)
        else:
            always = tiles.window_blocks(order, grid, self.reach, self.block_size)
        is_sparse = always.new_ones(())
        if self.dense_above is not None:
            self._is_sparse = is_sparse
        cos, sin = (x[..., 0::2].index_select(1, order) for x in (cos, sin))
        return cos, sin, order, order.argsort(), always[None, None], is_sparse

    def before_time_embedding(self, _: Any, arguments: tuple[Tensor, ...]) -> None:
        """It runs between `rope` and the layers. peft would go around a hook on the transformer itself."""
        if self._is_sparse is not None and self.dense_above is not None:
            self._is_sparse.copy_(arguments[0].max() <= self.dense_above)
            self._is_sparse = None
