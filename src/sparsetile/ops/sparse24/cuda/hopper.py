"""The back end on `wgmma.sp`."""

import functools

from torch import Tensor

from sparsetile.ops.sparse24.call import Call
from sparsetile.ops.sparse24.cuda import launch, tuned
from sparsetile.ops.sparse24.cuda.launch import Launch, Store, Variant
from sparsetile.ops.sparse24.cuda.tiling import FEW_TOKENS, Shape, Tiling, hopper_tiling, hopper_tilings
from sparsetile.runtime import driver
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.tensor_map import TensorMapLayout

_WHOLE_SHARED, _HALF_SHARED = 227 * 1024, 112 * 1024
_STAGING_BYTES = 8192
_BARRIER_BYTES = 512
_MOST_STAGES = 16


def unsupported(call: Call) -> str | None:
    return launch.unusable(call) or driver.off_hopper(call.x)


@functools.cache
def kernel(variant: Variant, tiling: Tiling, store: Store, x_down: bool, precise: bool) -> Kernel:
    """Two blocks of a small tile fit on a multiprocessor, so that clusters find room and the card has no idle tail."""
    small, step_bytes = tiling.tokens <= FEW_TOKENS, tiling.step_bytes(variant.dtype.itemsize)
    fixed = _BARRIER_BYTES + (tiling.groups * _STAGING_BYTES if store else 0)
    stages = min(_MOST_STAGES, ((_HALF_SHARED if small else _WHOLE_SHARED) - fixed) // step_bytes)
    return launch.build_kernel(
        "hopper.cu",
        variant,
        tiling,
        THREADS=128 * tiling.groups + (32 if small else 128),
        STAGES=stages,
        SHARED_BYTES=fixed + stages * step_bytes,
        STORE=store,
        STMATRIX=True,
        X_DOWN=x_down,
        PRECISE=precise,
    )


def tilings(shape: Shape, card: driver.Card) -> list[Tiling]:
    return hopper_tilings(shape)


@functools.lru_cache(maxsize=4096)
def chosen_tiling(shape: Shape, device: int) -> Tiling:
    card = driver.card(device)
    return tuned.recall("hopper", shape, card, tilings(shape, card)) or hopper_tiling(shape, card)


@functools.lru_cache(maxsize=4096)
def _x_map(lines: int, line_bytes: int, stride_bytes: int, box_lines: int) -> TensorMapLayout:
    return TensorMapLayout((line_bytes // 2, lines), (stride_bytes,), (64, box_lines))


def _blocks(tiling: Tiling, shape: Shape, device: int) -> int:
    """Large tiles run on persistent blocks, which load the next tile while they store the last."""
    if tiling.tokens > FEW_TOKENS:
        return min(tiling.tiles(shape), driver.card(device).multiprocessors)
    return tiling.tiles(shape) * tiling.splits


def prepare(call: Call, out: Tensor, shape: Shape, tiling: Tiling | None = None) -> Launch:
    """For a call whose x the kernel can read as it lies."""
    x, device, outer, size = call.x, out.get_device(), int(shape.x_down), shape.item_bytes
    tiling = tiling or chosen_tiling(shape, device)
    x_map = _x_map(x.shape[outer], x.shape[1 - outer] * size, x.stride(outer) * size, 64 if outer else tiling.tokens)
    chosen = kernel(launch.variant_of(call), tiling, launch.store_of(call, out, tiling), shape.x_down, shape.precise)
    return Launch(chosen, device, _blocks(tiling, shape, device), launch.sizes_of(call, out, shape), x_map)


multiply = functools.partial(launch.multiply, prepare)
