"""Results as files. They are checked before a run, and appear whole or not at all."""

import io
import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sparsetile.bench.results import Report, Survey
from sparsetile.runtime.files import write_bytes

_IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


def _json(results: Report | Survey, path: Path) -> bytes:
    return (json.dumps(results.document(), indent=2) + "\n").encode()


def _sheets(report: Report) -> dict[str, list[Sequence[object]]]:
    records, limits = report.rows, report.limits
    keys = list(dict.fromkeys(key for record in records for key in record))
    run: list[Sequence[object]] = [("title", report.title), ("interrupted", report.interrupted)]
    run += [*report.environment.items(), ("copy GB/s", limits.copy_gbps)]
    run += [(f"{name} GEMM TFLOP/s", rate) for name, rate in limits.matmul_tflops.items()]
    run += [(f"{name} absent", reason) for name, reason in report.absent.items()]
    return {
        "results": [keys, *([record.get(key) for key in keys] for record in records)],
        "summary": [
            ("time over ours", "cases", "geometric mean", "minimum", "maximum"),
            *((name, *ratio) for name, ratio in report.ratios().items()),
        ],
        "run": run,
    }


def _xlsx(report: Report, path: Path) -> bytes:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
    from openpyxl.styles import Font

    book = Workbook()
    book.remove(book.active)
    for title, lines in _sheets(report).items():
        sheet = book.create_sheet(title)
        for row, line in enumerate(lines, 1):
            for column, value in enumerate(line, 1):
                cell = sheet.cell(
                    row, column, ILLEGAL_CHARACTERS_RE.sub("", value) if isinstance(value, str) else value
                )
                if isinstance(value, str):
                    cell.data_type = "s"  # Otherwise "=..." would be a formula and "#N/A" an error.
                    width = sheet.column_dimensions[cell.column_letter]
                    width.width = max(width.width, min(len(value) + 2, 50))
                if row == 1:
                    cell.font = Font(bold=True)
        sheet.freeze_panes = "A2"
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


def _plot(report: Report, path: Path) -> bytes:
    from sparsetile.bench.chart import render

    return render(report, path.suffix[1:].lower())


def _html(survey: Survey, path: Path) -> bytes:
    from sparsetile.bench.page import page

    return page(survey).encode(errors="replace")


_KINDS: dict[str, tuple[Callable[[Any, Path], bytes], str | None]] = {
    "json": (_json, None),
    "xlsx": (_xlsx, "openpyxl"),
    "plot": (_plot, "matplotlib"),
    "html": (_html, "matplotlib"),
}


@dataclass(frozen=True)
class Output:
    kind: str  # "xlsx" or "plot" for a report, "html" for a survey, "json" for either
    path: Path
    overwrite: bool = False

    def __str__(self) -> str:
        return f"--{self.kind} {self.path}"

    def obstacle(self) -> str | None:
        """Why the file could not be written, or None."""
        package, folder = _KINDS[self.kind][1], self.path.resolve().parent
        if package and find_spec(package) is None:
            return f"needs {package}: pip install {package}"
        if self.path.exists() and not self.path.is_file():
            return "is not a regular file; name a file"
        if self.kind == "plot" and self.path.suffix.lower() not in _IMAGE_SUFFIXES:
            return f"must end in one of {', '.join(_IMAGE_SUFFIXES)}"
        if self.path.exists() and not self.overwrite:
            return "exists; choose another name or pass --overwrite"
        if not folder.is_dir():
            return f"is in a folder that does not exist: {folder}"
        if not os.access(folder, os.W_OK | os.X_OK):
            return f"is in a folder that cannot be written: {folder}"
        return None

    def write(self, results: Report | Survey) -> None:
        write_bytes(self.path, _KINDS[self.kind][0](results, self.path), overwrite=self.overwrite)


def check_outputs(outputs: Iterable[Output]) -> None:
    """Raise now what would otherwise be found after the run."""
    seen: dict[Path, Output] = {}
    for output in outputs:
        if obstacle := output.obstacle():
            raise ValueError(f"{output} {obstacle}")
        if (first := seen.setdefault(output.path.resolve(), output)) is not output:
            raise ValueError(f"{first} and {output} name the same file")
