"""Tile sizes, as a pure function of shape and card."""

import functools
import math
from typing import NamedTuple

_MAX_PROGRAMS = 2**31 - 1


class Tiling(NamedTuple):
    """A program holds `own` tokens of one side, and walks over the other side `step` tokens at a time."""

    own: int
    step: int
    warps: int
    stages: int


# For each kernel, the tilings for padded head dims up to 64, of 128 and of 256.
_TABLES = {
    "hopper": {
        "forward": ((128, 64, 4, 3), (128, 64, 8, 3), (128, 64, 8, 2)),
        "queries": ((128, 64, 8, 3), (128, 64, 8, 3), (64, 32, 4, 2)),
        "keys": ((64, 32, 4, 3), (128, 32, 8, 3), (32, 32, 8, 2)),
    },
    "large": {
        "forward": ((128, 64, 4, 3), (128, 64, 8, 3), (64, 32, 4, 2)),
        "queries": ((128, 64, 8, 3), (128, 32, 8, 3), (64, 32, 8, 2)),
        "keys": ((128, 32, 8, 3), (64, 32, 4, 2), (32, 32, 8, 2)),
    },
    "small": {
        "forward": ((128, 64, 4, 3), (128, 32, 8, 3), (64, 32, 4, 2)),
        "queries": ((128, 32, 8, 3), (64, 32, 4, 2), (32, 32, 4, 1)),
        "keys": ((128, 32, 8, 3), (64, 32, 4, 2), (32, 32, 8, 1)),
    },
    "32-bit": {
        "forward": ((64, 32, 4, 2), (32, 32, 4, 2), (32, 16, 8, 1)),
        "queries": ((64, 32, 4, 2), (32, 16, 4, 2), (16, 16, 8, 1)),
        "keys": ((32, 32, 4, 2), (32, 16, 8, 2), (16, 16, 8, 1)),
    },
}


def padded(dim: int) -> int:
    """The width of a tile that holds `dim` values: a power of two, and enough for a tensor-core product."""
    return max(16, 1 << (dim - 1).bit_length())


def family(capability: int) -> str:
    """Cards by their shared memory for a block: 227 KB with wgmma, at least 163 KB, or 99 KB."""
    if capability == 90:
        return "hopper"
    return "large" if capability in (80, 87, 100, 103) else "small"


@functools.cache
def choose_tiling(
    kernel: str, capability: int, dims: tuple[int, int], wide: bool, tf32: bool, heavy: bool, blocks: tuple[int, int]
) -> Tiling:
    """The tiling of the `"forward"` kernel, or of the gradient kernel that owns `"queries"` or `"keys"`.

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


def unsupported_tiles(planes: int, longest: int) -> str | None:
    """Whether the grid could overflow, with `planes` pairs of sequence and head in tiles of the smallest size."""
    if planes * (longest // 16 + 1) > _MAX_PROGRAMS:
        return "2**31 or more tiles (sequences x heads x maximum length / 16)"
    return None
