"""Every deterministic kernel gives the same bits 1,000 times, alone and in company."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sparsetile
from tests.ops.attention.suite.problems import capture
from tests.stress.calls import CALLS, Inputs, differs, each_of
from tests.stress.guards import poisoning_allocations

pytestmark = [pytest.mark.gpu, each_of(CALLS)]

REPEATS, THREADS = 1000, 4
COPIES = 48  # Enough for most kernels to have more tiles than the GPU has SMs.


@pytest.fixture(autouse=True)
def _poisoned():
    """A call gets the memory of the one before, whose results would stand in for any that it failed to write."""
    with poisoning_allocations():
        yield


def prepared(build, device, count=1):
    """Calls with different inputs of one shape, each with its first results."""
    calls = [build(Inputs(device, COPIES)) for _ in range(count)]
    found = [(call, call()) for call in calls]
    torch.cuda.synchronize()
    return found


def count_differences(call, expected, times):
    return torch.stack([differs(call(), expected) for _ in range(times)]).sum()


def test_alone(backend, build, device):
    ((call, expected),) = prepared(build, device)
    assert count_differences(call, expected, REPEATS) == 0


def test_beside_a_busy_stream(backend, build, device):
    ((call, expected),) = prepared(build, device)
    busy, ours, counts = torch.cuda.Stream(), torch.cuda.Stream(), []
    with torch.cuda.stream(busy):
        matrix = torch.randn(4096, 4096, device=device, dtype=torch.float16)
    for _ in range(REPEATS):
        with torch.cuda.stream(busy):  # It takes SMs, then bandwidth.
            (matrix @ matrix).neg_()
        with torch.cuda.stream(ours):
            counts.append(differs(call(), expected))
    torch.cuda.synchronize()
    assert torch.stack(counts).sum() == 0


def test_from_several_threads(backend, build, device):
    """Two share the default stream, and two have their own."""
    start = threading.Barrier(THREADS, timeout=60)

    def work(pair, stream):
        with sparsetile.use_backend(backend), torch.cuda.stream(stream):
            start.wait()
            return int(count_differences(*pair, REPEATS // THREADS))

    pairs, streams = prepared(build, device, THREADS), [None, None, torch.cuda.Stream(), torch.cuda.Stream()]
    with ThreadPoolExecutor(THREADS) as pool:
        assert list(pool.map(work, pairs, streams)) == [0] * THREADS


def test_two_graphs_at_once(backend, build, device):
    def counting_graph(call, expected):
        count = torch.zeros(2, dtype=torch.int64, device=device)  # replays, and those that differed

        def step():
            count[0] += 1
            count[1] += differs(call(), expected)

        return capture(step)[0], count, torch.cuda.Stream()

    pairs = prepared(build, device, 2)
    graphs = [counting_graph(*pair) for pair in pairs]
    torch.cuda.synchronize()
    for _ in range(REPEATS):
        for graph, _, stream in graphs:
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert [count.tolist() for _, count, _ in graphs] == [[REPEATS + 1, 0]] * 2  # `capture` runs the step once.
