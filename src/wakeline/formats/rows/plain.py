"""The rows of a settled feed straight from Python values, where those need no judging.

The general reader makes hundreds of calls to Polars, whatever the number of rows. Here a value is
either plainly of its field's type, or all are left to that reader, which this one must never differ
from. So nothing is rejected here, and nothing learnt.
"""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from itertools import repeat
from operator import floordiv, sub
from types import NoneType
from typing import Any

import numpy as np
import polars as pl

from wakeline.core.columns import INSTANT, RECEIVED, TIME, TRACK, X, Y, Z
from wakeline.core.frames import frame_of, null_where, nulls, repeated, series_of
from wakeline.core.schema import Schema
from wakeline.formats.records import MOST_FEED_FIELDS
from wakeline.formats.rows.degrees import Axis, completes_position, fields_after, read_pair
from wakeline.formats.rows.layout import NO_TYPE, Layout, attached_fields
from wakeline.formats.rows.times.patterns import ISO
from wakeline.formats.rows.times.reading import TimeReader
from wakeline.formats.rows.times.repeated_hour import second_readings
from wakeline.formats.rows.values import LONGEST_WHOLE, TYPES, to_text
from wakeline.plugin.receiving import ReceivingFeed

Values = list[Any]


class NotPlainError(Exception):
    """It takes the general reader to say what some value means."""


def require(is_plain: object) -> None:
    if not is_plain:
        raise NotPlainError


def _each(pattern: str) -> re.Pattern[str]:
    return re.compile(f"(?:(?:{pattern})\n)*+", re.ASCII)


def _all_match(each: re.Pattern[str], texts: Sequence[str]) -> bool:
    lines = "\n".join(texts) + "\n"
    return bool(each.fullmatch(lines)) and lines.count("\n") == len(texts)


_WHOLE = r"-?(?:0|[1-9]\d{0,14})"
# By type: how programs write it, and what reads that.
_WRITTEN: Mapping[str, tuple[re.Pattern[str], Any]] = {
    "int": (_each(_WHOLE), int),
    "float": (_each(rf"{_WHOLE}(?:\.\d+)?"), float),
    "bool": (_each("true|false"), "true".__eq__),
}
_KINDS: Mapping[str, set[type]] = {
    "int": {int},
    "float": {int, float},
    "bool": {bool},
    "text": {str},
}
_RFC_3339 = _each(
    r"2\d{3}-\d\d-\d\d[T ][0-2]\d:\d\d:\d\d(?:\.\d{1,9})?(?:Z|[+-][01]\d:[0-5]\d)",
)
_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_ARRAYS = {"int": np.int64, "float": np.float64, "bool": np.bool_}
_NO_FIX = {False, "false", "0"}
_PROBE = 1.5


class PlainReader:
    """For as long as the layout stays as it is. Raises NotPlainError if that rules it out."""

    def __init__(self, layout: Layout, schema: Schema) -> None:
        options, keys = layout.options, layout.keys
        require(not (layout.is_tentative or layout.is_young or layout.decimals))
        require(not (options.crs or options.radius or options.decimal))
        require(not (keys.id or keys.end_time or keys.geometry or layout.has_geometry))
        require(len(keys.track) == 1 and len(keys.time) <= 1)
        require(not any(map(completes_position, layout.types)))
        self._layout, self._schema = layout, schema
        self._track, self._x, self._y = keys.track[0], keys.x or "", keys.y or ""
        kinds = {self._track: "text", self._x: "float", self._y: "float"}
        kinds |= dict.fromkeys(keys.time, "time") | ({keys.z: "float"} if keys.z else {})
        require(kinds.items() <= layout.types.items())
        # Their names or the settings may say that they are something other than degrees.
        probe = {name: pl.Series(name, [_PROBE]) for name in (self._x, self._y)}
        pair = read_pair(probe, Axis(self._x), Axis(self._y), options.degrees)
        require(pair.x[0] == pair.y[0] == _PROBE)
        self._has_fix = (options.has_fix or "") if isinstance(options, ReceivingFeed) else ""
        self._attached = set(attached_fields(options))
        self._copies = {TRACK: self._track, X: self._x, Y: self._y, Z: keys.z}
        # By the name that a field is sent with, its own; None for one that is dropped.
        self._names: dict[str, str | None] = {name: name for name in layout.types}
        for name in options.fields:
            self._names.pop(name, None)
            self._names.pop(options.name_of(name), None)
        for name, setting in options.fields.items():
            if setting.type == "drop":
                self._names[name] = None
            elif options.name_of(name) in layout.types and not (setting.missing or setting.trim):
                self._names[name] = options.name_of(name)

    def read(
        self, sent: Mapping[str, Values], is_untyped: bool, received: int, latest: int
    ) -> pl.DataFrame:
        """Rows in the schema, with RECEIVED. Raises NotPlainError, as for a time past `latest`."""
        layout, fields = self._layout, self._own(sent)
        height = len(fields.get(self._track, ()))
        require(height and self._x in fields and self._y in fields)
        for name in fields_after(fields, self._x, self._y)[1:]:
            require(not any(type(v) is str and v[:1] in "nNsS" for v in fields[name]))
        fields[self._track] = _ids(fields[self._track])
        columns = {}
        for name, kind in layout.types.items():
            values = fields.get(name) or [None] * height
            columns[name] = self._column(name, kind, values, is_untyped)
        columns[RECEIVED] = repeated(RECEIVED, received, height)
        time = columns[layout.keys.time[0] if layout.keys.time else RECEIVED]
        require(not time.has_nulls())
        columns[TIME] = time.cast(pl.Int64).alias(TIME)
        require(max(columns[TIME].to_list()) <= latest)
        self._place(columns, fields.get(self._has_fix, ()))
        columns |= {to: columns[name].alias(to) for to, name in self._copies.items() if name}
        return frame_of([columns[name] for name in (*self._schema.columns, RECEIVED)])

    def _place(self, columns: dict[str, pl.Series], fixes: Sequence[Any]) -> None:
        """Takes the position from rows that have no fix. It comes last, as it notes the others'."""
        x, y = columns[self._x], columns[self._y]
        xs, ys = x.to_list(), y.to_list()
        require(set(fixes) <= {*_NO_FIX, True, "true", "1", None})
        # To the general reader -0.0 is no 0, though Python finds them equal.
        require(float not in map(type, fixes))
        if not _NO_FIX.isdisjoint(fixes):
            xs = [None if fix in _NO_FIX else each for each, fix in zip(xs, fixes, strict=True)]
        east, north = ([each for each in axis if each is not None] for axis in (xs, ys))
        require(east and north and max(map(abs, east)) <= 180 and max(map(abs, north)) <= 90)
        self._layout.longitudes.note(len(east), min(east), max(east))
        if len(east) + len(north) < 2 * len(xs) or (0, 0) in zip(xs, ys, strict=True):
            lacks = np.array([None in p or p == (0, 0) for p in zip(xs, ys, strict=True)])
            columns |= {each.name: null_where(each, lacks) for each in (x, y)}

    def _own(self, sent: Mapping[str, Values]) -> dict[str, Values]:
        require(len(sent) + len(self._layout.types) <= MOST_FEED_FIELDS)
        fields = {}
        for name, values in sent.items():
            if name not in self._names:
                # A field that has never had a value is not yet one of the feed's.
                require(values.count(None) == len(values) and name not in self._layout.types)
                require(name.isidentifier() and not completes_position(name))
                fields[name] = values
            elif own := self._names[name]:
                require(own not in fields)
                fields[own] = values
        return fields

    def _column(self, name: str, kind: str, values: Values, is_untyped: bool) -> pl.Series:
        kinds = set(map(type, values))
        given = [each for each in values if each is not None] if NoneType in kinds else values
        if not given:
            return nulls(name, pl.Null() if kind == NO_TYPE else TYPES[kind], len(values))
        kinds.discard(NoneType)
        if kind == "time":
            return self._times(name, values, kinds)
        if kind == "text" and kinds <= _KINDS["float"] and name in self._layout.mixed:
            # One odd value has made it text, and all the others are still numbers.
            require(not is_untyped and max(map(abs, given)) <= LONGEST_WHOLE)
            dtype = pl.Float64 if float in kinds else pl.Int64
            return to_text(pl.Series(name, values, dtype, strict=False))
        if is_untyped and kind in _WRITTEN and name not in self._attached:
            look, read = _WRITTEN[kind]
            require(_all_match(look, given))
            values = [each and read(each) for each in values]
        else:
            require(kind in _KINDS and kinds <= _KINDS[kind])
            require(not (is_untyped and name in self._layout.mixed))
            if kind in ("int", "float"):
                require(min(given) >= -LONGEST_WHOLE and max(given) <= LONGEST_WHOLE)
        if kind in _ARRAYS and len(given) == len(values):
            return series_of(name, np.array(values, _ARRAYS[kind]))
        return pl.Series(name, values, TYPES[kind], strict=False)

    def _times(self, name: str, values: Values, kinds: set[type]) -> pl.Series:
        layout = self._layout
        pattern = layout.time_format or layout.time_formats.get(name, "")
        require(pattern and (kinds == {str} or kinds <= {int, float}))
        if pattern == ISO and kinds == {str} and all(values) and _all_match(_RFC_3339, values):
            try:
                spans = list(map(sub, map(datetime.fromisoformat, values), repeat(_EPOCH)))
            except ValueError:
                raise NotPlainError from None
            micros = np.fromiter(map(floordiv, spans, repeat(_MICROSECOND)), np.int64)
            return series_of(name, micros).cast(INSTANT)
        if kinds != {str}:
            require(max(map(abs, filter(None, values)), default=0) <= LONGEST_WHOLE)
        dtype = pl.String if str in kinds else pl.Float64 if float in kinds else pl.Int64
        raw = pl.Series(name, values, dtype, strict=False)
        reader = TimeReader(pattern, layout.options.time_zone, lenient=False)
        times = reader.read(raw).alias(name)
        require(times.null_count() == raw.null_count())
        require(second_readings(raw, times, reader) is None)
        return times


def _ids(values: Values) -> Values:
    kinds = set(map(type, values))
    if kinds == {int}:
        return list(map(str, values))
    require(kinds == {str} and all(values) and values == list(map(str.strip, values)))
    # Numbers that a program or a spreadsheet has spoilt.
    lines = "\n".join(values) + "\n"
    require(".0\n" not in lines and "E+" not in lines)
    return values
