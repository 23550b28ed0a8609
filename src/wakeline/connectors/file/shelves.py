"""Folders to which whole files are added, and in which none is ever replaced."""

import hashlib
import os
import shutil
from abc import ABC, abstractmethod
from pathlib import Path

from wakeline.connectors.file.bucket import Bucket
from wakeline.connectors.file.disk import draft_of
from wakeline.core.syncing import sync_file, sync_folder


class Shelf(ABC):
    # What the user called the file.
    name: str

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def add(self, file: Path) -> bool:
        """Put a file here under its own name. False if another with other content has that."""


class LocalShelf(Shelf):
    def __init__(self, path: Path) -> None:
        self._folder, self.name = path.parent, path.name

    def has(self, name: str) -> bool:
        return os.path.lexists(self._folder / name)

    def add(self, file: Path) -> bool:
        path = self._folder / file.name
        self._folder.mkdir(parents=True, exist_ok=True)
        draft = draft_of(path)
        draft.unlink(missing_ok=True)  # That of a killed run may be linked to the real file.
        is_added = False
        try:
            if not self.has(file.name):
                shutil.copyfile(file, draft)
                sync_file(draft)
                is_added = _name_unless_taken(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        sync_folder(self._folder)
        return is_added or (path.is_file() and _digest(path) == _digest(file))


class BucketShelf(Shelf):
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self.name = bucket.key.rpartition("/")[2]
        self._prefix = bucket.key.removesuffix(self.name)

    def has(self, name: str) -> bool:
        return self._bucket.size(self._prefix + name) is not None

    def add(self, file: Path) -> bool:
        key = self._prefix + file.name
        # Asked first, since not every store keeps to the condition of `create`.
        if not self.has(file.name) and self._bucket.create(file, key):
            return True
        return self._bucket.digest(key) == _digest(file)


def _name_unless_taken(draft: Path, path: Path) -> bool:
    try:
        path.hardlink_to(draft)
    except OSError:
        if os.path.lexists(path):
            return False
        draft.rename(path)  # Not every file system has links.
    return True


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
