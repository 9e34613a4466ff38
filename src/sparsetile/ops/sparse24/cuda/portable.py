"""The back end on `mma.sp`."""

import functools

import torch
from torch import Tensor

from sparsetile.ops.sparse24.call import Call
from sparsetile.ops.sparse24.cuda import launch, tuned
from sparsetile.ops.sparse24.cuda.launch import Variant, shape_of
from sparsetile.ops.sparse24.cuda.tiling import Shape, Tiling, portable_tiling, shared_limit
from sparsetile.ops.sparse24.cuda.tiling import portable_tilings as tilings
from sparsetile.runtime import driver
from sparsetile.runtime.kernel import Kernel

_RING_BYTES = 150 * 1024  # Enough in flight to hide the latency of memory.
_MOST_STAGES = 8


def unsupported(call: Call) -> str | None:
    if problem := launch.unusable(call):
        return problem
    capability = driver.card(call.x.get_device()).capability
    if capability < (8, 0):
        return "cards older than compute capability 8.0"
    if capability < (8, 9) and call.dtype == torch.float8_e4m3fn:
        return "fp8 on cards older than compute capability 8.9"
    return None


@functools.cache
def kernel(variant: Variant, tiling: Tiling, precise: bool, card: driver.Card) -> Kernel:
    stage_bytes = tiling.splits * tiling.step_bytes(variant.dtype.itemsize)
    stages = min(_MOST_STAGES, min(_RING_BYTES, shared_limit(card)) // stage_bytes)
    return launch.build_kernel(
        "portable.cu", variant, tiling, THREADS=256, STAGES=stages, SHARED_BYTES=stages * stage_bytes, PRECISE=precise
    )


@functools.lru_cache(maxsize=4096)
def chosen_tiling(shape: Shape, device: int) -> Tiling:
    card = driver.card(device)
    return tuned.recall("portable", shape, card, tilings(shape, card)) or portable_tiling(shape, card)


def multiply(call: Call, out: Tensor, tiling: Tiling | None = None) -> None:
    device, shape, x = out.get_device(), shape_of(call), launch.in_token_lines(call.x)
    tiling = tiling or chosen_tiling(shape, device)
    chosen = kernel(launch.variant_of(call), tiling, shape.precise, driver.card(device))
    chosen.launch(device, tiling.tiles(shape), launch.parameters(call, x, out))
