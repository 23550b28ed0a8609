"""Bringing files from the web or an object store onto the local disk."""

import logging
import re
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO
from urllib.parse import unquote

from wakeline.connectors.file.bucket import Bucket, MissingObjectError
from wakeline.connectors.file.side_files import READ_WITH_SHP, is_shp, without_side_files
from wakeline.core.errors import ConfigError
from wakeline.core.location import Location

log = logging.getLogger(__name__)

# A local copy, which lasts until the next is asked for, and the name of its original.
Copies = Generator[tuple[Path, str], None, None]
# Writes the file at a path, or says that there is none.
Fetch = Callable[[str, BinaryIO], bool]

_OPTIONAL = (".prj", ".cpg")


def web_files(location: Location, headers: Mapping[str, str], timeout: int) -> Copies:
    from wakeline.connectors.web import StatusError, Web

    path, mark, query = location.text.partition("#")[0].partition("?")

    def fetch(wanted: str, into: BinaryIO) -> bool:
        try:
            web.fetch(wanted + mark + query, into)
        except StatusError as error:
            if wanted == path or error.status not in (403, 404, 410):
                raise
            # Some stores answer 403 for a file that they do not have.
            if error.status == 403:
                log.warning("%s", error.message)
            return False
        return True

    with Web(timeout, headers) as web:
        yield from _copy(path, unquote(str(Location(path)).rpartition("/")[2]), fetch)


def bucket_files(location: Location, bucket: Bucket) -> Copies:
    keys = without_side_files(list(bucket.matches())) if location.is_glob else [bucket.key]
    if not keys:
        raise ConfigError(f"No file matches '{location}'.")
    yield from bucket_copies(bucket, keys)


def bucket_copies(bucket: Bucket, keys: list[str]) -> Copies:
    def fetch(wanted: str, into: BinaryIO) -> bool:
        try:
            bucket.download(wanted, into)
        except MissingObjectError:
            if wanted in keys:
                raise
            return False
        return True

    for key in keys:
        yield from _copy(key, key.rpartition("/")[2], fetch)


def _copy(path: str, name: str, fetch: Fetch) -> Copies:
    with TemporaryDirectory(prefix="wakeline-", ignore_cleanup_errors=True) as folder:
        # Only the endings are kept, since a remote name may not be a valid local one.
        endings = re.search(r"(\.[a-z0-9]{1,10}){0,2}$", name.lower())
        copy = Path(folder, f"copy{endings[0] if endings else ''}")
        with copy.open("wb") as file:
            fetch(path, file)
        for ending in READ_WITH_SHP if is_shp(path) else ():
            side = path[:-4] + (ending.upper() if path[-4:].isupper() else ending)
            with copy.with_suffix(ending).open("wb") as file:
                found = fetch(side, file)
            if not found and ending not in _OPTIONAL:
                raise ConfigError(f"The Shapefile '{name}' has no {ending} file beside it.")
            if not found:
                copy.with_suffix(ending).unlink()
        yield copy, name
