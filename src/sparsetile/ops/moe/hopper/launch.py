"""Chooses the smooth-quant kernel's shape, and launches it."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from sparsetile.runtime import compiler, driver
from sparsetile.runtime.compiler import Program
from sparsetile.runtime.kernel import Kernel

from ..call import QuantCall

MAX_HIDDEN = 20480
"""A block holds a smooth row and a product in its registers."""

_INPUTS = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}
_MAX_CHUNK = 4096
_MAX_BLOCKS = 2**31 - 1
_RING_BYTES = 200 * 1024
_BLOCKS_A_MULTIPROCESSOR = 4  # Small calls are cut into shorter runs of rows until there are this many.


class Tuning(NamedTuple):
    columns: int = 32  # that a thread holds; a multiple of 8
    stages: int = 4  # rows of x in flight in a block
    rows: int = 16  # that a block expects, if tokens are spread evenly over the experts
    streaming: bool = True  # whether q leaves L2 first, so that x stays for its other experts


DEFAULT = Tuning()


class Variant(NamedTuple):
    """What the kernel is compiled for. The numbers of tokens, slots and experts are not among it."""

    hidden: int
    dtype: torch.dtype
    fp8: bool
    wide_ids: bool
    aligned: bool  # whether every row can be read and written 8 values at a time


def unsupported(call: QuantCall) -> str | None:
    x = call.x
    if place := driver.off_hopper(x):
        return place
    if x.shape[1] > MAX_HIDDEN:
        return f"hidden sizes above {MAX_HIDDEN}"
    if (call.ids.numel() // _MAX_CHUNK + 1) * call.smooth.shape[0] > _MAX_BLOCKS:
        return "2**31 or more blocks (experts x slots / 4096)"
    problem = compiler.unavailable()
    return problem and f"this installation: {problem}"


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


@functools.cache
def kernel_for(variant: Variant, tuning: Tuning = DEFAULT) -> Kernel:
    threads = _round_up(-(-variant.hidden // tuning.columns), 32)
    slack = 0 if variant.aligned else 32  # A row is moved as the whole 16-byte units that it touches.
    stage_bytes = _round_up(variant.hidden * variant.dtype.itemsize + slack, 128)
    stages = min(tuning.stages, _RING_BYTES // stage_bytes)
    defines = {
        "HIDDEN": variant.hidden,
        "INPUT": _INPUTS[variant.dtype],
        "FP8": variant.fp8,
        "WIDE_IDS": variant.wide_ids,
        "ALIGNED": variant.aligned,
        "THREADS": threads,
        "STAGES": stages,
        "STAGE_BYTES": stage_bytes,
        "MAX_CHUNK": _MAX_CHUNK,
        "STREAMING": tuning.streaming,
    }
    program = Program(Path(__file__).with_name("smoothquant.cu"), tuple(defines.items()))
    return Kernel(program, "smoothquant", threads, stages * stage_bytes + (slack and variant.hidden + slack))


def chunk_size(slots: int, experts: int, multiprocessors: int, rows: int) -> int:
    """How many consecutive slots a block searches for its expert."""
    rows = max(1, min(rows, slots // (multiprocessors * _BLOCKS_A_MULTIPROCESSOR)))
    return min(rows * experts, _MAX_CHUNK)


def smoothquant(call: QuantCall, tuning: Tuning = DEFAULT) -> None:
    x, smooth, ids, q, scales, _ = call
    device, (tokens, topk), (experts, hidden) = x.get_device(), ids.shape, smooth.shape
    values = {
        "x": x.data_ptr(),
        "smooth": smooth.data_ptr(),
        "ids": ids.data_ptr(),
        "q": q.data_ptr(),
        "scales": scales.data_ptr(),
        "x_stride": x.stride(0) * x.element_size(),
        "q_stride": q.stride(0),
        "tokens": tokens,
        "topk": topk,
        "experts": experts,
        "chunk": chunk_size(tokens * topk, experts, driver.card(device).multiprocessors, tuning.rows),
    }
    ragged = (values["x"] | values["x_stride"] | values["smooth"]) % 16 or (values["q"] | q.stride(0) | hidden) % 8
    variant = Variant(hidden, x.dtype, q.dtype != torch.int8, ids.dtype == torch.int64, not ragged)
    kernel_for(variant, tuning).launch(device, -(-tokens * topk // values["chunk"]) * experts, values)
