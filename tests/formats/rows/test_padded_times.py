"""The kernel for padded times, held equal to Polars, and the scan that spares a sort on disk."""

import random
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

from wakeline.formats.padded_times import earliest_in, read_padded, spellings_of
from wakeline.formats.rows.times import reading

PATTERNS = {
    "%+": "%Y-%m-%dT%H:%M:%S",
    "%Y-%m-%d %H:%M:%S%.f": "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%d %H:%M:%S%.f%#z": "%Y-%m-%d %H:%M:%S",
    "%d/%m/%Y %H:%M": "%d/%m/%Y %H:%M",
    "%m/%d/%Y %H:%M:%S": "%m/%d/%Y %H:%M:%S",
    "%Y%m%dT%H%M%S%.f%#z": "%Y%m%dT%H%M%S",
    "%d.%m.%Y": "%d.%m.%Y",
}
FRACTIONS = ["", "", ".5", ".125", ".123456", ".999999999", ".1234567891", "."]
ZONES = ["Z", "Z", "+01:00", "-09:30", "+0545", "-03", "+24:00", "+01:", "z", ""]


def some_times(pattern, rng):
    for _ in range(3000):
        time = datetime(1000, 1, 1, tzinfo=UTC) + timedelta(
            seconds=rng.randrange(9000 * 365 * 86400)
        )
        if rng.random() < 0.3:
            time = time.replace(year=rng.choice([1900, 1969, 2000, 2023, 2024]), month=2, day=28)
        text = time.strftime(PATTERNS[pattern])
        text += rng.choice(FRACTIONS) if pattern == "%+" or "%.f" in pattern else ""
        text += rng.choice(ZONES) if pattern == "%+" or "z" in pattern else ""
        at, odd = rng.randrange(len(text)), rng.choice([*"0123969 T:-é", ""])
        spoilt = text[:at] + odd + text[at + 1 :]
        yield rng.choice([text, text, text.replace("28", "29"), spoilt, spoilt, text[:at], None])


@pytest.mark.parametrize("pattern", PATTERNS)
def test_times_are_those_that_polars_reads(pattern, monkeypatch):
    text = pl.Series("t", list(some_times(pattern, random.Random(1))))[7:]
    expected = reading._strptime(text, pattern)
    assert read_padded(text, spellings_of(pattern)[0]).count() > expected.count() / 2
    monkeypatch.setattr(reading, "_WORTH_A_KERNEL", 1)
    found = reading._strptime(text, pattern)
    assert found.dtype == expected.dtype
    assert text.filter(found.ne_missing(expected)).to_list() == []


@pytest.mark.parametrize(
    "pattern", ["%d %B %Y", "%Y-%m-%d %I:%M %p", "%y%m%d", "%Y%m%d%H", "epoch"]
)
def test_other_patterns_are_left_to_polars(pattern):
    assert spellings_of(pattern) == []


@pytest.mark.parametrize(
    ("line", "minute"),
    [
        ("b,2026-01-15T12:01:00Z,1", 1),
        ("b,2026-01-15T13:02:00+01:00\r", 2),
        ('"b,""c""","2026-01-15T12:03:00Z","1"', 3),
        ("b,,2026-01-15T12:00:00Z", 30),
        ("", 30),
        ("Total", 30),
        ("b,15 Jan 2026 12:00,1", None),
        ("b, 2026-01-15T12:00:00Z,1", None),
        ("b,2026-01-15T12:00:00Z[UTC],1", None),
        ('"two\nlines",2026-01-15T12:00:00Z,1', None),
        (' "b,2026-01-15T12:40:00Z,",2026-01-15T12:00:00Z', None),
    ],
)
def test_a_scan_gives_the_earliest_time_unless_in_doubt(line, minute):
    text = f"a,2026-01-15T12:30:00Z,1\n{line}\nc,2026-01-15T12:45:00Z".encode()
    expected = minute and datetime(2026, 1, 15, 12, minute, tzinfo=UTC).timestamp() * 1e6
    assert earliest_in(memoryview(text), ",", 1, spellings_of("%+")[0]) == expected
