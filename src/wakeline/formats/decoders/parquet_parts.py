"""A Parquet file as ranges of rows, with the times that its footer gives for each."""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import orjson
import polars as pl

from wakeline.core.reading import InputOptions
from wakeline.formats.decoders import parquet
from wakeline.formats.decoders.parts import File, Keeps, Part, Times, runs_up_to
from wakeline.formats.decoders.payload import Payload
from wakeline.formats.records import Records

_BYTES_A_VALUE = 16
_NANOSECONDS = {"milliseconds": 10**6, "microseconds": 10**3, "nanoseconds": 1}


@dataclass(frozen=True, kw_only=True)
class _Rows(Part):
    groups: range
    first: int
    height: int
    # The rows of its first group that come before it.
    skipped: int
    # By name, whether a column may be left out: geometry and nested fields go by other names.
    columns: dict[str, bool]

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
                return frame.collect(), pl.read_parquet_metadata(path)
        whole, metadata = parquet.read_with_arrow(_Seekable(self.file), payload, self.groups, names)
        return whole.slice(self.skipped, self.height), metadata


def parquet_parts(file: File, most: int) -> list[Part]:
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
    groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
    a_row = _BYTES_A_VALUE * (footer.num_columns + 1)
    weights = [max(group.num_rows * a_row, group.total_byte_size) for group in groups]

    parts: list[Part] = []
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
