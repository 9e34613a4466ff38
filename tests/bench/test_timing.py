import time

import pytest
import torch

from sparsetile.bench import timing
from sparsetile.bench.limits import Limits, Work
from sparsetile.bench.timing import Effort, capturable_stream, race

CPU = torch.device("cpu")


@pytest.fixture
def scripted(monkeypatch):
    """Makes calls that advance a fake clock by given milliseconds, and logs their order."""
    now, log = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def make(name, *ms):
        def call():
            now[0] += ms[min(log.count(name), len(ms) - 1)] / 1e3
            log.append(name)

        return call

    return make, log


def test_an_outlier_does_not_move_the_median(scripted):
    make, _ = scripted
    found = race({"a": make("a", 2, 2, 900, 2), "b": make("b", 5)}, CPU)
    assert (found["a"].ms, found["b"].ms) == pytest.approx((2, 5))


def test_the_order_changes_between_rounds(scripted):
    make, log = scripted
    race({name: make(name, 1) for name in "abc"}, CPU, Effort(repeats=7))
    rounds = [tuple(log[start : start + 3]) for start in range(3, len(log), 3)]
    assert len(rounds) == 7 and all(sorted(order) == list("abc") for order in rounds)
    assert len(set(rounds)) > 2


@pytest.mark.parametrize("ms", [1, 50])
@pytest.mark.parametrize("repeats", [1, 3, 20])
def test_repeats_is_the_number_of_timed_calls(scripted, repeats, ms):
    make, _ = scripted
    assert race({"a": make("a", ms)}, CPU, Effort(repeats=repeats))["a"].calls == repeats


def test_long_calls_are_repeated_less(scripted):
    make, log = scripted
    effort = Effort(budget_ms=25, min_rounds=1)
    race({"long": make("long", 500)}, CPU, effort)
    race({"short": make("short", 0.5)}, CPU, effort)
    assert log.count("long") == 1 and log.count("short") > 20


def test_the_limit_is_the_slower_of_arithmetic_and_memory():
    limits = Limits(CPU, copy_gbps=1000.0, matmul_tflops={"float16": 100.0})
    assert limits.least_ms(Work(1e12, 1e9, torch.float16)) == pytest.approx(10)
    assert limits.least_ms(Work(1e9, 2e9, torch.float16)) == pytest.approx(2)


@pytest.mark.gpu
def test_short_calls_are_replayed_and_the_host_is_timed_apart(device):
    def slow_host():
        time.sleep(0.0005)
        return torch.autograd.grad(y, x, ones, retain_graph=True)

    with capturable_stream(device):
        x, ones = torch.ones(64, device=device, requires_grad=True), torch.ones(64, device=device)
        y = x.sin()
        calls = {"backward": slow_host, "add": lambda: ones + 1}
        for call in calls.values():
            call()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(timing, "GRAPH_BELOW_MS", 1e4)  # Other tests may be sharing the card.
            found = race(calls, device, Effort(repeats=5))
    assert found["backward"].graph and found["add"].graph
    assert found["backward"].host_us > 500 and found["backward"].ms > 0
