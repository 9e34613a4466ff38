"""The back end on `wgmma.sp`."""

import functools
from enum import IntEnum

from torch import Tensor

from sparsetile.ops.sparse24.call import Call
from sparsetile.ops.sparse24.cuda import launch, tuned
from sparsetile.ops.sparse24.cuda.launch import Variant
from sparsetile.ops.sparse24.cuda.tiling import FEW_TOKENS, Shape, Tiling, hopper_tiling, hopper_tilings
from sparsetile.runtime import driver
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.tensor_map import TensorMapLayout

_WHOLE_SHARED, _HALF_SHARED = 227 * 1024, 112 * 1024
_STAGING_BYTES = 8192
_BARRIER_BYTES = 512
_MOST_STAGES = 16


class Store(IntEnum):
    """`Store` in staged_store.cuh."""

    DIRECT = 0
    TOKEN_LINES = 1
    ROW_LINES = 2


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
        X_DOWN=x_down,
        PRECISE=precise,
    )


def shape_of(call: Call) -> Shape:
    """A row-major 16-bit right operand is read as it lies. The instruction cannot do that with 8 bits."""
    x = call.x
    return launch.shape_of(call, x.stride(1) != 1 and x.element_size() == 2 and launch.has_aligned_lines(x, 0))


def tilings(shape: Shape, card: driver.Card) -> list[Tiling]:
    return hopper_tilings(shape)


@functools.lru_cache(maxsize=4096)
def chosen_tiling(shape: Shape, device: int) -> Tiling:
    card = driver.card(device)
    return tuned.recall("hopper", shape, card, tilings(shape, card)) or hopper_tiling(shape, card)


def _store(call: Call, out: Tensor, tiling: Tiling) -> Store:
    if tiling.tokens > FEW_TOKENS and out.element_size() == 2:
        for along in (1, 0):
            if launch.has_aligned_lines(out, along):
                return Store.ROW_LINES if call.transposed == (along == 1) else Store.TOKEN_LINES
    return Store.DIRECT


@functools.lru_cache(maxsize=4096)
def _x_map(lines: int, line_bytes: int, stride_bytes: int, box_lines: int) -> TensorMapLayout:
    return TensorMapLayout((line_bytes // 2, lines), (stride_bytes,), (64, box_lines))


def _blocks(tiling: Tiling, shape: Shape, device: int) -> int:
    """Large tiles run on persistent blocks, which load the next tile while they store the last."""
    clusters = tiling.tiles(shape)
    if tiling.tokens > FEW_TOKENS:
        clusters = min(clusters, driver.card(device).multiprocessors // tiling.sharers)
    return clusters * tiling.sharers * tiling.splits


def multiply(call: Call, out: Tensor, tiling: Tiling | None = None) -> None:
    device, shape = out.get_device(), shape_of(call)
    tiling = tiling or chosen_tiling(shape, device)
    x = call.x if shape.x_down else launch.in_token_lines(call.x)
    outer, box_lines, size = int(shape.x_down), 64 if shape.x_down else tiling.tokens, shape.item_bytes
    x_map = _x_map(x.shape[outer], x.shape[1 - outer] * size, x.stride(outer) * size, box_lines // tiling.sharers)
    chosen = kernel(launch.variant_of(call), tiling, _store(call, out, tiling), shape.x_down, shape.precise)
    values = launch.parameters(call, x, out)
    with driver.on_device(device):
        values["x_map"] = x_map.at(values["x"])
        chosen.enqueue(device, driver.current_stream(device), _blocks(tiling, shape, device), values)
