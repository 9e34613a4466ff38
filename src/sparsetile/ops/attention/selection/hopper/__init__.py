"""The antidiagonal estimator's GEMM in CUDA C++. Tiles with a short group, and the choice, stay with Triton."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from sparsetile.ops.attention.arguments import OWN_PRECISION
from sparsetile.ops.attention.selection import portable
from sparsetile.ops.attention.selection.call import Call
from sparsetile.ops.attention.selection.portable.tiling import Band, Layout, Window, choose_layout, is_streamed
from sparsetile.runtime import compiler, driver
from sparsetile.runtime.backends import OutOfScope
from sparsetile.runtime.compiler import Program
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.plan import Plan, Steps
from sparsetile.runtime.tensor_map import TensorMap, TensorMapLayout, byte_strides

_CELLS = (4, 8, 16, 32)
_SIDE = 256  # groups, of a cluster's tile
_SHARED_BYTES = 193 * 1024
_FEWEST_TILES, _FEWEST_BESIDE_EDGES = 32, 1024  # Each edge is a launch, and takes at least a tile's time.


@functools.cache
def kernel(dtype: torch.dtype, pieces: int, stride: int, cell: int) -> Kernel:
    """A piece is 64 channels."""
    sizes = {"PIECES": pieces, "STRIDE": stride, "CELL": cell, "SHARED_BYTES": _SHARED_BYTES}
    program = Program(Path(__file__).with_name("score_groups.cu"), (("BF16", dtype == torch.bfloat16), *sizes.items()))
    return Kernel(program, "sparsetile_score_whole_groups", 384, _SHARED_BYTES)


@functools.lru_cache(1024)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...], stride: int, groups: int) -> TensorMapLayout | None:
    """Of the whole groups, in boxes of one token of each of `groups`. None if TMA cannot read the tensor."""
    batch, tokens, heads, dim = shape
    sizes = dim, stride, tokens // stride, heads, batch
    steps = byte_strides(sizes[1:], (strides[1], stride * strides[1], strides[2], strides[0]))
    return None if 0 in sizes or steps is None else TensorMapLayout(sizes, steps, (64, 1, groups, 1, 1))


def _map(tokens: Tensor, stride: int, groups: int) -> TensorMap | None:
    layout = _layout(tokens.shape, tokens.stride(), stride, groups)
    return None if layout is None else TensorMap(tokens, layout)


def _takes(spec: Call) -> bool:
    q, k = spec.q, spec.k
    if driver.off_hopper(q) or spec.method != "antidiagonal" or compiler.unavailable():
        return False
    if spec.cu_seqlens_q is not None or spec.cache_seqlens is not None or spec.precision != OWN_PRECISION.get(q.dtype):
        return False
    if not is_streamed(q, k) or not _map(q, spec.stride, 64) or not _map(k, spec.stride, _SIDE // 2):
        return False
    tiling, geometry = choose_layout(spec, 90, streamed=True)
    if geometry.cell not in _CELLS or spec.block_q > tiling.own * spec.stride:
        return False
    tiles = spec.batch * q.shape[2] * spec.longest_q * spec.longest_k // (_SIDE * spec.stride) ** 2
    has_edges = spec.longest_q % spec.stride or spec.longest_k % spec.stride or spec.lag
    return spec.backend == "hopper" or tiles >= (_FEWEST_BESIDE_EDGES if has_edges else _FEWEST_TILES)


def _score(steps: Steps, spec: Call, layout: Layout, band: Band, window: Window, space: Tensor, scale: float) -> None:
    q, k, stride = spec.q, spec.k, spec.stride
    assert layout.tiling.step == _SIDE
    groups = min(layout.groups(band), window.query_tiles * layout.tiling.own)
    arguments = {
        "q_map": _map(q, stride, 64),
        "k_map": _map(k, stride, _SIDE // 2),
        "space": space,
        "first_plane": band.first_plane,
        "planes": band.planes,
        "first_group": band.first_row * spec.block_q // stride,
        "band_groups": layout.groups(band),
        "band_key_tiles": band.key_tiles,
        "groups": groups,
        "key_tiles": window.key_tiles,
        "heads": q.shape[2],
        "sharing": q.shape[2] // k.shape[2],
        "queries": spec.longest_q,
        "keys": spec.longest_k,
        "causal": int(spec.causal),
        "lag": spec.lag,
        "scale": scale,
    }
    tiles = band.planes * -(-groups // _SIDE) * window.key_tiles
    clusters = min(tiles, driver.gpu(q.get_device()).sm_count // 2)
    steps.launch(kernel(q.dtype, -(-q.shape[3] // 64), stride, layout.geometry.cell), 2 * clusters, arguments)


def plan(spec: Call) -> Plan | str:
    planned = portable.plan(spec, _score) if _takes(spec) else "this form of the call"
    return OutOfScope(planned) if isinstance(planned, str) else planned
