"""Autograd, the registered operators, and torch.compile."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils.checkpoint import checkpoint

from sparsetile import softmax, softmax_backward, trace, use_backend
from tests.ops.softmax import oracle


def leaf(*shape, dtype=torch.float64, device="cpu"):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("scale", [1.0, 0.3])
def test_first_and_second_derivatives_for_x_and_the_mask(scale, inplace):
    def function(x, mask):
        return softmax(x.clone(), mask=mask, scale=scale, causal=True, inplace=inplace)

    inputs = leaf(2, 4, 3), leaf(2, 1, 3)
    assert torch.autograd.gradcheck(function, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


@pytest.mark.parametrize("inplace", [False, True])
def test_softmax_backward_is_differentiable(inplace):
    def function(grad, probs):
        return softmax_backward(grad.clone(), probs, scale=0.3, inplace=inplace)

    assert torch.autograd.gradcheck(function, (leaf(2, 3), leaf(2, 3)))


def test_gradients_pass_hidden_nan_by(backend, device):
    x = torch.randn(2, 70, 67, device=device).half()
    x = x.masked_fill(oracle.forward(x, causal=True) == 0, torch.nan).requires_grad_()
    probs = softmax(x, causal=True, scale=0.5)
    grad = torch.randn(67, device=device).half().expand_as(x)
    oracle.assert_backward(torch.autograd.grad(probs, x, grad)[0], grad, probs.detach(), 0.5)


def test_a_key_mask_alone_gets_its_gradient():
    x, bias = torch.randn(2, 3, 4, 5, dtype=torch.float64), leaf(2, 5)
    assert torch.autograd.gradcheck(lambda bias: softmax(x.clone(), key_mask=bias, inplace=True), (bias,))


def test_in_place_on_a_view_saves_no_copy():
    x = leaf(6, 5)
    scores = x * 2
    probs = softmax(scores.view(2, 3, 5), inplace=True)
    assert probs.data_ptr() == scores.data_ptr()
    got, want = (torch.autograd.grad(p.square().sum(), x)[0] for p in (scores, (x * 2).softmax(-1)))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("pick", [lambda x: x, lambda x: x[0], lambda x: x.clone().unbind()[0]])
def test_autograd_refuses_in_place_before_anything_is_written(pick):
    x = pick(leaf(2, 3))
    before = x.detach().clone()
    with pytest.raises(RuntimeError, match=r"in-?place"):
        softmax(x, inplace=True)
    assert torch.equal(x.detach(), before)


def test_autograd_notices_that_a_saved_tensor_was_overwritten(backend, device):
    x = torch.randn(2, 64, device=device).half()
    product = leaf(2, 64, dtype=x.dtype, device=device) * x
    softmax(x, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_backward_keeps_the_back_end_of_forward(device):
    x = leaf(2, 64, dtype=torch.float16, device=device)
    with use_backend("portable"):
        probs = softmax(x)
    with use_backend("torch"), trace() as calls:
        oracle.assert_backward(torch.autograd.grad(probs, x, x.detach())[0], x.detach(), probs.detach())
    assert [(call.operation, call.backend) for call in calls] == [("softmax_backward", "portable")]


def test_forward_mode_is_refused():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        softmax(forward_ad.make_dual(torch.ones(3), torch.ones(3)))


@pytest.mark.parametrize("inplace", [False, True])
def test_forward_mode_is_refused_inside_another(inplace):
    def inner(x):
        return torch.func.jvp(lambda y: y * softmax(x * 1, inplace=inplace), (x,), (x,))[1]

    for function in (inner, torch.vmap(lambda x: softmax(x * 1, inplace=inplace))):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.func.jvp(function, (torch.ones(2, 3),), (torch.ones(2, 3),))


def test_tensors_that_are_not_what_their_memory_says(backend, device):
    x = leaf(3, 64, dtype=torch.float16, device=device)
    softmax(x).sgn().sum().backward()
    assert not x.grad.any()
    x, mask = x.detach(), torch.rand(64, device=device) < 0.5
    assert torch.equal(softmax(torch._neg_view(x)), softmax(-x))
    assert torch.equal(softmax(torch._neg_view(x.clone()), inplace=True), softmax(-x))
    assert torch.equal(softmax(x, mask=AsyncCollectiveTensor(mask)), softmax(x, mask=mask))


@pytest.mark.parametrize("inplace", [False, True])
def test_func_grad_and_its_vmap(backend, device, inplace):
    x, weights = torch.randn(2, 3, 4, 16, device=device)
    gradient = torch.func.grad(lambda x, weights: (softmax(x * 1, causal=True, inplace=inplace) * weights).sum())
    expected = softmax_backward(weights, softmax(x, causal=True))
    torch.testing.assert_close(gradient(x, weights), expected)
    torch.testing.assert_close(torch.vmap(gradient)(x, weights), expected)


def test_autocast_checkpointing_and_inference_mode(device):
    x = leaf(4, 64, dtype=torch.float16, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        probs = checkpoint(softmax, x, causal=True, use_reentrant=False)
    oracle.assert_forward(probs, x, causal=True)
    oracle.assert_backward(torch.autograd.grad(probs, x, x.detach())[0], x.detach(), probs.detach())
    with torch.inference_mode():
        assert torch.equal(softmax(x.clone(), causal=True, inplace=True), probs)


def test_meta_tensors_and_vmap():
    assert softmax(torch.empty(2, 3, device="meta"), causal=True).shape == (2, 3)
    x = torch.randn(3, 4, 5)
    assert torch.equal(torch.vmap(lambda plane: softmax(plane, causal=True))(x), softmax(x, causal=True))


@pytest.mark.parametrize("name", ["softmax", "softmax_", "softmax_backward", "softmax_backward_"])
def test_opcheck(device, name):
    x, other = (torch.randn(2, 3, 8, device=device).requires_grad_(not name.endswith("_")) for _ in range(2))
    tensors, causal = ((x, other, None), (False, None)) if "backward" in name else ((x, None, other), (True, 2))
    arguments = *tensors, False, 0.5, *causal, name.endswith("_"), ""
    assert set(torch.library.opcheck(getattr(torch.ops.sparsetile, name).default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("training", [False, True])
def test_compiles_once_for_all_sizes(device, compiler, training):
    def function(x, key_mask, grad):
        first = softmax(x, key_mask=key_mask, causal=True, scale=0.5)
        second = softmax(x * 2, causal=True, causal_offset=0, inplace=True)
        return first + softmax_backward(grad * 2, second, inplace=True) + softmax_backward(grad, first)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=compiler)
    for shape in (2, 3, 5, 9), (4, 2, 13, 11):
        x, grad = torch.randn(shape, device=device).requires_grad_(training), torch.randn(shape, device=device)
        key_mask = torch.rand(shape[0], shape[-1], device=device) < 0.7
        with torch._dynamo.config.patch(error_on_recompile=True):
            got, want = compiled(x, key_mask, grad), function(x, key_mask, grad)
        torch.testing.assert_close(got, want)
        if training:
            torch.testing.assert_close(torch.autograd.grad(got, x, grad), torch.autograd.grad(want, x, grad))


def test_a_compiled_function_writes_to_its_input(device):
    x = torch.randn(3, 8, device=device)
    want = softmax(x[1:])
    torch.compile(lambda x: softmax(x[1:], inplace=True), fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(x[1:], want)
