"""The back end for the H100 and H200: smooth-quant and the grouped GEMM in CUDA C++. The rest is portable's."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.moe import portable
from sparsetile.ops.moe.call import ExpertsCall, QuantCall
from sparsetile.ops.moe.hopper.grouped_gemm import FLOAT_CODES, launch_gemm
from sparsetile.runtime import compiler, driver
from sparsetile.runtime.compiler import Program
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.plan import Plan, Steps

MAX_HIDDEN = 20480
"""A block holds a smooth row and a smoothed token in its registers."""

_MAX_CHUNK = 4096
_MAX_BLOCKS = 2**31 - 1
_PIPELINE_BYTES = 200 * 1024
_BLOCKS_AN_SM = 4  # Small calls are cut into shorter runs of rows until there are this many.
_TABLE_BYTES = 224 * 1024
_LARGEST_CLUSTER = 8
_MOST_SLOTS = 32  # of a token in by_token.cu, where each lane holds one id
_TOKENS_FOR_A_TABLE = 1024  # Fewer do not repay loading it.


class Tuning(NamedTuple):
    # by_expert.cu
    columns: int = 32  # that a thread holds; a multiple of 8
    stages: int = 4  # rows of x in flight in a block
    rows: int = 16  # that a block expects, if tokens are spread evenly over the experts
    streaming: bool = True  # whether q leaves L2 first, so that x stays for its other experts
    # by_token.cu
    warps: int = 16
    streaming_by_token: bool = False


DEFAULT = Tuning()


class Variant(NamedTuple):
    """What the kernel is compiled for. The numbers of tokens, slots and experts are not among it."""

    hidden: int
    dtype: torch.dtype
    fp8: bool
    wide_ids: bool
    aligned: bool  # whether every row can be read and written 8 values at a time

    def program(self, source: str, **more: int) -> Program:
        defines = {"HIDDEN": self.hidden, "INPUT": FLOAT_CODES[self.dtype], "FP8": self.fp8, "WIDE_IDS": self.wide_ids}
        return Program(Path(__file__).with_name(source), tuple((defines | {"ALIGNED": self.aligned} | more).items()))


def _unsupported(x: Tensor, width: int, slots: int, experts: int) -> str | None:
    if place := driver.off_hopper(x):
        return place
    if width > MAX_HIDDEN:
        return f"hidden sizes above {MAX_HIDDEN}"
    if (slots // _MAX_CHUNK + 1) * experts > _MAX_BLOCKS:
        return "2**31 or more blocks (experts x slots / 4096)"
    problem = compiler.unavailable()
    return problem and f"this installation: {problem}"


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


@functools.cache
def kernel_by_expert(variant: Variant, tuning: Tuning = DEFAULT) -> Kernel:
    threads = _round_up(-(-variant.hidden // tuning.columns), 32)
    slack = 0 if variant.aligned else 32  # A row is moved as the whole 16-byte units that it touches.
    stage_bytes = _round_up(variant.hidden * variant.dtype.itemsize + slack, 128)
    stages = min(tuning.stages, _PIPELINE_BYTES // stage_bytes)
    pipeline = {"STAGES": stages, "STAGE_BYTES": stage_bytes, "MAX_CHUNK": _MAX_CHUNK}
    program = variant.program("by_expert.cu", THREADS=threads, **pipeline, STREAMING=tuning.streaming)
    return Kernel(program, "sparsetile_smoothquant", threads, stages * stage_bytes + (slack and variant.hidden + slack))


def table_slice(tokens: int, topk: int, experts: int, hidden: int) -> int:
    """The columns that a block of by_token.cu keeps, or 0 where by_expert.cu is the kernel to run."""
    if tokens < _TOKENS_FOR_A_TABLE or not 1 < topk <= _MOST_SLOTS:
        return 0
    fitting = (n for n in (1024, 512) if 4 * n * experts <= _TABLE_BYTES and hidden <= _LARGEST_CLUSTER * n)
    return next(fitting, 0)


@functools.cache
def kernel_by_token(variant: Variant, columns: int, experts: int, tuning: Tuning = DEFAULT) -> Kernel:
    threads = 32 * tuning.warps
    program = variant.program("by_token.cu", THREADS=threads, RUNS=columns // 128, STREAMING=tuning.streaming_by_token)
    return Kernel(program, "sparsetile_smoothquant", threads, 4 * columns * experts)


@functools.cache
def _resident_blocks(kernel: Kernel, device: int, size: int) -> int:
    return driver.gpu(device).sm_count if size == 1 else size * kernel.resident_clusters(device, size)


def chunk_size(slots: int, experts: int, sms: int, rows: int) -> int:
    """How many consecutive slots a block searches for its expert."""
    rows = max(1, min(rows, slots // (sms * _BLOCKS_AN_SM)))
    return min(rows * experts, _MAX_CHUNK)


def _launch(steps: Steps, x: Tensor, smooth: Tensor, ids: Tensor, q: Tensor, scales: Tensor) -> None:
    device, (tokens, topk), (experts, hidden) = x.get_device(), ids.shape, smooth.shape
    x_stride = x.stride(0) * x.element_size()
    chunk = chunk_size(tokens * topk, experts, driver.gpu(device).sm_count, DEFAULT.rows)
    ragged = (x.data_ptr() | x_stride | smooth.data_ptr()) % 16 or (q.data_ptr() | q.stride(0) | hidden) % 8
    variant = Variant(hidden, x.dtype, q.dtype != torch.int8, ids.dtype == torch.int64, not ragged)
    if columns := table_slice(tokens, topk, experts, hidden):
        kernel = kernel_by_token(variant, columns, experts)
        blocks = _resident_blocks(kernel, device, -(-hidden // columns))
    else:
        kernel, blocks = kernel_by_expert(variant), -(-tokens * topk // chunk) * experts
    tensors = {"x": x, "smooth": smooth, "ids": ids, "q": q, "scales": scales}
    sizes = {"tokens": tokens, "topk": topk, "experts": experts, "chunk": chunk}
    steps.launch(kernel, blocks, {**tensors, **sizes, "x_stride": x_stride, "q_stride": q.stride(0)})


def plan_smoothquant(spec: QuantCall) -> Plan | str:
    refusal = _unsupported(spec.x, spec.x.shape[1], spec.ids.numel(), spec.experts())
    return refusal or portable.plan_around(_launch, spec)


def plan_experts(spec: ExpertsCall) -> Plan | str:
    experts, hidden, intermediate = spec.down_weight.shape
    refusal = _unsupported(spec.x, max(hidden, intermediate), spec.ids.numel(), experts)
    return refusal or portable.plan_experts(spec, _launch, launch_gemm)
