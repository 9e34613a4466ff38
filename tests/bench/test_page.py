import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import torch

from sparsetile.bench import chart
from sparsetile.bench.limits import Limits
from sparsetile.bench.page import page
from sparsetile.bench.results import Report, Section, Survey
from tests.bench.rows import failed_row, row


def section(*peer_times, text="text"):
    """Ours takes 1 ms in every case. A peer's time may be None."""
    report = Report(text, {"device": text, text: text}, Limits(torch.device("cpu"), 10.0), {text: text})
    for size, ms in enumerate(peer_times):
        found = row({"size": size, "kind": text}, 1.0, 0.5, peers={text: ms} if ms else {})
        report.rows.append(found | {"backend": text, f"{text} left out": text})
    return Section(text, text, [text], report, [text])


class Parsed(HTMLParser):
    def __init__(self, *sections):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(page(Survey({"device": "A GPU"}, list(sections))))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if text.strip():
            self.texts.append((self.tags[-1][1].get("class", "") if self.tags else "", text))


def test_losses_are_counted_marked_and_listed_as_wins_are():
    texts = Parsed(section(2.0, 0.5, 0.98, 0.999, None)).texts
    start = texts.index(("", "5"))
    counts, ratios = texts[start + 1 : start + 5], texts[start + 5 : start + 9]
    assert counts == [("win", "1"), ("tie", "1"), ("loss", "2"), ("", "1")]
    assert ratios == [("loss", "0.99"), ("loss", "0.50"), ("win", "2.00"), ("", "50%")]
    assert ("loss", "0.98") in texts and ("tie", "1.00") in texts
    listed = [text for _, text in texts if "of the speed of" in text]
    assert listed == ["size 1: 0.50 of the speed of text", "size 2: 0.98 of the speed of text"]


def test_text_stays_text_and_nothing_is_loaded():
    def parsed(text):
        part = section(0.5, 2.0, text=text)
        part.report.rows.append(failed_row({"size": 9, "kind": text}, "error", text))
        part.problem = text
        return Parsed(part)

    awkward = "\"'></td><b>a &amp; $\\b{$"
    plain, marked = parsed("text"), parsed(awkward)
    assert [(tag, list(values)) for tag, values in marked.tags] == [(tag, list(values)) for tag, values in plain.tags]
    assert f"size 9: error: {awkward}" in [text for _, text in marked.texts]
    assert not {"script", "link", "iframe"} & {tag for tag, _ in marked.tags}
    (image,) = (values["src"] for _, values in marked.tags if "src" in values)
    picture = base64.b64decode(image.removeprefix("data:image/svg+xml;base64,"))
    assert ElementTree.fromstring(picture).tag.endswith("svg") and not re.search(b'href="[^#]', picture)
    assert all(values["href"][0] == "#" for _, values in marked.tags if "href" in values)


def test_the_overview_says_who_raced_and_who_did_not():
    part = section(2.0, text="Slow")
    part.report.rows[0]["Fast left out"] = part.report.rows[0].pop("Slow left out")
    assert ("aside", "against Slow; left out of some or all cases: Fast") in Parsed(part).texts


def test_a_case_without_a_time_shows_in_the_overview():
    part = section(2.0)
    part.report.rows.append(failed_row({"size": 9}, "out of memory"))
    assert Parsed(part).texts.count(("failure", "no time for 1 case")) == 2


def test_a_chart_that_fails_costs_no_figures(monkeypatch):
    monkeypatch.setattr(chart, "render", lambda report, image_format: 1 / 0)
    texts = Parsed(section(2.0)).texts
    assert ("failure", "The chart could not be drawn: ZeroDivisionError: division by zero") in texts
    assert texts.count(("win", "2.00")) == 4
