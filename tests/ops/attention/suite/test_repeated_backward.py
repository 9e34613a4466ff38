"""A backward pass that is like the last ones skips describing its call. Whatever differs must still reach its plan."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import sparsetile
from sparsetile.ops.attention import operation
from tests.ops.attention.suite.problems import assert_alike, on


class Training:
    """One forward call, whose backward pass has run often enough to be recognised."""

    def __init__(self, make, **options):
        self.leaves, self.options = [x.requires_grad_() for x in make.qkv(40)], options
        self.grad = torch.randn_like(self.forward())
        for _ in range(3):
            self.expected = self.backward(self.forward())

    def forward(self, **options):
        return sparsetile.attention(*self.leaves, causal=True, **self.options, **options)

    def backward(self, out, grad=None, **options):
        return torch.autograd.grad(out, self.leaves, self.grad if grad is None else grad, **options)

    def check(self, found, factor=1):
        for actual, wanted in zip(found, self.expected, strict=True):
            assert_alike(actual, factor * wanted)


def by_head(x):
    """The same values with other strides."""
    return x.detach().transpose(1, 2).contiguous().transpose(1, 2)


def shifted(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


@on()
def test_it_is_not_described_again(make, monkeypatch):
    training = Training(make)
    monkeypatch.delattr(operation, "_backward_call")
    with sparsetile.trace() as calls:
        training.check(training.backward(training.forward()))
    assert [call.operation for call in calls] == ["attention", "attention_backward"]


@on()
@pytest.mark.parametrize(
    "change", [by_head, shifted, lambda x: torch._neg_view(-x)], ids=["strides", "address", "lazy"]
)
def test_tensors_that_change_their_form(make, change):
    training = Training(make)
    training.check(training.backward(training.forward(), change(training.grad)))
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, change):
        training.check(training.backward(training.forward()))


@on()
def test_a_tensor_that_is_given_twice(make, monkeypatch):
    training = Training(make)
    q, k, _ = training.leaves
    training.leaves[2] = k
    for _ in range(3):
        training.expected = training.backward(training.forward())
    with monkeypatch.context() as patch:
        patch.delattr(operation, "_backward_call")
        training.check(training.backward(training.forward()))
    assert_alike(sparsetile.attention(q, k, by_head(k).requires_grad_(), causal=True), training.forward())


@on()
def test_an_input_whose_data_is_swapped(make):
    training = Training(make)
    out = training.forward()
    training.leaves[1].data = by_head(training.leaves[1])
    training.check(training.backward(out))


@on("torch")
def test_what_else_differs_reaches_the_plan(make, calls_run):
    bias = make.randn(40, 40)
    training = Training(make, bias=bias)

    def last_call():
        call = calls_run[-1][1]
        return call.grad_lse is not None, call.bias_grad, call.deterministic

    for _ in range(4):
        out, lse = training.forward(return_lse=True)
        training.backward((out, lse), (training.grad, torch.ones_like(lse)))
        assert last_call() == (True, False, False)
        out = training.forward()
        torch.use_deterministic_algorithms(True)
        try:
            training.backward(out)
        finally:
            torch.use_deterministic_algorithms(False)
        assert last_call() == (False, False, True)
        bias.requires_grad_()
        assert torch.autograd.grad(training.forward(), bias, training.grad)[0].any()
        assert last_call() == (False, True, False)
        bias.requires_grad_(False)
        training.check(training.backward(training.forward()))
        assert last_call() == (False, False, False)


@on("torch")
def test_it_is_still_watched_and_has_no_derivative(make):
    training = Training(make)
    out = training.forward()
    with FlopCounterMode(display=False) as counter:
        training.check(training.backward(out))
    assert counter.get_total_flops() > 0
    dq, _, _ = training.backward(training.forward(), create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        dq.sum().backward()


@on("torch")
def test_compiled_autograd_traces_it(make):
    training = Training(make)
    out = training.forward()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        training.check(training.backward(out))
