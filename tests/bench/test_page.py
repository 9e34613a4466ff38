import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import torch

from sparsetile.bench import plot
from sparsetile.bench.limits import Limits, Work
from sparsetile.bench.page import page
from sparsetile.bench.results import Measurement, Report, Row, Status
from sparsetile.bench.survey import Section, Survey
from sparsetile.bench.timing import Timing


def section(*peer_times, text="text"):
    """Ours takes 1 ms in every case. A peer's time may be None."""
    report = Report(text, {"device": text, text: text}, Limits(torch.device("cpu"), 10.0), {text: text})
    for size, ms in enumerate(peer_times):
        peers = {text: Timing(ms, None, False, 1)} if ms else {}
        found = Measurement(text, Work(1e9, 1e6, torch.float16), Timing(1.0, None, False, 1), peers, {}, {})
        report.rows.append(Row({"size": size, "kind": text}, measurement=found, limit_ms=0.5, left_out={text: text}))
    return Section(text, text, [text], report, [text])


class Parsed(HTMLParser):
    def __init__(self, *sections):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(page(Survey({"device": "A card"}, list(sections))))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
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
        part.report.rows.append(Row({"size": 9, "kind": text}, Status.ERROR, text))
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
    part.report.rows[0].left_out = {"Fast": "failed: RuntimeError"}
    assert ("aside", "against Slow; left out of some or all cases: Fast") in Parsed(part).texts


def test_a_case_without_a_time_shows_in_the_overview():
    part = section(2.0)
    part.report.rows.append(Row({"size": 9}, Status.OUT_OF_MEMORY))
    assert Parsed(part).texts.count(("failure", "no time for 1 case")) == 2


def test_a_chart_that_fails_costs_no_figures(monkeypatch):
    monkeypatch.setattr(plot, "render", lambda report, image_format: 1 / 0)
    texts = Parsed(section(2.0)).texts
    assert ("failure", "The chart could not be drawn: ZeroDivisionError: division by zero") in texts
    assert texts.count(("win", "2.00")) == 4
