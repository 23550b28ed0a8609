"""A layer's SQLite file: its state, its list of Parquet files, its newest rows and its amendments.

Every change is one transaction here, and readers look nowhere else to learn what a layer holds.
"""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from pathlib import Path
from threading import RLock

import polars as pl

from wakeline.core.clock import wall_time
from wakeline.core.errors import DamagedFileError, DiskFullError, RunError
from wakeline.core.schema import Schema, conform
from wakeline.plugin.keeping import ENDED
from wakeline.plugin.output import epochs_of
from wakeline.store import tables
from wakeline.store.database import Database, from_blob, to_blobs
from wakeline.store.layers.parts import POLARS_ERRORS, Part, amended, last_amendments
from wakeline.store.layers.query import NUMBER, NoSuchLayerError
from wakeline.store.layers.snapshot import LayerState, Snapshot, position_column
from wakeline.store.queues import StoredSchema

FILE = "layer.sqlite"

_MOST_CHUNKS = 32
_MOST_EPOCHS = 32
# The `file` of an amendment to the tail.
_TAIL = ""


def initialise(folder: Path, state: LayerState, schema: StoredSchema) -> None:
    database = Database(folder / FILE, tables.LAYER)
    try:
        with database.transaction():
            schema.save(database)
            database.run("INSERT INTO state VALUES (?)", state.model_dump_json())
    finally:
        database.close()


class ManifestEdit:
    """One transaction."""

    def __init__(self, database: Database, before: Snapshot) -> None:
        self._database, self.before = database, before
        self.state, self.schema = before.state.model_copy(deep=True), before.schema

    def set_schema(self, schema: Schema) -> None:
        old, new = self.schema.columns, schema.columns
        if schema == self.schema and list(old) == list(new):
            return
        stored = StoredSchema.of(schema)
        stored.save(self._database)
        self.schema, self.state.schema_digest = schema, stored.digest
        self.state.file_changes += 1
        if any(kind not in (pl.Null, new.get(name)) for name, kind in old.items()):
            self.state.retypings += 1

    def add_to_tail(self, rows: pl.DataFrame) -> None:
        for part, blob in to_blobs(rows) if rows.height else ():
            last = part[position_column(self.state)][-1]
            self._database.run("INSERT INTO tail VALUES (?, ?)", last, blob)
            self.state.blobs += 1

    def cut_tail(self, until: int, now: int) -> None:
        """Remove its rows up to a position."""
        self._database.run("DELETE FROM tail WHERE last <= ?", until)
        self.state.tail_cuts += 1
        self.state.cut_at, self.state.cut_position, self.state.blobs = now, until, 0

    def swap_files(self, old: Iterable[Part], new: Iterable[Part]) -> None:
        for part in old:
            self._database.run("DELETE FROM files WHERE name = ?", part.file)
        for part in new:
            self._database.run("INSERT INTO files VALUES (?, ?)", part.file, part.to_json())
        self.state.file_changes += 1

    def amend(self, part: Part | None, rows: pl.DataFrame, *, is_news: bool) -> None:
        """Of the tail, or of a file whose part is now this one."""
        file = part.file if part else _TAIL
        for each, blob in to_blobs(rows):
            self.state.amendments += 1
            values = self.state.amendments, file, each[NUMBER].max(), wall_time(), is_news, blob
            self._database.run("INSERT INTO amendments VALUES (?, ?, ?, ?, ?, ?)", *values)
        if part:
            self._database.run("UPDATE files SET json = ? WHERE name = ?", part.to_json(), file)

    def amendments_after(self, number: int) -> pl.DataFrame:
        return last_amendments(_amendments(self._database, number), self.schema.columns)

    def drop_amendments(self, before: int) -> bool:
        """Those from before a time whose rows have been written again. Gives whether more wait."""
        spent = "iif(file = ?, last <= ?, file NOT IN (SELECT name FROM files))"
        values = _TAIL, self.state.cut_position
        self._database.run(f"DELETE FROM amendments WHERE {spent} AND at <= ?", *values, before)
        return bool(self._database.run(f"SELECT 1 FROM amendments WHERE {spent} LIMIT 1", *values))

    def note_delivery(self, identity: str, sequence: int) -> int:
        """Gives the last sequence number that was noted before, or -1."""
        if (before := _delivered(self._database, identity)) < 0:
            self._database.run("DELETE FROM deliveries WHERE identity LIKE ?", epochs_of(identity))
        if sequence > before:
            self._database.run("REPLACE INTO deliveries VALUES (?, ?)", identity, sequence)
        return before


class Manifest:
    """Follows the layer in a folder, also when that is removed and made anew."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._turn = RLock()
        self._database: Database | None = None
        self._inode = self._size = 0
        self._seen: Snapshot | None = None
        self._seen_json = ""
        self._epoch = 0

    def snapshot(self) -> Snapshot:
        with self._using() as database, database.reading():
            return self._read(database)

    def state(self) -> LayerState:
        """Reads no rows."""
        with self._using() as database, self._naming_damage():
            return LayerState.model_validate_json(database.run("SELECT json FROM state")[0][0])

    def delivered(self, identity: str) -> int:
        with self._using() as database:
            return _delivered(database, identity)

    def news(self, after: int, until: int, most: int) -> tuple[list[pl.DataFrame], int]:
        """Amendments for streams, of about so many rows, and the number of the last."""
        found: list[pl.DataFrame] = []
        query = "SELECT number, arrow FROM amendments WHERE number > ? AND number <= ? AND is_news"
        with self._using() as database, self._naming_damage():
            while sum(map(len, found)) < most:
                if not (rows := database.run(f"{query} ORDER BY number LIMIT 1", after, until)):
                    return found, until
                after = rows[0][0]
                found.append(from_blob(rows[0][1]))
        return found, after

    @contextmanager
    def editing(self) -> Iterator[ManifestEdit]:
        with self._using() as database, database.transaction():
            edit = ManifestEdit(database, self._read(database))
            yield edit
            state, position = edit.state, edit.before.state.position
            if state.position > position and self._epoch not in dict(state.epochs):
                self._epoch = max([wall_time(), *(began + 1 for began, _ in state.epochs)])
                state.epochs = [*state.epochs, (self._epoch, position)][-_MOST_EPOCHS:]
            if state != edit.before.state:
                database.run("UPDATE state SET json = ?", state.model_dump_json())

    def close(self) -> None:
        with self._turn:
            if self._database:
                self._database.close()
            self._database, self._seen, self._epoch = None, None, 0

    def __del__(self) -> None:
        self.close()

    @contextmanager
    def _using(self) -> Iterator[Database]:
        with self._turn:
            try:
                yield self._connected()
            except RunError as error:
                # The file may be put back in place, which an open connection would not notice.
                if not isinstance(error, DiskFullError):
                    self.close()
                raise

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        """SQLite does not notice all of it."""
        try:
            yield
        except (LookupError, OSError, TypeError, ValueError, *POLARS_ERRORS) as error:
            raise DamagedFileError(self.folder / FILE, "its contents make no sense") from error

    def _connected(self) -> Database:
        try:
            found = (self.folder / FILE).stat()
        except (FileNotFoundError, NotADirectoryError):
            self.close()
            raise NoSuchLayerError(f"There is no layer '{self.folder.name}'.") from None
        # It never shrinks by itself. If it was cut, SQLite would go on with the pages in its cache.
        if self._database is None or found.st_ino != self._inode or found.st_size < self._size:
            self.close()
            self._database = Database(self.folder / FILE, tables.LAYER)
        self._inode, self._size = found.st_ino, found.st_size
        return self._database

    def _read(self, database: Database) -> Snapshot:
        with self._naming_damage():
            return self._read_changes(database)

    def _read_changes(self, database: Database) -> Snapshot:
        ((text,),) = database.run("SELECT json FROM state")
        seen = self._seen
        if seen and text == self._seen_json:
            return seen
        state = LayerState.model_validate_json(text)
        if seen and seen.state.schema_digest == state.schema_digest:
            schema = seen.schema
        else:
            schema = StoredSchema.load(database, state.schema_digest).schema
        files = _read_files(database, state, schema, seen)
        tail, current = _read_tail(database, state, schema, seen)
        self._seen = Snapshot(self.folder, state, schema, files, tail, current)
        self._seen_json = text
        return self._seen


def _delivered(database: Database, identity: str) -> int:
    noted = database.run("SELECT sequence FROM deliveries WHERE identity = ?", identity)
    return int(noted[0][0]) if noted else -1


def _amendments(
    database: Database, after: int, condition: str = "true", *values: object
) -> list[pl.DataFrame]:
    query = f"SELECT arrow FROM amendments WHERE number > ? AND {condition} ORDER BY number"
    return [from_blob(blob) for (blob,) in database.run(query, after, *values)]


def _read_files(
    database: Database, state: LayerState, schema: Schema, seen: Snapshot | None
) -> tuple[Part, ...]:
    has_same_files = seen and seen.state.file_changes == state.file_changes
    if seen and has_same_files and seen.state.amendments == state.amendments:
        return seen.files
    known = {part.file: part for part in seen.files} if seen else {}
    after = seen.state.amendments if seen else 0
    if not has_same_files:
        listed = database.run("SELECT name, json FROM files")
        known = {name: known.get(name) or Part.from_json(saved) for name, saved in listed}
    touched = "SELECT file FROM amendments WHERE number > ?"
    for name, saved in database.run(
        f"SELECT name, json FROM files WHERE name IN ({touched})", after
    ):
        old = known[name]
        part = replace(Part.from_json(saved), amendments=old.amendments, faults=old.faults)
        more = _amendments(database, after, "file = ?", name)
        known[name] = part.with_amendments(more, schema.columns)
    return tuple(sorted(known.values(), key=lambda part: part.first))


def _read_tail(
    database: Database, state: LayerState, schema: Schema, seen: Snapshot | None
) -> tuple[pl.DataFrame, pl.DataFrame]:
    tail = current = schema.empty()
    after, amendments, kinds = 0, 0, schema.columns
    if seen and seen.state.tail_cuts == state.tail_cuts:
        tail, current = conform(seen.tail, kinds), conform(seen.current, kinds)
        after, amendments = seen.state.position, seen.state.amendments
    blobs = database.run("SELECT arrow FROM tail WHERE last > ? ORDER BY last", after)
    if blobs:
        new = _joined(conform(from_blob(blob), kinds) for (blob,) in blobs)
        tail = _joined([tail, new])
        if state.keep != "all":
            unmoved = current.filter(~pl.col(NUMBER).is_in(new[NUMBER].implode()))
            current = _joined([unmoved, new.filter(stands(kinds))])
    if state.keep != "all":
        return tail, current
    if amendments < state.amendments:
        cut = state.cut_position
        if found := _amendments(database, amendments, "file = ? AND last > ?", _TAIL, cut):
            own = last_amendments(found, kinds).filter(pl.col(NUMBER) > cut)
            tail = amended(tail.lazy(), own, kinds).sort(NUMBER).collect()
    return tail, tail


def stands(names: Container[str]) -> pl.Expr:
    """Of rows in stored order, whether one is its key's last, and does not end it."""
    is_last = pl.col(NUMBER).is_last_distinct()
    return is_last & pl.col(ENDED).ne_missing(True) if ENDED in names else is_last


def _joined(frames: Iterable[pl.DataFrame]) -> pl.DataFrame:
    rows = reduce(pl.DataFrame.vstack, frames)
    return rows.rechunk() if rows.n_chunks() > _MOST_CHUNKS else rows
