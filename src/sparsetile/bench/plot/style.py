"""What the panels of a chart have in common. Lengths are in inches."""

from collections.abc import Callable
from typing import Any, NamedTuple

from matplotlib.axes import Axes

WIDTH, MARGIN = 10.0, 0.3
INK, MUTED, GRID, WIN, LOSS = "#1f2937", "#6b7280", "#e5e7eb", "#1d4ed8", "#b91c1c"

Records = list[dict[str, Any]]


class Panel(NamedTuple):
    """Axes of a given height, and the room that their labels need on each side."""

    draw: Callable[[Axes], None]
    height: float
    left: float
    right: float
    above: float
    below: float = 0.65
