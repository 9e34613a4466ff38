"""A case's tensors, and the work that they stand for."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetile.bench.attention.cases import Case
from sparsetile.bench.limits import Work
from sparsetile.ops.attention.arguments import operand_precision

_FLOPS_OVER_FORWARD = {"forward": 1.0, "backward": 2.5, "forward+backward": 3.5}
_BYTES_OVER_FORWARD = {"forward": 1.0, "backward": 2.0, "forward+backward": 3.0}
_OPERANDS = {"ieee": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Tensors(NamedTuple):
    """All are `(batch, tokens, heads, head_dim)` and unit normal."""

    q: Tensor
    k: Tensor
    v: Tensor
    grad_out: Tensor | None


def random_tensors(case: Case, device: torch.device) -> Tensors:
    generator = torch.Generator(device).manual_seed(0)

    def draw(tokens: int, heads: int) -> Tensor:
        shape = (case.batch, tokens, heads, case.head_dim)
        return torch.randn(shape, dtype=case.dtype, device=device, generator=generator)

    sizes = ((case.queries, case.heads), (case.length, case.key_heads), (case.length, case.key_heads))
    q, k, v = (draw(*size).requires_grad_(case.gradients) for size in sizes)
    return Tensors(q, k, v, draw(*sizes[0]) if case.gradients else None)


def random_keep(case: Case, device: torch.device, seed: int = 0) -> Tensor | None:
    """Bool `(1, heads or 1, blocks, blocks)`. Each row keeps `max(1, int(density * visible))` random blocks."""
    if case.sparsity is None:
        return None
    blocks = -(-case.length // case.block)
    columns = torch.arange(blocks, device=device)
    visible = (columns + 1 if case.causal else torch.full_like(columns, blocks))[:, None]
    counts = (visible.double() * (1 - case.sparsity) + 1e-9).long().clamp(min=1)
    shape = (1, case.heads if case.pattern_per_head else 1, blocks, blocks)
    draws = torch.rand(shape, device=device, generator=torch.Generator(device).manual_seed(seed))
    order = draws.masked_fill(columns >= visible, 2.0).argsort(-1)
    return torch.zeros(shape, dtype=torch.bool, device=device).scatter(-1, order, (columns < counts).expand(shape))


@dataclass(frozen=True, eq=False)
class Problem:
    case: Case
    tensors: Tensors
    keep: Tensor | None  # as from `random_keep`; nothing above the diagonal if the case is causal

    @property
    def device(self) -> torch.device:
        return self.tensors.q.device

    def for_every_head(self, tensor: Tensor) -> Tensor:
        """A copy of a tensor that is laid out like `keep`, with a plane for each sequence and head."""
        return tensor.expand(self.case.batch, self.case.heads, *tensor.shape[2:]).contiguous()

    def sparsity(self) -> float:
        """The share of the visible blocks that is skipped."""
        if self.keep is None:
            return 0.0
        _, planes, _, blocks = self.keep.shape
        visible = blocks * (blocks + 1) / 2 if self.case.causal else blocks * blocks
        return 1 - int(self.keep.sum()) / planes / visible

    def work(self) -> Work:
        case = self.case
        pairs, keys_read = self._pairs_and_keys_read()
        flops = 4 * case.head_dim * pairs * case.batch * case.heads
        rows = 2 * case.batch * (case.queries * case.heads + keys_read * case.key_heads)  # q, out, k and v
        moved = rows * case.head_dim * case.dtype.itemsize
        moved *= _BYTES_OVER_FORWARD[case.passes]
        return Work(flops * _FLOPS_OVER_FORWARD[case.passes], moved, *self._operands())

    def _operands(self) -> tuple[torch.dtype, bool]:
        """What our inner products multiply, as in `Work`. A CPU is no faster for a lower precision."""
        if not self.tensors.q.is_cuda:
            return self.case.dtype, False
        precision = operand_precision(self.case.precision, self.tensors.q)
        return _OPERANDS[precision], precision == "tf32"

    def _pairs_and_keys_read(self) -> tuple[float, float]:
        """For one head. A causal diagonal block counts half."""
        case = self.case
        if self.keep is None:
            return case.queries * case.length / (2 if case.causal else 1), case.length
        starts = torch.arange(0, case.length, case.block, dtype=torch.float64, device=self.device)
        sizes = (case.length - starts).clamp(max=case.block)
        areas = sizes[:, None] * sizes
        if case.causal:
            areas.diagonal().div_(2)
        planes = self.keep.shape[1]
        return float((self.keep.sum(1) * areas).sum()) / planes, float((self.keep.any(-2) * sizes).sum()) / planes


def make_problem(case: Case, device: torch.device, seed: int = 0) -> Problem:
    return Problem(case, random_tensors(case, device), random_keep(case, device, seed))


class Workspace:
    """Makes problems that share q, k and v for as long as their shape stays the same."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._held: dict[tuple[object, ...], Tensors] = {}

    def problem(self, case: Case, seed: int = 0) -> Problem:
        sizes = (case.batch, case.queries, case.length, case.heads, case.key_heads, case.head_dim)
        key = (*sizes, case.dtype, case.gradients)
        if key not in self._held:
            self._held.clear()
            if self.device.type == "cuda":
                torch.cuda.empty_cache()
            self._held[key] = random_tensors(case, self.device)
        return Problem(case, self._held[key], random_keep(case, self.device, seed))
