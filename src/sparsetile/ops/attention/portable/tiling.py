"""Tile sizes and splits, as a pure function of the shapes and the GPU."""

import functools
import math
from typing import NamedTuple

import torch

from sparsetile.ops.attention.arguments import FEW_QUERIES
from sparsetile.ops.attention.call import Call
from sparsetile.runtime.scalars import power_of_two
from sparsetile.runtime.triton_support import gpu_of

MAX_SPLITS = 256

_MAX_PROGRAMS = 2**31 - 1


class Tiling(NamedTuple):
    """A program holds `own` tokens of one side, and walks over the other side `step` tokens at a time."""

    own: int
    step: int
    warps: int
    stages: int


# For each kernel, the tilings for padded head dims up to 64, of 128, of 256 and of 512. `int8` is the forward kernel
# with Q K^T in int8.
_TABLES: dict[str, dict[str, tuple[tuple[int, int, int, int], ...]]] = {
    "hopper": {
        "forward": ((128, 64, 4, 3), (128, 64, 8, 3), (128, 64, 8, 2), (32, 32, 8, 2)),
        "int8": ((128, 64, 4, 3), (128, 128, 8, 3), (128, 64, 8, 2)),
        "queries": ((128, 64, 8, 3), (128, 64, 8, 3), (64, 32, 4, 2), (32, 16, 8, 2)),
        "keys": ((64, 32, 4, 3), (128, 32, 8, 3), (32, 32, 8, 2), (16, 16, 8, 1)),
    },
    "large": {
        "forward": ((128, 64, 4, 3), (128, 64, 8, 3), (64, 32, 4, 2), (32, 32, 8, 1)),
        "int8": ((128, 64, 4, 3), (128, 64, 8, 3), (64, 32, 4, 2)),
        "queries": ((128, 64, 8, 3), (128, 32, 8, 3), (64, 32, 8, 2), (32, 16, 8, 1)),
        "keys": ((128, 32, 8, 3), (64, 32, 4, 2), (32, 32, 8, 2), (16, 16, 8, 1)),
    },
    "small": {
        "forward": ((128, 64, 4, 3), (128, 32, 8, 3), (64, 32, 4, 2), (32, 16, 8, 1)),
        "int8": ((128, 64, 4, 3), (128, 64, 8, 2), (64, 32, 4, 2)),
        "queries": ((128, 32, 8, 3), (64, 32, 4, 2), (32, 32, 4, 1), (16, 16, 8, 1)),
        "keys": ((128, 32, 8, 3), (64, 32, 4, 2), (32, 32, 8, 1), (16, 16, 8, 1)),
    },
    "32-bit": {
        "forward": ((64, 32, 4, 2), (32, 32, 4, 2), (32, 16, 8, 1), (16, 16, 8, 1)),
        "queries": ((64, 32, 4, 2), (32, 16, 4, 2), (16, 16, 8, 1), (16, 16, 8, 1)),
        "keys": ((32, 32, 4, 2), (32, 16, 8, 2), (16, 16, 8, 1), (16, 16, 8, 1)),
    },
}


def padded(dim: int) -> int:
    """The width of a tile that holds `dim` values: a power of two, and enough for a tensor-core product."""
    return max(16, power_of_two(dim))


def family(capability: int) -> str:
    """GPUs by their shared memory for a block: 227 KB with wgmma, at least 163 KB, or 99 KB."""
    if capability == 90:
        return "hopper"
    return "large" if capability in (80, 87, 100, 103) else "small"


@functools.cache
def choose_tiling(
    kernel: str, capability: int, dims: tuple[int, int], wide: bool, tf32: bool, heavy: bool, blocks: tuple[int, int]
) -> Tiling:
    """The tiling of the `"forward"` or `"int8"` kernel, or of the gradient kernel that owns `"queries"` or `"keys"`.

    `wide` says that inputs or operands take 32 bits, and `heavy` that a bias or dropout adds a tile to each step.
    Tiles divide the mask's `blocks`, which are given own side first, and are 0 without a mask.
    """
    width = max(padded(max(dims)), 64)
    own, step, warps, stages = _TABLES["32-bit" if wide else family(capability)][kernel][width.bit_length() - 7]
    if heavy:
        step, stages = min(step, 32), min(stages, 2)
    fitted = math.gcd(own, blocks[0])
    # Triton's ptxas (12.8) builds a wgmma descriptor from registers that nothing has set when operands of different
    # swizzles take turns in one buffer. Tiles of under 64 rows use mma.sync instead.
    if family(capability) == "hopper" and (tf32 or padded(min(dims)) < 64):
        fitted = min(fitted, 32)
    return Tiling(fitted, math.gcd(step, blocks[1]), max(4, warps * fitted // own), stages)


def is_wide(spec: Call) -> bool:
    """Whether inputs or operands take 32 bits."""
    return spec.q.dtype == torch.float32 or spec.precision in ("ieee", "tf32")


def unsupported_width(spec: Call) -> str | None:
    if spec.precision == "int8" and spec.q.dtype == torch.float32:
        return 'precision "int8" with float32 inputs'
    if spec.precision == "int8" and max(spec.q.shape[-1], spec.v.shape[-1]) > 256:
        return 'precision "int8" with head dims above 256'
    if max(spec.q.shape[-1], spec.v.shape[-1]) > 256 and is_wide(spec) and family(gpu_of(spec.q.device).sm) == "small":
        return "32-bit head dims above 256 on a GPU with 99 KB of shared memory"
    return None


def unsupported_tiles(planes: int, longest: int) -> str | None:
    """Whether the grid could overflow, with `planes` pairs of sequence and head in tiles of the smallest size."""
    if planes * (longest // 16 + 1) > _MAX_PROGRAMS:
        return "2**31 or more tiles (sequences x heads x maximum length / 16)"
    return None


_SHORT_ROWS = 32
"""Queries that fill no more rows of a tile are short: reading the cache is all that takes time."""

_SHORT_TILING = Tiling(own=16, step=64, warps=4, stages=3)  # For head dims up to 128; wider ones shorten the step.
_LONG_STEP = 128  # 5% faster on many short sequences, where shared memory has room and no page ends inside a step
_PROGRAMS_PER_SM = 2
_LEAST_KEYS_PER_SPLIT = 256
_READ_DURING_A_CALL = 2**21
"""The bytes that one SM reads while the host makes a call. A step without a KV cache has growing tensors, and so runs
eagerly. Up to this size, splitting it would only make the GPU wait for a second launch."""
MOST_KEYS_PER_SPLIT = 2**17  # Tensor cores truncate as they add, so a longer sum would come out 0.1% low or more.


def has_few_queries(spec: Call) -> bool:
    """Whether a call without a KV cache is like decoding: tiles of one head's queries would leave the GPU idle."""
    queries, keys = spec.longest_q, spec.longest_k
    if spec.dropout or keys <= _LEAST_KEYS_PER_SPLIT:
        return False
    if queries <= FEW_QUERIES:
        return True
    tiles = spec.batch * spec.q.shape[-2] * -(-queries // 128)
    return keys >= max(8192, 4 * queries) and 4 * tiles <= gpu_of(spec.q.device).sm_count


class Division(NamedTuple):
    """How the forward kernel divides a call among its programs."""

    tiling: Tiling
    decoding: bool  # whether a tile may hold several heads, and its keys may be split
    pack: int  # query heads of one group that share a tile; its rows are `own // pack` tokens of each
    short: bool
    packs: int  # of one sequence, as are the tiles of queries
    tiles: int
    splits: int  # programs that share the keys of one tile of queries


@functools.cache
def _decoding_tile(
    kernel: str,
    capability: int,
    dims: tuple[int, int],
    wide: bool,
    tf32: bool,
    heavy: bool,
    paged: bool,
    group: int,
    queries: int,
    blocks: tuple[int, int],
) -> tuple[Tiling, int, bool]:
    """`queries` is a power of two. Queries that need several tiles pack only as many heads as leave no row idle."""
    tiling = choose_tiling(kernel, capability, dims, wide, tf32, heavy, (0, blocks[1]))
    pack = min(power_of_two(group), _SHORT_ROWS)
    short = queries * pack <= _SHORT_ROWS
    if not short and queries * pack > tiling.own:
        pack = math.gcd(group, 16)
    if short and not wide:
        step = _LONG_STEP if family(capability) == "hopper" and not paged and not heavy else _SHORT_TILING.step
        step //= max(padded(max(dims)) // 128, 1)
        tiling = _SHORT_TILING._replace(step=math.gcd(step, blocks[1]))
    tokens = math.gcd(queries if short else min(queries, tiling.own // pack), blocks[0])
    own = max(tokens * pack, 16)
    # Triton gives half of the stages to the page table's loads, so this keeps as many tiles in flight.
    stages = 2 * tiling.stages - 1 if short and paged else tiling.stages
    return Tiling(own, tiling.step, tiling.warps if own >= tiling.own else 4, stages), pack, short


def divide_decoding(spec: Call) -> Division:
    """Heads with different block masks read different keys, so they share no tile."""
    q, mask, gpu, queries, keys = spec.q, spec.mask, gpu_of(spec.q.device), spec.longest_q, spec.longest_k
    key_heads = spec.k.shape[-2]
    group = q.shape[-2] // key_heads
    int8 = spec.precision == "int8"
    tiling, pack, short = _decoding_tile(
        "int8" if int8 else "forward",
        gpu.sm,
        (q.shape[-1], spec.v.shape[-1]),
        is_wide(spec),
        spec.precision == "tf32",
        spec.bias is not None and not int8,
        spec.block_table is not None,
        1 if any(x.shape[1] > key_heads and x.stride(1) != 0 for x in mask.planes) else group,
        min(power_of_two(queries), 128),
        (spec.block_q, spec.block_k),
    )
    if short and spec.cached and tiling.step == _LONG_STEP:  # Another program on the SM then hides each one's start.
        tiling = tiling._replace(stages=2)
    packs, tiles = key_heads * -(-group // pack), -(-queries // (tiling.own // pack))
    if spec.left >= 0 and spec.right >= 0 and spec.sinks is None:
        keys = min(keys, spec.sink_tokens + spec.left + spec.right + queries)
    keys = min(keys, spec.mask_width * spec.block_k or keys)
    splits = min(gpu.sm_count * _PROGRAMS_PER_SM // (spec.batch * packs * tiles), keys // _LEAST_KEYS_PER_SPLIT)
    read = keys * (q.shape[-1] + spec.v.shape[-1]) * q.element_size()
    if short and not spec.cached and read <= _READ_DURING_A_CALL:
        splits = 1
    if queries <= FEW_QUERIES:
        splits = max(splits, -(-keys // MOST_KEYS_PER_SPLIT))
    short = short and not mask.cuts_blocks  # With ranges or bits, only the clear loop loads ahead.
    return Division(tiling, True, pack, short, packs, tiles, min(max(splits, 1), MAX_SPLITS))
