"""A live run's file, which gets each row once, whenever the run is killed.

A repeated batch adds only what the first attempt did not.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import polars as pl
from pydantic import JsonValue

from wakeline.connectors.file.disk import writing
from wakeline.connectors.file.tail import already_written, length_of, mark_at, read, starts_line
from wakeline.core.location import Location
from wakeline.core.output import Appender
from wakeline.core.syncing import sync_file, sync_folder
from wakeline.formats.encoders import LineEncoder


class FileAppender(Appender):
    def __init__(self, target: Location, encoder: LineEncoder) -> None:
        self._target, self._encoder = target, encoder
        self._mark: JsonValue = None
        self._last_append_ended = False
        with writing(target):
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
            done = 0 if is_new else already_written(file, data, marks, self._first_row(file))
            if not done and not starts_line(file, length_of(file)):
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
        with writing(self._target):
            path.parent.mkdir(parents=True, exist_ok=True)
            with _undone_on_failure(path) as (file, length):
                beginning = read(file, 0, len(self._header))
                if self._header.startswith(beginning):
                    file.write(self._header[len(beginning) :])
                yield file
                file.flush()
                os.fsync(file.fileno())
                self._mark = mark_at(file, length_of(file))
            if length <= len(self._header):
                sync_folder(path.parent)


@contextmanager
def _undone_on_failure(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """A file to add to, and its length. A full disk leaves no part of a line in it."""
    length = None
    try:
        with path.open("a+b") as file:
            length = length_of(file)
            yield file, length
    except OSError:
        with suppress(OSError):
            if length is not None and path.stat().st_size > length:
                os.truncate(path, length)
                sync_file(path)
        raise
