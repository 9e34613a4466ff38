"""Smooth-quant and the layer in Triton, for sm80 and later. This module imports without Triton."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.moe import torch as torch_backend
from sparsetile.ops.moe.call import ExpertsCall, Projection, QuantCall
from sparsetile.runtime.plan import Plan, Steps, eagerly
from sparsetile.runtime.triton_support import gpu_of, unsupported_tensor

Smoothquant = Callable[[Steps, Any, Any, Any, Any, Any], None]
"""Launches a kernel on x, smooth, ids, q and scales. The columns of x and q are adjacent, and the rest contiguous."""

_MAX_INT8_TERMS = 2**31 // 128**2 - 1
_SORT_BLOCK, _SUM_WIDTH = 4096, 1024
_FOLD = 256  # fp8 terms. docs/design/gemm-kernels.md derives it.


class GroupedGemm(NamedTuple):
    """`out[slot]` is that slot's row of q times its expert's weight. All tensors are contiguous."""

    q: Any
    q_scales: Any
    weight: Any
    weight_scales: Any
    out: Any
    order: Any
    counts: Any
    tokens: int
    topk: int
    activation: str | None  # With one, the weight has a gate and an up half.

    def most_tiles(self, rows: int, columns: int) -> int:
        """Under any routing."""
        (experts, channels, _), slots = self.weight.shape, self.tokens * self.topk
        return int((slots + min(experts, slots) * (rows - 1)) // rows * -(-channels // columns))


class Tiling(NamedTuple):
    rows: int
    columns: int  # rows of the weight; a gated GEMM writes half as many columns
    depth: int
    warps: int
    stages: int


_RAGGED = Tiling(64, 64, 32, 4, 1)  # Rows that are not aligned are read byte by byte, through registers.
_FEW_ROWS = Tiling(64, 128, 128, 4, 4)
_SHARING = Tiling(128, 128, 128, 8, 3)  # Two fit on an SM, so one's start and end hide behind the other.
_FP8 = Tiling(128, 128, 128, 8, 5)  # The totals leave registers for only one on an SM.


def choose_tiling(rows_an_expert: float, inputs: int, fp8: bool, capability: int) -> Tiling:
    """With few rows the time is that of reading the weights once, so one tile should take all of an expert's rows."""
    if inputs % 16:
        return _RAGGED
    if rows_an_expert <= 40:
        return _FEW_ROWS if capability == 90 else _FEW_ROWS._replace(rows=32)
    return _FP8 if fp8 and capability == 90 else _SHARING


def _with_adjacent_columns(steps: Steps, x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else steps.copy(x)


def plan_around(launch: Smoothquant, spec: QuantCall) -> Plan:
    """`moe_smoothquant` on either back end's kernel, with copies for the layouts that the kernels cannot take."""
    if not (spec.ids.numel() and spec.smooth.numel()):  # There is nothing to compute.
        return eagerly(torch_backend.smoothquant, spec)
    steps, rows, hidden = Steps(spec), spec.ids.numel(), spec.x.shape[1]
    smooth = steps.contiguous(spec.smooth).seen_as((spec.experts(), hidden))
    q = spec.q if spec.q is not None and spec.q.stride(1) == 1 else steps.empty((rows, hidden), spec.dtype)
    scales = (
        spec.scales if spec.scales is not None and spec.scales.stride(0) == 1 else steps.empty((rows,), torch.float32)
    )
    launch(steps, _with_adjacent_columns(steps, spec.x), smooth, steps.contiguous(spec.ids), q, scales)
    if spec.q is None:
        return steps.returning(q, scales)
    for target, written in ((spec.q, q), (spec.scales, scales)):
        if written is not target:
            steps.do(Tensor.copy_, target, written)
    return steps.returning()


def _launch_smoothquant(*arguments: Any) -> None:
    from sparsetile.ops.moe.portable import smoothquant

    smoothquant.launch(*arguments)


def plan_smoothquant(spec: QuantCall) -> Plan | str:
    return unsupported_tensor(spec.x, spec.backend) or plan_around(_launch_smoothquant, spec)


def _unsupported_experts(spec: ExpertsCall) -> str | None:
    if feature := unsupported_tensor(spec.x, spec.backend):
        return feature
    weight = spec.down_weight
    if weight.dtype != torch.int8:
        return "fp8 GEMMs on GPUs before sm89" if gpu_of(weight.device).sm < 89 else None
    return f"int8 sums of more than {_MAX_INT8_TERMS} terms" if max(weight.shape[1:]) > _MAX_INT8_TERMS else None


def _launch_gemm(steps: Steps, gemm: GroupedGemm) -> None:
    from sparsetile.ops.moe.portable.layer_kernels import sparsetile_grouped_gemm
    from sparsetile.runtime.triton_launch import TritonKernel

    (experts, _, inputs), (slots, outputs), fp8 = gemm.weight.shape, gemm.out.shape, gemm.weight.dtype != torch.int8
    tiling = choose_tiling(slots / experts, inputs, fp8, gpu_of(steps.device).sm)
    fold = _FOLD if fp8 and inputs > _FOLD else None
    steps.launch(
        TritonKernel(sparsetile_grouped_gemm, tiling.warps, tiling.stages),
        gemm.most_tiles(tiling.rows, tiling.columns),
        (*gemm[:-1], experts, outputs, inputs, gemm.activation, tiling.rows, tiling.columns, tiling.depth, fold),
    )


def plan_experts(spec: ExpertsCall, smoothquant: Smoothquant = _launch_smoothquant) -> Plan | str:
    """Six launches. Their grids follow from shapes alone, so nothing waits for the GPU."""
    if feature := _unsupported_experts(spec):
        return feature
    steps, slots, (experts, hidden, intermediate) = Steps(spec), spec.ids.numel(), spec.down_weight.shape
    if not slots:
        return steps.returning(steps.full(spec.x.shape, 0, spec.x.dtype))
    from sparsetile.ops.moe.portable import layer_kernels as kernels
    from sparsetile.runtime.triton_launch import TritonKernel

    x, ids, weights = _with_adjacent_columns(steps, spec.x), steps.contiguous(spec.ids), steps.contiguous(spec.weights)
    gate_up, down = (Projection(*map(steps.contiguous, tensors)) for tensors in spec.projections())
    dtype = down.weight.dtype
    order, counts = steps.empty((slots,), torch.int32), steps.empty((experts,), torch.int32)
    inner, parts = steps.empty((slots, intermediate), x.dtype), steps.empty((slots, hidden), x.dtype)
    scales, out = steps.empty((slots,), torch.float32), steps.empty(x.shape, x.dtype)

    def project(x: Tensor, ids: Tensor, q: Tensor, projection: Projection, activation: str | None, to: Tensor) -> None:
        """Smooth-quant and the grouped GEMM, which writes a row for each slot."""
        weight, scale, smooth = projection
        smoothquant(steps, x, smooth, ids, q, scales)
        _launch_gemm(
            steps, GroupedGemm(q, scales, weight, scale, to, order, counts, ids.shape[0], ids.shape[1], activation)
        )

    steps.launch(
        TritonKernel(kernels.sparsetile_sort_slots, warps=16), experts, (ids, order, counts, slots, _SORT_BLOCK)
    )
    project(x, ids, parts.seen_as(dtype=dtype), gate_up, spec.activation, inner)  # The memory of `parts` is still free.
    project(
        inner, ids.seen_as((slots, 1)), steps.empty(inner.shape, dtype), down, None, parts
    )  # A slot is now a token.
    steps.launch(
        TritonKernel(kernels.sparsetile_weighted_sum),
        x.shape[0] * -(-hidden // _SUM_WIDTH),
        (parts, ids, weights, out, experts, ids.shape[1], hidden, _SUM_WIDTH),
    )
    return steps.returning(out)
