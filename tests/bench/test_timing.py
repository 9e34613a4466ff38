import contextlib
import time
from types import SimpleNamespace

import pytest
import torch

from sparsetile.bench import timing
from sparsetile.bench.limits import Limits, Work
from sparsetile.bench.timing import Effort, capturable_stream, race, race_loops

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


@pytest.mark.parametrize(("repeats", "counts"), [(None, [100] * 45), (47, [2, 2] + [1] * 43), (1, [1])])
def test_loops_take_turns_and_the_first_is_not_timed(repeats, counts):
    log = []

    def loop(name, seconds):
        def run(count):
            slow = name not in dict(log)
            log.append((name, count))
            return count * seconds * (50 if slow else 1)

        return run

    found = race_loops({"a": loop("a", 2e-5), "b": loop("b", 1e-5)}, 100, Effort(repeats=repeats))
    assert (found["a"].ms, found["b"].ms, found["a"].calls) == pytest.approx((0.02, 0.01, sum(counts)))
    rounds = [sorted(log[start : start + 2]) for start in range(0, len(log), 2)]
    assert rounds == [[("a", count), ("b", count)] for count in (counts[0], *counts)]


def test_a_host_that_slows_down_within_a_turn_does_not_change_the_ratio():
    paces = iter([1] * 6 + [1, 2] + [2] * 4)
    found = race_loops({"a": lambda count: 3 * next(paces), "b": lambda count: next(paces)}, 1, Effort(repeats=5))
    assert found["a"].ms / found["b"].ms == pytest.approx(3)


class SimulatedGpu:
    """Runs launches in order, by a clock in milliseconds. The host waits while 1024 of them are queued."""

    def __init__(self):
        self.now, self.ends, self.streak, self.calls = 0.0, [0.0] * 1024, 0, 0

    def launch(self, ms):
        self.now, self.streak = max(self.now, self.ends[-1024]), 0
        self.ends.append(max(self.now, self.ends[-1]) + ms)

    def synchronize(self):
        self.now, self.streak = max(self.now, self.ends[-1]), 0

    def event(self, enable_timing):
        def record(stream):
            self.launch(0.0)
            event.at = self.ends[-1]

        event = SimpleNamespace(record=record, elapsed_time=lambda end: end.at - event.at)
        return event

    def call(self, ms, host_ms, launches):
        """The first two calls after anything else cost the host three times as much."""
        streak = self.streak
        for _ in range(launches):
            self.now += host_ms / launches * (3 if streak < 2 else 1)
            self.launch(ms / launches)
        self.streak, self.calls = streak + 1, self.calls + 1


@pytest.mark.parametrize(
    ("ms", "host_ms", "launches", "extra_calls"),
    [(0.01, 0.05, 1, 900), (0.01, 0.6, 1, 200), (1.0, 0.2, 50, 90), (50.0, 0.2, 50, 5)],
)
def test_the_hosts_time_is_its_steady_cost(monkeypatch, ms, host_ms, launches, extra_calls):
    def raced(host):
        gpu = SimulatedGpu()
        monkeypatch.setattr(timing.time, "perf_counter", lambda: gpu.now / 1e3)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: gpu)
        monkeypatch.setattr(torch.cuda, "Event", gpu.event)
        monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: gpu.launch(cycles / timing._CYCLES_A_MS))
        monkeypatch.setattr(timing, "_capture", lambda call: lambda: gpu.launch(ms))
        found = race({"a": lambda: gpu.call(ms, host_ms, launches)}, torch.device("cuda"), host=host)
        return found["a"], gpu.calls

    monkeypatch.setattr(timing, "capturable_stream", contextlib.nullcontext)
    monkeypatch.setattr(timing, "_larger_than_l2", lambda device: torch.zeros(1))
    (alone, calls_alone), (found, calls) = raced(host=False), raced(host=True)
    assert (alone.host_us, found.ms, found.graph) == (None, alone.ms, ms < 0.2)
    assert (found.ms, found.host_us) == pytest.approx((ms, host_ms * 1e3))
    assert calls - calls_alone == pytest.approx(extra_calls, rel=0.11)


def test_the_limit_is_the_slower_of_arithmetic_and_memory():
    limits = Limits(CPU, copy_gbps=1000.0, matmul_tflops={"float16": 100.0})
    assert limits.least_ms(Work(1e12, 1e9, torch.float16)) == pytest.approx(10)
    assert limits.least_ms(Work(1e9, 2e9, torch.float16)) == pytest.approx(2)


def test_a_limit_is_the_rate_of_a_rested_gpu(monkeypatch):
    """This GPU takes 1 ms for a call, but 1.25 ms unless it has idled for 0.1 s within the last 20 calls."""
    gpu = SimpleNamespace(busy=False, calls=1000)

    def call():
        gpu.busy, gpu.calls = True, gpu.calls + 1
        return 1.0 if gpu.calls <= 20 else 1.25

    def sleep(seconds):
        if seconds >= 0.1 and not gpu.busy:
            gpu.calls = 0

    monkeypatch.setattr(time, "sleep", sleep)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: setattr(gpu, "busy", False))
    monkeypatch.setattr(timing, "capturable_stream", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(timing, "_sample", lambda f, _, count, __: [timing._Sample(f(), 0.0) for _ in range(count)])
    assert Limits(torch.device("cuda"))._ms(call) == 1.0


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
            patch.setattr(timing, "GRAPH_BELOW_MS", 1e4)  # Other tests may be sharing the GPU.
            found = race(calls, device, Effort(repeats=5), host=True)
    assert found["backward"].graph and found["add"].graph
    assert found["backward"].host_us > 500 and found["backward"].ms > 0
