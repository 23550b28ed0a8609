"""Pairs rows with reference rows by place, key and time. Filters, joins and lookups build on it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from wakeline.core.frames import has_value
from wakeline.core.schema import track_id
from wakeline.core.spelling import is_ascii
from wakeline.geo.shapes import Shapes
from wakeline.plugin import (
    END_TIME,
    LATE,
    NEVER,
    POSITION,
    TIME,
    ConfigError,
    Events,
    Flags,
    Indexes,
    Ints,
    Key,
    Operator,
    Recall,
    RowOperator,
    Schema,
    TrackEvents,
    TrackOperator,
    X,
    frozen,
    inline,
    ints,
    kernel,
    under,
)
from wakeline.tools.shared.reference import ReferenceRows, overlap

Relation = Literal[
    "intersects",
    "disjoint",
    "within",
    "contains",
    "touches",
    "crosses",
    "overlaps",
    "equals",
    "near",
    "enter",
    "exit",
]
MOVES = ("enter", "exit")


def needs_of(relation: Relation | None) -> frozenset[Key]:
    if relation in MOVES:
        return frozenset({"position", "track", "time"})
    return frozenset({"position"} if relation else ())


def move_events(event: str, fences: str) -> Events:
    """For a filter that passes only rows which enter or leave the fences of these sources."""
    return Events("fence", lambda rows: {"event": event, "time": rows[TIME], "fence": fences})


@dataclass(frozen=True)
class Question:
    """What must hold between a row and a reference row."""

    relation: Relation | None
    distance: float | None = None
    match: Mapping[str, str] | None = None
    within_time: int | None = None
    first_row_counts: bool = False

    def __post_init__(self) -> None:
        if self.relation == "near" and self.distance is None:
            raise ConfigError("`near` needs a distance.", "relation", hint="Add `distance: 500 m`.")
        if self.relation != "near" and self.distance is not None:
            raise ConfigError("Only `relation: near` takes a distance.", "distance")
        if self.first_row_counts and self.relation not in MOVES:
            raise ConfigError("This is only for `enter` and `exit`.", "first_row_counts")


@dataclass(frozen=True)
class Matches:
    # Pairs, in the order of the rows and then of the reference.
    row: Indexes
    other: Indexes
    # By row: whether the relation holds, and whether that can be told at all.
    holds: Flags
    known: Flags
    late: Flags | None = None


class Matcher:
    def __init__(self, question: Question, schema: Schema, reference: ReferenceRows) -> None:
        self._question, self._schema, self._reference = question, schema, reference
        self._keys = KeyMatch(question.match, schema, reference) if question.match else None
        # A row with no time that asks by key alone is asking about all times.
        self._is_timeless = question.relation is None and not schema.has("time")
        if not self._is_timeless:
            reference.check_time(schema)
        if question.relation in MOVES:
            reference.check_inside()

        self._is_timed = reference.is_timed or question.within_time is not None
        self._version = -1
        self._span_index: _SpanIndex | None = None

    def operator(
        self,
        label: str,
        schema: Schema,
        finish: Callable[[pl.DataFrame, Matches], pl.DataFrame],
        time_window: int | None,
        distinct_by: Sequence[str] = (),
    ) -> Operator:
        """An operator that gives each batch, with its matches, to `finish`."""
        relation = self._question.relation
        if relation == "near":
            self._reference.ask_only_near(self._schema)
        broadcast = self._reference.broadcast(label, needs_position=relation is not None)
        if relation not in MOVES:
            return RowOperator(
                schema, lambda rows: finish(rows, self._match(rows)), broadcast, distinct_by
            )
        position = [name for name in POSITION if name in self._schema.columns]
        return TrackOperator(
            label,
            schema,
            lambda events: finish(events.rows, self._match_moves(events)),
            time_window,
            recall=Recall(position, positioned=True),
            broadcasts=(broadcast,) if broadcast else (),
            distinct_by=distinct_by,
        )

    def _match(self, rows: pl.DataFrame) -> Matches:
        relation = self._question.relation
        row, other = self._pairs(rows, rows)
        known = has_value(rows[X]) if relation else np.ones(rows.height, np.bool_)
        holds = _flags(row, rows.height)
        return Matches(row, other, known & ~holds if relation == "disjoint" else holds, known)

    def _match_moves(self, events: TrackEvents) -> Matches:
        rows, before = events.rows, events.earlier(1)
        now, then = self._pairs(rows, rows), self._pairs(rows, before)
        inside, outside = (now, then) if self._question.relation == "enter" else (then, now)

        late = events.kind == LATE
        known = has_value(rows[X]) & ~late
        holds = _flags(inside[0], rows.height)
        is_first = ~has_value(before[X])
        holds[is_first] = self._question.first_row_counts and (
            holds[is_first] if self._question.relation == "enter" else True
        )
        holds &= known & ~_flags(outside[0], rows.height)
        kept = holds[inside[0]]
        return Matches(inside[0][kept], inside[1][kept], holds, known, late)

    def _pairs(self, rows: pl.DataFrame, positions: pl.DataFrame) -> tuple[Indexes, Indexes]:
        """The reference rows that fit each row's keys and time, were it at `positions`."""
        if self._question.relation is None:
            row, other = self._by_key_and_time(rows)
        else:
            row, other = self._by_place(positions)
        kept = self.fitting(rows, row, other)
        return row[kept], other[kept]

    def fitting(self, rows: pl.DataFrame, row: Indexes, other: Indexes) -> Ints | slice:
        """Which of these pairs agree in all but place, in order."""
        if self._question.relation is None or not (self._keys or self._is_timed):
            return self._reference.eligible(rows, row, other)
        fits = self._keys.matching(rows, row, other) if self._keys else np.ones(len(row), np.bool_)
        if self._is_timed:
            (starts, ends), (other_starts, other_ends) = self._own_spans(rows), self._other_spans()
            fits &= overlap(starts[row], ends[row], other_starts[other], other_ends[other])
        # Last, since it costs the most for each pair.
        numbers = np.flatnonzero(fits)
        return numbers[self._reference.eligible(rows, row[numbers], other[numbers])]

    def _by_key_and_time(self, rows: pl.DataFrame) -> tuple[Indexes, Indexes]:
        starts, ends = self._other_spans()
        no_keys = np.zeros(rows.height, np.int64), np.zeros(len(starts), np.int64)
        codes, other_codes = self._keys.codes(rows) if self._keys else no_keys
        self._span_index = self._span_index or _SpanIndex(other_codes, starts, ends)
        return self._span_index.overlapping(codes, *self._own_spans(rows))

    def _other_spans(self) -> tuple[Ints, Ints]:
        reference, within = self._reference, self._question.within_time
        if self._version != reference.version:
            starts, ends = reference.spans()
            if within is not None and not reference.is_timed:
                starts = ends = ints(reference.rows[TIME].fill_null(NEVER))
            self._spans = starts - (within or 0), ends + (within or 0)
            self._span_index, self._version = None, reference.version
        return self._spans

    def _by_place(self, rows: pl.DataFrame) -> tuple[Indexes, Indexes]:
        match self._question.relation:
            case "near":
                return self._reference.near(rows, self._question.distance or 0.0)
            case "enter" | "exit" | "disjoint" | None:
                return self._reference.index.relate(Shapes.of(rows), "intersects")
            case relation:
                return self._reference.index.relate(Shapes.of(rows), relation)

    def _own_spans(self, rows: pl.DataFrame) -> tuple[Ints, Ints]:
        if self._is_timeless:
            return np.full(rows.height, 1 - NEVER), np.full(rows.height, NEVER - 1)
        starts = ints(rows[TIME]) if self._is_timed else np.zeros(rows.height, np.int64)
        if self._question.within_time is not None and END_TIME in rows:
            return starts, ints(rows[END_TIME].fill_null(NEVER))
        return starts, starts


def _flags(rows: Indexes, count: int) -> Flags:
    flags = np.zeros(count, np.bool_)
    flags[rows] = True
    return flags


class KeyMatch:
    """The `match` setting. Keys become numbers, equal where the keys are equal as text."""

    def __init__(self, match: Mapping[str, str], own: Schema, other: ReferenceRows) -> None:
        other.check_match(match, own)
        own_keys, other_keys = [], []
        for own_name, other_name in match.items():
            with under("match", own_name):
                own_keys.append({own_name: own.type_of(own_name)})
                other_keys.append({other_name: other.schema.type_of(other_name)})
        self._own_keys, self._other_keys = map(_as_texts, (own_keys, other_keys))
        self._other = other
        self._version = -1

    def codes(self, rows: pl.DataFrame) -> tuple[Ints, Ints]:
        """Those of the rows, and those of the reference rows."""
        # A null key matches nothing, not even another.
        if self._version != self._other.version:
            parts = self._other.rows.select(self._other_keys)
            has_accents = not all(map(is_ascii, parts))
            self._own_key = _as_one_text(self._own_keys, composing=has_accents)
            other_key = _as_one_text(self._other_keys, composing=has_accents)
            keys = self._other.rows.select(other_key).to_series()
            self._known = pl.Enum(keys.drop_nulls().unique(maintain_order=True))
            self._other_codes, self._version = self._codes(keys, unknown=-2), self._other.version
        return self._codes(rows.select(self._own_key).to_series(), unknown=-1), self._other_codes

    def matching(self, rows: pl.DataFrame, row: Indexes, other: Indexes) -> Flags:
        own_codes, other_codes = self.codes(rows)
        matching: Flags = own_codes[row] == other_codes[other]
        return matching

    def _codes(self, keys: pl.Series, unknown: int) -> Ints:
        codes = keys.cast(self._known, strict=False).to_physical()
        return ints(codes.cast(pl.Int64).fill_null(unknown))


def _as_texts(keys: list[dict[str, pl.DataType]]) -> list[pl.Expr]:
    return [track_id(key).alias(str(number)) for number, key in enumerate(keys)]


def _as_one_text(parts: list[pl.Expr], *, composing: bool) -> pl.Expr:
    if composing:
        parts = [part.str.normalize("NFC") for part in parts]
    if len(parts) == 1:
        return parts[0]
    return pl.concat_str(pl.format("{}:{}", part.str.len_bytes(), part) for part in parts)


class _SpanIndex:
    """Finds the reference rows that have a key and overlap a span of time."""

    def __init__(self, codes: Ints, starts: Ints, ends: Ints) -> None:
        spans = pl.DataFrame({"code": codes, "start": starts, "end": ends}).with_row_index("number")
        spans = spans.sort("code", "start", maintain_order=True)
        # No span before one whose reach falls short of a time can hold that time.
        spans = spans.with_columns(reach=pl.col("end").cum_max().over("code"))
        self._code, self._start, self._end, self._reach, self._number = (
            ints(spans[name]) for name in ("code", "start", "end", "reach", "number")
        )

    def overlapping(self, codes: Ints, starts: Ints, ends: Ints) -> tuple[Indexes, Indexes]:
        """Pairs of a row and a reference row, in the order of both."""
        first = _count_below(self._code, self._reach, frozen(codes), frozen(starts))
        last = _count_below(self._code, self._start, frozen(codes), frozen(ends + 1))
        counts = np.maximum(last - first, 0)
        row = np.repeat(np.arange(len(codes)), counts)
        at = np.arange(len(row)) - np.repeat(np.cumsum(counts) - counts - first, counts)
        kept = self._end[at] >= starts[row]
        pairs = np.sort(row[kept] << 32 | self._number[at[kept]])
        return (pairs >> 32).astype(np.int32), (pairs & 0xFFFFFFFF).astype(np.int32)


@kernel
def _count_below(sorted_codes: Ints, sorted_times: Ints, codes: Ints, times: Ints) -> Ints:
    counts = np.empty(len(codes), np.int64)
    for row in range(len(codes)):
        counts[row] = _bisect(sorted_codes, sorted_times, codes[row], times[row])
    return counts


@inline
def _bisect(codes: Ints, times: Ints, code: int, time: int) -> int:
    low, high = 0, len(codes)
    while low < high:
        middle = (low + high) // 2
        if codes[middle] < code or (codes[middle] == code and times[middle] < time):
            low = middle + 1
        else:
            high = middle
    return low
