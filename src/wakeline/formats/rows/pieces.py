"""A source that is too large to load, as pieces whose types and keys fit all of them.

Each piece is read first to see what it shows of its fields, and then by what all have shown.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from wakeline.core.columns import ID, INSTANT, TIME, TRACK, is_hidden
from wakeline.core.errors import ConfigError
from wakeline.core.kernel import Digests
from wakeline.core.schema import Key, KeyFields, Schema, conform, type_name
from wakeline.core.spill import buffer_bytes
from wakeline.core.units import NEVER
from wakeline.formats.decoders.parts import File, FilePart, Kept, Times, runs_up_to, split
from wakeline.formats.records import GEOMETRY, NUMBER, Records, stem_of
from wakeline.formats.rows.batch import Batch
from wakeline.formats.rows.degrees import completes_position, fields_after
from wakeline.formats.rows.fields import Fields
from wakeline.formats.rows.layout import (
    Layout,
    check_names,
    derive_keys,
    given_keys,
    named_fields,
    places_rows,
)
from wakeline.formats.rows.source import give_up_doubtful_keys, take_default_id, typed_table
from wakeline.formats.rows.times.deriving import AmbiguousDateError
from wakeline.formats.rows.values import is_marker, may_all_be, sample_of, to_text
from wakeline.formats.rows.whole import WholeSource
from wakeline.plugin.inputs import InputOptions, Pieces, Spread, Table, Wanted


@dataclass(frozen=True)
class Rules:
    """What a piece is read by, beside the settings. More pieces can only make them stricter."""

    # The data's fields, with the types that its formats give them.
    stored: Mapping[str, frozenset[pl.DataType]] = field(default_factory=dict)
    untyped: frozenset[str] = frozenset()
    crs: str | None = None
    keys: KeyFields | None = None
    time_formats: Mapping[str, str] = field(default_factory=dict)
    decimals: Mapping[str, str] = field(default_factory=dict)

    @property
    def mixed(self) -> set[str]:
        """The fields on whose type the files differ."""
        several = {name: kinds for name, kinds in self.stored.items() if len(kinds) > 1}
        return {name for name, kinds in several.items() if not all(k.is_numeric() for k in kinds)}

    def joined(self, later: Self) -> Self:
        stored = dict(self.stored)
        spelled = {name.casefold(): name for name in stored.keys() - later.stored.keys()}
        for name, kinds in later.stored.items():
            name = name if name in stored else spelled.get(name.casefold(), name)
            stored[name] = stored.get(name, frozenset()) | kinds
        keys = self.keys or later.keys
        if self.keys and later.keys:
            keys = replace(self.keys, **{n: v for n, v in vars(later.keys).items() if not v})
        return type(self)(
            stored,
            self.untyped | later.untyped,
            self.crs or later.crs,
            keys,
            {**later.time_formats, **self.time_formats},
            {**later.decimals, **self.decimals},
        )

    def reads_like(self, other: Self) -> bool:
        same_fields = list(self.stored) == list(other.stored) and self.mixed == other.mixed
        return same_fields and replace(self, stored={}) == replace(other, stored={})


class Findings(NamedTuple):
    rules: Rules
    # It may be no error once other pieces have had their say.
    error: ConfigError | None = None
    schema: Schema = Schema({})
    # The fields that have no value here, and those whose type other values could change.
    blank: Set[str] = frozenset()
    undecided: Set[str] = frozenset()
    rows: int = 0
    start: int = NEVER
    is_in_order: bool = False
    # The least and the greatest default id.
    ids: tuple[Any, Any] | None = None
    # Each track and night that has times in the hour that a clock change repeats.
    nights: Set[tuple[Any, ...]] = frozenset()
    # Whether it has a fault that the source has not, and so cannot speak for the others.
    is_odd: bool = False


def _common_schema(findings: Sequence[Findings], first: Findings) -> Schema:
    """With the types that fit every piece. Only the `first` look had the unwanted fields."""
    columns: dict[str, pl.DataType] = {}
    shown: dict[str, set[pl.DataType]] = {}
    for each in findings:
        for name, kind in each.schema.columns.items():
            if name in each.blank:
                columns.setdefault(name, kind)
            else:
                columns[name] = kind
                shown.setdefault(name, set()).add(kind)
    for name, kinds in shown.items():
        widest = pl.Float64() if all(kind.is_numeric() for kind in kinds) else pl.String()
        columns[name] = next(iter(kinds)) if len(kinds) == 1 else widest
    columns |= {name: kind for name, kind in first.schema.fields.items() if name not in columns}
    keys = [each.schema.keys for each in findings]
    retyped = {name for name, kinds in shown.items() if kinds - {pl.String()}}
    derived = frozenset(name for name in retyped if columns[name] == pl.String)
    return Schema(
        dict(sorted(columns.items(), key=lambda column: is_hidden(column[0]))),
        next((each for each in keys if each.crs), keys[0]),
        derived=derived.union(*(each.schema.derived for each in findings)),
        blank=frozenset.intersection(*(each.schema.blank for each in findings)),
    )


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
    # None for a glance, at which the first piece is all that counts.
    whole: WholeSource | None
    rules: Rules = field(default_factory=Rules)

    def survey(self, parts: Sequence[FilePart]) -> Findings:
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
        return found._replace(rules=rules, error=error, is_odd=layout.is_odd)

    def load(self, parts: Sequence[FilePart], schema: Schema) -> Table:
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
        if self.whole:
            layout.whole, layout.said = self.whole, self.whole.said
        return layout

    def keeps(self, name: str) -> bool:
        if self.wanted is None or self.rules.keys is None or completes_position(name):
            return True
        named = [each for _, each in named_fields(self.rules.keys, self.options)]
        stored = map(self.options.name_of, self.rules.stored)
        named += [
            *self.wanted,
            *fields_after(stored, self.rules.keys.x, self.rules.keys.y),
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
        needs = {*self.needs, "position"} if places_rows(options) else self.needs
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
                return fields.converted(name, type_name(kind))
            return raw.cast(kind)

        def derived(name: str) -> pl.Series:
            plain = fields.plain.get(name)
            if plain is not None and plain.dtype == schema.columns.get(name):
                return plain
            return fields.keeping_errors(name, as_settled(name))

        table = typed_table(fields, derived)
        if "," in fields.layout.decimals.values() and "," not in self.rules.decimals.values():
            fields.layout.say_once(logging.INFO, "decimal", "Derived decimal: ','.")
        return table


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
    sample = sample_of(raw)
    return may_all_be(sample) and is_marker(sample).all() and is_marker(raw.unique()).all()


Piece = Sequence[FilePart]

_PIECES_A_BUFFER = 8
# No file grows by more than this when it is decoded, but for freaks.
_MOST_GROWTH = 64
# Up to so many buffers, it is better to load a source whole than to read it twice.
_BUFFERS_LOADED_WHOLE = 2
# Up to so many buffers, a trip to disk costs less than a second reading to learn the order.
_BUFFERS_SPILLED_UNSEEN = 8


def to_pieces(files: Sequence[File], options: InputOptions, wanted: Wanted) -> Pieces | None:
    """None if the files had better be loaded whole."""
    most, spread = buffer_bytes() // _PIECES_A_BUFFER + 1, wanted.elsewhere or _on_two_threads
    if not wanted.elsewhere and sum(file.size for file in files) * _MOST_GROWTH < most:
        return None
    parts = [p for each in spread([partial(split, f, options, most) for f in files]) for p in each]
    pieces = _grouped(parts, most)
    if not wanted.elsewhere and len(pieces) < 2:
        return None
    if not wanted.elsewhere and sum(part.weight for part in pieces[0]) <= 2 * most:
        # It is surveyed, sampled and then read.
        parts[: len(pieces[0])] = pieces[0] = [*map(Kept.of, pieces[0])]

    whole = None if wanted.is_glance else WholeSource(files, options, most)
    reader = Reader(options, wanted.needs, wanted.fields, _telling_names(files), whole)
    (first,) = spread([partial(reader.survey, pieces[0])])
    are_alike = parts[0].form is not None and len({part.form for part in parts}) == 1
    if first.error and are_alike and not isinstance(first.error, AmbiguousDateError):
        raise first.error
    rows_a_byte = first.rows / max(sum(part.weight for part in pieces[0]), 1)
    reader = replace(reader, rules=first.rules)
    if span := wanted.span:
        pieces = _grouped([p for p in parts if _may_overlap(_times(p, reader), *span)], most)

    weight = sum(part.weight for piece in pieces for part in piece)
    is_settled = are_alike and _is_settled(first, reader)
    may_scan = is_settled and not wanted.is_glance and first.schema.has("track")
    starts = _starts(pieces, reader, spread if may_scan else None)
    pays_to_look = first.is_in_order and weight > buffer_bytes() * _BUFFERS_SPILLED_UNSEEN
    is_settled = is_settled and (starts is not None or not pays_to_look)
    if first.error or (pieces and not (wanted.is_glance or is_settled)):
        fits = sum(part.weight for part in parts) < buffer_bytes() * _BUFFERS_LOADED_WHOLE
        if fits and not wanted.elsewhere:
            return None
        return _surveyed(reader, first, pieces or [parts[:1]], spread)
    reader.layout().announce()
    return Pieces(
        first.schema,
        [partial(reader.load, piece, first.schema) for piece in pieces],
        round(rows_a_byte * weight),
        starts,
    )


def _starts(pieces: Sequence[Piece], reader: Reader, scan: Spread | None) -> list[int] | None:
    """Each piece's earliest time, by what its files say, or else by a scan of their text."""
    said = [[_times(part, reader) for part in piece] for piece in pieces]
    if all(map(all, said)):
        return [min(each.first for each in times if each) for times in said]
    layout = reader.layout()
    if not scan or len(layout.keys.time) != 1:
        return None
    (key,) = layout.keys.time
    names = [name for name in reader.rules.stored if reader.options.name_of(name) == key]
    pattern = layout.time_format or layout.time_formats.get(key)
    if len(names) != 1 or not pattern:
        return None
    found = list(scan([partial(_earliest, piece, names[0], pattern) for piece in pieces]))
    return None if None in found else found


def _earliest(piece: Piece, name: str, pattern: str) -> int | None:
    found = [part.earliest(name, pattern) for part in piece]
    return None if None in found else min(each for each in found if each is not None)


def _is_settled(first: Findings, reader: Reader) -> bool:
    """Whether no later row can change a type or a key, or meet a clock change."""
    if first.error or first.ids or first.schema.keys.geometry or GEOMETRY in first.rules.stored:
        return False
    if first.is_odd or reader.options.time_zone != "UTC":
        return False
    return not (reader.doubtful_keys() or any(map(reader.keeps, first.undecided)))


def _surveyed(reader: Reader, first: Findings, pieces: Sequence[Piece], spread: Spread) -> Pieces:
    """Reads every piece, and again if one changes how the others are to be read."""
    while True:
        found: list[Findings] = list(spread([partial(reader.survey, piece) for piece in pieces]))
        rules = reduce(Rules.joined, (each.rules for each in found), reader.rules)
        before, reader = reader.rules, replace(reader, rules=rules)
        surveyed, pieces = len(pieces), _with_whole_nights(pieces, found)
        if rules.reads_like(before) and len(pieces) == surveyed:
            break
    if error := next((each.error for each in found if each.error), None):
        raise error
    schema = _common_schema(found, first)
    loaders = [partial(reader.load, piece, schema) for piece in pieces]
    rows = sum(each.rows for each in found)
    if any(each.ids for each in found) and _have_repeated_ids(found, loaders, rows, spread):
        schema = replace(schema.without([ID]), keys=replace(schema.keys, id=None))
        reader = replace(reader, rules=replace(rules, keys=replace(schema.keys, crs=None)))
        loaders = [partial(reader.load, piece, schema) for piece in pieces]
    reader.layout().announce()
    return Pieces(schema, loaders, rows, [each.start for each in found])


def _with_whole_nights(pieces: Sequence[Piece], found: Sequence[Findings]) -> list[Piece]:
    """Times in a repeated hour are placed by a track's rows around them, so those stay together."""
    joined = [pieces[0]]
    for piece, (before, own) in zip(pieces[1:], pairwise(found), strict=True):
        both = [*joined[-1], *piece]
        if before.nights & own.nights and sum(part.weight for part in both) <= buffer_bytes():
            joined[-1] = both
        else:
            joined.append(piece)
    return joined


def _have_repeated_ids(
    found: Sequence[Findings], loaders: Sequence[Callable[[], Table]], rows: int, spread: Spread
) -> bool:
    """Rising ids cannot repeat. Others are compared by their hashes, a bufferful at a time."""
    ranges = [each.ids for each in found if each.ids]
    is_one_type = len({type(least) for least, _ in ranges}) == 1
    if is_one_type and all(one[1] < other[0] for one, other in pairwise(sorted(ranges))):
        return False
    turns = rows * np.dtype(np.uint64).itemsize // buffer_bytes() + 1
    for turn in range(turns):
        hashes = np.concatenate([*spread([partial(_hashes, f, turn, turns) for f in loaders])])
        hashes.sort()
        if (hashes[1:] == hashes[:-1]).any():
            return True
    return False


def _hashes(load: Callable[[], Table], turn: int, turns: int) -> Digests:
    hashes = load().rows[ID].hash()
    return hashes.filter(hashes % turns == turn).to_numpy()


def _times(part: FilePart, reader: Reader) -> Times | None:
    """What a file says of the key time, where that is read just as it is stored."""
    options, keys = reader.options, reader.rules.keys
    if not keys or len(keys.time) != 1 or options.time_format:
        return None
    times = next((t for n, t in part.times.items() if options.name_of(n) == keys.time[0]), None)
    return times if times and (times.has_zone or options.time_zone == "UTC") else None


def _may_overlap(times: Times | None, start: int, end: int) -> bool:
    """Rows with no time are read, so that they are rejected."""
    return not (times and times.is_complete) or (times.first < end and times.last >= start)


def _grouped(parts: Sequence[FilePart], most: int) -> list[Piece]:
    return [parts[run.start : run.stop] for run in runs_up_to([p.weight for p in parts], most)]


def _telling_names(files: Sequence[File]) -> list[str]:
    """Two names that only their endings tell apart, if there are such; else any one."""
    by_stem: dict[str, set[str]] = defaultdict(set)
    for file in files:
        by_stem[stem_of(file.name)].add(file.name)
    namesakes = max(by_stem.values(), key=len)
    return sorted(namesakes)[:2]


def _on_two_threads(jobs: Sequence[Callable[[], Any]]) -> Iterator[Any]:
    context = copy_context()
    with ThreadPoolExecutor(2) as threads:
        yield from threads.map(lambda job: context.copy().run(job), jobs)
