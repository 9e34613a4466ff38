"""Race every tiling of one 2:4 GEMM, and keep the winner."""

from functools import partial
from typing import Any, NamedTuple

import torch

from sparsetile.bench.runner import CheckFailedError
from sparsetile.bench.sparse_gemm import Case, Problem
from sparsetile.bench.timing import Effort, race
from sparsetile.ops.sparse24.call import Call
from sparsetile.ops.sparse24.cuda import hopper, portable, tuned
from sparsetile.ops.sparse24.cuda.launch import shape_of
from sparsetile.ops.sparse24.cuda.tiling import Tiling, hopper_tiling, portable_tiling
from sparsetile.ops.sparse24.operators import backend_name
from sparsetile.ops.sparse24.shortcut import shortcuts
from sparsetile.runtime import driver
from sparsetile.runtime.backends import forced_backend

_BACKENDS: dict[str, Any] = {"hopper": (hopper, hopper_tiling), "portable": (portable, portable_tiling)}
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
    call = Call(problem.x, None, None, problem.sparse._packed, None, None, case.size[0], case.dtype, case.out_dtype)
    call = call._replace(transposed=case.layout != "linear", backend=forced_backend())
    name, out = backend_name(call), call.new_out()
    if name not in _BACKENDS:
        raise ValueError(f"this GEMM runs on the {name} back end, which has nothing to tune")
    (backend, choose), card = _BACKENDS[name], driver.card(out.get_device())
    shape = shape_of(call)
    gemms = {tiling: partial(backend.multiply, call, out, tiling) for tiling in backend.tilings(shape, card)}
    for tiling, gemm in gemms.items():
        out.view(torch.uint8).fill_(0xFF)
        gemm()
        try:
            problem.check(out, by_token=not call.transposed)
        except CheckFailedError as error:
            raise CheckFailedError(f"the {name} tiling {tiling} is wrong: {error}") from None
    timings = race({str(tiling): gemm for tiling, gemm in gemms.items()}, device, Effort(budget_ms=25.0))
    ms, default = {tiling: timings[str(tiling)].ms for tiling in gemms}, choose(shape, card)
    winner = pick_winner(ms, default)
    if keep:
        tuned.remember(name, shape, card, winner)
        backend.chosen_tiling.cache_clear()
        shortcuts.clear()
    return Search(name, default, winner, ms)
