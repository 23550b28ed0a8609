"""The rows of a source, whose types and keys are derived from all of them."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace

import polars as pl

from wakeline.core.clock import wall_time
from wakeline.core.columns import ID, SHAPE, TIME, TRACK, X, Y, is_hidden
from wakeline.core.errors import ConfigError
from wakeline.core.schema import Key
from wakeline.formats.records import ALERT_KEYS, Records
from wakeline.formats.rows import alerts
from wakeline.formats.rows.batch import Batch
from wakeline.formats.rows.fields import Fields
from wakeline.formats.rows.geometry import looks_like_geometry
from wakeline.formats.rows.guess import seem_swapped
from wakeline.formats.rows.layout import Layout, check_names, derive_keys, given_keys, named_fields
from wakeline.formats.rows.positions import check_degrees, field_crs
from wakeline.formats.rows.table import assemble
from wakeline.formats.rows.times.deriving import AmbiguousDateError
from wakeline.formats.rows.values import (
    SAMPLE_SIZE,
    has_other_types,
    is_blank_text,
    is_unique,
    to_text,
)
from wakeline.plugin.inputs import InputOptions, Table

log = logging.getLogger(__name__)

# Their places serve only a message.
_MOST_REPEATS = 10_000
_VAGUE = re.compile(r"(?i).{1,3}|column_\d+|.*(pos|coord|lat|lon).*")
_HIDDEN: Mapping[Key, Mapping[str, pl.DataType]] = {
    "track": {TRACK: pl.String()},
    "time": {TIME: pl.Int64()},
    # With a shape, so that an empty set of fences is not taken for points.
    "position": {X: pl.Float64(), Y: pl.Float64(), SHAPE: pl.Binary()},
}


def to_table(parts: Sequence[Records], options: InputOptions, needs: Set[Key]) -> Table:
    """The records of one or more files as one table, in input order."""
    return read_source(parts, options, needs)[0]


def read_source(
    parts: Sequence[Records], options: InputOptions, needs: Set[Key]
) -> tuple[Table, Layout]:
    """The table, and what was settled to make it."""
    batch = Batch(_with_updates(parts), options)
    layout = Layout(options, given_keys(options), has_geometry=batch.has_geometry)
    if batch.height == 0 and all(map(is_hidden, batch.original.columns)):
        return _without_fields(batch, layout, needs), layout
    check_names(batch, options, is_whole=True)
    layout.keys = derive_keys(layout.keys, batch, options, needs, live=False)
    fields = Fields(batch, layout)
    give_up_doubtful_keys(fields, needs)
    take_default_id(fields)
    table = typed_table(fields, fields.derived)
    layout.announce()
    _mention_outlines(batch, layout)
    if not options.x:
        _check_hemispheres(table)
    if options.id and not options.track:
        table = replace(table, repeats=_repeats(batch, table.rows))
    return table, layout


def _mention_outlines(batch: Batch, layout: Layout) -> None:
    """Samsara's addresses have a point and a fence. A radius around the point is not the fence."""
    if not layout.keys.x or layout.options.x or layout.keys.track:
        return
    for name, column in batch.columns.items():
        if name.endswith("vertices") and looks_like_geometry(column):
            message = "The rows are read as points. For the fences in '%s', set `geometry: %s`."
            log.warning(message, name, name.removesuffix("_polygon_vertices"))


def _check_hemispheres(table: Table) -> None:
    """Fields of N or S and of E or W, which neither name nor place ties to the position."""
    head, keys = table.rows.head(SAMPLE_SIZE), table.schema.keys
    if not keys.x or not ((head[X] > 0).all() and (head[Y] > 0).all()):
        return
    found = {
        side: column
        for column in head.select(pl.col(pl.String))
        for side, look in {"N/S": "^[NS]$", "E/W": "^[EW]$", "hemisphere": "^[NS].?[EW]$"}.items()
        if column.count() and not is_hidden(column.name) and column.str.contains(look).all()
    }
    # With a name that tells, it is a heading or a district.
    if (both := found.pop("hemisphere", None)) is not None and _VAGUE.fullmatch(both.name):
        found = {"hemisphere": both}
    elif len(found) < 2:
        return
    if any(each.str.contains("[SW]").any() for each in found.values()):
        names = " and ".join(f"'{each.name}'" for each in found.values())
        renamed = ", ".join(f"{each.name}: {{rename: {side}}}" for side, each in found.items())
        raise ConfigError(
            f"The letters in {names} may be the hemispheres of '{keys.x}' and '{keys.y}'.",
            hint=f"If so, set `fields: {{{renamed}}}`. If not, set `x` and `y`.",
        )


def _with_updates(parts: Sequence[Records]) -> Sequence[Records]:
    """An alert in one file may be ended by one in another."""
    if not parts or not all(part.keys == ALERT_KEYS for part in parts):
        return parts
    frames = alerts.of_source([part.frame for part in parts])
    return [replace(part, frame=frame) for part, frame in zip(parts, frames, strict=True)]


def typed_table(fields: Fields, derived: Callable[[str], pl.Series]) -> Table:
    """Once the keys are settled. `derived` types the fields that have no type of necessity."""
    batch, layout, options = fields.batch, fields.layout, fields.layout.options
    if options.x and options.y and seem_swapped(options.x, options.y):
        log.warning(
            "`x` is the longitude, but is set to '%s', and `y` to '%s'.", options.x, options.y
        )

    required = layout.required_types()
    for name in batch.columns:
        if required.get(name) in ("int", "float"):
            fields.find_mark(name)
    columns = {
        name: fields.as_type(name, required[name]) if name in required else derived(name)
        for name in batch.columns
    }
    if options.max_future is not None and layout.keys.time:
        ahead = fields.times.read(layout.keys.time).to_physical() > wall_time() + options.max_future
        reason = "The time is further in the future than `max_future` allows."
        batch.set_aside(ahead.fill_null(False), reason, dropped=True)
    table = assemble(fields, columns)
    texts = (name for name in batch.untyped & columns.keys() if columns[name].dtype == pl.String)
    odd = frozenset(n for n in texts if n not in required and has_other_types(columns[n]))
    blank = frozenset(n for n in columns if n not in required and is_blank_text(columns[n]))
    return replace(table, schema=replace(table.schema, derived=odd, blank=blank))


def _repeats(batch: Batch, rows: pl.DataFrame) -> pl.DataFrame | None:
    """Whatever their case, since a step may well make it one."""
    folded = rows[ID].str.to_lowercase()
    if is_unique(folded):
        return None
    repeated = folded.is_duplicated().arg_true().head(_MOST_REPEATS)
    numbers = batch.kept(pl.int_range(batch.height, eager=True).to_frame()).to_series()
    places = batch.places(numbers.gather(repeated))
    return pl.DataFrame({ID: rows[ID].gather(repeated), "place": places})


def _without_fields(batch: Batch, layout: Layout, needs: Set[Key]) -> Table:
    """Data such as `[]` names no fields, so it has those of the settings and any key needed."""
    named = {name: "text" for _, name in named_fields(layout.keys, layout.options)}
    fields = Fields(batch, layout)
    types = named | layout.required_types()
    table = assemble(fields, {name: fields.as_type(name, kind) for name, kind in types.items()})
    lacking = sorted(key for key in needs if not table.schema.has(key))
    keys = {name: kind for key in lacking for name, kind in _HIDDEN[key].items()}
    schema = table.schema.with_columns(keys)
    return replace(table, rows=schema.empty(), schema=schema)


def give_up_doubtful_keys(fields: Fields, needs: Set[Key]) -> None:
    """A key that nobody asked for must not cost a row or stop the run."""
    batch, layout = fields.batch, fields.layout
    options, keys = layout.options, layout.keys
    layout.needs_time = "time" in needs
    if keys.time and not (options.time or layout.needs_time or "end_time" in batch.fixed_keys):
        try:
            is_complete = not fields.times.read(keys.time).has_nulls()
        except AmbiguousDateError:
            raise
        except ConfigError:
            is_complete = False
        if not (is_complete or options.time_format):
            layout.keys = replace(layout.keys, time=())
    if keys.track and not options.track and "track" not in needs:
        has_blanks = (to_text(batch.column(keys.track[0])) == "").any()
        if has_blanks:
            layout.keys = replace(layout.keys, track=())
    is_asked_for = options.x or options.radius or options.degrees or "position" in needs
    if keys.x and keys.y and not is_asked_for and field_crs(batch, layout) is None:
        fields.find_mark(keys.x)
        fields.find_mark(keys.y)
        try:
            x, y = fields.position.values()
            check_degrees(x, y, layout, f"'{keys.x}' and '{keys.y}'")
        except ConfigError:
            layout.keys = replace(layout.keys, x=None, y=None, z=options.z)


def take_default_id(fields: Fields) -> None:
    layout, column = fields.layout, fields.batch.columns.get("id")
    if layout.keys.id or column is None or "id" in layout.keys.track or column.has_nulls():
        return
    if is_unique(column) and not (to_text(column).str.strip_chars() == "").any():
        layout.keys = replace(layout.keys, id="id")
