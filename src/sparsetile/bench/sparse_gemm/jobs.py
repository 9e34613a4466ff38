"""Turn 2:4 cases into jobs for the runner, and say what their results mean."""

from collections.abc import Mapping
from functools import partial

import torch

from sparsetile.bench.limits import Limits, Work
from sparsetile.bench.products import Product
from sparsetile.bench.results import Row
from sparsetile.bench.runner import Job, Trial
from sparsetile.bench.sparse_gemm.peers import CUSPARSELT, Peer, dense_name
from sparsetile.bench.sparse_gemm.problem import Case, Problem
from sparsetile.bench.timing import Call
from sparsetile.ops.sparse24.operators import backend_name

_LAUNCH_MS = 0.005  # A product with less work than this is mostly the launch.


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


def make_job(case: Case, device: torch.device, peers: Mapping[str, Peer]) -> Job:
    return Job(case.parameters(), [partial(_trial, case, device, peers)])


def _expectation(case: Case, limits: Limits, backend: str) -> str:
    if backend == "torch":
        return "the torch back end expands the weight, so expect dense to win"
    sparse, dense_ms = case.work(sparse=True), limits.least_ms(case.work(sparse=False))
    if dense_ms < _LAUNCH_MS:
        return "bound by the launch, so expect no gain"
    least_ms = limits.least_ms(sparse)
    bound = "memory" if limits.least_ms(Work(0, sparse.bytes, sparse.dtype)) == least_ms else "arithmetic"
    return f"bound by {bound}, so expect at most {dense_ms / least_ms:.2f}x"


def verdict(case: Case, row: Row, limits: Limits) -> str | None:
    """One line on what bounds the case, the gain to expect, and the gain found."""
    found = row.measurement
    if found is None:
        return None
    parts = [_expectation(case, limits, found.backend)]
    if dense := found.peers.get(dense_name(limits.device)):
        gain = dense.ms / found.ours.ms
        parts.append(f"got {gain:.2f}x" + (", dense wins" if gain < 1 else ""))
    if (vendor := found.peers.get(CUSPARSELT)) and vendor.host_us:
        parts.append(f"eager cuSPARSELt {max(vendor.host_us, vendor.ms * 1e3):.0f} us")
    values = case.parameters()
    return f"{'x'.join(map(str, case.size))} {values['dtype']} {case.layout}: {'; '.join(parts)}"
