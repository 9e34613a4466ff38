"""sparsetile's public functions as the benchmarks call them, and attention cases as jobs for the runner."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import sparsetile
from sparsetile.bench.attention.cases import Case, Kernel, Problem, Scaled, Workspace
from sparsetile.bench.attention.masks import block_mask, mask_bytes
from sparsetile.bench.attention.peers import Peer
from sparsetile.bench.attention.reference import Reference
from sparsetile.bench.results import BUILDING, IN_16_BITS, Record
from sparsetile.bench.runner import CheckFailedError, Job, Trial
from sparsetile.bench.timing import Call

Build = Callable[[Problem], Kernel]

_LARGEST_ERROR_ON_NORMAL_INPUTS = 0.25  # Rounding to 8 bits explains a few percent. An ignored mask gives far more.


def attention(problem: Problem, deterministic: bool = False) -> Kernel:
    case = problem.case
    options: dict[str, Any] = {"causal": case.causal, "dropout": case.dropout, "precision": case.precision}
    return partial(
        sparsetile.attention, block_mask=block_mask(problem), bias=problem.bias, deterministic=deterministic, **options
    )


def building(problem: Problem) -> Kernel:
    """Builds its mask in every call."""
    return lambda q, k, v: attention(problem)(q, k, v)


def one_sequence(problem: Problem, deterministic: bool = False) -> Kernel:
    """Views the batch as one sequence, and its result as a batch again. The check then never sees the whole length."""
    joined = attention(problem, deterministic)
    return lambda q, k, v: joined(*(t.flatten(0, 1).unsqueeze(0) for t in (q, k, v))).view(*q.shape[:3], -1)


def drop_in(problem: Problem, deterministic: bool = False) -> Kernel:
    """The varlen drop-in, which builds its mask in every call."""
    from sparsetile.compat.block_sparse_attn import block_sparse_attn_func

    case, device = problem.case, problem.device
    assert problem.keep is not None
    starts = torch.arange(case.batch + 1, dtype=torch.int32, device=device) * case.length
    head_types = torch.ones(case.heads, dtype=torch.int32, device=device)
    mask = (starts, starts, head_types, None, problem.for_every_head(problem.keep), case.length, case.length)
    options: dict[str, Any] = {"p_dropout": case.dropout, "deterministic": deterministic, "is_causal": case.causal}

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out: Any = block_sparse_attn_func(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *mask, **options)
        return out.view_as(q)

    return kernel


def kernel_of(problem: Problem, deterministic: bool = False) -> Kernel:
    """The function that the case goes through."""
    if problem.case.entry == "attention_with_cache":
        lengths = torch.full((problem.case.batch,), problem.case.length, dtype=torch.int32, device=problem.device)
        return partial(sparsetile.attention_with_cache, cache_seqlens=lengths, precision=problem.case.precision)
    builders = {"attention": attention, "drop-in": drop_in, "one sequence": one_sequence}
    return builders[problem.case.entry](problem, deterministic)


VARIANTS: dict[str, Build] = {
    "deterministic": partial(kernel_of, deterministic=True),
    "drop-in": drop_in,
    BUILDING: building,
}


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


def _trial_in_8_bits(problem: Problem, peers: Sequence[Peer], facts: dict[str, float]) -> Trial:
    """Preparing a contender adds its error to the facts. On hard inputs a peer's error is a finding, not a failure."""
    case, reference = problem.case, cache(partial(Reference, problem))

    def ours(key: str, precision: str) -> Call:
        kernel = attention(replace(problem, case=replace(case, precision=precision)))
        results = _results(problem, kernel)
        reference().check(results, precision)
        facts[key] = reference().error(results["out"])
        return timed_call(problem, kernel)

    def peer(name: str, build: Build) -> Call:
        call = timed_call(problem, build(problem))
        out: Any = call()
        error = reference().error(out.values.float() * out.scale if isinstance(out, Scaled) else out)
        if not error < (_LARGEST_ERROR_ON_NORMAL_INPUTS if case.inputs in (None, "normal") else math.inf):
            raise CheckFailedError(f"its error is {error:.0%}")
        facts[f"{name} error"] = error
        return call

    return Trial(
        work=problem.work(),
        ours=partial(ours, "error", "int8"),
        peers={p.name: partial(peer, p.name, p.build) for p in peers},
        variants={IN_16_BITS: partial(ours, f"{IN_16_BITS} error", "fp16" if case.dtype == torch.float16 else "bf16")},
        facts=facts,
    )


def make_trial(problem: Problem, peers: Sequence[Peer], variants: Sequence[str] = ()) -> Trial:
    checker, sparse = Checker(problem), problem.keep is not None
    peers = [peer for peer in peers if (peer.sparse if sparse else peer.dense)]
    facts: dict[str, float] = {}
    if sparse:
        facts = {"mask_bytes": mask_bytes(problem)} if problem.case.row_blocks else {"sparsity": problem.sparsity()}
    if problem.pairs and problem.pairs.ranges and problem.case.passes != "backward":
        variants = [*variants, BUILDING]
    if problem.case.in_8_bits:
        return _trial_in_8_bits(problem, peers, facts)
    return Trial(
        work=problem.work(),
        ours=partial(checker.ours, kernel_of),
        peers={p.name: partial(checker.peer, p.build) for p in peers},
        variants={name: partial(checker.ours, VARIANTS[name]) for name in variants},
        facts=facts,
    )


def _what_building_adds(row: Record) -> Record:
    return {f"{BUILDING} adds": ratio - 1} if (ratio := row.get(f"{BUILDING} over ours")) else {}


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
            more_columns=_what_building_adds,
        )
        for case in cases
    ]
