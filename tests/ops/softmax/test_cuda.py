"""What only a GPU can show: every size class at work, repeatability, graphs, streams and huge tensors."""

import pytest
import torch

from sparsetile import softmax, softmax_backward, trace
from tests.ops.softmax import oracle

pytestmark = pytest.mark.gpu
kernels = pytest.mark.parametrize("backend", ["portable", "hopper"], indirect=True)


def backend_of(x):
    with trace() as calls:
        softmax(x)
    return calls[0].backend


@kernels
@pytest.mark.parametrize("width", [32, 127, 256, 1024, 4095, 8192, 16384, 32767, 65536, 131072, 262143])
def test_many_rows_are_right_and_repeat(backend, device, width):
    x, grad = torch.randn(2, 3, 2**18 // width, 16, width, dtype=torch.float16, device=device)
    x, grad = x * 3, grad * 256
    options = {"key_mask": torch.rand(3, width, device=device) < 0.8, "causal": True}
    probs = softmax(x, **options)
    result = softmax_backward(grad, probs)
    oracle.assert_forward(probs, x, **options)
    oracle.assert_backward(result, grad, probs)
    for _ in range(30):
        assert torch.equal(softmax(x.clone(), inplace=True, **options), probs)
        assert torch.equal(softmax_backward(grad.clone(), probs, inplace=True), result)


@pytest.mark.parametrize("width", [64, 65537])
def test_a_graph_on_another_stream_replays_both_passes(backend, device, width):
    x, grad = torch.randn(2, 8, width, dtype=torch.float16, device=device)
    mask = torch.ones(width, dtype=torch.bool, device=device)

    def both():
        probs = softmax(x, mask=mask, causal=True)
        return probs, softmax_backward(grad, probs)

    both()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        probs, result = both()
    x.normal_()
    mask[::3] = False
    graph.replay()
    oracle.assert_forward(probs, x, mask=mask, causal=True)
    oracle.assert_backward(result, grad, probs)


def test_the_fastest_back_end_is_chosen(device):
    x = torch.empty(4, 64, dtype=torch.float16, device=device)
    assert backend_of(x) == ("hopper" if torch.cuda.get_device_capability() == (9, 0) else "portable")
    assert backend_of(x[:, :33]) == backend_of(x.new_empty(300_000)) == "portable"
    assert backend_of(x.double()) == "torch"


@kernels
def test_a_mask_is_not_expanded_and_in_place_allocates_nothing(backend, device):
    x, key_mask = torch.randn(8, 8, 64, 64, device=device).half(), torch.rand(8, 64, device=device) < 0.5
    torch.cuda.reset_peak_memory_stats()
    softmax(x, key_mask=key_mask, causal=True, inplace=True)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


@pytest.mark.large
@kernels
def test_more_than_two_to_the_31_elements(backend, device):
    x = torch.zeros(2**21 + 1, 1024, dtype=torch.float16, device=device)
    probs = softmax(x)
    assert (probs[-1] == 1 / 1024).all() and probs.min() == probs.max()
    x[-1, 0] = 1024
    softmax_backward(x, probs, inplace=True)
    assert x[-1, 0] == 1023 / 1024 and (x[-1, 1:] == -1 / 1024).all() and x[:-1].min() == x[:-1].max() == 0
