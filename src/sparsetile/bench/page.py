"""A survey as one HTML page, which loads nothing and runs no script. Needs matplotlib."""

import base64
from collections import Counter
from collections.abc import Iterable
from html import escape
from importlib import resources
from weakref import WeakKeyDictionary

from sparsetile.bench import notes, plot
from sparsetile.bench.columns import GAINS, Column, case_columns, column_groups, outcome
from sparsetile.bench.errors import one_line
from sparsetile.bench.results import Record, Report, describe
from sparsetile.bench.survey import Section, Survey

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_OVERVIEW = ("section", "cases", "wins", "ties", "losses", "no peer", "geometric mean", "worst", "best", "of limit")
_ON_A_CPU = "No card was found. These small cases say nothing of the speed of the GPU kernels."
_charts: WeakKeyDictionary[Section, bytes] = WeakKeyDictionary()  # A run writes its page again after each section.


class _Markup(str):
    """HTML. Any other text is escaped on its way into a tag."""


def _tag(name: str, *children: object, **attributes: str) -> _Markup:
    inside = "".join(child if isinstance(child, _Markup) else escape(str(child)) for child in children)
    pairs = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items() if value)
    return _Markup(f"<{name}{pairs}>" + ("" if name in ("img", "meta") else f"{inside}</{name}>"))


def _resource(name: str) -> _Markup:
    return _Markup(resources.files("sparsetile.bench").joinpath(name).read_text("utf-8"))


def _list(lines: Iterable[str], kind: str = "") -> _Markup:
    items = [_tag("li", line) for line in lines]
    return _tag("ul", *items, class_=kind) if items else _Markup()


def _table(headings: Iterable[str], rows: Iterable[Iterable[_Markup]], kind: str = "") -> _Markup:
    head = _tag("thead", _tag("tr", *(_tag("th", heading) for heading in headings)))
    return _tag("div", _tag("table", head, _tag("tbody", *(_tag("tr", *row) for row in rows)), class_=kind))


def _gain(value: float) -> _Markup:
    return _tag("td", f"{value:.2f}", class_=outcome(value))


def _scores(report: Report) -> list[_Markup]:
    """The cells of `_OVERVIEW` that follow the section's name."""
    outcomes = Counter(outcome(record.get("fastest peer over ours")) for record in report.measured())
    cells = [_tag("td", len(report.rows))]
    cells += [_tag("td", outcomes[kind], class_=kind if outcomes[kind] else "") for kind in ("win", "tie", "loss", "")]
    if ratio := report.ratios().get("fastest peer"):
        cells += map(_gain, (ratio.geometric_mean, ratio.minimum, ratio.maximum))
    else:
        cells += [_tag("td", "-")] * 3
    shares = sorted(share for record in report.measured() if isinstance(share := record["share_of_limit"], float))
    return [*cells, _tag("td", " to ".join(dict.fromkeys(f"{share:.0%}" for share in (shares[0], shares[-1]))))]


def _shortfall(section: Section) -> str:
    missing = len(section.report.rows) - len(section.report.measured()) if section.report else 0
    return "; ".join(filter(None, (section.problem, f"no time for {notes.cases(missing)}" if missing else "")))


def _rivals(report: Report) -> str:
    """Who raced, and who missed a case: a win may be owed to that."""
    missed = dict.fromkeys(name for row in report.rows for name in row.left_out)
    parts = {"against": report.peers(), "left out of some or all cases:": list(missed)}
    return "; ".join(f"{words} {', '.join(names)}" for words, names in parts.items() if names)


def _overview(survey: Survey) -> list[_Markup]:
    rows, absent = [], dict[str, str]()
    for section in survey.sections:
        report, shortfall = section.report, _shortfall(section)
        link = _tag("a", section.title, href=f"#{section.name}")
        failure = _tag("div", shortfall, class_="failure") if shortfall else ""
        name = _tag("td", link, _tag("div", _rivals(report), class_="aside") if report else "", failure)
        rows.append([name, *(_scores(report) if report and report.measured() else [_tag("td", "-")] * 9)])
        absent |= report.absent if report else {}
    explanation = (
        "Each case is set against the fastest peer that ran it. A ratio is that peer's time over ours, so below 1 is a "
        "loss, and a tie is what rounds to 1.00. A few percent either way is within the noise of one run."
    )
    missed = _list(f"Absent: {name} {reason}" for name, reason in absent.items())
    return [_tag("h2", "Overview"), _tag("p", explanation), _table(_OVERVIEW, rows, "named"), missed]


def _chart(section: Section, report: Report) -> _Markup:
    try:
        if section not in _charts:
            _charts[section] = plot.render(report, "svg")
    except Exception as error:  # The figures matter more than their picture.
        return _tag("p", f"The chart could not be drawn: {one_line(error)}", class_="failure")
    image = base64.b64encode(_charts[section]).decode()
    return _tag("img", src=f"data:image/svg+xml;base64,{image}", alt=f"A chart of the table below: {section.title}")


def _figures(report: Report) -> _Markup:
    def cell(column: Column, record: Record) -> _Markup:
        return _tag("td", column.text(record), class_=outcome(record.get(column.key)) if column.key in GAINS else "")

    columns = case_columns(report) + [column for group in column_groups(report) for column in group]
    rows = ([cell(column, record) for column in columns] for record in report.measured())
    return _table((column.label() for column in columns), rows)


def _section(section: Section) -> _Markup:
    parts, report = [_tag("h2", section.title), _tag("pre", "\n".join(section.commands))], section.report
    if shortfall := _shortfall(section):
        parts += [_tag("p", shortfall, class_="failure"), _list(notes.failures(report) if report else [], "failure")]
    if report and report.measured():
        parts += [_chart(section, report), _tag("p", describe(report.shared_parameters())), _figures(report)]
        if losses := notes.losses(report):
            parts += [_tag("h3", "Where sparsetile is slower"), _list(losses)]
        parts += [_tag("h3", "Notes"), _list([*notes.ratio_lines(report), *notes.notes(report), *section.remarks])]
    return _tag("section", *parts, id=section.name)


def page(survey: Survey) -> str:
    environment = survey.environment()
    title = f"sparsetile on {environment['device']}"
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _Markup(f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        _Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        _tag("title", title),
        _tag("style", _resource("page.css")),
    )
    versions = ([_tag("td", name), _tag("td", value)] for name, value in environment.items())
    body = _tag(
        "body",
        _tag("h1", title),
        _tag("p", f"Measured by sparsetile bench all, from {survey.started}."),
        _tag("p", _ON_A_CPU, class_="failure") if environment["device"].startswith("CPU") else "",
        *_overview(survey),
        *map(_section, survey.sections),
        _tag("h2", "Machine and versions"),
        _table((), versions, "named versions"),
        _resource("method.html"),
    )
    return f"<!doctype html>\n{_tag('html', head, body, lang='en')}\n"
