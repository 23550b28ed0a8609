"""Giving each field of a batch its type.

A feed's derived types grow with its values: from int to float, and from any type to text.
"""

import logging
from dataclasses import replace
from functools import cached_property

import polars as pl

from wakeline.core.errors import ConfigError
from wakeline.core.frames import nulls
from wakeline.core.schema import type_name
from wakeline.core.units import DAY
from wakeline.formats.records import JSON_FORMATS
from wakeline.formats.rows.batch import Batch
from wakeline.formats.rows.degrees import Axis, read_pair
from wakeline.formats.rows.layout import NO_TYPE, Layout
from wakeline.formats.rows.times.deriving import (
    AmbiguousDateError,
    day_comes_first,
    derive_format,
    is_plain_iso,
    looks_like_excel,
    looks_like_times,
)
from wakeline.formats.rows.times.patterns import EXCEL, ISO, is_day_first, shown
from wakeline.formats.rows.times.reading import TimeReader, joined
from wakeline.formats.rows.times.repeated_hour import by_order, by_receipt, second_readings
from wakeline.formats.rows.values import (
    TYPES,
    convert,
    could_be_grouped,
    decimal_mark,
    ends,
    from_text,
    has_other_types,
    is_blank,
    is_marker,
    is_truth,
    lost,
    null_where,
    sample_of,
    to_floats,
    to_text,
    unfit_for_float,
    widened,
    with_plain_numbers,
    written,
)
from wakeline.formats.rows.wide import plainly_typed

log = logging.getLogger(__name__)


Names = tuple[str, ...]

_DAY_AND_MONTH = r"^\d\d?[-/.]\d\d?[-/.]"


class TimeFields:
    def __init__(self, batch: Batch, layout: Layout, received: int | None) -> None:
        self._batch = batch
        self._layout = layout
        self._received = received
        self._read: dict[Names, pl.Series] = {}

    def read(self, names: Names) -> pl.Series:
        """The instants in a field, or in several that hold the parts of one time."""
        if names not in self._read:
            values = self._values(names)
            times = self._instants(values, self._reader(names, values))
            is_strict = self._layout.time_format and names == self._layout.keys.time
            if is_strict and times.null_count() == len(times):
                self._check_format(values)
            elif is_strict:
                self._check_unit(values, times)
            elif names == self._layout.keys.time and times.has_nulls():
                self._check_order(names[0], values, times)
            self._read[names] = times
        return self._read[names]

    def read_iso(self, name: str) -> pl.Series:
        values = self._batch.column(name)
        try:
            pattern = derive_format(values) or ISO
        except ConfigError:
            pattern = ISO
        return self._instants(values, TimeReader(pattern, self._layout.options.time_zone))

    def reasons(self, names: Names, unread: pl.Series) -> pl.Series:
        """For each row that has no time, why not."""
        rows = unread.arg_true()
        values = self._values(names).gather(rows)
        reader = self._reader(names, values, derive=False)
        label = "', '".join(names)
        text = pl.lit(to_text(values)).str.strip_chars().str.head(60)
        why = "is not a time."
        has_order = not reader.lenient or is_day_first(reader.format) is not None
        if has_order:
            why = f"is not a time like {self._layout.options.time_format or shown(reader.format)}."
        # A `time_format` would turn away the times that are written otherwise.
        is_mixed = values.name in self._layout.time_formats
        advice = "Write it as the other times are." if is_mixed else "Set `time_format`."
        reason = (
            pl.when(text.fill_null("") == "")
            .then(pl.lit(f"The time is missing: '{label}' has no value."))
            .when(replace(reader, zone="UTC").read(values).is_not_null())
            .then("'" + text + f"' in '{label}' is skipped by the clock change in {reader.zone}.")
            .when(text.str.contains(_DAY_AND_MONTH) & (not has_order))
            .then("'" + text + f"' in '{label}' may have day or month first. {advice}")
            .otherwise("'" + text + f"' in '{label}' {why}")
        )
        reasons = pl.Series(dtype=pl.String).extend_constant(None, len(unread))
        return reasons.scatter(rows, pl.select(reason).to_series())

    def _values(self, names: Names) -> pl.Series:
        parts = [self._batch.column(name) for name in names]
        return joined(parts, has_format=bool(self._layout.time_format)).alias(" ".join(names))

    def _reader(self, names: Names, values: pl.Series, *, derive: bool = True) -> TimeReader:
        layout, zone = self._layout, self._layout.options.time_zone
        if layout.time_format:
            return TimeReader(layout.time_format, zone, lenient=names != layout.keys.time)
        if derive and values.name not in layout.time_formats:
            self._derive(values, is_key=names == layout.keys.time)
        return TimeReader(layout.time_formats.get(values.name, ISO), zone)

    def _derive(self, values: pl.Series, *, is_key: bool) -> None:
        layout = self._layout
        try:
            pattern = derive_format(values, counters=not layout.live)
        except ConfigError as error:
            if not is_key and self._key_format() == EXCEL:
                layout.time_formats[values.name] = EXCEL
            elif (
                not is_key
                and isinstance(error, AmbiguousDateError)
                and (known := self._key_order())
            ):
                layout.time_formats[values.name] = known
            elif isinstance(error, AmbiguousDateError):
                layout.complain(error)
            # One bad value in a message is a bad row, not a bad setting.
            elif is_key and not layout.live:
                layout.complain_of_most(error)
            return
        if pattern:
            layout.time_formats[values.name] = pattern

    def _key_order(self) -> str | None:
        """The key time's format, if it shows whether day or month comes first."""
        return None if is_day_first(pattern := self._key_format()) is None else pattern

    def _key_format(self) -> str:
        if names := self._layout.keys.time:
            self.read(names)
        return self._layout.time_formats.get(" ".join(names), ISO)

    def _check_format(self, values: pl.Series) -> None:
        if not self._layout.live and len(sample := written(to_text(sample_of(values)))):
            setting, hint = self._layout.options.time_format, f"They look like '{sample[0]}'."
            message = f"'{setting}' reads none of the times in '{values.name}'."
            self._layout.complain_of_most(ConfigError(message, "time_format", hint=hint))

    def _check_order(self, name: str, values: pl.Series, times: pl.Series) -> None:
        """A piece may have dates in another order than the one from which the format came."""
        whole, pattern = self._layout.whole, self._layout.time_formats.get(values.name, ISO)
        if not whole or (day_first := is_day_first(pattern)) is None:
            return
        if day_comes_first(to_text(values.filter(times.is_null()))) == (not day_first):
            # It raises if the source shows both orders.
            derive_format(whole.samples().get(name, values))

    def _check_unit(self, values: pl.Series, times: pl.Series) -> None:
        """Any number is some time about 1970, if it is read in too small a unit."""
        setting = self._layout.time_format or ""
        is_early = setting.startswith("epoch_") and 0 < ends(times.to_physical())[1] < 365 * DAY
        if is_early and (looks_like_times(values) or looks_like_excel(values)):
            message = f"With `time_format: {setting}`, the times in '{values.name}' are in 1970."
            self._layout.say_once(logging.WARNING, "1970", f"{message} Try without it.")

    def _instants(self, values: pl.Series, reader: TimeReader) -> pl.Series:
        first = reader.read(values).alias(values.name)
        second = second_readings(values, first, reader)
        if second is None:
            return first
        clue = "the order of the rows" if self._received is None else "the time of receipt"
        self._layout.say_once(
            logging.WARNING,
            f"clock change {values.name}",
            f"'{values.name}' has times in the hour that {reader.zone} has twice when its clocks "
            f"go back. They are placed by {clue}.",
        )
        if self._received is not None:
            return by_receipt(first, second, self._received).alias(values.name)
        track = [self._batch.column(name) for name in self._layout.keys.track]
        return by_order(first, second, pl.DataFrame(track).to_struct() if track else None)


# A number that has a comma, or points between its thousands.
_MARKED = r"^\s*[-+\u{2212}]?\d[\d\s.'\u{2019}]*(,\d[\d.,eE+-]*|\.\d{3}\.\d{3})\s*$"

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
        # Of a piece: whether each field is in doubt, and those that proved to be plain numbers.
        self._doubts: dict[str, bool] = {}
        self._numbers: dict[str, pl.Series] = {}

    def as_type(self, name: str, kind: str) -> pl.Series:
        """A field as a settled type. A value that does not fit is null, and set aside."""
        if kind == NO_TYPE:
            return self._untyped(name)
        if name not in self.batch.columns and kind != "time":
            return nulls(name, TYPES[kind], self.batch.height)
        raw = self.batch.column(name)
        if kind == "time":
            column = self.times.read((name,))
        elif kind == "float" and self._is_coordinate(name):
            column = self.position[name]
        else:
            column = self.converted(name, kind)
        may_widen = self.layout.live and name not in self._required
        if may_widen and kind == "text" and name in self.layout.mixed and self.is_written(raw):
            column = with_plain_numbers(column, self.mark(name), column.is_not_null())
        elif may_widen and kind in ("int", "float"):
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

    def converted(self, name: str, kind: str) -> pl.Series:
        numbers = self._numbers.get(name)
        if numbers is not None and numbers.dtype == TYPES[kind] and self.mark(name) != ",":
            return convert(numbers, kind)
        return convert(self.batch.column(name), kind, self.mark(name))

    @cached_property
    def position(self) -> dict[str, pl.Series]:
        """The fields x and y as numbers. How one is written may show only in the other."""
        batch, layout = self.batch, self.layout
        names = [name for name in (layout.keys.x, layout.keys.y) if name]
        columns = batch.columns | {name: batch.column(name) for name in names}
        x, y = (Axis(name, self.mark(name)) for name in names)
        pair = read_pair(columns, x, y, layout.options.degrees, is_logged=batch.is_logged)
        if pair.is_swapped:
            message = f"'{x.name}' has latitudes, such as {columns[x.name].drop_nulls()[0]:.60}."
            layout.complain_of_most(ConfigError(message, "x", hint="`x` is the longitude."))
        if pair.is_padded and not layout.options.crs:
            message = f"'{x.name}' and '{y.name}' are padded as degrees with minutes are."
            hint = "If 0030.0 is 0°30', set `degrees: ddmm`. If it is 30°, set `degrees: 0-360`."
            layout.complain_of_most(ConfigError(message, "degrees", hint=hint))
            if layout.live:
                return {name: pair.x.clear(batch.height).alias(name) for name in names}
        return {x.name: pair.x, y.name: pair.y}

    def _untyped(self, name: str) -> pl.Series:
        raw = self.batch.column(name)
        if raw.dtype == pl.String and (is_error := is_marker(raw) & ~is_blank(raw)).any():
            reasons = "'" + raw + f"' in '{name}' is a spreadsheet's error."
            self.batch.set_aside(is_error.fill_null(False), reasons, dropped=False)
        return pl.Series(name, dtype=pl.Null).extend_constant(None, self.batch.height)

    def _is_quoted(self, raw: pl.Series) -> bool:
        """Text in a format that has numbers, where `1.10` may be a version and not 1.1."""
        return raw.dtype == pl.String and self.has_types and not self.layout.options.decimal

    def is_written(self, raw: pl.Series) -> bool:
        """Whether its numbers are text as people write it, with a decimal mark of their choice."""
        is_untyped = raw.dtype == pl.String and raw.name in self.batch.untyped
        return is_untyped and not self._is_quoted(raw)

    def derived(self, name: str) -> pl.Series:
        """A field as the type that fits all its values."""
        if name in self.plain:
            return self.plain[name]
        return self.keeping_errors(name, self._derived(name))

    @cached_property
    def plain(self) -> dict[str, pl.Series]:
        """Of a wide source, the fields whose type leaves no doubt."""
        batch = self.batch
        texts = [
            column
            for name, column in batch.columns.items()
            if name in batch.untyped and column.dtype == pl.String and self.mark(name) != ","
        ]
        if whole := self.layout.whole:
            return plainly_typed(texts, whole.may_have_commas)
        return {} if self.layout.live else plainly_typed(texts, lambda: self._common_mark == ",")

    def keeping_errors(self, name: str, column: pl.Series) -> pl.Series:
        """A source's field that has its type. Rows that had a spreadsheet's error are set aside."""
        raw, kind = self.batch.column(name), type_name(column.dtype)
        is_typed = raw.dtype == pl.String and kind in _IN_WORDS and not self.layout.live
        if is_typed and (misfits := lost(raw, column)) is not None:
            self._keep_misfits(raw, misfits, kind)
        if kind == "text" and not self.layout.live and self.is_written(raw):
            return self._among_words(raw)
        return column

    def _among_words(self, text: pl.Series) -> pl.Series:
        """A word in one row must not change what the numbers in the others are."""
        name, sample = text.name, self._sample(text.name)
        if not sample.str.contains(r"^\s*[-+\u{2212}]?\d").any():
            return text
        sample = written(sample)
        mark = self.mark(name) or decimal_mark([sample])
        codes, numbers = unfit_for_float(sample), to_floats(sample, mark).count()
        if numbers * 2 < len(sample) or (codes is not None and codes.any()):
            # It is text in its own right. Only numbers that would be misread are touched.
            if not (numbers and mark and sample.str.contains(r"^[-+]?[\d.]+,[\d.]+$").any()):
                return text
            is_unclear = text.str.contains(r"^\s*[-+]?\d+[.,]\d{3}([.,]\d+)*\s*$")
            return with_plain_numbers(text, mark, is_unclear)
        odd = (to_floats(text, mark).is_null() & ~is_marker(text)).arg_true()
        plain = with_plain_numbers(text, mark, text.is_not_null())
        if len(odd) and has_other_types(plain):
            more = f", nor are {len(odd) - 1:,} more" if len(odd) > 1 else ""
            self.layout.say_once(
                logging.WARNING,
                f"odd {name}",
                f"{self.batch.places(odd.head(1))[0]}: '{text[odd[0]]:.60}' in '{name}' is not a"
                f" number{more}, so the field is text.",
            )
        return plain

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
        if self.layout.whole and not self._is_in_doubt(name):
            return
        values = sample = self._sample(name)
        in_degrees = self._is_in_degrees(name)
        if in_degrees and not sample.cast(pl.Float64, strict=False).has_nulls():
            return
        sample = written(sample)
        unclear = could_be_grouped(sample)
        has_commas = sample.str.contains(",", literal=True).any()
        if not (has_commas or unclear.any()) or to_floats(sample, ",").null_count() * 2 > len(
            sample
        ):
            return
        own = decimal_mark([values])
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

    def _sample(self, name: str) -> pl.Series:
        if (whole := self.layout.whole) and self._is_in_doubt(name):
            return whole.samples().get(name, sample_of(self.batch.column(name)))
        return sample_of(self.batch.column(name))

    def _is_in_doubt(self, name: str) -> bool:
        """Whether a piece has numbers on which the rest of its source has a say."""
        if name not in self._doubts:
            self._doubts[name] = self._has_doubtful_numbers(name)
        return self._doubts[name]

    def _has_doubtful_numbers(self, name: str) -> bool:
        raw, whole = self.batch.column(name), self.layout.whole
        sample = sample_of(raw)
        if sample.str.contains(_MARKED).any():
            return True
        if self._is_in_degrees(name) or not sample.cast(pl.Float64, strict=False).count():
            return False
        # The cast that finds the odd values is kept, so a clean field is still read only once.
        has_points = sample.str.contains(".", literal=True).any()
        numbers = raw.cast(pl.Float64 if has_points else pl.Int64, strict=False)
        if (failed := lost(raw, numbers)) is None:
            self._numbers[name] = numbers
        else:
            odd = raw.filter(failed)
            if odd.str.contains(_MARKED).any():
                return True
            sample = sample if has_points else odd
        is_unclear = could_be_grouped(sample).any() and decimal_mark([sample]) != "."
        return bool(is_unclear and whole and whole.may_have_commas())

    def _is_in_degrees(self, name: str) -> bool:
        return self._is_coordinate(name) and self.layout.options.crs is None

    @cached_property
    def _common_mark(self) -> str | None:
        if whole := self.layout.whole:
            return decimal_mark([s for n, s in whole.samples().items() if n in whole.untyped()])
        columns = self.batch.columns
        return decimal_mark([sample_of(columns[n]) for n in self.batch.untyped if n in columns])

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


def widen(fields: Fields) -> dict[str, pl.Series]:
    """Widen each field by one step, for the first kept row that has outgrown it.

    Gives the values to read again, by field. Rows before that one stay as they would be in a batch
    of their own.
    """
    batch, layout, again = fields.batch, fields.layout, {}
    for name, (misfits, typed) in fields.outgrown.items():
        kept = batch.kept(misfits.to_frame("misfit").with_row_index()).filter("misfit")
        if kept.is_empty():
            continue
        raw, first, before = batch.columns[name], kept["index"][0], layout.types[name]
        if before == "int" and _are_floats(raw.slice(first, 1), fields.mark(name)):
            layout.types[name], again[name] = "float", raw
        else:
            text = to_text(raw)
            log.warning("'%s' has become text, so as to hold %.60r.", name, text[first])
            earlier = null_where(text, is_blank(text))
            # With a decimal comma, the 1.234 that was read would be read again as 1234.
            if not (fields.is_written(raw) and fields.mark(name) == ","):
                earlier = to_text(typed).zip_with(typed.is_not_null(), earlier)
            layout.types[name], again[name] = "text", pl.concat([earlier[:first], text[first:]])
            layout.mixed |= {name} if before != "time" else set()
        layout.derived.add(name)
    return again


def note_mixed(fields: Fields) -> bool:
    """Note the fields of text that have been sent numbers or truth values. Whether any are new."""
    batch, layout = fields.batch, fields.layout

    def has_others(raw: pl.Series) -> bool:
        if raw.dtype == pl.String:
            return raw.name in batch.untyped and fields.has_types and raw.count() > 0
        return (raw.dtype.is_numeric() or raw.dtype == pl.Boolean) and raw.count() > 0

    texts = (name for name in batch.columns if layout.types.get(name) == "text")
    found = {name for name in texts if name not in layout.mixed and has_others(batch.columns[name])}
    if found := found and found - layout.required_types().keys():
        layout.mixed |= found
        layout.derived |= found
    return bool(found)


def _are_floats(values: pl.Series, mark: str | None) -> bool:
    codes = unfit_for_float(values)
    return not (convert(values, "float", mark).has_nulls() or (codes is not None and codes.any()))
