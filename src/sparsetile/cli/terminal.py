"""Output that suits both a terminal and a log, and the signals that end a command."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console

INTERRUPTED = 130
_PIPED_WIDTH = 120
_ENDINGS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


def complain(message: str) -> None:
    print("sparsetile: error: " + " ".join(message.split()), file=sys.stderr)


def console() -> Console:
    return Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH, highlight=False, markup=False)


@contextmanager
def _handling(numbers: list[signal.Signals], handler: Callable[[int, object], None]) -> Iterator[None]:
    """A signal that is ignored, as under nohup, stays ignored. Only the main thread can receive any."""
    with ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def signals_interrupt() -> Iterator[list[int]]:
    """Make SIGTERM and SIGHUP act as Ctrl-C does, so that finished work is kept. Yields those that arrived."""
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # `timeout` sends its signal twice, and the second must not disturb the saving.
            raise KeyboardInterrupt

    with _handling(_ENDINGS, interrupt):
        yield received


@contextmanager
def signals_held() -> Iterator[None]:
    """Put off Ctrl-C, SIGTERM and SIGHUP until the block has ended."""
    received: list[int] = []
    with _handling([signal.SIGINT, *_ENDINGS], lambda number, frame: received.append(number)):
        yield
    if received:
        signal.raise_signal(received[0])
