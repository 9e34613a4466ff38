"""A survey as one HTML page, which loads nothing and runs no script. Needs matplotlib."""

import base64
from collections import Counter
from weakref import WeakKeyDictionary

import jinja2

from sparsetile.bench import chart, text
from sparsetile.bench.results import Report, Section, Survey, describe, left_out, one_line

_charts: WeakKeyDictionary[Section, str] = WeakKeyDictionary()  # A run writes its page again after each section.


def _chart(section: Section) -> tuple[str, str]:
    """The section's chart as SVG in base 64, or else why it could not be drawn."""
    assert section.report
    try:
        if section not in _charts:
            _charts[section] = base64.b64encode(chart.render(section.report, "svg")).decode()
    except Exception as error:  # The figures matter more than their picture.
        return "", one_line(error)
    return _charts[section], ""


def _outcomes(report: Report) -> Counter[str]:
    return Counter(text.outcome(row.get("fastest peer over ours")) for row in report.measured())


def _shares_of_limit(report: Report) -> str:
    shares = sorted(row["share_of_limit"] for row in report.measured() if row["share_of_limit"])
    return " to ".join(dict.fromkeys(f"{share:.0%}" for share in shares[:1] + shares[-1:])) or "-"


def _shortfall(section: Section) -> str:
    missing = len(section.report.rows) - len(section.report.measured()) if section.report else 0
    return "; ".join(filter(None, (section.problem, f"no time for {text.cases(missing)}" if missing else "")))


def _rivals(report: Report) -> str:
    """Who raced, and who missed a case: a win may be owed to that."""
    missed = dict.fromkeys(name for row in report.rows for name in left_out(row))
    parts = {"against": report.peers(), "left out of some or all cases:": list(missed)}
    return "; ".join(f"{words} {', '.join(names)}" for words, names in parts.items() if names)


def page(survey: Survey) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("sparsetile.bench", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = (_chart, _outcomes, _shares_of_limit, _shortfall, _rivals, describe)
    return templates.get_template("page.html").render(
        survey=survey,
        environment=survey.environment(),
        absent={name: reason for report in survey.reports() for name, reason in report.absent.items()},
        text=text,
        **{helper.__name__.lstrip("_"): helper for helper in helpers},
    )
