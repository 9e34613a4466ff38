"""Race every tiling of one 2:4 GEMM, and keep the winner."""

from functools import partial
from typing import Any, NamedTuple

import torch

import sparsetile
from sparsetile.bench.runner import CheckFailedError
from sparsetile.bench.sparse_gemm import Case, Problem
from sparsetile.bench.timing import Effort, race
from sparsetile.ops.sparse24 import hopper, portable
from sparsetile.ops.sparse24.call import Call
from sparsetile.ops.sparse24.cuda.launch import shape_of
from sparsetile.ops.sparse24.cuda.tiling import Tiling, remember
from sparsetile.ops.sparse24.operation import spec_of
from sparsetile.runtime import driver

_BACKENDS: dict[str, Any] = {"hopper": hopper, "portable": portable}
_NOISE = 0.01  # A smaller lead does not unseat the default.


class Search(NamedTuple):
    backend: str
    default: Tiling
    winner: Tiling
    ms: dict[Tiling, float]


def pick_winner(ms: dict[Tiling, float], default: Tiling) -> Tiling:
    fastest = min(ms, key=ms.__getitem__)
    return fastest if ms[fastest] < (1 - _NOISE) * ms[default] else default


def search(case: Case, device: torch.device, keep: bool) -> Search:
    """Checks each tiling's result first. A wrong one raises, and then nothing is kept."""
    problem = Problem(case, device)
    with sparsetile.trace() as calls:
        out = problem.ours()
    name = calls[-1].backend
    if name not in _BACKENDS:
        raise ValueError(f"this GEMM runs on the {name} back end, which has nothing to tune")
    (rows, _, columns), transposed = case.size, case.layout != "linear"
    tensors = problem.b if transposed else problem.x, problem.sparse._packed, None, None, None, None, out
    call = Call(*tensors, rows, columns, case.dtype, transposed=transposed)
    backend, gpu, spec = _BACKENDS[name], driver.gpu(out.get_device()), spec_of(call)
    shape = shape_of(spec)
    gemms = {tiling: partial(backend.plan(spec, tiling), call) for tiling in backend.tilings(shape, gpu)}
    for tiling, gemm in gemms.items():
        out.view(torch.uint8).fill_(0xFF)
        gemm()
        try:
            problem.check(out, by_token=not call.transposed)
        except CheckFailedError as error:
            raise CheckFailedError(f"the {name} tiling {tiling} is wrong: {error}") from None
    timings = race({str(tiling): gemm for tiling, gemm in gemms.items()}, device, Effort(budget_ms=25.0))
    ms, default = {tiling: timings[str(tiling)].ms for tiling in gemms}, backend.default_tiling(shape, gpu)
    winner = pick_winner(ms, default)
    if keep:
        remember(name, shape, gpu, winner)
    return Search(name, default, winner, ms)
