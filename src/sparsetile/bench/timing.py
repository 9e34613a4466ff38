"""Race calls against each other: shuffled rounds, medians, a cold L2 cache."""

import operator
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch

Call = Callable[[], object]
Loop = Callable[[int], float]
"""Makes that many eager calls back to back, and returns the seconds that they took."""

GRAPH_BELOW_MS = 0.2
_LONG_MS = 10.0  # A call this long is timed as well by its first sample as by any other.
_MAX_ROUNDS = 7
_MAX_CALLS_A_ROUND = 12
_MAX_HEAD_START_MS = 20.0
_CYCLES_A_MS = 2_000_000

_HOST_LOOPS, _HOST_BUDGET_MS = 9, 100.0
_TURNS = 45  # of each contender's loops. A shared host changes its speed by half from one second to the next.
_FEWEST_IN_A_LOOP, _MOST_IN_A_LOOP = 5, 100
# The host waits once about 1000 launches are queued. At 3 us or more for each, it cannot get so far ahead of the GPU
# within this much of the GPU's time.
_LOOP_MS = 10.0


@dataclass(frozen=True)
class Effort:
    """How long to measure each contender: about `budget_ms`, or exactly `repeats` calls."""

    budget_ms: float = 140.0
    min_rounds: int = 5
    repeats: int | None = None
    graph_below_ms: float = GRAPH_BELOW_MS  # All calls are replayed from CUDA graphs if one is faster than this.


@dataclass(frozen=True)
class Timing:
    ms: float
    host_us: float | None  # What an eager call costs the host, if that was measured.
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


def _wall_ms(call: Call) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def _sample(call: Call, device: torch.device, count: int, head_start_ms: float) -> list[_Sample]:
    """Time `count` calls. The GPU first idles for `head_start_ms`, so that it never waits for the host in one."""
    if device.type != "cuda":
        return [_Sample(_wall_ms(call), 0.0) for _ in range(count)]
    filler, stream = _larger_than_l2(device), torch.cuda.current_stream(device)
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
    host_ms = []
    torch.cuda._sleep(int(min(head_start_ms, _MAX_HEAD_START_MS) * _CYCLES_A_MS))
    for start, end in events:
        filler.max()  # Reading replaces the cache's lines and leaves none for the timed call to write back.
        start.record(stream)
        host_ms.append(_wall_ms(call))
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


def _spread(calls: int, most_rounds: int) -> list[int]:
    rounds = min(calls, most_rounds)
    return [len(range(first, calls, rounds)) for first in range(rounds)]


def _calls_in_rounds(effort: Effort, own_ms: float, slowest_ms: float) -> list[int]:
    """How often one contender is called in each round. The number of rounds is the same for all."""
    if effort.repeats:
        return _spread(effort.repeats, _MAX_ROUNDS)
    rounds = max(effort.min_rounds, min(_MAX_ROUNDS, int(effort.budget_ms / max(slowest_ms, 1.0))))
    return [max(1, min(_MAX_CALLS_A_ROUND, int(effort.budget_ms / rounds / (own_ms + 0.1))))] * rounds


def _host_us(call: Call, device: torch.device, ms: float) -> float:
    """The host's median time in loops of back-to-back calls, each of which keeps the GPU busy for `ms`.

    A call that follows other work or a wait costs more, so the race's own samples would not do.
    """
    count = max(_FEWEST_IN_A_LOOP, min(_MOST_IN_A_LOOP, int(_LOOP_MS / ms)))
    samples, deadline = [], time.perf_counter() + _HOST_BUDGET_MS / 1e3
    for _ in range(_HOST_LOOPS):
        samples += [_wall_ms(call) for _ in range(count)]
        torch.cuda.current_stream(device).synchronize()
        if time.perf_counter() > deadline:
            break
    return statistics.median(samples) * 1e3


def race(
    calls: Mapping[str, Call], device: torch.device, effort: Effort | None = None, host: bool = False
) -> dict[str, Timing]:
    """The median time of each call. Each must have run once before, so that it is compiled.

    The order is shuffled in every round, because a GPU slows as it heats. `host` asks for the host's time too, which
    takes further calls. A CPU has none apart from the call's.
    """
    with capturable_stream(device):
        timings = _race(calls, device, effort or Effort())
        if host and device.type == "cuda":
            return {name: replace(t, host_us=_host_us(calls[name], device, t.ms)) for name, t in timings.items()}
        return timings


def _race(calls: Mapping[str, Call], device: torch.device, effort: Effort) -> dict[str, Timing]:
    on_gpu, shuffler = device.type == "cuda", random.Random(0)

    def shuffled() -> list[str]:
        return shuffler.sample(list(calls), len(calls))

    probes = {name: _sample(calls[name], device, 1, 2.0)[0] for name in shuffled()}
    fastest_ms, slowest_ms = min(p.ms for p in probes.values()), max(p.ms for p in probes.values())
    plans = {name: _calls_in_rounds(effort, probes[name].ms, slowest_ms) for name in calls}
    samples: dict[str, list[_Sample]] = {name: [] for name in calls}
    if fastest_ms >= max(_LONG_MS, effort.graph_below_ms):
        for name, plan in plans.items():
            samples[name].append(probes[name])
            plan[0] -= 1

    replays = _capture_all(calls) if on_gpu and fastest_ms < effort.graph_below_ms else {}
    for counts in zip(*plans.values(), strict=True):
        count_of = dict(zip(plans, counts, strict=True))
        for name in filter(count_of.get, shuffled()):
            head_start_ms = 0.2 if replays else _head_start_ms(probes[name], count_of[name])
            samples[name] += _sample(replays.get(name, calls[name]), device, count_of[name], head_start_ms)

    return {
        name: Timing(statistics.median(sample.ms for sample in taken), None, bool(replays), len(taken))
        for name, taken in samples.items()
    }


def race_loops(loops: Mapping[str, Loop], length: int, effort: Effort) -> dict[str, Timing]:
    """A call's time in each contender's median loop. After one untimed loop each, they take turns in shuffled order.

    The host's speed drifts, and the loops of one turn share it. So each turn is first scaled to the median turn's pace.
    """
    counts, shuffler = _spread(effort.repeats or length * _TURNS, _TURNS), random.Random(0)
    seconds: dict[str, list[float]] = {name: [] for name in loops}
    for count in (counts[0], *counts):
        for name in shuffler.sample(list(loops), len(loops)):
            seconds[name].append(loops[name](count) / count)
    paces = [statistics.geometric_mean(turn) for turn in zip(*seconds.values(), strict=True)][1:]
    medians = {
        name: statistics.median(map(operator.truediv, taken[1:], paces)) * statistics.median(paces)
        for name, taken in seconds.items()
    }
    return {name: Timing(median * 1e3, None, False, sum(counts)) for name, median in medians.items()}
