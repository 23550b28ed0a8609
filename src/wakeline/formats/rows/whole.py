"""What a source says as a whole, for a piece of it whose values can be read in two ways.

No other piece asks, so a clean source is not read for this. Each answer is found once a process.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial, reduce
from threading import RLock
from typing import Any, TypeVar
from uuid import UUID, uuid4

import polars as pl

from wakeline.core.errors import ConfigError
from wakeline.core.schema import KeyFields
from wakeline.formats.decoders.parts import File, FilePart, split
from wakeline.formats.records import Records
from wakeline.formats.rows.batch import Batch
from wakeline.formats.rows.fields import Fields
from wakeline.formats.rows.layout import Layout, Longitudes
from wakeline.formats.rows.positions import count_longitudes, field_crs, points
from wakeline.formats.rows.shapes import shapes
from wakeline.formats.rows.times.deriving import AmbiguousDateError
from wakeline.formats.rows.values import SAMPLE_SIZE, to_text
from wakeline.plugin.inputs import InputOptions

T = TypeVar("T")

_ROWS_TRIED = 20 * SAMPLE_SIZE


@lru_cache(maxsize=32)
def _memory(source: UUID) -> tuple[RLock, dict[Hashable, Any], set[str]]:
    """Not in the source itself, of which each task on a cluster gets a new copy."""
    return RLock(), {}, set()


@dataclass(frozen=True)
class WholeSource:
    # Not their parts, which would make each task on a cluster as large as the list of all tasks.
    files: Sequence[File]
    options: InputOptions
    # What a part may weigh.
    most: int
    _id: UUID = field(default_factory=uuid4)

    @property
    def parts(self) -> list[FilePart]:
        options, most = self.options, self.most
        return self._once("parts", lambda: [p for f in self.files for p in split(f, options, most)])

    @property
    def said(self) -> set[str]:
        """The topics that one piece or another has logged."""
        return _memory(self._id)[2]

    def may_have_commas(self) -> bool:
        return self._once("commas", lambda: any(part.may_have_commas() for part in self.parts))

    def samples(self) -> Mapping[str, pl.Series]:
        return self._once("samples", self._samples)

    def untyped(self) -> set[str]:
        return self._once("counts", self._counts)[2]

    def longitudes(self, layout: Layout, own: Longitudes) -> Longitudes:
        def count() -> Longitudes:
            found = (self._longitudes(batch, layout.keys) for batch in self._batches())
            return reduce(Longitudes.joined, found)

        keys = layout.keys
        return self._once(("longitudes", keys.x, keys.y, keys.geometry), count)

    def confirm(self, layout: Layout, error: ConfigError) -> None:
        for each in self._once(layout.keys, partial(self._complaints, layout.keys)):
            if _is_about_times(each) == _is_about_times(error):
                raise each

    def _once(self, question: Hashable, find: Callable[[], T]) -> T:
        lock, answers, _ = _memory(self._id)
        with lock:
            if question not in answers:
                answers[question] = find()
            answer: T = answers[question]
            return answer

    def _batches(self) -> Iterator[Batch]:
        return (Batch([part.records(self.options)], self.options) for part in self.parts)

    def _counts(self) -> tuple[int, Counter[str], set[str]]:
        """The rows, the values of each field, and the fields that have no type."""
        rows, values, untyped = 0, Counter[str](), set[str]()
        for batch in self._batches():
            rows += batch.height
            values.update({name: column.count() for name, column in batch.columns.items()})
            untyped.update(batch.untyped)
        return rows, values, untyped

    def _samples(self) -> dict[str, pl.Series]:
        """The very values that `sample_of` would take, were the source loaded whole."""
        totals, before = self._once("counts", self._counts)[1], Counter[str]()
        found = defaultdict[str, list[str]](list)
        for batch in self._batches():
            for name, column in batch.columns.items():
                step = totals[name] // SAMPLE_SIZE + 1
                values = column.drop_nulls().gather_every(step, -before[name] % step)
                found[name].extend(to_text(values))
                before[name] += column.count()
        return {name: pl.Series(name, values, pl.String) for name, values in found.items()}

    def _longitudes(self, batch: Batch, keys: KeyFields) -> Longitudes:
        trial = _Trial(self)
        fields = trial.fields(batch, keys)
        # Of several files, one may lack the fields.
        with suppress(ConfigError):
            if keys.x:
                return count_longitudes(*_position(fields))
            shapes(batch, fields.layout)
        return trial.counted

    def _complaints(self, keys: KeyFields) -> list[ConfigError]:
        """Those that rows from all over the source give."""
        step, before = self._once("counts", self._counts)[0] // _ROWS_TRIED + 1, 0
        some: list[Records] = []
        for records in (part.records(self.options) for part in self.parts):
            some.append(replace(records, frame=records.frame.gather_every(step, -before % step)))
            before += records.frame.height
        trial, batch = _Trial(self), Batch(some, self.options)
        fields = trial.fields(batch, keys)
        # The one date that tells day from month may not be among these rows.
        with suppress(AmbiguousDateError):
            if keys.time:
                fields.times.read(keys.time)
        if keys.x:
            x, y = _position(fields)
            points(x, y, field_crs(batch, fields.layout), fields.layout)
        elif keys.geometry or fields.layout.uses_own_geometry:
            shapes(batch, fields.layout)
        return trial.complaints


def _is_about_times(error: ConfigError) -> bool:
    return "time_format" in error.key


def _position(fields: Fields) -> tuple[pl.Series, pl.Series]:
    for name in filter(None, (fields.layout.keys.x, fields.layout.keys.y)):
        fields.find_mark(name)
    x, y = fields.position.values()
    return x, y


class _Trial:
    """Stands in for the whole while that is being read, and notes what it is asked."""

    def __init__(self, whole: WholeSource) -> None:
        self.may_have_commas, self.samples = whole.may_have_commas, whole.samples
        self.untyped, self._options = whole.untyped, whole.options
        self.counted = Longitudes()
        self.complaints: list[ConfigError] = []

    def fields(self, batch: Batch, keys: KeyFields) -> Fields:
        layout = Layout(self._options, keys, False, batch.has_geometry, whole=self, is_trial=True)
        return Fields(batch, layout)

    def longitudes(self, layout: Layout, own: Longitudes) -> Longitudes:
        self.counted = self.counted.joined(own)
        return own

    def confirm(self, layout: Layout, error: ConfigError) -> None:
        self.complaints.append(error)
