"""Reads one piece of a source: first to see what it shows, then by what all have shown."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from wakeline.core.columns import INSTANT, TIME, TRACK, is_hidden
from wakeline.core.connector import Table
from wakeline.core.errors import ConfigError
from wakeline.core.reading import InputOptions
from wakeline.core.schema import Key, KeyFields, Schema, conform, type_name
from wakeline.formats.decoders.parts import Part
from wakeline.formats.records import GEOMETRY, NUMBER, Records
from wakeline.formats.rows.batch import Batch
from wakeline.formats.rows.degrees import names_hemisphere
from wakeline.formats.rows.fields import Fields
from wakeline.formats.rows.findings import Findings, Rules
from wakeline.formats.rows.keys import check_names, derive_keys, given_keys, named_fields
from wakeline.formats.rows.layout import Layout
from wakeline.formats.rows.series import is_marker, sample_of
from wakeline.formats.rows.source import give_up_doubtful_keys, take_default_id, typed_table
from wakeline.formats.rows.values import convert, to_text

# Their values decide what these become.
_UNDECIDED = (pl.String, pl.Null, pl.UInt64, pl.Int128, pl.UInt128, pl.Decimal)


@dataclass(frozen=True)
class Reader:
    options: InputOptions
    needs: Set[Key]
    # None for all.
    wanted: Set[str] | None
    # A file's name, or two that differ only in their endings.
    names: Sequence[str]
    rules: Rules = field(default_factory=Rules)

    def survey(self, parts: Sequence[Part]) -> Findings:
        options = self.options
        batch = self._batch([part.records(options, self.keeps) for part in parts])
        layout, error = self.layout(batch.has_geometry), None
        keys, found = None, Findings(self.rules)
        try:
            if batch.height or self.rules.stored or batch.columns:
                check_names(batch, options, is_whole=True)
            fields = Fields(batch, layout)
            self._settle_keys(fields)
            keys = layout.keys
            found = _findings(fields, typed_table(fields, fields.derived), self.rules)
        except ConfigError as raised:
            error = raised
        stored = {
            column.name: frozenset([column.dtype] if column.count() else [])
            for column in batch.original.drop(NUMBER)
        }
        untyped = frozenset(name for part in batch.parts for name in part.untyped)
        untyped |= {name for name in stored if options.name_of(name) in batch.untyped}
        crs = next((part.crs for part in batch.parts if part.crs), None)
        rules = Rules(stored, untyped, crs, keys, layout.time_formats, layout.decimals)
        return found._replace(rules=rules, error=error)

    def load(self, parts: Sequence[Part], schema: Schema) -> Table:
        table = self._typed([part.records(self.options, self.keeps) for part in parts], schema)
        if table.rejects.height and self.wanted is not None:
            # A rejected row is kept with all its fields.
            table = self._typed([part.records(self.options) for part in parts], schema)
        columns = {n: kind for n, kind in schema.columns.items() if is_hidden(n) or self.keeps(n)}
        return Table(conform(table.rows, columns), schema, table.rejects)

    def layout(self, has_geometry: bool = False) -> Layout:
        rules = self.rules
        layout = Layout(self.options, rules.keys or given_keys(self.options), False, has_geometry)
        layout.time_formats, layout.decimals = dict(rules.time_formats), dict(rules.decimals)
        return layout

    def keeps(self, name: str) -> bool:
        if self.wanted is None or self.rules.keys is None or names_hemisphere(name):
            return True
        named = [each for _, each in named_fields(self.rules.keys, self.options)]
        named += [
            *self.wanted,
            *self.options.fields,
            *map(self.options.name_of, self.options.fields),
        ]
        # `position_2` is read from `position`.
        return any(f"{each}_".casefold().startswith(f"{name}_".casefold()) for each in named)

    def _batch(self, records: Sequence[Records]) -> Batch:
        rules, mixed = self.rules, self.rules.mixed
        parts = [_as_text(each, mixed) for each in records] if mixed else list(records)
        columns = {name: pl.Binary if name == GEOMETRY else pl.Null for name in rules.stored}
        empty = Records(
            pl.DataFrame(schema={**columns, NUMBER: pl.Int64}),
            untyped=rules.untyped | mixed,
            crs=rules.crs,
        )
        # Empty records come first, so that every piece has all fields, spelled alike.
        if len(self.names) > 1 or _look(empty) != _look(parts[0]):
            parts = [*(replace(empty, name=name) for name in self.names), *parts]
        batch = Batch(parts, self.options)
        batch.columns = {name: each for name, each in batch.columns.items() if self.keeps(name)}
        return batch

    def _settle_keys(self, fields: Fields) -> None:
        batch, layout, options = fields.batch, fields.layout, self.options
        may_have_id = self.rules.keys is None or layout.keys.id
        layout.keys = replace(layout.keys, id=options.id)
        if self.rules.keys is None:
            layout.keys = derive_keys(layout.keys, batch, options, self.needs, live=False)
        else:
            for settings in self.doubtful_keys():
                names = [n for s, n in named_fields(layout.keys, options) if s in settings]
                if any(batch.column(name).has_nulls() for name in names):
                    unset = {each: getattr(KeyFields(), each) for each in settings}
                    layout.keys = replace(layout.keys, **unset)
        give_up_doubtful_keys(fields, self.needs)
        if may_have_id:
            take_default_id(fields)

    def doubtful_keys(self) -> list[tuple[str, ...]]:
        """The settings that were derived though nothing needs them. One blank row undoes each."""
        options, keys = self.options, self.rules.keys
        needs = (
            {*self.needs, "position"} if options.radius or options.crs or options.z else self.needs
        )
        settings = {"track": ("track",), "time": ("time",), "position": ("x", "y", "geometry")}
        return [
            names
            for key, names in settings.items()
            if key not in needs and any(getattr(keys, n) and not getattr(options, n) for n in names)
        ]

    def _typed(self, records: Sequence[Records], schema: Schema) -> Table:
        batch = self._batch(records)
        fields = Fields(batch, self.layout(batch.has_geometry))

        def as_settled(name: str) -> pl.Series:
            raw, kind = batch.column(name), schema.columns.get(name, pl.String())
            if kind == INSTANT and raw.dtype != pl.Null:
                is_text = raw.dtype == pl.String
                return fields.times.read_iso(name) if is_text else fields.as_type(name, "time")
            if kind in (pl.String, pl.Int64, pl.Float64, pl.Boolean):
                return convert(raw, type_name(kind), fields.mark(name))
            return raw.cast(kind)

        return typed_table(fields, lambda name: fields.keeping_errors(name, as_settled(name)))


def _as_text(records: Records, names: Set[str]) -> Records:
    frame, folded = records.frame, set(map(str.casefold, names))
    texts = (to_text(column) for column in frame if column.name.casefold() in folded)
    return replace(records, frame=frame.with_columns(texts))


def _look(records: Records) -> object:
    return records.frame.columns, records.untyped, records.crs


def _findings(fields: Fields, table: Table, rules: Rules) -> Findings:
    layout, rows = fields.layout, table.rows
    required = layout.required_types()
    derived = {name: raw for name, raw in fields.batch.columns.items() if name not in required}
    blank = {name for name, raw in derived.items() if _says_nothing(raw)}
    texts = {name for name in derived.keys() - blank if rows[name].dtype == pl.String}
    undecided = {name for name, raw in derived.items() if raw.dtype in _UNDECIDED} - texts
    found = Findings(rules, None, table.schema, blank, undecided, rows.height)
    if rows.height and TIME in rows:
        start = int(rows[TIME].to_numpy().min())
        found = found._replace(start=start, is_in_order=rows[TIME].is_sorted())
        found = found._replace(nights=_repeated_nights(rows, layout.options.time_zone))
    if rows.height and layout.keys.id and not layout.options.id:
        found = found._replace(ids=(rows["id"].min(), rows["id"].max()))
    return found


def _repeated_nights(rows: pl.DataFrame, zone: str) -> set[tuple[Any, ...]]:
    if zone == "UTC":
        return set()
    wall = pl.col(TIME).cast(INSTANT).dt.convert_time_zone(zone).dt.replace_time_zone(None)
    twice = rows.filter(wall.dt.replace_time_zone(zone, ambiguous="null").is_null())
    track = pl.selectors.by_name(TRACK, require_all=False)
    return set(twice.select(wall.dt.date(), track).unique().rows())


def _says_nothing(raw: pl.Series) -> bool:
    if raw.dtype != pl.String:
        return not raw.count()
    return is_marker(sample_of(raw)).all() and is_marker(raw.drop_nulls().unique()).all()
