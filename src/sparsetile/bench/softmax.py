"""The benchmark of softmax and its backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

import sparsetile
from sparsetile.bench.limits import Work, dtype_name
from sparsetile.bench.results import Record
from sparsetile.bench.runner import NEEDS_A_GPU, CheckFailedError, Job, NotApplicableError, Trial, as_peer, why_missing

Kernel = Callable[[], Tensor]

DISTRIBUTIONS = ("quack-kernels", "nvidia-cutlass-dsl")
KINDS = ("padding", "additive", "causal", "unmasked", "backward")
SCALE = 0.125
_LOSS_SCALE = 256.0  # Keeps the gradients of wide rows clear of fp16's subnormal numbers.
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


def plain_forward(x: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = x * scale
    if mask is not None:
        scores = torch.where(mask, scores, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1)


def plain_backward(grad: Tensor, probs: Tensor, scale: float) -> Tensor:
    return torch._softmax_backward_data(grad, probs, -1, grad.dtype) * scale


def check(problem: Problem, result: Tensor, bare: bool = False) -> None:
    """Compares every element with the formula in fp32. PyTorch's NaN for a row with nothing visible is not compared."""
    scale, info = 1.0 if bare else SCALE, torch.finfo(result.dtype)
    result = result.view(problem.x.shape)
    if problem.case.kind == "backward":
        want = plain_backward(problem.x.float(), problem.probs.float(), scale)
        size = want.abs() + problem.probs * (scale * problem.x.abs().amax(-1, keepdim=True).float())
    else:
        size = want = plain_forward(problem.x.float(), None if bare else problem.mask, scale)
    allowed = max(2 * info.eps, 1e-4) * (size + max(info.smallest_normal, 1e-30))
    wrong = ~(((result - want).abs_() <= allowed) | want.isnan())
    if wrong.any():
        raise CheckFailedError(f"{int(wrong.sum())} of {wrong.numel()} values differ from the formula in fp32")


class Peer(NamedTuple):
    name: str
    build: Callable[[Problem], Kernel]
    bare: bool = False  # It takes neither a mask nor a scale.


def _pytorch(name: str, problem: Problem) -> Kernel:
    if problem.case.kind == "backward":
        return partial(as_peer(name, plain_backward), problem.x, problem.probs, SCALE)
    return partial(as_peer(name, plain_forward), problem.x, problem.mask, SCALE)


def _quack(problem: Problem) -> Kernel:
    if problem.x.shape[-1] * problem.x.itemsize % 16:
        raise NotApplicableError("has no kernel for rows that are not a multiple of 16 bytes")
    module, rows = import_module("quack.softmax"), problem.x.flatten(0, -2)
    if problem.case.kind == "backward":
        return partial(module.softmax_bwd, rows, problem.probs.flatten(0, -2))
    return partial(module.softmax_fwd, rows)


_PEERS = {
    "eager": Peer("eager", partial(_pytorch, "eager")),
    "compiled": Peer("compiled", partial(_pytorch, "compiled")),
    "quack": Peer("quack unmasked", _quack, bare=True),
}
FAMILIES = tuple(_PEERS)


def _why_no_quack(device: torch.device) -> str | None:
    return why_missing("quack.softmax", "quack-kernels") if device.type == "cuda" else NEEDS_A_GPU


def default_families(device: torch.device) -> tuple[str, ...]:
    """On a CPU, compiling is slow and has to be asked for."""
    return FAMILIES if device.type == "cuda" else ("eager",)


def find_peers(families: Sequence[str], device: torch.device) -> tuple[list[Peer], dict[str, str]]:
    """The peers that are here, and why the others are not."""
    reason = _why_no_quack(device) if "quack" in families else None
    absent = {"quack": reason} if reason else {}
    return [_PEERS[family] for family in families if family not in absent], absent


def _ours(problem: Problem) -> Kernel:
    if problem.case.kind == "backward":
        return partial(sparsetile.softmax_backward, problem.x, problem.probs, scale=SCALE)
    if problem.case.kind == "causal":
        return partial(sparsetile.softmax, problem.x, scale=SCALE, causal=True)
    key_mask = None if problem.mask is None else problem.mask[:, 0, 0]
    return partial(sparsetile.softmax, problem.x, scale=SCALE, key_mask=key_mask)


def _checked(contender: Peer, problem: Problem) -> Kernel:
    kernel = contender.build(problem)
    check(problem, kernel(), contender.bare)
    return kernel


def _trial(case: Case, device: torch.device, peers: Sequence[Peer]) -> Trial:
    problem = Problem(case, device)
    return Trial(
        work=problem.work(),
        ours=partial(_checked, Peer("", _ours), problem),
        peers={peer.name: partial(_checked, peer, problem) for peer in peers},
    )


def make_jobs(cases: Sequence[Case], device: torch.device, peers: Sequence[Peer]) -> list[Job]:
    return [Job(case.parameters(), [partial(_trial, case, device, peers)]) for case in cases]
