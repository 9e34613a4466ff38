"""Check a sample of a mask's rows against the plain formula in float64."""

import math
import random

import torch
from torch import Tensor

from sparsetile.bench.runner import CheckFailedError
from sparsetile.bench.selection.cases import Selection

_SAMPLED_ROWS = 10
_SLACK = 2e-4  # by which fp32 may move a mass, or a share of the row


def check(selection: Selection, q: Tensor, k: Tensor, keep: Tensor) -> None:
    """The sample holds the first and the last row of the whole mask."""
    chooser, sharing = random.Random(0), q.shape[2] // k.shape[2]
    places = {tuple(chooser.randrange(size) for size in keep.shape[:3]) for _ in range(_SAMPLED_ROWS)}
    for sequence, head, row in sorted(places | {(0, 0, 0), tuple(size - 1 for size in keep.shape[:3])}):
        first, end = row * selection.block, (row + 1) * selection.block
        keys = k[sequence, : end if selection.case.causal else None, head // sharing]
        masses = _masses(selection, q[sequence, first:end, head].double(), keys.double(), first)
        fault = _fault(selection, masses.cpu(), keep[sequence, head, row].cpu())
        if fault:
            raise CheckFailedError(f"row {row} of sequence {sequence}, head {head} {fault}")


def _cut(x: Tensor, size: int) -> Tensor:
    """The rows of a matrix in groups of `size`, the last filled up with zeros."""
    return torch.nn.functional.pad(x, (0, 0, 0, -len(x) % size)).unflatten(0, (-1, size))


def _masses(selection: Selection, q: Tensor, k: Tensor, first: int) -> Tensor:
    """The shares of the visible blocks, for a block of queries that starts at token `first`."""
    scale, stride = q.shape[1] ** -0.5, selection.stride
    if stride is None:
        means = _cut(k, selection.block).sum(1) / _cut(torch.ones_like(k[:, :1]), selection.block).sum(1)
        return (means @ q.mean(0) * scale).softmax(0)
    scores = torch.einsum("iud,jud->ij", _cut(q, stride).flip(1), _cut(k, stride)) * scale / stride
    if selection.case.causal:
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(first // stride + 1), -math.inf)
    return _cut(scores.softmax(1).T, selection.block // stride).sum((1, 2)) / len(scores)


def _fault(selection: Selection, masses: Tensor, row: Tensor) -> str | None:
    kept, forced = row[: len(masses)], torch.zeros(len(masses), dtype=torch.bool)
    forced[[0, -1]] = selection.case.causal
    if row[len(masses) :].any() or not kept[forced].all():
        return "keeps a hidden block, or lacks the first or the diagonal one"
    chosen, left = masses[kept & ~forced], masses[~kept]
    if len(chosen) and len(left) and left.max() > chosen.min() * (1 + _SLACK):
        return f"keeps a block of mass {chosen.min():.4g} but not one of {left.max():.4g}"
    count, held = int(kept.sum()), float(masses[kept].sum())
    top_p, top_k = selection.top_p or 1.0, selection.top_k or math.inf
    too_few = len(left) and count < top_k and (top_p == 1 or held < top_p - _SLACK)
    too_many = len(chosen) and (count > top_k or held - chosen.min() > top_p + _SLACK)
    return f"keeps {count} blocks, which hold {held:.4f} of its mass" if too_few or too_many else None
