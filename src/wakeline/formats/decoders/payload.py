"""The bytes of one file or message, wherever they are."""

import mmap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from wakeline.core.errors import ConfigError

HEAD_BYTES = 64 * 1024
ENCODING_HINT = "Set `encoding`, such as cp1252 (Windows), utf-16 or latin-1."

# Whether the server is taking a look at an item's data, in its own memory.
IS_SAMPLING = ContextVar("is_sampling", default=False)


@dataclass(frozen=True)
class Payload:
    # A file stays on disk, so that Polars can map it.
    data: Path | bytes
    # "" for a message.
    name: str = ""
    # The other files of a zipped Shapefile, by ending: {".dbf": ...}.
    siblings: Mapping[str, bytes] = field(default_factory=dict)
    # Where this is a part of a file: the lines or rows before it.
    before: int = 0

    def __str__(self) -> str:
        """The subject of a sentence about it."""
        return self.name or "The message"

    @property
    def is_message(self) -> bool:
        return not self.name

    @property
    def is_screened(self) -> bool:
        """Whether it must not take much more memory than real data of its size does."""
        return self.is_message or IS_SAMPLING.get()

    @cached_property
    def size(self) -> int:
        return self.data.stat().st_size if isinstance(self.data, Path) else len(self.data)

    @cached_property
    def head(self) -> bytes:
        with self.view() as view:
            return view[:HEAD_BYTES]

    @contextmanager
    def view(self) -> Iterator[bytes | mmap.mmap]:
        """The bytes, to search and slice without a copy of them all."""
        if isinstance(self.data, bytes) or not self.size:
            yield self.read()
            return
        with (
            self.data.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
        ):
            yield mapped

    def read(self) -> bytes:
        return self.data.read_bytes() if isinstance(self.data, Path) else self.data

    def first_lines(self, most_bytes: int) -> "Payload":
        with self.view() as view:
            return Payload(view[: view.rfind(b"\n", 0, most_bytes) + 1 or None], self.name)

    def text(self, encoding: str = "utf-8") -> str:
        try:
            return self.read().decode(encoding).removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1 + self.before
            message = f"{self} is not {encoding.upper()} text: see line {line}."
        except (LookupError, ValueError):
            message = f"'{encoding}' is not a known encoding."
        raise ConfigError(message, "encoding", hint=ENCODING_HINT)

    def place(self, unit: str, number: int) -> str:
        """Where the user finds a record: "ais.csv line 7"."""
        return f"{self.name} {unit} {self.before + number}".lstrip()
