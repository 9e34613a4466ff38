"""Panels that show a ratio against sparsity, in a colour for each length."""

from collections import defaultdict
from functools import partial

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator, PercentFormatter

from sparsetile.bench.plot.style import GRID, LOSS, MUTED, Panel, Records
from sparsetile.bench.results import Report, describe

_POINTS_OF_A_LINE = 10  # Straight lines between fewer would cut across 1 / density, and so seem to beat it.
_TIMES = FuncFormatter(lambda value, _: f"{value:g}\N{MULTIPLICATION SIGN}")

Curves = dict[str, Records]


def group(report: Report) -> Curves:
    """The records that differ in sparsity alone, by their label."""
    others = [key for key in report.varying_parameters() if key not in ("length", "batch", "target_sparsity")]
    records: Records = [record for record in report.measured() if "speedup" in record]
    curves = defaultdict(list)
    for record in sorted(records, key=lambda record: (-record["length"], record["sparsity"])):
        curves[f"{record['length']:,} tokens" + (f", {describe(record, others)}" if others else "")].append(record)
    return curves


def are_lines(curves: Curves) -> bool:
    return max(map(len, curves.values()), default=0) >= _POINTS_OF_A_LINE


def _draw(axes: Axes, curves: Curves, key: str) -> None:
    for index, (label, records) in enumerate(curves.items()):
        colour = colormaps["viridis"](0.08 + 0.78 * index / max(1, len(curves) - 1))
        x, y = [record["sparsity"] for record in records], [record.get(key, float("nan")) for record in records]
        shape, size = ("o-", 3.5) if are_lines(curves) else ("osD^v"[index % 5], 7)
        axes.plot(x, y, shape, label=label, color=colour, linewidth=2, markersize=size, zorder=3 + index / 100)
    axes.axhline(1, color=MUTED, linewidth=0.8, zorder=1)
    axes.grid(axis="y", color=GRID, zorder=0)
    axes.xaxis.set_major_formatter(PercentFormatter(1.0, decimals=0))
    axes.set_xlim(-0.02, 1.0)
    axes.set_xlabel("Sparsity (share of the visible blocks skipped)")


def _draw_speedups(curves: Curves, axes: Axes) -> None:
    _draw(axes, curves, "speedup")
    most = max(record["sparsity"] for records in curves.values() for record in records)
    ideal = [most * step / 200 for step in range(201)]
    axes.plot(ideal, [1 / (1 - s) for s in ideal], "--", label="1 / density", color=MUTED, linewidth=1.1)
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(_TIMES)
    axes.set_ylabel("Speed-up over dense attention")
    axes.legend(loc="best", edgecolor="none", framealpha=1.0)


def _draw_leads(curves: Curves, axes: Axes) -> None:
    _draw(axes, curves, "fastest peer over ours")
    low, high = axes.get_ylim()
    low = min(low, 1) - 0.08 * (high - low)  # room for the label
    axes.axhspan(low, 1, color=LOSS, alpha=0.07, linewidth=0)
    axes.annotate("a peer is faster", (1, 0), (-4, 4), "axes fraction", "offset points", ha="right", color=LOSS)
    axes.set_ylim(low, high)
    axes.yaxis.set_major_formatter(_TIMES)
    axes.set_ylabel("Fastest peer's time over ours")


def speedups(curves: Curves) -> Panel:
    return Panel(partial(_draw_speedups, curves), 3.8 if are_lines(curves) else 2.6, 0.65, 0.0, 0.1)


def leads(curves: Curves) -> Panel:
    return Panel(partial(_draw_leads, curves), 2.6, 0.65, 0.0, 0.1)
