"""The path from a call to its plan, on a toy operation: `factor * x`."""

from typing import Annotated, NamedTuple

import pytest
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import sparsetile
from sparsetile.runtime.faults import Fault
from sparsetile.runtime.operation import Operation, forget_plans
from sparsetile.runtime.plan import Steps
from sparsetile.runtime.registration import Derivative
from sparsetile.runtime.scalars import check_finite
from sparsetile.runtime.tensors import check_tensor


class Call(NamedTuple):
    x: Tensor
    factor: Annotated[float, check_finite] = 2.0
    backend: str = ""


planned = []


def check(call):
    check_tensor("x", call.x, (torch.float32,))
    return call


def plan(spec):
    planned.append(spec)
    steps = Steps(spec)
    out = steps.copy(spec.x)
    steps.do(lambda tensor: tensor.detach().mul_(spec.factor), out)
    return steps.returning(out)


SCALE = Operation(
    "toy_scale",
    Call,
    check=check,
    backends={"hopper": lambda spec: "matrices" if spec.x.dim() == 2 else plan(spec), "torch": plan},
    results=1,
    shapes=lambda call: [call.x.new_empty(call.x.shape)],
    derivative=Derivative(("x",), lambda call, out: ((), call.factor), lambda _, f, needed, grad: [scale(grad, f)]),
    flops=lambda call: call.x.numel(),
)
BAD_INDEX = Fault("toy_scale", "index", "past the end")


def scale(x, factor=2.0):
    return SCALE(Call(x, factor))[0]


def test_a_call_is_planned_once_for_each_form_and_each_scalar():
    forget_plans(), planned.clear()
    x = torch.arange(8.0)
    calls = [(x, 2.0), (x.clone(), 2.0), (x, 3.0), (x, 3), (x[::2], 3.0), (x[:4], 3.0), (x[1:5], 3.0), (x[4:], 3.0)]
    for tensor, factor in calls:
        assert torch.equal(scale(tensor, factor), tensor * factor)
    assert len(planned) == 6
    scale(x, 1)
    with pytest.raises(TypeError, match="factor must be a number, got bool"):
        scale(x, True)


def test_lazy_and_batched_tensors_give_their_values():
    x = torch.randn(3, 4)
    assert torch.equal(scale(torch._neg_view(x)), -2 * x)
    assert torch.equal(scale(torch._efficientzerotensor(3, 4)[1:]), torch.zeros(2, 4))
    assert torch.equal(torch.vmap(scale, 1, 1)(x), 2 * x)
    assert torch.vmap(scale, 1)(x[:, :0]).shape == (0, 3)
    assert scale(x.to("meta")[1:]).shape == (2, 4)
    with pytest.raises(TypeError, match="x must be a dense tensor"):
        scale(x.to_sparse())


def test_every_way_to_differentiate_finds_the_one_formula():
    x = torch.randn(3, 4, requires_grad=True)

    def loss(x):
        return scale(x, 3.0).square().sum()

    assert torch.allclose(torch.autograd.grad(loss(x), x)[0], 18 * x)
    assert torch.allclose(torch.func.grad(loss)(x), 18 * x)
    assert torch.allclose(torch.vmap(torch.func.grad(loss))(x), 18 * x)
    assert torch.allclose(torch.func.grad(lambda x: torch.vmap(loss)(x).sum())(x), 18 * x)
    assert torch.allclose(torch.autograd.grad(torch.vmap(loss)(x).sum(), x)[0], 18 * x)
    assert torch.equal(torch.func.functionalize(scale)(x.detach()), 2 * x)
    assert torch.allclose(torch.func.jacrev(scale)(x[0]), 2 * torch.eye(4))
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.allclose(torch.autograd.grad(compiled(x), x)[0], 18 * x)


def test_forward_mode_is_refused_at_any_depth():
    x = torch.randn(4)

    def inner(x):
        return torch.func.jvp(lambda y: y * scale(x), (x,), (x,))[1]

    for function in (scale, inner, torch.vmap(scale)):
        with pytest.raises(NotImplementedError, match="toy_scale has no forward-mode derivative"):
            torch.func.jvp(function, (x,), (x,))


def test_trace_records_calls_and_backward_passes_with_their_reasons():
    x = torch.randn(3, 4, requires_grad=True)
    with sparsetile.trace() as calls:
        scale(x[0])
        with sparsetile.trace() as inner:
            scale(x).sum().backward()
    scale(x)
    reason = "hopper does not support matrices"
    assert [(c.operation, c.backend, c.precision, c.reason) for c in calls] == [
        ("toy_scale", "hopper", None, None),
        *[("toy_scale", "torch", None, reason)] * 2,
    ]
    assert list(inner) == calls[1:]
    assert str(calls).splitlines()[2].split(maxsplit=4) == ["toy_scale", "3x4", "torch", "2", reason]


def test_the_profiler_and_the_flop_counter_see_a_call():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        scale(torch.randn(5))
    assert "sparsetile::toy_scale (hopper)" in [event.name for event in profile.events()]
    with FlopCounterMode(display=False) as counter:
        scale(torch.randn(5))
    assert counter.get_total_flops() == 5


def test_a_noted_fault_is_raised_once_by_the_next_call_outside_a_backward_pass():
    x = torch.randn(4, requires_grad=True)
    loss = scale(x).sum()
    BAD_INDEX.note()
    loss.backward()
    with pytest.raises(ValueError, match="in an earlier call, toy_scale was given index past the end"):
        scale(x)
    assert torch.equal(scale(x), 2 * x)
