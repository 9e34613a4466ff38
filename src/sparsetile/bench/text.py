"""A report as text: the columns and notes that the terminal, the chart and the page share, and the terminal's table."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sparsetile.bench.results import BUILDING, IN_16_BITS, Record, Report, Status, describe, left_out

ON_A_CPU = "No GPU was found. The CPU is only a fallback, so these times say nothing of the GPU kernels' speed."
_WIDTH = 120
_MEMORY_BOUND_BELOW = 100  # FLOPs for each byte. Tensor cores need more than this to be kept busy.


class Column(NamedTuple):
    key: str
    heading: str
    style: str = ""  # a format string; numbers otherwise get three significant digits or more
    gain: bool = False  # It is above 1 where ours wins.

    def label(self) -> str:
        """The heading on one line."""
        return self.heading.replace("\n/s", "/s").replace("\n-", "-").replace("\n", " ")

    def text(self, row: Record) -> str:
        return cell(row.get(self.key), self.style)

    def outcome(self, row: Record) -> str:
        return outcome(row.get(self.key)) if self.gain else ""


def outcome(gain: float | None) -> str:
    """One of "win", "loss" and "tie" (shown as 1.00), or "" where there was no race."""
    if gain is None:
        return ""
    return "tie" if round(gain, 2) == 1 else "win" if gain > 1 else "loss"


def cell(value: object, style: str = "") -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if style or not isinstance(value, float):
        return (style or "{}").format(value)
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3 if value >= 0.1 else 4}f}"


def cases(count: int) -> str:
    return f"{count} case{'' if count == 1 else 's'}"


def on_a_cpu(environment: dict[str, str]) -> bool:
    return environment["device"].startswith("CPU")


def of_the_host(report: Report) -> bool:
    """Whether the rows are the host's times, which have no limit to be measured against."""
    return all(row["share_of_limit"] is None for row in report.measured())


def of_a_model(report: Report) -> bool:
    """Whether the rows are kinds of attention in a whole model."""
    return any("weights" in row for row in report.rows)


def case_columns(report: Report) -> list[Column]:
    keys = [key for key in report.varying_parameters() if key != "target_sparsity"]
    columns = [Column(key, key.replace("_", "\n"), "{}") for key in keys]
    if any("sparsity" in row for row in report.measured()):
        columns.append(Column("sparsity", "sparsity", "{:.1%}"))
    return columns


_ERROR = "{:.2%}"
_BACKEND = Column("backend", "back\nend")
_HOST = [
    Column("us", "our\nus"),
    Column("fastest_peer", "peer"),
    Column("peer_us", "peer\nus"),
    Column("ours over peer", "ours\n/ peer", "{:.2f}"),
    Column("fastest peer over ours", "peer\n/ ours", "{:.2f}", gain=True),
]
_STEP = Column("ms", "step\nms")  # of a diffusion transformer
_MODEL = [
    _BACKEND,
    Column("ms", "prefill\nms"),
    Column("speedup", "speed\n-up", "{:.2f}x", gain=True),
    Column("density", "density", "{:.1%}"),
    Column("divergence", "divergence", "{:.5f}"),
    Column("perplexity", "perplexity", "{:.3f}"),
    Column("passkeys", "passkeys\nfound"),
]


def _kernel_groups(report: Report) -> list[list[Column]]:
    memory_bound = all(1e3 * row["tflops"] < _MEMORY_BOUND_BELOW * row["gbps"] for row in report.measured())
    own = [
        _BACKEND,
        Column("ms", "ms"),
        Column("gbps", "GB/s") if memory_bound else Column("tflops", "TFLOP\n/s"),
        Column("error", "error", _ERROR),
        Column("share_of_limit", "of\nlimit", "{:.0%}"),
        Column("host_us", "host\nus", "{:.0f}"),
        Column("mask_bytes", "mask\nbytes", "{:,.0f}"),
    ]
    dense = [
        Column("dense_ms", "dense\nms"),
        Column("dense_tflops", "dense\nTFLOP\n/s"),
        Column("dense_equivalent_tflops", "dense\nequiv.\nTFLOP/s"),
        Column("speedup", "speed\n-up", "{:.2f}x", gain=True),
        Column("share_of_dense", "of\ndense", "{:.2%}"),
    ]
    headings = {name: name.replace(" ", "\n", 1) for name in report.peers()}
    peers = [
        Column(f"{name} {figure}", f"{heading}\n{figure}", style)
        for name, heading in headings.items()
        for figure, style in (("ms", ""), ("error", _ERROR))
    ]
    peers += [  # What sparsity gains matters beside the race with the other sparse kernels.
        Column(f"{name} over ours", f"{heading}\n/ ours", "{:.2f}", gain=True)
        for name, heading in headings.items()
        if name.startswith("dense ") and len(headings) > 1
    ]
    peers.append(Column("fastest peer over ours", "best\npeer\n/ ours", "{:.2f}", gain=True))
    variants = [
        Column(f"{name} over ours", f"{name}\n/ ours", "{:.3f}", gain=name == IN_16_BITS) for name in report.variants()
    ]
    variants.append(Column(f"{IN_16_BITS} error", f"{IN_16_BITS}\nerror", _ERROR))
    variants.append(Column(f"{BUILDING} adds", f"{BUILDING}\nadds", "{:.1%}"))
    return [own, dense, peers, variants]


def column_groups(report: Report) -> list[list[Column]]:
    """The figures, in groups that stay side by side. Columns that no row fills are left out."""
    filled = {key for row in report.measured() for key, value in row.items() if value is not None}
    if of_a_model(report):
        groups = [[_STEP if column.key == "ms" and "size" in filled else column for column in _MODEL]]
    elif of_the_host(report):
        groups = [[_BACKEND, *_HOST]]
    else:
        groups = _kernel_groups(report)
    return [kept for group in groups if (kept := [column for column in group if column.key in filled])]


def all_columns(report: Report) -> list[Column]:
    return case_columns(report) + [column for group in column_groups(report) for column in group]


def ratio_lines(report: Report) -> list[str]:
    return [
        f"{name} / ours: geometric mean {ratio.geometric_mean:.3f}, minimum {ratio.minimum:.3f}, "
        f"maximum {ratio.maximum:.3f} ({cases(ratio.cases)})"
        for name, ratio in report.ratios().items()
    ]


def notes(report: Report) -> list[str]:
    lines, limits = [], report.limits
    if kernels := Counter(row["dense_kernel"] for row in report.rows if "dense_kernel" in row):
        lines.append("Dense baseline: " + ", ".join(f"{name} ({cases(n)})" for name, n in kernels.items()))
    if limits.copy_gbps:
        rates = "".join(f", {name} GEMM {cell(rate)} TFLOP/s" for name, rate in limits.matmul_tflops.items())
        lines.append(f"Limit: copy {cell(limits.copy_gbps)} GB/s{rates}")
    if graphed := sum(row["cuda_graph"] for row in report.measured()):
        lines.append(f"Every contender was replayed from a CUDA graph in {cases(graphed)}")
    missed = Counter(pair for row in report.rows for pair in left_out(row).items())
    lines += [f"Left out of {cases(n)}: {name} {reason}" for (name, reason), n in missed.items()]
    return lines + [f"Absent: {name} {reason}" for name, reason in report.absent.items()]


def _name(report: Report, row: Record) -> str:
    varying = report.varying_parameters()
    return describe(row, varying) if varying else describe(report.shared_parameters())


def failures(report: Report) -> list[str]:
    return [f"{_name(report, r)}: {r['status']}: {r['detail']}" for r in report.rows if r["status"] != Status.OK]


def losses(report: Report) -> list[str]:
    """Every case in which a peer, dense attention or our own 16-bit kernel is faster than ours."""
    return [
        f"{_name(report, row)}: {gain:.2f} of the speed of {name}"
        for row in report.measured()
        for name, gain in (
            (row.get("fastest_peer"), row.get("fastest peer over ours")),
            (f"dense {row.get('dense_kernel')}", row.get("speedup")),
            (f"{IN_16_BITS} attention", row.get(f"{IN_16_BITS} over ours")),
        )
        if outcome(gain) == "loss"
    ]


def _table(columns: Sequence[Column], rows: list[Record]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for column in columns:
        table.add_column(Text(column.heading), justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(column.text(row)) for column in columns))
    return table


def letters(column: Column, rows: list[Record]) -> int:
    """The width of the column's widest cell."""
    return max(map(len, [*column.heading.split("\n"), *map(column.text, rows)]))


def _tables(report: Report, width: int) -> list[Table]:
    """One table, or several that repeat the case's columns where one would be wider than `width`."""
    rows, case, pages = report.measured(), case_columns(report), list[list[Column]]()
    for group in column_groups(report):
        if pages and sum(letters(column, rows) + 2 for column in case + pages[-1] + group) - 2 <= width:
            pages[-1] += group
        else:
            pages.append(group)
    return [_table(case + page, rows) for page in pages]


def show(report: Report, console: Console) -> None:
    console.print(Text(f"{report.title} on {report.environment['device']}", "bold"))
    if on_a_cpu(report.environment):
        console.print(Text(ON_A_CPU, "yellow"))
    console.print(Text(describe(report.shared_parameters())))
    for table in _tables(report, min(console.width, _WIDTH)):
        console.print()
        console.print(table)
    console.print()
    versions = "Versions: " + ", ".join(f"{k} {v}" for k, v in report.environment.items() if k != "device")
    for style, lines in (("bold", ratio_lines(report)), ("dim", [*notes(report), versions]), ("red", failures(report))):
        for line in lines:
            console.print(Text(line, style))
