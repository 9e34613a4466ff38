"""Softmax's operations: forward and backward, each into a new tensor or in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.softmax import hopper, portable
from sparsetile.ops.softmax import torch as torch_backend
from sparsetile.ops.softmax.call import Call, check
from sparsetile.runtime import private
from sparsetile.runtime.checks import is_plain, needs_gradient
from sparsetile.runtime.operation import Operation
from sparsetile.runtime.registration import Derivative


def _gradient(grad: Tensor, probs: Tensor, scale: float, backend: str) -> Tensor:
    return BACKWARD((grad, probs, None, False, scale, False, None, False, backend))[0]


def _save_forward(call: Call, probs: Tensor) -> tuple[Any, Any]:
    mask = None if call.mask is None else (call.mask_shape, call.mask.shape, call.mask.dtype)
    return (probs,), (call.scale, call.backend, mask)


def _differentiate_forward(saved: Sequence[Any], kept: Any, needed: Sequence[bool], grad: Tensor) -> tuple[Any, Any]:
    (probs,), (scale, backend, mask) = saved, kept
    grad_x = _gradient(grad, probs, scale, backend) if needed[0] else None
    if not needed[1]:
        return grad_x, None
    broadcast, shape, dtype = mask
    scores = grad_x if grad_x is not None and scale == 1 else _gradient(grad, probs, 1.0, backend)
    return grad_x, scores.to(torch.promote_types(scores.dtype, dtype)).sum_to_size(broadcast).reshape(shape).to(dtype)


def _save_backward(call: Call, result: Tensor) -> tuple[Any, Any]:
    return (call.x, call.probs), (call.scale, call.backend)


def _differentiate_backward(saved: Sequence[Any], kept: Any, needed: Sequence[bool], outer: Tensor) -> tuple[Any, Any]:
    (grad, probs), (scale, backend) = saved, kept
    for_grad = _gradient(outer, probs, scale, backend) if needed[0] else None
    return for_grad, torch_backend.probs_gradient(outer, grad, probs, scale) if needed[1] else None


def _operation(name: str, derivative: Derivative | None = None) -> Operation[Call]:
    """Without a derivative, it works in place."""
    return Operation(
        name,
        Call,
        check=check,
        backends={"hopper": hopper.plan, "portable": portable.plan, "torch": torch_backend.plan},
        results=int(derivative is not None),
        shapes=lambda call: () if call.inplace else [call.x.new_empty(call.x.shape)],
        derivative=derivative,
        writes=() if derivative else ("x",),
    )


FORWARD = _operation("softmax", Derivative(("x", "mask"), _save_forward, _differentiate_forward))
BACKWARD = _operation("softmax_backward", Derivative(("x", "probs"), _save_backward, _differentiate_backward))
_FORWARD_IN_PLACE, _BACKWARD_IN_PLACE = _operation("softmax_"), _operation("softmax_backward_")


def in_place(fields: tuple[Any, ...]) -> Tensor:
    call = Call(*fields)
    x, backward = call.x, call.probs is not None
    other = call.probs if backward else call.mask
    if not isinstance(x, Tensor) or not (other is None or isinstance(other, Tensor)):
        FORWARD.checked(call)
    recorded, plain = private.is_transformed() or needs_gradient(x, other), is_plain(x, other)
    if recorded and plain and not backward and private.autograd_allows_writing(x):
        return _InPlace.apply(x, other, FORWARD.checked(call))
    if recorded or private.in_forward_mode():
        # The derivative of a backward call needs the gradient that is about to be replaced.
        return x.copy_((BACKWARD(call._replace(x=x.clone())) if backward else FORWARD(call))[0])
    _write(call)
    return x


def _write(call: Call) -> None:
    (_FORWARD_IN_PLACE if call.probs is None else _BACKWARD_IN_PLACE)(call._replace(inplace=True))


class _InPlace(torch.autograd.Function):
    """An operator that writes cannot have a derivative, so eager code records the forward pass here."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor | None, call: Call) -> Tensor:
        _write(call)
        ctx.mark_dirty(x)
        saved, ctx.kept = _save_forward(call, x)
        ctx.save_for_backward(*saved)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_differentiate_forward(ctx.saved_tensors, ctx.kept, ctx.needs_input_grad, grad), None
