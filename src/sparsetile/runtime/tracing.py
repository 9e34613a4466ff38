"""`trace`, which tells a user what ran."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch


class Record(NamedTuple):
    """One call of an operation."""

    operation: str
    backend: str
    precision: str | None  # attention's
    reason: str | None  # why the device's fastest back end did not run it, or not in the precision that was asked for
    shapes: tuple[tuple[int, ...], ...]  # of its first tensors


class Calls(Sequence[Record]):
    """The records of a `trace`, in order. It prints as a table."""

    def __init__(self) -> None:
        self._records: list[Record] = []

    def __getitem__(self, index: Any) -> Any:
        return self._records[index]

    def __len__(self) -> int:
        return len(self._records)

    def __repr__(self) -> str:
        rows = [("operation", "shapes", "back end", "precision", "count", "why not a faster back end")]
        for (operation, backend, precision, reason, shapes), count in Counter(self._records).items():
            sizes = ", ".join("x".join(map(str, shape)) for shape in shapes)
            rows.append((operation, sizes, backend, precision or "", str(count), reason or ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class _Open(threading.local):
    traces: tuple[Calls, ...] = ()


this_thread = _Open()


@contextmanager
def trace() -> Iterator[Calls]:
    """Record which back end runs each of this thread's calls, and why a faster one was passed over.

    Backward passes that start inside stay on this thread, and are recorded too. A CUDA graph's replay is not.
    """
    calls, outer = Calls(), this_thread.traces
    this_thread.traces = (*outer, calls)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield calls
    finally:
        this_thread.traces = outer


def record(call: Record) -> None:
    for calls in this_thread.traces:
        calls._records.append(call)
