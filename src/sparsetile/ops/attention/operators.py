"""Registers attention with PyTorch, and hands each call to a back end."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.attention import arguments, hopper, portable, torch_backend
from sparsetile.ops.attention.call import TENSOR_FIELDS, Backend, Call, Gradients
from sparsetile.runtime.backends import choose_name as choose
from sparsetile.runtime.checks import checks_values, needs_gradient, refuse_tangents, skips_dispatcher
from sparsetile.runtime.registration import register, register_backward

_BACKENDS: dict[str, Backend] = {"hopper": hopper, "portable": portable, "torch": torch_backend}
_REFUSALS = {name: backend.unsupported for name, backend in _BACKENDS.items()}

_DIFFERENTIABLE = Call._fields.index("alibi_slopes")
_CONTIGUOUS = ("sink_logits", "alibi_slopes", "cu_seqlens_q", "cu_seqlens_k", "lefts", "sinks", "seed_offset")
_CALL_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sink_logits, Tensor? alibi_slopes, Tensor? cu_seqlens_q, "
    "Tensor? cu_seqlens_k, Tensor? keep, Tensor? lefts, Tensor? sinks, Tensor? seed_offset, SymInt max_seqlen_q, "
    "SymInt max_seqlen_k, int block_q, int block_k, SymInt left, SymInt right, SymInt sink_tokens, float scale, "
    "float softcap, float dropout, str precision, bool deterministic, str backend"
)

SUBCLASSES: dict[type, Callable[[Call], tuple[Tensor, Tensor]]] = {}
"""What takes over the calls whose q is of a given tensor subclass. Integrations add to it."""


def attend(call: Call, shortcut: Callable[[Call], tuple[Tensor, Tensor]] | None = None) -> tuple[Tensor, Tensor]:
    """`(out, lse)`.

    `shortcut` runs the forward pass of a call that is known to be eager, on the back end that it is known to take.
    """
    inputs: tuple[Any, ...] = call[:_DIFFERENTIABLE]
    if shortcut is None and not skips_dispatcher(*inputs):
        if type(call.q) in SUBCLASSES:
            return SUBCLASSES[type(call.q)](call)
        if hasattr(type(call.q), "device_mesh"):
            raise TypeError("q is a DTensor; call sparsetile.integrations.distributed.register() first")
        refuse_tangents("attention", *inputs)
        return _ATTENTION(*call)
    forward = shortcut or _forward
    return _Eager.apply(*inputs, call, forward) if needs_gradient(*inputs) else forward(call)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        call, forward = inputs[-2:]
        output = forward(call)
        _save(ctx, call, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_differentiate(ctx, grad_out, grad_lse)[:_DIFFERENTIABLE], None, None


def backend_name(call: Call) -> str:
    """A pure function of the call, so backward makes the choice that forward made."""
    return choose("attention", _REFUSALS, call, call.backend)


def _check_values(call: Call) -> None:
    if call.cu_seqlens_q is not None and call.cu_seqlens_k is not None:
        arguments.check_sequence_starts("q", call.cu_seqlens_q, call.q.shape[0], call.max_seqlen_q)
        arguments.check_sequence_starts("k", call.cu_seqlens_k, call.k.shape[0], call.max_seqlen_k)
    if call.sinks is not None and (call.sinks < 0).any():
        raise ValueError(f"sink_tokens must be at least 0, got {call.sinks.tolist()}")


def has_pairs(call: Call) -> bool:
    return bool(call.max_seqlen_q and call.max_seqlen_k and call.q.numel() and call.k.numel() and call.batch)


def ready(call: Call) -> Call:
    """Gives the mask the layout that `Call` promises."""
    keep = call.keep
    if keep is None or keep.is_contiguous() or keep.stride()[2:] == (keep.shape[3], 1):
        return call
    return call._replace(keep=keep.contiguous())


def _received(fields: tuple[Any, ...]) -> Call:
    """An operator's arguments. A compiler or a direct caller may have changed the layouts that `Call` promises."""
    call = Call(*fields)
    for name in _CONTIGUOUS:
        tensor = getattr(call, name)
        if tensor is not None and not tensor.is_contiguous():
            call = call._replace(**{name: tensor.contiguous()})
    return call


def _forward(call: Call) -> tuple[Tensor, Tensor]:
    if (call.cu_seqlens_q is not None or call.sinks is not None) and checks_values(call.q):
        _check_values(call)
    backend = _BACKENDS[backend_name(call)]
    return backend.forward(ready(call)) if has_pairs(call) else _forward_without_keys(call)


def _forward_without_keys(call: Call) -> tuple[Tensor, Tensor]:
    q = call.q
    lse = q.new_full(call.lse_shape, -torch.inf, dtype=arguments.sum_dtype(q))
    if call.sink_logits is not None:
        sinks = call.sink_logits[:, None]
        if call.cu_seqlens_q is not None:
            tokens = torch.arange(q.shape[0], device=q.device)
            sinks = torch.where((tokens >= call.cu_seqlens_q[0]) & (tokens < call.cu_seqlens_q[-1]), sinks, -torch.inf)
        lse.copy_(sinks)
    return q.new_zeros(call.out_shape), lse


def _backward(
    out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, bias_grad: bool, *fields: Any
) -> tuple[Tensor, ...]:
    call = _received(fields)
    if torch.are_deterministic_algorithms_enabled() and not call.deterministic:
        call = call._replace(deterministic=True)
    grad_lse = None if grad_lse is None else grad_lse.contiguous()
    if has_pairs(call):
        backend = _BACKENDS[backend_name(call)]
        grads = backend.backward(ready(call), out.contiguous(), lse.contiguous(), grad_out, grad_lse, bias_grad)
    else:
        grads = Gradients(*(t.zero_() for t in _backward_shapes(out, lse, grad_out, grad_lse, bias_grad, *fields)))
        if grad_lse is not None:
            grads.delta.sub_(grad_lse)
    return (*grads[:4], call.q.new_empty(0) if grads.bias is None else grads.bias)


def _forward_shapes(*fields: Any) -> tuple[Tensor, Tensor]:
    call = Call(*fields)
    return call.q.new_empty(call.out_shape), call.q.new_empty(call.lse_shape, dtype=arguments.sum_dtype(call.q))


def _backward_shapes(
    out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, bias_grad: bool, *fields: Any
) -> tuple[Tensor, ...]:
    q, k, v, bias = fields[:4]
    grad_bias = bias.new_empty(bias.shape) if bias_grad else q.new_empty(0)
    return (*(t.new_empty(t.shape) for t in (q, k, v, lse)), grad_bias)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:TENSOR_FIELDS])
    ctx.scalars = inputs[TENSOR_FIELDS:]
    ctx.set_materialize_grads(False)


def _is_watched(out: Tensor, grad_out: Tensor, grad_lse: Tensor | None) -> bool:
    """Whether a backward pass needs the dispatcher: it is traced, recorded for a second derivative, or batched."""
    if not skips_dispatcher(out, grad_out, grad_lse) or torch.is_grad_enabled():
        return True
    batched = torch._C._functorch.is_legacy_batchedtensor
    return batched(grad_out) or (grad_lse is not None and batched(grad_lse))


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    call = Call(*tensors, *ctx.scalars)
    bias_grad, sink_grad = ctx.needs_input_grad[3:5]
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    run = _ATTENTION_BACKWARD if _is_watched(out, grad_out, grad_lse) else _backward
    dq, dk, dv, delta, grad_bias = run(out, lse, grad_out, grad_lse, bias_grad, *call)
    grad_sinks = None
    if sink_grad and call.sink_logits is not None:
        rows = torch.where(lse.isneginf(), 0, (call.sink_logits[:, None] - lse).exp() * delta)
        grad_sinks = -rows.sum(1 if call.packed else (0, 2))
    return dq, dk, dv, grad_bias if bias_grad else None, grad_sinks, *(None,) * (len(call) - 5)


def _refuse_second_order(ctx: Any, *grads: Tensor) -> None:
    raise RuntimeError("sparsetile's attention has no second derivative")


_ATTENTION = register(
    f"attention({_CALL_SCHEMA}) -> (Tensor out, Tensor lse)",
    lambda *fields: _forward(_received(fields)),
    _forward_shapes,
)
_ATTENTION_BACKWARD = register(
    f"attention_backward(Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, bool bias_grad, {_CALL_SCHEMA}) "
    "-> (Tensor dq, Tensor dk, Tensor dv, Tensor delta, Tensor dbias)",
    _backward,
    _backward_shapes,
)
register_backward(_ATTENTION, _differentiate, _save)
register_backward(_ATTENTION_BACKWARD, _refuse_second_order)
