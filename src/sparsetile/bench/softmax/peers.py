"""Other ways to compute a softmax, and the plain formulas that every result is checked against."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetile.bench.errors import one_line
from sparsetile.bench.runner import CheckFailedError, NotApplicableError
from sparsetile.bench.softmax.cases import SCALE, Problem

DISTRIBUTIONS = ("quack-kernels", "nvidia-cutlass-dsl")

Kernel = Callable[[], Tensor]


class Peer(NamedTuple):
    name: str
    build: Callable[[Problem], Kernel]
    bare: bool = False  # It takes neither a mask nor a scale.


def _forward(x: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = x * scale
    if mask is not None:
        scores = torch.where(mask, scores, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1)


def _backward(grad: Tensor, probs: Tensor, scale: float) -> Tensor:
    return torch._softmax_backward_data(grad, probs, -1, grad.dtype) * scale


def check(problem: Problem, result: Tensor, bare: bool = False) -> None:
    """Compares every element with the formula in fp32. PyTorch's NaN for a row with nothing visible is not compared."""
    scale, info = 1.0 if bare else SCALE, torch.finfo(result.dtype)
    result = result.view(problem.x.shape)
    if problem.case.kind == "backward":
        want = _backward(problem.x.float(), problem.probs.float(), scale)
        size = want.abs() + problem.probs * (scale * problem.x.abs().amax(-1, keepdim=True).float())
    else:
        size = want = _forward(problem.x.float(), None if bare else problem.mask, scale)
    allowed = max(2 * info.eps, 1e-4) * (size + max(info.smallest_normal, 1e-30))
    wrong = ~(((result - want).abs_() <= allowed) | want.isnan())
    if wrong.any():
        raise CheckFailedError(f"{int(wrong.sum())} of {wrong.numel()} values differ from the formula in fp32")


def _pytorch(compiled: bool, problem: Problem) -> Kernel:
    backward = problem.case.kind == "backward"
    function: Callable[..., Tensor] = _backward if backward else _forward
    if compiled:
        torch.compiler.reset()  # Past a few shapes, the compiler would refuse another.
        function = torch.compile(function, dynamic=False, fullgraph=True)
    return partial(function, problem.x, problem.probs if backward else problem.mask, SCALE)


def _quack(problem: Problem) -> Kernel:
    if problem.x.shape[-1] * problem.x.itemsize % 16:
        raise NotApplicableError("has no kernel for rows that are not a multiple of 16 bytes")
    module, rows = import_module("quack.softmax"), problem.x.flatten(0, -2)
    if problem.case.kind == "backward":
        return partial(module.softmax_bwd, rows, problem.probs.flatten(0, -2))
    return partial(module.softmax_fwd, rows)


_PEERS = {
    "eager": Peer("eager", partial(_pytorch, False)),
    "compiled": Peer("compiled", partial(_pytorch, True)),
    "quack": Peer("quack unmasked", _quack, bare=True),
}


def _why_no_quack(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "needs a CUDA card"
    try:
        import_module("quack.softmax")
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "quack"
        return "is not installed (pip install quack-kernels)" if missing else f"cannot be imported: {one_line(error)}"
    return None


def find_peers(names: Sequence[str] | None, device: torch.device) -> tuple[list[Peer], dict[str, str]]:
    """The peers that are here, and why the others are not. On a CPU, compiling is slow and has to be asked for."""
    if names is None:
        names = list(_PEERS) if device.type == "cuda" else ["eager"]
    for name in names:
        if name not in _PEERS:
            raise ValueError(f"--peers takes none or any of {', '.join(_PEERS)}; got {name!r}")
    reason = _why_no_quack(device) if "quack" in names else None
    absent = {"quack": reason} if reason else {}
    return [_PEERS[name] for name in dict.fromkeys(names) if name not in absent], absent
