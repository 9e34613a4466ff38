"""Attention's operations: forward, backward, and forward over a KV cache, once for each set of tensors it writes."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from sparsetile.ops.attention import hopper, int8, portable
from sparsetile.ops.attention import torch as torch_backend
from sparsetile.ops.attention.arguments import sum_dtype
from sparsetile.ops.attention.call import INPUTS, NO_INT8_BACKWARD, Call, check, with_rounded_keys
from sparsetile.ops.attention.values import check_values
from sparsetile.runtime import private
from sparsetile.runtime.checks import is_eager_transform, needs_gradient
from sparsetile.runtime.operation import Operation
from sparsetile.runtime.registration import Derivative, no_derivative, no_tangents, refuse_tangents, register

_NO_CACHE = (None,) * (Call._fields.index("out") - INPUTS)
_SCALARS = Call._fields.index("max_seqlen_q")
_MAY_USE_INT8 = Call._fields.index("may_use_int8")
_NO_BACKWARD = "attention_with_cache has no backward pass; call it under torch.no_grad(), or train with attention"


def _check(call: Call) -> Call:
    if hasattr(type(call.q), "device_mesh") and type(call.q) not in FORWARD.subclasses:
        raise TypeError("q is a DTensor; call sparsetile.integrations.distributed.register() first")
    return check(call)


def _results(call: Call) -> tuple[Tensor, Tensor]:
    return call.q.new_empty(call.out_shape), call.q.new_empty(call.lse_shape, dtype=sum_dtype(call.q))


def _gradients(call: Call) -> tuple[Tensor, ...]:
    inputs: Any = call.q, call.k, call.v, call.lse
    bias = call.bias.new_empty(call.bias.shape) if call.bias_grad and call.bias is not None else call.q.new_empty(0)
    return (*[x.new_empty(x.shape) for x in inputs], bias)


def _pairs(call: Call) -> int:
    """All pairs of a query and a key count, as they do for SDPA, whatever a mask hides."""
    starts_q, starts_k = call.cu_seqlens_q, call.cu_seqlens_k
    if starts_q is None or starts_k is None or type(starts_q) is not Tensor or starts_q.is_meta:
        return call.q.shape[:-1].numel() * call.longest_k
    return call.q.shape[1] * int((starts_q.diff().long() * starts_k.diff()).sum())


def _forward_flops(call: Call) -> int:
    return 2 * _pairs(call) * (call.q.shape[-1] + call.v.shape[-1])


def _backward_flops(call: Call) -> int:
    return 2 * _pairs(call) * (3 * call.q.shape[-1] + 2 * call.v.shape[-1])


def _save(call: Call, out: Tensor, lse: Tensor) -> tuple[Any, Any]:
    return (*call[:INPUTS], out, lse), call[_SCALARS:]


def _differentiate(
    saved: Sequence[Any], scalars: Any, needed: Sequence[bool], grad_out: Tensor | None, grad_lse: Tensor | None
) -> tuple[Tensor | None, ...]:
    *inputs, out, lse = saved
    bias_grad, sink_grad = needed[3:]
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    fields: Any = (*inputs, *_NO_CACHE, out, lse, grad_out, grad_lse, bias_grad, *scalars)
    call = Call(*fields)
    if call.precision == "int8":
        never = _REFUSE(grad_out if grad_lse is None else grad_lse, NO_INT8_BACKWARD)
        pairs = zip(inputs, needed, strict=False)
        return tuple(never.to(x.dtype).expand(x.shape) if wanted else None for x, wanted in pairs)
    if torch.are_deterministic_algorithms_enabled():
        call = call._replace(deterministic=True)
    dq, dk, dv, delta, grad_bias = BACKWARD(call)
    grad_sinks = None
    if sink_grad and call.sink_logits is not None:
        rows = torch.where(lse.isneginf(), 0, (call.sink_logits[:, None] - lse).exp() * delta)
        grad_sinks = -rows.sum(1 if call.packed else (0, 2))
    return dq, dk, dv, grad_bias if bias_grad else None, grad_sinks


class _Forward(Operation[Call]):
    def run_operator(self, call: tuple[Any, ...]) -> tuple[Tensor, ...]:
        """A compiled graph learns only when it runs whether checkpointing will run it again."""
        return super().run_operator(int8.sparing_training(Call(*call)) if call[_MAY_USE_INT8] else call)


FORWARD: Operation[Call] = _Forward(
    "attention",
    Call,
    check=_check,
    backends={"hopper": hopper.forward, "portable": portable.forward, "torch": torch_backend.forward},
    results=2,
    shapes=_results,
    derivative=Derivative(("q", "k", "v", "bias", "sink_logits"), _save, _differentiate),
    check_values=check_values,
    flops=_forward_flops,
    alike=with_rounded_keys,
    substitute=partial(int8.substitute, hopper.forward),
)

BACKWARD = Operation(
    "attention_backward",
    Call,
    check=check,
    backends={"hopper": hopper.backward, "portable": portable.backward, "torch": torch_backend.backward},
    results=5,
    shapes=_gradients,
    derivative=no_derivative(
        "sparsetile's attention has no second derivative", "q", "k", "v", "bias", "out", "lse", "grad_out", "grad_lse"
    ),
    flops=_backward_flops,
)


class _Into(Operation[Call]):
    def run_operator(self, call: tuple[Any, ...]) -> tuple[Tensor, ...]:
        """An operator may not return one of its inputs, so these return only the log-sum-exp."""
        return super().run_operator(call)[-1:]


def _with_cache(suffix: str, *writes: str) -> Operation[Call]:
    into = "into" in writes
    return (_Into if into else Operation)(
        "attention_with_cache" + suffix,
        Call,
        check=check,
        backends={"hopper": hopper.forward_with_cache, "portable": portable.forward, "torch": torch_backend.forward},
        results=1 if into else 2,
        shapes=(lambda call: _results(call)[1:]) if into else _results,
        writes=writes,
        check_values=check_values,
        flops=_forward_flops,
        alike=with_rounded_keys,
        substitute=int8.substitute_with_cache,
    )


_READING, _APPENDING = _with_cache(""), _with_cache("_", "k", "v")
_READING_INTO, _APPENDING_INTO = _with_cache("__into", "into"), _with_cache("__into_", "k", "v", "into")


def attend_to_cache(call: Call) -> tuple[Tensor, ...]:
    floats: Any = call.q, call.k, call.v, call.new_k, call.new_v, call.sink_logits
    if forward_mode := private.in_forward_mode():
        refuse_tangents("attention_with_cache", *floats)
    if call.into is not None:
        return _attend_into(call, call.into, floats, forward_mode)
    results = (_READING if floats[3] is None else _APPENDING)(call)
    if forward_mode and is_eager_transform():
        return _WithoutDerivatives.apply(*results, *[x for x in floats if x is not None])
    if not needs_gradient(*floats):
        return results
    # torch.compile refuses a tensor that is passed twice, as one may be for both caches.
    return _WithoutBackward.apply(*results, *[x.view_as(x) for x in floats if needs_gradient(x)])


def _attend_into(call: Call, into: Tensor, floats: tuple[Any, ...], forward_mode: bool) -> tuple[Tensor, Tensor]:
    """The caller's own tensor cannot carry the node that refuses a derivative later, so that is refused now."""
    if forward_mode and is_eager_transform():
        raise no_tangents("attention_with_cache")
    if torch.is_grad_enabled() and needs_gradient(*[x for x in (into, *floats) if isinstance(x, Tensor)]):
        raise RuntimeError(f"out cannot be given while a tensor requires a gradient: {_NO_BACKWARD}")
    return into, (_READING_INTO if call.new_k is None else _APPENDING_INTO)(call)[-1]


def _refuse(grad: Tensor, message: str) -> NoReturn:
    raise RuntimeError(message)


# A compiler traces the backward pass ahead of time. Inside an operator, the error waits until that pass really runs.
_REFUSE = register("refuse_backward(Tensor grad, str message) -> Tensor", _refuse, lambda grad, _: grad.new_empty(()))


class _WithoutBackward(torch.autograd.Function):
    """Lets inference run with gradients enabled, while training fails where it would lose them."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*tensors: Tensor) -> tuple[Tensor, Tensor]:
        """The two results, and then the inputs that they depend on."""
        return tensors[0].clone(), tensors[1].clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        ctx.inputs = [(x.shape, x.dtype) for x in inputs[2:]]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        never = _REFUSE(grad_out, _NO_BACKWARD)
        return None, None, *[never.to(dtype).expand(shape) for shape, dtype in ctx.inputs]


class _WithoutDerivatives(_WithoutBackward):
    """Apart from its base, because torch.compile cannot trace a function that has a `jvp`."""

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise no_tangents("attention_with_cache")
