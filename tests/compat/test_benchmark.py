import pytest
import torch
from torch.utils.benchmark import Measurement, Timer

from sparsetile.compat.block_sparse_attn.utils import benchmark


@pytest.fixture
def x(device):
    return torch.ones(4, 4, device=device, requires_grad=True)


@pytest.mark.parametrize(("amp", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_forward_passes_on_only_its_other_keywords(x, capsys, amp, dtype):
    calls = []
    timer, measurement = benchmark.benchmark_forward(
        lambda x, **keywords: calls.append(((x @ x).dtype, keywords)),
        x,
        repeats=3,
        desc="product",
        amp=amp,
        amp_dtype=torch.bfloat16,
        causal=True,
    )
    assert isinstance(timer, Timer) and isinstance(measurement, Measurement)
    assert measurement.number_per_run == 3 and measurement.mean > 0
    assert len(calls) >= 3 and all(call == (dtype, {"causal": True}) for call in calls)
    assert "product" in capsys.readouterr().out


def test_backward_runs_forward_once_and_takes_the_first_item(x, capsys):
    calls, passes, grad = [], [], torch.rand_like(x)
    x.register_hook(passes.append)
    _, measurement = benchmark.benchmark_backward(lambda x: (x * x, calls.append(1)), x, grad=grad, verbose=False)
    assert len(calls) == 1 and len(passes) >= measurement.number_per_run == 10
    assert torch.equal(x.grad, 2 * grad) and capsys.readouterr().out == ""
    with pytest.raises(ValueError, match=r"grad must have the output's shape \(4, 4\)"):
        benchmark.benchmark_backward(torch.exp, x, grad=grad[0])


def test_all_gives_three_timings(x):
    timings = benchmark.benchmark_all(torch.exp, x, repeats=2, verbose=False)
    assert [measurement.number_per_run for _, measurement in timings] == [2, 2, 2]
    assert x.grad.std() > 0
