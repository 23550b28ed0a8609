"""The rows of a live feed, whose schema is settled once and then only grows.

Types widen, fields are added up to a limit, and a key that was derived for want of better gives way
to a field that is clearly the right one.
"""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence, Set
from contextlib import suppress
from dataclasses import replace

import numpy as np
import polars as pl
from pydantic import JsonValue

from wakeline.core.errors import ConfigError, under
from wakeline.core.location import Location
from wakeline.core.schema import Key, KeyFields, Schema, type_name
from wakeline.core.units import DAY
from wakeline.formats.decoders import decode, from_rows
from wakeline.formats.records import MOST_FEED_FIELDS, NUMBER, Records
from wakeline.formats.rows import alerts
from wakeline.formats.rows.batch import Batch
from wakeline.formats.rows.fields import Fields, TimeFields, note_mixed, widen
from wakeline.formats.rows.guess import (
    guess_time,
    guess_track,
    is_better_time,
    is_better_track,
    is_clearly_time,
)
from wakeline.formats.rows.layout import (
    NO_TYPE,
    Layout,
    attached_fields,
    check_names,
    derive_keys,
    given_keys,
    named_fields,
    restore_layout,
    save_layout,
)
from wakeline.formats.rows.plain import NotPlainError, PlainReader
from wakeline.formats.rows.shapes import has_heights
from wakeline.formats.rows.table import assemble
from wakeline.formats.rows.values import TYPES, says_nothing, to_text, written
from wakeline.geo.projection import is_wgs84
from wakeline.plugin.inputs import GDAL_FORMATS, InputOptions, Table

log = logging.getLogger(__name__)


# Better keys.

_UNSET = r"(?i)^(0|0000-00-00[0:. TZ]*|unknown|undefined|invalid( date)?)$"


def _better_keys(layout: Layout, batch: Batch, new: Sequence[str], received: int) -> KeyFields:
    """`new` are the batch's fields that have had no value so far."""
    keys, options = layout.keys, layout.options
    if options.sample is not None:
        return keys
    if not options.time:
        keys = replace(keys, time=_time(layout, batch, new, received) or keys.time)
    if keys.track and not options.track:
        keys = replace(keys, track=_track(layout, batch, new) or keys.track)
    return keys


def _is_unset_clock(layout: Layout, column: pl.Series) -> bool:
    """Whether a field would be the time, but says `0`, `N/A` or the like."""
    name = column.name
    if layout.options.time or name in layout.given_types or column.dtype.is_temporal():
        return False
    if not (is_clearly_time(name) and is_better_time(name, layout.keys.time)):
        return False
    return written(to_text(column.drop_nulls())).str.contains(_UNSET).all()


def _time(layout: Layout, batch: Batch, new: Sequence[str], received: int) -> tuple[str, ...]:
    better = {
        name
        for name in new
        if (layout.is_young or is_clearly_time(name)) and is_better_time(name, layout.keys.time)
    }
    if all(_is_unset_clock(layout, batch.columns[name]) for name in better):
        return ()
    others = {n: column for n, column in batch.columns.items() if n not in layout.keys.end_time}
    with suppress(ConfigError):
        names = guess_time(others, has_format=layout.time_format is not None).fields
        if found := better.intersection(names):
            if any(map(is_clearly_time, found)):
                return names
            # Where the name leaves a doubt, the rows must be from about now.
            trial = replace(layout, time_formats={})
            times = TimeFields(batch, trial, received).read(names).cast(pl.Int64)
            return names if ((times - received).abs() < DAY).any() else ()
    return ()


def _track(layout: Layout, batch: Batch, new: Sequence[str]) -> tuple[str, ...]:
    better = {
        name: column
        for name in new
        if is_better_track(column := batch.columns[name], layout.keys.track, layout.is_young)
        and (to_text(column).str.strip_chars() != "").any()
    }
    with suppress(ConfigError):
        return guess_track(better, is_whole=False).fields if better else ()
    return ()


# The limit on fields.


# More names than this with one stem are data, such as tags or ids, and not fields.
_MOST_ALIKE = 50
# What a feed starts with, if its first record has too many fields and they are not alike.
_FIRST_FEW = 100
_STEM = re.compile(r"[^_\d]*")
_ADVICE = "Under `fields`, drop what holds them, or list those that you need."


def _leave_out_surplus(batch: Batch, layout: Layout) -> None:
    """Take out of a batch the new fields that a feed has no room for. Their rows flow on."""
    if len(batch.columns) + len(layout.types) <= MOST_FEED_FIELDS:
        return
    named = _named(layout)
    new = [name for name in batch.columns if name not in layout.types and name not in named]
    filled = [name for name in new if batch.columns[name].count()]
    room = MOST_FEED_FIELDS - len(layout.types)
    if len(filled) <= max(room, 0):
        return
    kept = _fitting(filled, room, at_least=0 if layout.types else _FIRST_FEW)
    surplus = {name: batch.columns.pop(name) for name in new if name not in kept}
    has_some = np.zeros(batch.height, bool)
    for column in surplus.values():
        has_some |= column.is_not_null().to_numpy()
    left_out = [name for name in filled if name not in kept]
    reason = (
        f"A feed has at most {MOST_FEED_FIELDS:,} fields, so {len(left_out):,} new ones are left "
        f"out, such as {left_out[0]!r:.60}."
    )
    layout.say_once(logging.ERROR, "surplus", f"{reason} {_ADVICE}")
    batch.set_aside(pl.Series(has_some), reason, dropped=False)


def _shed_surplus(layout: Layout) -> None:
    """Narrow a saved schema that is past the limit, or has the many fields of a dropped object."""
    named = _named(layout)
    own = [name for name in layout.types if name not in named]
    gone: set[str] = set()
    for name, setting in layout.options.fields.items():
        nested = {each for each in own if each.startswith(f"{name}_")}
        if setting.type == "drop" and len(nested) > _MOST_ALIKE:
            gone |= nested
    if len(own := [name for name in own if name not in gone]) > MOST_FEED_FIELDS:
        surplus = set(own) - _fitting(own, MOST_FEED_FIELDS, at_least=_FIRST_FEW)
        message = "A feed has at most %s fields, so it leaves out %s of its own, such as '%s'. %s"
        log.warning(message, f"{MOST_FEED_FIELDS:,}", f"{len(surplus):,}", min(surplus), _ADVICE)
        gone |= surplus
    layout.types = {name: kind for name, kind in layout.types.items() if name not in gone}


def _fitting(names: Collection[str], room: int, *, at_least: int) -> Set[str]:
    """Filling the room would leave none for the fields that are yet to come."""
    stems = [_STEM.findall(name)[0] for name in names]
    counts = Counter(stems)
    few = [name for name, stem in zip(names, stems, strict=True) if counts[stem] <= _MOST_ALIKE]
    return set(few if len(few) <= room else few[:at_least])


def _named(layout: Layout) -> set[str]:
    options = layout.options
    keys = {name for _, name in named_fields(layout.keys, options)}
    return keys | set(map(options.name_of, options.fields))


# Reading.

_NOTHING = Records(pl.DataFrame(schema={NUMBER: pl.Int64}))
_WITH_GEOMETRY = ("geojson", "esrijson", "kml", "cap", *GDAL_FORMATS)
# After this many, a feed's keys give way only to a field whose name leaves no doubt.
_FIRST_ROWS = 100


class FeedReader:
    """Reads message after message. Once there is a schema, each row is judged by itself."""

    def __init__(self, options: InputOptions, needs: Set[Key], saved: JsonValue = None) -> None:
        self.schema: Schema | None = None
        self._options = options
        self._needs = needs
        # For a caller who starts anew after a first row that is rejected.
        self.expects_time = False
        self._rows_read = 0
        self._layout = Layout(options, given_keys(options), live=True)
        self._layout.has_geometry = options.format in _WITH_GEOMETRY
        # Wrong settings are refused now, not when a row needs them.
        _ = self._layout.time_format, self._layout.radius, is_wgs84(options.crs)
        if saved is not None:
            restore_layout(self._layout, saved)
            _shed_surplus(self._layout)
            self._settle_without_rows()
        if self.schema is None and options.sample is not None:
            with under("sample"):
                batch = Batch([_sample(options)], options)
            check_names(batch, options, is_whole=False)
            self._settle(batch)
        elif self.schema is None and self._is_described():
            self._settle_without_rows()

    @property
    def saved(self) -> JsonValue:
        """What restores the schema after a restart."""
        return save_layout(self._layout) if self._layout.types or self.schema else None

    def plain(self) -> PlainReader | None:
        """The quick way with records that need no judging, until `saved` changes."""
        with suppress(NotPlainError):
            return PlainReader(self._layout, self.schema) if self.schema else None
        return None

    def updated(self, messages: pl.DataFrame) -> pl.DataFrame:
        """The records to `read` for some of CAP: the fences that they begin, change or end."""
        fences, self._layout.alerts = alerts.of_feed(messages, self._layout.alerts)
        return fences

    def read(self, records: Records, received: int) -> Table | None:
        """A message's rows, or None while no row has yet shown the schema.

        With None, `records.rejects` are the caller's to keep.
        """
        batch = self._batch(records, live=self.schema is not None)
        if self.schema is None:
            if batch.height == 0:
                return None
            self._expect_time(batch)
            self._settle_by_rows(batch)
            self._layout.is_tentative = not _has_position(batch, self._layout.keys)
            self._layout.is_young = True
            batch = self._batch(records, live=False)
        else:
            self._reconsider_keys(records, batch, received)
            self._rows_read += batch.height
            self._layout.is_young &= self._rows_read < _FIRST_ROWS
        self._layout.has_geometry |= batch.has_geometry
        fields = Fields(batch, self._layout, received)
        table = self._table(fields, received)
        # Only now is it known which rows are rejected, and those change no field.
        if gained := self._gain_fields(fields):
            log.warning("The feed has gained %s.", ", ".join(f"'{name}'" for name in gained))
            self._layout.derived.update(gained)
        widened = widen(fields)
        is_stale = bool(widened or gained)
        has_changed = note_mixed(fields) or is_stale
        while is_stale:
            batch = self._batch(records)
            batch.columns |= widened
            fields = Fields(batch, self._layout, received)
            table = self._table(fields, received)
            widened |= (further := widen(fields))
            is_stale = bool(further)
        self._report_vanished_keys(batch, table)
        if (
            self.schema is None
            or has_changed
            or len(table.schema.columns) > len(self.schema.columns)
        ):
            self.schema = self._marked(table.schema)
        return replace(table, schema=self.schema)

    def _batch(self, records: Records, *, live: bool = True) -> Batch:
        batch = Batch([records], self._options, live=live)
        _leave_out_surplus(batch, self._layout)
        return batch

    def _marked(self, schema: Schema) -> Schema:
        layout = self._layout
        own = layout.types.keys() - layout.required_types().keys()
        floats = {name for name in own if layout.types[name] == "float"}
        untyped = {name for name in own if layout.types[name] == NO_TYPE}
        derived = frozenset(own & layout.derived | untyped)
        mixed = frozenset(own & layout.mixed | floats)
        return replace(schema, derived=derived, mixed=mixed)

    def _settle_by_rows(self, batch: Batch) -> None:
        """Unlike the types of a `sample`, these are nobody's choice."""
        known = set(self._layout.types)
        self._settle(batch)
        self._layout.derived |= self._layout.types.keys() - known
        self.schema = self.schema and self._marked(self.schema)

    def _is_described(self) -> bool:
        """Whether `fields` sets out the rows, rather than correcting one or two of their fields."""
        typed = self._layout.given_types
        keys = {name for _, name in named_fields(self._layout.keys, self._options)}
        return bool(typed) and keys <= {*typed, *attached_fields(self._options)}

    def _settle_without_rows(self) -> None:
        layout = self._layout
        batch = Batch([_NOTHING], self._options)
        types = layout.types | layout.given_types
        batch.columns = {n: pl.Series(n, dtype=TYPES.get(k, pl.Null)) for n, k in types.items()}
        try:
            # Keys that were left out before a restart stay so, unless a step now needs them.
            self._settle(batch, only_needed=bool(layout.types))
        except ConfigError as error:
            if error.key[:1] not in [("track",), ("time",), ("x",)]:
                raise

    def _settle(self, batch: Batch, *, only_needed: bool = False) -> None:
        layout, known = self._layout, self._layout.keys
        batch.has_geometry |= layout.has_geometry
        keys = derive_keys(known, batch, self._options, self._needs, live=True)
        layout.keys = _needed(keys, known, self._needs) if only_needed else keys
        layout.has_geometry = batch.has_geometry
        if batch.height and (layout.keys.geometry or layout.uses_own_geometry):
            layout.has_heights = has_heights(batch, layout)
        fields = Fields(batch, layout, 0)
        self._gain_fields(fields)
        layout.types |= layout.required_types()
        for _, name in named_fields(layout.keys, self._options):
            layout.types.setdefault(name, "text")
        for names in (layout.keys.time, layout.keys.end_time):
            if names and batch.height:
                fields.times.read(names)
        empty = Batch([replace(batch.parts[0], frame=_NOTHING.frame)], self._options)
        self.schema = self._marked(self._table(Fields(empty, layout, 0), 0).schema)
        if not only_needed:
            layout.announce()

    def _new_fields(self, batch: Batch) -> list[str]:
        types = self._layout.types
        return [name for name in batch.columns if types.get(name, NO_TYPE) == NO_TYPE]

    def _reconsider_keys(self, records: Records, batch: Batch, received: int) -> None:
        """Keys that were derived for want of better change, where no field must change type."""
        layout = self._layout
        if not (new := [name for name in self._new_fields(batch) if batch.columns[name].count()]):
            return
        keys = self._keys_with_position(batch) if layout.is_tentative else None
        if keys:
            layout.is_tentative = False
        elif _has_position(batch, layout.keys) or layout.is_tentative:
            keys = _better_keys(layout, batch, new, received)
        if keys is None or keys == layout.keys:
            return
        required = replace(layout, keys=keys).required_types()
        changes = {(layout.types.get(name, NO_TYPE), kind) for name, kind in required.items()}
        if all(old in (kind, NO_TYPE) or (old, kind) == ("int", "float") for old, kind in changes):
            layout.keys = keys
            self._settle_by_rows(self._batch(records))

    def _keys_with_position(self, batch: Batch) -> KeyFields | None:
        """The first message that has a position shows all keys anew."""
        options = self._options
        try:
            keys = derive_keys(given_keys(options), batch, options, self._needs, live=True)
        except ConfigError:
            return None
        if not _has_position(batch, keys):
            return None
        return replace(keys, track=keys.track or self._layout.keys.track)

    def _expect_time(self, batch: Batch) -> None:
        """A first row whose clock is not set is rejected, as any later one would be. With the
        time of receipt, it would make its track's next rows late."""
        layout = self._layout
        if self.expects_time and batch.height == 1 and "time" in self._needs:
            unset = [name for name, each in batch.columns.items() if _is_unset_clock(layout, each)]
            if unset and not any(map(is_clearly_time, batch.columns.keys() - set(unset))):
                layout.keys, self.expects_time = replace(layout.keys, time=(unset[0],)), False

    def _gain_fields(self, fields: Fields) -> list[str]:
        """Give each new field a type. One that has had no value yet shows none, and waits."""
        layout, batch = self._layout, fields.batch
        if not (new := self._new_fields(batch)):
            return []
        required, gained = layout.required_types(), []
        for name in new:
            if required.get(name) in ("int", "float"):
                fields.find_mark(name)
            if name not in required and not _shows_type(batch, name):
                continue
            kind = required.get(name) or _first_type(fields, name)
            if kind != layout.types.get(name):
                layout.types[name] = kind
                gained.append(name)
        return gained

    def _report_vanished_keys(self, batch: Batch, table: Table) -> None:
        keys = self._layout.keys
        outcomes: dict[str | None, str] = {}
        if table.rows.height and not self._layout.is_tentative:
            outcomes |= dict.fromkeys((keys.x, keys.y, keys.geometry), "have no position")
        if batch.height:
            outcomes |= dict.fromkeys((*keys.track, *keys.time, keys.id), "are rejected")
        for name, outcome in outcomes.items():
            if name and name not in batch.columns:
                message = f"Rows have come without the key field '{name}'. Such rows {outcome}."
                self._layout.say_once(logging.ERROR, name, message)

    def _table(self, fields: Fields, received: int) -> Table:
        columns = {name: fields.as_type(name, kind) for name, kind in self._layout.types.items()}
        return assemble(fields, columns, received)


def _sample(options: InputOptions) -> Records:
    sample = options.sample
    if not isinstance(sample, Location):
        return from_rows(sample or [], options)
    if sample.scheme or not sample.path.is_file():
        raise ConfigError(f"There is no local file '{sample}'.")
    return decode(sample.path, options)


def _shows_type(batch: Batch, name: str) -> bool:
    """Whether a row that is not rejected has a value in a field, or the format gives its type."""
    column = batch.columns[name]
    values = batch.kept(column.to_frame()).to_series().drop_nulls()
    if name in batch.untyped:
        return not written(to_text(values)).is_empty()
    return not values.is_empty() or (column.dtype != pl.Null and not column.count())


def _has_position(batch: Batch, keys: KeyFields) -> bool:
    return batch.has_geometry or (keys.x or keys.geometry) in batch.columns


def _first_type(fields: Fields, name: str) -> str:
    values = fields.batch.kept(fields.batch.columns[name].to_frame()).to_series().drop_nulls()
    is_blank = values.dtype == pl.String and says_nothing(values)
    # A `t` of 0 may as well be a temperature.
    is_unset = name.lower() not in ("t", "dt") and _is_unset_clock(fields.layout, values)
    if len(values) and (is_blank or is_unset):
        return NO_TYPE
    kind = type_name(fields.derived(name).dtype)
    return kind if kind in TYPES else "text"


def _needed(derived: KeyFields, known: KeyFields, needs: Set[Key]) -> KeyFields:
    placed = derived if "position" in needs else known
    return replace(placed, time=known.time, track=(derived if "track" in needs else known).track)
