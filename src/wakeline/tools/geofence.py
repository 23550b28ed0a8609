"""Follows each track in each fence.

The fence index says where a batch's positions and legs are: its *hits* and *passages*. One loop
then takes the track events in order, keeps a *stay* for each track and fence, and emits the rows.
"""

import logging
from collections.abc import Mapping, Sequence, Set
from typing import Literal, NamedTuple, get_args

import numpy as np
import polars as pl
from pydantic import Field

from wakeline.core.columns import VERSION
from wakeline.core.errors import NoSuchFieldError
from wakeline.core.frames import frame_of, has_value, null_where, rows_at, with_series
from wakeline.core.kernel import AHEAD, prefetch, prefetch_ahead
from wakeline.core.schema import column_as_text
from wakeline.expr.expression import Expression, ExpressionOption
from wakeline.geo.shapes import Shapes
from wakeline.plugin import (
    EVENT_TIME,
    EXPIRY,
    FIRST,
    ID,
    INSTANT,
    LATE,
    NEVER,
    POSITION,
    RETEST,
    TICK,
    TIME,
    TRACK,
    AddedFields,
    Codes,
    ComputingTool,
    ConfigError,
    Context,
    Digests,
    Events,
    FieldName,
    Flags,
    Floats,
    Indexes,
    Ints,
    Key,
    OneOrMore,
    OpenRecords,
    Operator,
    Pool,
    PositiveDuration,
    Recall,
    Record,
    Records,
    Reference,
    ReferringTool,
    RunContext,
    Schema,
    TrackEvents,
    TrackOperator,
    Traits,
    X,
    Y,
    as_ids,
    digest_texts,
    floats,
    frozen,
    inline,
    instants,
    ints,
    is_missed,
    kernel,
    mix,
    name_field,
    next_span,
    pool,
    quantity,
    seconds,
    under,
    with_due,
)
from wakeline.plugin.events import BEGINNINGS, ENDINGS, FENCE_POSITION, Episodes, Visits
from wakeline.plugin.operators import LatestRows
from wakeline.plugin.pool import END
from wakeline.plugin.track_events import DUE
from wakeline.tools.shared.fence_amounts import (
    FENCE,
    FenceAmounts,
    FenceDistance,
    FenceDuration,
    PositiveFenceDuration,
)
from wakeline.tools.shared.lookups import Lookups
from wakeline.tools.shared.matching import KeyMatch
from wakeline.tools.shared.reference import ID_SEPARATOR, ReferenceRows, reference_rows

log = logging.getLogger(__name__)

Event = Literal["enter", "exit", "found", "lost", "dwell"]
_EVENT_NAMES = get_args(Event)
_ENTER, _EXIT, _FOUND, _LOST, _DWELL = range(5)
_CAUSE_NAMES = ("moved", "crossed", "first_seen", "fence_changed", "expired", "timer", "condition")
_MOVED, _CROSSED, _FIRST_SEEN, _FENCE_CHANGED, _EXPIRED, _TIMER, _CONDITION = range(7)
# The causes of `enter`, as opposed to `found`.
_ENTERING = (_MOVED, _CROSSED, _CONDITION)
# In place of a cause: a stay that waits only to take over a visit.
_IN_MARGIN = -1
_NULL, _FALSE, _TRUE = -1, 0, 1

_LABEL = "visits"
# A track has a stay in each fence that its position is in. Only some stays are visits.
# The phases' numbers are a stored format.
_BARRED = -2  # `where` is false, or has yet to be true
_NO_STAY = -1  # in place of a phase
_IGNORED = 0  # the fence has ended, or does not match the row
_WAITING = 1  # the fence has not begun
_UNCONFIRMED = 2
_VISITING = 3
_DWELLING = 4  # a visit whose `dwell` has fired

_STAY = [("start", np.int64), ("id", np.uint64), ("phase", np.int8), ("cause", np.int8)]
_TRACK_STATE = np.dtype(
    [
        # The clock may run ahead of a track's rows. A stay that it ended by then stays ended.
        ("judged", np.int64),
        ("located", np.bool_),
    ]
)
_FENCE = np.dtype(
    [
        ("start", np.int64),
        ("end", np.int64),
        ("digest", np.uint64),
        # 1 if another version follows. The instant at which it ends then belongs to that.
        ("replaced", np.int64),
        # 1 if it follows another version.
        ("follows", np.int64),
        ("confirm_after", np.int64),
        ("dwell_after", np.int64),
    ]
)

# A fence that a position is in, or within the exit margin of. By track event, then fence.
_HIT = np.dtype(
    [
        ("at", np.int32),
        ("fence", np.int32),
        ("inside", np.bool_),
        ("matches", np.bool_),
        ("holds", np.int8),  # what `where` gives
    ],
    align=True,
)
# One end of a stretch in which a leg is in a fence. By track event, then time.
_PASSAGE = np.dtype(
    [
        ("time", np.int64),
        ("start", np.int64),
        ("at", np.int32),
        ("fence", np.int32),
        ("event", np.int8),
        ("is_last", np.bool_),
        ("counts", np.bool_),
    ],
    align=True,
)
# One result. `until` is the end of its visit so far.
_EVENT = np.dtype(
    [
        ("time", np.int64),
        ("start", np.int64),
        ("until", np.int64),
        ("due", np.int64),
        ("id", np.uint64),
        ("at", np.int32),
        ("fence", np.int32),
        ("event", np.int8),
        ("cause", np.int8),
    ],
    align=True,
)

_NO_PASSAGES = np.empty(0, _PASSAGE)

_EVENT_FIELDS = {
    "event": pl.String(),
    "cause": pl.String(),
    EVENT_TIME: INSTANT,
    "visit_id": pl.String(),
    "visit_start": INSTANT,
    "visit_duration_s": pl.Float64(),
}
# What the live map shows, each with its field.
_DESCRIBED = {
    "event": "event",
    "cause": "cause",
    "time": EVENT_TIME,
    "fence_id": "fence_id",
    "start": "visit_start",
    "duration_s": "visit_duration_s",
}
_EVENTS, _CAUSES = pl.Series(_EVENT_NAMES), pl.Series(_CAUSE_NAMES)
# A visit can begin, dwell and end within one batch.
_MOST_EVENTS_A_STAY = 3

# A track event's part of the hits or passages: the first, and one past the last.
Span = tuple[int, int]


class Geofence(ComputingTool, ReferringTool):
    """Follows each track in each fence, so nested and adjacent fences work. One row an event.

    An event has the observation's fields, `fence_id`, the fence's fields with `fence_` before
    them, `event`, `cause`, `event_time`, `visit_id`, `visit_start` and `visit_duration_s`.

    | `event` | `cause` | When |
    |---|---|---|
    | `enter`, `exit` | `moved` | the track was seen on one side and then on the other |
    | `enter`, `exit` | `crossed` | with `cross_within`, a leg passed through |
    | `enter`, `exit` | `condition` | the track stayed inside, and `where` became true or false |
    | `found` | `first_seen` | the track's first position is inside |
    | `found`, `lost` | `fence_changed` | the fence began, ended or changed, or the `match` did |
    | `lost` | `expired` | `time_window` ran out; the visit lasted until its last row |
    | `dwell` | `timer` | once, when a visit has lasted `dwell_after` |

    For one observation, visits that end come first, then crossings by time, then visits that
    begin; otherwise fences keep their order. A fence with an `end_time` counts from its `time`
    until then, by the clock, however old a track's last position is. A line or polygon is inside
    a fence when any part of it is.

    `exit_margin`, `confirm_after` and `dwell_after` may each name a fence's field and a unit, as
    in `dwell_after: free min`. A fence with null there has none. So has one with words, or with a
    negative or absurd number, and that raises the alarm `fences_unusable`.

    ```yaml
    visits: {tool: geofence, with: zones, exit_margin: 20 m, dwell_after: 30 min}
    ```
    """

    kind = "geofence"
    group = "Places"
    traits = Traits("broadcast", timers=True)

    with_: str = Field(alias="with")
    """The source, feed or step that has the fences."""
    match: dict[FieldName, str] = Field(default={})
    """Own fields, each with the fence's field that it must equal for the fence to count."""
    where: ExpressionOption | None = None
    """A condition on the row's fields and the `fence_` fields. False counts as outside. Null
    neither begins, confirms nor ends a visit. A row with no position is not tested."""
    events: OneOrMore[Event] = ()
    """Emits only these. By default all."""
    exit_margin: FenceDistance = quantity("0 m")
    """A visit ends only farther than this from the fence, so jitter on a border is one visit."""
    confirm_after: FenceDuration = quantity("0 s")
    """A visit counts only once a row this much later is still inside. Its first event comes on
    that row, dated at the first."""
    dwell_after: PositiveFenceDuration | None = None
    """Emits `dwell` when a visit has lasted this long, even with no new row."""
    cross_within: PositiveDuration | None = None
    """Counts a visit where the line between two positions outside, at most this far apart in
    time, passes through. Times are interpolated. Lines and polygons cross as their centres do.
    `where` must be true at its end, and not false at its start."""

    @property
    def _lookups(self) -> Lookups:
        return Lookups(self, {("where",): self.where.lookups() if self.where else ()})

    @property
    def needs(self) -> Set[Key]:
        return {"track", "time", "position"}

    @property
    def references(self) -> Sequence[Reference]:
        return [self.reference(self.with_, "position", match=self.match), *self._lookups.references]

    @property
    def in_time_order(self) -> bool:
        return True

    @property
    def raises(self) -> Events:
        prefix = self.prefix

        def describe(rows: pl.DataFrame) -> dict[str, pl.Series]:
            told = {name: rows[prefix + field] for name, field in _DESCRIBED.items()}
            return told | {"fence": _fence_names(rows, f"{prefix}fence_")}

        visits = OpenRecords(_LABEL, None, "phase", when_open=(_VISITING, _DWELLING))
        fault = None
        if self.events and not set(ENDINGS) < set(self.events):
            hint = "Remove `events`. A filter below this step may choose what the table shows."
            message = "It needs `exit`, `lost` and an event that begins a visit."
            fault = ConfigError(message, "events", hint=hint)
        left_out = [e for e in (*BEGINNINGS, *ENDINGS) if self.events and e not in self.events]
        withheld = [each for each in ENDINGS if each in left_out]
        episodes = Episodes(
            f"{prefix}visit_id",
            lambda rows: rows[f"{prefix}event"].is_in(ENDINGS),
            fault,
            (lambda rows: rows[f"{prefix}event"].is_in(withheld)) if withheld else None,
        )
        counted = Visits(prefix, left_out, bool(self.events) and {*self.events} <= {*ENDINGS})
        return Events("fence", describe, open_records=visits, episodes=episodes, visits=counted)

    def build(self, context: Context) -> Sequence[Operator]:
        own, fences = context.schema, reference_rows(context.referenced[self.with_])
        with under("with"):
            fences.check_ids()
            fences.check_inside()
        if self.events == ("dwell",) and self.dwell_after is None:
            raise ConfigError("Nothing can dwell.", "events", hint="Add `dwell_after: 30 min`.")
        if self.cross_within and isinstance(self.confirm_after, int) and self.confirm_after:
            log.warning("No row confirms a crossing, so with confirm_after none is counted.")

        lookups, looked_up = self._lookups.operators(own, context)
        tracker = _VisitTracker(self, context, looked_up, fences)
        broadcast = fences.broadcast(_LABEL)
        keys_too = (TIME, TRACK) if broadcast or self.cross_within else ()
        tested = dict.fromkeys((*POSITION, *self.match, *tracker.tested, *keys_too))
        last_position = [name for name in tested if name in looked_up.columns]
        may_be_edited = context.live or context.run_context.carries_state
        recall = Recall(last_position, positioned=True, for_rows=bool(self.cross_within))
        operator = TrackOperator(
            _LABEL,
            tracker.results.schema,
            tracker.follow,
            self.time_window,
            arrays={"track": _TRACK_STATE},
            pool=tracker.pool,
            recall=recall if may_be_edited or broadcast or self.cross_within else None,
            broadcasts=(broadcast,) if broadcast else (),
            wants=frozenset({EXPIRY, RETEST, TICK} if tracker.has_timers else {EXPIRY, RETEST}),
            has_fence_timers=tracker.has_timers,
            fence_fault=tracker.fault,
            distinct_by=(f"{self.prefix}event", f"{self.prefix}fence_id"),
            dated_by=self.prefix + EVENT_TIME,
            open_rows=tracker.open_visits,
        )
        return [*lookups, operator]


def _fence_names(rows: pl.DataFrame, prefix: str) -> pl.Series:
    """What the fence of each result is called, or else its id."""
    ids = rows[f"{prefix}id"]
    name = name_field(n.removeprefix(prefix) for n in rows.columns if n.startswith(prefix))
    if name is None or (names := rows[prefix + name]).dtype.is_nested():
        return ids
    if names.dtype != pl.String:
        names = column_as_text(names)
    if names.equals(ids):
        return ids
    # Two orders at one site have the site's name.
    told = (names + " (" + ids + ")").zip_with(ids.str.contains(ID_SEPARATOR, literal=True), names)
    return ids.zip_with(names.is_null() | (names == "") | (names == ids), told)


class _Condition:
    """The `where` setting, on pairs of a row and a fence."""

    def __init__(
        self,
        where: Expression,
        own: Schema,
        fences: ReferenceRows,
        named: Mapping[str, str],
        run: RunContext,
    ) -> None:
        """`named` has the fences' column for each name that stands for one."""
        self._fences = fences
        schema = own.with_columns({new: fences.rows[old].dtype for new, old in named.items()})
        schema = schema.inheriting(fences.schema, {old: new for new, old in named.items()})
        try:
            condition = where.condition(schema, run=run)
        except NoSuchFieldError as error:
            # A feed of fences may have yet to send it, under its own name for it.
            error.name = error.name.split(FENCE, 1)[-1]
            raise
        self._truth = condition.cast(pl.Int8).fill_null(_NULL)
        read = set(condition.meta.root_names())
        # Polars takes some names for patterns, and does not list those.
        self.own = [name for name in own.columns if name in read or name[0] in "^*"]
        self._theirs = {new: old for new, old in named.items() if new in read}

    def truth(self, rows: pl.DataFrame, row: Indexes, fence: Indexes) -> Codes:
        # With no column at all, a constant would have no rows to repeat for.
        columns = [rows_at(rows[name], row) for name in self.own or [X]]
        theirs = self._fences.rows
        columns += (rows_at(theirs[old], fence).alias(new) for new, old in self._theirs.items())
        truth: Codes = frame_of(columns).select_seq(self._truth).to_series().to_numpy()
        return truth


class _VisitTracker:
    """One step at work: from a batch of track events to its result rows."""

    def __init__(
        self, tool: Geofence, context: Context, looked_up: Schema, fences: ReferenceRows
    ) -> None:
        """`looked_up` is the rows' schema with the columns of the lookups in `where`."""
        own, run = context.schema, context.run_context
        self._fences, self._cross_within = fences, tool.cross_within
        self._keys = KeyMatch(tool.match, own, fences) if tool.match else None
        wanted = {*(tool.events or _EVENT_NAMES), *(ENDINGS if context.marks_events else ())}
        self._wanted = sum(1 << _EVENT_NAMES.index(each) for each in wanted)
        self.has_timers = fences.is_timed or tool.dwell_after is not None
        self.pool = Pool(_STAY, fences)
        fences.on_renumber = self.pool.renumber
        amounts = {"exit_margin": tool.exit_margin, "confirm_after": tool.confirm_after}
        self._amounts = FenceAmounts(amounts | {"dwell_after": tool.dwell_after or NEVER}, fences)
        self._records: Records = np.empty(0, _FENCE)
        self._margins: Floats | float = 0.0
        self._version = -1
        self._read_fences()

        self._copied = {
            name: "fence_id_field" if name == "id" else f"fence_{name}"
            for name in fences.fields
            if not (name == "id" and fences.schema.keys.id == "id")
        }
        kinds = {new: fences.fields[old] for old, new in self._copied.items()}
        added = {"fence_id": pl.String(), **kinds, **_EVENT_FIELDS}
        self._carried = {
            name: FENCE_POSITION[name]
            for name in POSITION
            if context.is_counted and name in fences.rows
        }
        places = {new: fences.rows[old].dtype for old, new in self._carried.items()}
        own = own.without(FENCE_POSITION.values()).with_columns(places)
        self.results = AddedFields(own, added, tool.prefix)
        self.results.copying(fences.schema, self._copied)
        self._no_results = self.results.schema.with_columns({DUE: pl.Int64()}).empty()

        self._condition = None
        if tool.where:
            plain = {new: old for old, new in self._copied.items()} | {"fence_id": ID}
            named = {tool.prefix + new: old for new, old in plain.items()}
            named |= {new: old for new, old in plain.items() if new not in own.columns}
            with under("where"):
                self._condition = _Condition(tool.where, looked_up, fences, named, run)
        # The columns of a row that `where` reads.
        self.tested = self._condition.own if self._condition else []

    def fault(self) -> str | None:
        self._read_fences()
        return self._amounts.fault

    def open_visits(self, _: object, latest: LatestRows) -> tuple[pl.DataFrame, Indexes]:
        """The event that began each, and then any `dwell`, on the track's latest row."""
        self._read_fences()
        stays, slots = self.pool.in_use()
        order = np.lexsort((stays["id"], stays["start"]))
        begun, dwelt = (order[stays["phase"][order] >= each] for each in (_VISITING, _DWELLING))
        order = np.concatenate([begun, dwelt])
        stays, events = stays[order], np.zeros(len(order), _EVENT)
        for name in ("fence", "id", "start", "cause"):
            events[name] = stays[name]
        events["at"], events["time"], events["due"] = np.arange(len(order)), stays["start"], NEVER
        events["event"] = np.where(np.isin(stays["cause"], _ENTERING), _ENTER, _FOUND)
        dwells = events[len(begun) :]
        # An edit may have taken the wait away.
        waits = self._records["dwell_after"][dwells["fence"]]
        dwells["time"] += np.where(waits == NEVER, 0, waits)
        dwells["event"], dwells["cause"] = _DWELL, _TIMER
        events["until"] = events["time"]
        is_wanted = self._wanted >> events["event"].astype(np.int64) & 1 == 1
        return self._as_rows(latest(slots[order]), events[is_wanted]), slots[order[is_wanted]]

    def follow(self, batch: TrackEvents) -> pl.DataFrame:
        rows = batch.rows
        self._read_fences()
        if batch.kind[0] == RETEST:
            positions = _last_positioned(rows, batch.earlier(1))
        elif (no_news := batch.kind >= LATE).any():
            positions = with_series(rows, null_where(rows[X], no_news))
        else:
            positions = rows
        hits, passages = self._hits(positions), _NO_PASSAGES
        if self._cross_within and batch.kind[0] != RETEST:
            passages = self._passages(positions, batch.earlier(1), self._cross_within)

        new_stays = len(hits) + len(passages)
        self.pool.reserve(new_stays)
        work = _VisitWork(
            batch.kind,
            batch.slot,
            batch.time,
            batch.clock,
            batch.digest,
            ints(rows[TIME]),
            hits,
            passages,
            self._records,
            batch.state["track"],
            batch.due,
            batch.fence_due,
            self.pool.records,
            self.pool.first,
            self.pool.free,
            np.empty(_MOST_EVENTS_A_STAY * (self.pool.used + new_stays), _EVENT),
            np.zeros(1, np.int64),
            self._wanted,
        )
        _follow(work, frozen(has_value(positions[X])), self.has_timers)
        if not work.emitted[0]:
            return self._no_results.clone()
        return self._as_rows(rows, work.events[: work.emitted[0]])

    def _read_fences(self) -> None:
        if self._version == self._fences.version:
            return
        self._version = self._fences.version
        self._records = records = np.empty(len(self._fences.ids), _FENCE)
        records["start"], records["end"] = self._fences.spans()
        self._ids = self._fences.ids
        records["replaced"] = records["follows"] = 0
        if self._fences.is_timed and self._ids.str.contains(VERSION).any():
            self._ids = self._ids.str.replace(VERSION, "")
            starts, ends = (
                pl.DataFrame({ID: self._ids, TIME: records[each]}).to_struct()
                for each in ("start", "end")
            )
            records["replaced"] = ends.is_in(starts.implode()).to_numpy()
            records["follows"] = starts.is_in(ends.implode()).to_numpy()
            records["end"] -= records["replaced"]
        records["digest"] = digest_texts(self._ids)
        records["confirm_after"] = self._amounts.of("confirm_after", 0)
        records["dwell_after"] = self._amounts.of("dwell_after", NEVER)
        self._margins = self._amounts.of("exit_margin", 0)

    def _hits(self, rows: pl.DataFrame) -> Records:
        row, fence, is_inside = self._fences.around(rows, Shapes.of(rows), self._margins)
        hits = np.empty(len(row), _HIT)
        hits["at"], hits["fence"], hits["inside"] = row, fence, is_inside
        hits["matches"] = self._keys.matching(rows, row, fence) if self._keys else True
        hits["holds"] = self._condition.truth(rows, row, fence) if self._condition else _TRUE
        return hits

    def _passages(self, rows: pl.DataFrame, before: pl.DataFrame, within: int) -> Records:
        """Where the legs from `before` to `rows` go into and out of fences."""
        duration = rows[TIME] - before[TIME]
        from_x = before[X].set((duration > within).fill_null(True), None)
        crossings = self._fences.index.crossings(
            floats(from_x), floats(before[Y]), floats(rows[X]), floats(rows[Y])
        )
        eligible = self._fences.eligible(rows, crossings.row, crossings.fence)
        row, fence = crossings.row[eligible], crossings.fence[eligible]
        shares = crossings.begin[eligible], crossings.end[eligible]
        start, length = ints(before[TIME].fill_null(0))[row], floats(duration)[row]
        enters, exits = (start + np.rint(share * length).astype(np.int64) for share in shares)
        fence_starts, fence_ends = self._fences.spans()
        counts = (fence_starts[fence] <= enters) & (exits <= fence_ends[fence])
        counts &= self._records["confirm_after"][fence] == 0
        if self._keys:
            counts &= self._keys.matching(rows, row, fence)
        if self._condition:
            counts &= self._condition.truth(rows, row, fence) == _TRUE
            counts &= self._condition.truth(before, row, fence) != _FALSE

        stretches = pl.DataFrame({"at": row, "fence": fence, "start": enters, "end": exits})
        stretches = stretches.filter(counts).with_columns(
            is_last=pl.struct("at", "fence").is_last_distinct()
        )
        # At one instant, a fence is left before its neighbour is entered, but never before itself.
        exit_rank = pl.when(pl.col("end") > pl.col("start")).then(0).otherwise(2)
        ends = [
            stretches.with_columns(time="start", event=_ENTER, rank=1),
            stretches.with_columns(time="end", event=_EXIT, rank=exit_rank),
        ]
        table = pl.concat(ends).sort("at", "time", "rank", "fence", maintain_order=True)
        passages = np.zeros(table.height, _PASSAGE)
        for name in ("at", "fence", "time", "start", "event", "is_last"):
            passages[name] = table[name].to_numpy()
        return passages

    def _as_rows(self, rows: pl.DataFrame, events: Records) -> pl.DataFrame:
        fence = events["fence"]
        values = {
            "fence_id": rows_at(self._ids, fence),
            **{new: rows_at(self._fences.rows[old], fence) for old, new in self._copied.items()},
            "event": rows_at(_EVENTS, events["event"]),
            "cause": rows_at(_CAUSES, events["cause"]),
            EVENT_TIME: instants(events["time"]),
            "visit_id": as_ids(events["id"]),
            "visit_start": instants(events["start"]),
            "visit_duration_s": seconds(events["until"] - events["start"]),
        }
        places = (
            rows_at(self._fences.rows[n], fence).alias(new) for n, new in self._carried.items()
        )
        rows = with_series(rows_at(rows, events["at"]), *places)
        return with_due(self.results.add(rows, values), events["due"])


def _last_positioned(latest: pl.DataFrame, recalled: pl.DataFrame) -> pl.DataFrame:
    """A track's latest row is whole, while an edit may test fields that were not recalled."""
    if not latest[X].has_nulls():
        return latest
    lacks = latest[X].is_null()
    return with_series(latest, *(each.zip_with(lacks, latest[each.name]) for each in recalled))


class _VisitWork(NamedTuple):
    """All that one batch is worked out from."""

    kinds: Codes
    slots: Indexes
    times: Ints
    clocks: Records
    digests: Digests
    row_times: Ints
    hits: Records
    passages: Records
    fences: Records
    tracks: Records
    due: Ints
    fence_due: Ints
    stays: Records
    first: Indexes
    free: Indexes
    events: Records
    # One number: how many of `events` are filled.
    emitted: Ints
    # One bit for each event to emit.
    wanted: int


@kernel
def _follow(work: _VisitWork, has_position: Flags, has_timers: bool) -> None:
    hits, passages = (0, 0), (0, 0)
    for at in range(len(work.kinds)):
        kind, slot = work.kinds[at], work.slots[at]
        hits = next_span(work.hits, hits, at)
        passages = next_span(work.passages, passages, at)
        prefetch_ahead(work.tracks, work.slots, at)
        soon = work.slots[min(at + AHEAD, len(work.slots) - 1)]
        prefetch(work.stays, work.first[soon])
        track = work.tracks[slot]
        if kind == FIRST:
            track["located"], track["judged"] = False, -NEVER

        if kind == TICK:
            # Timers that the clock has passed come first, and then those before the next row.
            for by_clock in (True, False):
                while _fire_next_timer(work, at, by_clock):
                    pass
            _set_timers(work, at)
        elif kind == EXPIRY:
            _expire(work, at)
        elif kind != LATE and has_position[at]:
            if work.first[slot] != END or hits[0] < hits[1] or passages[0] < passages[1]:
                _screen_passages(work, at, hits, passages)
                _end_visits(work, at, hits)
                _cross(work, at, hits, passages)
                _begin_visits(work, at, hits)
                work.due[slot] = NEVER
                if has_timers:
                    _set_timers(work, at)
            track["located"] = True


@inline
def _find_hit(work: _VisitWork, hits: Span, fence: int) -> int:
    low, high = hits
    while low < high:
        middle = (low + high) >> 1
        if work.hits[middle]["fence"] < fence:
            low = middle + 1
        else:
            high = middle
    return low if low < hits[1] and work.hits[low]["fence"] == fence else END


@inline
def _event_time(work: _VisitWork, at: int) -> int:
    return int(work.clocks[at]["date"] if work.kinds[at] == RETEST else work.times[at])


@inline
def _note_judged(work: _VisitWork, slot: int, time: int) -> None:
    work.tracks[slot]["judged"] = max(work.tracks[slot]["judged"], time)


@inline
def _standing(work: _VisitWork, at: int, hit: int, phase: int) -> int:
    """VISITING if the hit's fence counts for this track now; else the phase that says why not.

    A row counts at its own time, but takes back nothing that the clock has decided.
    """
    fence, now = work.fences[work.hits[hit]["fence"]], work.times[at]
    start, end, is_retest = fence["start"], fence["end"], work.kinds[at] == RETEST
    if not work.hits[hit]["matches"] or start > end:
        return _IGNORED
    holds = work.hits[hit]["holds"]
    if holds == _FALSE or (holds == _NULL and phase < _WAITING):
        # A stay that the clock has ended must still be known for that.
        judged = max(now, work.tracks[work.slots[at]]["judged"])
        return _IGNORED if phase >= _IGNORED and judged > end else _BARRED
    if phase == _IGNORED:
        now = max(now, work.tracks[work.slots[at]]["judged"])
    elif phase == _WAITING and is_retest:
        if is_missed(work.clocks[at], work.row_times[at], start, end):
            return _WAITING
    elif phase >= _UNCONFIRMED and (not is_retest or start <= work.clocks[at]["date"]):
        now = max(now, start)
    if now > end:
        return _IGNORED
    return _WAITING if now < start else _VISITING


@inline
def _end_visits(work: _VisitWork, at: int, hits: Span) -> None:
    slot, time = work.slots[at], _event_time(work, at)
    record = work.first[slot]
    while record != END:
        stay = work.stays[record]
        after = stay["next"]
        hit = _find_hit(work, hits, stay["fence"])
        standing = _IGNORED if hit == END else _standing(work, at, hit, stay["phase"])
        if standing != _VISITING:
            if work.kinds[at] == RETEST and stay["phase"] >= _UNCONFIRMED:
                _pass_to_new_version(work, at, hits, stay)
            if stay["phase"] >= _VISITING:
                event, cause = _LOST, _FENCE_CHANGED
                if work.kinds[at] != RETEST and (hit == END or standing == _BARRED):
                    event, cause = _EXIT, _MOVED if hit == END else _CONDITION
                _emit(work, at, stay, event, cause, time, NEVER)
                if work.kinds[at] == RETEST and hit != END and standing == _IGNORED:
                    _note_judged(work, slot, work.times[at])
            stay["phase"] = standing
        # The margin keeps a visit going, but nothing else.
        if hit == END or (stay["phase"] < _UNCONFIRMED and not work.hits[hit]["inside"]):
            pool.remove(work.stays, work.first, work.free, slot, record)
        record = after


@inline
def _begin_visits(work: _VisitWork, at: int, hits: Span) -> None:
    slot, time, is_row = work.slots[at], _event_time(work, at), work.kinds[at] != RETEST
    for hit in range(hits[0], hits[1]):
        fence = work.hits[hit]["fence"]
        if not work.hits[hit]["inside"]:
            if work.fences[fence]["follows"]:
                _wait_in_margin(work, at, hit)
            continue
        record = pool.find(work.stays, work.first, slot, fence)
        cause = _FENCE_CHANGED
        if record == END:
            record = pool.add(work.stays, work.first, work.free, slot, fence)
            work.stays[record]["phase"] = _NO_STAY
            if is_row:
                cause = _MOVED if work.tracks[slot]["located"] else _FIRST_SEEN
        stay = work.stays[record]
        if is_row and stay["phase"] == _BARRED:
            cause = _CONDITION

        if stay["phase"] < _UNCONFIRMED:
            stay["phase"], stay["cause"] = _standing(work, at, hit, stay["phase"]), cause
            if stay["phase"] == _VISITING:
                start = min(max(time, work.fences[fence]["start"]), work.fences[fence]["end"])
                _open(work, at, stay, cause, start)
        if stay["phase"] == _UNCONFIRMED:
            confirms = is_row and work.hits[hit]["holds"] == _TRUE
            _confirm(work, at, stay, time if confirms else stay["start"], NEVER)
        # A visit can be confirmed after its dwell was due.
        if is_row and _dwell_due(work, stay) < time:
            _dwell(work, at, stay, NEVER)


@inline
def _wait_in_margin(work: _VisitWork, at: int, hit: int) -> None:
    slot, fence = work.slots[at], work.hits[hit]["fence"]
    is_new = pool.find(work.stays, work.first, slot, fence) == END
    if is_new and _standing(work, at, hit, _NO_STAY) == _WAITING:
        stay = work.stays[pool.add(work.stays, work.first, work.free, slot, fence)]
        stay["phase"], stay["cause"] = _WAITING, _IN_MARGIN


@inline
def _open(work: _VisitWork, at: int, stay: Record, cause: int, start: int) -> None:
    stay["phase"], stay["cause"], stay["start"] = _UNCONFIRMED, cause, start
    stay["id"] = mix(mix(work.digests[at], work.fences[stay["fence"]]["digest"]), start)


@inline
def _confirm(work: _VisitWork, at: int, stay: Record, seen: int, due: int) -> None:
    """Announce a visit if the track was still seen inside long enough after its start."""
    wait = work.fences[stay["fence"]]["confirm_after"]
    if wait == 0 or seen - stay["start"] >= wait:
        stay["phase"] = _VISITING
        event = _ENTER if stay["cause"] <= _CROSSED or stay["cause"] == _CONDITION else _FOUND
        _emit(work, at, stay, event, stay["cause"], stay["start"], due)


@inline
def _dwell(work: _VisitWork, at: int, stay: Record, due: int) -> None:
    time, stay["phase"] = _dwell_due(work, stay), _DWELLING
    _emit(work, at, stay, _DWELL, _TIMER, time, due)


@inline
def _screen_passages(work: _VisitWork, at: int, hits: Span, passages: Span) -> None:
    """A leg crosses a fence only if the track is outside it at both ends."""
    for index in range(passages[0], passages[1]):
        passage = work.passages[index]
        hit = _find_hit(work, hits, passage["fence"])
        was_in = pool.find(work.stays, work.first, work.slots[at], passage["fence"]) != END
        passage["counts"] = not was_in and (hit == END or not work.hits[hit]["inside"])


@inline
def _cross(work: _VisitWork, at: int, hits: Span, passages: Span) -> None:
    slot = work.slots[at]
    for index in range(passages[0], passages[1]):
        passage = work.passages[index]
        if not passage["counts"]:
            continue
        record = pool.add(work.stays, work.first, work.free, slot, passage["fence"])
        stay = work.stays[record]
        _open(work, at, stay, _CROSSED, passage["start"])
        stay["phase"] = _VISITING
        hit = _find_hit(work, hits, passage["fence"])
        ends_in_margin = hit != END and _standing(work, at, hit, _NO_STAY) == _VISITING
        if not (passage["event"] == _EXIT and passage["is_last"] and ends_in_margin):
            _emit(work, at, stay, passage["event"], _CROSSED, passage["time"], NEVER)
            pool.remove(work.stays, work.first, work.free, slot, record)
        elif _dwell_due(work, stay) < work.times[at]:
            _dwell(work, at, stay, NEVER)


@inline
def _fence_due(work: _VisitWork, stay: Record) -> int:
    if stay["phase"] <= _IGNORED:
        return NEVER
    fence = work.fences[stay["fence"]]
    # A fence counts from the very instant that it begins.
    return int(fence["start"] - 1 if stay["phase"] == _WAITING else fence["end"])


@inline
def _dwell_due(work: _VisitWork, stay: Record) -> int:
    wait = work.fences[stay["fence"]]["dwell_after"]
    return int(stay["start"] + wait) if stay["phase"] == _VISITING and wait != NEVER else NEVER


@inline
def _timer(work: _VisitWork, at: int, stay: Record, is_dwell: bool) -> tuple[int, int]:
    """When a timer is due on the track's clock, and on the fences'. One at least is NEVER."""
    row_time = work.row_times[at]
    if is_dwell:
        # A visit that no row has shown yet has only the fences' clock to go by.
        due = _dwell_due(work, stay)
        return (NEVER, due) if stay["start"] > row_time else (due, NEVER)
    fence = work.fences[stay["fence"]]
    missed = is_missed(work.clocks[at], row_time, fence["start"], fence["end"])
    return NEVER, NEVER if missed and stay["phase"] == _WAITING else _fence_due(work, stay)


@inline
def _set_timers(work: _VisitWork, at: int) -> None:
    slot, soonest, soonest_fence = work.slots[at], NEVER, NEVER
    record = work.first[slot]
    while record != END:
        for is_dwell in (True, False):
            due, fence_due = _timer(work, at, work.stays[record], is_dwell)
            soonest, soonest_fence = min(soonest, due), min(soonest_fence, fence_due)
        record = work.stays[record]["next"]
    work.due[slot], work.fence_due[slot] = soonest, soonest_fence


@inline
def _fire_next_timer(work: _VisitWork, at: int, by_clock: bool) -> bool:
    clock = work.clocks[at]
    first, whose, dwells = (NEVER, NEVER), END, False
    record = work.first[work.slots[at]]
    while record != END:
        stay = work.stays[record]
        for is_dwell in (True, False):
            due = _dwell_due(work, stay) if is_dwell else _fence_due(work, stay)
            by_track, by_fences = _timer(work, at, stay, is_dwell)
            is_overdue = by_track < work.times[at]
            if not by_clock:
                fired, has_passed = NEVER, is_overdue or due < clock["row"]
            else:
                fired = max(by_fences, clock["earliest"])
                fired = max(by_track + clock["lead"], clock["known"]) if is_overdue else fired
                has_passed = fired < clock["now"]
            if has_passed and (fired, due) < first:
                first, whose, dwells = (fired, due), record, is_dwell
        record = stay["next"]
    if whose != END:
        fired = first[0] - clock["lead"] if by_clock else NEVER
        _fire(work, at, work.stays[whose], dwells, fired)
    return whose != END


@inline
def _fire(work: _VisitWork, at: int, stay: Record, is_dwell: bool, fired: int) -> None:
    due = _fence_due(work, stay)
    # A fence may end by the clock before a slow track's own time has come to its dwell.
    if is_dwell or _dwell_due(work, stay) <= due < NEVER:
        _dwell(work, at, stay, fired)
    elif _hand_over(work, at, stay, due):
        _note_judged(work, work.slots[at], due + 1)
    elif stay["phase"] == _WAITING and stay["cause"] == _IN_MARGIN:
        record = pool.find(work.stays, work.first, work.slots[at], stay["fence"])
        pool.remove(work.stays, work.first, work.free, work.slots[at], record)
    elif stay["phase"] == _WAITING:
        _open(work, at, stay, _FENCE_CHANGED, due + 1)
        _confirm(work, at, stay, due + 1, fired)
    else:
        if stay["phase"] >= _VISITING:
            end = due + work.fences[stay["fence"]]["replaced"]
            _emit(work, at, stay, _LOST, _FENCE_CHANGED, end, fired)
        stay["phase"] = _IGNORED
        _note_judged(work, work.slots[at], due + 1)


@inline
def _hand_over(work: _VisitWork, at: int, stay: Record, due: int) -> bool:
    """Where one version of a fence ends as the next begins, a visit to both goes on."""
    digest, old, new = work.fences[stay["fence"]]["digest"], END, END
    record = work.first[work.slots[at]]
    while record != END:
        other = work.stays[record]
        if work.fences[other["fence"]]["digest"] == digest and _fence_due(work, other) == due:
            old, new = (old, record) if other["phase"] == _WAITING else (record, new)
        record = other["next"]
    if old == END or new == END:
        return False
    _pass_on(work.stays[old], work.stays[new])
    return True


@inline
def _pass_to_new_version(work: _VisitWork, at: int, hits: Span, stay: Record) -> None:
    """The same, where a refreshed source brings a version that has already begun."""
    slot, digest = work.slots[at], work.fences[stay["fence"]]["digest"]
    for hit in range(hits[0], hits[1]):
        fence = work.hits[hit]["fence"]
        if (
            work.fences[fence]["digest"] == digest
            and pool.find(work.stays, work.first, slot, fence) == END
            and _standing(work, at, hit, stay["phase"]) == _VISITING
        ):
            _note_judged(work, slot, work.fences[fence]["start"])
            _pass_on(stay, work.stays[pool.add(work.stays, work.first, work.free, slot, fence)])
            return


@inline
def _pass_on(old: Record, new: Record) -> None:
    new["start"], new["id"], new["cause"] = old["start"], old["id"], old["cause"]
    new["phase"], old["phase"] = old["phase"], _IGNORED


@inline
def _expire(work: _VisitWork, at: int) -> None:
    slot, time = work.slots[at], work.times[at]
    while work.first[slot] != END:
        stay = work.stays[work.first[slot]]
        if stay["phase"] >= _VISITING:
            _emit(work, at, stay, _LOST, _EXPIRED, time, time)
        pool.remove(work.stays, work.first, work.free, slot, work.first[slot])
    work.due[slot] = NEVER


@inline
def _emit(
    work: _VisitWork,
    at: int,
    stay: Record,
    event: int,
    cause: int,
    time: int,
    due: int,
) -> None:
    if not work.wanted >> event & 1:
        return
    out = work.events[work.emitted[0]]
    work.emitted[0] += 1
    out["at"], out["event"], out["cause"], out["due"] = at, event, cause, due
    out["fence"], out["start"], out["id"] = stay["fence"], stay["start"], stay["id"]
    out["time"] = max(time, out["start"])
    until = work.row_times[at] if cause == _EXPIRED else time
    out["until"] = max(until, out["start"])
