"""Turn 2:4 cases into jobs for the runner."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch

from sparsetile.bench.products import Product
from sparsetile.bench.runner import Job, Trial
from sparsetile.bench.sparse_gemm.cases import Case
from sparsetile.bench.sparse_gemm.peers import Peer
from sparsetile.bench.sparse_gemm.problem import Problem
from sparsetile.bench.timing import Call
from sparsetile.ops.sparse24.operators import backend_name


def _ours(problem: Problem) -> tuple[Product, bool]:
    return problem.ours, problem.case.layout == "linear"


def _trial(case: Case, device: torch.device, peers: Mapping[str, Peer]) -> Trial:
    problem = Problem(case, device)

    def checked(build: Peer) -> Call:
        product, by_token = build(problem)
        problem.check(product(), by_token)
        return product

    rivals = {name: partial(checked, peer) for name, peer in peers.items()}
    return Trial(backend_name(problem.call()), case.work(sparse=True), partial(checked, _ours), rivals)


def make_jobs(cases: Sequence[Case], device: torch.device, peers: Mapping[str, Peer]) -> list[Job]:
    return [Job(case.parameters(), [partial(_trial, case, device, peers)]) for case in cases]
