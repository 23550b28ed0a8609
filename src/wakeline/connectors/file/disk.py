"""Making writes last, and saying why one failed."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from wakeline.core.errors import DiskFullError, RunError, under
from wakeline.core.location import Location
from wakeline.core.syncing import sync_file, sync_folder


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is whole and on disk."""
    path = path.resolve()  # A link stays a link.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_of(path)
    try:
        with draft.open("w+b") as file:
            with suppress(OSError):  # There may be no previous file.
                shutil.copymode(path, draft)
            yield file
        sync_file(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def draft_of(path: Path) -> Path:
    """Hidden, and the same each time, so that one left by a killed run is used again."""
    return path.with_name(f".{path.name}.draft")


@contextmanager
def writing(target: Location) -> Iterator[None]:
    with under("path"):
        try:
            yield
        except (FileExistsError, NotADirectoryError):
            raise RunError(f"Cannot write '{target}': one of its folders is a file.") from None
        except OSError as error:
            kind = DiskFullError if error.errno in (errno.ENOSPC, errno.EDQUOT) else RunError
            raise kind(f"Cannot write '{target}': {error.strerror or error}.") from None
