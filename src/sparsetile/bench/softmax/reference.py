"""The plain formulas, and the check of a result against them."""

import torch
from torch import Tensor

from sparsetile.bench.runner import CheckFailedError
from sparsetile.bench.softmax.problem import SCALE, Problem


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
