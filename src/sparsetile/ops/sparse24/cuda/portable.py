"""The back end on `mma.sp`."""

import functools

import torch
from torch import Tensor

from sparsetile.ops.sparse24.call import Call
from sparsetile.ops.sparse24.cuda import launch, tuned
from sparsetile.ops.sparse24.cuda.launch import Launch, Store, Variant
from sparsetile.ops.sparse24.cuda.tiling import Shape, Tiling, portable_stage_bytes, portable_tiling, shared_limit
from sparsetile.ops.sparse24.cuda.tiling import portable_tilings as tilings
from sparsetile.runtime import driver
from sparsetile.runtime.kernel import Kernel

_RING_BYTES = 190 * 1024  # Enough in flight to hide the latency of memory.
_MOST_STAGES = 12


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
def kernel(variant: Variant, tiling: Tiling, store: Store, x_down: bool, precise: bool, card: driver.Card) -> Kernel:
    stage_bytes = portable_stage_bytes(tiling, variant.dtype.itemsize, x_down)
    stages = min(_MOST_STAGES, min(_RING_BYTES, shared_limit(card)) // stage_bytes)
    ring = {"THREADS": 256, "STAGES": stages, "SHARED_BYTES": stages * stage_bytes}
    return launch.build_kernel(
        "portable.cu", variant, tiling, **ring, STORE=store, STMATRIX=False, X_DOWN=x_down, PRECISE=precise
    )


@functools.lru_cache(maxsize=4096)
def chosen_tiling(shape: Shape, device: int) -> Tiling:
    card = driver.card(device)
    return tuned.recall("portable", shape, card, tilings(shape, card)) or portable_tiling(shape, card)


def prepare(call: Call, out: Tensor, shape: Shape, tiling: Tiling | None = None) -> Launch:
    """For a call whose x the kernel can read as it lies."""
    device = out.get_device()
    tiling = tiling or chosen_tiling(shape, device)
    store = launch.store_of(call, out, tiling)
    chosen = kernel(launch.variant_of(call), tiling, store, shape.x_down, shape.precise, driver.card(device))
    return Launch(chosen, device, tiling.tiles(shape), launch.sizes_of(call, out, shape))


multiply = functools.partial(launch.multiply, prepare)
