"""Reads a column of times by a known format."""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from wakeline.core.columns import INSTANT
from wakeline.core.frames import rows_at
from wakeline.core.units import DAY, SECOND
from wakeline.formats.rows.times.patterns import EPOCHS, EXCEL, ISO, is_day_first, pattern_of
from wakeline.formats.rows.values import ends, lost, null_where, to_floats, to_ints, to_text

# A number whose size tells its unit.
ANY_EPOCH = "epoch"

# From the year 1000, since `%Y` also takes `18`, to the end of 9999.
_FIRST, _LAST = -30_610_224_000 * SECOND, 253_402_300_800 * SECOND - 1
# From 1973 to 2286, an epoch time in one unit is never one in another.
_EPOCH_SPAN = (10**8 * SECOND, 10**10 * SECOND)
# Only names that mean one offset everywhere: not CST, IST or BST.
_OFFSETS = {
    **dict.fromkeys(("Z", "UT", "UTC", "GMT"), "+00"),
    "EST": "-05",
    "EDT": "-04",
    "CDT": "-05",
    "MST": "-07",
    "MDT": "-06",
    "PST": "-08",
    "PDT": "-07",
    "CET": "+01",
    "CEST": "+02",
    "JST": "+09",
}
# Other ways to write a time, each with the usual one.
_SPELLINGS = {
    r"\s+": " ",
    r"(:\d\d),(\d)": "$1.$2",
    r"\b(\d\d?)h(\d\d)\b": "$1:$2",
    r"(?i)([ap])\. ?m\.": "${1}m",
    # Java and JavaScript name the zone after the offset.
    r"(Z|[+-]\d\d:?\d\d) ?[\[(][^\])]+[\])]$": "$1",
    # .NET counts from the epoch in UTC, whatever offset follows.
    r"^/Date\((\d+)([+-]\d{4})?\)/$": "$1",
}
VALUES_TRIED = 25
_MOST_SHAPES = 500
_WORTH_THREADS = 200_000
_WORTH_A_KERNEL = 50_000
# Most of what a kernel costs is loading Numba, which a feed of large messages has done already.
_CHEAPER_ONCE_LOADED = 25


@dataclass(frozen=True)
class TimeReader:
    """Reads each value by itself, so that its neighbours never change what it means."""

    format: str = ISO
    zone: str = "UTC"
    # Whether a value in another format is read too, if it can only mean one time.
    lenient: bool = True
    # Whether a wall-clock time that the zone has twice is the second of them.
    second_pass: bool = False

    def read(self, column: pl.Series) -> pl.Series:
        """Instants, with null for whatever is not a time."""
        if column.dtype == pl.Null:
            return column.cast(INSTANT)
        if column.dtype in (pl.Datetime, pl.Date):
            return self._in_utc(column)
        times = self._parse(column, self.format)
        if (failed := lost(column, times)) is None:
            return times
        text = to_text(column.filter(failed)).str.strip_chars()
        again = self._parse(text, self.format)
        if self.lenient:
            again = again.fill_null(self._parse_each_shape(text))
        return times.scatter(failed.arg_true(), again)

    def _parse_each_shape(self, text: pl.Series) -> pl.Series:
        text = respelled(text)
        times = self._parse(text, ANY_EPOCH)
        shapes = text.str.replace_all(r"\d", "9").str.replace(r"(:99\.9)9+", "$1")
        dated = shapes.filter(shapes.str.contains("9.*9.*9.*9") & (shapes.str.len_bytes() < 60))
        day_first = is_day_first(self.format)
        orders = (True, False) if day_first is None else (day_first,)
        by_patterns: dict[frozenset[str], list[str]] = {}
        for shape in dated.unique(maintain_order=True).head(_MOST_SHAPES):
            found = (pattern_of(shape, day_first=each) for each in orders)
            patterns = frozenset(filter(None, found))
            # Where the order is not known, `26/01/15` may as well begin with its year.
            if len(patterns) == 1 or any("%Y" in each for each in patterns):
                by_patterns.setdefault(patterns, []).append(shape)
        for patterns, alike in by_patterns.items():
            rows = shapes.is_in(alike).arg_true()
            read, *others = (self._parse(text.gather(rows), each) for each in patterns)
            for other in others:
                read = null_where(read.fill_null(other), (read != other).fill_null(False))
            times = times.scatter(rows, read)
        return times

    def _parse(self, column: pl.Series, format: str) -> pl.Series:
        if format == ANY_EPOCH:
            return _from_epoch(column, EPOCHS.values(), _EPOCH_SPAN)
        if format in EPOCHS:
            return _from_epoch(column, [EPOCHS[format]], (_FIRST, _LAST))
        if format == EXCEL:
            return self._in_utc(from_excel(column))
        text = to_text(column)
        if "%Z" in format and "%#z" not in format:
            # Polars would skip the name, and read the time as if it had none.
            names = text.str.extract(r"([A-Za-z]+)$").str.to_uppercase()
            offsets = names.replace_strict(_OFFSETS, default=None, return_dtype=pl.String)
            text, format = text.str.replace("[A-Za-z]+$", "") + offsets, format.replace("%Z", "%#z")
        if re.search("%-?[HI]", format) and not re.search("%-?M", format):
            text, format = text + " 00", format + " %M"
        times = self._in_utc(_strptime(text, format))
        return _within(times.cast(pl.Int64), (_FIRST, _LAST)).cast(INSTANT).alias(column.name)

    def _in_utc(self, times: pl.Series) -> pl.Series:
        kind = times.dtype
        if self.zone != "UTC" and not (isinstance(kind, pl.Datetime) and kind.time_zone):
            times = times.cast(pl.Datetime("us")).dt.replace_time_zone(
                self.zone,
                ambiguous="latest" if self.second_pass else "earliest",
                non_existent="null",
            )
        return times.cast(INSTANT)


def respelled(text: pl.Series) -> pl.Series:
    spelling = pl.lit(text)
    for look, usual in _SPELLINGS.items():
        spelling = spelling.str.replace_all(look, usual)
    return pl.select(spelling).to_series()


def joined(parts: Sequence[pl.Series], *, has_format: bool) -> pl.Series:
    """One text from a date and a time, or from year, month, day, hour, minute and second."""
    if len(parts) == 1:
        return parts[0]
    if len(parts) == 2 and parts[0].dtype == pl.Datetime:
        parts = [parts[0].dt.date(), parts[1]]
    texts = [pl.lit(to_text(part)).str.strip_chars() for part in parts]
    if len(parts) == 2 and not has_format and _has_colon(parts[0]):
        # A second field with the time of day overrules any that came with the date.
        day = texts[0].str.replace(r"(?i)[T ]\d\d?:[\d:.]+( ?[ap]m)?$", "")
        texts[0] = pl.when(texts[1].str.contains(r"^\d\d?[:h]\d")).then(day).otherwise(texts[0])
    if has_format or len(parts) == 2:
        return pl.select(pl.concat_str(texts, separator=" ")).to_series()
    texts = [text.str.replace(r"\.0+$", "") for text in texts]
    whole = pl.concat_str(texts[:3], separator="-")
    if texts[3:]:
        clock = pl.concat_str(texts[3:], separator=":").str.replace(r"^(\d+)$", "$1:00")
        whole = pl.concat_str(whole, clock, separator=" ")
    return pl.select(whole).to_series()


def _has_colon(column: pl.Series) -> bool:
    return column.dtype == pl.String and column.str.contains(":", literal=True).any()


def _strptime(text: pl.Series, pattern: str) -> pl.Series:
    if text.count() * (_CHEAPER_ONCE_LOADED if "numba" in sys.modules else 1) < _WORTH_A_KERNEL:
        return _by_polars(text, pattern)
    from wakeline.formats.padded_times import read_padded, spellings_of

    sample = rows_at(text, np.arange(0, len(text), len(text) // VALUES_TRIED + 1))
    fitting = (s for s in spellings_of(pattern) if read_padded(sample, s).count())
    if not (spelling := next(fitting, None)):
        return _by_polars(text, pattern)
    times = read_padded(text, spelling)
    if (others := lost(text, times)) is None:
        return times
    return times.scatter(others.arg_true(), _by_polars(text.filter(others), pattern))


def _by_polars(text: pl.Series, pattern: str) -> pl.Series:
    parse = pl.first().str.to_datetime(pattern, time_unit="us", strict=False)
    if len(text) < _WORTH_THREADS:
        return text.to_frame().select(parse).to_series()
    # Only the streaming engine shares one column among the cores.
    return text.to_frame().lazy().select(parse).collect(engine="streaming").to_series()


def _from_epoch(column: pl.Series, units: Iterable[float], span: tuple[int, int]) -> pl.Series:
    """Each number in the unit that puts it within the span."""
    if not column.dtype.is_numeric():
        # Whole numbers first, since a float cannot hold nanoseconds.
        text = to_text(column)
        times = _from_epoch(whole := text.cast(pl.Int64, strict=False), units, span)
        if lost(text, whole) is None:
            return times
        return times.fill_null(_from_epoch(to_floats(text), units, span))
    numbers = to_ints(column) if column.dtype.is_integer() else to_floats(column)
    low, high = ends(numbers)
    found = None
    for unit in units:
        if low * unit <= span[1] and high * unit >= span[0]:
            micros = _scaled(_within(numbers, (span[0] / unit, span[1] / unit)), unit)
            found = micros if found is None else found.fill_null(micros)
    return (numbers.clear(len(numbers)) if found is None else found).cast(INSTANT)


# Excel's number for 1 January 1970. It counts a 29 February 1900, so is a day out before 61.
_EXCEL_1970, _EXCEL_SPAN = 25_569, (61, 2_958_466)


def from_excel(column: pl.Series) -> pl.Series:
    """Wall-clock times. A day may be followed by its time of day, as a fraction or as a clock."""
    days = to_floats(column)
    if column.dtype == pl.String and lost(column, days) is not None:
        day, rest = column.str.splitn(" ", 2).struct.unnest()
        clock = TimeReader().read("1970-01-01 " + rest).to_physical() / DAY
        fraction = _within(to_floats(rest.str.replace(",", ".")), (0, 1))
        days = days.fill_null(to_floats(day).floor() + fraction.fill_null(clock))
    number = pl.first()
    seconds = (number - _EXCEL_1970) * (DAY // SECOND)
    # Saved with few decimals, 12:01:00 is some way off. It is the second that was rounded to that.
    on_second = seconds.round() / (DAY // SECOND) + _EXCEL_1970
    is_rounded = pl.any_horizontal((on_second.round(n) - number).abs() < 1e-10 for n in (5, 6, 7))
    millis = pl.when(is_rounded).then(seconds.round() * 1000).otherwise((seconds * 1000).round())
    micros = (millis * 1000).cast(pl.Int64).cast(pl.Datetime("us"))
    return _within(days, _EXCEL_SPAN).to_frame().select(micros.alias(column.name)).to_series()


def _scaled(numbers: pl.Series, unit: float) -> pl.Series:
    if numbers.dtype.is_float():
        return (numbers * unit).round().cast(pl.Int64)
    return numbers * int(unit) if unit >= 1 else numbers // round(1 / unit)


def _within(numbers: pl.Series, span: tuple[float, float]) -> pl.Series:
    low, high = ends(numbers)
    if span[0] <= low and high <= span[1]:
        return numbers
    return null_where(numbers, ~numbers.cast(pl.Float64).is_between(float(span[0]), float(span[1])))
