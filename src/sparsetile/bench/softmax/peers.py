"""Other ways to compute a softmax."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetile.bench.peers import NEEDS_A_CARD, as_peer, why_missing
from sparsetile.bench.runner import NotApplicableError
from sparsetile.bench.softmax.problem import SCALE, Problem
from sparsetile.bench.softmax.reference import plain_backward, plain_forward

DISTRIBUTIONS = ("quack-kernels", "nvidia-cutlass-dsl")

Kernel = Callable[[], Tensor]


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
    return why_missing("quack.softmax", "quack-kernels") if device.type == "cuda" else NEEDS_A_CARD


def default_families(device: torch.device) -> tuple[str, ...]:
    """On a CPU, compiling is slow and has to be asked for."""
    return FAMILIES if device.type == "cuda" else ("eager",)


def find_peers(families: Sequence[str], device: torch.device) -> tuple[list[Peer], dict[str, str]]:
    """The peers that are here, and why the others are not."""
    reason = _why_no_quack(device) if "quack" in families else None
    absent = {"quack": reason} if reason else {}
    return [_PEERS[family] for family in families if family not in absent], absent
