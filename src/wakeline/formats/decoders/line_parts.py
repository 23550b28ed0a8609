"""Delimited text and JSON Lines as ranges of whole records."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from wakeline.core.reading import InputOptions
from wakeline.formats.decoders import collector_paused, decode, delimited, json
from wakeline.formats.decoders.delimited_layout import Layout, derive_layout
from wakeline.formats.decoders.delimited_lines import MOST_LINES_IN_RECORD
from wakeline.formats.decoders.parts import File, Keeps, Part
from wakeline.formats.decoders.payload import HEAD_BYTES, Payload
from wakeline.formats.decoders.recognise import has_record_a_line, recognise
from wakeline.formats.records import Records

# Bytes in memory for a byte of text.
_GROWTH = {"delimited": 3, "json": 8}
# The start of a file shows its layout, even if it has a very long header.
_START_BYTES = 4 * HEAD_BYTES


@dataclass(frozen=True, kw_only=True)
class _Lines(Part):
    start: int
    end: int
    lines_before: int
    # Of delimited text; for JSON, the path to the records.
    layout: Layout | str

    def records(self, options: InputOptions, keeps: Keeps | None = None) -> Records:
        data, layout = self.file.read(self.start, self.end), self.layout
        payload = Payload(data, self.file.name, before=self.lines_before)
        if isinstance(layout, Layout) and self.start:
            # Below an empty line, no record is taken for packed data or a mark.
            payload = Payload(b"\n" + data, self.file.name, before=self.lines_before - 1)
            layout = replace(layout, titles=[], units=None, skipped=1)
        if options.encoding:
            payload = replace(payload, data=payload.text(options.encoding).encode(errors="replace"))
        if isinstance(layout, Layout):
            records = delimited.decode_as(payload, layout)
        else:
            with collector_paused():
                records = json.decode_lines(payload, layout, options)
            records = replace(records, derived={"format": "json", **records.derived})
        return replace(records, name=payload.name)


def line_parts(file: File, options: InputOptions, most: int) -> list[Part]:
    """None unless the file has a record a line."""
    head = file.read(0, min(file.size, _START_BYTES))
    head = head[: head.rfind(b"\n") + 1]
    if not head or not _has_plain_line_ends(options.encoding):
        return []
    decoder, start = recognise(Payload(head, file.name), options)
    if decoder not in _GROWTH or not has_record_a_line(decoder, start):
        return []
    layout: Layout | str | None
    if decoder == "delimited":
        layout = derive_layout(start, options)
    elif (sample := decode(head, options, file.name)).unit == "line":
        layout = options.root or str(sample.derived.get("root", ""))
    else:
        return []
    if layout is None:
        return []

    form, delimiter, fewest = None, None, 1
    if isinstance(layout, Layout):
        delimiter, fewest = layout.delimiter, layout.skipped + 1
        form = tuple(layout.header or [layout.width]) if layout.width == layout.required else None
    growth = _GROWTH[decoder]
    step = file.size // -(-file.size * growth // most) + 1
    return [
        _Lines(file, (end - at) * growth, form, start=at, end=end, lines_before=n, layout=layout)
        for at, end, n in _ranges(file, step, delimiter, fewest)
    ]


def _has_plain_line_ends(encoding: str | None) -> bool:
    try:
        return b"\n,".decode(encoding or "utf-8") == "\n,"
    except (LookupError, UnicodeDecodeError):
        return False


def _ranges(
    file: File, step: int, delimiter: str | None, fewest_lines: int
) -> Iterator[tuple[int, int, int]]:
    """The first byte of each, the byte after its last, and the lines before it."""
    start, before, size = 0, 0, step
    while start + size * 3 // 2 < file.size:
        data = file.read(start, start + size)
        end = data.rfind(b"\n") + 1
        if delimiter and b'"' in data:
            end = _outside_quotes(data[:end], delimiter)
        lines = int(np.count_nonzero(np.frombuffer(data, np.uint8, end) == ord("\n")))
        if lines < fewest_lines:
            size *= 2
            continue
        yield start, start + end, before
        start, before, size, fewest_lines = start + end, before + lines, step, 1
    yield start, file.size, before


def _outside_quotes(text: bytes, delimiter: str) -> int:
    """The end of some lines, or else the start of a last record that runs on beyond them."""
    gap = re.escape(delimiter).encode()
    end = len(text)
    for _ in range(MOST_LINES_IN_RECORD):
        start = text.rfind(b"\n", 0, max(end - 1, 0)) + 1
        line, end = text[start:end].rstrip(), start
        if line.count(b'"') % 2:
            opens = re.search(rb'(?:^|%b)[ \t]*"(?:[^"]|"")*+$' % gap, line)
            closes = re.match(rb'(?:[^"]|"")*+"[ \t]*(?:%b|$)' % gap, line)
            # Stray quotes upset a count, so that only decides what the line itself cannot.
            is_open = opens and (not closes or text.count(b'"') % 2)
            return start if is_open else len(text)
    return len(text)
