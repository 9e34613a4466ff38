"""Smooth-quant in CUDA C++: which kernel takes a call, and how it is launched."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetile.runtime import driver
from sparsetile.runtime.compiler import Program
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.plan import Steps

FLOAT_CODES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}

MAX_HIDDEN = 20480
"""A block holds a smooth row and a smoothed token in its registers."""

MAX_CHUNK = 4096
"""The most slots that a block of by_expert.cu searches."""

MANY_TOKENS = 1024
"""Fewer do not repay loading a table, nor sorting with a cluster."""

_NAME = "sparsetile_smoothquant"
_PIPELINE_BYTES = 200 * 1024
_BLOCKS_AN_SM = 4  # Small calls are cut into shorter runs of rows until there are this many.
_LONG_ROW_BYTES = 16 * 1024
_SLICE, _LARGEST_CLUSTER = 1024, 8  # the most columns of a block, and blocks of a row, in slices.cuh
_TABLE_EXPERTS = 56  # whose slices fit a block of by_token.cu
_MOST_SLOTS = 16  # of a token in by_token.cu, whose loop over them is unrolled


def program(source: str, **defines: int) -> Program:
    return Program(Path(__file__).with_name(source), tuple(defines.items()))


class Variant(NamedTuple):
    """What the kernel is compiled for. The numbers of tokens and experts are not among it."""

    hidden: int
    dtype: torch.dtype
    fp8: bool
    wide_ids: bool
    aligned: bool  # whether every row can be read and written 8 values at a time
    topk: int = 1
    sorted: bool = False  # whether q is in the layer's order. The kernel then starts beside the one before it.

    def program(self, source: str, **more: int) -> Program:
        types = {"INPUT": FLOAT_CODES[self.dtype], "FP8": self.fp8, "WIDE_IDS": self.wide_ids}
        layout = {"HIDDEN": self.hidden, "TOPK": self.topk, "ALIGNED": self.aligned, "SORTED": self.sorted}
        return program(source, **types, **layout, **more)


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def _threads(hidden: int, columns: int) -> int:
    """Whole warps, whose threads hold up to `columns` each."""
    return _round_up(-(-hidden // columns), 32)


@functools.cache
def kernel_by_expert(variant: Variant) -> Kernel:
    lean = variant.aligned and variant.dtype != torch.float32 and variant.hidden <= 8192  # Several blocks share an SM.
    threads = _threads(variant.hidden, 56 if lean and variant.hidden > 4096 else 32)
    slack = 0 if variant.aligned else 32  # A row is moved as the whole 16-byte units that it touches.
    stage_bytes = _round_up(variant.hidden * variant.dtype.itemsize + slack, 128)
    stages = 2 if lean else min(4, _PIPELINE_BYTES // stage_bytes)
    pipeline = {"STAGES": stages, "STAGE_BYTES": stage_bytes, "MAX_CHUNK": MAX_CHUNK}
    source = variant.program("by_expert.cu", THREADS=threads, **pipeline, STREAMING=True)
    return Kernel(source, _NAME, threads, stages * stage_bytes + (slack and variant.hidden + slack), variant.sorted)


def goes_by_token(tokens: int, topk: int, experts: int, hidden: int) -> bool:
    """Whether by_token.cu is the kernel to run, and not by_expert.cu."""
    fits = experts <= _TABLE_EXPERTS and hidden <= _LARGEST_CLUSTER * _SLICE
    return fits and tokens >= MANY_TOKENS and 1 < topk <= _MOST_SLOTS


@functools.cache
def kernel_by_token(variant: Variant, experts: int) -> Kernel:
    threads = 512
    sizes = {"THREADS": threads, "RUNS": _SLICE // 128, "MAX_EXPERTS": _TABLE_EXPERTS}
    source = variant.program("by_token.cu", **sizes, STREAMING=variant.aligned)
    return Kernel(source, _NAME, threads, 4 * _SLICE * experts, variant.sorted)


def _rows_by_group(hidden: int) -> int:
    return 4 if hidden <= 768 else 2 if hidden <= 8192 else 1


@functools.cache
def kernel_by_group(variant: Variant) -> Kernel:
    rows = _rows_by_group(variant.hidden)
    threads = _threads(variant.hidden, 24 if rows > 1 else 32)
    source = variant.program("by_group.cu", THREADS=threads, ROWS=rows, STREAMING=False)
    return Kernel(source, _NAME, threads, early=True)


@functools.cache
def _resident_blocks(kernel: Kernel, device: int, size: int) -> int:
    """At least one cluster, since an empty grid would be skipped without an error."""
    return driver.gpu(device).sm_count if size == 1 else size * max(1, kernel.resident_clusters(device, size))


def chunk_size(slots: int, experts: int, sms: int, row_bytes: int) -> int:
    """How many consecutive slots a block searches for its expert.

    Short chunks keep their tokens in L2. Long rows leave an SM too few blocks to hide the start of each.
    """
    most = 8 if row_bytes < _LONG_ROW_BYTES else 16  # rows that a block expects, if routing is even
    rows = max(1, min(most, slots // (sms * _BLOCKS_AN_SM)))
    return min(rows * experts, MAX_CHUNK)


def launch(
    steps: Steps, x: Tensor, smooth: Tensor, ids: Tensor, q: Tensor, scales: Tensor, places: Tensor | None = None
) -> None:
    """`places`, which the launch before this one writes, gives each slot its row of q."""
    device, (tokens, topk), (experts, hidden) = x.get_device(), ids.shape, smooth.shape
    x_stride = x.stride(0) * x.element_size()
    chunk = chunk_size(tokens * topk, experts, driver.gpu(device).sm_count, hidden * x.element_size())
    ragged = (x.data_ptr() | x_stride | smooth.data_ptr()) % 16 or (q.data_ptr() | q.stride(0) | hidden) % 8
    fp8, wide_ids = q.dtype != torch.int8, ids.dtype == torch.int64
    variant = Variant(hidden, x.dtype, fp8, wide_ids, not ragged, topk, places is not None)
    if goes_by_token(tokens, topk, experts, hidden):
        kernel = kernel_by_token(variant, experts)
        blocks = _resident_blocks(kernel, device, -(-hidden // _SLICE))
    else:
        kernel, blocks = kernel_by_expert(variant), -(-tokens * topk // chunk) * experts
    tensors = {"x": x, "smooth": smooth, "ids": ids, "places": places, "q": q, "scales": scales}
    sizes = {"tokens": tokens, "experts": experts, "chunk": chunk}
    steps.launch(kernel, blocks, {**tensors, **sizes, "x_stride": x_stride, "q_stride": q.stride(0)})


def launch_by_group(steps: Steps, x: Tensor, smooth: Tensor, groups: Tensor, q: Tensor, scales: Tensor) -> None:
    """For an x that is in the layer's order. All tensors are contiguous and aligned."""
    rows, hidden = x.shape
    kernel = kernel_by_group(Variant(hidden, x.dtype, q.dtype != torch.int8, wide_ids=False, aligned=True))
    tensors = {"x": x, "smooth": smooth, "ids": groups, "places": None, "q": q, "scales": scales}
    sizes = {"x_stride": hidden * x.element_size(), "q_stride": hidden, "tokens": 0, "experts": 0, "chunk": 0}
    steps.launch(kernel, rows // _rows_by_group(hidden), tensors | sizes)
