"""Compares the rows that a test expects with those that came, and shows how they differ."""

import json
import math
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

from wakeline.analytic.rehearsing.scripts import Row
from wakeline.core.errors import suggest

_MOST_DIFFERENCES_SHOWN = 10


def differences(expected: Sequence[Row], got: Sequence[Row], fields: Sequence[str]) -> list[str]:
    """Lines that say what is wrong; none if the rows agree. `fields` are the output's."""
    listed = list(dict.fromkeys(name for row in expected for name in row))
    if unknown := [name for name in listed if fields and name not in fields]:
        return [f"The output has no field '{name}'. {suggest(name, fields)}" for name in unknown]
    lines = list(_row_by_row(expected, got, listed or fields))
    if len(lines) > _MOST_DIFFERENCES_SHOWN:
        lines[_MOST_DIFFERENCES_SHOWN:] = [f"... and {len(lines) - _MOST_DIFFERENCES_SHOWN} more"]
    if len(expected) != len(got):
        lines.insert(0, f"expected {len(expected)} row{'s' * (len(expected) != 1)}, got {len(got)}")
    return lines


def _row_by_row(expected: Sequence[Row], got: Sequence[Row], shown: Sequence[str]) -> Iterator[str]:
    def text(row: Row) -> str:
        return "{" + ", ".join(f"{name}: {_text(row[name])}" for name in shown if name in row) + "}"

    # Stepping over what is missing or extra keeps one slip from failing every row after it.
    wanted_at = got_at = 0
    while wanted_at < len(expected) or got_at < len(got):
        surplus = (len(got) - got_at) - (len(expected) - wanted_at)
        both = wanted_at < len(expected) and got_at < len(got)
        wrong = _wrong_fields(expected[wanted_at], got[got_at]) if both else []
        if both and (not wrong or surplus == 0):
            for name in wrong:
                wish, value = _text(expected[wanted_at][name]), _text(got[got_at][name])
                yield f"row {got_at + 1}: {name} is {value}, not {wish}, in {text(got[got_at])}"
            wanted_at, got_at = wanted_at + 1, got_at + 1
        elif surplus > 0:
            yield f"row {got_at + 1} was not expected: {text(got[got_at])}"
            got_at += 1
        else:
            yield f"expected row {wanted_at + 1} did not come: {text(expected[wanted_at])}"
            wanted_at += 1


def _wrong_fields(expected: Row, got: Row) -> list[str]:
    return [name for name, wish in expected.items() if not _agrees(wish, got[name])]


def _agrees(wish: object, value: object) -> bool:
    if wish is None or value is None or isinstance(wish, bool) or isinstance(value, bool):
        return wish is value
    if isinstance(value, datetime):
        try:
            time = datetime.fromisoformat(str(wish))
        except ValueError:
            return False
        time, value = (each if each.tzinfo else each.replace(tzinfo=UTC) for each in (time, value))
        return abs(time - value) <= timedelta(seconds=1)
    if isinstance(value, int | float):
        is_number = isinstance(wish, int | float)
        return is_number and math.isclose(float(str(wish)), value, rel_tol=1e-4, abs_tol=1e-3)
    return wish == value or str(wish) == str(value)


def _text(value: object) -> str:
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    return value if isinstance(value, str) and value else json.dumps(value, default=str)
