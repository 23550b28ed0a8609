"""Cuts a file into parts that are each decoded on their own, where its format allows."""

import io
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import orjson
import polars as pl

from wakeline.core.errors import WakelineError
from wakeline.formats.decoders import collector_paused, decode, delimited, json, parquet
from wakeline.formats.decoders.delimited import MOST_LINES_IN_RECORD, Dialect, derive_dialect
from wakeline.formats.decoders.packing import PACKED
from wakeline.formats.decoders.payload import HEAD_BYTES, Payload
from wakeline.formats.decoders.recognise import has_record_a_line, marked_encoding, recognise
from wakeline.formats.records import Records
from wakeline.plugin.inputs import InputOptions

# Whether a field of the data is worth reading.
Keeps = Callable[[str], bool]


@dataclass(frozen=True)
class File(ABC):
    """Can be pickled, and read from another machine."""

    name: str
    size: int

    @abstractmethod
    def read(self, start: int, end: int) -> bytes: ...

    def view(self, start: int, end: int) -> memoryview:
        """The same bytes, for a quick look, with no copy where that can be spared."""
        return memoryview(self.read(start, end))

    @abstractmethod
    def on_disk(self) -> AbstractContextManager[Path]:
        """The file itself, or else a copy."""

    @property
    def is_local(self) -> bool:
        return False


class Times(NamedTuple):
    """What a file says of a field of times."""

    first: int
    last: int
    has_zone: bool
    is_complete: bool


@dataclass(frozen=True)
class FilePart:
    """A whole file, unless a subclass knows how to read some of it."""

    file: File
    # About how many bytes it takes once it is decoded.
    weight: int
    # The same for parts that surely have the same fields of the same types; None if not known.
    form: Hashable = None
    times: Mapping[str, Times] = field(default_factory=dict)

    def records(self, options: InputOptions, keeps: Keeps | None = None) -> Records:
        """It may leave out the fields that are not kept."""
        with self.file.on_disk() as path:
            return decode(path, options, self.file.name)

    def earliest(self, name: str, pattern: str) -> int | None:
        """The earliest time in a field of text, if that can be told without decoding the part."""
        return None

    def may_have_commas(self) -> bool:
        """In its values, as far as that can be told without decoding it."""
        return True


@dataclass(frozen=True, kw_only=True)
class Kept(FilePart):
    """A part that is decoded only once, with all its fields, however often it is read."""

    part: FilePart
    _decoded: list[Records] = field(default_factory=list)

    @classmethod
    def of(cls, part: FilePart) -> Self:
        return cls(part.file, part.weight, part.form, part.times, part=part)

    def records(self, options: InputOptions, keeps: Keeps | None = None) -> Records:
        if not self._decoded:
            self._decoded.append(self.part.records(options))
        return self._decoded[0]

    def earliest(self, name: str, pattern: str) -> int | None:
        return self.part.earliest(name, pattern)


def runs_up_to(weights: Sequence[int], most: int) -> Iterator[range]:
    """Neighbours that together weigh at most so much, or one that weighs more."""
    start = total = 0
    for number, weight in enumerate(weights):
        if total and total + weight > most:
            yield range(start, number)
            start, total = number, 0
        total += weight
    if weights:
        yield range(start, len(weights))


# Delimited text and JSON Lines, as ranges of whole records.

# Bytes in memory for a byte of text.
_GROWTH = {"delimited": 3, "json": 8}
# The start of a file shows its dialect, even if it has a very long header.
_START_BYTES = 4 * HEAD_BYTES


@dataclass(frozen=True, kw_only=True)
class _Lines(FilePart):
    start: int
    end: int
    lines_before: int
    # Of delimited text; for JSON, the path to the records.
    dialect: Dialect | str

    def records(self, options: InputOptions, keeps: Keeps | None = None) -> Records:
        dialect, lead = self.dialect, 0
        if isinstance(dialect, Dialect) and self.start:
            # Below the end of the line before, no record is taken for packed data or a mark.
            dialect, lead = replace(dialect, titles=[], units=None, skipped=1), 1
        data = self.file.read(self.start - lead, self.end)
        payload = Payload(data, self.file.name, before=self.lines_before - lead)
        if options.encoding:
            payload = replace(payload, data=payload.text(options.encoding).encode(errors="replace"))
        if isinstance(dialect, Dialect):
            records = delimited.decode_as(payload, dialect)
        else:
            with collector_paused():
                records = json.decode_lines(payload, dialect, options)
            records = replace(records, derived={"format": "json", **records.derived})
        return replace(records, name=payload.name)

    def earliest(self, name: str, pattern: str) -> int | None:
        from wakeline.formats.padded_times import earliest_in, spellings_of

        dialect, spellings = self.dialect, spellings_of(pattern)
        if not (isinstance(dialect, Dialect) and spellings and name in dialect.names):
            return None
        lines, column = self.file.view(self.start, self.end), dialect.names.index(name)
        if not self.start and (above := re.match(rb"(?:.*\n){%d}" % dialect.skipped, lines)):
            lines = lines[above.end() :]
        found = (earliest_in(lines, dialect.delimiter, column, each) for each in spellings)
        return next((time for time in found if time is not None), None)

    def may_have_commas(self) -> bool:
        if not isinstance(self.dialect, Dialect):
            return True
        sign = b'"' if self.dialect.delimiter == "," else b","
        return sign in self.file.read(self.start, self.end)


def _line_parts(file: File, options: InputOptions, most: int) -> list[FilePart]:
    """None unless the file has a record a line."""
    head = file.read(0, min(file.size, _START_BYTES))
    head = head[: head.rfind(b"\n") + 1]
    # Only the first part would have the mark that overrules `encoding`.
    marked = marked_encoding(head)
    if not head or (marked and options.encoding):
        return []
    if not _has_plain_line_ends(marked or options.encoding):
        return []
    decoder, start = recognise(Payload(head, file.name), options)
    if decoder not in _GROWTH or not has_record_a_line(decoder, start):
        return []
    dialect: Dialect | str | None
    if decoder == "delimited":
        dialect = derive_dialect(start, options)
    elif (sample := decode(head, options, file.name)).unit == "line":
        dialect = options.root or str(sample.derived.get("root", ""))
    else:
        return []
    if dialect is None:
        return []

    form, delimiter, fewest = None, None, 1
    if isinstance(dialect, Dialect):
        delimiter, fewest = dialect.delimiter, dialect.skipped + 1
        form = (
            tuple(dialect.header or [dialect.width]) if dialect.width == dialect.required else None
        )
    growth = _GROWTH[decoder]
    step = file.size // -(-file.size * growth // most) + 1
    return [
        _Lines(file, (end - at) * growth, form, start=at, end=end, lines_before=n, dialect=dialect)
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
        data = file.view(start, start + size)
        last = bytes(data[-_START_BYTES:])
        if b'"' in last or last.count(b"\n") <= MOST_LINES_IN_RECORD:
            last = bytes(data)
        end = last.rfind(b"\n") + 1
        if delimiter and b'"' in last:
            end = _outside_quotes(last[:end], delimiter)
        end += len(data) - len(last)
        lines = _count_lines(data[:end])
        if lines < fewest_lines:
            size *= 2
            continue
        yield start, start + end, before
        start, before, size, fewest_lines = start + end, before + lines, step, 1
    yield start, file.size, before


def _count_lines(text: memoryview) -> int:
    codes = np.frombuffer(text, np.uint8)
    # A block at a time stays in the processor's cache.
    blocks = (codes[at : at + _START_BYTES] for at in range(0, len(codes), _START_BYTES))
    return sum(int(np.count_nonzero(block == ord("\n"))) for block in blocks)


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


# Parquet, as ranges of rows with the times that its footer gives.

_BYTES_A_VALUE = 16
_NANOSECONDS = {"milliseconds": 10**6, "microseconds": 10**3, "nanoseconds": 1}


@dataclass(frozen=True, kw_only=True)
class _Rows(FilePart):
    groups: range
    first: int
    height: int
    # The rows of its first group that come before it.
    skipped: int
    # By name, whether a column may be left out: geometry and nested fields go by other names.
    columns: dict[str, bool]
    # Of GeoParquet. To read it again for each part would take the longer, the more there are.
    metadata: dict[str, str]

    def records(self, options: InputOptions, keeps: Keeps | None = None) -> Records:
        payload = Payload(b"", self.file.name, before=self.first)
        names = [n for n, is_plain in self.columns.items() if not (keeps and is_plain) or keeps(n)]
        frame, metadata = self._read(names or list(self.columns), payload)
        return replace(parquet.to_records(frame, metadata, payload, options), name=payload.name)

    def _read(self, names: list[str], payload: Payload) -> tuple[pl.DataFrame, dict[str, str]]:
        if self.file.is_local:
            with (
                self.file.on_disk() as path,
                suppress(*parquet.POLARS_FAILURES),
            ):
                rows = pl.scan_parquet(path, glob=False, hive_partitioning=False)
                frame = rows.slice(self.first, self.height).select(pl.selectors.by_name(names))
                return frame.collect(), self.metadata
        whole, metadata = parquet.read_with_arrow(_Seekable(self.file), payload, self.groups, names)
        return whole.slice(self.skipped, self.height), metadata


def _parquet_parts(file: File, most: int) -> list[FilePart]:
    """None of a file that is empty or damaged, or has two columns of one name."""
    import pyarrow
    import pyarrow.parquet

    try:
        opened = pyarrow.parquet.ParquetFile(_Seekable(file))
        footer, fields = opened.metadata, opened.schema_arrow
    except (pyarrow.ArrowException, OSError, ValueError):
        return []
    columns = {each.name: _is_plain(each.type) for each in fields}
    if len(columns) < len(fields):
        return []
    form = tuple((each.name, str(each.type)) for each in fields)
    geo = (footer.metadata or {}).get(b"geo")
    metadata = {} if geo is None else {"geo": geo.decode(errors="replace")}
    groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
    a_row = _BYTES_A_VALUE * (footer.num_columns + 1)
    weights = [max(group.num_rows * a_row, group.total_byte_size) for group in groups]

    parts: list[FilePart] = []
    first = 0
    for run in runs_up_to(weights, most):
        height, weight = sum(groups[n].num_rows for n in run), sum(weights[n] for n in run)
        times = dict(_times(footer.schema, [groups[n] for n in run]))
        # Only a reader on the same machine can skip within a group.
        cuts = max(weight // most, 1) if file.is_local else 1
        step = max(-(-height // cuts), 1)
        parts += [
            _Rows(
                *(file, weight // cuts, form, times),
                groups=run,
                first=first + skipped,
                height=min(step, height - skipped),
                skipped=skipped,
                columns=columns,
                metadata=metadata,
            )
            for skipped in range(0, height, step)
        ]
        first += height
    return parts


def _is_plain(kind: Any) -> bool:
    return not (kind.num_fields or "binary" in str(kind) or "extension" in str(kind))


def _times(schema: Any, groups: Sequence[Any]) -> Iterator[tuple[str, Times]]:
    for number, column in enumerate(schema):
        if column.logical_type.type != "TIMESTAMP":
            continue
        found = [group.column(number).statistics for group in groups]
        if all(each is not None and each.has_min_max for each in found):
            kind = orjson.loads(column.logical_type.to_json())
            unit = _NANOSECONDS[kind["timeUnit"]]
            first = min(each.min_raw for each in found) * unit // 1000
            last = -(-max(each.max_raw for each in found) * unit // 1000)
            is_complete = all(each.null_count == 0 for each in found)
            yield column.path, Times(first, last, kind["isAdjustedToUTC"], is_complete)


class _Seekable(io.RawIOBase):
    """A file as Arrow reads it."""

    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        start = self._at
        self._at = self._file.size if size < 0 else min(start + size, self._file.size)
        return self._file.read(start, self._at) if start < self._at else b""


# Any file.

# Bytes in memory for a byte of a file.
_GROWTH_OF_OTHERS, _GROWTH_IF_PACKED = 4, 20


def split(file: File, options: InputOptions, most: int) -> list[FilePart]:
    """Parts that weigh about `most`. What is wrong with a file shows when it is decoded."""
    head = file.read(0, min(file.size, HEAD_BYTES))
    is_packed = head.startswith(PACKED)
    parts: list[FilePart] = []
    if head.startswith(b"PAR1") and options.format in (None, "parquet"):
        parts = _parquet_parts(file, most)
    elif not is_packed:
        with suppress(WakelineError):
            parts = _line_parts(file, options, most)
    return parts or [
        FilePart(file, file.size * (_GROWTH_IF_PACKED if is_packed else _GROWTH_OF_OTHERS))
    ]
