"""A path or address in an analytic, which is relative to the analytic's file."""

import glob
import re
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated

from pydantic import PlainValidator, ValidationInfo, WithJsonSchema

from wakeline.core.redaction import public_address

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+]+)://")
_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True, repr=False)
class Location:
    text: str
    folder: Path = Path()

    def __str__(self) -> str:
        """As the user wrote it, less the parts of an address that may hold a secret."""
        if self.scheme is None:
            return self.text
        return public_address(self.text)

    @property
    def scheme(self) -> str | None:
        """`https`, `s3` and so on; None for a local path."""
        match = _SCHEME.match(self.text)
        return match[1].lower() if match else None

    @property
    def path(self) -> Path:
        return self.folder / Path(self.text).expanduser()

    @property
    def is_glob(self) -> bool:
        if self.scheme in ("http", "https") or not _WILDCARD.search(self.text):
            return False
        return self.scheme is not None or not self.path.exists()

    def covers(self, other: "Location") -> bool:
        """Whether this path or glob takes in `other`, which need not exist yet."""
        if self.scheme or other.scheme:
            pattern, parts = self.text.split("/"), other.text.split("/")
            return _matches(pattern, parts) if self.is_glob else pattern == parts
        if not self.is_glob:
            return self.path.resolve() == other.path.resolve()
        pattern = list(Path(self.text).expanduser().parts)
        fixed = next(n for n, part in enumerate(pattern) if _WILDCARD.search(part))
        root = self.folder.joinpath(*pattern[:fixed]).resolve()
        pattern = [*map(glob.escape, root.parts), *pattern[fixed:]]
        return _matches(pattern, list(other.path.resolve().parts))


def _matches(pattern: list[str], parts: list[str]) -> bool:
    if not pattern or not parts:
        return not pattern and not parts
    if pattern[0] == "**":
        return _matches(pattern[1:], parts) or len(pattern) == 1 or _matches(pattern, parts[1:])
    return fnmatch(parts[0], pattern[0]) and _matches(pattern[1:], parts[1:])


def _locate(value: object, info: ValidationInfo) -> Location:
    if isinstance(value, Location):
        return value
    if not isinstance(value, str | Path) or not str(value):
        raise ValueError("This must be a path or an address.")
    return Location(str(value), (info.context or {}).get("folder", Path()))


LocationOption = Annotated[
    Location, PlainValidator(_locate), WithJsonSchema({"type": "string", "format": "path"})
]
