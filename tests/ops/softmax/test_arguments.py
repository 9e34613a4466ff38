"""Bad calls are refused with their cause, before anything is written."""

import pytest
import torch

from sparsetile import softmax, softmax_backward, use_backend
from sparsetile.ops.softmax import torch as torch_backend
from sparsetile.ops.softmax.call import Call
from sparsetile.ops.softmax.hopper.plans import unsupported_arguments
from tests.ops.softmax import oracle

X = torch.ones(2, 3, 4, 5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": torch.ones(4, 6)}, ValueError, r"mask must broadcast .*\(2, 3, 4, 5\), got \(4, 6\)"),
        ({"mask": X[None]}, ValueError, "mask must broadcast"),
        ({"mask": X.long()}, TypeError, "mask must have dtype torch.bool or .* got torch.int64"),
        ({"mask": X.to("meta")}, ValueError, "mask must be on cpu"),
        ({"mask": [True]}, TypeError, "mask must be a tensor"),
        ({"key_mask": torch.ones(3, 5)}, ValueError, r"key_mask must have shape .*\(2, 5\), got \(3, 5\)"),
        ({"key_mask": torch.ones(2, 1, 1, 5)}, ValueError, "key_mask must have shape"),
        ({"key_mask": torch.ones(2, 5), "mask": X}, ValueError, "not both"),
        ({"causal_offset": 0}, ValueError, "needs causal=True"),
        ({"causal": True, "causal_offset": 0.5}, TypeError, "causal_offset must be an int"),
        ({"causal": "yes"}, TypeError, "causal must be True or False"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"scale": None}, TypeError, "scale must be a number"),
    ],
)
def test_bad_options(options, error, message):
    x = X.clone()
    with pytest.raises(error, match=message):
        softmax(x, inplace=True, **options)
    assert torch.equal(x, X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: softmax(X.int()), TypeError, "x must have dtype torch.float16 or .* got torch.int32"),
        (lambda: softmax(X.numpy()), TypeError, "x must be a tensor, got ndarray"),
        (lambda: softmax(X.to_sparse()), TypeError, "x must be a dense tensor"),
        (lambda: softmax(torch.tensor(1.0)), ValueError, "at least one dimension"),
        (lambda: softmax(torch.ones(5), key_mask=torch.ones(1, 5)), ValueError, "key_mask needs an x of shape"),
        (lambda: softmax(torch.ones(5).expand(3, 5), inplace=True), ValueError, "must not share memory"),
        (lambda: softmax(torch.ones(9).unfold(0, 4, 2), inplace=True), ValueError, "must not share memory"),
        (lambda: softmax_backward(X, X[0]), ValueError, "probs must have grad's shape"),
        (lambda: softmax_backward(X, X.half()), TypeError, "probs must have dtype torch.float32, got torch.float16"),
    ],
)
def test_bad_tensors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("name", "x", "feature"), [("hopper", X, "cpu tensors"), ("portable", X.double(), "float64")])
def test_a_forced_back_end_names_what_it_lacks(name, x, feature):
    with use_backend(name), pytest.raises(ValueError, match=f"{name} back end was forced, .* {feature}"):
        softmax(x)


@pytest.mark.parametrize(
    ("x", "mask", "feature"),
    [
        (torch.empty(131073), None, "more than 131,072 columns"),
        (X.mT, None, "not contiguous"),
        (torch.empty(9)[1:], None, "aligned to 16 bytes"),
        (X, X.half(), "torch.float16 mask"),
        (X, torch.ones(4, 1), "last dimension"),
        (torch.ones(2, 3, 2, 3, 5), torch.ones(2, 1, 2, 1, 5), "do not merge"),
        (torch.empty(2**30 + 1, 1, device="meta"), None, "2**30 rows"),
    ],
)
def test_what_the_hopper_back_end_passes_on(x, mask, feature):
    assert feature in unsupported_arguments(Call(x, None, mask, False, 1.0, False, None, False, ""))


@pytest.mark.parametrize("limit", [1, 14, 80, 200])
def test_the_torch_back_end_may_cut_anywhere(monkeypatch, limit):
    monkeypatch.setattr(torch_backend, "_CPU_PIECE", limit)
    x, options = torch.randn(3, 2, 5, 7), {"causal": True, "mask": torch.randn(3, 1, 5, 7)}
    probs = softmax(x, **options)
    oracle.assert_forward(probs, x, **options)
    oracle.assert_backward(softmax_backward(x, probs), x, probs)
