"""A report as a chart. Needs matplotlib."""

from sparsetile.bench.plot.figure import chart, render

__all__ = ["chart", "render"]
