"""What a step may ask of the rows that it looks at, where all are there from the start."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
import polars as pl

from wakeline.core.frames import only
from wakeline.core.pairing import places_among
from wakeline.core.schema import conform
from wakeline.core.spelling import composed
from wakeline.geo.index import FenceIndex
from wakeline.geo.shapes import Shapes
from wakeline.plugin import (
    END_TIME,
    ID,
    NEVER,
    POSITION,
    RADIUS,
    TIME,
    Broadcast,
    ConfigError,
    Flags,
    Floats,
    Indexes,
    Ints,
    Referenced,
    Schema,
    X,
    Y,
    frozen,
    ints,
)
from wakeline.plugin.operators import GONE

log = logging.getLogger(__name__)
_MOST_PLACES = 5

# Between the ids of a joined row's sides.
ID_SEPARATOR = "/"


class ReferenceRows:
    """Each row is known by its number, which is also its number in the index."""

    # Rises with each change of the rows.
    version = 0
    # Told each row's new number when rows that are gone are swept out. A pool needs that.
    on_renumber: Callable[[Indexes], None] | None = None

    def __init__(self, referenced: Referenced) -> None:
        self.name = referenced.name
        self.rows = referenced.table.rows
        self.schema = referenced.table.schema
        self._ids_may_shift = referenced.ids_may_shift
        self._repeats = referenced.repeats
        self._kept = referenced.kept
        self._is_own = referenced.is_own
        self._spans: tuple[int, Ints, Ints] | None = None
        if ID not in self.rows:
            numbers = pl.int_range(self.rows.height, eager=True)
            self.rows = self.rows.with_columns(numbers.cast(pl.String).alias(ID))

    @property
    def ids(self) -> pl.Series:
        return self.rows[ID]

    def broadcast(self, label: str, *, needs_position: bool = True) -> Broadcast | None:
        """What the engine must do to keep these rows up to date."""
        return None

    def eligible(self, rows: pl.DataFrame, row: Indexes, other: Indexes) -> Ints | slice:
        """Which of these pairs count for their row, in the order of the rows and of `with`."""
        return slice(None)

    def ask_only_near(self, own: Schema) -> None:
        """While the step is being built: it will call `near` with such rows, and use no index."""

    def near(self, rows: pl.DataFrame, metres: float) -> tuple[Indexes, Indexes]:
        """All eligible pairs that are at most that far apart, and perhaps others that are."""
        return self.index.near(Shapes.of(rows), metres)[:2]

    @cached_property
    def index(self) -> FenceIndex:
        index = indexed(self.rows, self._kept.get("index"))
        self._kept["index"] = self.rows, index
        return index

    @property
    def fields(self) -> dict[str, pl.DataType]:
        """The fields that a step may copy: all but the geometry."""
        geometry = self.schema.keys.geometry
        return {name: kind for name, kind in self.schema.fields.items() if name != geometry}

    @property
    def can_match(self) -> pl.Series:
        """Which rows have a position, and are not gone."""
        is_placed = self.rows[X].is_not_null()
        return is_placed & ~self.rows[GONE] if GONE in self.rows else is_placed

    @property
    def is_timed(self) -> bool:
        return END_TIME in self.rows

    def spans(self) -> tuple[Ints, Ints]:
        """From when and until when each row counts, both included."""
        if self._spans is None or self._spans[0] != self.version:
            starts, ends = (pl.repeat(t, self.rows.height, eager=True) for t in (-NEVER, NEVER))
            if self.is_timed:
                ends = self.rows[END_TIME].fill_null(NEVER)
                if TIME in self.rows:
                    starts = self.rows[TIME].fill_null(-NEVER)
            self._spans = self.version, ints(starts), ints(ends)
        return self._spans[1:]

    def in_time(self, rows: pl.DataFrame, row: Ints | Indexes, other: Ints | Indexes) -> Flags:
        """Which of these pairs have a row whose time is within the other's span."""
        if not self.is_timed:
            return np.ones(len(row), np.bool_)
        times, (starts, ends) = ints(rows[TIME])[row], self.spans()
        return overlap(times, times, starts[other], ends[other])

    def around(
        self, rows: pl.DataFrame, shapes: Shapes, metres: Floats | float
    ) -> tuple[Indexes, Indexes, Flags | bool]:
        """The eligible pairs of a row and a fence within reach, and whether the row is inside.

        `shapes` are the rows', and `metres` may be by fence. Fences' times play no part.
        """
        if isinstance(metres, np.ndarray):
            row, fence, distance = self.index.within_margins(shapes, metres)
        elif metres:
            row, fence, distance = self.index.near(shapes, metres)
        else:
            row, fence = self.index.relate(shapes, "intersects")
            kept = self.eligible(rows, row, fence)
            return row[kept], fence[kept], True
        kept = self.eligible(rows, row, fence)
        return row[kept], fence[kept], distance[kept] == 0

    def check_time(self, own: Schema) -> None:
        if self.is_timed and not own.has("time"):
            raise ConfigError(
                f"'{self.name}' has an end_time, so the rows tested against it need a time.",
                hint="Set `time` on their feed or source.",
            )

    def check_match(self, match: Mapping[str, str], own: Schema) -> None:
        if self._is_own:
            refuse_same_track(self.name, match, own.keys.track, self.schema.keys.track)

    def check_inside(self) -> None:
        """Where the others have a radius, a row that lacks its own is left with no position."""
        if not len(flat := self.index.without_inside()):
            return
        first, count = self.ids[int(flat[0])], len(flat)
        if RADIUS not in self.rows or count == self.rows[X].count():
            error = self._no_inside(f"include points or lines, such as '{first}'")
            if count < self.rows[X].count():
                error.hint = (
                    "To use only the areas, add `areas: {tool: filter_by_expression, from: "
                    f"{self.name}, where: area_m2() > 0}}` above this step. Here, name `areas` in "
                    f"place of '{self.name}', and set `from`. A `radius` would widen the areas too."
                )
            raise error
        log.warning(
            "In '%s', %s of %s fences (%s) %s no radius and can never match.",
            self.name,
            f"{count:,}",
            f"{self.rows.height:,}",
            f"'{first:.60}'{', ...' if count > 1 else ''}",
            "have" if count > 1 else "has",
        )
        position = (name for name in POSITION if name in self.rows)
        is_kept = ~pl.int_range(pl.len()).is_in(pl.Series(flat, dtype=pl.Int64).implode())
        self._replace(
            self.rows.with_columns(pl.when(is_kept).then(name).alias(name) for name in position)
        )

    def _replace(self, rows: pl.DataFrame) -> None:
        """While the step is being built."""
        self.rows, self._spans = rows, None
        vars(self).pop("index", None)

    def _no_inside(self, why: str) -> ConfigError:
        return ConfigError(
            f"The rows of '{self.name}' {why}, and those have no inside.",
            hint=f"Give '{self.name}' a radius, such as `radius: 100 m`.",
        )

    def check_ids(self) -> None:
        """Rows that are alike in all count once."""
        if self._ids_may_shift:
            raise ConfigError(
                f"'{self.name}' is refreshed, so row numbers cannot tell its fences apart.",
                hint="Set its `id` to a field that is unique.",
            )
        if not composed(self.ids).is_duplicated().any():
            return
        told = [name for name in (ID, *self.fields, *POSITION) if name in self.rows]
        self._replace(self.rows.filter(only(self.rows, told).hash_rows().is_first_distinct()))
        repeated = self.rows.filter(composed(self.ids).is_duplicated())
        if repeated.is_empty():
            return
        message = f"Several rows of '{self.name}' have the id '{repeated[ID][0]}'."
        if cause := _first_repeat(repeated.head(1), self._repeats):
            raise ConfigError(f"{message} {cause}", hint="Keep one, or give each its own id.")
        hint = "Set its `id` to a field that is unique, or leave it out to use row numbers."
        raise ConfigError(message, hint=hint)

    def known(self) -> pl.DataFrame | None:
        return pl.DataFrame([self.rows[name] for name in (ID, *self.fields)])

    def numbers(self, ids: pl.Series, known: pl.DataFrame | None) -> Indexes:
        """The number of each id. A vanished one gets a row that has no position."""
        # The ids that are asked for are mostly far fewer than the rows.
        named = self.ids.is_in(ids.implode()).arg_true()
        is_there = ids.is_in(self.ids.gather(named).implode())
        vanished = ids.filter(~is_there).unique().sort().to_frame(ID)
        if vanished.height:
            if known is not None:
                alike = [
                    name for name, kind in known.schema.items() if self.fields.get(name) == kind
                ]
                vanished = vanished.join(known[[ID, *alike]], ID, "left", maintain_order="left")
                if len(alike) == len(self.fields) == known.width - 1:
                    ids = ids.replace(self._joined_ids(vanished))
                    vanished = vanished.filter(pl.col(ID).is_in(ids.implode()))
            self._add(vanished)
            named = self.ids.is_in(ids.implode()).arg_true()
        # An id that has gone and come back is there twice, and the later counts.
        named = named.filter(self.ids.gather(named).is_last_distinct())
        found = ids.replace_strict(self.ids.gather(named), named, return_dtype=pl.Int32)
        numbers: Indexes = found.to_numpy()
        return frozen(numbers)

    def _joined_ids(self, vanished: pl.DataFrame) -> dict[str, str]:
        """Version 0.1 knew a joined fence by one side's id. Its visits go on under both."""
        names = [n for n, kind in self.fields.items() if not kind.is_nested() and kind != pl.Null]
        joined = self.rows.filter(self.ids.str.contains(ID_SEPARATOR, literal=True))[[ID, *names]]
        if not (names and joined.height):
            return {}
        pairs = vanished[[ID, *names]].join(joined, names, nulls_equal=True, suffix=" now")
        old, new = pl.col(ID), pl.col(f"{ID} now")
        return dict(pairs.filter(new.str.starts_with(old + ID_SEPARATOR)).select(old, new).rows())

    def _add(self, vanished: pl.DataFrame) -> None:
        self.rows = pl.concat([self.rows, conform(vanished, self.rows.schema)])
        self.version += 1


def joined_names(own: Schema, other: ReferenceRows, prefix: str) -> dict[str, str]:
    """What each of the other's fields is called beside a step's own, before any prefix."""
    names = {
        name: f"join_{name}" if prefix + name in own.columns else name for name in other.fields
    }
    if clashes := [new for old, new in names.items() if new != old and new in names]:
        raise ConfigError(
            f"Two fields of '{other.name}' would both be called '{clashes[0]}'.",
            hint="Give the step a prefix, such as `prefix: other_`.",
        )
    return names


def _first_repeat(row: pl.DataFrame, repeats: Sequence[pl.DataFrame]) -> str | None:
    """Names the rows of sources that share an id which this row has, in its own or in a field."""
    values = (*row[ID][0].split(ID_SEPARATOR), *row.row(0))
    held = [str(each).lower() for each in values if isinstance(each, str | int)]
    folded = pl.col(ID).str.to_lowercase()
    causes = []
    for each in repeats:
        found = each.filter(folded.is_in(held)).filter(folded == folded.first())
        if found.height > 1:
            places = ", ".join(found["place"].head(_MOST_PLACES))
            causes.append(f"'{found[ID][0]:.60}' is repeated: {places}.")
    return " ".join(causes) or None


def refuse_same_track(
    name: str, match: Mapping[str, str], own: Sequence[str], other: Sequence[str]
) -> None:
    """For rows that are matched with their own input's, whose track fields are `other`."""
    if own and [match.get(each) for each in own] == list(other):
        raise ConfigError(
            f"A row is matched with the other tracks of '{name}', and never with its own. "
            f"So a match on '{own[0]}', the track's id, finds nothing.",
            "match",
            hint="For a value from the track's earlier rows, use `prev(field)` in calculate_field. "
            "To look rows up by this id, read them through a second feed or source.",
        )


def indexed(rows: pl.DataFrame, last: tuple[pl.DataFrame, FenceIndex] | None) -> FenceIndex:
    """Only the shapes are worked out that the step's last rows and their index lack."""
    places = places_of(rows)
    if last is None or (earlier := places_of(last[0])).schema != places.schema:
        return FenceIndex(Shapes.of(places))
    before = _numbers_in(earlier, places)
    index, changed = last[1].rearranged(before), np.flatnonzero(before < 0)
    index.put(changed, Shapes.of(places[changed]))
    index.make_grids_like(last[1])
    return index


def _numbers_in(earlier: pl.DataFrame, places: pl.DataFrame) -> Indexes:
    """For each place, the number of an earlier one just like it, or -1. None is given twice."""
    # Centres find the candidates, since they are far shorter than shapes.
    found = places_among(earlier[X, Y].hash_rows(), places[X, Y].hash_rows())
    pairs = found.to_frame("then").with_row_index("now").drop_nulls()
    for column in places:
        now, then = column.gather(pairs["now"]), earlier[column.name].gather(pairs["then"])
        pairs = pairs.filter(now.eq_missing(then))
    numbers = np.full(places.height, -1, np.int32)
    numbers[pairs["now"].to_numpy()] = pairs["then"].to_numpy()
    return numbers


def overlap(starts: Ints, ends: Ints, other_starts: Ints, other_ends: Ints) -> Flags:
    return np.logical_and(starts <= other_ends, other_starts <= ends)


def places_of(rows: pl.DataFrame) -> pl.DataFrame:
    """Their positions. A row that is gone has none."""
    position = [name for name in POSITION if name in rows]
    if GONE not in rows or not rows[GONE].any():
        return only(rows, position)
    return rows.select(pl.when(~pl.col(GONE)).then(name).alias(name) for name in position)
