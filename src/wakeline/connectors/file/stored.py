"""Files on a disk or in an object store, of which any range can be read."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from wakeline.connectors.file.bucket import Bucket
from wakeline.connectors.file.remote import bucket_copies
from wakeline.connectors.file.storage import StorageOptions
from wakeline.core.errors import RunError
from wakeline.core.location import Location
from wakeline.formats.decoders.parts import File


@dataclass(frozen=True)
class LocalFile(File):
    path: Path
    inode: int
    changed: int

    @classmethod
    def at(cls, path: Path) -> Self:
        status = path.stat()
        return cls(path.name, status.st_size, path.absolute(), status.st_ino, status.st_mtime_ns)

    @property
    def is_local(self) -> bool:
        return True

    def read(self, start: int, end: int) -> bytes:
        with self.on_disk() as path, path.open("rb") as file:
            file.seek(start)
            return file.read(end - start)

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        try:
            status = self.path.stat()
            # A log may grow: what is added is left for the next run.
            has_grown = status.st_ino == self.inode and status.st_size > self.size
            is_log = has_grown and self.path.suffix != ".parquet"
            if status.st_mtime_ns != self.changed and not is_log:
                raise RunError(f"'{self.path}' has changed during the run.", "path")
            yield self.path
        except OSError as error:
            raise RunError(f"Cannot read '{self.path}': {error.strerror}.", "path") from None


@dataclass(frozen=True)
class BucketFile(File):
    key: str
    location: Location
    storage: StorageOptions = field(repr=False)
    timeout: int

    def read(self, start: int, end: int) -> bytes:
        return self._bucket().read(self.key, start, end) if start < end else b""

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        with closing(bucket_copies(self._bucket(), [self.key])) as copies:
            yield next(copies)[0]

    def _bucket(self) -> Bucket:
        return Bucket(self.location, self.storage, self.timeout)
