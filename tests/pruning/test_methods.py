"""Each method on one layer."""

import pytest
import torch
from torch import nn

from sparsetile import is_2_4, sparsify
from tests.pruning import oracle

METHODS = ["magnitude", "wanda", "sparsegpt"]


def pruned(weight, x, method):
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    model[0].weight = nn.Parameter(weight.clone())
    sparsify(model, method, calibration=x.split(100), compress=False, progress=False)
    return model[0].weight.detach()


def correlated(tokens, columns):
    return (
        torch.randn(tokens, columns) @ (torch.eye(columns) + 0.2 * torch.randn(columns, columns)) * torch.rand(columns)
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(1, 1), (5, 7), (3, 10), (6, 267)])
def test_matches_the_definition(device, method, shape):
    weight, x = torch.randn(shape), correlated(350, shape[1])
    result, expected = pruned(weight.to(device), x, method).cpu(), getattr(oracle, method)(weight, x)
    assert torch.equal(result == 0, expected == 0)
    torch.testing.assert_close(result, expected, atol=2e-3, rtol=0)


def test_calibration_lowers_the_error_on_other_inputs():
    weight, (x, held_out) = torch.randn(32, 64), correlated(2000, 64).chunk(2)
    by_magnitude, by_wanda, by_sparsegpt = ((held_out @ (pruned(weight, x, m) - weight).T).norm() for m in METHODS)
    assert by_sparsegpt < 0.9 * by_wanda < 0.8 * by_magnitude


@pytest.mark.parametrize("method", METHODS[1:])
def test_silent_inputs_leave_the_choice_to_magnitude(method):
    weight = torch.randn(4, 16)
    assert torch.equal(pruned(weight, torch.zeros(5, 16), method), oracle.magnitude(weight, None))


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize("size", [1e-3, 6e4])
def test_one_token_of_any_size_is_enough(method, size):
    result = pruned(torch.randn(4, 64).half(), torch.rand(1, 64).mul(size).half(), method)
    assert is_2_4(result) and result.isfinite().all() and result.count_nonzero() == 128


@pytest.mark.parametrize("method", METHODS)
def test_a_weight_that_is_2_4_is_kept(method):
    weight = oracle.magnitude(torch.randn(4, 16), None)
    assert torch.equal(pruned(weight, correlated(50, 16), method), weight)


def test_autocast_does_not_reach_the_statistics():
    weight, x = torch.randn(4, 32), correlated(50, 32)
    with torch.autocast("cpu"):
        result = pruned(weight, x, "sparsegpt")
    assert torch.equal(result, pruned(weight, x, "sparsegpt"))


def test_weights_that_would_overflow_are_refused():
    with pytest.raises(ValueError, match=r"overflows torch\.float16"):
        pruned(torch.full((1, 4), 6e4).half(), torch.ones(3, 4).half(), "sparsegpt")
