"""`wakeline inspect`: what some data holds, and an analytic to start from."""

import io
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import polars as pl
import shapely
from rich.cells import cell_len
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from wakeline.analytic.config.settings import validated
from wakeline.connectors.file import FileSource
from wakeline.core.columns import SHAPE, TIME, TRACK, X, Y, is_hidden
from wakeline.core.errors import ConfigError
from wakeline.core.location import Location
from wakeline.core.logs import printable, visible, warnings_to
from wakeline.core.schema import Key, KeyFields, column_as_text, type_name
from wakeline.core.units import to_datetime
from wakeline.formats.decoders import decode
from wakeline.formats.records import GEOMETRY, Records
from wakeline.formats.rows.batch import Batch
from wakeline.formats.rows.guess import NotFoundError
from wakeline.formats.rows.layout import Layout, check_names, derive_keys, given_keys
from wakeline.formats.rows.source import read_source
from wakeline.formats.rows.values import ends, is_unique, to_text
from wakeline.plugin.inputs import NONE, InputOptions, Table

STANDARD_INPUT = "-"

_KEYS: tuple[Key, ...] = ("position", "time", "track")
# The settings that leave a key out, by the setting that an error about it asks for.
_WITHOUT: Mapping[str | int, tuple[Key, dict[str, Any]]] = {
    "time_format": ("time", {"time": (NONE,), "time_format": None}),
    **dict.fromkeys(
        ("crs", "x", "geometry", "degrees", "axis_order"),
        ("position", {"geometry": NONE, "x": None, "y": None, "radius": None, "degrees": None}),
    ),
}
_MOST_ROWS_INLINE = 100
# These are about the bytes, so they do not apply to rows that are written out.
_OF_THE_BYTES = ("format", "delimiter", "header", "encoding", "root", "layer", "flatten")
_ROWS_SHOWN = 5
_REJECTS_SHOWN = 3
_WIDEST_CELL = 40


@dataclass(frozen=True)
class Inspection:
    target: str
    # What the user said.
    settings: Mapping[str, Any]
    parts: Sequence[Records]
    # Whether there is more data than was read.
    is_sample: bool
    table: Table
    layout: Layout
    # Why a key was not derived. The data can be read without it.
    questions: Mapping[Key, ConfigError]
    # What must be set before the data can be read in full.
    errors: Mapping[Key, ConfigError]

    @property
    def format_settings(self) -> dict[str, Any]:
        """What was derived about the format, where it holds for every file."""
        first, *others = (part.derived for part in self.parts)
        return {k: value for k, value in first.items() if all(o.get(k) == value for o in others)}

    @property
    def derived(self) -> dict[str, Any]:
        """The format's settings and the key fields, as a user would write them."""
        names = ("id", "track", "time", "end_time", "x", "y", "z", "geometry")
        keys = {name: value for name in names if (value := getattr(self.layout.keys, name))}
        return {name: _short(value) for name, value in (self.format_settings | keys).items()}


def inspect(target: str, settings: Mapping[str, Any]) -> Inspection:
    """Read a file, a glob, an address or standard input as far as the settings allow."""
    options: InputOptions
    if target == STANDARD_INPUT:
        options = validated(InputOptions, settings, Path())
        parts = [decode(sys.stdin.buffer.read(), options, "standard input")]
        is_sample = False
    else:
        options = source = validated(FileSource, {**settings, "path": target}, Path())
        parts, is_sample = (source.records(), False) if source.path.scheme else source.head()
    return examine(parts, options, target, settings, is_sample=is_sample)


def examine(
    parts: Sequence[Records],
    options: InputOptions,
    target: str,
    settings: Mapping[str, Any],
    *,
    is_sample: bool,
) -> Inspection:
    batch = Batch(parts, options)
    needs, questions = _likely_keys(batch, options)
    errors: dict[Key, ConfigError] = {}
    while True:
        try:
            table, layout = read_source(parts, options, needs - errors.keys())
        except ConfigError as error:
            key, without = _WITHOUT.get(error.key[0] if error.key else "", (None, {}))
            if key is None or key in errors:
                raise
            errors[key], options = error, options.model_copy(update=without)
            continue
        # Without tracks, a time that was only guessed is not worth a row.
        is_guess = "time" in needs and "track" not in needs and not (options.time or options.track)
        if not is_guess or table.rows.height == batch.height or not layout.keys.time:
            return Inspection(target, settings, parts, is_sample, table, layout, questions, errors)
        needs.remove("time")
        names, lacking = " and ".join(layout.keys.time), batch.height - table.rows.height
        message = f"'{names}' could be it, but {lacking:,} of the rows would be rejected."
        questions["time"] = ConfigError(message, "time", hint="Set `time` to take it.")


def _likely_keys(batch: Batch, options: InputOptions) -> tuple[set[Key], dict[Key, ConfigError]]:
    """The keys that a step could ask for and get, and what it would be told about the others."""
    if batch.columns:
        check_names(batch, options, is_whole=True)
    given = given_keys(options)
    needs: set[Key] = set()
    questions: dict[Key, ConfigError] = {}
    for key in _KEYS:
        try:
            keys = derive_keys(given, batch, options, {key}, live=False)
        except ConfigError as error:
            questions[key] = error
        else:
            if _suits(key, keys, batch, has_time="time" in needs):
                needs.add(key)
    return needs, questions


def _suits(key: Key, keys: KeyFields, batch: Batch, *, has_time: bool) -> bool:
    """Fences and events have ids and dates too, which should cost them no rows."""
    if key == "position":
        return True
    columns = [batch.column(name) for name in getattr(keys, key)]
    if any(column.null_count() * 2 > batch.height for column in columns):
        return False
    return key == "time" or (has_time and not all(map(is_unique, columns)))


# The report


def warnings_shown() -> AbstractContextManager[None]:
    return warnings_to(lambda text: print(visible(f"warning: {text}"), file=sys.stderr))


def report(found: Inspection) -> Iterator[str]:
    """The lines to print. The last of them are an analytic that reads the data."""
    yield from aligned(list(_summary(found)))
    rejects = found.table.rejects
    if rejects.height:
        yield "\nSet aside"
        yield from aligned(rejects.select("place", "reason").head(_REJECTS_SHOWN).rows(), "  ")

    fields = found.table.schema.fields
    rows = found.table.rows.select(pl.selectors.by_name(fields))
    yield "\nFields"
    described = [(c.name, type_name(c.dtype), _count(c.null_count(), "null")) for c in rows]
    yield from aligned(described, "  ")
    if rows.height:
        yield "\nFirst rows"
        columns = [_cells(column.head(_ROWS_SHOWN)) for column in rows]
        yield from aligned([rows.columns, *zip(*columns, strict=True)], "  ")
    yield ""
    yield printable(_starter_analytic(found))


def _summary(found: Inspection) -> Iterator[tuple[str, str]]:
    table, keys, rows = found.table, found.table.schema.keys, found.table.rows
    said = {"format": found.layout.options.format, **found.format_settings}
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
        column = column_as_text(column)
    cells = to_text(column).fill_null("")
    return [
        cell if len(cell) <= _WIDEST_CELL else f"{cell[: _WIDEST_CELL - 3]}..." for cell in cells
    ]


def aligned(rows: Sequence[Sequence[str | None]], indent: str = "") -> Iterator[str]:
    cells = [[visible(cell or "") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True))
        yield (indent + "  ".join(padded)).rstrip()


# The analytic to start from


def _starter_analytic(found: Inspection) -> str:
    """It reads the data, and prints its rows."""
    settings = found.derived | {key: _short(value) for key, value in found.settings.items()}
    if found.target == STANDARD_INPUT:
        name, source = "pasted", _inline(found, settings)
    else:
        location = Location(found.target)
        # Absolute, since an analytic's paths are relative to wherever it is saved.
        path = found.target if location.scheme else str(Path(found.target).expanduser().absolute())
        stem = PurePath(str(location)).name.partition(".")[0]
        name = re.sub(r"^[^a-z]+|_+$", "", re.sub(r"[^a-z0-9]+", "_", stem.lower())) or "data"
        source = {"type": "file", "path": path, **settings}
    output = "printed" if name != "printed" else "shown"
    analytic = {"sources": {name: source}, "outputs": {output: _on_one_line({"type": "stdout"})}}

    yaml, text = YAML(), io.StringIO()
    yaml.width = 10**6
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(analytic, text)
    asked = " and ".join(f"`{error.key[0]}`" for error in found.errors.values())
    lead = f"Add {asked}, then save" if asked else "Save"
    # Written twice, a dollar sign starts no variable.
    body = re.sub(r"\$(?=\{[A-Za-z_]\w*\})", "$$", text.getvalue().rstrip())
    return f"# {lead} this as analytic.yaml and try `wakeline run analytic.yaml`.\n{body}"


def _short(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    return value[0] if len(value) == 1 else _on_one_line(list(value))


def _inline(found: Inspection, settings: dict[str, Any]) -> dict[str, Any]:
    """The records as they came, with the types that their text no longer shows."""
    records = found.parts[0]
    frame = records.frame.head(_MOST_ROWS_INLINE)
    columns = [_plain(column) for column in frame if not is_hidden(column.name)]
    source = {key: value for key, value in settings.items() if key not in _OF_THE_BYTES}
    # The first rows alone may not show whether day or month comes first.
    if pattern := found.layout.guessed_time_format():
        source.setdefault("time_format", pattern)
    types = {name: type_name(kind) for name, kind in found.table.schema.fields.items()}
    source["fields"] = _on_one_line(
        {name: types[name] for name in frame.columns if types.get(name) in ("int", "float", "bool")}
    )
    if not source["fields"]:
        del source["fields"]
    if found.layout.uses_own_geometry:
        name = "geometry_wkt" if "geometry" in frame else "geometry"
        text = shapely.to_wkt(shapely.from_wkb(frame[GEOMETRY].to_numpy()), rounding_precision=-1)
        columns.append(pl.Series(name, text.tolist(), pl.String))
        source |= {"geometry": name} | ({"crs": records.crs} if records.crs else {})
    rows = [_on_one_line(row) for row in pl.DataFrame(columns).iter_rows(named=True)]
    return {"type": "inline", **source, "rows": rows}


def _plain(column: pl.Series) -> pl.Series:
    return column if column.dtype in (pl.Int64, pl.Float64, pl.Boolean) else to_text(column)


def _on_one_line(value: dict[str, Any] | list[str]) -> CommentedMap | CommentedSeq:
    flow = CommentedMap(value) if isinstance(value, dict) else CommentedSeq(value)
    flow.fa.set_flow_style()
    return flow
