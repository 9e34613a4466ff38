"""What several benchmarks found on one machine."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from sparsetile.bench.results import FORMAT_VERSION, Report


@dataclass(eq=False)
class Section:
    name: str
    title: str
    commands: list[str]  # those that measure the same cases alone
    report: Report | None = None
    remarks: list[str] = field(default_factory=list)
    problem: str = ""  # why the report is missing, incomplete or holds a failure


@dataclass
class Survey:
    machine: dict[str, str]
    sections: list[Section]
    started: str = field(default_factory=lambda: datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"))

    def has_rows(self) -> bool:
        return any(section.report and section.report.rows for section in self.sections)

    def environment(self) -> dict[str, str]:
        """The machine, and the versions that any section used."""
        versions = (pair for s in self.sections if s.report for pair in s.report.environment.items())
        return self.machine | dict(versions)

    def document(self) -> dict[str, object]:
        sections = [vars(s) | {"report": s.report.document() if s.report else None} for s in self.sections]
        return {
            "format_version": FORMAT_VERSION,
            "started": self.started,
            "environment": self.environment(),
            "sections": sections,
        }
