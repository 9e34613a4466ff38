"""Streams text from a plain, JSON Lines or JSON file, and keeps an even sample of a long one."""

import gzip
import io
import json
import logging
import math
import re
import reprlib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

KEPT_CHARACTERS = 2**23
MOST_CHARACTERS = 50_000_000
MOST_RECORDS = 250_000
LONGEST_RECORD = 3_000_000

_CHUNK = 2**16
_PIECES = 128
_DEEPEST = 32
_JSON_NAME = re.compile(r"\.(json|jsonl|ndjson)(\.gz)?$", re.IGNORECASE)
_STRING = r'"(?:\\.|[^"\\\n])*+"'
_STARTS_AS_JSON = re.compile(rf"\s*+(?:(?:\[\s*+)?\{{\s*+{_STRING}\s*+:|\[\s*+{_STRING}\s*+,)")
_GAP = re.compile(r"[\s,]*")
_LINE_END = re.compile("\r\r?\n|\r")
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL = re.compile("[\0-\x08\x0e-\x19]")
_USUAL_FIELDS = ("text", "content", "messages", "conversations")
_TOOL_CALLS = {"tool_calls", "function_call"}

_logger = logging.getLogger("sparsetile")


class _ReadEnough(Exception):
    """Ends the reading of a very long file. Its text says how much was read."""


def read_text(path: Path, *, field: str | None = None, encoding: str | None = None, needed: int = 0) -> str:
    """The file's text, with a blank line between records. Raises ValueError, naming the line, if it has to guess.

    A text of more than KEPT_CHARACTERS gives evenly spread pieces instead, of at least `needed` characters in all.
    Reading stops after MOST_CHARACTERS or MOST_RECORDS. The three limits grow together if more is needed.
    """
    times = max(1, math.ceil(2 * needed / KEPT_CHARACTERS))
    sample = _Sample(times * KEPT_CHARACTERS)
    try:
        with _open(path, encoding) as file:
            chunks = _chunks(file, times * MOST_CHARACTERS)
            first = next(chunks, "")
            chunks = chain([first], chunks)
            is_json = field or _JSON_NAME.search(path.name) or _STARTS_AS_JSON.match(first)
            for text in _record_texts(chunks, field, times * MOST_RECORDS) if is_json else chunks:
                sample.add(text)
    except _ReadEnough as extent:
        _logger.warning("Only the first %s of %s are used.", extent, path)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"cannot read {path}: it is a damaged gzip file ({error})") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    if not (content := sample.text()):
        raise ValueError(f"cannot read {path}: it holds no text")
    return content


class _Sample:
    """Cuts a stream into pieces and keeps one of every `stride`, which doubles whenever they outgrow the limit."""

    def __init__(self, limit: int) -> None:
        self.size, self.stride, self.seen = limit // _PIECES, 1, 0
        self.pieces: list[bytes] = []  # In a str, one emoji would make every character take four bytes.
        self.rest = io.StringIO(newline="")

    def add(self, text: str) -> None:
        self.rest.write(text)
        if self.rest.tell() < self.size:
            return
        self.rest.seek(0)
        while len(piece := self.rest.read(self.size)) == self.size:
            if self.seen % self.stride == 0:
                self.pieces.append(piece.encode())
            self.seen += 1
            if len(self.pieces) > _PIECES:
                self.pieces, self.stride = self.pieces[::2], 2 * self.stride
        self.rest = io.StringIO(newline="")
        self.rest.write(piece)

    def text(self) -> str:
        joint = b"" if self.stride == 1 else b"\n\n"
        whole, self.pieces = joint.join([*self.pieces, self.rest.getvalue().encode()]).strip(), []
        return whole.decode().strip()


@contextmanager
def _open(path: Path, asked: str | None) -> Iterator[io.TextIOWrapper]:
    """A byte order mark decides the encoding, and otherwise the user does. Nothing is guessed from the content."""
    with path.open("rb") as file:
        data: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        marked = json.detect_encoding(data.peek(4))
        encoding = marked if marked in ("utf-8-sig", "utf-16", "utf-32") else asked or "utf-8"
        try:
            text = io.TextIOWrapper(data, encoding, errors="surrogateescape", newline="")
        except LookupError:
            raise ValueError(f"{encoding!r} is not a text encoding") from None
        with text:
            try:
                yield text
            except UnicodeError as error:
                raise ValueError(_not_decoded("it", encoding, getattr(error, "reason", str(error)))) from None


def _not_decoded(place: str, encoding: str, reason: str) -> str:
    advice = "save the file as UTF-8, or name its encoding, such as --encoding cp1252 or --encoding utf-16-le"
    return f"{place} is not {encoding.removesuffix('-sig')} text ({reason}); {advice}"


def _chunks(file: io.TextIOWrapper, most: int) -> Iterator[str]:
    """The decoded text in parts, with plain line ends."""
    line, characters, held = 1, 0, ""
    while chunk := file.read(_CHUNK):
        if characters >= most:
            raise _ReadEnough(f"{most:,} characters")
        characters, chunk = characters + len(chunk), held + chunk
        held = "\r" * min(2, len(chunk) - len(chunk.rstrip("\r")))  # The next chunk may finish this line end.
        chunk = _normalised(chunk.removesuffix(held))
        if found := _CONTROL.search(chunk) or _SURROGATE.search(chunk):
            place = "line " + str(line + chunk.count("\n", 0, found.start()))
            if found.re is _SURROGATE:
                raise ValueError(_not_decoded(place, file.encoding, f"byte 0x{ord(found[0]) & 255:02x}"))
            raise ValueError(
                f"it is not text: {place} holds the control character 0x{ord(found[0]):02x}. The forms that are read "
                "are plain text, JSON Lines and JSON, each also gzipped. UTF-16 without a byte order mark needs "
                "--encoding utf-16-le or utf-16-be"
            )
        line += chunk.count("\n")
        yield chunk


def _normalised(text: str) -> str:
    """Files that were joined have byte order marks, and DOS's end-of-file marks, in the middle too."""
    text = text.replace("\ufeff", "").replace("\x1a", "")
    return _LINE_END.sub("\n", text) if "\r" in text else text


class _Records:
    """Each JSON value and its place, whether values take a line each, several lines, or are the items of an array."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self.chunks, self.buffer, self.start, self.line = chunks, "", 0, 1
        self.decoder = json.JSONDecoder(strict=False)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        while first := self._peek():
            if first != "[":
                yield f"line {self.line}", self._value()
                continue
            opened, number = self.line, 0
            self._advance(self.start + 1)
            while (first := self._peek()) != "]":
                if not first:
                    raise ValueError(f"the array that starts on line {opened} does not end, so the file is cut short")
                number += 1
                yield f"line {self.line}, item {number}", self._value()
            self._advance(self.start + 1)

    def _advance(self, end: int) -> None:
        self.line, self.start = self.line + self.buffer.count("\n", self.start, end), end

    def _read_more(self) -> bool:
        """At least doubles what is unread, so that a long record is parsed only a few times."""
        unread, more, size = len(self.buffer) - self.start, [], 0
        for chunk in self.chunks:
            more.append(chunk)
            if (size := size + len(chunk)) > min(unread, LONGEST_RECORD - unread):
                break
        self.buffer = self.buffer[self.start :]
        self.buffer, self.start = "".join([self.buffer, *more]), 0
        return size > 0

    def _peek(self) -> str:
        """The first character of the next value, or nothing at the end of the file."""
        while True:
            self._advance(_GAP.match(self.buffer, self.start).end())  # type: ignore[union-attr]
            if self.start < len(self.buffer) or not self._read_more():
                return self.buffer[self.start : self.start + 1]

    def _value(self) -> Any:
        record = f"the record that starts on line {self.line}"
        while True:
            try:
                value, end = self.decoder.raw_decode(self.buffer, self.start)
            except RecursionError:
                raise ValueError(f"{record} is nested too deeply") from None
            except json.JSONDecodeError as error:
                line = self.line + self.buffer.count("\n", self.start, error.pos)
                found = self.buffer[error.pos : error.pos + 20].partition("\n")[0]
                # The longest token that the buffer's end can cut is a pair of \u escapes.
                may_go_on = error.pos >= len(self.buffer) - 12 or error.msg.startswith("Unterminated")
                if may_go_on and len(self.buffer) - self.start > LONGEST_RECORD:
                    raise ValueError(
                        f"{record} is longer than {LONGEST_RECORD:,} characters; "
                        "save it as plain text, or as JSON Lines with shorter records"
                    ) from None
                if not may_go_on or not self._read_more():
                    cause = f"{error.msg.removesuffix(' at')} at {found!r} on line {line}"
                    raise ValueError(f"{record} is not JSON: {cause}") from None
            else:
                self._advance(end)
                return value


def _record_texts(chunks: Iterator[str], field: str | None, most: int) -> Iterator[str]:
    fields: tuple[str, ...] | None = (field,) if field else None
    number = 0
    for place, record in _Records(chunks):
        if (number := number + 1) > most:
            raise _ReadEnough(f"{most:,} records")
        fields = fields or _text_fields(record)
        text = _normalised(_text_of(record, fields or _USUAL_FIELDS, place, 0)).strip()
        for start in range(0, len(text), _CHUNK):
            # JSON can spell half of a surrogate pair, which no tokenizer takes.
            yield _SURROGATE.sub("\ufffd", text[start : start + _CHUNK])
        if text:
            yield "\n\n"
        del record, text  # They may be large, and so may the next.


def _text_fields(record: Any) -> tuple[str, ...] | None:
    """The fields to read, which the file's first object decides: a table with one column may call it anything."""
    if not isinstance(record, dict) or not record:
        return None
    first, *others = record.values()
    is_usual = others or isinstance(first, int | float) or _present(record, _USUAL_FIELDS)
    return _USUAL_FIELDS if is_usual else tuple(record)


def _present(record: dict[str, Any], fields: tuple[str, ...]) -> list[str]:
    """The record's names for these fields, which may differ in case and in spaces around them."""
    loose = {name.strip().lower(): name for name in record}
    return [name for field in fields if (name := field if field in record else loose.get(field.lower())) is not None]


def _text_of(value: Any, fields: tuple[str, ...], place: str, depth: int, in_turn: bool = False) -> str:
    if depth > _DEEPEST:
        raise ValueError(f"{place} is nested too deeply")
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list):  # Paragraphs, the turns of a conversation, or the parts of a turn.
        return "\n".join(filter(None, (_text_of(item, fields, place, depth + 1, in_turn) for item in value)))
    if not isinstance(value, dict):
        raise ValueError(f"{place} has {reprlib.repr(value)} where text was expected")
    is_turn = "role" in value or "from" in value
    if names := _present(value, (*fields, "value") if is_turn and fields == _USUAL_FIELDS else fields):
        texts = (_text_of(value[name], _USUAL_FIELDS, place, depth + 1, in_turn or is_turn) for name in names)
        return next(filter(str.strip, texts), "")
    if not value or (is_turn and _TOOL_CALLS & value.keys()) or (in_turn and value.get("type", "text") != "text"):
        return ""  # A call to a tool, or a part such as an image.
    items, *others = value.values()
    if not others and isinstance(items, list) and all(isinstance(item, dict) for item in items):
        return _text_of(items, fields, place, depth + 1)  # Records inside a wrapper, such as {"data": [...]}.
    has = ", ".join(map(reprlib.repr, list(value)[:20]))
    raise ValueError(f"{place} has no field {fields[0]!r}; choose one with --field. Its fields are: {has}")
