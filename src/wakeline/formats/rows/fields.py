"""Giving each field of a batch its type."""

import logging
from functools import cached_property

import polars as pl

from wakeline.core.schema import type_name
from wakeline.formats.records import JSON_FORMATS
from wakeline.formats.rows.batch import Batch
from wakeline.formats.rows.degrees import in_hemisphere, to_coordinates
from wakeline.formats.rows.layout import NO_TYPE, Layout
from wakeline.formats.rows.numbers import could_be_grouped, decimal_mark, to_floats
from wakeline.formats.rows.series import is_blank, is_marker, lost, null_where, sample_of, written
from wakeline.formats.rows.time_fields import TimeFields
from wakeline.formats.rows.time_formats import is_plain_iso
from wakeline.formats.rows.values import (
    TYPES,
    convert,
    from_text,
    is_truth,
    to_text,
    unfit_for_float,
    widened,
)

_IN_WORDS = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "time": "a time",
}


class Fields:
    def __init__(self, batch: Batch, layout: Layout, received: int | None = None) -> None:
        self.batch = batch
        self.layout = layout
        self.times = TimeFields(batch, layout, received)
        # By field of a feed, the rows whose values its derived type cannot hold, and the field
        # in that type.
        self.outgrown: dict[str, tuple[pl.Series, pl.Series]] = {}

    def as_type(self, name: str, kind: str) -> pl.Series:
        """A field as a settled type. A value that does not fit is null, and set aside."""
        if kind == NO_TYPE:
            return self._untyped(name)
        if name not in self.batch.columns and kind != "time":
            return pl.Series(name, dtype=TYPES[kind]).clear(self.batch.height)
        raw = self.batch.column(name)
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
        may_widen = self.layout.live and name not in self._required
        if may_widen and kind in ("int", "float"):
            codes = unfit_for_float(raw)
            column = column if codes is None else null_where(column, codes)
            if self._is_quoted(raw):
                column = null_where(column, to_text(column) != raw)
        elif may_widen and kind == "bool" and raw.dtype != pl.Boolean:
            column = null_where(column, ~is_truth(to_text(raw)))
        if (misfits := lost(raw, column)) is not None:
            if may_widen:
                # Which number `1,234` is, text would not tell either.
                text = to_text(raw)
                is_odd = ~is_marker(text)
                if kind in ("int", "float") and not self._is_quoted(raw):
                    is_odd &= ~(could_be_grouped(text) & text.str.contains(","))
                is_odd = is_odd.fill_null(False)
                self.outgrown[name] = misfits & is_odd, column
                misfits &= ~is_odd
            self._keep_misfits(raw, misfits, kind)
        return column

    def _untyped(self, name: str) -> pl.Series:
        raw = self.batch.column(name)
        if raw.dtype == pl.String and (is_error := is_marker(raw) & ~is_blank(raw)).any():
            reasons = "'" + raw + f"' in '{name}' is a spreadsheet's error."
            self.batch.set_aside(is_error.fill_null(False), reasons, dropped=False)
        return pl.Series(name, dtype=pl.Null).extend_constant(None, self.batch.height)

    def _is_quoted(self, raw: pl.Series) -> bool:
        """Text in a format that has numbers, where `1.10` may be a version and not 1.1."""
        return raw.dtype == pl.String and self.has_types and not self.layout.options.decimal

    def derived(self, name: str) -> pl.Series:
        """A field as the type that fits all its values."""
        return self.keeping_errors(name, self._derived(name))

    def keeping_errors(self, name: str, column: pl.Series) -> pl.Series:
        """A source's field that has its type. Rows that had a spreadsheet's error are set aside."""
        raw, kind = self.batch.column(name), type_name(column.dtype)
        is_typed = raw.dtype == pl.String and kind in _IN_WORDS and not self.layout.live
        if is_typed and (misfits := lost(raw, column)) is not None:
            self._keep_misfits(raw, misfits, kind)
        return column

    def _keep_misfits(self, raw: pl.Series, misfits: pl.Series, kind: str) -> None:
        text, name = to_text(raw), raw.name
        is_given = name in self.layout.given_types
        said = text.filter(misfits)
        blank = said.str.contains(r"(?i)^\s*(nan)?\s*$") if is_given else is_blank(said)
        if not (blank := blank.fill_null(True)).all():
            reasons = "'" + text.str.head(60) + f"' in '{name}' is not {_IN_WORDS[kind]}."
            which = misfits.clone().scatter(misfits.arg_true(), ~blank)
            self.batch.set_aside(which, reasons, dropped=False)

    def _derived(self, name: str) -> pl.Series:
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
        """Programs that read JSON lose the last digits of a long number."""
        given = self.layout.options.format
        return any(part.derived.get("format", given) in JSON_FORMATS for part in self.batch.parts)

    @cached_property
    def has_types(self) -> bool:
        """Whether a field is untyped only for having values of several types, as in JSON."""
        given = self.layout.options.format
        return self.is_json or not any(p.derived.get("format", given) for p in self.batch.parts)

    @cached_property
    def _required(self) -> dict[str, str]:
        return self.layout.required_types()

    def _is_coordinate(self, name: str) -> bool:
        return name in (self.layout.keys.x, self.layout.keys.y)
