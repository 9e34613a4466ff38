"""Attention's operations: forward, backward, and forward over a KV cache, once for each set of tensors it writes."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sparsetile.ops.attention import hopper, int8, portable
from sparsetile.ops.attention import torch as torch_backend
from sparsetile.ops.attention.arguments import sum_dtype
from sparsetile.ops.attention.call import INPUTS, NO_INT8_BACKWARD, Call, check, with_rounded_keys
from sparsetile.ops.attention.values import check_values
from sparsetile.runtime import private
from sparsetile.runtime.checks import is_eager_transform, needs_gradient
from sparsetile.runtime.operation import Family, Operation
from sparsetile.runtime.registration import Derivative, SaveAll, no_derivative, no_tangents, refuse_tangents, register

_TENSORS = Call._fields[: Call._fields.index("bias_grad")]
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


class _Kept(NamedTuple):
    """What the backward passes of one forward plan share."""

    saved: tuple[str, ...]  # the fields that the saved tensors go to
    scalars: tuple[Any, ...]
    families: dict[tuple[bool, ...], Family | None]  # by all that `_backward_call` takes besides these and tensors


def _keep(call: Call) -> _Kept:
    inputs = [name for name, x in zip(Call._fields[:INPUTS], call, strict=False) if x is not None]
    return _Kept((*inputs, "out", "lse"), call[_SCALARS:], {})


def _backward_call(kept: _Kept, tensors: tuple[Tensor, ...], bias_grad: bool, deterministic: bool) -> Call:
    """`tensors` are the saved ones, `grad_out`, and perhaps `grad_lse`."""
    given = dict(zip((*kept.saved, "grad_out", "grad_lse"), tensors, strict=False))
    fields: Any = (*[given.get(name) for name in _TENSORS], bias_grad, *kept.scalars)
    return Call(*fields)._replace(deterministic=True) if deterministic else Call(*fields)


def _differentiate(
    saved: Any, kept: _Kept, needed: Sequence[bool], grad_out: Tensor | None, grad_lse: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    """It runs in autograd's thread, where Python is several times slower, so a repeated call is not described again."""
    if grad_out is None:
        grad_out = torch.zeros_like(saved[-2])
    tensors = (*saved, grad_out) if grad_lse is None else (*saved, grad_out, grad_lse)
    variant = grad_lse is None, needed[3], torch.are_deterministic_algorithms_enabled()
    family = None if is_dynamo_compiling() else kept.families.get(variant)
    if family is None or (found := BACKWARD.repeat(family, tensors)) is None:
        call = _backward_call(kept, tensors, *variant[1:])
        if call.precision == "int8":
            never = _REFUSE(tensors[-1], NO_INT8_BACKWARD)
            pairs: Any = zip(call, needed, strict=False)
            return tuple(never.to(x.dtype).expand(x.shape) if wanted else None for x, wanted in pairs)
        found = BACKWARD(call)
        if not is_dynamo_compiling():
            kept.families[variant] = BACKWARD.family(call)
    grad_sinks = _sink_gradient(saved[kept.saved.index("sink_logits")], saved[-1], found[3]) if needed[4] else None
    return found[0], found[1], found[2], found[4] if needed[3] else None, grad_sinks


def _sink_gradient(sink_logits: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    rows = torch.where(lse.isneginf(), 0, (sink_logits[:, None] - lse).exp() * delta)
    return -rows.sum(1 if lse.dim() == 2 else (0, 2))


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
    derivative=Derivative(("q", "k", "v", "bias", "sink_logits"), SaveAll(_keep), _differentiate),
    check_values=check_values,
    flops=_forward_flops,
    alike=with_rounded_keys,
    substitute=partial(int8.substitute, hopper.forward),
)


class _Backward(Operation[Call]):
    def run_operator(self, call: tuple[Any, ...]) -> tuple[Tensor, ...]:
        """An operator always has the same number of results."""
        results = super().run_operator(call)
        return results if len(results) == self.results else (*results, call[0].new_empty(0))


BACKWARD = _Backward(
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
