"""A layer's rows with the names and keys that a source asks for."""

from collections.abc import Set
from dataclasses import replace
from typing import Any

import polars as pl

from wakeline.core.columns import END_TIME, ID, INSTANT, POSITION, RADIUS, TIME, TRACK, Z, is_hidden
from wakeline.core.connector import Table
from wakeline.core.errors import ConfigError, under
from wakeline.core.reading import NONE, InputOptions
from wakeline.core.rejects import all_rejects, reject
from wakeline.core.schema import Key, Schema, track_id, type_name
from wakeline.formats.rows.keys import given_radius
from wakeline.store.layers import NUMBER, Query, selecting
from wakeline.store.layers.columns import column
from wakeline.store.layers.parts import MOST_ROWS
from wakeline.store.layers.scan import Scan
from wakeline.store.layers.snapshot import Snapshot

_REQUIRED = {TRACK: "track id", TIME: "time", ID: "id"}


class Keying:
    def __init__(self, snapshot: Snapshot, options: InputOptions, needs: Set[Key]) -> None:
        self._layer, stored = snapshot.folder.name, snapshot.info.schema
        with under("fields"):
            self._names = _new_names(stored, options)
        self.schema = stored.renamed(self._names)
        # The hidden columns that are made anew.
        self._made: dict[str, pl.Expr] = {}
        # Some writer lacked these. A key that nothing needs must not cost a row.
        patchy = {key for key in _REQUIRED for part in snapshot.parts if part.nulls_in(key)}
        for key, hidden in (("track", TRACK), ("time", TIME)):
            if hidden in patchy and key not in needs:
                self._drop([hidden], **{key: ()})
        self._take_keys(options)
        self._take_position(options)
        if not options.id:
            self._settle_id(snapshot)

    def stored_names(self, fields: Set[str] | None) -> list[str]:
        """What to read, in order to give these fields."""
        keys = vars(self.schema.keys).values()
        needed = {name for key in keys for name in (key if isinstance(key, tuple) else [key])}
        needed |= {name for made in self._made.values() for name in made.meta.root_names()}
        return [
            old
            for old, new in self._names.items()
            if not is_hidden(old) and (fields is None or new in fields or new in needed)
        ]

    def table(self, stored: pl.DataFrame) -> Table:
        names = {NUMBER: NUMBER, **self._names}
        rows = pl.DataFrame(each.alias(names[each.name]) for each in stored if each.name in names)
        rows, rejects = rows.with_columns(**self._made), []
        schema = self.schema.without(self.schema.columns.keys() - set(rows.columns))
        place = pl.format(f"{self._layer} row {{}}", NUMBER)
        for key, what in _REQUIRED.items():
            if key in schema.columns and rows[key].has_nulls():
                lacks = rows[key].is_null()
                rejects.append(reject(rows.filter(lacks), f"The {what} is missing.", place))
                rows = rows.filter(~lacks)
        return Table(rows.select(map(column, schema.columns)), schema, all_rejects(rejects))

    def _take_keys(self, options: InputOptions) -> None:
        if options.track:
            with under("track"):
                self._make(TRACK, self._as_id(*options.track), track=options.track)
        if options.id:
            with under("id"):
                self._make(ID, self._as_id(options.id), id=options.id)
        for key, hidden in (("time", TIME), ("end_time", END_TIME)):
            if (names := getattr(options, key)) == (NONE,):
                self._drop([hidden], **{key: ()})
            elif names:
                with under(key):
                    if len(names) > 1 or self.schema.type_of(names[0]) != INSTANT:
                        raise ConfigError("In a layer, this must be one field of the type time.")
                self._make(hidden, column(names[0]).dt.epoch("us"), **{key: names})

    def _take_position(self, options: InputOptions) -> None:
        if options.geometry == NONE:
            self._drop([*POSITION, Z], x=None, y=None, z=None, geometry=None, crs=None)
        if not (radius := given_radius(options)):
            return
        with under("radius"):
            if not self.schema.has("position"):
                raise ConfigError("These rows have no position to put a radius around.")
            size = pl.lit(1.0, pl.Float64)
            if name := radius.field:
                if not (
                    (kind := self.schema.type_of(name)).is_numeric() or name in self.schema.derived
                ):
                    raise ConfigError(f"'{name}' is {type_name(kind)}, and not a number.")
                size = self.schema.numbers(name)
        self._make(RADIUS, pl.when(size >= 0).then(size * radius.metres))

    def _settle_id(self, snapshot: Snapshot) -> None:
        """The stored id if it is still unique, else a latest layer's track, else none."""
        if ID in self.schema.columns and snapshot.info.rows <= MOST_ROWS:
            ids = selecting.columns_of(Scan(snapshot, Query()), [ID, NUMBER])[ID]
            if not ids.has_nulls() and ids.is_unique().all():
                return
        self._drop([ID], id=None)
        if snapshot.state.keep == "latest" and TRACK not in self._made:
            self._make(ID, pl.col(TRACK))

    def _as_id(self, *names: str) -> pl.Expr:
        return track_id({name: self.schema.type_of(name) for name in names})

    def _make(self, hidden: str, value: pl.Expr, **keys: Any) -> None:
        self._made[hidden] = value
        schema = self.schema.with_columns(self.schema.empty().select(value.alias(hidden)).schema)
        self.schema = replace(schema, keys=replace(schema.keys, **keys))

    def _drop(self, hidden: list[str], **keys: Any) -> None:
        self.schema = replace(self.schema.without(hidden), keys=replace(self.schema.keys, **keys))


def _new_names(stored: Schema, options: InputOptions) -> dict[str, str]:
    for name in options.fields:
        stored.type_of(name)
    dropped = {name for name, setting in options.fields.items() if setting.type == "drop"}
    names = {name: options.name_of(name) for name in stored.columns if name not in dropped}
    new = list(names.values())
    for old, name in names.items():
        if name != old and (new.count(name) > 1 or is_hidden(name)):
            raise ConfigError(f"The name '{name}' is taken.", old)
    return names
