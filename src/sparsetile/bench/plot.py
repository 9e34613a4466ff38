"""A report as a chart. Needs matplotlib."""

import io
import textwrap
from collections import defaultdict
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator, PercentFormatter

from sparsetile.bench.results import OURS, Report, Status, describe

_INK, _MUTED, _GRID = "#1f2937", "#6b7280", "#e5e7eb"
_LEGEND: dict[str, Any] = {"loc": "upper left", "edgecolor": "none", "framealpha": 1.0, "labelcolor": _INK}
_BAR_COLOURS = ("#2563eb", "#f59e0b", "#10b981", "#9ca3af", "#a78bfa")

Records = list[dict[str, Any]]


def _line_label(record: dict[str, Any], keys: list[str]) -> str:
    others = [key for key in keys if key not in ("length", "batch", "target_sparsity")]
    return f"{record['length']:,} tokens" + (f", {describe(record, others)}" if others else "")


def _dense_note(records: Records) -> str:
    return "Dense baseline: " + ", ".join(dict.fromkeys(record["dense_kernel"] for record in records)) + "."


def _draw_speedups(axes: Axes, report: Report, records: Records) -> str:
    lines, keys = defaultdict(list), report.varying_parameters()
    for record in sorted(records, key=lambda record: (-record["length"], record["sparsity"])):
        lines[_line_label(record, keys)].append((record["sparsity"], record["speedup"]))
    for index, (label, points) in enumerate(lines.items()):
        colour = colormaps["viridis"](0.08 + 0.78 * index / max(1, len(lines) - 1))
        x, y = zip(*points, strict=True)
        axes.plot(x, y, "o-", label=label, color=colour, linewidth=2, markersize=3.5, zorder=3 - index / 100)
    # Straight lines between a few points would cut across this curve, and so seem to beat it.
    if all(len(points) >= 10 for points in lines.values()):
        ideal = [max(record["sparsity"] for record in records) * step / 200 for step in range(201)]
        axes.plot(ideal, [1 / (1 - s) for s in ideal], "--", label="1 / density", color=_MUTED, linewidth=1.1)
    axes.axhline(1, color=_MUTED, linewidth=0.8, zorder=1)
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}\N{MULTIPLICATION SIGN}"))
    axes.xaxis.set_major_formatter(PercentFormatter(1.0, decimals=0))
    axes.set_xlim(-0.02, 1.0)
    axes.set_xlabel("Sparsity (share of the visible blocks skipped)", color=_INK, labelpad=8)
    axes.set_ylabel("Speed-up over dense attention", color=_INK, labelpad=8)
    axes.legend(**_LEGEND)
    return _dense_note(records)


def _label_bars(axes: Axes, report: Report, records: Records) -> None:
    keys = report.varying_parameters() or ["length"]
    labels = ["\n".join("-" if record.get(key) is None else str(record[key]) for key in keys) for record in records]
    axes.set_xticks(range(len(records)), labels, fontsize=8)
    legend = "\n".join(key.replace("_", " ") for key in keys)
    axes.annotate(legend, (0, 0), (0, -6), "axes fraction", "offset points", ha="right", va="top", size=8, color=_MUTED)
    axes.set_position((0.085, 0.05 + 0.026 * len(keys), 0.88, 0.785 - 0.026 * len(keys)))


def _draw_shares(axes: Axes, report: Report, records: Records) -> str:
    shares = [record["share_of_dense"] for record in records]
    bars = axes.bar(range(len(records)), shares, 0.6, color=_BAR_COLOURS[0], zorder=3)
    axes.bar_label(bars, [f"{share:.2%}" for share in shares], padding=3, color=_INK)
    _label_bars(axes, report, records)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:g}%"))
    axes.set_ylabel("Share of dense attention's time", color=_INK, labelpad=8)
    axes.margins(y=0.14)
    return _dense_note(records)


def _draw_throughputs(axes: Axes, report: Report, records: Records) -> str:
    key, unit = ("gbps", "GB/s") if report.memory_bound else ("tflops", "TFLOP/s")
    names = [OURS, *report.peers()]
    width = 0.8 / len(names)
    for index, name in enumerate(names):
        slower = [1.0 if name == OURS else record.get(f"{name} over ours", float("nan")) for record in records]
        heights = [record[key] / ratio for record, ratio in zip(records, slower, strict=True)]
        places = [place - 0.4 + (index + 0.5) * width for place in range(len(records))]
        axes.bar(places, heights, width * 0.92, label=name, color=_BAR_COLOURS[index % len(_BAR_COLOURS)], zorder=3)
    _label_bars(axes, report, records)
    axes.set_ylabel(unit, color=_INK, labelpad=8)
    axes.margins(y=0.14)
    axes.legend(**_LEGEND, ncols=len(names))
    return ""


def chart(report: Report) -> Figure:
    """Speed-up or cost beside the dense baseline where the cases have one; otherwise each contender's throughput."""
    records: Records = [record for record in report.records() if record["status"] == Status.OK]
    if not records:
        raise ValueError("no case was measured, so there is nothing to draw")
    figure = Figure(figsize=(9, 5.4), dpi=160, facecolor="white")
    axes = figure.add_axes((0.085, 0.125, 0.88, 0.71))
    draw = _draw_throughputs
    if "dense_ms" in records[0]:
        draw = _draw_speedups if "speedup" in records[0] else _draw_shares
    note = draw(axes, report, records)
    axes.grid(axis="y", color=_GRID, zorder=0)
    axes.tick_params(colors=_MUTED, length=0, pad=6)
    for spine in axes.spines.values():
        spine.set_visible(False)
    title = f"{report.title} on {report.environment['device']}"
    figure.text(0.085, 0.965, title, size=13.5, weight="bold", color=_INK, va="top")
    subtitle = textwrap.fill(f"{describe(report.shared_parameters()).capitalize()}. {note}", 125)
    figure.text(0.085, 0.912, subtitle, size=9, color=_MUTED, va="top", linespacing=1.4)
    return figure


def render(report: Report, image_format: str) -> bytes:
    image = io.BytesIO()
    chart(report).savefig(image, format=image_format)
    return image.getvalue()
