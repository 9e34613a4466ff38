"""The back end on `wgmma.sp`. Its choice of a tiling is a pure function of the shape and the GPU."""

import functools
from typing import Any, NamedTuple

from sparsetile.ops.sparse24.call import Call
from sparsetile.ops.sparse24.cuda import launch
from sparsetile.ops.sparse24.cuda.launch import Gemm, Store, Variant
from sparsetile.ops.sparse24.cuda.tiling import FEW_TOKENS, Shape, Tiling, fills, recall, token_class
from sparsetile.runtime import driver
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.plan import Plan
from sparsetile.runtime.tensor_map import TensorMap, TensorMapLayout

_WHOLE_SHARED, _HALF_SHARED = 227 * 1024, 112 * 1024
_STAGING_BYTES = 8192
_BARRIER_BYTES = 512
_MOST_STAGES = 16
_STRIPE_TILES = 16  # A multiple of every large tile's `STRIPE_TILES` in hopper.cu.

# What a result costs in each tile, as measured on an H100. The smaller ones are there for GEMMs that would leave the
# largest with a last wave that is partly empty.
_LARGE_TILES = {
    Tiling(2, 1, 256): 1.0,
    Tiling(2, 2, 192): 1.06,
    Tiling(3, 1, 192): 1.06,
    Tiling(2, 2, 144): 1.1,
    Tiling(2, 2, 128): 1.13,
    Tiling(2, 1, 192): 1.15,
    Tiling(2, 1, 128): 1.3,
}
_SMALL_TILE_COST = 1.6
_RESULTS_A_MICROSECOND = 70_000  # for one step, on one SM, at a cost of 1
_TILE_MICROSECONDS, _SPLIT_MICROSECONDS = 3, 2

# In steps of 128 fp8 columns. docs/design/gemm-kernels.md derives them.
_SHORT_RUN, _LONG_RUN, _STEPS_FOR_LONG_RUNS = 4, 8, 24
_MOST_PACKED_RUNS = 64  # Beyond them, what a bf16 total leaves in the accumulator is as large as a run's own sum.
_PACKS_TOTALS = {Tiling(2, 1, 256): True, Tiling(3, 1, 192): True, Tiling(2, 1, 192): False, Tiling(2, 1, 128): False}
"""The large tiles that have registers for totals, and whether those have to be bf16."""


class Fold(NamedTuple):
    """How the fp8 accumulator is moved into totals. `Totals` in fold.cuh explains the fields."""

    steps: int = 0  # 0 for never
    parts: int = 1
    packed: bool = False


def _fold_steps(shape: Shape) -> int:
    steps = 2 if not shape.fast_accum else _LONG_RUN if shape.steps >= _STEPS_FOR_LONG_RUNS else _SHORT_RUN
    return steps if shape.fp8 and shape.steps > steps else 0


def fold_of(shape: Shape, tiling: Tiling) -> Fold:
    steps = _fold_steps(shape)
    if steps and tiling.tokens > FEW_TOKENS:
        return Fold(steps, steps, _PACKS_TOTALS[tiling])
    return Fold(min(steps, _SHORT_RUN))  # A split's sum may be short, and these tiles wait for memory in any case.


def tilings(shape: Shape, gpu: driver.Gpu) -> list[Tiling]:
    """Every tiling that suits the shape."""
    tokens = FEW_TOKENS if shape.mn_major else token_class(shape.tokens)
    splits = [count for count in (1, 2, 4, 8) if count == 1 or 8 * count <= shape.steps]
    small = [Tiling(groups, 1, tokens, splits=count) for groups in (2, 1) for count in splits]
    if shape.tokens <= FEW_TOKENS:
        return small
    large = list(_LARGE_TILES)
    if shape.mn_major:
        large = [tiling for tiling in large if tiling.tokens % 64 == 0]
    if run := _fold_steps(shape):
        packs = shape.fast_accum and shape.steps <= _MOST_PACKED_RUNS * run
        large = [tiling for tiling, packed in _PACKS_TOTALS.items() if packs or not packed]
    return large + small[: len(splits) if shape.tokens <= 8 * FEW_TOKENS else 0]


def _microseconds(tiling: Tiling, shape: Shape, gpu: driver.Gpu) -> float:
    """A rough model. Only the order that it puts tilings in matters."""
    step = tiling.rows * tiling.tokens * _LARGE_TILES.get(tiling, _SMALL_TILE_COST) / _RESULTS_A_MICROSECOND
    ending = _TILE_MICROSECONDS + _SPLIT_MICROSECONDS * (tiling.splits > 1)
    return tiling.waves(shape, gpu) * (step * shape.steps / tiling.splits + ending)


def default_tiling(shape: Shape, gpu: driver.Gpu) -> Tiling:
    """Few tokens get the fewest splits that keep the GPU reading, since each split costs time of its own."""
    allowed = tilings(shape, gpu)
    if shape.tokens > FEW_TOKENS:
        return min(allowed, key=lambda tiling: _microseconds(tiling, shape, gpu))
    allowed.sort(key=lambda tiling: tiling.splits)
    return next((tiling for tiling in allowed if fills(tiling.tiles(shape) * tiling.splits, gpu)), allowed[-1])


def block_count(tiling: Tiling, shape: Shape, gpu: driver.Gpu) -> int:
    """Large tiles run on persistent blocks. A wave of whole columns of a stripe reads the least from DRAM."""
    tiles = tiling.tiles(shape)
    if tiling.tokens <= FEW_TOKENS or tiles <= gpu.sm_count:
        return tiles * tiling.splits
    whole = gpu.sm_count // _STRIPE_TILES * _STRIPE_TILES
    return whole if whole * tiling.waves(shape, gpu) >= tiles else gpu.sm_count


def holds_results(gemm: Gemm, tiling: Tiling, gpu: driver.Gpu) -> bool:
    """Whether a tile is stored beside the next one's MMAs. Only the widest fp8 tile gains from that."""
    in_boxes = gemm.store(tiling) != Store.DIRECT and gemm.variant.out_dtype.itemsize == 2
    folds = tiling == Tiling(2, 1, 256) and _fold_steps(gemm.shape) > 0
    return in_boxes and folds and tiling.waves(gemm.shape, gpu) > 1


@functools.cache
def kernel(variant: Variant, tiling: Tiling, store: Store, fold: Fold, holds: bool = False) -> Kernel:
    """Two blocks of a small tile fit on an SM, so that clusters find room and the GPU has no idle tail."""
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
        FOLD_STEPS=fold.steps,
        FOLD_PARTS=fold.parts,
        PACKED_TOTALS=fold.packed,
        HOLDS=holds,
    )


@functools.lru_cache(4096)
def _layout(lines: int, line_bytes: int, stride_bytes: int, box_lines: int) -> TensorMapLayout:
    return TensorMapLayout((line_bytes // 2, lines), (stride_bytes,), (64, box_lines))


def _map(matrix: Any, outer: int, box_lines: int) -> TensorMap:
    """`outer` is the dimension that counts the matrix's contiguous lines."""
    size = matrix.element_size()
    lines, length = matrix.shape[outer], matrix.shape[1 - outer]
    return TensorMap(matrix, _layout(lines, length * size, matrix.stride(outer) * size, box_lines))


def _choose(tiling: Tiling | None, gemm: Gemm) -> tuple[Kernel, int, dict[str, TensorMap]]:
    shape, gpu = gemm.shape, driver.gpu(gemm.x.get_device())
    tiling = tiling or recall("hopper", shape, gpu, tilings(shape, gpu)) or default_tiling(shape, gpu)
    store, holds = gemm.store(tiling), holds_results(gemm, tiling, gpu)
    maps = {"x_map": _map(gemm.x, int(shape.mn_major), 64 if shape.mn_major else tiling.tokens)}
    if holds:
        maps["out_map"] = _map(gemm.out, int(store == Store.ROW_LINES), 64)
    return kernel(gemm.variant, tiling, store, fold_of(shape, tiling), holds), block_count(tiling, shape, gpu), maps


def plan(spec: Call, tiling: Tiling | None = None) -> Plan | str:
    return launch.unusable(spec) or driver.off_hopper(spec.x) or launch.plan(spec, functools.partial(_choose, tiling))
