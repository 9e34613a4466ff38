"""Choose a report's panels, and stack them under its title."""

import io
import textwrap
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from sparsetile.bench.notes import cases
from sparsetile.bench.plot import bars, curves
from sparsetile.bench.plot.style import INK, MARGIN, MUTED, WIDTH, Panel
from sparsetile.bench.results import Report, describe

_LEAST_AXES_WIDTH = 3.5
_SETTINGS: Any = {
    "text.parse_math": False,
    "text.color": INK,
    "font.size": 9,
    "axes.labelcolor": INK,
    "axes.labelpad": 7,
}


def _panels(report: Report) -> list[Panel]:
    """Speed-up where sparsity varies, and always the race with the peers."""
    grouped = curves.group(report)
    if curves.are_lines(grouped):
        return [curves.speedups(grouped), *([curves.leads(grouped)] if report.peers() else [])]
    varies = any(len(records) > 1 for records in grouped.values())
    return [*([curves.speedups(grouped)] if varies else []), bars.bars(report)]


def _subtitle(report: Report) -> str:
    shared, records = describe(report.shared_parameters()), report.measured()
    sentences = [shared[:1].upper() + shared[1:]]
    if kernels := dict.fromkeys(str(record["dense_kernel"]) for record in records if "dense_kernel" in record):
        sentences.append("Dense baseline: " + ", ".join(kernels))
    if missing := len(report.rows) - len(records):
        sentences.append(f"Not shown: {cases(missing)} that failed or ran out of memory")
    if report.interrupted:
        sentences.append("The run was interrupted")
    return textwrap.fill(" ".join(f"{sentence}." for sentence in sentences if sentence), 140)


def chart(report: Report) -> Figure:
    if not report.measured():
        raise ValueError("no case was measured, so there is nothing to draw")
    panels, subtitle = _panels(report), _subtitle(report)
    top = 0.6 + 0.18 * len(subtitle.splitlines())
    width = max(WIDTH, *(2 * MARGIN + panel.left + _LEAST_AXES_WIDTH + panel.right for panel in panels))
    height = top + sum(panel.above + panel.height + panel.below for panel in panels)
    with matplotlib.rc_context(_SETTINGS):
        figure = Figure(figsize=(width, height), dpi=160, facecolor="white")
        title, x = f"{report.title} on {report.environment['device']}", MARGIN / width
        figure.text(x, 1 - 0.18 / height, title, size=13.5, weight="bold", va="top")
        figure.text(x, 1 - 0.48 / height, subtitle, color=MUTED, va="top", linespacing=1.4)
        for panel in panels:
            top += panel.above + panel.height
            left, right = MARGIN + panel.left, width - MARGIN - panel.right
            axes = figure.add_axes((left / width, 1 - top / height, (right - left) / width, panel.height / height))
            axes.tick_params(colors=MUTED, length=0, pad=5, labelsize=9)
            axes.spines[:].set_visible(False)
            panel.draw(axes)
            top += panel.below
    return figure


def render(report: Report, image_format: str) -> bytes:
    image = io.BytesIO()
    chart(report).savefig(image, format=image_format)
    return image.getvalue()
