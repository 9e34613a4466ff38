"""What the softmax benchmark runs on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sparsetile.bench.limits import Work, dtype_name
from sparsetile.bench.results import Record

SCALE = 0.125
DEFAULT_KINDS = ("padding", "causal", "backward")
_GPU_SHAPES = ((512, 16, 64, 64), (32, 16, 512, 512), (2, 16, 2048, 2048), (1, 4, 256, 131072))
_CPU_SHAPES = ((32, 4, 64, 64), (2, 2, 512, 512), (1, 1, 8, 131072))
_LOSS_SCALE = 256.0  # Keeps the gradients of wide rows clear of fp16's subnormal numbers.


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
    return [Case(kind, shape, dtype) for kind in kinds or DEFAULT_KINDS for shape in dict.fromkeys(shapes)]


class Problem:
    """A case's tensors. In a backward case, `x` is the gradient."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        self._generator = torch.Generator(device).manual_seed(0)
        self.x = self._normal(_LOSS_SCALE if case.kind == "backward" else 1 / SCALE)

    def _normal(self, deviation: float) -> Tensor:
        empty = torch.empty(self.case.shape, dtype=self.case.dtype, device=self.device)
        return empty.normal_(std=deviation, generator=self._generator)

    @cached_property
    def probs(self) -> Tensor:
        return self._normal(1.0).softmax(-1)

    @cached_property
    def mask(self) -> Tensor | None:
        """The case's mask, in a shape that broadcasts to x. Padding takes up to half of a sequence."""
        batch, _, queries, keys = self.case.shape
        if self.case.kind == "causal":
            return torch.ones(queries, keys, dtype=torch.bool, device=self.device).tril(keys - queries)
        if self.case.kind not in ("padding", "additive"):
            return None
        lengths = torch.randint(
            keys // 2 + 1, keys + 1, (batch, 1, 1, 1), generator=self._generator, device=self.device
        )
        keep = torch.arange(keys, device=self.device) < lengths
        return keep if self.case.kind == "padding" else torch.where(keep, 0, -torch.inf).to(self.case.dtype)

    def work(self) -> Work:
        """One write of every element, and one read of each input's, but for those that causality hides."""
        reads = 2.0 if self.case.kind == "backward" else 1.0
        if self.case.kind == "causal" and self.mask is not None:
            reads = int(self.mask.count_nonzero()) / self.mask.numel()
        return Work(0.0, (1 + reads) * self.x.nbytes, self.case.dtype)
