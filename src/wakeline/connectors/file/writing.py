"""Writing one file, so that a killed run never leaves it wrong.

A batch run writes into a hidden folder, and then replaces the previous file whole. A Shapefile is
several files, so its `.shp` leaves first and arrives last: none opens with parts of both.

A live run appends. Its mark is the file's length, with a checksum of the last bytes to tell a file
that was replaced. When a batch comes again, the file's end shows how much of it is there already,
and only the rest is added.
"""

import errno
import os
import re
import shutil
import tempfile
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import orjson
import polars as pl
from pydantic import JsonValue

from wakeline.connectors.local_files import (
    StagingFolder,
    replacing,
    side_names,
    without_side_files,
    writing,
)
from wakeline.connectors.object_store import Bucket, StorageOptions
from wakeline.core.syncing import begin_syncing, sync_file, sync_folder
from wakeline.formats.encoders import Csv, Encoder, LineEncoder
from wakeline.geo.projection import system_of
from wakeline.plugin import Appender, ConfigError, Location, RunError, Writer

NewEncoder = Callable[[Path], Encoder]

# Bounds the memory that encoding takes, however large a batch is.
_ROWS_AT_ONCE = 2**18

_CHECKED_BYTES = 4096
_WGS84 = "EPSG:4326"
_COORDINATE = re.compile(rb"(?:POINT|STRING|POLYGON) (?:Z )?\(+(-?\d+)")


def file_writer(
    location: Location, storage: StorageOptions | None, new_encoder: NewEncoder
) -> Writer:
    if location.scheme is None:
        return _LocalWriter(location, new_encoder)
    return _BucketWriter(location, Bucket.for_writing(location, storage), new_encoder)


class _StagedWriter(Writer):
    """Writes into a hidden folder beside `near`, and hands the files on when published."""

    def __init__(self, location: Location, near: Path, new_encoder: NewEncoder) -> None:
        self._location = location
        with writing(location):
            self._staging = StagingFolder(near.parent, near.name)
            self._encoder = new_encoder(self._staging.folder / near.name)
            try:
                self._encoder.start()
            except BaseException:
                self.discard()
                raise

    def write(self, rows: pl.DataFrame) -> None:
        with writing(self._location):
            for part in rows.iter_slices(_ROWS_AT_ONCE):
                self._encoder.write(part)

    def finish(self) -> None:
        with writing(self._location):
            self._encoder.finish()

    def publish(self) -> None:
        files = {file.name: file for file in sorted(self._staging.folder.iterdir())}
        with writing(self._location):
            for name in without_side_files(list(files)):
                sides = [files[side] for side in sorted(side_names(name)) if side in files]
                # A Shapefile's old index would point at the wrong rows.
                self._replace(files[name], sides, side_names(name) - files.keys())
        self.discard()

    def discard(self) -> None:
        with suppress(OSError):
            self._encoder.close()
        self._staging.remove()

    @abstractmethod
    def _replace(self, main: Path, sides: list[Path], stale: set[str]) -> None: ...


class _LocalWriter(_StagedWriter):
    def __init__(self, location: Location, new_encoder: NewEncoder) -> None:
        # Resolved, so that a link stays a link.
        path = location.path.resolve()
        self._folder = path.parent
        with writing(location):
            if path.is_dir():
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        super().__init__(location, path, new_encoder)

    def write(self, rows: pl.DataFrame) -> None:
        super().write(rows)
        begin_syncing(self._encoder.path)

    def finish(self) -> None:
        super().finish()
        with writing(self._location):
            for file in self._staging.folder.iterdir():
                sync_file(file)
                with suppress(OSError):  # There may be no previous file.
                    shutil.copymode(self._folder / file.name, file)

    def _replace(self, main: Path, sides: list[Path], stale: set[str]) -> None:
        with ExitStack() as undo:
            if sides:
                aside = Path(tempfile.mkdtemp(dir=self._staging.folder))
                for name in (main.name, *(side.name for side in sides), *stale):
                    if (old := self._folder / name).is_file():
                        undo.callback(old.replace(aside / name).replace, old)
                sync_folder(self._folder)
                for side in sides:
                    undo.callback(side.replace(self._folder / side.name).unlink)
                sync_folder(self._folder)
            main.replace(self._folder / main.name)
            undo.pop_all()
        sync_folder(self._folder)


class _BucketWriter(_StagedWriter):
    """An upload shows in the store only once it is complete."""

    def __init__(self, location: Location, bucket: Bucket, new_encoder: NewEncoder) -> None:
        self._bucket = bucket
        super().__init__(location, Path(tempfile.gettempdir(), bucket.file_name), new_encoder)

    def _replace(self, main: Path, sides: list[Path], stale: set[str]) -> None:
        for name in (main.name, *stale) if sides else ():
            # A key that may write need not be allowed to delete.
            with suppress(RunError):
                self._bucket.delete(self._bucket.beside(name))
        for file in (*sides, main):
            self._bucket.upload(file, self._bucket.beside(file.name))


class FileAppender(Appender):
    def __init__(self, location: Location, encoder: LineEncoder) -> None:
        self._location, self._encoder = location, encoder
        self._mark: JsonValue = None
        self._last_append_ended = False
        with writing(location):
            self._header = encoder.header()
        # A torn last line is left as it is, for the repeated batch to complete.
        with self._open():
            pass

    @property
    def mark(self) -> JsonValue:
        return self._mark

    def append(self, rows: pl.DataFrame, after: JsonValue) -> None:
        if not rows.is_empty():
            self._add(self._encoder.lines(rows), [after])

    def _add(self, data: bytes, marks: list[JsonValue]) -> None:
        """`marks` are where an earlier attempt may have begun, the likeliest last."""
        is_new = self._last_append_ended and marks[-1] == self._mark
        self._last_append_ended = False
        with self._open() as file:
            done = 0 if is_new else _already_written(file, data, marks, self._first_row(file))
            if not done and not _starts_line(file, _length_of(file)):
                file.write(b"\n")
            file.write(data[done:])
        self._last_append_ended = True

    def _first_row(self, file: BinaryIO) -> int:
        file.seek(0)
        return len(file.readline()) if self._header else 0

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        """The file with its header. Opened anew each time, as it may have been moved away."""
        path = self._encoder.path
        with writing(self._location):
            path.parent.mkdir(parents=True, exist_ok=True)
            with _undone_on_failure(path) as (file, length):
                beginning = _read(file, 0, len(self._header))
                if self._header.startswith(beginning):
                    file.write(self._header[len(beginning) :])
                yield file
                file.flush()
                os.fsync(file.fileno())
                self._mark = _mark_at(file, _length_of(file))
            if length <= len(self._header):
                sync_folder(path.parent)


def keep_to_one_system(location: Location, encoder: LineEncoder, folder: Path) -> None:
    """Text does not say its coordinate system, so a note beside the state does."""
    path, note = encoder.path, folder / f"{encoder.path.name}.crs"
    if not (encoder.crs or note.exists()):
        return
    crs = encoder.crs or _WGS84
    with writing(location):
        first = None
        with suppress(FileNotFoundError), path.open("rb") as file:
            first = _COORDINATE.search(file.read(2**20))
        if first and note.exists():
            is_same = system_of(note.read_text()) == system_of(crs)
        else:
            is_same = not first or (abs(float(first[1])) <= 180) == system_of(crs).is_geographic
        if not is_same:
            raise ConfigError(
                f"'{path.name}' has geometry in another coordinate system.",
                hint="Move that file away, or write to another.",
            )
        with replacing(note) as written:
            written.write(crs.encode())


@contextmanager
def _undone_on_failure(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """A file to add to, and its length. A full disk leaves no part of a line in it."""
    length = None
    try:
        with path.open("a+b") as file:
            length = _length_of(file)
            yield file, length
    except OSError:
        with suppress(OSError):
            if length is not None and path.stat().st_size > length:
                os.truncate(path, length)
                sync_file(path)
        raise


class CsvAppender(FileAppender):
    """Its header must keep up with the rows' fields."""

    def __init__(self, location: Location, encoder: Csv, folder: Path) -> None:
        super().__init__(location, encoder)
        self._csv = encoder
        # The mark of the last batch that widened the file, and what that became.
        self._moved: list[JsonValue] = []
        self._note = folder / f"{encoder.path.name}.json"
        with writing(location):
            if self._note.exists():
                self._moved = orjson.loads(self._note.read_bytes())
                self._columns()
            else:
                self._columns(is_first_use=True)
                self._save([])

    def append(self, rows: pl.DataFrame, after: JsonValue) -> None:
        if rows.is_empty():
            return
        with writing(self._location):
            columns = self._columns()
            if added := [name for name in self._csv.columns if name not in columns]:
                with replacing(self._csv.path) as wider:
                    self._csv.widen(added, wider)
                    self._save([after, _mark_at(wider, _length_of(wider))])
        marks = self._moved if self._moved[:1] == [after] else [after]
        self._add(self._csv.lines(rows, columns + added), marks)

    def _columns(self, *, is_first_use: bool = False) -> list[str]:
        """Those of the file, unless it is some other table."""
        own, beginning = self._csv.columns, b""
        with suppress(FileNotFoundError), self._csv.path.open("rb") as file:
            beginning = file.read(len(self._header))
        if self._header.startswith(beginning):
            return own
        columns = self._csv.columns_in_file()
        found = set(columns)
        # Later on, the file may have a field from another run while this one gains its own.
        is_related = found <= {*own} or {*own} <= found or not is_first_use
        if not is_related or found.isdisjoint(own) or len(found) < len(columns):
            raise ConfigError(
                f"'{self._csv.path.name}' has the columns {', '.join(columns)!r:.300}, "
                f"so rows with {', '.join(own)!r} cannot be added to it.",
                hint="Move that file away, or write to another.",
            )
        return columns

    def _save(self, moved: list[JsonValue]) -> None:
        with replacing(self._note) as file:
            file.write(orjson.dumps(moved))
        self._moved = moved


def _already_written(file: BinaryIO, data: bytes, marks: Sequence[JsonValue], start: int) -> int:
    """How many bytes of `data` an earlier attempt left, after a mark or else after `start`."""
    length = _length_of(file)
    for mark in marks:
        match mark:
            case {"length": int(marked)} if marked <= length and mark == _mark_at(file, marked):
                start = marked if _starts_line(file, marked) else marked + 1
                if _read(file, start, len(data)) == data:
                    return len(data)
    # The attempt began at the start of a line, and its bytes are the file's last.
    start = max(start, length - len(data))
    tail = _read(file, start, len(data))
    line = 0 if _starts_line(file, start) else _next_line(tail, 0)
    while not data.startswith(memoryview(tail)[line:]):
        line = _next_line(tail, line)
    return len(tail) - line


def _next_line(text: bytes, position: int) -> int:
    return text.find(b"\n", position) + 1 or len(text)


def _mark_at(file: BinaryIO, length: int) -> JsonValue:
    checked = min(length, _CHECKED_BYTES)
    return {"length": length, "checksum": zlib.crc32(_read(file, length - checked, checked))}


def _starts_line(file: BinaryIO, position: int) -> bool:
    return position == 0 or _read(file, position - 1, 1) == b"\n"


def _length_of(file: BinaryIO) -> int:
    return file.seek(0, os.SEEK_END)


def _read(file: BinaryIO, position: int, count: int) -> bytes:
    file.seek(position)
    return file.read(count)
