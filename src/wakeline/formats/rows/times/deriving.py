"""Finds the format of a column of times from its values."""

import re
from collections import Counter
from collections.abc import Iterator

import polars as pl

from wakeline.core.errors import ConfigError
from wakeline.formats.rows.times.patterns import EXCEL, ISO, is_day_first, pattern_of, shown
from wakeline.formats.rows.times.reading import (
    ANY_EPOCH,
    VALUES_TRIED,
    TimeReader,
    from_excel,
    respelled,
)
from wakeline.formats.rows.values import ends, sample_of, to_floats, to_text, written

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
        return bool(_compact_format(sample)) or _mostly(TimeReader(ANY_EPOCH).read(sample))
    return sum(_patterns(sample, day_first=True).values()) * 2 > min(len(sample), VALUES_TRIED)


def looks_like_excel(column: pl.Series) -> bool:
    """Whether it holds days from 1980 to 2060, which are as large as the seconds of a day."""
    if not (column.dtype == pl.String or column.dtype.is_numeric()) or _COUNTS.search(column.name):
        return False
    sample = _sample(column)
    if not sample.str.contains(r"^[2-5](\d\D?\d{3}\b|[.,]\d+[eE])").any():
        return False
    times = from_excel(sample)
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


def _sample(column: pl.Series) -> pl.Series:
    return respelled(written(to_text(sample_of(column))))


def _patterns(sample: pl.Series, *, day_first: bool) -> Counter[str]:
    values = sample.gather_every(max(1, len(sample) // VALUES_TRIED)).head(VALUES_TRIED)
    return Counter(filter(None, (pattern_of(value, day_first=day_first) for value in values)))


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
    if _mostly(TimeReader(ANY_EPOCH).read(sample)):
        return ANY_EPOCH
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
