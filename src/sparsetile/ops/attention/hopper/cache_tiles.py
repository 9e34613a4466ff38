"""The launches of cache_plan.cu, cache_forward.cu and cache_merge.cu, which take any batch."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.attention.arguments import FEW_QUERIES, MAX_TOKENS
from sparsetile.ops.attention.call import Call, laid_out
from sparsetile.ops.attention.hopper import kernels
from sparsetile.ops.attention.hopper.cache_parameters import STRIDES, CacheParameters, most_keys
from sparsetile.ops.attention.hopper.parameters import WRAP, wrap_step
from sparsetile.ops.attention.hopper.plans import configuration_of, with_positive_scale
from sparsetile.ops.attention.portable.tiling import MOST_KEYS_PER_SPLIT
from sparsetile.runtime import driver
from sparsetile.runtime.form import ALIGNMENT
from sparsetile.runtime.plan import Plan, Steps
from sparsetile.runtime.tensor_map import TensorMap, TensorMapLayout

_TILE_ROWS = 128
_MERGE_WARPS = 8


class _Packing(NamedTuple):
    heads: int  # of one group, that share a tile
    tokens: int


def _packing(spec: Call) -> _Packing:
    """Heads that see different keys share no tile, and no tile straddles two of a mask's rows."""
    if spec.mask.cuts_blocks:
        return _Packing(1, math.gcd(spec.block_q, _TILE_ROWS))
    kv_heads, queries = spec.k.shape[2], max(spec.longest_q, 1)
    differ = spec.lefts is not None or spec.sinks is not None
    differ = differ or any(x.shape[1] > kv_heads and x.stride(1) for x in spec.mask.planes)
    group = 1 if differ else spec.q.shape[-2] // kv_heads

    def packed(heads: int) -> _Packing:
        tokens = min(_TILE_ROWS // heads, queries)
        if spec.masked and queries > spec.block_q:
            tokens = math.gcd(1 << (tokens.bit_length() - 1), spec.block_q)
        return _Packing(heads, tokens)

    divisors = [heads for heads in range(min(group, _TILE_ROWS), 0, -1) if group % heads == 0]
    if queries > FEW_QUERIES:  # All of a group's heads are worth a few idle rows, in case the batch has steps too.
        return next((own for own in map(packed, divisors) if math.prod(own) >= 112), packed(divisors[0]))
    return packed(divisors[0])


class _Addressing(NamedTuple):
    layout: TensorMapLayout
    strides: tuple[int, ...]  # of a page, a token and a head, in places


@functools.lru_cache(1024)
def _addressing(shape: tuple[int, ...], strides: tuple[int, ...], size: int, box_keys: int) -> _Addressing | None:
    """None if TMA cannot read such a cache. `CacheProducer::load` explains the map. Every row starts at a place."""
    steps = [size * stride if count > 1 else 0 for count, stride in zip(shape[:3], strides, strict=False)]
    steps[1] = steps[1] or math.gcd(*steps) or ALIGNMENT
    unit = math.gcd(*steps)
    places = (sum((count - 1) * step for count, step in zip(shape, steps, strict=False)) + steps[1]) // unit + 1
    if strides[3] != 1 or unit % ALIGNMENT or places >= 2**31 or steps[1] >= 2**32 or (not strides[1] and shape[1] > 1):
        return None
    sizes, box = (shape[3], WRAP, places, WRAP + 1, 1), (128 // size, box_keys, 1, 1, 1)
    layout = TensorMapLayout(sizes, (steps[1], unit, wrap_step(steps[1]), ALIGNMENT), box, size)
    return _Addressing(layout, tuple(step // unit for step in steps))


@functools.lru_cache(1024)
def _query_layout(shape: tuple[int, ...], strides: tuple[int, ...], packing: _Packing) -> TensorMapLayout | None:
    sizes, strides = (1, *shape)[-4:][::-1], (0, *strides)[-4:][::-1]
    steps = [2 * stride if size > 1 else ALIGNMENT for size, stride in zip(sizes[1:], strides[1:], strict=True)]
    if strides[0] != 1 or any(step % ALIGNMENT or not 0 < step < 2**40 for step in steps):
        return None
    return TensorMapLayout((*sizes, 1), (*steps, ALIGNMENT), (64, *packing, 1, 1))


def _map_queries(steps: Steps, q: Tensor, packing: _Packing) -> TensorMap:
    layout = _query_layout(q.shape, q.stride(), packing)
    if layout is None or q.data_ptr() % ALIGNMENT:
        return _map_queries(steps, steps.copy(q), packing)
    return TensorMap(q, layout)


def _key_step(spec: Call) -> int:
    return 64 if spec.block_k % 128 or configuration_of(spec).qk_dim == 256 else 128


def _box_keys(spec: Call) -> int:
    return _key_step(spec) if spec.block_table is None else math.gcd(spec.k.shape[1], _key_step(spec))


def _addressing_of(spec: Call) -> list[Any]:
    """Of K and of V."""
    return [
        None if x.data_ptr() % ALIGNMENT else _addressing(x.shape, x.stride(), x.element_size(), _box_keys(spec))
        for x in (spec.k, spec.v)
    ]


def unsupported(spec: Call) -> str | None:
    if spec.block_table is not None and spec.cache_starts is not None:
        return "cache_starts in a paged cache"
    if None in _addressing_of(spec):
        return "a cache whose rows are not contiguous, or do not start at multiples of 16 bytes"
    return None


def _most_summed(spec: Call) -> int:
    """The keys of one piece. The parts of many queries would take too much memory for such a bound."""
    return MOST_KEYS_PER_SPLIT if spec.longest_q <= FEW_QUERIES else MAX_TOKENS


def _rows_of_parts(spec: Call, packing: _Packing, keys: int, blocks: int) -> int:
    """An even bound. `Load::pieces` keeps within it, and one block more allows for its rounding."""
    rows, steps, sums = math.prod(spec.lse_shape), -(-keys // _key_step(spec)), -(-keys // _most_summed(spec))
    of_a_block = min(math.prod(packing) * kernels.PART_ROWS // kernels.FEWEST_ROWS, kernels.PART_ROWS)
    bound = min(of_a_block * (blocks + 1) + rows * sums * (sums > 1), rows * steps) * (steps > 1)
    return bound + bound % 2


def _workspace_bytes(batch: int, rows: int, v_dim: int) -> int:
    """`Workspace` in cache_workspace.cuh."""
    return rows * (4 * v_dim + 8 + 16) + 32 + (batch + 2) * 40


def plan(spec: Call) -> Plan:
    steps = Steps(spec)
    spec, _ = with_positive_scale(steps, laid_out(steps, spec))
    configuration, packing = configuration_of(spec)._replace(tile_rows=_TILE_ROWS), _packing(spec)
    planner, attender, merger = kernels.cache_kernels(configuration, _key_step(spec), spec.fp8)
    blocks, keys = driver.gpu(spec.q.get_device()).sm_count, most_keys(spec, packing.tokens)
    rows, (k, v) = _rows_of_parts(spec, packing, keys, blocks), _addressing_of(spec)
    parameters = CacheParameters(steps, spec, packing.heads, resizable=False)
    parameters.values.update(
        zip(STRIDES, k.strides + v.strides, strict=True),
        workspace=steps.empty((_workspace_bytes(spec.batch, rows, configuration.v_dim),), torch.uint8),
        box_keys=_box_keys(spec),
        tile_tokens=packing.tokens,
        most_keys=keys,
        most_summed=_most_summed(spec),
        spare_rows=rows,
        blocks=blocks,
    )
    maps = {"k_map": TensorMap(spec.k, k.layout), "v_map": TensorMap(spec.v, v.layout)}
    maps["q_map"] = _map_queries(steps, spec.q, packing)
    parameters.launch(planner, 1)
    steps.launch(attender, blocks, parameters.values | maps)
    slices = min(rows // 2, math.prod(spec.lse_shape)) * configuration.v_dim // 32
    parameters.launch(merger, min(-(-slices // _MERGE_WARPS), 2 * blocks))
    return parameters.returning()
