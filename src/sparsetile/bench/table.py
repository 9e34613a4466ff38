"""A report as text."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sparsetile.bench.results import Record, Report, Status, Value, describe

WIDTH = 120


class _Column(NamedTuple):
    key: str
    heading: str
    style: str = ""  # a format string; numbers otherwise get three significant digits or more


def _cell(value: Value, style: str) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if style or not isinstance(value, float):
        return (style or "{}").format(value)
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3 if value >= 0.1 else 4}f}"


def _case_columns(report: Report, records: list[Record]) -> list[_Column]:
    keys = [key for key in report.varying_parameters() if key != "target_sparsity"]
    columns = [_Column(key, key.replace("_", "\n")) for key in keys]
    if any("sparsity" in record for record in records):
        columns.append(_Column("sparsity", "sparsity", "{:.1%}"))
    return columns


def _column_groups(report: Report) -> list[list[_Column]]:
    """Groups of columns that stay side by side."""
    own = [
        _Column("backend", "back\nend"),
        _Column("ms", "ms"),
        _Column("gbps", "GB/s") if report.memory_bound else _Column("tflops", "TFLOP\n/s"),
        _Column("share_of_limit", "of\nlimit", "{:.0%}"),
        _Column("host_us", "host\nus", "{:.0f}"),
    ]
    dense = [
        _Column("dense_ms", "dense\nms"),
        _Column("dense_tflops", "dense\nTFLOP\n/s"),
        _Column("dense_equivalent_tflops", "dense\nequiv.\nTFLOP/s"),
        _Column("speedup", "speed\n-up", "{:.2f}x"),
        _Column("share_of_dense", "of\ndense", "{:.2%}"),
    ]
    peers = [_Column(f"{name} ms", name.replace(" ", "\n", 1) + "\nms") for name in report.peers()]
    peers.append(_Column("fastest peer over ours", "best\npeer\n/ ours", "{:.2f}"))
    variants = [_Column(f"{name} over ours", f"{name}\n/ ours", "{:.3f}") for name in report.variants()]
    return [own, dense, peers, variants]


def _table(columns: Sequence[_Column], records: list[Record]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for column in columns:
        table.add_column(Text(column.heading), justify="right", no_wrap=True)
    for record in records:
        table.add_row(*(Text(_cell(record.get(column.key), column.style)) for column in columns))
    return table


def _width(columns: Sequence[_Column], records: list[Record]) -> int:
    def widest(column: _Column) -> int:
        cells = [_cell(record.get(column.key), column.style) for record in records]
        return max(map(len, cells + column.heading.split("\n")))

    return sum(widest(column) + 2 for column in columns) - 2


def _tables(report: Report, width: int) -> list[Table]:
    """One table, or several that repeat the case's columns where one would be wider than `width`."""
    records = [record for record in report.records() if record["status"] == Status.OK]
    case, pages = _case_columns(report, records), list[list[_Column]]()
    for group in _column_groups(report):
        filled = [column for column in group if any(record.get(column.key) is not None for record in records)]
        if pages and _width(case + pages[-1] + filled, records) <= width:
            pages[-1] += filled
        elif filled:
            pages.append(filled)
    return [_table(case + page, records) for page in pages]


def _ratio_lines(report: Report) -> list[str]:
    return [
        f"{name} / ours: geometric mean {ratio.geometric_mean:.3f}, minimum {ratio.minimum:.3f}, "
        f"maximum {ratio.maximum:.3f} ({_cases(ratio.cases)})"
        for name, ratio in report.ratios().items()
    ]


def _cases(count: int) -> str:
    return f"{count} case{'' if count == 1 else 's'}"


def _notes(report: Report) -> list[str]:
    notes, limits = [], report.limits
    if kernels := Counter(row.dense.fastest()[0] for row in report.rows if row.dense):
        notes.append("Dense baseline: " + ", ".join(f"{name} ({_cases(n)})" for name, n in kernels.items()))
    if limits.copy_gbps:
        rates = "".join(f", {name} product {_cell(rate, '')} TFLOP/s" for name, rate in limits.matmul_tflops.items())
        notes.append(f"Limit: copy {_cell(limits.copy_gbps, '')} GB/s{rates}")
    if graphed := sum(bool(row.measurement and row.measurement.ours.graph) for row in report.rows):
        notes.append(f"Every contender was replayed from a CUDA graph in {_cases(graphed)}")
    left_out = Counter(pair for row in report.rows for pair in row.left_out.items())
    notes += [f"Left out of {_cases(n)}: {name} {reason}" for (name, reason), n in left_out.items()]
    notes += [f"Absent: {name} {reason}" for name, reason in report.absent.items()]
    return [*notes, "Versions: " + ", ".join(f"{k} {v}" for k, v in report.environment.items() if k != "device")]


def _failures(report: Report) -> list[str]:
    varying = report.varying_parameters()
    return [
        f"{describe(row.parameters, varying)}: {row.status}: {row.detail}"
        for row in report.rows
        if row.status != Status.OK
    ]


def show(report: Report, console: Console) -> None:
    console.print(Text(f"{report.title} on {report.environment['device']}", "bold"))
    console.print(Text(describe(report.shared_parameters())))
    for table in _tables(report, min(console.width, WIDTH)):
        console.print()
        console.print(table)
    console.print()
    for style, lines in (("bold", _ratio_lines(report)), ("dim", _notes(report)), ("red", _failures(report))):
        for line in lines:
            console.print(Text(line, style))
