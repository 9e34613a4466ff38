"""Launches the kernels: pool if the estimator does, then score and choose for each band."""

import math

import torch
from torch import Tensor

from sparsetile.ops.attention.portable.launch import LOG2_E, alignment, make_spec, view
from sparsetile.ops.attention.portable.problem import Side
from sparsetile.ops.attention.portable.tiling import Tiling
from sparsetile.ops.attention.selection.call import SelectionCall
from sparsetile.ops.attention.selection.portable.choose_kernel import choose_blocks
from sparsetile.ops.attention.selection.portable.plan import bands, make_plan
from sparsetile.ops.attention.selection.portable.pool_kernel import pool_blocks
from sparsetile.ops.attention.selection.portable.score_kernel import score_groups
from sparsetile.ops.attention.selection.portable.work import Work
from sparsetile.runtime.triton_launch import conceal, launch
from sparsetile.runtime.triton_support import card_of


def select(call: SelectionCall, keep: Tensor) -> None:
    q, k, precision, scale, device = call.q, call.k, call.precision, call.scale * LOG2_E, call.q.device
    queries = Side(call.cu_seqlens_q, conceal(call.longest_q, q.shape[-3]))
    keys = Side(call.cu_seqlens_k, conceal(call.longest_k, k.shape[-3]))
    if call.method == "pooled":
        q = _means(q, queries, call.batch, call.longest_q, call.block_q, call.lag)
        k = _means(k, keys, call.batch, call.longest_k, call.block_k, 0)
        precision = "ieee"
    else:
        scale /= call.stride
    align, (heads, dim) = alignment(q, k), q.shape[-2:]
    streamed = q.itemsize == 2 and align == 8 and all(x.stride(-1) == 1 and x.data_ptr() % 16 == 0 for x in (q, k))
    plan = make_plan(call, card_of(device).sm, streamed)
    (tiling, geometry), all_bands = plan, list(bands(call, plan))
    spec = make_spec((dim, dim), tiling, (0, 0), align, precision)
    space = q.new_empty(max(map(plan.values, all_bands)), dtype=torch.float32)
    fillers = None if geometry.pooled else k.new_empty((all_bands[0].planes, spec.width))
    for band in all_bands:
        work = Work(queries, keys, conceal(heads, heads // k.shape[-2]), conceal(*band), space)
        tiles = band.planes * math.ceil(plan.groups(band) / tiling.own) * band.key_tiles
        launch(
            score_groups, device, tiles, view(q, align), view(k, align), fillers, work, scale, geometry, spec,
            warps=tiling.warps, stages=tiling.stages,
        )  # fmt: skip
        launch(
            choose_blocks, device, band.planes * band.rows, work, keep, call.top_ps, call.top_p,
            conceal(*keep.shape[2:], call.top_k), geometry, spec, warps=1,
        )  # fmt: skip


def _means(tokens: Tensor, side: Side, batch: int, longest: int, block: int, lag: int) -> Tensor:
    """fp32 `(B, blocks, heads, D)`, for blocks that begin `lag` tokens early."""
    (heads, dim), blocks, align = tokens.shape[-2:], math.ceil(longest / block), alignment(tokens)
    means = tokens.new_empty((batch, blocks, heads, dim), dtype=torch.float32)
    spec = make_spec((dim, dim), Tiling(block, min(block, 32 if dim <= 128 else 16), 4, 1), (0, 0), align, "ieee")
    programs = batch * blocks * heads
    launch(pool_blocks, tokens.device, programs, view(tokens, align), side, means, conceal(blocks, heads), lag, spec)
    return means
