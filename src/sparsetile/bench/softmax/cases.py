"""The cases of the softmax benchmark."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sparsetile.bench.limits import dtype_name
from sparsetile.bench.results import Record

_DEFAULT_KINDS = ("padding", "causal", "backward")
_GPU_SHAPES = ((512, 16, 64, 64), (32, 16, 512, 512), (2, 16, 2048, 2048), (1, 4, 256, 131072))
_CPU_SHAPES = ((32, 4, 64, 64), (2, 2, 512, 512), (1, 1, 8, 131072))


@dataclass(frozen=True)
class Case:
    kind: str
    shape: tuple[int, ...]  # batch, heads, queries, keys
    dtype: torch.dtype

    def parameters(self) -> Record:
        sizes = dict(zip(("batch", "heads", "queries", "keys"), self.shape, strict=True))
        return {"kind": self.kind, **sizes, "dtype": dtype_name(self.dtype)}


def build_cases(
    device: torch.device, kinds: Sequence[str], shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, odd: bool
) -> list[Case]:
    """With `odd`, each shape is followed by its neighbour with one key fewer."""
    shapes = shapes or (_GPU_SHAPES if device.type == "cuda" else _CPU_SHAPES)
    shapes = [(*shape[:3], max(1, shape[3] - less)) for shape in shapes for less in range(1 + odd)]
    return [Case(kind, shape, dtype) for kind in kinds or _DEFAULT_KINDS for shape in dict.fromkeys(shapes)]
