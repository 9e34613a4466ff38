"""How a GEMM is cut into tiles, and the tilings that `sparsetile tune` found fastest, which the cache keeps."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sparsetile.ops.sparse24.groups import ceil_div
from sparsetile.ops.sparse24.layout import BAND_ROWS, STEP_BYTES, fragment_bytes
from sparsetile.runtime import cache, compiler
from sparsetile.runtime.driver import Gpu
from sparsetile.runtime.operation import forget_plans

FEW_TOKENS = 64
"""Up to here a GEMM is bound by reading the weight, and the aim is to have every SM reading."""


class Shape(NamedTuple):
    """All that the choice of a tiling depends on, besides the GPU."""

    rows: int
    tokens: int
    steps: int
    item_bytes: int
    mn_major: bool = False  # The tokens are the columns of a row-major matrix.
    fp8: bool = False
    fast_accum: bool = True


class Tiling(NamedTuple):
    """hopper.cu and portable.cu say what the fields mean to each."""

    groups: int
    bands: int
    tokens: int
    splits: int = 1

    @property
    def rows(self) -> int:
        return self.groups * self.bands * BAND_ROWS

    def tiles(self, shape: Shape) -> int:
        return ceil_div(shape.rows, self.rows) * ceil_div(shape.tokens, self.tokens)

    def waves(self, shape: Shape, gpu: Gpu) -> int:
        return ceil_div(self.tiles(shape) * self.splits, gpu.sm_count)

    def step_bytes(self, item_bytes: int) -> int:
        return self.groups * self.bands * fragment_bytes(item_bytes) + self.tokens * STEP_BYTES

    def __str__(self) -> str:
        return f"{self.rows}x{self.tokens}" + (f" split in {self.splits}" if self.splits > 1 else "")


def token_class(tokens: int) -> int:
    return 16 if tokens <= 16 else 32 if tokens <= 32 else FEW_TOKENS


def fills(blocks: int, gpu: Gpu) -> bool:
    return 4 * blocks >= 3 * gpu.sm_count


@functools.cache
def _source_digest(backend: str) -> str:
    sources = compiler.sources(Path(__file__).with_name(f"{backend}.cu"))
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()


def _key(backend: str, shape: Shape, gpu: Gpu) -> str:
    """It covers the kernel's source, so a winner does not outlive the kernel that it was measured on."""
    identity = repr((_source_digest(backend), tuple(map(int, shape)), gpu))
    return f"{cache.TUNED}{backend}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


def remember(backend: str, shape: Shape, gpu: Gpu, tiling: Tiling) -> None:
    cache.write(_key(backend, shape, gpu), str(tiling).encode())
    forget_plans()


def recall(backend: str, shape: Shape, gpu: Gpu, allowed: Sequence[Tiling]) -> Tiling | None:
    name = cache.read(_key(backend, shape, gpu))
    return next((tiling for tiling in allowed if str(tiling).encode() == name), None) if name else None
