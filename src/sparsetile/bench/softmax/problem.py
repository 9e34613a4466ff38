"""A case's tensors, and the work that they stand for."""

from functools import cached_property

import torch
from torch import Tensor

from sparsetile.bench.limits import Work
from sparsetile.bench.softmax.cases import Case

SCALE = 0.125
_LOSS_SCALE = 256.0  # Keeps the gradients of wide rows clear of fp16's subnormal numbers.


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
