"""A layer's fields as a client sees them, with the keys that GIS clients need as fields."""

from collections.abc import Iterable
from typing import NamedTuple

import polars as pl

from wakeline.core.columns import END_TIME, INSTANT, TIME, TRACK
from wakeline.core.errors import NoSuchFieldError, suggest
from wakeline.core.schema import Schema
from wakeline.formats.encoders.fields import distinct_names, free_name
from wakeline.store.layers import NUMBER


class Field(NamedTuple):
    name: str
    column: str
    # Of the values as they are shown. A hidden time is stored as a number.
    kind: pl.DataType

    def values(self, rows: pl.DataFrame) -> pl.Series:
        values = rows[self.column]
        return values.cast(INSTANT) if self.kind == INSTANT else values


class Fields:
    """Names are unique whatever their case. The user's fields keep theirs, and ours give way."""

    def __init__(self, schema: Schema) -> None:
        own, self.derived = schema.fields, schema.derived
        names = distinct_names(own)
        self._by_name = {
            names[column].lower(): Field(names[column], column, kind)
            for column, kind in own.items()
        }
        self.object_id = self._add("OBJECTID", NUMBER, pl.Int64())
        self.start = self.end = self.track = None
        if TIME in schema.columns:
            self.start = self._only(schema.keys.time, INSTANT) or self._add("time", TIME, INSTANT)
        if END_TIME in schema.columns:
            given = self._only(schema.keys.end_time, INSTANT)
            self.end = given or self._add("end_time", END_TIME, INSTANT)
        # A track's id stays hidden where a step dropped its fields, perhaps to keep it private.
        parts = schema.keys.track
        if TRACK in schema.columns and parts and set(parts) <= set(own):
            self.track = self._only(parts) or self._add("track_id", TRACK, pl.String())
        self.all = sorted(self._by_name.values(), key=lambda each: each is not self.object_id)

    def named(self, name: str) -> Field:
        if found := self._by_name.get(name.lower()):
            return found
        raise NoSuchFieldError(name[:100], suggest(name[:100], (each.name for each in self.all)))

    def chosen(self, names: Iterable[str]) -> list[Field]:
        """Each once. `*` is all of them."""
        found = (self.all if name == "*" else [self.named(name)] for name in dict.fromkeys(names))
        return list(dict.fromkeys(each for some in found for each in some))

    def _only(self, columns: tuple[str, ...], kind: pl.DataType | None = None) -> Field | None:
        """The one field that a key was made from."""
        matching = (each for each in self._by_name.values() if (each.column,) == columns)
        return next((each for each in matching if kind is None or each.kind == kind), None)

    def _add(self, wanted: str, column: str, kind: pl.DataType) -> Field:
        name = wanted + free_name(wanted.lower(), self._by_name)[len(wanted) :]
        added = self._by_name[name.lower()] = Field(name, column, kind)
        return added
