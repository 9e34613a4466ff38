"""A panel with a row for each case: its parameters, our bar, a mark for each peer, and its figures.

The scale is the share of the limit, on which a small case is as legible as a large one. A peer's rate is not drawn,
because a peer may do other work than ours.
"""

import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from sparsetile.bench.columns import GAINS, Column, case_columns, column_groups, outcome
from sparsetile.bench.plot.style import GRID, INK, LOSS, MUTED, WIN, Panel, Records
from sparsetile.bench.results import OURS, Report

_ROW, _LETTER, _GAP, _LINE = 0.27, 0.072, 0.17, 0.145
_FIGURES = ("ms", "tflops", "gbps", "speedup", "share_of_dense", "fastest peer over ours")
_HEADINGS = {"ms": "our\nms", "speedup": "speed-up\nover\ndense"}
_MARKS = tuple(
    zip("osD^vPX", ("#d97706", "#047857", "#7c3aed", "#374151", "#db2777", "#0e7490", "#92400e"), strict=True)
)


def _width(column: Column, records: Records) -> float:
    texts = [*column.heading.split("\n"), *map(column.text, records)]
    return _LETTER * max(map(len, texts)) + _GAP


def _write_columns(axes: Axes, columns: Sequence[Column], records: Records, edge: int, start: float) -> None:
    """Set columns side by side, from `start` inches right of the axes' left (0) or right (1) edge."""
    for column in columns:
        start += _width(column, records)
        write = partial(axes.annotate, textcoords="offset points", ha="right", size=8.5)
        write(column.heading, (edge, 1), (72 * start, 3), "axes fraction", va="bottom", color=MUTED, ma="right")
        for place, record in enumerate(records):
            colour = {"win": WIN, "loss": LOSS}.get(outcome(record.get(column.key))) if column.key in GAINS else None
            look: dict[str, Any] = {"color": colour or INK, "weight": "bold" if colour else "normal"}
            write(column.text(record), (edge, place), (72 * start, 0), ("axes fraction", "data"), va="center", **look)


def _marks(peers: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Distinct marks. They follow from the names, so that a peer keeps its mark from one chart to the next."""
    marks: dict[str, tuple[str, str]] = {}
    for name in sorted(peers):
        first = zlib.crc32(name.encode()) % len(_MARKS)
        free = (mark for mark in _MARKS[first:] + _MARKS[:first] if mark not in marks.values())
        marks[name] = next(free, _MARKS[first])
    return marks


def _draw_contenders(axes: Axes, peers: Sequence[str], records: Records) -> None:
    shares = [record["share_of_limit"] for record in records]
    handles: list[Any] = [axes.barh(range(len(records)), shares, 0.72, label=OURS, color="#93c5fd", zorder=2)]
    for index, (name, (shape, colour)) in enumerate(_marks(peers).items()):
        x = [record["share_of_limit"] / record.get(f"{name} over ours", float("nan")) for record in records]
        y = [place + 0.5 * ((index + 0.5) / len(peers) - 0.5) for place in range(len(records))]
        handles += axes.plot(x, y, shape, label=name, color=colour, markersize=6.5, zorder=3, clip_on=False)
    axes.axvline(1, color=MUTED, linewidth=0.9, linestyle="--", zorder=2.5)
    axes.set_xlim(0, 1.02 * max(1.0, axes.dataLim.x1))
    beyond = ". A mark past the bar is a faster peer" if peers else ""
    axes.set_xlabel(f"Speed as a share of the limit{beyond}")
    below = (0.5, -0.48 / (_ROW * len(records)))
    axes.legend(handles=handles, ncols=len(handles), frameon=False, loc="upper center", bbox_to_anchor=below)


def _draw_costs(axes: Axes, records: Records) -> None:
    axes.barh(range(len(records)), [record["share_of_dense"] for record in records], 0.72, color="#93c5fd", zorder=2)
    axes.set_xlabel("Share of dense attention's time. Shorter is better")


def bars(report: Report) -> Panel:
    records: Records = report.measured()
    case = case_columns(report)
    figures = [column for group in column_groups(report) for column in group if column.key in _FIGURES]
    figures = [column._replace(heading=_HEADINGS.get(column.key, column.heading)) for column in figures]
    left, right = (sum(_width(column, records) for column in columns) for columns in (case, figures))

    def draw(axes: Axes) -> None:
        if "share_of_dense" in records[0]:
            _draw_costs(axes, records)
        else:
            _draw_contenders(axes, report.peers(), records)
        axes.set_ylim(len(records) - 0.5, -0.5)
        axes.set_yticks([])
        axes.xaxis.set_major_formatter(PercentFormatter(1.0))
        axes.grid(axis="x", color=GRID, zorder=0)
        _write_columns(axes, case, records, 0, -left - _GAP)
        _write_columns(axes, figures, records, 1, 0.0)

    heading_lines = max(column.heading.count("\n") + 1 for column in case + figures)
    return Panel(draw, _ROW * len(records), left + _GAP, right, _LINE * heading_lines + 0.1, 0.95)
