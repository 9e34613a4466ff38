"""The layer's six launches. Their grids follow from shapes alone, so nothing waits for the GPU."""

import torch
from torch import Tensor

from sparsetile.ops.moe.call import ExpertsCall, Projection
from sparsetile.ops.moe.portable import layer_kernels
from sparsetile.ops.moe.portable.tiling import choose_tiling
from sparsetile.ops.moe.smoothquant import quantize
from sparsetile.runtime.triton_launch import launch
from sparsetile.runtime.triton_support import card_of

_SORT_BLOCK, _SUM_WIDTH = 4096, 1024


def _sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The valid slots in order of their experts, and how many each expert has."""
    order, counts = ids.new_empty(ids.numel(), dtype=torch.int32), ids.new_empty(experts, dtype=torch.int32)
    launch(layer_kernels.sort_slots, ids.device, experts, ids, order, counts, ids.numel(), _SORT_BLOCK, warps=16)
    return order, counts


def _project(
    x: Tensor, ids: Tensor, lists: tuple[Tensor, Tensor], projection: Projection, activation: str | None, backend: str
) -> Tensor:
    """Smooth-quant and the grouped product: a row for each slot."""
    weight, scale, smooth = projection
    (experts, channels, inputs), slots = weight.shape, ids.numel()
    q, q_scales = quantize(x, smooth, ids, weight.dtype, backend)
    out = x.new_empty(slots, channels // 2 if activation else channels)
    tiling = choose_tiling(slots / experts, inputs, weight.dtype != torch.int8, card_of(x.device).sm)
    most_tiles = (slots + min(experts, slots) * (tiling.rows - 1)) // tiling.rows
    launch(
        layer_kernels.grouped_product, x.device, most_tiles * -(-channels // tiling.columns),
        q, q_scales, weight, scale, out, *lists, *ids.shape, experts, out.shape[1], inputs, activation,
        tiling.rows, tiling.columns, tiling.depth, warps=tiling.warps, stages=tiling.stages,
    )  # fmt: skip
    return out


def run(call: ExpertsCall) -> Tensor:
    x, ids, experts = call.x, call.ids, len(call.down.weight)
    lists = _sort(ids, experts)
    inner = _project(x, ids, lists, call.gate_up, call.activation, call.backend)
    parts = _project(inner, ids.view(-1, 1), lists, call.down, None, call.backend)  # Each slot is now a token.
    (tokens, hidden), out = x.shape, x.new_empty(x.shape)
    launch(
        layer_kernels.weighted_sum, x.device, tokens * -(-hidden // _SUM_WIDTH),
        parts, ids, call.weights, out, experts, ids.shape[1], hidden, _SUM_WIDTH,
    )  # fmt: skip
    return out
