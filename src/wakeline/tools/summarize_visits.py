from collections.abc import Sequence, Set
from datetime import datetime
from typing import Literal

import numpy as np
import polars as pl

from wakeline.core.units import to_instant
from wakeline.plugin import (
    DAY,
    HIDDEN,
    INSTANT,
    POSITION,
    SECOND,
    TIME,
    TRACK,
    ComputingTool,
    ConfigError,
    Context,
    FieldName,
    GatherOperator,
    Ints,
    Key,
    OnceOperator,
    OneOrMore,
    Operator,
    RunError,
    Schema,
    TimeZone,
    Traits,
    ints,
)
from wakeline.plugin.events import BEGINNINGS, ENDINGS
from wakeline.tools.shared.aggregation import local_days, midnights
from wakeline.tools.shared.result_rows import (
    END,
    SPAN_AND_DURATION,
    ResultRows,
    picked,
    span_and_duration,
    track_columns,
    types_of,
)

_VISIT, _EVENT, _START, _UNTIL, _ROW, _BEGAN, _ENDED = (
    f"{HIDDEN}{name}" for name in ("visit", "event", "start", "until", "row", "began", "ended")
)
_NEEDED = ("event", "visit_id", "visit_start", "visit_duration_s")
_ENDS_REMEMBERED = 30 * DAY
_FIELDS = {**SPAN_AND_DURATION, "is_open": pl.Boolean(), "began": pl.String(), "ended": pl.String()}


class SummarizeVisits(ComputingTool):
    """Makes one row a visit from `geofence` events, also from stored ones. Batch only.

    A visit has the track's and the fence's fields, `visit_id`, `start_time`, `end_time`,
    `duration_s`, `is_open`, and the events with which it `began` and `ended`. It lies where its
    first event does. One whose end is not among the events is open, and has no `end_time`. With
    `new_rows_only` it waits for the run that has its end. The events of one track must fit in
    memory, but not those of all.

    ```yaml
    calls: {tool: summarize_visits, by_day: true, time_zone: Europe/Berlin}
    ```
    """

    kind = "summarize_visits"
    group = "Summaries"
    traits = Traits("track", batch_only=True, restates="visit")

    by_day: bool = False
    """Whether a visit is cut at each midnight, to give a row for each `day` of it."""
    time_zone: TimeZone = "UTC"
    """Whose midnight that is, such as `Europe/Berlin`."""
    open_until: Literal["run_time", "midnight"] | datetime | None = None
    """The time up to which an open visit's duration counts: that of the run, the last midnight
    before it, or a given one. By default its `duration_s` is null."""
    keep: OneOrMore[FieldName] = ()
    """Further fields to pass on, as they are in a visit's first event."""
    event_prefix: str = ""
    """The `prefix` of the `geofence` step, if it had one."""

    @property
    def needs(self) -> Set[Key]:
        return {"track"}

    def build(self, context: Context) -> Sequence[Operator]:
        own, names = context.schema, [self.event_prefix + name for name in _NEEDED]
        if missing := [name for name in names if name not in own.fields]:
            raise ConfigError(
                f"These rows are not geofence events: they have no field '{missing[0]}'.",
                hint="Put a geofence step above. If it has a prefix, give that as `event_prefix`.",
            )
        carried = self._carried(own)
        added = {**({"day": pl.String()} if self.by_day else {}), **_FIELDS}
        result_rows = ResultRows(own, carried, added, self.prefix)
        open_until = self._open_until(context.run_context.run_time)

        def keep(rows: pl.DataFrame) -> pl.DataFrame:
            return picked(rows, carried).hstack(_events(*(rows[name] for name in names)))

        def finish(events: pl.DataFrame) -> pl.DataFrame:
            visits = _visits(events, open_until)
            visit, values = self._pieces(visits, is_counted=open_until is not None)
            firsts = picked(events, [*carried, _VISIT]).gather(visits[_ROW].gather(visit))
            return result_rows.make(firsts, values)

        def carry(events: pl.DataFrame, now: int) -> tuple[pl.DataFrame, pl.DataFrame]:
            ended, waiting = _ended_and_open(events)
            return finish(ended) if ended.height else ended, waiting

        order = [TIME, TRACK, _VISIT]
        gather = GatherOperator(result_rows.schema, keep, [TRACK], finish, order, carry=carry)
        if not context.run_context.carries_state:
            return [gather]
        if self.open_until:
            message = "With `new_rows_only` a visit is given once, when it has ended."
            raise ConfigError(message, "open_until", hint="Leave this out.")
        # A repeat of an end may come in a later run.
        event, visit = (pl.col(name).cast(pl.String) for name in names[:2])
        end = pl.when(event.is_in(ENDINGS)).then(pl.concat_str(visit, TRACK, separator=" "))
        return [OnceOperator(own, end, _ENDS_REMEMBERED), gather]

    def _carried(self, own: Schema) -> dict[str, pl.DataType]:
        of_fence = [name for name in own.fields if name.startswith(f"{self.event_prefix}fence_")]
        names = [*of_fence, f"{self.event_prefix}visit_id", *(set(POSITION) & own.columns.keys())]
        kept = track_columns(own) | types_of(own, self.keep, "keep")
        return kept | {name: kind for name, kind in own.columns.items() if name in names}

    def _open_until(self, run_time: int) -> int | None:
        if isinstance(self.open_until, datetime):
            return to_instant(self.open_until)
        if self.open_until == "midnight":
            return int(midnights(self._days(np.array([run_time])), self.time_zone)[0])
        return run_time if self.open_until else None

    def _days(self, times: Ints) -> Ints:
        days, day = local_days(times, self.time_zone)
        return days[day]

    def _pieces(
        self, visits: pl.DataFrame, *, is_counted: bool
    ) -> tuple[Ints, dict[str, pl.Series]]:
        """The visit that each result is of, and its new fields."""
        start, until = ints(visits[_START]), ints(visits[_UNTIL])
        visit, values = np.arange(visits.height), {}
        if self.by_day:
            first = self._days(start)
            # A visit that ends at midnight has no part in the next day.
            counts = self._days(np.maximum(until - 1, start)) - first + 1
            visit = visit.repeat(counts)
            day = np.arange(len(visit)) + (first - (np.cumsum(counts) - counts))[visit]
            start = np.maximum(start[visit], midnights(day, self.time_zone))
            until = np.minimum(until[visit], midnights(day + 1, self.time_zone))
            values["day"] = pl.Series(day).cast(pl.Date).cast(pl.String)

        is_first = pl.Series(np.diff(visit, prepend=-1) > 0)
        is_last = pl.Series(np.diff(visit, append=visits.height) > 0)
        ended = visits[_ENDED].gather(visit)
        is_open = is_last & ended.is_null()
        values |= span_and_duration(start, until)
        for name in [END] if is_counted else [END, "duration_s"]:
            values[name] = pl.select(pl.when(~is_open).then(values[name])).to_series()
        began = visits[_BEGAN].gather(visit).set(~is_first, None)
        return visit, {
            **values,
            "is_open": is_open,
            "began": began,
            "ended": ended.set(~is_last, None),
        }


def _events(
    event: pl.Series, visit: pl.Series, start: pl.Series, duration: pl.Series
) -> pl.DataFrame:
    """What matters of each event, in types that do not depend on how it was stored."""
    if len(start) and start.dtype != INSTANT:
        raise ConfigError(
            f"'{start.name}' is not a time.",
            hint=f"Give its source `fields: {{{start.name}: time}}`.",
        )
    start, seconds = start.cast(pl.Int64), duration.cast(pl.Float64, strict=False)
    for each in (event, visit, start, seconds):
        if each.null_count():
            hint = "Leave out the rows that are not events, with filter_by_expression."
            raise RunError(f"A row has no usable '{each.name}'.", hint=hint)
    until = start + (seconds * SECOND).round().cast(pl.Int64)
    return pl.DataFrame(
        {_EVENT: event.cast(pl.String), _VISIT: visit.cast(pl.String), _START: start, _UNTIL: until}
    )


def _ended_and_open(events: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Of an open visit, only the first event matters."""
    has_ended = pl.col(_EVENT).is_in(ENDINGS).any().over(TRACK, _VISIT)
    waiting = events.filter(~has_ended).sort(~pl.col(_EVENT).is_in(BEGINNINGS), _UNTIL)
    return events.filter(has_ended), waiting.unique([TRACK, _VISIT], keep="first")


def _visits(events: pl.DataFrame, open_until: int | None) -> pl.DataFrame:
    event, until = pl.col(_EVENT), pl.col(_UNTIL)
    begins, ends = event.is_in(BEGINNINGS), event.is_in(ENDINGS)
    in_order = events.with_row_index(_ROW).sort(~begins, until, maintain_order=True)
    visits = in_order.group_by(TRACK, _VISIT).agg(
        pl.col(_ROW, _START).first(),
        until.max(),
        pl.when(begins).then(event).max().alias(_BEGAN),
        pl.when(ends).then(event).max().alias(_ENDED),
    )
    longer = pl.max_horizontal(until, pl.lit(open_until, pl.Int64))
    return visits.with_columns(pl.when(pl.col(_ENDED).is_null()).then(longer).otherwise(until))
