"""Turn softmax cases into jobs for the runner."""

from collections.abc import Sequence
from functools import partial

import torch

import sparsetile
from sparsetile.bench.runner import Job, Trial
from sparsetile.bench.softmax.cases import Case
from sparsetile.bench.softmax.peers import Kernel, Peer
from sparsetile.bench.softmax.problem import SCALE, Problem
from sparsetile.bench.softmax.reference import check
from sparsetile.ops.softmax.api import backend_of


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
        backend=backend_of(problem.x),  # Every back end that takes x takes these masks and gradients too.
        work=problem.work(),
        ours=partial(_checked, Peer("", _ours), problem),
        peers={peer.name: partial(_checked, peer, problem) for peer in peers},
    )


def make_jobs(cases: Sequence[Case], device: torch.device, peers: Sequence[Peer]) -> list[Job]:
    return [Job(case.parameters(), [partial(_trial, case, device, peers)]) for case in cases]
