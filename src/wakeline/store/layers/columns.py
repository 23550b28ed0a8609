"""The columns that a layer keeps, and how a writer's rows come to fit them."""

from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from itertools import count

import numpy as np
import polars as pl

from wakeline.core.columns import (
    END_TIME,
    HIDDEN,
    ID,
    RADIUS,
    RESULT,
    REVISION,
    SHAPE,
    TIME,
    TRACK,
    X,
    Y,
    Z,
    is_pattern,
)
from wakeline.core.frames import nulls, with_series
from wakeline.core.schema import KeyFields, Schema, as_text, common_type, conform, type_name
from wakeline.plugin.events import TIE
from wakeline.plugin.keeping import DATED, ENDED, KEY, SENDER
from wakeline.store.layers.query import NUMBER, Geometry

# No other hidden column is stored: they would tell when a row was received.
KEYS = (TRACK, TIME, END_TIME, ID, X, Y, Z, SHAPE, RADIUS)
# With `keep: all`, NUMBER is a row's place in stored order. Otherwise this is.
CHANGE = f"{HIDDEN}change"
# Of a row that a correction put in another's place: that one's CHANGE, since it is not new.
SINCE = f"{HIDDEN}since"
# Never stored. Of a row that a correction has settled: it replaces any that is dated up to this.
UP_TO = f"{HIDDEN}up_to"
# Of a row outside the period that it was written for: the nearest time within that period.
FILED = f"{HIDDEN}filed"
# With `keep: latest`, of a row that has an earlier row's position: that row's date.
PLACED = f"{HIDDEN}placed"
# Around a row's shape and radius; null in rows that were stored as plain points.
BOUNDS = tuple(HIDDEN + side for side in ("west", "south", "east", "north"))
INTERNAL = (NUMBER, CHANGE, SINCE, FILED, PLACED, RESULT, KEY, DATED, TIE, ENDED, SENDER, *BOUNDS)

# A float holds every whole number up to this.
EXACT_IN_FLOAT = 2**53

_REASON = f"{HIDDEN}reason"
_KEY_FIELDS = {
    TRACK: ("track",),
    TIME: ("time",),
    END_TIME: ("end_time",),
    ID: ("id",),
    X: ("x", "y", "geometry", "crs"),
    Z: ("z",),
}
# By Shapely's number for the type.
_GEOMETRIES: tuple[Geometry, ...] = (
    *("point", "line", "line", "polygon"),
    *("multipoint", "line", "polygon", "mixed"),
)


def column(name: str) -> pl.Expr:
    return pl.col(f"^{pl.escape_regex(name)}$" if is_pattern(name) else name)


def key_column(names: Container[str]) -> str:
    """Rows that go by their track and time are stored with no KEY and DATED."""
    return KEY if KEY in names else TRACK


def date_column(names: Container[str]) -> str:
    return DATED if DATED in names else TIME


def with_stored_results(rows: pl.DataFrame) -> pl.DataFrame:
    """With REVISION, and with RESULT as the signed number that Delta can hold."""
    results = rows.get_column(RESULT, default=nulls(RESULT, pl.Int64(), rows.height))
    revisions = rows.get_column(REVISION, default=nulls(REVISION, pl.String(), rows.height))
    if results.dtype == pl.UInt64:
        results = results.reinterpret(signed=True)
    return with_series(rows, results.cast(pl.Int64), revisions.cast(pl.String))


def edges(kinds: Mapping[str, pl.DataType]) -> list[pl.Expr]:
    """Each row's west, south, east and north."""
    return [
        pl.coalesce(name, centre) if name in kinds else pl.col(centre).alias(name)
        for name, centre in zip(BOUNDS, (X, Y) * 2, strict=True)
    ]


def kept(schema: Schema) -> Schema:
    """What a layer needs in order to store such rows."""
    kinds = schema.fields | {name: schema.columns[name] for name in KEYS if name in schema.columns}
    if SHAPE in kinds or RADIUS in kinds:
        kinds |= dict.fromkeys(BOUNDS, pl.Float64())
    return Schema(kinds | {NUMBER: pl.Int64()}, schema.keys).inheriting(schema)


def file_names(kinds: Mapping[str, pl.DataType]) -> dict[str, str]:
    """By column, its name in files. Delta has no type for nulls, and ignores case.

    A column that is added behind the others changes none of theirs.
    """
    names: dict[str, str] = {}
    taken: set[str] = set()
    for name in kinds:
        choices = (f"{name}_{n}" if n else name for n in count())
        names[name] = next(each for each in choices if each.lower() not in taken)
        taken.add(names[name].lower())
    return {name: names[name] for name, kind in kinds.items() if kind != pl.Null}


def merged(old: Schema, new: Schema, may_become: Callable[[str, pl.DataType], bool]) -> Schema:
    """A layer's schema once it takes rows of another. Columns keep their places."""
    kinds, widened = dict(old.columns), set()
    for name, kind in new.columns.items():
        has = kinds.get(name, pl.Null())
        if has == pl.Null or (kind not in (has, pl.Null) and may_become(name, kind)):
            kinds[name] = kind
        elif name in new.derived and kind != pl.Null and common_type([has, kind]) != has:
            # A feed's field has outgrown its type. Here a float is too narrow for long numbers.
            kinds[name] = has if common_type([has, kind]) is None else pl.String()
        if has not in (kinds[name], pl.Null) and name in new.derived:
            widened.add(name)
    keys = old.keys
    for key, roles in _KEY_FIELDS.items():
        ours, theirs = ({role: getattr(each.keys, role) for role in roles} for each in (old, new))
        if key not in old.columns:
            keys = replace(keys, **theirs)
        elif key in new.columns and ours != theirs:
            # No one field spells this key out in every row.
            keys = replace(keys, **{role: getattr(KeyFields(), role) for role in roles})
    return Schema(kinds, keys, mixed=frozenset(widened)).inheriting(old).inheriting(new)


def fit(rows: pl.DataFrame, kinds: Mapping[str, pl.DataType]) -> tuple[pl.DataFrame, pl.Series]:
    """Rows in a layer's types, and for each that would lose a value by it, the reason."""
    converted, reasons = [], [pl.lit(None, pl.String)]
    for name, has in rows.schema.items():
        value, wanted = column(name), kinds[name]
        if has in (wanted, pl.Null):
            continue
        if wanted == pl.String and has != pl.Binary:
            converted.append(as_text(value, has).alias(name))
            continue
        exact = pl.lit(None, wanted)
        if has == pl.Int64 and wanted == pl.Float64:
            exact = pl.when(value.is_between(-EXACT_IN_FLOAT, EXACT_IN_FLOAT)).then(value)
        converted.append(exact.cast(wanted).alias(name))
        reason = (
            f"The layer's field '{name}' is {type_name(wanted)}, "
            f"and cannot hold this {type_name(has)} value."
        )
        reasons.append(pl.when(value.is_not_null() & exact.is_null()).then(pl.lit(reason)))
    if not converted:
        return conform(rows, kinds), nulls(_REASON, pl.String(), rows.height)
    rows = rows.with_columns(*converted, pl.coalesce(reasons).alias(_REASON))
    return conform(rows, kinds), rows[_REASON]


def with_bounds(rows: pl.DataFrame) -> tuple[pl.DataFrame, set[Geometry]]:
    """Rows with BOUNDS if they may need them, and the kinds of geometry among them."""
    if SHAPE not in rows and RADIUS not in rows:
        return rows, {"point"} if X in rows and rows[X].count() else set()
    import shapely

    from wakeline.geo.geodesic import grown
    from wakeline.geo.shapes import Shapes

    shapes = Shapes.of(rows)
    boxes, types = np.column_stack([shapes.x, shapes.y] * 2), np.zeros(len(shapes), dtype=int)
    if shapes.geometries is not None:
        shaped = ~shapes.are_points()
        boxes[shaped] = shapely.bounds(shapes.geometries[shaped])
        types[shaped] = shapely.get_type_id(shapes.geometries[shaped])
    types[shapes.radii() > 0] = _GEOMETRIES.index("polygon")
    boxes, source = grown(boxes, shapes.radii())
    boxes, lapping = boxes[: len(shapes)], source[len(shapes) :]
    boxes[lapping, 0], boxes[lapping, 2] = -180, 180
    sides = (pl.Series(name, boxes[:, n], nan_to_null=True) for n, name in enumerate(BOUNDS))
    found = {_GEOMETRIES[each] for each in np.unique(types[np.isfinite(shapes.x)])}
    return rows.with_columns(sides), found
