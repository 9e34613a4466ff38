"""Output that suits both a terminal and a log."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

INTERRUPTED = 130
_PIPED_WIDTH = 120


def complain(message: str) -> None:
    print("sparsetile: error: " + " ".join(message.split()), file=sys.stderr)


def console() -> "Console":
    from rich.console import Console

    return Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH, highlight=False, markup=False)
