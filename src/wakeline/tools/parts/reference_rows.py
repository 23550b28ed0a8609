"""The rows that a step's `with` names: fences, routes, or a plain table."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import polars as pl

from wakeline.core.board import Following
from wakeline.core.columns import END_TIME, ID, RADIUS, SHAPE, TIME, X, Y
from wakeline.core.errors import ConfigError
from wakeline.core.kernel import Flags, Indexes, Ints, frozen, ints
from wakeline.core.schema import Schema, conform
from wakeline.core.spelling import composed
from wakeline.core.tool import Referenced
from wakeline.core.units import NEVER
from wakeline.geo.index import FenceIndex
from wakeline.geo.shapes import Shapes


class ReferenceRows:
    """Each row is known by its number, which is also its number in the index."""

    # Rises with each change of the rows.
    version = 0

    def __init__(self, referenced: Referenced) -> None:
        self.name = referenced.name
        self.rows = referenced.table.rows
        self.schema = referenced.table.schema
        self._ids_may_shift = referenced.ids_may_shift
        self._kept = referenced.kept
        self._are_own_tracks = referenced.is_own
        if ID not in self.rows:
            numbers = pl.int_range(self.rows.height, eager=True)
            self.rows = self.rows.with_columns(numbers.cast(pl.String).alias(ID))

    @property
    def ids(self) -> pl.Series:
        return self.rows[ID]

    def following(self, label: str, *, needs_position: bool = True) -> Following | None:
        """What the engine must do to keep these rows up to date."""
        return None

    def eligible(self, rows: pl.DataFrame, row: Indexes, other: Indexes) -> Ints | slice:
        """Which of these pairs count for their row, in the order of the rows and of `with`."""
        return slice(None)

    @cached_property
    def index(self) -> FenceIndex:
        """Only the shapes that the step's last index lacks are worked out."""
        places = self.rows.select(name for name in (X, Y, SHAPE, RADIUS) if name in self.rows)
        earlier, last = self._kept.get("index", (None, None))
        index: FenceIndex
        if earlier is not None and earlier.schema == places.schema:
            before = _numbers_in(earlier, places)
            index, changed = last.rearranged(before), np.flatnonzero(before < 0)
            index.put(changed, Shapes.of(places[changed]))
        else:
            index = FenceIndex(Shapes.of(places))
        self._kept["index"] = places, index
        return index

    @property
    def fields(self) -> dict[str, pl.DataType]:
        """The fields that a step may copy: all but the geometry."""
        geometry = self.schema.keys.geometry
        return {name: kind for name, kind in self.schema.fields.items() if name != geometry}

    @property
    def is_timed(self) -> bool:
        return END_TIME in self.rows

    def spans(self) -> tuple[Ints, Ints]:
        """From when and until when each row counts, both included."""
        starts, ends = (pl.repeat(t, self.rows.height, eager=True) for t in (-NEVER, NEVER))
        if self.is_timed:
            ends = self.rows[END_TIME].fill_null(NEVER)
            if TIME in self.rows:
                starts = self.rows[TIME].fill_null(-NEVER)
        return ints(starts), ints(ends)

    def check_time(self, own: Schema) -> None:
        if self.is_timed and not own.has("time"):
            raise ConfigError(
                f"'{self.name}' has an end_time, so the rows tested against it need a time.",
                hint="Set `time` on their feed or source.",
            )

    def check_match(self, match: Mapping[str, str], own: Schema) -> None:
        if self._are_own_tracks:
            refuse_same_track(self.name, match, own.keys.track, self.schema.keys.track)

    def check_inside(self) -> None:
        flat = self.index.without_inside()
        if len(flat):
            raise self.no_inside(f"include points or lines, such as '{self.ids[int(flat[0])]}'")

    def no_inside(self, why: str) -> ConfigError:
        return ConfigError(
            f"The rows of '{self.name}' {why}, and those have no inside.",
            hint=f"Give '{self.name}' a radius, such as `radius: 100 m`.",
        )

    def check_ids(self) -> None:
        if self._ids_may_shift:
            raise ConfigError(
                f"'{self.name}' is refreshed, so row numbers cannot tell its fences apart.",
                hint="Set its `id` to a field that is unique.",
            )
        repeated = self.ids.filter(composed(self.ids).is_duplicated())
        if len(repeated):
            raise ConfigError(
                f"Several rows of '{self.name}' have the id '{repeated[0]}'.",
                hint="Set its `id` to a field that is unique, or leave it out to use row numbers.",
            )

    def known(self) -> pl.DataFrame | None:
        return pl.DataFrame([self.rows[name] for name in (ID, *self.fields)])

    def numbers(self, ids: pl.Series, known: pl.DataFrame | None) -> Indexes:
        """The number of each id. A vanished one gets a row that has no position."""
        vanished = ids.filter(~ids.is_in(self.ids.implode())).unique().sort().to_frame(ID)
        if vanished.height:
            if known is not None:
                alike = [
                    name for name, kind in known.schema.items() if self.fields.get(name) == kind
                ]
                vanished = vanished.join(known[[ID, *alike]], ID, "left", maintain_order="left")
            self._add(vanished)
        numbers: Indexes = ids.cast(pl.Enum(self.ids)).to_physical().cast(pl.Int32).to_numpy()
        return frozen(numbers)

    def _add(self, vanished: pl.DataFrame) -> None:
        self.rows = pl.concat([self.rows, conform(vanished, self.rows.schema)])
        self.version += 1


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


def _numbers_in(earlier: pl.DataFrame, places: pl.DataFrame) -> Indexes:
    """For each place, the number of an earlier one just like it, or -1. None is given twice."""
    # Centres find the candidates, since they are far shorter than shapes.
    centre = pl.col(X, Y), pl.int_range(pl.len()).over(X, Y).alias("turn")
    pairs = places.select(centre).with_row_index("now")
    pairs = pairs.join(earlier.select(centre).with_row_index("then"), [X, Y, "turn"])
    for column in places.drop(X, Y):
        now, then = column.gather(pairs["now"]), earlier[column.name].gather(pairs["then"])
        pairs = pairs.filter(now.eq_missing(then))
    numbers = np.full(places.height, -1, np.int32)
    numbers[pairs["now"].to_numpy()] = pairs["then"].to_numpy()
    return numbers


def overlap(starts: Ints, ends: Ints, other_starts: Ints, other_ends: Ints) -> Flags:
    return np.logical_and(starts <= other_ends, other_starts <= ends)
