"""The back end on `mma.sp`. Its choice of a tiling is a pure function of the shape and the GPU."""

import functools
from typing import Any

import torch

from sparsetile.ops.sparse24.call import Call
from sparsetile.ops.sparse24.cuda import launch
from sparsetile.ops.sparse24.cuda.launch import Gemm, Store, Variant
from sparsetile.ops.sparse24.cuda.tiling import FEW_TOKENS, Shape, Tiling, fills, recall, token_class
from sparsetile.ops.sparse24.layout import STEP_BYTES, fragment_bytes
from sparsetile.runtime import driver
from sparsetile.runtime.backends import OtherDevice
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.plan import Plan

_PIPELINE_BYTES = 190 * 1024  # Enough in flight to hide the latency of memory.
_MOST_STAGES = 12


def shared_limit(gpu: driver.Gpu) -> int:
    """The bytes of shared memory that one block may have."""
    kib = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}
    return 1024 * kib.get(gpu.capability, 99)


def widens(fp8: bool, gpu: driver.Gpu) -> bool:
    """Whether the kernel multiplies in fp16. ptxas emulates fp8's `mma.sp` on these GPUs, at a tenth of its speed."""
    return fp8 and 9 <= gpu.capability[0] < 12


def _stage_bytes(tiling: Tiling, item_bytes: int, mn_major: bool, widened: bool) -> int:
    """`STAGE_BYTES` in portable.cu, which pads the 64 lines of an MN-major x to an odd multiple of 32 bytes."""
    padding = 64 * 32 if mn_major and tiling.tokens % 32 == 0 else 0
    weight = tiling.bands * fragment_bytes(item_bytes) // (2 if widened else 1)
    return tiling.splits * (weight + tiling.tokens * STEP_BYTES + padding)


def tilings(shape: Shape, gpu: driver.Gpu) -> list[Tiling]:
    """Every tiling that suits the shape and leaves room for three stages, the largest first."""
    widened = widens(shape.fp8, gpu)
    found = [Tiling(1, bands, token_class(shape.tokens), splits=2) for bands in (2, 1)]
    if shape.tokens > FEW_TOKENS:  # fp8's own instruction needs registers for the results that are about to be folded.
        found = [Tiling(1, 4, 144), Tiling(1, 4, 128)] * (widened or not shape.fp8) + [Tiling(1, 2, 128), *found]
    return [t for t in found if 3 * _stage_bytes(t, shape.item_bytes, shape.mn_major, widened) <= shared_limit(gpu)]


def default_tiling(shape: Shape, gpu: driver.Gpu) -> Tiling:
    """Of the tallest tiles that keep the GPU busy, the one that leaves least of its last wave empty."""
    allowed = tilings(shape, gpu)
    filling = [tiling for tiling in allowed if fills(tiling.tiles(shape), gpu)] or allowed[-1:]
    tallest = [tiling for tiling in filling if (tiling.rows, tiling.splits) == (filling[0].rows, filling[0].splits)]
    return min(tallest, key=lambda tiling: tiling.waves(shape, gpu) * tiling.tokens)


@functools.cache
def kernel(variant: Variant, tiling: Tiling, store: Store, gpu: driver.Gpu) -> Kernel:
    widened = widens(variant.dtype == torch.float8_e4m3fn, gpu)
    stage_bytes = _stage_bytes(tiling, variant.dtype.itemsize, variant.mn_major, widened)
    stages = min(_MOST_STAGES, min(_PIPELINE_BYTES, shared_limit(gpu)) // stage_bytes)
    pipeline = {"THREADS": 256, "STAGES": stages, "SHARED_BYTES": stages * stage_bytes}
    return launch.build_kernel("portable.cu", variant, tiling, **pipeline, STORE=store, STMATRIX=False, WIDENED=widened)


def _choose(tiling: Tiling | None, gemm: Gemm) -> tuple[Kernel, int, Any]:
    shape, gpu = gemm.shape, driver.gpu(gemm.x.get_device())
    tiling = tiling or recall("portable", shape, gpu, tilings(shape, gpu)) or default_tiling(shape, gpu)
    return kernel(gemm.variant, tiling, gemm.store(tiling), gpu), tiling.tiles(shape), {}


def plan(spec: Call, tiling: Tiling | None = None) -> Plan | str:
    if problem := launch.unusable(spec):
        return problem
    gpu, fp8 = driver.gpu(spec.x.get_device()), spec.dtype == torch.float8_e4m3fn
    if gpu.capability < (8, 0):
        return OtherDevice("GPUs older than compute capability 8.0")
    if gpu.capability < (8, 9) and fp8:
        return "fp8 on GPUs older than compute capability 8.9"
    return launch.plan(spec, functools.partial(_choose, tiling), widens(fp8, gpu))
