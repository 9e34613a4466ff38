"""A report as text."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sparsetile.bench.columns import Column, case_columns, column_groups
from sparsetile.bench.notes import failures, notes, ratio_lines
from sparsetile.bench.results import Record, Report, describe

WIDTH = 120


def _table(columns: Sequence[Column], records: list[Record]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for column in columns:
        table.add_column(Text(column.heading), justify="right", no_wrap=True)
    for record in records:
        table.add_row(*(Text(column.text(record)) for column in columns))
    return table


def _width(columns: Sequence[Column], records: list[Record]) -> int:
    def widest(column: Column) -> int:
        cells = [column.text(record) for record in records]
        return max(map(len, cells + column.heading.split("\n")))

    return sum(widest(column) + 2 for column in columns) - 2


def _tables(report: Report, width: int) -> list[Table]:
    """One table, or several that repeat the case's columns where one would be wider than `width`."""
    records, case, pages = report.measured(), case_columns(report), list[list[Column]]()
    for group in column_groups(report):
        if pages and _width(case + pages[-1] + group, records) <= width:
            pages[-1] += group
        else:
            pages.append(group)
    return [_table(case + page, records) for page in pages]


def show(report: Report, console: Console) -> None:
    console.print(Text(f"{report.title} on {report.environment['device']}", "bold"))
    console.print(Text(describe(report.shared_parameters())))
    for table in _tables(report, min(console.width, WIDTH)):
        console.print()
        console.print(table)
    console.print()
    versions = "Versions: " + ", ".join(f"{k} {v}" for k, v in report.environment.items() if k != "device")
    for style, lines in (("bold", ratio_lines(report)), ("dim", [*notes(report), versions]), ("red", failures(report))):
        for line in lines:
            console.print(Text(line, style))
