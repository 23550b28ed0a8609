"""A batch run's file, which replaces the previous one whole or not at all."""

import errno
import os
import shutil
import tempfile
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import polars as pl

from wakeline.connectors.file.bucket import Bucket
from wakeline.connectors.file.disk import writing
from wakeline.connectors.file.side_files import side_names, sides_first
from wakeline.connectors.file.staging import Staging
from wakeline.core.errors import RunError
from wakeline.core.location import Location
from wakeline.core.output import Writer
from wakeline.core.syncing import begin_syncing, sync_file, sync_folder
from wakeline.formats.encoders import Encoder

NewEncoder = Callable[[Path], Encoder]

# Bounds the memory that encoding takes, however large a batch is.
_ROWS_AT_ONCE = 2**18


class StagedWriter(Writer):
    """Writes into a hidden folder beside `near`, and hands the files on when published."""

    def __init__(self, target: Location, near: Path, new_encoder: NewEncoder) -> None:
        self._target = target
        with writing(target):
            self._staging = Staging(near.parent, near.name)
            self._encoder = new_encoder(self._staging.folder / near.name)
            try:
                self._encoder.start()
            except BaseException:
                self.discard()
                raise

    def write(self, rows: pl.DataFrame) -> None:
        with writing(self._target):
            for part in rows.iter_slices(_ROWS_AT_ONCE):
                self._encoder.write(part)

    def finish(self) -> None:
        with writing(self._target):
            self._encoder.finish()

    def publish(self) -> None:
        files = sides_first(self._staging.folder.iterdir())
        names = {file.name for file in files}
        # A Shapefile's old index would point at the wrong rows.
        stale = {side for name in names for side in side_names(name)} - names
        with writing(self._target):
            self._replace(files, stale)
        self.discard()

    def discard(self) -> None:
        with suppress(OSError):
            self._encoder.close()
        self._staging.remove()

    @abstractmethod
    def _replace(self, files: list[Path], stale: set[str]) -> None: ...


class LocalWriter(StagedWriter):
    def __init__(self, target: Location, new_encoder: NewEncoder) -> None:
        # Resolved, so that a link stays a link.
        path = target.path.resolve()
        self._folder = path.parent
        with writing(target):
            if path.is_dir():
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        super().__init__(target, path, new_encoder)

    def write(self, rows: pl.DataFrame) -> None:
        super().write(rows)
        begin_syncing(self._encoder.path)

    def finish(self) -> None:
        super().finish()
        with writing(self._target):
            for file in self._staging.folder.iterdir():
                sync_file(file)
                with suppress(OSError):  # There may be no previous file.
                    shutil.copymode(self._folder / file.name, file)

    def _replace(self, files: list[Path], stale: set[str]) -> None:
        for file in files:
            file.replace(self._folder / file.name)
        for name in stale:
            (self._folder / name).unlink(missing_ok=True)
        sync_folder(self._folder)


class BucketWriter(StagedWriter):
    """An upload shows in the store only once it is complete."""

    def __init__(self, target: Location, bucket: Bucket, new_encoder: NewEncoder) -> None:
        self._bucket = bucket
        name = bucket.key.rpartition("/")[2]
        self._prefix = bucket.key.removesuffix(name)
        super().__init__(target, Path(tempfile.gettempdir(), name), new_encoder)

    def _replace(self, files: list[Path], stale: set[str]) -> None:
        for file in files:
            self._bucket.upload(file, self._prefix + file.name)
        for name in stale:
            # The new file is in place, and a key that may write need not be allowed to delete.
            with suppress(RunError):
                self._bucket.delete(self._prefix + name)
