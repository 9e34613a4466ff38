"""Calibration text, as editors, shells and exports save it."""

import gzip
import json
import lzma
import tracemalloc

import pytest

from sparsetile.pruning import text as reader
from sparsetile.pruning.text import read_text

RECORDS = ["Light is\nrefracted.", "Æther,\u2028naïve 光 😀"]
TEXT = "\n\n".join(RECORDS)
IMAGE = {"type": "image_url", "image_url": {"url": "prism.png"}}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "look"}}]}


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
    "notes.json.txt": TEXT,
    "renamed.jsonl.txt": lines(lambda text: {"text": text}),
    "strings.json.txt": json.dumps(RECORDS),
    "null-first.jsonl": lines(lambda text: {"text": None, "content": text}),
    "labelled.jsonl": lines(lambda text: {"data": [{"text": text, "value": "positive"}]}),
    "sharegpt.jsonl": lines(lambda text: {"conversations": [{"from": "human", "value": text}]}),
    "image.jsonl": lines(
        lambda text: {"messages": [{"role": "user", "content": [IMAGE, {"type": "text", "text": text}]}]}
    ),
    "tools.jsonl": lines(
        lambda text: {"messages": [CALL, CALL | {"content": None}, {"role": "tool", "content": text}]}
    ),
    "indented.json": lines(lambda text: {"text": text}, indent=2),
    "array.json": json.dumps([{"text": text} for text in RECORDS], indent=2),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_text(tmp_path, name):
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le"):
        for mark, asked in (("", encoding), ("\ufeff", None), ("\ufeff", "cp1252")):
            for end in ("\n", "\r\n", "\r", "\r\r\n"):
                (tmp_path / name).write_bytes((mark + FORMS[name].replace("\n", end)).encode(encoding))
                assert read_text(tmp_path / name, encoding=asked) == TEXT, (encoding, mark, end)


@pytest.mark.parametrize("name", [name for name in FORMS if name == "plain.txt" or name.endswith(("json", "jsonl"))])
def test_the_text_does_not_depend_on_where_the_stream_is_cut(tmp_path, monkeypatch, name):
    for end in ("\r\n", "\r", "\r\r\n"):
        (tmp_path / name).write_bytes(FORMS[name].replace("\n", end).encode())
        for size in range(1, 20):
            monkeypatch.setattr(reader, "_CHUNK", size)
            assert read_text(tmp_path / name) == TEXT, (end, size)


@pytest.mark.parametrize("text", ["\u3000\u3000一束光，一面镜。" * 50, "光的折射与反射。" * 50, "Light\n"])  # noqa: RUF001
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_is_not_guessed(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_text(text, encoding)
    with pytest.raises(ValueError, match="--encoding utf-16-le"):
        read_text(tmp_path / "a.txt")
    assert read_text(tmp_path / "a.txt", encoding=encoding) == text.strip()


@pytest.mark.parametrize(
    "data",
    [b"PAR1\x15\x04\x15\x90\x01\x15\x8c", b"\x28\xb5\x2f\xfd\x24\x05\x29\0\0Light", lzma.compress(b"Light", preset=0)],
    ids=["parquet", "zstd", "xz"],
)
@pytest.mark.parametrize("encoding", [None, "cp1252"])
def test_other_formats_are_told_what_is_read(tmp_path, data, encoding):
    (tmp_path / "train").write_bytes(data)
    with pytest.raises(ValueError, match=r"it is not text.*plain text, JSON Lines and JSON") as raised:
        read_text(tmp_path / "train", encoding=encoding)
    assert "cp1252" not in str(raised.value)


@pytest.mark.parametrize("form", ["a.txt", "a.jsonl", "a.json"])
def test_a_long_file_gives_an_even_sample_in_bounded_memory(tmp_path, monkeypatch, form):
    monkeypatch.setattr(reader, "KEPT_CHARACTERS", 2**16)
    records = [letter * 8000 for letter in "abcd" for _ in range(125)]
    as_lines = "\n".join(map(json.dumps, records))
    (tmp_path / form).write_text({"a.txt": "".join(records), "a.jsonl": as_lines, "a.json": json.dumps(records)}[form])
    tracemalloc.start()
    sample, peak = read_text(tmp_path / form), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 2**15 <= len(sample) < 2**16 * 1.1 and peak < 2e6
    assert [sample.count(letter) / len(sample) for letter in "abcd"] == pytest.approx([0.25] * 4, abs=0.02)
    assert len(read_text(tmp_path / form, needed=2**19)) >= 2**19


@pytest.mark.parametrize(
    ("line", "extent"), [(b"Light bends.\n", "2,000,000 characters"), (b'{"text": "Light bends."}\n', "1,000 records")]
)
def test_a_file_that_unzips_to_gigabytes_is_read_only_in_part(tmp_path, monkeypatch, caplog, line, extent):
    monkeypatch.setattr(reader, "MOST_CHARACTERS", 2_000_000)
    monkeypatch.setattr(reader, "MOST_RECORDS", 1000)
    (tmp_path / "a.gz").write_bytes(gzip.compress(line * 200_000) * 2000)
    assert read_text(tmp_path / "a.gz").startswith("Light bends.\n")
    assert f"Only the first {extent} of" in caplog.text


def test_a_record_without_an_end_is_refused_at_a_stated_size(tmp_path):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(b'{"text": "') + gzip.compress(b"a" * 10**6) * 5000)
    with pytest.raises(ValueError, match="line 1 is longer than 3,000,000 characters"):
        read_text(tmp_path / "a.json.gz")


@pytest.mark.parametrize(
    ("name", "data", "options", "text"),
    [
        ("a.json.gz", gzip.compress(FORMS["a.jsonl"].encode(), mtime=0), {}, TEXT),
        ("a.txt", TEXT.encode("utf-32"), {}, TEXT),
        ("a.jsonl", FORMS["a.jsonl"].encode("utf-8-sig") * 2, {}, f"{TEXT}\n\n{TEXT}"),
        ("a.jsonl", FORMS["a.jsonl"].encode(), {"field": "url"}, "x\n\nx"),
        ("a.json", b'{"data": [{"id": 1, "body": "a"}, {"body": "b"}]}', {"field": "body"}, "a\nb"),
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
        (b"PK\3\4" + bytes(20), {}, "it is not text"),
        (TEXT.encode("utf-16")[:-1], {}, "not utf-16"),
        (gzip.compress(b"text", mtime=0)[:-5], {}, "damaged gzip"),
        (b'{"text": "a"}\n\n{"text": "b\n', {}, "line 3 is not JSON"),
        (b'{"text": "a"}\n{"q": "b", "a": "c"}', {}, "line 2 has no field 'text'.*--field.*'q', 'a'"),
        (b'{"text": "a"}\n{"error": "timed out"}', {}, "line 2 has no field 'text'"),
        (b'[{"text": "a"},\n{"text": "b"}', {}, "line 1 does not end"),
        (b'{"data": [{"sentence": "a", "value": "positive"}]}', {}, "no field 'text'"),
        (b'{"messages": [{"role": "user", "said": "a"}]}', {}, "no field 'text'"),
        pytest.param(b'{"text": ' + b"[" * 600 + b"]" * 600 + b"}", {}, "nested too deeply", id="600 deep"),
        pytest.param(b'{"text": ' + b"[" * 10**5, {}, "nested too deeply", id="100,000 deep"),
        (b'{"id": 1}\n{"id": 2, "text": "a"}', {}, "line 1 has no field 'text'"),
        (b'{"text": "a"}\n// a note\n', {}, "line 2 is not JSON.* at '// a note'"),
        (b'{"text": [1, 2]}', {}, "line 1 has 1 where text was expected"),
        (b'{"text": "a"}', {"field": "body"}, "no field 'body'"),
    ],
)
def test_what_would_need_a_guess_is_refused(tmp_path, data, options, message):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(ValueError, match=rf"cannot read .*a\.txt: .*{message}"):
        read_text(tmp_path / "a.txt", **options)
