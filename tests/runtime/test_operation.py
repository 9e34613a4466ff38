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


def repeated(x):
    """From its third time, a call is recognised without a key."""
    for _ in range(3):
        assert torch.equal(scale(x), 2 * x)
    return x


def test_a_repeated_call_builds_no_key():
    forget_plans()
    x, y = repeated(torch.randn(3, 4)), repeated(torch.randn(5))
    repeated(x)  # The new plan for y has dropped its guard.
    lookups = SCALE._entry.cache_info()
    repeated(x.clone()), repeated(y.clone())
    assert SCALE._entry.cache_info() == lookups


@pytest.mark.parametrize(
    "other",
    [lambda x: x.T, lambda x: x[:3], lambda x: x[None], lambda x: torch.randn(17)[1:].view(4, 4)],
    ids=["strides", "shape", "dimensions", "address"],
)
def test_another_form_is_not_taken_for_a_repeated_call(other):
    forget_plans()
    x = other(repeated(torch.randn(4, 4)))
    planned.clear()
    repeated(x)
    (spec,) = planned
    assert (spec.x.shape, spec.x.stride(), spec.x.data_ptr()) == (x.shape, x.stride(), x.data_ptr() % 16)


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
def test_other_kinds_of_tensor_are_not_taken_for_a_repeated_call():
    x = repeated(torch.randn(4, 4))
    assert torch.equal(scale(torch._neg_view(x)), -2 * x)
    assert not scale(torch._efficientzerotensor(4, 4)).any()
    assert scale(x.to("meta")).is_meta
    assert scale(x.clone().requires_grad_()).requires_grad
    assert torch.equal(torch.vmap(scale)(x[None])[0], 2 * x)
    with pytest.raises(TypeError, match="x must have dtype"):
        scale(x.int())
    opaque = [x.to_mkldnn()] if torch.backends.mkldnn.is_available() else []
    for unusual in (x.to_sparse(), x.to_sparse_csr(), torch.nested.nested_tensor(list(x)), *opaque):
        with pytest.raises(TypeError, match="x must be a dense tensor"):
            scale(unusual)
    x.data = torch.randn(2, 8)
    assert torch.equal(scale(x), 2 * x)


def test_a_repeated_call_follows_the_gradient_mode():
    x = repeated(torch.randn(4, requires_grad=True))
    with torch.no_grad():
        assert not scale(repeated(x)).requires_grad
    assert torch.equal(torch.autograd.grad(scale(x).sum(), x)[0], torch.full((4,), 2.0))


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
