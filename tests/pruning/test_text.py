"""Calibration text, as editors, shells and exports save it."""

import gzip
import json

import pytest

from sparsetile.pruning.text import read_text

RECORDS = ["Light is\nrefracted.", "Æther,\u2028naïve 光 😀"]
TEXT = "\n\n".join(RECORDS)


def lines(shape, **options):
    return "".join(json.dumps(shape(text), **options) + "\n" for text in RECORDS)


FORMS = {
    "plain.txt": TEXT + "\n",
    "a.jsonl": lines(lambda text: {"id": 1, "text": text, "url": "x"}),
    "unescaped.jsonl": lines(lambda text: {"text": text}, ensure_ascii=False),
    "blank-lines.jsonl": "\n \n" + lines(lambda text: {"text": text}).replace("\n", "\n\n\t\n"),
    "empty-records.jsonl": '{"text": null}\n{"text": " "}\n' + lines(lambda text: {"Text": text}),
    "misnamed.txt": lines(lambda text: {"content": text, "id": 2}),
    "strings.jsonl": lines(lambda text: text),
    "one-field.jsonl": lines(lambda text: {"body": text}),
    "chat.jsonl": lines(lambda text: {"messages": [{"role": "user", "content": line} for line in text.split("\n")]}),
    "indented.json": lines(lambda text: {"text": text}, indent=2),
    "array.json": json.dumps([{"text": text} for text in RECORDS], indent=2),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_text(tmp_path, name):
    for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        for mark in ("", "\ufeff"):
            for end in ("\n", "\r\n", "\r"):
                (tmp_path / name).write_bytes((mark + FORMS[name].replace("\n", end)).encode(encoding))
                assert read_text(tmp_path / name) == TEXT, (encoding, mark, end)


@pytest.mark.parametrize(
    ("name", "data", "options", "text"),
    [
        ("a.json.gz", gzip.compress(FORMS["a.jsonl"].encode(), mtime=0), {}, TEXT),
        ("a.txt", TEXT.encode("utf-32"), {}, TEXT),
        ("a.jsonl", FORMS["a.jsonl"].encode("utf-8-sig") * 2, {}, f"{TEXT}\n\n{TEXT}"),
        ("a.jsonl", FORMS["a.jsonl"].encode(), {"field": "url"}, "x\n\nx"),
        ("a.jsonl", rb'{"text": "cut \ud83d"}', {}, "cut \ufffd"),
        ("a.txt", b"na\xefve", {"encoding": "cp1252"}, "naïve"),
        ("a.txt", b"{braces} and [1] notes", {}, "{braces} and [1] notes"),
    ],
)
def test_rarer_forms(tmp_path, name, data, options, text):
    (tmp_path / name).write_bytes(data)
    assert read_text(tmp_path / name, **options) == text


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (b"\xef\xbb\xbf \r\n", {}, "no text"),
        (b"one\nna\xefve", {}, "line 2 is not utf-8.*--encoding cp1252"),
        (b"one", {"encoding": "klingon"}, "not a text encoding"),
        (b"PK\3\4" + bytes(20), {}, "binary"),
        (TEXT.encode("utf-16")[:-1], {}, "not utf-16"),
        (gzip.compress(b"text", mtime=0)[:-5], {}, "damaged gzip"),
        (b'{"text": "a"}\n\n{"text": "b\n', {}, "line 3 is not JSON"),
        (b'{"text": "a"}\n{"q": "b", "a": "c"}', {}, "line 2 has no field 'text'.*--field.*'q', 'a'"),
        (b'{"text": "a"}\n{"error": "timed out"}', {}, "line 2 has no field 'text'"),
        (b'{"text": [1, 2]}', {}, "line 1 has 1 where text was expected"),
        (b'{"text": "a"}', {"field": "body"}, "no field 'body'"),
    ],
)
def test_what_would_need_a_guess_is_refused(tmp_path, data, options, message):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(ValueError, match=rf"cannot read .*a\.txt: .*{message}"):
        read_text(tmp_path / "a.txt", **options)
