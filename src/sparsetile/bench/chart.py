"""A report as a chart: panels stacked under its title. Needs matplotlib. Lengths are in inches."""

import io
import math
import textwrap
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import matplotlib
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator, PercentFormatter

from sparsetile.bench.results import BUILDING, IN_16_BITS, OURS, Record, Report, describe
from sparsetile.bench.text import (
    ON_A_CPU,
    Column,
    all_columns,
    case_columns,
    cases,
    column_groups,
    letters,
    of_a_model,
    of_the_host,
    on_a_cpu,
)

_WIDTH, _MARGIN = 10.0, 0.3
_INK, _MUTED, _GRID, _WIN, _LOSS = "#1f2937", "#6b7280", "#e5e7eb", "#1d4ed8", "#b91c1c"

_ROW, _LETTER, _GAP, _LINE = 0.27, 0.072, 0.17, 0.145
_FIGURES = (
    "ms",
    "tflops",
    "gbps",
    "share_of_dense",
    "mask_bytes",
    f"{BUILDING} adds",
    "us",
    "fastest_peer",
    "peer_us",
    "ours over peer",
)  # and the gains and errors
_HEADINGS = {"ms": "our\nms", "speedup": "speed-up\nover\ndense"}
_MARKS = tuple(  # for peers. Circles stand for lengths.
    zip("<sD^vPX", ("#d97706", "#047857", "#7c3aed", "#374151", "#db2777", "#0e7490", "#92400e"), strict=True)
)
_POINTS_OF_A_LINE = 10  # Straight lines between fewer would cut across 1 / density, and so seem to beat it.
_TIMES = FuncFormatter(lambda value, _: f"{value:g}\N{MULTIPLICATION SIGN}")
_MODEL_FIGURES = {
    "ms": "Time in ms (speed-up)",
    "density": "Share of the blocks kept",
    "divergence": "Divergence from the default",
    "passkeys": "Passkeys found, of {hidden_passkeys}",
}
_LEAST_AXES_WIDTH = 3.5
_SETTINGS: Any = {
    "text.parse_math": False,
    "text.color": _INK,
    "font.size": 9,
    "axes.labelcolor": _INK,
    "axes.labelpad": 7,
}

Records = list[Record]
Curves = dict[str, Records]


class Panel(NamedTuple):
    """Axes of a given height, and the room that their labels need on each side."""

    draw: Callable[[Axes], None]
    height: float
    left: float
    right: float
    above: float
    below: float = 0.65


def _width(column: Column, records: Records) -> float:
    return _LETTER * letters(column, records) + _GAP


def _write_columns(axes: Axes, columns: Sequence[Column], records: Records, edge: int, start: float) -> None:
    """Set columns side by side, from `start` inches right of the axes' left (0) or right (1) edge."""
    for column in columns:
        start += _width(column, records)
        write = partial(axes.annotate, textcoords="offset points", ha="right", size=8.5)
        write(column.heading, (edge, 1), (72 * start, 3), "axes fraction", va="bottom", color=_MUTED, ma="right")
        for place, record in enumerate(records):
            colour = {"win": _WIN, "loss": _LOSS}.get(column.outcome(record))
            look: dict[str, Any] = {"color": colour or _INK, "weight": "bold" if colour else "normal"}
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
    """Speeds are shares of the limit, so that a small case is as legible as a large one."""
    shares = [record["share_of_limit"] for record in records]
    handles: list[Any] = [axes.barh(range(len(records)), shares, 0.72, label=OURS, color="#93c5fd", zorder=2)]
    for index, (name, (shape, colour)) in enumerate(_marks(peers).items()):
        x = [record["share_of_limit"] / record.get(f"{name} over ours", math.nan) for record in records]
        y = [place + 0.5 * ((index + 0.5) / len(peers) - 0.5) for place in range(len(records))]
        handles += axes.plot(x, y, shape, label=name, color=colour, markersize=6.5, zorder=3, clip_on=False)
    axes.axvline(1, color=_MUTED, linewidth=0.9, zorder=2.5)
    axes.set_xlim(0, 1.02 * max(1.0, axes.dataLim.x1))
    beyond = ". A mark past the bar is a faster peer" if peers else ""
    axes.set_xlabel(f"Speed as a share of the limit{beyond}")
    below = (0.5, -0.48 / (_ROW * len(records)))
    axes.legend(handles=handles, ncols=len(handles), frameon=False, loc="upper center", bbox_to_anchor=below)


def _draw_costs(axes: Axes, costs: Sequence[float], label: str) -> None:
    axes.barh(range(len(costs)), costs, 0.72, color="#93c5fd", zorder=2)
    axes.set_xlabel(f"{label}. Shorter is better")


def _bars(report: Report) -> Panel:
    """A row for each case: its parameters, our bar, a mark for each peer, and its figures."""
    records: Records = report.measured()
    case = case_columns(report)
    figures = [column for group in column_groups(report) for column in group]
    figures = [column for column in figures if column.key in _FIGURES or column.gain or column.key.endswith("error")]
    figures = [column._replace(heading=_HEADINGS.get(column.key, column.heading)) for column in figures]
    left, right = (sum(_width(column, records) for column in columns) for columns in (case, figures))

    def draw(axes: Axes) -> None:
        axes.xaxis.set_major_formatter(PercentFormatter(1.0))
        if "share_of_dense" in records[0]:
            _draw_costs(axes, [record["share_of_dense"] for record in records], "Share of dense attention's time")
        elif of_the_host(report) and report.peers():
            _draw_costs(
                axes, [record.get("ours over peer", math.nan) for record in records], "Our time over the peer's"
            )
            axes.axvline(1, color=_MUTED, linewidth=0.9, zorder=2.5)
            axes.xaxis.set_major_formatter(_TIMES)
        elif of_the_host(report):
            _draw_costs(axes, [record["us"] for record in records], "Microseconds")
            axes.xaxis.set_major_formatter("{x:g}")
        else:
            _draw_contenders(axes, report.peers() + [name for name in report.variants() if name == IN_16_BITS], records)
        axes.set_ylim(len(records) - 0.5, -0.5)
        axes.set_yticks([])
        axes.grid(axis="x", color=_GRID, zorder=0)
        _write_columns(axes, case, records, 0, -left - _GAP)
        _write_columns(axes, figures, records, 1, 0.0)

    heading_lines = max(column.heading.count("\n") + 1 for column in case + figures)
    return Panel(draw, _ROW * len(records), left + _GAP, right, _LINE * heading_lines + 0.1, 0.95)


def _curves(report: Report) -> Curves:
    """The records that differ in sparsity alone, by their label."""
    others = [key for key in report.varying_parameters() if key not in ("length", "batch", "target_sparsity")]
    records: Records = [record for record in report.measured() if "speedup" in record]
    curves = defaultdict(list)
    for record in sorted(records, key=lambda record: (-record["length"], record["sparsity"])):
        curves[f"{record['length']:,} tokens" + (f", {describe(record, others)}" if others else "")].append(record)
    return curves


def _are_lines(curves: Curves) -> bool:
    return max(map(len, curves.values()), default=0) >= _POINTS_OF_A_LINE


def _draw_curves(axes: Axes, curves: Curves, key: str) -> None:
    for index, (label, records) in enumerate(curves.items()):
        colour = colormaps["viridis"](0.08 + 0.78 * index / max(1, len(curves) - 1))
        x, y = [record["sparsity"] for record in records], [record.get(key, math.nan) for record in records]
        shape, size = (
            ("o-", 3.5) if _are_lines(curves) else ("o", 5 + 6 * (1 - index / max(1, len(curves) - 1)))
        )  # None hides another.
        axes.plot(x, y, shape, label=label, color=colour, linewidth=2, markersize=size, zorder=3 + index / 100)
    axes.axhline(1, color=_MUTED, linewidth=0.8, zorder=1)
    axes.grid(axis="y", color=_GRID, zorder=0)
    axes.xaxis.set_major_formatter(PercentFormatter(1.0, decimals=0))
    axes.set_xlim(-0.02, 1.0)
    axes.set_xlabel("Sparsity (share of the visible blocks skipped)")


def _draw_speedups(curves: Curves, axes: Axes) -> None:
    _draw_curves(axes, curves, "speedup")
    most = max(record["sparsity"] for records in curves.values() for record in records)
    ideal = [most * step / 200 for step in range(201)]
    axes.plot(ideal, [1 / (1 - s) for s in ideal], "--", label="1 / density", color=_MUTED, linewidth=1.1)
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(_TIMES)
    axes.set_ylabel("Speed-up over dense attention")
    axes.legend(loc="best", edgecolor="none", framealpha=1.0)


def _draw_leads(curves: Curves, axes: Axes) -> None:
    _draw_curves(axes, curves, "fastest peer over ours")
    low, high = axes.get_ylim()
    low = min(low, 1) - 0.08 * (high - low)  # room for the label
    axes.axhspan(low, 1, color=_LOSS, alpha=0.07, linewidth=0)
    axes.annotate("a peer is faster", (1, 0), (-4, 4), "axes fraction", "offset points", ha="right", color=_LOSS)
    axes.set_ylim(low, high)
    axes.yaxis.set_major_formatter(_TIMES)
    axes.set_ylabel("Fastest peer's time over ours")


def _speedups(curves: Curves) -> Panel:
    return Panel(partial(_draw_speedups, curves), 3.8 if _are_lines(curves) else 2.6, 0.65, 0.0, 0.1)


def _leads(curves: Curves) -> Panel:
    return Panel(partial(_draw_leads, curves), 2.6, 0.65, 0.0, 0.1)


def _gains_and_costs(report: Report) -> Panel:
    """A row for each kind of attention, and bars for each of its figures side by side."""
    records, columns = report.measured(), {column.key: column for column in all_columns(report)}
    keys = [key for key in _MODEL_FIGURES if key in columns]

    def label(key: str, record: Record) -> str:
        gain = f" ({columns['speedup'].text(record)})" if key == "ms" and "speedup" in columns else ""
        return columns[key].text(record) + gain

    def draw(axes: Axes) -> None:
        axes.set_xticks([])
        axes.set_yticks(range(len(records)), [record["attention"] for record in records], color=_INK)
        axes.set_ylim(len(records) - 0.5, -0.5)
        for place, key in enumerate(keys):
            part = axes.inset_axes((place / len(keys), 0, 0.95 / len(keys), 1), sharey=axes)
            values = [record[key] or 0 for record in records]
            bars = part.barh(range(len(records)), values, 0.72, color="#93c5fd")
            part.bar_label(bars, [label(key, record) for record in records], padding=3, size=8.5)
            most = records[0]["hidden_passkeys"] if key == "passkeys" else max(values) or 1
            part.set_xlim(0, most * (1.9 if key == "ms" else 1.4))  # room for the labels
            part.set_title(_MODEL_FIGURES[key].format_map(records[0]), loc="left", size=9, color=_MUTED)
            part.set_axis_off()

    left = _LETTER * max(len(record["attention"]) for record in records) + _GAP
    return Panel(draw, 1.2 * _ROW * len(records), left, 0.0, 0.35, 0.25)


def _panels(report: Report) -> list[Panel]:
    """Speed-up where sparsity varies, and always the race with the peers. A whole model has its own panel."""
    if of_a_model(report):
        return [_gains_and_costs(report)]
    grouped = _curves(report)
    if _are_lines(grouped):
        return [_speedups(grouped), *([_leads(grouped)] if report.peers() else [])]
    varies = any(len(records) > 1 for records in grouped.values())
    return [*([_speedups(grouped)] if varies else []), _bars(report)]


def _subtitle(report: Report) -> str:
    shared, records = describe(report.shared_parameters()), report.measured()
    sentences = [shared[:1].upper() + shared[1:]]
    if kernels := dict.fromkeys(str(record["dense_kernel"]) for record in records if "dense_kernel" in record):
        sentences.append("Dense baseline: " + ", ".join(kernels))
    if missing := len(report.rows) - len(records):
        sentences.append(f"Not shown: {cases(missing)} that failed or ran out of memory")
    if of_a_model(report) and on_a_cpu(report.environment):
        sentences.append(ON_A_CPU.removesuffix("."))
    if report.interrupted:
        sentences.append("The run was interrupted")
    return textwrap.fill(" ".join(f"{sentence}." for sentence in sentences if sentence), 140)


def chart(report: Report) -> Figure:
    if not report.measured():
        raise ValueError("no case was measured, so there is nothing to draw")
    panels, subtitle = _panels(report), _subtitle(report)
    top = 0.6 + 0.18 * len(subtitle.splitlines())
    width = max(_WIDTH, *(2 * _MARGIN + panel.left + _LEAST_AXES_WIDTH + panel.right for panel in panels))
    height = top + sum(panel.above + panel.height + panel.below for panel in panels)
    with matplotlib.rc_context(_SETTINGS):
        figure = Figure(figsize=(width, height), dpi=160, facecolor="white")
        title, x = f"{report.title} on {report.environment['device']}", _MARGIN / width
        figure.text(x, 1 - 0.18 / height, title, size=13.5, weight="bold", va="top")
        figure.text(x, 1 - 0.48 / height, subtitle, color=_MUTED, va="top", linespacing=1.4)
        for panel in panels:
            top += panel.above + panel.height
            left, right = _MARGIN + panel.left, width - _MARGIN - panel.right
            axes = figure.add_axes((left / width, 1 - top / height, (right - left) / width, panel.height / height))
            axes.tick_params(colors=_MUTED, length=0, pad=5, labelsize=9)
            axes.spines[:].set_visible(False)
            panel.draw(axes)
            top += panel.below
    return figure


def render(report: Report, image_format: str) -> bytes:
    image = io.BytesIO()
    chart(report).savefig(image, format=image_format)
    return image.getvalue()
