"""The tilings that `sparsetile tune` found fastest, kept in the cache beside the compiled kernels."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path

from sparsetile.ops.sparse24.cuda.tiling import Shape, Tiling
from sparsetile.runtime import cache, compiler
from sparsetile.runtime.driver import Card


@functools.cache
def _source_digest(backend: str) -> str:
    sources = compiler.sources(Path(__file__).with_name(f"{backend}.cu"))
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()


def _key(backend: str, shape: Shape, card: Card) -> str:
    """It covers the kernel's source, so a winner does not outlive the kernel that it was measured on."""
    identity = repr((_source_digest(backend), tuple(map(int, shape)), card))
    return f"{cache.TUNED}{backend}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


def remember(backend: str, shape: Shape, card: Card, tiling: Tiling) -> None:
    cache.write(_key(backend, shape, card), str(tiling).encode())


def recall(backend: str, shape: Shape, card: Card, allowed: Sequence[Tiling]) -> Tiling | None:
    name = cache.read(_key(backend, shape, card))
    return next((tiling for tiling in allowed if str(tiling).encode() == name), None) if name else None
