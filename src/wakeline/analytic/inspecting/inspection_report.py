"""An inspection in words: the format, key fields, fields, some rows, and an analytic."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import polars as pl
from rich.cells import cell_len

from wakeline.analytic.inspecting.inspection import Inspection
from wakeline.analytic.inspecting.inspection_yaml import format_settings, starter_analytic
from wakeline.core.columns import SHAPE, TIME, TRACK, X, Y
from wakeline.core.logs import warnings_to
from wakeline.core.schema import Key, as_text, type_name
from wakeline.core.text import printable
from wakeline.core.units import to_datetime
from wakeline.formats.rows.guess.choice import NotFoundError
from wakeline.formats.rows.series import ends
from wakeline.formats.rows.values import to_text

_ROWS_SHOWN = 5
_REJECTS_SHOWN = 3
_WIDEST_CELL = 40


def warnings_shown() -> AbstractContextManager[None]:
    return warnings_to(lambda text: print(_visible(f"warning: {text}"), file=sys.stderr))


def report(found: Inspection) -> Iterator[str]:
    """The lines to print. The last of them are an analytic that reads the data."""
    yield from _aligned(list(_summary(found)))
    rejects = found.table.rejects
    if rejects.height:
        yield "\nSet aside"
        yield from _aligned(rejects.select("place", "reason").head(_REJECTS_SHOWN).rows(), "  ")

    fields = found.table.schema.fields
    rows = found.table.rows.select(pl.selectors.by_name(fields))
    yield "\nFields"
    described = [(c.name, type_name(c.dtype), _count(c.null_count(), "null")) for c in rows]
    yield from _aligned(described, "  ")
    if rows.height:
        yield "\nFirst rows"
        columns = [_cells(column.head(_ROWS_SHOWN)) for column in rows]
        yield from _aligned([rows.columns, *zip(*columns, strict=True)], "  ")
    yield ""
    yield printable(starter_analytic(found))


def _summary(found: Inspection) -> Iterator[tuple[str, str]]:
    table, keys, rows = found.table, found.table.schema.keys, found.table.rows
    said = {"format": found.layout.options.format, **format_settings(found)}
    name = said.pop("format") or "several"
    yield "Format", ", ".join([str(name), *(f"{key} {value!r}" for key, value in said.items())])
    dropped = int(table.rejects["dropped"].sum())
    counts = [
        f"{rows.height:,}" + (f" in {len(found.parts):,} files" if len(found.parts) > 1 else ""),
        _count(dropped, "more rejected"),
        _count(table.rejects.height - dropped, "with a value that does not fit"),
        _count(rows[X].null_count(), "without position") if X in rows else "",
    ]
    yield "Rows", ", ".join(filter(None, counts))
    if found.is_sample:
        yield "", "These are the first only. A run reads all, and derives the types from all."

    def absent(key: Key) -> str:
        error = found.errors.get(key) or found.questions.get(key)
        if isinstance(error, NotFoundError):
            return "none found. " + error.hint.partition(" Choose from")[0]
        return f"not clear. {error.message} {error.hint}" if error else "none"

    track, time, position = absent("track"), absent("time"), absent("position")
    if TRACK in rows:
        track = f"{', '.join(keys.track)} ({rows[TRACK].n_unique():,} different)"
    if TIME in rows:
        first, last = (f"{to_datetime(int(end)):%Y-%m-%dT%H:%M:%SZ}" for end in ends(rows[TIME]))
        time = ", ".join(keys.time)
        time += f" as {pattern}" if (pattern := found.layout.guessed_time_format()) else ""
        time += f" ({first} to {last})" if rows.height else ""
    if X in rows:
        position = f"{keys.x}, {keys.y}" if keys.x else keys.geometry or "the format's own geometry"
        if rows[X].null_count() < rows.height:
            (west, east), (south, north) = ends(rows[X]), ends(rows[Y])
            what = "centres at " if SHAPE in rows else ""
            position += (
                f" ({what}longitude {west:.5f} to {east:.5f}, latitude {south:.5f} to {north:.5f})"
            )
    yield from (("Track", track), ("Time", time), ("Position", position))
    if keys.id:
        yield "Id", keys.id


def _count(count: int, what: str) -> str:
    return f"{count:,} {what}" if count else ""


def _cells(column: pl.Series) -> list[str]:
    if column.dtype == pl.Datetime:
        column = pl.select(as_text(pl.lit(column), column.dtype)).to_series()
    cells = to_text(column).fill_null("")
    return [
        cell if len(cell) <= _WIDEST_CELL else f"{cell[: _WIDEST_CELL - 3]}..." for cell in cells
    ]


def _aligned(rows: Sequence[Sequence[str | None]], indent: str = "") -> Iterator[str]:
    cells = [[_visible(cell or "") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True))
        yield (indent + "  ".join(padded)).rstrip()


def _visible(text: str) -> str:
    """On one line, and with nothing that would turn the text around."""
    return re.sub(r"[\n\u2028-\u202e\u2066-\u2069]", lambda c: ascii(c[0])[1:-1], printable(text))
