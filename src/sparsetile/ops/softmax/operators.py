"""Registers softmax with PyTorch, and hands each call to a back end."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.softmax import hopper, portable, torch_backend
from sparsetile.ops.softmax.call import Backend, Call
from sparsetile.runtime.backends import choose_name as choose
from sparsetile.runtime.checks import needs_gradient, refuse_tangents, skips_dispatcher
from sparsetile.runtime.registration import register, register_backward
from sparsetile.runtime.tensors import check_writable

_BACKENDS: dict[str, Backend] = {"hopper": hopper, "portable": portable, "torch": torch_backend}
_REFUSALS = {name: backend.unsupported for name, backend in _BACKENDS.items()}


def apply(call: Call, inplace: bool = False) -> Tensor:
    x, other = call.x, call.mask if call.probs is None else call.probs
    recorded = needs_gradient(x, other)
    if skips_dispatcher(x, other):
        if not recorded:
            return _run(call, inplace)
        if call.probs is None and (not inplace or _autograd_allows_writing(x)):
            return _Eager.apply(x, other, call, inplace)
    refuse_tangents("softmax", x, other)
    if not inplace:
        return _dispatch(call)
    if recorded:  # The derivative of a backward call needs the gradient that is about to be replaced.
        return x.copy_(_dispatch(call if call.probs is None else call._replace(x=x.clone())))
    _dispatch_in_place(call)
    return x


def backend_name(call: Call) -> str:
    return choose("softmax" if call.probs is None else "softmax_backward", _REFUSALS, call, call.backend)


def _dispatch(call: Call) -> Tensor:
    if call.probs is None:
        return _SOFTMAX(call.x, call.mask, call.scale, call.causal_offset, call.backend)
    return _BACKWARD(call.x, call.probs, call.scale, call.backend)


def _dispatch_in_place(call: Call) -> None:
    if call.probs is None:
        _SOFTMAX_IN_PLACE(call.x, call.mask, call.scale, call.causal_offset, call.backend)
    else:
        _BACKWARD_IN_PLACE(call.x, call.probs, call.scale, call.backend)


def _autograd_allows_writing(x: Tensor) -> bool:
    """An autograd function would learn of a refusal only after it had written. `copy_` raises it beforehand."""
    base = x if x._base is None else x._base
    if x.is_inference() or any(tensor.is_leaf and tensor.requires_grad for tensor in (x, base)):
        return False
    engine: Any = torch._C._autograd
    return base is x or engine._get_creation_meta(x) == engine.CreationMeta.DEFAULT


def _apart_from(x: Tensor, tensor: Tensor | None) -> Tensor | None:
    """The tensor, or a copy if writing to x could change it."""
    if tensor is None or not torch._C._is_alias_of(x, tensor):  # type: ignore[attr-defined]
        return tensor
    return tensor.clone()


def _run(call: Call, inplace: bool) -> Tensor:
    x, backend = call.x, _BACKENDS[backend_name(call)]
    if inplace:
        check_writable("with inplace=True the input", x)
        call = call._replace(probs=_apart_from(x, call.probs), mask=_apart_from(x, call.mask))
        torch.autograd.graph.increment_version(x)
    out = x if inplace else torch.empty_like(x, memory_format=torch.contiguous_format)
    if x.numel():
        backend.run(call, out)
    return out


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor | None, call: Call, inplace: bool) -> Tensor:
        probs = _run(call, inplace)
        if inplace:
            ctx.mark_dirty(x)
        _save_forward(ctx, (x, mask, call.scale, call.causal_offset, call.backend), probs)
        return probs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _differentiate_forward(ctx, grad)[:4]


def _gradient(grad: Tensor, probs: Tensor, scale: float, backend: str) -> Tensor:
    call = Call(grad, probs, None, scale, None, backend)
    batched = not torch.compiler.is_compiling() and torch._C._functorch.is_legacy_batchedtensor(grad)
    return _dispatch(call) if batched else apply(call)


def _save_forward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, mask, ctx.scale, _, ctx.backend = inputs
    ctx.mask = None if mask is None else (mask.shape, mask.dtype)
    ctx.save_for_backward(output)


def _differentiate_forward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (probs,) = ctx.saved_tensors
    grad_x = _gradient(grad, probs, ctx.scale, ctx.backend) if ctx.needs_input_grad[0] else None
    grad_mask = None
    if ctx.needs_input_grad[1]:
        shape, dtype = ctx.mask
        scores = grad_x if grad_x is not None and ctx.scale == 1 else _gradient(grad, probs, 1.0, ctx.backend)
        grad_mask = scores.to(torch.promote_types(scores.dtype, dtype)).sum_to_size(shape).to(dtype)
    return grad_x, grad_mask, None, None, None


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    grad, probs, ctx.scale, ctx.backend = inputs
    ctx.save_for_backward(grad, probs)


def _differentiate_backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
    grad, probs = ctx.saved_tensors
    for_grad = _gradient(outer, probs, ctx.scale, ctx.backend) if ctx.needs_input_grad[0] else None
    for_probs = torch_backend.probs_gradient(outer, grad, probs, ctx.scale) if ctx.needs_input_grad[1] else None
    return for_grad, for_probs, None, None


def _forward_call(x: Tensor, mask: Tensor | None, scale: float, causal_offset: int | None, backend: str) -> Call:
    return Call(x, None, mask, scale, causal_offset, backend)


def _backward_call(grad: Tensor, probs: Tensor, scale: float, backend: str) -> Call:
    return Call(grad, probs, None, scale, None, backend)


def _register(name: str, arguments: str, call_of: Callable[..., Call]) -> tuple[Any, Any]:
    """The operator and its in-place twin."""

    def in_place(*fields: Any) -> None:
        _run(call_of(*fields), True)

    def new(*fields: Any) -> Tensor:
        return _run(call_of(*fields), False)

    return (
        register(f"{name}(Tensor {arguments}) -> Tensor", new, lambda x, *rest: x.new_empty(x.shape)),
        register(f"{name}_(Tensor(a!) {arguments}) -> ()", in_place, lambda *fields: None),
    )


_SOFTMAX, _SOFTMAX_IN_PLACE = _register(
    "softmax", "x, Tensor? mask, float scale, SymInt? causal_offset, str backend", _forward_call
)
_BACKWARD, _BACKWARD_IN_PLACE = _register(
    "softmax_backward", "grad, Tensor probs, float scale, str backend", _backward_call
)
register_backward(_SOFTMAX, _differentiate_forward, _save_forward)
register_backward(_BACKWARD, _differentiate_backward, _save_backward)
