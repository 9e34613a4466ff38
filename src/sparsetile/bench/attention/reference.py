"""Check a result against the plain formula in fp32, on a sample of sequences, heads and rows."""

import os
import random
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetile.bench.attention.cases import Problem
from sparsetile.bench.runner import CheckFailedError
from sparsetile.ops.attention.dropout import kept_entries

_GROUP = 16  # Rows are sampled in the groups that share dropout's random words.
_SAMPLED_GROUPS = 8
_SCORES_AT_ONCE = 1 << 26
_ROUNDING_STEPS = 3.0
_STEP_OF_PRECISION = {"fp16": 2.0**-10, "bf16": 2.0**-7, "tf32": 2.0**-9, "int8": 2.0**-5}
_SMALLEST_STEP = 1e-5  # The reference itself is in fp32.


class _Expected(NamedTuple):
    """Rows of one head of one sequence."""

    name: str  # "out", "dq", "dk" or "dv"
    sequence: int
    head: int
    rows: Tensor
    values: Tensor
    weight: Tensor  # For each row, the sum of its squared probabilities: the variance that unit normal inputs give it.


class Reference:
    """The sample always holds the first head of the first sequence and the last head of the last.

    Forward cases sample rows. A key's gradient depends on every query, so cases with gradients take whole heads.
    So do 8-bit cases, whose error a sample would misjudge: under a causal mask, the first rows are much larger.
    `seed_offset` is dropout's random state, or None for no dropout.
    """

    def __init__(self, problem: Problem, seed_offset: Tensor | None = None) -> None:
        self._problem, self._seed_offset, case = problem, seed_offset, problem.case
        self._chooser = random.Random(0)
        planes = {(0, 0), (case.batch - 1, case.key_heads - 1)}
        self._whole_heads = case.gradients or case.in_8_bits
        if not self._whole_heads:
            planes.add((self._chooser.randrange(case.batch), self._chooser.randrange(case.key_heads)))
        self._expected = [part for plane in sorted(planes) for part in self._key_head(*plane)]

    def error(self, out: Tensor) -> float:
        """The norm of a forward result's difference from the reference, over the reference's norm."""
        rows = torch.cat([out[part.sequence, :, part.head][part.rows] for part in self._expected])
        expected = torch.cat([part.values for part in self._expected])
        return float((rows.float() - expected).norm() / expected.norm())

    def check(self, results: Mapping[str, Tensor], precision: str | None = None) -> None:
        """Raise `CheckFailedError` if a row of "out", "dq", "dk" or "dv" is off by more than rounding explains.

        `precision` is that of the results, if it is not the case's.
        """
        tolerance = self._tolerance(precision)
        for part in self._expected:
            rows = results[part.name].detach()[part.sequence, :, part.head][part.rows]
            typical = (part.weight * part.values.shape[-1]).sqrt()
            size = part.values.norm(dim=-1) + typical + 0.1 * typical.mean()
            error = (rows.float() - part.values).norm(dim=-1)
            wrong = ~(error <= tolerance * size)
            if wrong.any():
                first = int(wrong.nonzero()[0])
                raise CheckFailedError(
                    f"{part.name} of sequence {part.sequence}, head {part.head}, token {int(part.rows[first])} is off "
                    f"by {float(error[first] / size[first]):.2g} of its size; {tolerance:.2g} is allowed"
                )

    def _tolerance(self, precision: str | None) -> float:
        case = self._problem.case
        precision = precision or case.precision or os.environ.get("SPARSETILE_ATTENTION_PRECISION", "")
        return _ROUNDING_STEPS * max(torch.finfo(case.dtype).eps, _STEP_OF_PRECISION.get(precision, _SMALLEST_STEP))

    def _row_groups(self) -> list[Tensor]:
        """The groups of rows to compute, in batches that fit in memory."""
        case, device = self._problem.case, self._problem.device
        count = -(-case.queries // _GROUP)
        if self._whole_heads:
            return list(torch.arange(count, device=device).split(max(1, _SCORES_AT_ONCE // case.length // _GROUP)))
        chosen = {0, count - 1, *self._chooser.sample(range(count), min(count, _SAMPLED_GROUPS))}
        return [torch.tensor(sorted(chosen), device=device)]

    def _key_head(self, sequence: int, key_head: int) -> list[_Expected]:
        """The expected results of one key head and of the query heads that read it."""
        case, tensors = self._problem.case, self._problem.tensors
        k, v = (t.detach()[sequence, :, key_head].float() for t in (tensors.k, tensors.v))
        dk, dv, key_weight = torch.zeros_like(k), torch.zeros_like(v), torch.zeros_like(k[:, 0])
        in_group, scale = torch.arange(_GROUP, device=k.device), case.head_dim**-0.5
        sharing, parts = case.heads // case.key_heads, []
        for head in range(key_head * sharing, (key_head + 1) * sharing):
            pieces = []
            for groups in self._row_groups():
                rows = (groups[:, None] * _GROUP + in_group).flatten()
                rows = rows[rows < case.queries]
                q = tensors.q.detach()[sequence, :, head][rows].float()
                p = self._hide(q * scale @ k.T, sequence, head, rows).softmax(-1)
                dropped = self._drop(p, sequence, head, groups)
                out, squares = dropped @ v, torch.maximum(p, dropped).square_()
                piece = [rows, squares.sum(-1), out]
                if tensors.grad_out is not None:
                    grad = tensors.grad_out[sequence, :, head][rows].float()
                    grad_scores = (grad @ v.T).mul_(dropped).addcmul_(p, (grad * out).sum(-1, keepdim=True), value=-1)
                    dk.addmm_(grad_scores.T, q, alpha=scale)
                    dv.addmm_(dropped.T, grad)
                    key_weight += squares.sum(0)
                    piece.append(grad_scores @ k * scale)
                pieces.append(piece)
            rows, weight, *values = (torch.cat(column) for column in zip(*pieces, strict=True))
            parts += [
                _Expected(n, sequence, head, rows, x, weight) for n, x in zip(("out", "dq"), values, strict=False)
            ]
        if case.gradients:
            keys = torch.arange(case.length, device=k.device)
            parts += [_Expected(n, sequence, key_head, keys, x, key_weight) for n, x in (("dk", dk), ("dv", dv))]
        return parts

    def _hide(self, scores: Tensor, sequence: int, head: int, rows: Tensor) -> Tensor:
        case, keep, pairs, bias = self._problem.case, self._problem.keep, self._problem.pairs, self._problem.bias
        keys = torch.arange(case.length, device=scores.device)
        if bias is not None:
            bias = bias.expand(case.batch, case.heads, case.queries, case.length)[sequence, head][rows]
            scores = scores.masked_fill_(~bias, -torch.inf) if bias.dtype == torch.bool else scores.add_(bias)
        if pairs:
            scores.masked_fill_(~pairs.sees(rows, case.length), -torch.inf)
        if keep is not None:
            kept = keep[sequence % len(keep), head % keep.shape[1]][rows // case.block].repeat_interleave(
                case.block, -1
            )
            scores.masked_fill_(~kept[:, : case.length], -torch.inf)
        return scores.masked_fill_(keys > rows[:, None], -torch.inf) if case.causal else scores

    def _drop(self, p: Tensor, sequence: int, head: int, groups: Tensor) -> Tensor:
        if self._seed_offset is None:
            return p
        case = self._problem.case
        b, h = torch.tensor((sequence, head), device=p.device)
        key_groups = torch.arange(-(-case.length // _GROUP), device=p.device)
        kept = kept_entries(self._seed_offset, b, h, groups, key_groups, case.dropout)
        return p * kept[: p.shape[0], : case.length] / (1 - case.dropout)
