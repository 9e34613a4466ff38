"""The layer in CUDA C++. Its six kernels keep their rows in the order that sorted.cuh describes."""

import functools

import torch
from torch import Tensor

from sparsetile.ops.moe.call import ExpertsCall, Projection
from sparsetile.ops.moe.hopper import smoothquant
from sparsetile.ops.moe.hopper.smoothquant import FLOAT_CODES, MANY_TOKENS, program
from sparsetile.runtime import driver
from sparsetile.runtime.form import ALIGNMENT
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.numerics import ACTIVATION_CODES
from sparsetile.runtime.plan import Plan, Steps
from sparsetile.runtime.tensor_map import TensorMap, TensorMapLayout

_GROUP = 16  # as in sorted.cuh
_ROWS, _CHANNELS, _DEPTH = 128, 256, 128  # of a tile and a step, as in grouped_gemm.cu
_GEMM_THREADS, _GEMM_SHARED_BYTES = 384, 227 * 1024
_HEAD, _PERIOD = 6, 4  # steps before the main loop and in it, as in grouped_gemm.cu
_MOST_TILES = 2**30
_SORT_THREADS, _SORT_CLUSTER = 1024, 8
_SUM_THREADS = 128


def takes(spec: ExpertsCall) -> bool:
    """Whether TMA can read the layer, and the sort has a thread for each expert."""
    experts, hidden, intermediate = spec.down_weight.shape
    addresses = [tensor.data_ptr() for tensor in (spec.gate_up_weight, spec.down_weight, spec.down_smooth)]
    aligned = not any(value % ALIGNMENT for value in (hidden, intermediate, *addresses))
    tiles = _most_tiles(spec.ids.numel(), experts, max(hidden, 2 * intermediate))
    return aligned and experts <= _SORT_THREADS and 0 < tiles <= _MOST_TILES


def _most_units(slots: int, experts: int, rows: int) -> int:
    """How many units of `rows` rows the experts' slots fill, under the worst routing."""
    return (slots + min(experts, slots) * (rows - 1)) // rows


def _most_tiles(slots: int, experts: int, channels: int) -> int:
    return _most_units(slots, experts, _ROWS) * -(-channels // _CHANNELS)


@functools.cache
def sort_kernel(wide_ids: bool, blocks: int) -> Kernel:
    source = program("sort_slots.cu", WIDE_IDS=wide_ids, THREADS=_SORT_THREADS, BLOCKS=blocks)
    return Kernel(source, "sparsetile_sort_slots", _SORT_THREADS)


@functools.cache
def gemm_kernel(inputs: int, fp8: bool, activation: str | None, out_dtype: torch.dtype) -> Kernel:
    steps = -(-inputs // _DEPTH)
    source = program(
        "grouped_gemm.cu",
        FP8=fp8,
        STEPS=min(steps, _HEAD + (steps - _HEAD - 1) % _PERIOD + 1),
        OUTPUT=FLOAT_CODES[out_dtype],
        ACTIVATION=ACTIVATION_CODES[activation],
        SHARED_BYTES=_GEMM_SHARED_BYTES,
    )
    return Kernel(source, "sparsetile_grouped_gemm", _GEMM_THREADS, _GEMM_SHARED_BYTES, early=True)


@functools.cache
def sum_kernel(hidden: int, topk: int, dtype: torch.dtype, weights_dtype: torch.dtype) -> Kernel:
    types = {"OUTPUT": FLOAT_CODES[dtype], "WEIGHTS": FLOAT_CODES[weights_dtype]}
    source = program("weighted_sum.cu", HIDDEN=hidden, TOPK=topk, THREADS=_SUM_THREADS, **types)
    return Kernel(source, "sparsetile_weighted_sum", _SUM_THREADS, early=True)


@functools.lru_cache(256)
def _layout(rows: int, columns: int, element_bytes: int, box_rows: int) -> TensorMapLayout:
    return TensorMapLayout(
        (columns, rows), (columns * element_bytes,), (_DEPTH // element_bytes, box_rows), element_bytes
    )


def _tensor_map(matrix: Tensor, box_rows: int) -> TensorMap:
    columns = matrix.shape[-1]
    return TensorMap(matrix, _layout(matrix.numel() // columns, columns, matrix.element_size(), box_rows))


def plan(spec: ExpertsCall) -> Plan:
    """The grids follow from shapes alone, so nothing waits for the GPU."""
    steps, (experts, hidden, intermediate), (tokens, topk) = Steps(spec), spec.down_weight.shape, spec.ids.shape
    x = spec.x if spec.x.stride(1) == 1 else steps.copy(spec.x)
    ids, weights = steps.contiguous(spec.ids), steps.contiguous(spec.weights)
    gate_up, down = (Projection(*map(steps.contiguous, tensors)) for tensors in spec.projections())
    slots, dtype = tokens * topk, down.weight.dtype
    most_groups, fp8 = _most_units(slots, experts, _GROUP), dtype != torch.int8
    rows = _GROUP * most_groups
    places, counts, groups = (steps.empty((size,), torch.int32) for size in (slots, experts + 2, 2 * most_groups))
    inner, parts = steps.empty((rows, intermediate), x.dtype), steps.empty((rows, hidden), x.dtype)
    scales, out = steps.empty((rows,), torch.float32), steps.empty(x.shape, x.dtype)

    def multiply(q: Tensor, projection: Projection, activation: str | None, to: Tensor) -> None:
        weight = projection.weight
        maps = {
            "q_map": _tensor_map(q, _ROWS // 2),
            "weight_map": _tensor_map(weight, _CHANNELS // 2),
            "out_map": _tensor_map(to, _GROUP),
        }
        tensors = {"q_scales": scales, "weight_scales": projection.scale, "counts": counts, "out": to}
        steps.launch(
            gemm_kernel(q.shape[1], fp8, activation, to.dtype),
            min(_most_tiles(slots, experts, weight.shape[1]), driver.gpu(x.get_device()).sm_count),
            {**maps, **tensors, "experts": experts, "outputs": to.shape[1], "steps": -(-q.shape[1] // _DEPTH)},
        )

    sorters = _SORT_CLUSTER if tokens >= MANY_TOKENS else 1
    routing = {"ids": ids, "places": places, "counts": counts, "groups": groups}
    sizes = {"slots": slots, "experts": experts, "most_groups": most_groups}
    steps.launch(sort_kernel(ids.dtype == torch.int64, sorters), sorters, routing | sizes)

    q = parts.seen_as(dtype=dtype)  # The memory of `parts` is still free.
    smoothquant.launch(steps, x, gate_up.smooth, ids, q, scales, places)
    multiply(q, gate_up, spec.activation, inner)

    q = steps.empty(inner.shape, dtype)
    smoothquant.launch_by_group(steps, inner, down.smooth, groups, q, scales)
    multiply(q, down, None, parts)

    steps.launch(
        sum_kernel(hidden, topk, x.dtype, weights.dtype),
        -(-x.numel() * x.element_size() // (ALIGNMENT * _SUM_THREADS)),
        {"parts": parts, "places": places, "weights": weights, "out": out, "tokens": tokens},
    )
    return steps.returning(out)
