"""Reads text from a plain, JSON Lines or JSON file, in the encodings that editors and shells write."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_USUAL_FIELDS = ("text", "content", "messages", "conversations")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"(\\.|[^"\\\n])*"\s*:')
_GAP = re.compile(r"\s*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL = re.compile("[\0-\x08\x0e-\x19]")


def read_text(path: Path, *, field: str | None = None, encoding: str | None = None) -> str:
    """The file's text, with a blank line between records. Raises ValueError, naming the line, if it has to guess."""
    try:
        content = _normalised(_decode(_read_bytes(path), encoding))
        if field or _JSON_SUFFIXES & {suffix.lower() for suffix in path.suffixes} or _STARTS_AS_JSON.match(content):
            records = list(_records(content))
            names = {name for _, record in records if isinstance(record, dict) for name in record}
            if field is None and len(names) == 1:
                field = names.pop()
            texts = (_normalised(_text_of(record, field, place)) for place, record in records)
            # JSON can spell half of a surrogate pair, which no tokenizer takes.
            content = _SURROGATE.sub("\ufffd", "\n\n".join(filter(None, map(str.strip, texts))))
        if not content.strip():
            raise ValueError("it holds no text")
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    return content.strip()


def _read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"it is a damaged gzip file ({error})") from None
    except OSError as error:
        raise ValueError(error.strerror) from None


def _evident_encoding(data: bytes) -> str | None:
    if marked := next((name for mark, name in _MARKS.items() if data.startswith(mark)), None):
        return marked
    # Without a mark, UTF-16 shows in the zero high bytes of spaces, line ends and Latin letters.
    even, odd = data[0:65536:2].count(0), data[1:65536:2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > max(4 * min(even, odd), min(len(data), 65536) / 50):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _decode(data: bytes, asked: str | None) -> str:
    marked = data.startswith(tuple(_MARKS))
    encoding = (None if marked else asked) or _evident_encoding(data) or "utf-8"
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"{encoding!r} is not a text encoding") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"line {line} is not {encoding} text (byte 0x{data[error.start]:02x}); "
            "save the file as UTF-8, or name its encoding, such as --encoding cp1252"
        ) from None
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise ValueError(f"line {line} holds the byte {control[0]!r}, so it is binary or mixes encodings")
    return text


def _normalised(text: str) -> str:
    """Files that were joined have marks in the middle too."""
    return re.sub("\r+\n|\r", "\n", text.replace("\ufeff", "").removesuffix("\x1a"))


def _records(content: str) -> Iterator[tuple[str, Any]]:
    """Each JSON value and its place, whether values take a line each, several lines, or are the items of an array."""
    decoder, start, line, counted = json.JSONDecoder(strict=False), 0, 1, 0
    while (start := _GAP.match(content, start).end()) < len(content):  # type: ignore[union-attr]
        line, counted = line + content.count("\n", counted, start), start
        try:
            value, start = decoder.raw_decode(content, start)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"the record that starts on line {line} is not JSON: {error}") from None
        if isinstance(value, list):
            yield from ((f"line {line}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _text_of(record: Any, field: str | None, place: str) -> str:
    if isinstance(record, dict):
        record = record[_choose_field(record, field, place)]
    if isinstance(record, list):  # Paragraphs, or the turns of a conversation.
        turns = (turn.get("content", turn.get("value", turn)) if isinstance(turn, dict) else turn for turn in record)
        return "\n".join(filter(None, (_text_of(turn, None, place) for turn in turns)))
    if record is not None and not isinstance(record, str):
        raise ValueError(f"{place} has {record!r} where text was expected")
    return record or ""


def _choose_field(record: dict[str, Any], field: str | None, place: str) -> str:
    by_lower_case = {name.strip().lower(): name for name in record}
    for name in _USUAL_FIELDS if field is None else (field,):
        if name in record or name.lower() in by_lower_case:
            return name if name in record else by_lower_case[name.lower()]
    has = ", ".join(map(repr, record)) or "none"
    raise ValueError(f"{place} has no field {field or 'text'!r}; choose one with --field. Its fields are: {has}")
