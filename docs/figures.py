"""Turns the JSON of `sparsetile bench all` into the docs' charts and their page of results. It needs no GPU.

    python docs/figures.py run.json [more.json ...]

A section that several files hold is taken from the last one that measured it. A single command's JSON is taken
for the section that its file is named after, such as video-backward.json.
"""

import argparse
import json
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from sparsetile.bench import chart, text
from sparsetile.bench.results import FORMAT_VERSION, IN_16_BITS, Report, Section, Survey, describe
from sparsetile.cli.bench_all import RECIPES
from sparsetile.runtime.files import write_bytes

INTRODUCTION = (
    "This page gives sections of `sparsetile bench all`, each as a chart and as a table of every case. "
    "[Benchmarks](benchmarks.md) explains the cases, the method and the columns. "
    "A ratio is a peer's time over ours, so above 1 sparsetile is faster. Losses are in bold."
)


def read(path: Path) -> Survey:
    document = json.loads(path.read_bytes())
    if document.get("format_version") != FORMAT_VERSION:
        raise ValueError(f"{path} is not what `sparsetile bench --json` writes")
    if "sections" in document:
        return Survey.from_document(document)
    if path.stem not in RECIPES:
        raise ValueError(f"{path} holds one benchmark, so name it after its section, such as video-backward.json")
    report = Report.from_document(document)
    problem = "interrupted" if report.interrupted else ""
    return Survey(report.environment, [Section(path.stem, RECIPES[path.stem].title, [], report, problem=problem)])


def combine(paths: Sequence[Path]) -> Survey:
    """The measured sections of all the files, in the report's usual order."""
    sections, machine = {}, dict[str, str]()
    for path in paths:
        survey = read(path)
        for name, value in survey.machine.items():
            if machine.setdefault(name, value) != value:
                raise ValueError(f"{path} has {name} {value}, but an earlier file has {machine[name]}")
        sections |= {s.name: s for s in survey.sections if s.report and s.report.measured()}
    if not sections:
        raise ValueError("no case was measured")
    return Survey(machine, [sections[name] for name in RECIPES if name in sections])


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *rows))


def marked(cell: str, outcome: str) -> str:
    return f"**{cell}**" if outcome == "loss" else cell


def summary(section: Section, report: Report) -> Iterator[list[str]]:
    """A section's rows in the overview. The host's peers do other work than ours, so its ratios have no useful mean."""
    for name, rivals in (("fastest peer", ", ".join(report.peers())), (IN_16_BITS, "sparsetile in 16 bits")):
        if (ratio := report.ratios().get(name)) and not text.of_the_host(report):
            gains = [marked(f"{gain:.2f}", text.outcome(gain)) for gain in (ratio.geometric_mean, ratio.minimum)]
            yield [section.title, rivals, str(ratio.cases), *gains]


def paragraphs(section: Section, report: Report) -> Iterator[str]:
    yield f"## {section.title}"
    if section.commands:
        yield "\n".join(["```sh", *section.commands, "```"])
    if section.problem:
        yield f"**This run was not a success: {section.problem}.**"
    yield f"![A chart of the table below](images/{section.name}.png)"
    if shared := describe(report.shared_parameters()):
        yield f"All cases share these parameters: {shared}."
    columns = text.all_columns(report)
    rows = ([marked(column.text(row), column.outcome(row)) for column in columns] for row in report.measured())
    yield table([column.label() for column in columns], rows)
    ratios = [] if text.of_the_host(report) else text.ratio_lines(report)
    if lines := [*text.failures(report), *ratios, *text.notes(report)]:
        yield "\n".join(f"- {line}" for line in lines)


def markdown(survey: Survey) -> str:
    pairs = list(zip(survey.sections, survey.reports(), strict=True))
    versions = "; ".join(f"{name} {value}" for name, value in survey.environment().items())
    parts = ["<!-- docs/figures.py writes this page. -->", "# Results", textwrap.fill(INTRODUCTION, 120)]
    parts.append(textwrap.fill(f"The figures were measured with: {versions}.", 120, break_on_hyphens=False))
    overview = (row for pair in pairs for row in summary(*pair))
    parts.append(table(["suite", "against the fastest of", "cases", "geometric mean", "lowest"], overview))
    return "\n\n".join(parts + [part for pair in pairs for part in paragraphs(*pair)]) + "\n"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--docs", type=Path, default=Path(__file__).parent, help="the folder to write into")
    options = parser.parse_args(arguments)
    try:
        survey = combine(options.files)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    (options.docs / "images").mkdir(parents=True, exist_ok=True)
    for section, report in zip(survey.sections, survey.reports(), strict=True):
        write_bytes(options.docs / "images" / f"{section.name}.png", chart.render(report, "png"), overwrite=True)
    write_bytes(options.docs / "results.md", markdown(survey).encode(), overwrite=True)
    print(f"Wrote {options.docs / 'results.md'} and the charts of {', '.join(s.name for s in survey.sections)}")


if __name__ == "__main__":
    main()
