"""The `file` source."""

from collections.abc import Set
from contextlib import closing, suppress
from pathlib import Path

from pydantic import Field

from wakeline.connectors.file.bucket import SCHEMES, Bucket
from wakeline.connectors.file.local import local_files
from wakeline.connectors.file.remote import Copies, bucket_files, web_files
from wakeline.connectors.file.side_files import without_side_files
from wakeline.connectors.file.storage import StorageOptions
from wakeline.connectors.file.stored import BucketFile, LocalFile
from wakeline.connectors.web_options import Headers, revealed
from wakeline.core.connector import Pieces, Source, Table, Wanted
from wakeline.core.errors import ConfigError, RunError, under
from wakeline.core.location import Location, LocationOption
from wakeline.core.reading import InputOptions
from wakeline.core.schema import Key
from wakeline.core.units import PositiveDuration, quantity
from wakeline.formats.decoders import decode
from wakeline.formats.decoders.parts import File
from wakeline.formats.records import Records
from wakeline.formats.rows import to_table
from wakeline.formats.rows.pieces import to_pieces


class FileSource(Source):
    """Reads a file, or all the files that a glob matches, in the order of their names.

    ```yaml
    zones: {type: file, path: zones.shp, id: BoroName}
    ```
    """

    kind = "file"

    path: LocationOption
    """A file or a glob: local, `s3://` or `az://`; or an `https://` address."""
    headers: Headers = Field(default={})
    """HTTP headers, such as `Authorization`. A redirect to another server goes without them."""
    storage: StorageOptions | None = None
    """The endpoint and credentials for `s3://` or `az://`."""
    timeout: PositiveDuration = quantity("60 s")
    """How long a server may stay silent."""

    def reads(self) -> Location:
        return self.path

    def records(self) -> list[Records]:
        """Each file's records, not yet typed or keyed."""
        try:
            with closing(self._files()) as files:
                return [decode(file, self, name) for file, name in files]
        except OSError as error:
            what = error.filename or self.path
            raise RunError(f"Cannot read '{what}': {error.strerror or error}.", "path") from None

    def load(self, needs: Set[Key]) -> Table:
        return to_table(self.records(), self, needs)

    def pieces(self, wanted: Wanted) -> Pieces | None:
        with under("path"):
            files = self._stored()
        # The pieces carry no credentials but those that their files need.
        options = InputOptions.model_construct(
            self.model_fields_set & InputOptions.model_fields.keys(),
            **{name: getattr(self, name) for name in InputOptions.model_fields},
        )
        return to_pieces(files, options, wanted) if files else None

    def _stored(self) -> list[File]:
        """None where they cannot be read by ranges, or `load` is to say what is wrong."""
        if self.path.scheme is None:
            with suppress(OSError):
                paths = local_files(self.path)
                return (
                    [LocalFile.at(path) for path in paths] if all(map(Path.is_file, paths)) else []
                )
        if self.path.scheme not in SCHEMES:
            return []
        storage = (self.storage or StorageOptions()).filled(self.path.scheme)
        access = self.path, storage, self.timeout
        bucket = Bucket(*access)
        sizes = (
            bucket.matches() if self.path.is_glob else {bucket.key: bucket.size(bucket.key) or 0}
        )
        keys = without_side_files([key for key, size in sizes.items() if size])
        return [BucketFile(key.rpartition("/")[2], sizes[key], key, *access) for key in keys]

    def _files(self) -> Copies:
        scheme = self.path.scheme
        with under("path"):
            if scheme is None:
                yield from ((file, file.name) for file in local_files(self.path))
            elif scheme in ("http", "https"):
                yield from web_files(self.path, revealed(self.headers), self.timeout)
            elif scheme in SCHEMES:
                bucket = Bucket(self.path, self.storage or StorageOptions(), self.timeout)
                yield from bucket_files(self.path, bucket)
            else:
                raise ConfigError(
                    f"Files cannot be read from {scheme}://.",
                    hint="Give a local path, or an https://, s3:// or az:// address.",
                )
