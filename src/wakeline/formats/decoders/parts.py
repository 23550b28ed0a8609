"""Files as parts that are each decoded on their own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from wakeline.core.reading import InputOptions
from wakeline.formats.decoders import decode
from wakeline.formats.records import Records

# Whether a field of the data is worth reading.
Keeps = Callable[[str], bool]


@dataclass(frozen=True)
class File(ABC):
    """Can be pickled, and read from another machine."""

    name: str
    size: int

    @abstractmethod
    def read(self, start: int, end: int) -> bytes: ...

    @abstractmethod
    def on_disk(self) -> AbstractContextManager[Path]:
        """The file itself, or else a copy."""

    @property
    def is_local(self) -> bool:
        return False


class Times(NamedTuple):
    """What a file says of a field of times."""

    first: int
    last: int
    has_zone: bool
    is_complete: bool


@dataclass(frozen=True)
class Part:
    """A whole file, unless a subclass knows how to read some of it."""

    file: File
    # About how many bytes it takes once it is decoded.
    weight: int
    # The same for parts that surely have the same fields of the same types; None if not known.
    form: Hashable = None
    times: Mapping[str, Times] = field(default_factory=dict)

    def records(self, options: InputOptions, keeps: Keeps | None = None) -> Records:
        """It may leave out the fields that are not kept."""
        with self.file.on_disk() as path:
            return decode(path, options, self.file.name)


def runs_up_to(weights: Sequence[int], most: int) -> Iterator[range]:
    """Neighbours that together weigh at most so much, or one that weighs more."""
    start = total = 0
    for number, weight in enumerate(weights):
        if total and total + weight > most:
            yield range(start, number)
            start, total = number, 0
        total += weight
    if weights:
        yield range(start, len(weights))
