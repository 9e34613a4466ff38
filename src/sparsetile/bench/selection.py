"""The benchmark of `select_blocks`, timed against the dense attention that it is there to avoid."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import sparsetile
from sparsetile.bench.attention.cases import Case, Workspace
from sparsetile.bench.attention.jobs import make_trial
from sparsetile.bench.attention.peers import Peer
from sparsetile.bench.limits import Work
from sparsetile.bench.results import Record
from sparsetile.bench.runner import CheckFailedError, Job, Trial
from sparsetile.bench.timing import Call

METHODS = ("pooled", "antidiagonal")
_SAMPLED_ROWS = 10
_FILLER_KEYS = 128  # The mean of this many last keys fills a short group of keys.
_SLACK = 2e-4  # by which fp32 may move a mass, or a share of the row
_SHAPE = ("batch", "length", "heads", "kv_heads", "head_dim", "dtype", "causal")


@dataclass(frozen=True)
class Selection:
    case: Case  # the dense attention that has these queries and keys
    method: str
    stride: int | None  # None for the pooled estimator
    block: int
    top_p: float | None
    top_k: int | None

    def keywords(self) -> dict[str, Any]:
        keywords = {"method": self.method, "top_p": self.top_p, "top_k": self.top_k, "causal": self.case.causal}
        return keywords | {"block_size": self.block} | ({"stride": self.stride} if self.stride else {})

    def parameters(self) -> Record:
        shape = {key: value for key, value in self.case.parameters().items() if key in _SHAPE}
        own: Record = {"block": self.block, "method": self.method, "stride": self.stride}
        return shape | own | {"top_p": self.top_p, "top_k": self.top_k}

    def work(self) -> Work:
        """One dot product for each visible pair of groups, one read of q and k, and the mask's bytes."""
        case, planes, blocks = self.case, self.case.batch * self.case.heads, -(-self.case.length // self.block)
        token_pairs = case.length**2 / self.stride if self.stride else blocks**2
        flops = 2 * case.head_dim * planes * token_pairs / (2 if case.causal else 1)
        read = case.batch * case.length * (case.heads + case.key_heads) * case.head_dim * case.dtype.itemsize
        return Work(flops, read + planes * blocks**2, case.dtype)


def check(selection: Selection, q: Tensor, k: Tensor, keep: Tensor) -> None:
    """The sample holds the first and the last row of the whole mask."""
    chooser, sharing = random.Random(0), q.shape[2] // k.shape[2]
    places = {tuple(chooser.randrange(size) for size in keep.shape[:3]) for _ in range(_SAMPLED_ROWS)}
    for sequence, head, row in sorted(places | {(0, 0, 0), tuple(size - 1 for size in keep.shape[:3])}):
        first, end = row * selection.block, (row + 1) * selection.block
        keys = k[sequence, : end if selection.case.causal else None, head // sharing]
        masses = _masses(selection, q[sequence, first:end, head], keys, first)
        fault = _fault(selection, masses.cpu(), keep[sequence, head, row].cpu())
        if fault:
            raise CheckFailedError(f"row {row} of sequence {sequence}, head {head} {fault}")


def _cut(x: Tensor, size: int) -> Tensor:
    """The rows of a matrix in groups of `size`, the last filled up with zeros."""
    return torch.nn.functional.pad(x, (0, 0, 0, -len(x) % size)).unflatten(0, (-1, size))


def _masses(selection: Selection, q: Tensor, k: Tensor, first: int) -> Tensor:
    """The shares of the visible blocks, for a block of queries that starts at token `first`."""
    scale, stride = q.shape[1] ** -0.5, selection.stride
    filler = k[-_FILLER_KEYS:].double().mean(0).to(k.dtype).double()
    q, k = q.double(), k.double()
    if stride is None:
        counts = _cut(torch.ones_like(k[:, :1]), selection.block).sum(1)
        return (_cut(k, selection.block).sum(1) / counts @ q.mean(0) * scale + counts[:, 0].log()).softmax(0)
    if short := len(q) % stride:  # A short group of queries repeats them evenly.
        q = torch.cat((q[:-short], q[-short:][torch.arange(stride, device=q.device) * short // stride]))
    k = torch.cat((k, filler.expand(-len(k) % stride, -1)))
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


def _trial(selection: Selection, workspace: Workspace) -> Trial:
    q, k, _, _ = workspace.problem(selection.case).tensors

    def prepare() -> Call:
        call = partial(sparsetile.select_blocks, q, k, **selection.keywords())
        check(selection, q, k, call().to_dense())
        return call

    return Trial(selection.work(), prepare)


def make_jobs(selections: Sequence[Selection], device: torch.device, peers: Sequence[Peer]) -> list[Job]:
    """The peers race for the dense baseline only."""
    workspace = Workspace(device)

    def dense(selection: Selection) -> Trial:
        return make_trial(workspace.problem(selection.case), peers)

    return [
        Job(s.parameters(), [partial(_trial, s, workspace)], partial(dense, s), dense_key=s.case, overhead=True)
        for s in selections
    ]
