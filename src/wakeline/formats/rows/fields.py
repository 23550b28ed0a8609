"""Giving each field of a batch its type."""

import logging
from functools import cached_property

import polars as pl

from wakeline.formats.rows.batch import Batch
from wakeline.formats.rows.degrees import in_hemisphere, to_coordinates
from wakeline.formats.rows.layout import Layout
from wakeline.formats.rows.numbers import could_be_grouped, decimal_mark, to_floats
from wakeline.formats.rows.series import is_marker, lost, null_where, sample_of, written
from wakeline.formats.rows.time_fields import TimeFields
from wakeline.formats.rows.time_formats import is_plain_iso
from wakeline.formats.rows.values import convert, from_text, to_text, unfit_for_float, widened

_IN_WORDS = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "time": "a time",
}
# Programs that read these formats lose the last digits of a long number.
_JSON = {"json", "geojson", "esrijson"}


class Fields:
    def __init__(self, batch: Batch, layout: Layout, received: int | None = None) -> None:
        self.batch = batch
        self.layout = layout
        self.times = TimeFields(batch, layout, received)

    def as_type(self, name: str, kind: str) -> pl.Series:
        """A field as a settled type. A value that does not fit is null, and set aside."""
        raw = self.batch.column(name)
        is_given = name in self.layout.given_types
        if kind == "time":
            column = self.times.read((name,))
        elif kind == "float" and self._is_coordinate(name):
            angles = to_coordinates(
                raw if raw.dtype.is_numeric() else to_text(raw), self.mark(name)
            )
            axis = "x" if name == self.layout.keys.x else "y"
            column = in_hemisphere(angles, axis, self.batch.columns)
        else:
            column = convert(raw, kind, self.mark(name) if kind != "text" else None)
        if kind == "float" and self.layout.live and not is_given and not self._is_measure(name):
            codes = unfit_for_float(raw)
            column = column if codes is None else null_where(column, codes)
        if (misfits := lost(raw, column)) is not None:
            text = to_text(raw)
            blank = text.str.contains(r"(?i)^\s*(nan)?\s*$") if is_given else is_marker(text)
            reasons = "'" + text.str.head(60) + f"' in '{name}' is not {_IN_WORDS[kind]}."
            self.batch.set_aside(misfits & ~blank.fill_null(True), reasons, dropped=False)
        return column

    def derived(self, name: str) -> pl.Series:
        """A field as the type that fits all its values."""
        raw = self.batch.column(name)
        if raw.is_empty() and name in self.batch.untyped and not self.layout.live:
            # A header alone does not tell, and whatever a step takes the field for must do.
            return pl.Series(name, dtype=pl.Null)
        if raw.dtype == pl.Datetime:
            return self.as_type(name, "time")
        if raw.dtype != pl.String:
            return widened(raw, long_as_text=self.is_json or self.layout.live)
        if is_plain_iso(raw):
            times = self.times.read_iso(name)
            failed = lost(raw, times)
            return times if failed is None or is_marker(raw.filter(failed)).all() else raw
        if name not in self.batch.untyped:
            return raw
        self.find_mark(name)
        return from_text(raw, self.mark(name))

    def mark(self, name: str) -> str | None:
        return self.layout.options.decimal or self.layout.decimals.get(name)

    def find_mark(self, name: str) -> None:
        """Settle a field's decimal mark by its own values, else by those of the other fields."""
        raw = self.batch.column(name)
        if raw.dtype != pl.String or self.mark(name):
            return
        sample = sample_of(raw)
        in_degrees = self._is_coordinate(name) and self.layout.options.crs is None
        if in_degrees and not sample.cast(pl.Float64, strict=False).has_nulls():
            return
        sample = written(sample)
        unclear = could_be_grouped(sample)
        has_commas = sample.str.contains(",", literal=True).any()
        if not (has_commas or unclear.any()) or to_floats(sample, ",").null_count() * 2 > len(
            sample
        ):
            return
        own = decimal_mark([raw])
        if own is None and in_degrees:
            own = "," if has_commas else "."
        if (has_commas or own == ",") and (mark := own or self._common_mark):
            self.layout.decimals[name] = mark
        elif unclear.any() and (has_commas or (own is None and self._common_mark == ",")):
            outcome = "is not read as a number" if has_commas else "is read with a decimal point"
            self.layout.say_once(
                logging.WARNING,
                f"decimal {name}",
                f"'{sample.filter(unclear)[0]}' in '{name}' {outcome}: it may be a fraction or "
                "thousands. Set `decimal` to '.' or ','.",
            )

    @cached_property
    def _common_mark(self) -> str | None:
        columns = self.batch.columns
        return decimal_mark(columns[name] for name in self.batch.untyped if name in columns)

    @cached_property
    def is_json(self) -> bool:
        given = self.layout.options.format
        return any(part.derived.get("format", given) in _JSON for part in self.batch.parts)

    def _is_coordinate(self, name: str) -> bool:
        return name in (self.layout.keys.x, self.layout.keys.y)

    def _is_measure(self, name: str) -> bool:
        keys, radius = self.layout.keys, self.layout.radius
        return self._is_coordinate(name) or name in (keys.z, radius and radius.field)
