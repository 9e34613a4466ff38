"""Race calls against each other: shuffled rounds, medians, a cold L2 cache."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

Call = Callable[[], object]

GRAPH_BELOW_MS = 0.2
_LONG_MS = 10.0  # A call this long is timed as well by its first sample as by any other.
_MAX_ROUNDS = 7
_MAX_CALLS_A_ROUND = 12
_MAX_HEAD_START_MS = 20.0
_CYCLES_A_MS = 2_000_000


@dataclass(frozen=True)
class Effort:
    """How long to measure each contender: about `budget_ms`, or exactly `repeats` calls."""

    budget_ms: float = 140.0
    min_rounds: int = 5
    repeats: int | None = None


@dataclass(frozen=True)
class Timing:
    ms: float
    host_us: float | None  # What an eager call costs the host. None on a CPU, where the call is the host's work.
    graph: bool
    calls: int


class _Sample(NamedTuple):
    ms: float
    host_ms: float


@contextmanager
def capturable_stream(device: torch.device) -> Iterator[None]:
    """Leave the default stream, which cannot be captured.

    Autograd runs backward on the stream of its forward, so a backward call has to be built in here as well.
    """
    if device.type != "cuda" or torch.cuda.current_stream(device) != torch.cuda.default_stream(device):
        yield
        return
    torch.cuda.synchronize(device)
    with torch.cuda.stream(_side_stream(device)):
        yield
    torch.cuda.synchronize(device)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@cache
def _larger_than_l2(device: torch.device) -> torch.Tensor:
    size = torch.cuda.get_device_properties(device).L2_cache_size * 5 // 2
    return torch.zeros(size // 4, dtype=torch.int32, device=device)


def _sample_cpu(call: Call) -> _Sample:
    start = time.perf_counter()
    call()
    return _Sample((time.perf_counter() - start) * 1e3, 0.0)


def _sample(call: Call, device: torch.device, count: int, head_start_ms: float) -> list[_Sample]:
    """Time `count` calls. The card first idles for `head_start_ms`, so that it never waits for the host in one."""
    if device.type != "cuda":
        return [_sample_cpu(call) for _ in range(count)]
    filler, stream = _larger_than_l2(device), torch.cuda.current_stream(device)
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
    host_ms = []
    torch.cuda._sleep(int(min(head_start_ms, _MAX_HEAD_START_MS) * _CYCLES_A_MS))
    for start, end in events:
        filler.max()  # Reading replaces the cache's lines and leaves none for the timed call to write back.
        start.record(stream)
        host_ms.append(_sample_cpu(call).ms)
        end.record(stream)
    stream.synchronize()
    return [_Sample(start.elapsed_time(end), host) for (start, end), host in zip(events, host_ms, strict=True)]


def _head_start_ms(probe: _Sample, count: int) -> float:
    host_ms = 1.25 * probe.host_ms + 0.03
    return host_ms + count * max(0.0, host_ms - probe.ms)


def _capture(call: Call) -> Call:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        call()
    finally:
        graph.capture_end()
    graph.replay()
    return graph.replay


def _capture_all(calls: Mapping[str, Call]) -> dict[str, Call]:
    """A replay for every call, or for none if one cannot be captured: all are timed alike."""
    try:
        return {name: _capture(call) for name, call in calls.items()}
    except Exception:
        return {}


def _calls_in_rounds(effort: Effort, own_ms: float, slowest_ms: float) -> list[int]:
    """How often one contender is called in each round. The number of rounds is the same for all."""
    if effort.repeats:
        rounds = min(effort.repeats, _MAX_ROUNDS)
        return [len(range(first, effort.repeats, rounds)) for first in range(rounds)]
    rounds = max(effort.min_rounds, min(_MAX_ROUNDS, int(effort.budget_ms / max(slowest_ms, 1.0))))
    return [max(1, min(_MAX_CALLS_A_ROUND, int(effort.budget_ms / rounds / (own_ms + 0.1))))] * rounds


def _median(samples: list[_Sample]) -> _Sample:
    return _Sample(statistics.median(s.ms for s in samples), statistics.median(s.host_ms for s in samples))


def race(calls: Mapping[str, Call], device: torch.device, effort: Effort | None = None) -> dict[str, Timing]:
    """The median time of each call. Each must have run once before, so that it is compiled.

    The order is shuffled in every round, because a card slows as it heats.
    """
    with capturable_stream(device):
        return _race(calls, device, effort or Effort())


def _race(calls: Mapping[str, Call], device: torch.device, effort: Effort) -> dict[str, Timing]:
    on_gpu, shuffler = device.type == "cuda", random.Random(0)

    def shuffled() -> list[str]:
        return shuffler.sample(list(calls), len(calls))

    probes = {name: _sample(calls[name], device, 1, 2.0)[0] for name in shuffled()}
    fastest_ms, slowest_ms = min(p.ms for p in probes.values()), max(p.ms for p in probes.values())
    plans = {name: _calls_in_rounds(effort, probes[name].ms, slowest_ms) for name in calls}
    samples: dict[str, list[_Sample]] = {name: [] for name in calls}
    if fastest_ms >= _LONG_MS:
        for name, plan in plans.items():
            samples[name].append(probes[name])
            plan[0] -= 1

    replays = _capture_all(calls) if on_gpu and fastest_ms < GRAPH_BELOW_MS else {}
    for counts in zip(*plans.values(), strict=True):
        count_of = dict(zip(plans, counts, strict=True))
        for name in filter(count_of.get, shuffled()):
            head_start_ms = 0.2 if replays else _head_start_ms(probes[name], count_of[name])
            samples[name] += _sample(replays.get(name, calls[name]), device, count_of[name], head_start_ms)

    def timing(name: str) -> Timing:
        eager = _sample(calls[name], device, _MAX_CALLS_A_ROUND, 0.0) if replays else samples[name]
        host_us = _median(eager).host_ms * 1e3 if on_gpu else None
        return Timing(_median(samples[name]).ms, host_us, bool(replays), len(samples[name]))

    return {name: timing(name) for name in calls}
