"""Turn attention cases into jobs for the runner."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

import sparsetile
from sparsetile.bench.attention import ours
from sparsetile.bench.attention.cases import Case
from sparsetile.bench.attention.ours import Kernel
from sparsetile.bench.attention.peers import Peer
from sparsetile.bench.attention.problem import Problem, Workspace
from sparsetile.bench.attention.reference import Reference
from sparsetile.bench.runner import Job, Trial
from sparsetile.bench.timing import Call

Build = Callable[[Problem], Kernel]

VARIANTS: dict[str, Build] = {"deterministic": partial(ours.kernel_of, deterministic=True), "drop-in": ours.drop_in}


def _results(problem: Problem, kernel: Kernel) -> dict[str, Tensor]:
    q, k, v, grad_out = problem.tensors
    out = kernel(q, k, v)
    if grad_out is None:
        return {"out": out}
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), grad_out)
    return {"out": out, "dq": dq, "dk": dk, "dv": dv}


def timed_call(problem: Problem, kernel: Kernel) -> Call:
    """The passes that the case asks for. Backward alone runs again and again on the graph of one forward call."""
    q, k, v, grad_out = problem.tensors
    if problem.case.passes == "forward":
        return partial(kernel, q, k, v)
    if problem.case.passes == "backward":
        return partial(torch.autograd.grad, kernel(q, k, v), (q, k, v), grad_out, retain_graph=True)
    return partial(_results, problem, kernel)


def _next_dropout_state(device: torch.device) -> Tensor:
    """The state that the next call with dropout will draw."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        return sparsetile.dropout_state(device)


class Checker:
    """Prepares contenders on one problem: each is run, checked, and returned as the call to time."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._without_dropout = cache(partial(Reference, problem))

    def ours(self, build: Build) -> Call:
        problem, kernel = self._problem, build(self._problem)
        state = _next_dropout_state(problem.device) if problem.case.dropout else None
        results = _results(problem, kernel)
        (self._without_dropout() if state is None else Reference(problem, state)).check(results)
        return timed_call(problem, kernel)

    def peer(self, build: Build) -> Call:
        """A peer draws its own dropout mask, so it is checked with dropout off."""
        problem, kernel = self._problem, build(self._problem)
        results = _results(problem, kernel)
        if problem.case.dropout:
            results = _results(problem, build(replace(problem, case=replace(problem.case, dropout=0.0))))
        self._without_dropout().check(results)
        return timed_call(problem, kernel)


def make_trial(problem: Problem, peers: Sequence[Peer], variants: Sequence[str] = ()) -> Trial:
    checker, sparse = Checker(problem), problem.keep is not None
    return Trial(
        backend=ours.backend(problem),
        work=problem.work(),
        ours=partial(checker.ours, ours.kernel_of),
        peers={p.name: partial(checker.peer, p.build) for p in peers if (p.sparse if sparse else p.dense)},
        variants={name: partial(checker.ours, VARIANTS[name]) for name in variants},
        facts={"sparsity": problem.sparsity()} if sparse else {},
    )


def make_jobs(
    cases: Sequence[Case], device: torch.device, peers: Sequence[Peer], variants: Sequence[str] = ()
) -> list[Job]:
    workspace = Workspace(device)

    def trial(case: Case, seed: int, variants: Sequence[str]) -> Trial:
        return make_trial(workspace.problem(case, seed), peers, variants)

    return [
        Job(
            case.parameters(),
            trials=[partial(trial, case, seed, variants) for seed in range(case.masks)],
            dense=None if case.sparsity is None else partial(trial, case.dense(), 0, ()),
            dense_key=case.dense(),
        )
        for case in cases
    ]
