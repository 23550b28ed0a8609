"""Formats of times: the one that a setting names, and the one that a value shows."""

import re

from wakeline.core.errors import ConfigError

# Microseconds in one unit of each kind of epoch time.
EPOCHS = {"epoch_s": 1e6, "epoch_ms": 1e3, "epoch_us": 1.0, "epoch_ns": 1e-3}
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


def pattern_of(value: str, *, day_first: bool | None) -> str | None:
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
    if setting in (*EPOCHS, EXCEL):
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


def shown(pattern: str) -> str:
    """A pattern as a user would write it."""
    return pattern.replace("%.f", "").replace("%#z", "%z")
