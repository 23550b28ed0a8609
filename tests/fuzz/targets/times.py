"""Times in data, against Python's own readers."""

import re
from contextlib import suppress
from datetime import UTC, datetime

import polars as pl

from tests.fuzz.target import target
from wakeline.core.units import to_instant
from wakeline.formats.rows.times.deriving import derive_format
from wakeline.formats.rows.times.patterns import ISO, given_format
from wakeline.formats.rows.times.reading import TimeReader

MOMENT = datetime(2026, 11, 23, 17, 45, 56, tzinfo=UTC)
# Those that mean the same to Python, each set apart from the next.
_SHARED = re.compile(r"(?:%[YymdbBHIMSpjz](?:[-/ :T,]+|$))+")
_PLAIN_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[-+]\d\d:[0-5]\d)?)?")


def _read(reader, text):
    return reader.read(pl.Series("t", [text])).to_physical().item()


@target(
    [
        ["%d/%m/%Y %H:%M:%S", "23/11/2026 17:45:56"],
        ["%b %d, %y %I:%M %p %z", "Nov 23, 26 05:45 PM +0100"],
        ["%Y-%j %H", "2026-327 17"],
        ["%F %T.%f %Z", "2026-11-23 17:45:56.25 CET"],
        ["yyyy-MM-dd'T'HH:mm:ss.SSSXXX", "2026-11-23T17:45:56.250+01:00"],
        ["EEE, d MMMM yy h:mm a", "Mon, 23 November 26 5:45 PM"],
        ["epoch_ms", "1795455956000"],
    ],
    [*(f"%{code}" for code in "YymbBdeaAjDFHkIlpMSRTZzf+%s"), "%-d", "%.3f", "%3f", "SSS", "DDD"],
)
def time_pattern_target(pattern, text):
    reader = TimeReader(given_format(pattern), lenient=False)
    _read(reader, text)
    _read(TimeReader(reader.format, "Europe/Berlin"), text)
    if not _SHARED.fullmatch(pattern) or len(pattern) > 100:
        return
    for written in (text, MOMENT.strftime(pattern)):
        with suppress(ValueError, re.error):
            expected = datetime.strptime(written, pattern)  # noqa: DTZ007
            assert _read(reader, written) in (to_instant(expected), None)


@target(
    [
        "2026-11-23T17:45:56.250+01:00",
        "2026-03-29 01:30",
        "23.11.2026, 17h45",
        "Mon, 23 Nov 2026 17:45:56 GMT",
        "November 23, 2026 at 5:45:56 p.m. EST",
        "2026-11-23T17:45:56+01:00[Europe/Berlin]",
        "20261123T174556Z",
        "20261123174556",
        "/Date(1795455956000+0100)/",
        "1795455956.25",
    ],
    ["T", "Z", "UTC", "CEST", "am", "Feb", "Sunday", "{0}", "%", "+24:00", "60", "0000"],
)
def time_spelling_target(text):
    """As a stray value among others, and as the value that the format is derived from."""
    times = {_read(TimeReader(), text)}
    _read(TimeReader(zone="America/New_York"), text)
    times.add(_read(TimeReader(derive_format(pl.Series("t", [text])) or ISO), text))
    if _PLAIN_ISO.fullmatch(text):
        with suppress(ValueError):
            assert times <= {to_instant(datetime.fromisoformat(text)), None}
