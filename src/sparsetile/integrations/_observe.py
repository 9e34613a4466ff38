"""Shows calibration the gradient at attention's output, with the call that it belongs to."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Observe(torch.autograd.Function):
    """Unlike a hook, it holds its tensors in a way that checkpointing can drop."""

    @staticmethod
    def forward(context: Any, out: Tensor, q: Tensor, k: Tensor, v: Tensor, observe: Callable[..., None]) -> Tensor:
        context.save_for_backward(out, q, k, v)
        context.observe = observe
        return out.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        context.observe(gradient, *context.saved_tensors)
        return gradient, None, None, None, None
