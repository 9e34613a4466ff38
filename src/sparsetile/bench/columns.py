"""The columns in which a report is shown: in the terminal, in a chart and on a page."""

from typing import NamedTuple

from sparsetile.bench.results import Record, Report, Value

GAINS = ("fastest peer over ours", "speedup")
"""The columns that are above 1 where ours wins."""


def outcome(gain: Value) -> str:
    """One of "win", "loss" and "tie" (shown as 1.00), or "" where there was no race."""
    if not isinstance(gain, float):
        return ""
    return "tie" if round(gain, 2) == 1 else "win" if gain > 1 else "loss"


class Column(NamedTuple):
    key: str
    heading: str
    style: str = ""  # a format string; numbers otherwise get three significant digits or more

    def label(self) -> str:
        """The heading on one line."""
        return self.heading.replace("\n/s", "/s").replace("\n-", "-").replace("\n", " ")

    def text(self, record: Record) -> str:
        return cell(record.get(self.key), self.style)


def cell(value: Value, style: str = "") -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if style or not isinstance(value, float):
        return (style or "{}").format(value)
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3 if value >= 0.1 else 4}f}"


def case_columns(report: Report) -> list[Column]:
    keys = [key for key in report.varying_parameters() if key != "target_sparsity"]
    columns = [Column(key, key.replace("_", "\n")) for key in keys]
    if any("sparsity" in record for record in report.measured()):
        columns.append(Column("sparsity", "sparsity", "{:.1%}"))
    return columns


def column_groups(report: Report) -> list[list[Column]]:
    """Groups of columns that stay side by side. Columns that no row fills are left out."""
    own = [
        Column("backend", "back\nend"),
        Column("ms", "ms"),
        Column("gbps", "GB/s") if report.memory_bound else Column("tflops", "TFLOP\n/s"),
        Column("share_of_limit", "of\nlimit", "{:.0%}"),
        Column("host_us", "host\nus", "{:.0f}"),
    ]
    dense = [
        Column("dense_ms", "dense\nms"),
        Column("dense_tflops", "dense\nTFLOP\n/s"),
        Column("dense_equivalent_tflops", "dense\nequiv.\nTFLOP/s"),
        Column("speedup", "speed\n-up", "{:.2f}x"),
        Column("share_of_dense", "of\ndense", "{:.2%}"),
    ]
    peers = [Column(f"{name} ms", name.replace(" ", "\n", 1) + "\nms") for name in report.peers()]
    peers.append(Column("fastest peer over ours", "best\npeer\n/ ours", "{:.2f}"))
    variants = [Column(f"{name} over ours", f"{name}\n/ ours", "{:.3f}") for name in report.variants()]
    filled = {key for record in report.measured() for key, value in record.items() if value is not None}
    groups = ([column for column in group if column.key in filled] for group in (own, dense, peers, variants))
    return [group for group in groups if group]
