"""The Hopper softmax kernels, and the team of threads that holds a row of each width."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from sparsetile.runtime import compiler
from sparsetile.runtime.kernel import Kernel

VECTOR_BYTES = 16
MAX_VECTORS = 32768  # in a row: what the registers of a cluster of 8 blocks hold


class Team(NamedTuple):
    """The threads that hold one row: `lanes` in each of `cluster` blocks, with `vectors` vectors each."""

    lanes: int
    vectors: int
    cluster: int
    threads: int  # in a block. Teams of a warp or less share one; a larger team has its blocks to itself.
    registers: int  # the most for a thread

    def blocks(self, rows: int) -> int:
        return -(-rows // (self.threads // self.lanes)) * self.cluster


@functools.cache
def team_for(capacity: int) -> Team:
    """The team for rows of up to `capacity` vectors, a power of two."""
    vectors = 1 if capacity <= 4 else 2 if capacity <= 16 else 4 if capacity <= 1024 else 8
    members = max(4, capacity // vectors)
    cluster = min(8, max(1, members // 256))
    lanes = members // cluster
    return Team(lanes, vectors, cluster, 128 if lanes <= 32 else lanes, 128 if vectors == 8 else 80)


class Variant(NamedTuple):
    """With the team, the kernels' macros. The exact width, the scale and causality are not among them."""

    backward: bool
    dtype: torch.dtype
    mask_bytes: int  # of an entry: 1 for bool, 0 without a mask
    aligned: bool  # every row, of the mask too, is whole vectors


@functools.cache
def kernel_for(variant: Variant, team: Team) -> Kernel:
    defines = (
        ("BF16", variant.dtype == torch.bfloat16),
        ("BYTES", variant.dtype.itemsize),
        ("MASK_BYTES", variant.mask_bytes),
        ("ALIGNED", variant.aligned),
        *((name.upper(), value) for name, value in team._asdict().items()),
    )
    name = "backward" if variant.backward else "forward"
    program = compiler.Program(Path(__file__).with_name(f"{name}.cu"), defines)
    return Kernel(program, f"sparsetile_softmax_{name}", team.threads)
