"""Rows on disk, by the period that they belong to, until their file is written."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import orjson
import polars as pl
from pydantic import TypeAdapter

from wakeline.core.columns import NOW, TIME
from wakeline.core.output import SEQUENCE
from wakeline.core.schema import KeyFields, Schema, conform
from wakeline.core.units import NEVER
from wakeline.store.database import Database, from_blob, to_blobs

_FORMAT = 1
_TABLES = (
    # A layout is the key fields and the columns of a part. `file` is null until it is sealed.
    """CREATE TABLE IF NOT EXISTS parts (
        id INTEGER PRIMARY KEY AUTOINCREMENT, start INT, end INT, file INT, layout BLOB, rows BLOB
    )""",
    "CREATE INDEX IF NOT EXISTS parts_by_period ON parts (end, start, file)",
    "CREATE TABLE IF NOT EXISTS claims (file INTEGER PRIMARY KEY, name TEXT)",
    "CREATE TABLE IF NOT EXISTS progress (identity TEXT PRIMARY KEY, sequence INT)",
)
_ROWS_AT_ONCE = 2**18


@dataclass(frozen=True)
class StagedFile:
    """The rows of one file, to which no more are added."""

    number: int
    start: int
    schema: Schema
    parts: list[int]


class Stage:
    def __init__(self, path: Path, schema: Schema, length: int) -> None:
        self._schema, self._length = schema, length
        self._layout = orjson.dumps([schema.keys, [*map(str, schema.columns.items())]])
        self._db = Database(path, _FORMAT)
        with self._db.transaction():
            for statement in _TABLES:
                self._db.run(statement)

    def close(self) -> None:
        self._db.close()

    def add(self, rows: pl.DataFrame) -> None:
        with self._db.transaction():
            self._insert(rows)

    def add_new(self, rows: pl.DataFrame, identity: str) -> None:
        """Add the rows that no earlier call did."""
        with self._db.transaction():
            for (done,) in self._db.run(
                "SELECT sequence FROM progress WHERE identity = ?", identity
            ):
                rows = rows.filter(pl.col(SEQUENCE) > done)
            if not rows.is_empty():
                self._insert(rows)
                self._db.run("DELETE FROM progress")
                self._db.run("REPLACE INTO progress VALUES (?, ?)", identity, rows[SEQUENCE][-1])

    def next_file(self, now: int) -> StagedFile | None:
        """The first whose period is over by `now`. It stays the first until it is removed."""
        found = self._db.run(
            "SELECT start, end FROM parts WHERE end <= ? ORDER BY end, start LIMIT 1", now
        )
        if not found:
            return None
        start, end = found[0]
        parts = self._db.run(
            "SELECT id, file, layout FROM parts WHERE end = ? AND start = ? ORDER BY id", end, start
        )
        number, sealed, _ = parts[0]
        parts = [part for part in parts if part[1] == sealed]
        parts = parts[: _fitting_one_file([layout for *_, layout in parts])]
        last, _, layout = parts[-1]
        self._db.run(
            "UPDATE parts SET file = ? WHERE end = ? AND start = ? AND id <= ? AND file IS NULL",
            *(number, end, start, last),
        )
        schema = Schema(dict(self._part(last).schema), _keys(layout)).inheriting(self._schema)
        return StagedFile(number, start, schema, [part for part, *_ in parts])

    def rows(self, file: StagedFile) -> Iterator[pl.DataFrame]:
        waiting, count = [], 0
        for part in file.parts:
            waiting.append(conform(self._part(part), file.schema.columns))
            count += waiting[-1].height
            if count >= _ROWS_AT_ONCE or part == file.parts[-1]:
                yield from pl.concat(waiting, rechunk=True).iter_slices(_ROWS_AT_ONCE)
                waiting, count = [], 0

    def claimed(self, file: StagedFile) -> str | None:
        """The name that the file may already have been published under."""
        found = self._db.run("SELECT name FROM claims WHERE file = ?", file.number)
        return str(found[0][0]) if found else None

    def claim(self, file: StagedFile, name: str | None) -> None:
        self._db.run("DELETE FROM claims WHERE file = ?", file.number)
        if name:
            self._db.run("INSERT INTO claims VALUES (?, ?)", file.number, name)

    def remove(self, file: StagedFile) -> None:
        with self._db.transaction():
            self._db.run("DELETE FROM parts WHERE file = ?", file.number)
            self.claim(file, None)

    def _insert(self, rows: pl.DataFrame) -> None:
        # Rows that no clock has ordered, as in a batch run with no tracks, go by their own time.
        own = pl.col(TIME) if TIME in rows else pl.lit(0, pl.Int64)
        moment = pl.when(pl.col(NOW) > -NEVER).then(NOW).otherwise(own)
        starts = moment // self._length * self._length
        for (start,), period in rows.group_by(starts.alias(f"{NOW}_start"), maintain_order=True):
            for _, blob in to_blobs(conform(period, self._schema.columns)):
                self._db.run(
                    "INSERT INTO parts (start, end, layout, rows) VALUES (?, ?, ?, ?)",
                    *(start, start + self._length, self._layout, blob),
                )

    def _part(self, part: int) -> pl.DataFrame:
        [(blob,)] = self._db.run("SELECT rows FROM parts WHERE id = ?", part)
        return from_blob(blob)


def _fitting_one_file(layouts: list[bytes]) -> int:
    """How many of the first parts only gain columns. An edit may also drop or change some."""
    for n, (earlier, later) in enumerate(pairwise(layouts), 1):
        if earlier != later and not _fits(earlier, later):
            return n
    return len(layouts)


def _fits(earlier: bytes, later: bytes) -> bool:
    (old_keys, old_columns), (keys, columns) = orjson.loads(earlier), orjson.loads(later)
    # A field that no row has had yet takes its type when one does.
    typed = {column for column in old_columns if not column.endswith(f", {pl.Null()})")}
    return bool(old_keys == keys) and typed <= set(columns)


def _keys(layout: bytes) -> KeyFields:
    return TypeAdapter(KeyFields).validate_python(orjson.loads(layout)[0])
