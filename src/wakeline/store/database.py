"""A SQLite file whose commits outlast a power cut, and the forms in which values are kept in one.

A `Database` is safe to share between threads: one statement or transaction runs at a time. Its
tables are in `tables.py`.
"""

import errno
import io
import json
import math
import shutil
import sqlite3
import sys
import time
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from threading import RLock, Thread
from typing import Any

import polars as pl
from pydantic import JsonValue

from wakeline.core.errors import DamagedFileError, DiskFullError, RunError
from wakeline.store.tables import FileFormat

# Tables are written in half the time that SQLite's own 4 KiB take.
PAGE_BYTES = 16 * 2**10
# Far below SQLite's limit for one value, however wide the rows.
MOST_BYTES_A_BLOB = 64 * 2**20
_WAIT_FOR_OTHER_PROCESSES_S = 30
# The write-ahead log holds about so many seconds' writing, so a quiet file has a small one.
_LOG_S = 2.0
_LOG_PAGES = 64, 128, 256, 512, 1024
_BUSY_LOG_PAGES = 512
# Of `after_commit`. Large commits mostly write the same pages again, which are then copied once.
_FEWEST_COMMITS_BETWEEN_CHECKPOINTS = 3
# Once that has taken over, SQLite steps in only when the log is so many times as long.
_OVERDUE = 4
_HEADER_BYTES = 100
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
# The database in memory that shows a visitor, as empty, the tables that an older file lacks.
_STAND_IN = "stand_in"


class Database:
    def __init__(
        self,
        path: Path | None,
        file_format: FileFormat,
        *,
        is_visitor: bool = False,
        pages_a_commit: int = 12,
    ) -> None:
        """Opens a file, and makes or migrates it. With no path, nothing outlasts this object.

        A visitor leaves the file as it is until its first transaction. So it can read while the
        disk is full, or while a writer holds the file, even one of an earlier release.

        `pages_a_commit` is about what a commit writes beside its blobs.
        """
        self.path = path
        self._format = file_format
        self._lock = RLock()
        self._is_migrated = self._has_stand_in = False
        # About how many bytes have been written.
        self._written, self._bytes_a_commit = 0, pages_a_commit * PAGE_BYTES
        # For `after_commit`: its connection, its calls since its checkpoint, and `_written` then.
        self._beside: sqlite3.Connection | None = None
        self._commits = self._checkpointed_to = 0
        self._copier: Thread | None = None
        # The bytes of the last `_LOG_S` or so, when that was worked out, and `_written` then.
        self._lately, self._paced_at, self._paced_to = 0.0, time.monotonic(), 0
        self._log_pages = _LOG_PAGES[0]
        with self._explained():
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                check_not_emptied(path)
                if not path.exists():
                    _sign_of_making(path).touch()
            self._db = sqlite3.connect(
                path or ":memory:",
                isolation_level=None,
                check_same_thread=False,
                timeout=_WAIT_FOR_OTHER_PROCESSES_S,
            )
        try:
            is_current = self._version() == len(self._format)
            self.run("PRAGMA synchronous = FULL")
            self._limit_log()
            # Some builds write zeros over all that is deleted, which doubles the writing.
            self.run("PRAGMA secure_delete = FAST")
            if not is_visitor:
                self._migrate()
            elif not is_current:
                self._attach_stand_in()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._wait_for_copier()
        with self._lock:
            if self._beside:
                self._beside.close()
            self._db.close()

    def run(self, statement: str, *values: object) -> list[Any]:
        """The rows that a statement gives."""
        with self._lock:
            if values and isinstance(blob := values[-1], bytes):
                self._written += len(blob)
            try:
                return self._db.execute(statement, values).fetchall()
            except (sqlite3.Error, OSError) as error:
                raise self._explanation(error) from error

    def run_many(self, statement: str, values: Iterable[Sequence[object]]) -> None:
        with self._lock, self._explained():
            self._db.executemany(statement, values)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All changes inside reach the disk together, or none does."""
        with self._lock, self._explained():
            if not self._is_migrated:
                self._migrate()
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                self._written += self._bytes_a_commit
                yield
                self._keep_pace()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """All that is read inside is as of one commit. It waits for no writer."""
        with self._lock, self._explained(), self._db:
            self._db.execute("BEGIN")
            yield

    @contextmanager
    def unsynced(self) -> Iterator[None]:
        """Commits inside do not wait for the disk. A power cut may undo them, until the next."""
        with self._lock:
            self.run("PRAGMA synchronous = NORMAL")
            try:
                yield
            finally:
                self.run("PRAGMA synchronous = FULL")

    def after_commit(self) -> None:
        """For the one thread that commits most, outside any transaction.

        SQLite copies its write-ahead log into the file within some commit, which all then wait
        for. This does that sooner, while other threads can go on reading. Where the next commit is
        about to come, a thread does it.
        """
        self._commits += 1
        is_due = self._written - self._checkpointed_to >= self._log_pages * PAGE_BYTES
        if not (self.path and is_due and self._commits >= _FEWEST_COMMITS_BETWEEN_CHECKPOINTS):
            return
        self._wait_for_copier()
        self._commits, self._checkpointed_to = 0, self._written
        if self._log_pages < _BUSY_LOG_PAGES:
            self._checkpoint(self.path)
            return
        copier = Thread(target=self._checkpoint, args=[self.path], name="checkpoint", daemon=True)
        copier.start()
        self._copier = copier

    def _wait_for_copier(self) -> None:
        if copier := self._copier:
            copier.join()

    def _checkpoint(self, path: Path) -> None:
        # SQLite too leaves a checkpoint that fails, as on a full disk, for later.
        with suppress(sqlite3.Error, RunError):
            if self._beside is None:
                self._beside = sqlite3.connect(path, check_same_thread=False, timeout=0)
                self._beside.execute("PRAGMA synchronous = FULL")
            # Before 3.51.3, SQLite can lose a commit that starts the log again just as another
            # connection begins a checkpoint (its "WAL-reset bug"). A reader rules that out.
            with closing(sqlite3.connect(path, timeout=0)) as reader:
                reader.execute("BEGIN")
                reader.execute("PRAGMA user_version").fetchall()
                self._beside.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            with self._lock:
                # The log starts again only if all is copied, also what was committed meanwhile.
                self._db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
                self._limit_log()

    def usage(self) -> tuple[int, int]:
        """The bytes that it uses, and those that it could still use."""
        query = "SELECT * FROM pragma_page_size, pragma_page_count, pragma_freelist_count"
        ((size, pages, spare),) = self.run(query)
        with self._explained():
            free = shutil.disk_usage(self.path.parent).free if self.path else sys.maxsize
        return (pages - spare) * size, free + spare * size

    def _keep_pace(self) -> None:
        now = time.monotonic()
        self._lately *= math.exp((self._paced_at - now) / _LOG_S)
        self._lately += self._written - self._paced_to
        self._paced_at, self._paced_to = now, self._written
        pages = _LOG_PAGES[max(bisect(_LOG_PAGES, self._lately / PAGE_BYTES) - 1, 0)]
        if pages != self._log_pages:
            self._log_pages = pages
            self._limit_log()

    def _limit_log(self) -> None:
        pages = self._log_pages
        self.run(f"PRAGMA wal_autocheckpoint = {pages * (_OVERDUE if self._beside else 1)}")
        # A busy one is not cut, since a file that grows takes longer to sync.
        most = MOST_BYTES_A_BLOB if pages >= _BUSY_LOG_PAGES else 2 * pages * PAGE_BYTES
        self.run(f"PRAGMA journal_size_limit = {most}")

    def _version(self) -> int:
        ((version,),) = self.run("PRAGMA user_version")
        if version > len(self._format):
            message = f"'{self.path}' was written by a newer Wakeline."
            raise RunError(message, hint="Upgrade Wakeline.")
        return max(int(version), 0)

    def _migrate(self) -> None:
        version = self._version()
        if version == 0:
            self.run(f"PRAGMA page_size = {PAGE_BYTES}")
            self.run("PRAGMA auto_vacuum = INCREMENTAL")
        self.run("PRAGMA journal_mode = WAL")
        with self._explained():
            if version < len(self._format):
                with self._db:
                    self._db.execute("BEGIN IMMEDIATE")
                    # Another process may have been quicker.
                    for change in chain.from_iterable(self._format[self._version() :]):
                        if isinstance(change, str):
                            self.run(change)
                        else:
                            change(self.run)
                    self.run(f"PRAGMA user_version = {len(self._format)}")
            if self.path:
                _sign_of_making(self.path).unlink(missing_ok=True)
        if self._has_stand_in:
            self.run(f"DETACH {_STAND_IN}")
        self._is_migrated, self._has_stand_in = True, False

    def _attach_stand_in(self) -> None:
        """SQLite looks for a table in the file first, and then in what is attached."""
        self.run(f"ATTACH ':memory:' AS {_STAND_IN}")
        self._has_stand_in = True
        present = {name for (name,) in self.run("SELECT name FROM sqlite_master")}
        for table, columns in _columns_in(self._format).items():
            if table not in present:
                self.run(f"CREATE TABLE {_STAND_IN}.{table} ({columns})")
                # A row that was put there would be lost.
                self.run(
                    f"CREATE TRIGGER {_STAND_IN}.no_{table} BEFORE INSERT ON {table}"
                    " BEGIN SELECT RAISE(ABORT, 'it is not migrated yet'); END"
                )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise self._explanation(error) from error

    def _explanation(self, error: Exception) -> RunError:
        code = getattr(error, "sqlite_errorcode", None)
        no_room = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
        if code in no_room or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            return DiskFullError(f"The disk of '{self.path}' is full.")
        if code and code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return DamagedFileError(self.path, str(error))
        return RunError(f"Cannot use '{self.path}': {error}.")


@cache
def _columns_in(file_format: FileFormat) -> dict[str, str]:
    """By each table of a new file, its columns' names with commas between."""
    query = """
        SELECT tables.name, group_concat(columns.name)
        FROM sqlite_master AS tables, pragma_table_info(tables.name) AS columns
        WHERE tables.type = 'table' AND tables.name NOT LIKE 'sqlite%' GROUP BY tables.name"""
    with closing(Database(None, file_format)) as new:
        return dict(new.run(query))


def check_not_emptied(path: Path) -> None:
    """SQLite takes an empty file for a new database, and deletes the commits in its `-wal`."""
    with suppress(FileNotFoundError):
        # In this order, since another process may be making it.
        is_made = path.exists() and not _sign_of_making(path).exists()
        if is_made and path.stat().st_size < _HEADER_BYTES:
            raise DamagedFileError(path, "it is empty")


def _sign_of_making(path: Path) -> Path:
    return path.with_name(f".{path.name}.new")


class Notes:
    """Small named values in a database, as JSON."""

    def __init__(self, database: Database, table: str = "notes") -> None:
        self.database, self._table = database, table

    def note(self, name: str) -> JsonValue:
        found = self.database.run(f"SELECT json FROM {self._table} WHERE name = ?", name)
        value: JsonValue = json.loads(found[0][0]) if found else None
        return value

    def set_note(self, name: str, value: object) -> None:
        self.database.run(f"REPLACE INTO {self._table} VALUES (?, ?)", name, json.dumps(value))

    def notes_under(self, prefix: str) -> dict[str, JsonValue]:
        """Those whose names begin with a prefix, by the rest of the name."""
        query = f"SELECT name, json FROM {self._table} WHERE instr(name, ?) = 1"
        found = self.database.run(query, prefix)
        return {name.removeprefix(prefix): json.loads(text) for name, text in found}


def to_blobs(
    table: pl.DataFrame, *, is_compressed: bool = False
) -> Sequence[tuple[pl.DataFrame, bytes]]:
    """A table as Arrow, in parts if it is large, each with its rows."""
    blob = to_blob(table, is_compressed=is_compressed)
    if len(blob) <= MOST_BYTES_A_BLOB or table.height <= 1:
        return [(table, blob)]
    half = table.height // 2
    halves = table[:half], table[half:]
    return [part for each in halves for part in to_blobs(each, is_compressed=is_compressed)]


def to_blob(table: pl.DataFrame, *, is_compressed: bool = False) -> bytes:
    blob = io.BytesIO()
    table.write_ipc_stream(blob, compression="lz4" if is_compressed else "uncompressed")
    return blob.getvalue()


def from_blob(blob: bytes) -> pl.DataFrame:
    return pl.read_ipc_stream(blob)


def schema_message(blob: bytes) -> bytes:
    """An Arrow stream opens with a mark, a length, and a schema of that length."""
    return blob[: 8 + int.from_bytes(blob[4:8], "little")]


def from_blobs(blobs: Sequence[bytes]) -> pl.DataFrame:
    """Of those with the same `schema_message`. As one stream, they are read many times quicker."""
    head = schema_message(blobs[0])
    batches = (memoryview(blob)[len(head) : -len(_END_OF_STREAM)] for blob in blobs)
    return from_blob(b"".join([head, *batches, _END_OF_STREAM]))
