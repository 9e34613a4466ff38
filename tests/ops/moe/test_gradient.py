"""The gradients that pass straight through `QuantizedExperts`."""

import pytest
import torch

from sparsetile.ops.moe import gradient
from tests.ops.moe import oracle
from tests.ops.moe.oracle import FP8, INT8, row_errors
from tests.ops.moe.test_experts import build, inputs


def straight_through(x, ids, weights, layer):
    """The forward pass in float64, in which rounding has the derivative 1."""
    state = layer.state_dict()

    def project(name, expert, rows):
        weight, scale, smooth = (state[f"{name}_{part}"][expert] for part in ("weight", "scale", "smooth"))
        y = rows * smooth
        step = y.abs().amax(1, keepdim=True) / oracle.LARGEST[weight.dtype]
        steps = (y / step).round() if weight.dtype == INT8 else (y / step).float().to(FP8).double()
        return (y + (steps * step - y).detach()) @ (weight.double() * scale[:, None]).T

    return oracle._mixture(x, ids, weights, layer.experts, project, layer.activation)


def gradients(run, x, ids, weights, grad):
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    return torch.autograd.grad(run(x, ids, weights), (x, weights), grad)


def check(layer, x, ids, weights, close=1e-4):
    grad = torch.randn_like(x)
    got = gradients(layer, x, ids, weights, grad)
    want = gradients(lambda *all: straight_through(*all, layer), x.double(), ids, weights.double(), grad.double())
    assert [tensor.dtype for tensor in got] == [x.dtype, weights.dtype]
    for result, expected in zip(got, want, strict=True):  # In a few tokens a value lies near a tie.
        assert row_errors(result, expected).median() < close and (result - expected).norm() <= 0.03 * expected.norm()
    return got


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
@pytest.mark.parametrize("dtype", [INT8, FP8], ids=str)
def test_they_are_the_straight_through_ones(device, dtype, activation):
    layer = build(device, (5, 48, 40), dtype=dtype, activation=activation)
    check(layer, *inputs(layer, 37, 3, torch.float32))
    assert all(weight.grad is None for weight in layer.parameters())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_tokens(device, dtype):
    layer = build(device)
    check(layer, *inputs(layer, 21, 2, dtype), close=0.02)


@pytest.mark.parametrize(("tokens", "topk"), [(1, 1), (3, 2), (9, 1), (50, 4)])
@pytest.mark.parametrize("routing", ["even", "one expert", "skewed"])
def test_any_routing_in_steps_of_one_block(device, monkeypatch, tokens, topk, routing):
    monkeypatch.setattr(gradient, "_VALUES_A_STEP", 1)
    layer = build(device, (8, 32, 16))
    x, ids, weights = inputs(layer, tokens, topk, torch.float32)
    check(layer, x, {"even": ids, "one expert": ids * 0 + 7, "skewed": ids * ids // 8}[routing].int(), weights)


def test_unused_slots_and_other_tokens_add_nothing(device):
    layer = build(device, (4, 32, 16))
    x, ids, weights = inputs(layer, 9, 2, torch.float32)
    ids[0], ids[4, 1] = -1, 4
    d_x, d_weights = check(layer, x, ids, weights)
    assert not d_x[0].any() and not d_weights[0].any() and d_weights[4, 1] == 0
    x[0], weights[4, 1] = torch.nan, torch.nan
    assert all(tensor.isfinite().all() for tensor in gradients(layer, x, ids, weights, torch.ones_like(x)))
    assert gradients(layer, x[:0], ids[:0], weights[:0], x[:0])[0].shape == (0, 32)


def test_one_compiled_graph_serves_every_length(device):
    torch._dynamo.reset()
    layer = build(device, (4, 32, 16))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, tokens in (("default", 5), ("fail_on_recompile", 9)):
        tensors = inputs(layer, tokens)
        with torch.compiler.set_stance(stance):
            got, want = (gradients(run, *tensors, tensors[0]) for run in (compiled, layer))
        assert all(map(torch.equal, got, want))


@pytest.mark.gpu
def test_the_backward_pass_never_waits(device):
    layer = build(device)
    x, ids, weights = inputs(layer, 33)
    want = gradients(layer, x, ids, weights, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = gradients(layer, x, ids, weights, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, got, want))
