"""A feed's log: its rows, from before their sender is acknowledged until no subscriber needs them.

- One process appends and trims. Any number read, each by a cursor of its own.
- Entries are numbered in order, and a number is never used again.
- All else that a feed remembers is in the same SQLite file, and so in the same commit as its rows:
  its notes, its idempotency keys and a broker's latest deliveries.
"""

import hashlib
import json
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, groupby
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple
from urllib.parse import quote

import polars as pl
from pydantic import JsonValue

from wakeline.core.clock import SMALL_STEP, surely_past, wall_time
from wakeline.core.columns import INSTANT, TIME, TRACK, X, Y, is_hidden
from wakeline.core.errors import RunError
from wakeline.core.frames import frame_of, nulls
from wakeline.core.rejects import count_dropped
from wakeline.core.units import DAY, NEVER
from wakeline.plugin.receiving import Receipt
from wakeline.store import tables
from wakeline.store.database import (
    PAGE_BYTES,
    Database,
    Notes,
    from_blob,
    from_blobs,
    schema_message,
    to_blobs,
)

# Each commit saves every track that has changed, so larger batches catch up sooner.
BATCH_ROWS = 100_000
_BATCH_BYTES = 64 * 2**20
_BATCH_ENTRIES = 5_000
_MOST_SPARE_PAGES = 64 * 2**20 // PAGE_BYTES
_PAGES_FREED_A_TRIM = 4 * 2**20 // PAGE_BYTES
# Rows. For fewer, finding the copies costs more than writing them.
_WORTH_SPARING = 1_000
# How a key column that is a copy of a field is stored: empty, under this and the field's name.
_COPY_OF = {key: f"{key}=" for key in (TRACK, TIME, X, Y)}

# The labels of entries that are not rows.
REJECTED, GONE = "rejected", "gone"
# Notes: what was derived from the messages so far, and the keys that every row must have.
SCHEMA, NEEDS = "schema", "needs"
# Notes: the feed's place at its source, and what that source is.
CURSOR, ORIGIN = "cursor", "origin"
# A note: the digest of the schema, of a feed that makes its rows itself.
TYPED = "typed"
# Frames: what a poll's next reply is compared with.
REPLY, REPLY_REJECTS = "reply", "rejects of the reply"

KEY_LIFETIME = DAY
MOST_KEYS = 1_000_000
# Several times what a broker may leave unacknowledged.
MOST_DELIVERIES = 25_000

_REJECTED_ROWS, _SUBSCRIBERS = "rejected rows", "readers"
_SCHEMA_NOTES = SCHEMA, NEEDS, TYPED
_MARK = "number, received, rows_so_far, bytes_so_far"


class Mark(NamedTuple):
    """The place after an entry: its number and receipt, and all that was ever logged up to it."""

    entry: int = 0
    received: int = 0
    rows: int = 0
    size: int = 0


def log_path(folder: Path, key: str) -> Path:
    """In a host's folder. The key is a feed's name, or ANALYTIC/NAME."""
    *analytic, name = (quote(part, safe="") for part in key.split("/"))
    return folder.joinpath(*analytic, f"{name}.sqlite")


def logs_folder(state: Path) -> Path:
    """Of the host whose state this is: a server's, or an analytic's under `wakeline run`."""
    return state / "feeds"


class FeedLog(Notes):
    def __init__(self, path: Path | None, *, is_writer: bool = True) -> None:
        super().__init__(
            Database(path, tables.FEED_LOG, is_visitor=not is_writer, pages_a_commit=3)
        )
        self._lock, self._is_writer = Lock(), is_writer
        self._schema_changes = 0
        try:
            if is_writer and self.note("identity") is None:
                self.set_note("identity", secrets.token_hex(8))
            self.identity = self.note("identity")
            if self.identity is None:
                raise RunError(f"Cannot use '{path}': no feed has written to it.")
            # What is kept lies between these. Only the writer's follow the log.
            self.start = self.trimmed()
            self.end = self._last_mark("") or self.start
            # How many rows were ever rejected. Only the writer's follows the log.
            noted: Any = self.note(_REJECTED_ROWS)
            self.rejected: int = noted or 0
        except BaseException:
            self.database.close()
            raise

    @contextmanager
    def appending(self, frames: Sequence[tuple[str, pl.DataFrame]], at: int) -> Iterator[None]:
        """Add labelled frames, in one commit with whatever else is changed inside."""
        rejected = sum(count_dropped(frame) for label, frame in frames if label == REJECTED)
        entries = [
            (0 if label in (REJECTED, GONE) else part.height, label, blob)
            for label, frame in frames
            for piece in frame.iter_slices(BATCH_ROWS)
            for part, blob in to_blobs(_without_copies(piece))
        ]
        with self._lock:
            end = self.end
            with self.database.transaction():
                for rows, label, blob in entries:
                    end = Mark(end.entry + 1, at, end.rows + rows, end.size + len(blob))
                    insert = "INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)"
                    self.database.run(insert, *end, label, blob)
                if rejected:
                    self.set_note(_REJECTED_ROWS, self.rejected + rejected)
                yield
            self.end, self.rejected = end, self.rejected + rejected
            self.database.after_commit()

    def trimmed(self) -> Mark:
        """Where what is kept begins."""
        noted: Any = self.note("trimmed")
        return Mark(*noted or ())

    def mark_at(self, entry: int) -> Mark:
        return self._last_mark("WHERE number <= ?", entry) or self.trimmed()

    def cursor_at(self, mark: Mark) -> JsonValue:
        """As a subscriber saves it."""
        return {"log": self.identity, "mark": list(mark)}

    def mark_of(self, cursor: JsonValue) -> Mark | None:
        """None if the cursor is from another log."""
        if not (isinstance(cursor, dict) and cursor.get("log") == self.identity):
            return None
        mark: Any = cursor["mark"]
        return Mark._make(mark)

    def has_entries_after(self, cursor: JsonValue) -> bool:
        """Whether a subscriber's saved cursor is in this log, and short of `end`."""
        mark = self.mark_of(cursor)
        return mark is not None and mark.entry < self.end.entry

    def schema_version(self) -> object:
        """Changes with any note that says how to read the rows. Quicker than reading those."""
        if self._is_writer:
            return self._schema_changes
        query = "SELECT name, json FROM notes WHERE name IN (?, ?, ?)"
        return self.database.run(query, *_SCHEMA_NOTES)

    def set_note(self, name: str, value: object) -> None:
        super().set_note(name, value)
        self._schema_changes += name in _SCHEMA_NOTES

    def receipt_time(self, *, is_apart: bool = False) -> int:
        """For the next entry. It is not before the last, unless the clock has taken a step back."""
        now, least = wall_time(), self.end.received + is_apart
        return least if 0 < least - now <= SMALL_STEP else now

    def received_by(self, time: int) -> Mark:
        return self._last_mark("WHERE received <= ?", time) or self.trimmed()

    def next_batch(self, after: Mark, until: int, ahead: int = NEVER) -> Mark | None:
        """The end of the entries that were received by `until`, up to a batch's size. Those
        dated after `ahead` count too: they are from before the clock went back."""
        if self._is_writer and after.entry >= self.end.entry:
            return None
        query = f"SELECT {_MARK} FROM entries WHERE number > ? ORDER BY number LIMIT ?"
        batch = None
        for mark in map(Mark._make, self.database.run(query, after.entry, _BATCH_ENTRIES)):
            is_full = mark.rows - after.rows > BATCH_ROWS or mark.size - after.size > _BATCH_BYTES
            if until < mark.received <= ahead or (batch and is_full):
                break
            batch = mark
        return batch

    def batch_before(self, end: Mark, rows: int) -> Mark:
        """The start of the last entries up to a mark that have about so many rows."""
        query = f"SELECT {_MARK} FROM entries WHERE number < ? ORDER BY number DESC LIMIT ?"
        marks = [Mark._make(each) for each in self.database.run(query, end.entry, _BATCH_ENTRIES)]
        for mark in marks:
            if end.rows - mark.rows >= rows or end.size - mark.size >= _BATCH_BYTES:
                return mark
        return marks[-1] if len(marks) == _BATCH_ENTRIES else self.trimmed()

    def read(self, after: int, through: int) -> list[tuple[str, pl.DataFrame]]:
        """Labelled frames in order. Neighbours of one label and schema come as one."""
        query = "SELECT label, arrow FROM entries WHERE number > ? AND number <= ? ORDER BY number"
        entries = self.database.run(query, after, through)
        runs = groupby(entries, lambda entry: (entry[0], schema_message(entry[1])))
        frames = ((label, from_blobs([blob for _, blob in run])) for (label, _), run in runs)
        return [(label, _with_copies(frame.rechunk())) for label, frame in frames]

    def trim(self, through: Mark) -> None:
        """Delete the entries that no subscriber needs any more."""
        with self._lock:
            if through.entry <= self.start.entry:
                return
            with self.database.unsynced(), self.database.transaction():
                self.database.run("DELETE FROM entries WHERE number <= ?", through.entry)
                self.set_note("trimmed", list(through))
                self._give_back_room()
            self.start = through

    def try_writing(self, size: int) -> None:
        """Raises DiskFullError unless there is room for that many bytes."""
        self.database.run("INSERT INTO frames VALUES ('trial', zeroblob(?))", size)
        self.database.run("DELETE FROM frames WHERE name = 'trial'")

    def frame(self, name: str) -> pl.DataFrame | None:
        found = self.database.run("SELECT arrow FROM frames WHERE name = ? ORDER BY rowid", name)
        return pl.concat(from_blob(blob) for (blob,) in found) if found else None

    def set_frame(self, name: str, frame: pl.DataFrame | None) -> None:
        self.database.run("DELETE FROM frames WHERE name = ?", name)
        for _, blob in () if frame is None else to_blobs(frame):
            self.database.run("INSERT INTO frames VALUES (?, ?)", name, blob)

    def _last_mark(self, where: str, *values: int) -> Mark | None:
        query = f"SELECT {_MARK} FROM entries {where} ORDER BY number DESC LIMIT 1"
        return next(map(Mark._make, self.database.run(query, *values)), None)

    def _give_back_room(self) -> None:
        """Shrink the file after a large backlog, a little at each trim."""
        ((spare,),) = self.database.run("PRAGMA freelist_count")
        # Python's driver frees only one page a call, whatever it is asked for.
        for _ in range(min(spare - _MOST_SPARE_PAGES, _PAGES_FREED_A_TRIM)):
            self.database.run("PRAGMA incremental_vacuum(1)")


def _without_copies(rows: pl.DataFrame) -> pl.DataFrame:
    """Key columns mostly repeat fields, and would nearly double what is written and synced."""
    if rows.height < _WORTH_SPARING:
        return rows
    fields = [each for each in rows.get_columns() if not is_hidden(each.name)]

    def stored(column: pl.Series) -> pl.Series:
        for field in fields if column.name in _COPY_OF else ():
            if (INSTANT if column.name == TIME else column.dtype) == field.dtype:
                copy = _as_key(column.name, field)
                if copy.dtype == column.dtype and copy[0] == column[0] and copy.equals(column):
                    return nulls(_COPY_OF[column.name] + field.name, pl.Null(), rows.height)
        return column

    return frame_of(map(stored, rows.get_columns()))


def _with_copies(rows: pl.DataFrame) -> pl.DataFrame:
    marks = tuple(_COPY_OF.values())
    for place, name in enumerate(rows.columns):
        if name.startswith(marks):
            key, _, field = name.partition("=")
            rows.replace_column(place, _as_key(key, rows.get_column(field)))
    return rows


def _as_key(key: str, field: pl.Series) -> pl.Series:
    return (field.cast(pl.Int64) if key == TIME else field).alias(key)


class FeedKeys:
    """The idempotency keys that a feed has seen, each with the counts that its sender was told."""

    def __init__(self, database: Database) -> None:
        self._run = database.run

    def receipts(self, keys: Iterable[str], now: int) -> dict[str, Receipt]:
        """Of those that were seen. One commit's keys are far fewer than SQLite's limit."""
        asked = {_digest(key): key for key in keys}
        # Or SQLite would go through all keys by their age.
        query = "SELECT digest, accepted, rejected FROM keys WHERE +at > ? AND digest IN ({})"
        since = surely_past(now) - KEY_LIFETIME
        found = self._run(query.format(",".join("?" * len(asked))), since, *asked)
        return {asked[digest]: Receipt(*counts) for digest, *counts in found}

    def add(self, receipts: dict[str, Receipt], now: int) -> None:
        rows = [(_digest(key), now, each.accepted, each.rejected) for key, each in receipts.items()]
        places = ",".join(["(NULL, ?, ?, ?, ?)"] * len(rows))
        self._run(f"REPLACE INTO keys VALUES {places}", *chain.from_iterable(rows))
        self._run("DELETE FROM keys WHERE at <= ?", surely_past(now) - KEY_LIFETIME)
        self._run("DELETE FROM keys WHERE number <= (SELECT max(number) FROM keys) - ?", MOST_KEYS)

    def clear(self) -> None:
        self._run("DELETE FROM keys")


def _digest(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="backslashreplace"), digest_size=16).digest()


class FeedDeliveries:
    """By packet id, digests of the latest messages, to know one that a broker sends again."""

    def __init__(self, database: Database) -> None:
        self._run = database.run

    def latest(self) -> dict[int, str]:
        found = self._run("SELECT json FROM deliveries ORDER BY so_far")
        return {packet: digest for (text,) in found for packet, digest in json.loads(text)}

    def add(self, deliveries: Mapping[int, str]) -> None:
        ((so_far,),) = self._run("SELECT coalesce(max(so_far), 0) FROM deliveries")
        values = so_far + len(deliveries), json.dumps(list(deliveries.items()))
        self._run("INSERT INTO deliveries VALUES (?, ?)", *values)
        self._run("DELETE FROM deliveries WHERE so_far <= ?", so_far - MOST_DELIVERIES)


class StartPosition(NamedTuple):
    """Where an analytic that has no cursor in a log begins."""

    mark: Mark
    # Of a replay, which each analytic plays for itself: the recording's time.
    played: int | None = None


class Subscribers:
    """How far each analytic has read a log, and so what the log may let go of.

    An analytic's own cursor is the truth. These trail it, and place one that has none.
    """

    def __init__(self, log: FeedLog | None) -> None:
        """They are saved in the log, if one is given."""
        self._log = log
        noted: Any = log and log.note(_SUBSCRIBERS)
        self._saved = noted or {}
        self.places = {
            name: StartPosition(Mark(*mark), at) for name, (mark, at) in self._saved.items()
        }

    def place(self, analytic: str, start: StartPosition) -> None:
        self.places[analytic] = start
        self.save()

    def advance(self, analytic: str, mark: Mark) -> None:
        if analytic in self.places:
            self.places[analytic] = self.places[analytic]._replace(mark=mark)

    def remove(self, analytic: str) -> None:
        if self.places.pop(analytic, None):
            self.save()

    def marks(self, analytics: Iterable[str]) -> list[Mark]:
        return [start.mark for name in analytics if (start := self.places.get(name))]

    def save(self) -> None:
        if self._log is None:
            return
        noted: Any = {name: [list(mark), at] for name, (mark, at) in self.places.items()}
        if noted != self._saved:
            self._log.set_note(_SUBSCRIBERS, noted)
            self._saved = noted
