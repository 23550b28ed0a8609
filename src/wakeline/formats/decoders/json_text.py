"""JSON text to Python values and back, with no digit lost."""

import codecs
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date, time
from typing import Any

import orjson

from wakeline.core.errors import RunError
from wakeline.formats.decoders.payload import TOO_DEEP, Payload, RecordFaults

# Keeps just enough of a text to find the integers that orjson would round: those over 64 bits.
_DIGITS_AS_ZEROS = bytes(
    ord("0") if byte in b"-0123456789" else byte if byte in b'."' else ord(" ")
    for byte in range(256)
)
_LONG_INTEGER = b" " + b"0" * 20
_LINES_JUDGED = 20
_RECORD_SEPARATOR = b"\x1e"
# Brackets, but for those in text.
SIGNS = re.compile(rb'"(?:[^"\\]|\\.)*+(?:"|\\?\Z)|([\[\]{}])', re.DOTALL)
_BLANK = re.compile(r"\s*")
# Python writes NaN and Infinity, and people paste tabs into text.
_LENIENT = json.JSONDecoder(parse_constant=lambda _: None, strict=False)
# The group passes over an escaped backslash and a whole surrogate pair.
_HALF_A_PAIR = re.compile(
    r"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f][\da-f]{2}", re.IGNORECASE
)


class IrregularError(Exception):
    """Text that cannot be read as columns, and must be parsed value by value."""


def load(text: bytes) -> Any:
    """One value, by the slower parser that keeps integers of any size."""
    try:
        return _LENIENT.decode(_whole_characters(text.decode()))
    except RecursionError:
        raise ValueError(f"it is {TOO_DEEP}") from None


def _whole_characters(text: str) -> str:
    """JavaScript that shortens text may leave half an emoji, which no column can hold."""
    return _HALF_A_PAIR.sub(lambda found: found[1] or r"\ufffd", text)


def load_quickly(text: bytes) -> Any:
    with suppress(ValueError):
        return parser_for(text)(text)
    return load(text)


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return getattr(value, "__geo_interface__", None) or str(value)


def parse(payload: Payload) -> tuple[list[Any], Sequence[int], RecordFaults]:
    """A document's one value, or else the value on each line, and their numbers."""
    text = payload.read().removeprefix(codecs.BOM_UTF8)
    loads = parser_for(text)
    with suppress(ValueError):
        return [loads(text)], [1], RecordFaults(payload, "record")
    lines = text.replace(_RECORD_SEPARATOR, b"").rstrip().splitlines()
    faults = RecordFaults(payload, "line")
    with suppress(ValueError):
        return list(map(loads, lines)), range(1, len(lines) + 1), faults
    if _is_one_a_line(lines):
        if not payload.is_message:
            payload.text()  # A file in another encoding is a wrong setting, not some bad lines.
        return *_line_by_line(lines, loads, faults), faults
    values = _documents(_whole_characters(payload.text()), payload)
    return values, range(1, len(values) + 1), RecordFaults(payload, "record")


def parse_lines(payload: Payload) -> tuple[list[Any], Sequence[int], RecordFaults]:
    """The same, of text that is known to have a value a line."""
    text, faults = (
        payload.text().encode().replace(_RECORD_SEPARATOR, b""),
        RecordFaults(payload, "line"),
    )
    return *_line_by_line(text.splitlines(), parser_for(text), faults), faults


def open_array(head: bytes) -> int | None:
    """Where the outermost array opens that the start of a document leaves open."""
    opened = []
    for found in SIGNS.finditer(head):
        if found[1] in (b"[", b"{"):
            opened.append(found)
        elif found[1]:
            del opened[-1:]
    return next((each.start() for each in opened if each[1] == b"["), None)


def parser_for(text: bytes) -> Callable[[bytes], Any]:
    return load if _LONG_INTEGER in text.translate(_DIGITS_AS_ZEROS) else orjson.loads


def _is_one_a_line(lines: list[bytes]) -> bool:
    """Tells lines of which some are broken from one broken document."""
    judged = [line.rstrip() for line in lines[:_LINES_JUDGED] if line.strip()]
    whole = [line[:1] + line[-1:] in (b"{}", b"[]") for line in judged]
    continued = sum(line.endswith((b",", b"[", b"{")) for line in judged)
    return len(judged) > 1 and (whole[0] or sum(whole) > continued)


def _line_by_line(
    lines: list[bytes], loads: Callable[[bytes], Any], faults: RecordFaults
) -> tuple[list[Any], list[int]]:
    values, numbers = [], []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            try:
                values.append(loads(line))
            except ValueError:
                values.append(load(line))
        except ValueError as error:
            cause = _cause_of(error) if isinstance(error, json.JSONDecodeError) else error
            record = line.decode(errors="backslashreplace")
            faults.reject(number, f"The line is not valid JSON: {cause}.", record)
        else:
            numbers.append(number)
    return values, numbers


def _documents(text: str, payload: Payload) -> list[Any]:
    """Documents that follow each other, as jq prints them."""
    values, position = [], 0
    try:
        while (blank := _BLANK.match(text, position)) and blank.end() < len(text):
            value, position = _LENIENT.raw_decode(text, blank.end())
            values.append(value)
    except json.JSONDecodeError as error:
        at_end = not re.search(r"[,\]}]", text[error.pos :]) or "Unterminated" in error.msg
        state = "truncated" if at_end else "not valid"
        where = f"line {error.lineno}, column {error.colno}"
        raise RunError(f"{payload} is {state} JSON: {_cause_of(error)} ({where}).") from None
    except RecursionError:
        raise RunError(f"{payload} is {TOO_DEEP}.") from None
    except ValueError as error:
        raise RunError(f"{payload} is not valid JSON: {error}.") from None
    return values


def _cause_of(error: json.JSONDecodeError) -> str:
    """Some of Python's end in words that lead to a position."""
    return error.msg.removesuffix(" at").removesuffix(" starting")
