"""Progress as a bar on a terminal, and as occasional lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_LOG_LINES = 5.0


@contextmanager
def progress(total: int) -> Iterator[Callable[..., None]]:
    """Yields a function to call with the name of each step as it starts. Shown on stderr.

    With `counts=False`, the function only says what is going on.
    """
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (BarColumn(24), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    live = sys.stderr.isatty()
    # A thread that refreshed the bar would disturb the host's timings.
    bar = Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True, disable=not live)
    task, started, logged_at = bar.add_task("", total=total), 0, -float("inf")

    def starting(name: str, counts: bool = True) -> None:
        nonlocal started, logged_at
        bar.update(task, description=name, completed=started, refresh=True)
        started += counts
        if not live and time.monotonic() - logged_at >= _SECONDS_BETWEEN_LOG_LINES:
            print(f"[{started}/{total}] {name}", file=sys.stderr, flush=True)
            logged_at = time.monotonic()

    with bar:
        yield starting
