"""Columns of times: finding their format, and reading them by it.

A format is a `strptime` pattern, ISO 8601, a unit since 1970, or Excel's days. Where a column
could be read in two ways, such as day or month first, that is an error and never a guess.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from wakeline.core.columns import INSTANT
from wakeline.core.errors import ConfigError
from wakeline.core.frames import rows_at
from wakeline.core.units import DAY, MINUTE, SECOND
from wakeline.formats.rows.values import (
    ends,
    lost,
    null_where,
    sample_of,
    to_floats,
    to_ints,
    to_text,
    written,
)

# Patterns.

# Microseconds in one unit of each kind of epoch time.
_EPOCHS = {"epoch_s": 1e6, "epoch_ms": 1e3, "epoch_us": 1.0, "epoch_ns": 1e-3}
EXCEL = "excel"
# Any ISO 8601 time with seconds and an offset. Only patterns of fixed width are read faster.
ISO = "%+"
_RFC_3339 = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)")

_JODA_TOKEN = re.compile(r"'((?:[^']|'')*)'|\.S+|([A-Za-z])\2*")
_JODA = {
    "yy": "%y",
    "YY": "%y",
    "uu": "%y",
    "MMM": "%b",
    "MMMM": "%B",
    "EEEE": "%A",
    "SSS": "%3f",
    "SSSSSS": "%6f",
    "SSSSSSSSS": "%9f",
    "y": "%Y",
    "Y": "%Y",
    "u": "%Y",
    "M": "%m",
    "d": "%d",
    "D": "%j",
    "E": "%a",
    "H": "%H",
    "h": "%I",
    "m": "%M",
    "s": "%S",
    "a": "%p",
    "z": "%Z",
    "Z": "%#z",
    "X": "%#z",
    "x": "%#z",
    "T": "T",
}
_PADDED = {"k": "H", "l": "I"}
_EXAMPLES = "Write epoch_s, epoch_ms, excel, or a pattern such as '%d/%m/%Y' or 'dd/MM/yyyy HH:mm'."

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY_AND_MONTH = r"\d\d?([-/.])\d\d?\1"
# Each part of a time as (how it looks, its pattern).
_WEEKDAYS = [(r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*(,? )", r"%A\1"), ("", "")]
_DATES = [
    (r"\d{4}([-/.])\d\d?\1\d\d?", r"%Y\1%m\1%d"),
    (r"\d{8}(?=[T _]\d)", "%Y%m%d"),
    (_DAY_AND_MONTH + r"\d{4}", r"{0}\1{1}\1%Y"),
    (r"\d\d?([/.])\d\d?\1\d\d", r"{0}\1{1}\1%y"),
    (rf"\d\d?(\.? |[-/]?){_MONTH}(,? |[-/]?)\d{{4}}", r"%d\1%B\2%Y"),
    (rf"\d\d?([- ]){_MONTH}\1\d\d", r"%d\1%B\1%y"),
    (rf"{_MONTH}(\.? )\d\d?(,? )\d{{4}}", r"%B\1%d\2%Y"),
]
_BEFORE_CLOCK = r"(T|,? +| at |[_:])"
_CLOCKS = [
    (_BEFORE_CLOCK + r"\d\d?:\d\d:\d\d(?:\.\d+)?(\s?)[ap]m", r"\1%I:%M:%S%.f\2%p"),
    (_BEFORE_CLOCK + r"\d\d?:\d\d(\s?)[ap]m", r"\1%I:%M\2%p"),
    (_BEFORE_CLOCK + r"\d\d?:\d\d?:\d\d?(?:\.\d+)?", r"\1%H:%M:%S%.f"),
    (_BEFORE_CLOCK + r"\d\d?:\d\d?", r"\1%H:%M"),
    (_BEFORE_CLOCK + r"\d{6}(?:\.\d+)?", r"\1%H%M%S%.f"),
    ("", ""),
]
_ZONES = [
    (r"( ?)[+-]\d\d:?\d\d [a-z]{3,5}", r"\1%#z %Z"),
    (r"( ?(?:GMT|UTC)?)(?:Z|[+-]\d\d(?::?\d\d)?)", r"\1%#z"),
    (r"( ?)[a-z]{2,4}", r"\1%Z"),
    ("", ""),
]


def _pattern_of(value: str, *, day_first: bool | None) -> str | None:
    """The pattern that reads a value. One such as `01/06/2018` has none without `day_first`."""
    pattern, rest = "", value
    for forms in (_WEEKDAYS, _DATES, _CLOCKS, _ZONES):
        for look, template in forms:
            if match := re.match(look, rest, re.IGNORECASE | re.ASCII):
                pattern, rest = pattern + match.expand(template), rest[match.end() :]
                break
        else:
            return None
    if rest or ("{" in pattern and day_first is None):
        return None
    if _RFC_3339.fullmatch(value):
        return ISO
    return pattern.format(*(("%d", "%m") if day_first else ("%m", "%d")))


def is_day_first(pattern: str) -> bool | None:
    """None where a pattern does not start with day and month in either order."""
    match = re.match(r"(?:%A,? )?%([dm]).%[dm]", pattern)
    return match[1] == "d" if match else None


def given_format(setting: str) -> str:
    """The `time_format` setting as an epoch's name or a pattern that Polars reads."""
    if setting in (*_EPOCHS, EXCEL):
        return setting
    if setting == "%s":
        return "epoch_s"
    pattern = setting if "%" in setting else _from_joda(setting)
    pattern = pattern.replace(".%f", "%.f").replace("%f", "%6f")
    pattern = re.sub("%:?z", "%#z", pattern)
    # How a number is padded matters only in writing it.
    pattern = re.sub(
        "%[-_0]?([A-Za-z%])", lambda code: f"%{_PADDED.get(code[1], code[1])}", pattern
    )
    # Many programs write a fraction of a second only where there is one.
    pattern = re.sub(r":%S(?![.,:]|%[.369])", ":%S%.f", pattern)
    if unknown := re.search(r"%(?![YymbBhdeaAjDFHIPpMSRTZ+%]|#z|\.?[369]f|\.f).?", pattern):
        raise _refusal(f"'{unknown[0]}' means nothing in a time format.")
    if not re.search("%[YyDF+]", pattern):
        raise _refusal(f"'{setting}' has no year.")
    if not re.search("%[mbBhjDF+]", pattern):
        raise _refusal(f"'{setting}' has no month, which is 'MM' or '%m'.")
    if ("%I" in pattern) != bool(re.search("%[pP]", pattern)):
        raise _refusal(f"'{setting}' needs 'hh' or '%I' with AM and PM, and 'HH' or '%H' without.")
    if re.search("%[MS]", pattern) and not re.search("%[HI]", pattern):
        raise _refusal(
            f"'{setting}' has {'minutes' if '%M' in pattern else 'seconds'} but no hour."
        )
    return pattern


def _from_joda(setting: str) -> str:
    def translate(token: re.Match[str]) -> str:
        if token[1] is not None:
            return token[1].replace("''", "'") or "'"
        if token[0].startswith("."):
            return "%.f"
        # Beside a month, nobody means the day of the year by DD.
        if token[2] == "D" and "M" in setting:
            return "%d"
        if (pattern := _JODA.get(token[0]) or _JODA.get(token[2])) is None:
            raise _refusal(f"'{token[0]}' in '{setting}' means nothing in a time format.")
        return pattern

    return _JODA_TOKEN.sub(translate, setting)


def _refusal(message: str) -> ConfigError:
    return ConfigError(message, "time_format", hint=_EXAMPLES)


# Reading with a known format.

# A number whose size tells its unit.
_ANY_EPOCH = "epoch"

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
        text = _respelled(text)
        times = self._parse(text, _ANY_EPOCH)
        shapes = text.str.replace_all(r"\d", "9").str.replace(r"(:99\.9)9+", "$1")
        dated = shapes.filter(shapes.str.contains("9.*9.*9.*9") & (shapes.str.len_bytes() < 60))
        by_pattern: dict[str, list[str]] = {}
        for shape in dated.unique(maintain_order=True).head(_MOST_SHAPES):
            if pattern := _pattern_of(shape, day_first=is_day_first(self.format)):
                by_pattern.setdefault(pattern, []).append(shape)
        for pattern, alike in by_pattern.items():
            rows = shapes.is_in(alike).arg_true()
            times = times.scatter(rows, self._parse(text.gather(rows), pattern))
        return times

    def _parse(self, column: pl.Series, format: str) -> pl.Series:
        if format == _ANY_EPOCH:
            return _from_epoch(column, _EPOCHS.values(), _EPOCH_SPAN)
        if format in _EPOCHS:
            return _from_epoch(column, [_EPOCHS[format]], (_FIRST, _LAST))
        if format == EXCEL:
            return self._in_utc(_from_excel(column))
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


def _respelled(text: pl.Series) -> pl.Series:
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

    sample = rows_at(text, np.arange(0, len(text), len(text) // _VALUES_TRIED + 1))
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


def _from_excel(column: pl.Series) -> pl.Series:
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


# Finding the format.

_VALUES_TRIED = 25
_NO_DATE = "It has no date. Set `time` to a field that has, or to the date's field and this one."
# Dates that are written as one number, by their length.
_COMPACT = {7: "%Y%j", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
# Numbers that start below this are no date in any notation, so they count seconds.
_COUNTER_START = 1_000
_COUNTS = re.compile(r"(?i)sec|milli|elapsed|duration|uptime|hhmm|of.?day|[\W_]m?s\W?$")


class AmbiguousDateError(ConfigError):
    """The values are dates, but may be read in two ways."""


def is_plain_iso(text: pl.Series) -> bool:
    """Whether a column seems to hold dates with times of day, as ISO 8601 writes them."""
    look = r"^\s*\d{4}-\d\d-\d\d[T ]\d\d:\d\d"
    sample = sample_of(text)
    return sample.str.contains(look).any() and written(sample).str.contains(look).all()


def looks_like_times(column: pl.Series) -> bool:
    """Whether most values are dates or epoch times, be their format clear or not."""
    if column.dtype in (pl.Datetime, pl.Date):
        return True
    if not (column.dtype == pl.String or column.dtype.is_numeric()):
        return False
    sample = _sample(column)
    if _are_numbers(sample):
        return bool(_compact_format(sample)) or _mostly(TimeReader(_ANY_EPOCH).read(sample))
    return sum(_patterns(sample, day_first=True).values()) * 2 > min(len(sample), _VALUES_TRIED)


def looks_like_excel(column: pl.Series) -> bool:
    """Whether it holds days from 1980 to 2060, which are as large as the seconds of a day."""
    if not (column.dtype == pl.String or column.dtype.is_numeric()) or _COUNTS.search(column.name):
        return False
    sample = _sample(column)
    if not sample.str.contains(r"^[2-5](\d\D?\d{3}\b|[.,]\d+[eE])").any():
        return False
    times = _from_excel(sample)
    if times.dt.year().is_between(1980, 2059).sum() * 2 <= len(sample):
        return False
    if re.search("(?i)dat[eu]|day|excel|serial", column.name):
        return True
    # Seconds have up to four decimals. With more, only days fall on whole seconds.
    is_fine = sample.filter(times.is_not_null()).str.contains(r"[.,]\d{4,}[1-9]0*([eE].*)?$")
    on_second = times.drop_nulls().filter(is_fine).dt.millisecond() == 0
    return on_second.sum() * 10 >= len(on_second) * 9 > 0


def derive_format(column: pl.Series, *, counters: bool = False) -> str | None:
    """The format that reads most values; None if there is no value to go by.

    With `counters`, numbers that start near zero are seconds.
    """
    if column.dtype in (pl.Datetime, pl.Date):
        return None
    sample = _sample(column)
    if sample.is_empty():
        return None
    if looks_like_excel(column):
        return EXCEL
    if _are_numbers(sample):
        return _number_format(sample, counters)
    patterns = _patterns(sample, day_first=True)
    if not patterns:
        if TimeReader(ISO).read(sample).null_count() < len(sample):
            return ISO
        if sample.str.contains(r"^\d\d?:\d\d").all() and sample.str.len_bytes().le(18).all():
            raise _unknown(sample, _NO_DATE)
        raise _unknown(sample, "Set `time_format`, such as '%d/%m/%Y %H:%M' or 'dd/MM/yyyy HH:mm'.")
    pattern = patterns.most_common(1)[0][0]
    if is_day_first(pattern) is None:
        return pattern
    day_first = day_comes_first(sample)
    if day_first is None:
        day_first = day_comes_first(to_text(column))
    swapped = _patterns(sample, day_first=False).most_common(1)[0][0]
    if day_first is None:
        cause = f"dates such as '{sample[0]}' may have the day or the month first"
        if all(both := _telling_dates(to_text(column))):
            cause = "'{}' has the day first, but '{}' has the month first".format(*both)
        raise AmbiguousDateError(
            f"In '{column.name}', {cause}.",
            "time_format",
            hint=f"Set `time_format` to '{shown(pattern)}' for the day first, "
            f"or to '{shown(swapped)}' for the month first.",
        )
    return pattern if day_first else swapped


def shown(pattern: str) -> str:
    """A pattern as a user would write it."""
    return pattern.replace("%.f", "").replace("%#z", "%z")


def _sample(column: pl.Series) -> pl.Series:
    return _respelled(written(to_text(sample_of(column))))


def _patterns(sample: pl.Series, *, day_first: bool) -> Counter[str]:
    values = sample.gather_every(max(1, len(sample) // _VALUES_TRIED)).head(_VALUES_TRIED)
    return Counter(filter(None, (_pattern_of(value, day_first=day_first) for value in values)))


def day_comes_first(text: pl.Series) -> bool | None:
    """None unless the dates that can be read in only one way agree."""
    day_first, month_first = map(bool, _telling_dates(text))
    return None if day_first == month_first else day_first


def _telling_dates(text: pl.Series) -> list[str | None]:
    """A date that can only have the day first, and one that can only have the month first."""
    day, month = "(1[3-9]|2[0-9]|3[01])", "(0?[0-9]|1[0-2])"
    patterns = (rf"^\D*{a}[-/.]{b}[-/.]" for a, b in ((day, month), (month, day)))
    return [next(iter(text.filter(text.str.contains(each)).head(1)), None) for each in patterns]


def _number_format(sample: pl.Series, counters: bool) -> str:
    if compact := _compact_format(sample):
        return compact
    if _mostly(TimeReader(_ANY_EPOCH).read(sample)):
        return _ANY_EPOCH
    least, most = ends(to_floats(sample).abs())
    # Fractions alone are a spreadsheet's times of day.
    if counters and least < _COUNTER_START and not 0 < most < 1:
        return "epoch_s"
    offers = ", or ".join(_offers(sample))
    hint = f"Set {offers}, but only if that is the time. A time of day needs its date beside it."
    raise _unknown(sample, hint if offers else _NO_DATE)


def _offers(sample: pl.Series) -> Iterator[str]:
    """Each format that makes likely times of these numbers, with the first of them."""
    formats = [EXCEL, "epoch_s", "epoch_ms"]
    for day in ("%y%m%d", "%d%m%y", "%m%d%y", "%d%m%Y", "%m%d%Y"):
        patterns = (day + clock for clock in ("", "%H%M", "%H%M%S"))
        formats += (each for each in patterns if len(each) + 2 * ("Y" in each) == len(sample[0]))
    for format in formats:
        times = TimeReader(format, lenient=False).read(sample)
        years = times.dt.year()
        # Any small number is some time about 1970 in seconds, and about 1900 in days.
        earliest = 1950 if format == EXCEL else 1905
        is_likely = years.is_between(earliest, 2099) & ~years.is_between(1969, 1972)
        if is_likely.sum() * 10 >= len(sample) * 9:
            name = f"'{format}'" if "%" in format else format
            yield f"`time_format: {name}` for {times.drop_nulls()[0]:%Y-%m-%d %H:%M:%S}"


def _compact_format(sample: pl.Series) -> str | None:
    length = len(sample[0])
    if length not in _COMPACT or not sample.str.contains(rf"^(19|20)\d{{{length - 2}}}$").all():
        return None
    # Ten digits from 19 on are also epoch seconds from 2030 on.
    if length == 10 and sample[0] < "1950":
        return None
    times = TimeReader(_COMPACT[length], lenient=False).read(sample)
    return _COMPACT[length] if times.null_count() * 10 < len(times) else None


def _are_numbers(sample: pl.Series) -> bool:
    return _mostly(sample.cast(pl.Float64, strict=False))


def _mostly(values: pl.Series) -> bool:
    return values.null_count() * 2 < len(values)


def _unknown(sample: pl.Series, hint: str) -> ConfigError:
    message = f"It is not clear what time '{sample[0]}' in '{sample.name}' is."
    return ConfigError(message, "time_format", hint=hint)


# The hour that a zone has twice when its clocks go back.

# A smaller step back is a row out of order, not the clock's change.
_LEAST_STEP_BACK = 10 * MINUTE
_FASTEST_CLOCK = 10 * MINUTE


def second_readings(column: pl.Series, times: pl.Series, reader: TimeReader) -> pl.Series | None:
    """The later instant of each value that has two, else null; None if no value has."""
    if reader.zone == "UTC":
        return None
    wall = times.dt.convert_time_zone(reader.zone).dt.replace_time_zone(None)
    later = wall.dt.replace_time_zone(reader.zone, ambiguous="latest").cast(INSTANT)
    rows = (later != times).arg_true()
    if rows.is_empty():
        return None
    # A value with its own offset reads the same again.
    again = replace(reader, second_pass=True).read(column.gather(rows))
    differs = again != times.gather(rows)
    if not differs.any():
        return None
    return times.clear(len(times)).scatter(rows.filter(differs), again.filter(differs))


def by_receipt(first: pl.Series, second: pl.Series, received: int) -> pl.Series:
    """The second reading once its time has come."""
    has_come = second.to_physical() <= received + _FASTEST_CLOCK
    return second.zip_with(has_come.fill_null(False), first)


def by_order(first: pl.Series, second: pl.Series, track: pl.Series | None) -> pl.Series:
    """The second reading from where a track's times step back, in a file in either order."""
    rows = pl.DataFrame({"first": first.to_physical(), "second": second.to_physical()})
    rows = rows.with_columns(track=pl.lit(0) if track is None else track)
    time, twice = pl.col("first"), pl.col("second").is_not_null()
    rows = rows.with_columns(forward=time.diff().sign().sum().over("track") >= 0)
    night = ("track", twice, time // DAY)
    step = pl.when("forward").then(time.diff()).otherwise(-time.diff())
    turn = (step <= -_LEAST_STEP_BACK).fill_null(False)
    turned = turn.cum_sum().over(night) > 0
    is_second = twice & turn.any().over(night) & (turned == pl.col("forward"))
    chosen = pl.when(is_second).then("second").otherwise("first")
    return rows.select(chosen.cast(INSTANT).alias(first.name)).to_series()
