"""One geofence step at work: from a batch of moments to its event rows."""

import numpy as np
import polars as pl

from wakeline.core.columns import INSTANT, TIME, X
from wakeline.core.digest import as_ids
from wakeline.core.frames import has_value, rows_at, with_series
from wakeline.core.kernel import Records, frozen, ints
from wakeline.core.moments import DUE, LATE, RETEST, Moments
from wakeline.core.pool import Pool
from wakeline.core.schema import Schema
from wakeline.core.units import NEVER
from wakeline.tools.geofence import visits
from wakeline.tools.geofence.evidence import NO_PASSAGES, Evidence
from wakeline.tools.geofence.layout import CAUSE_NAMES, EVENT, EVENT_NAMES, STAY, Rules, Work
from wakeline.tools.parts.changing_rows import ChangingRows
from wakeline.tools.parts.reference_rows import ReferenceRows
from wakeline.tools.parts.results import EVENT_TIME, Results, instants, seconds

_EVENT_FIELDS = {
    "event": pl.String(),
    "cause": pl.String(),
    EVENT_TIME: INSTANT,
    "visit_id": pl.String(),
    "visit_start": INSTANT,
    "visit_duration_s": pl.Float64(),
}
_EVENTS, _CAUSES = pl.Series(EVENT_NAMES), pl.Series(CAUSE_NAMES)
# A visit can begin, dwell and end within one batch.
_MOST_EVENTS_A_STAY = 3


class Watch:
    def __init__(
        self,
        own: Schema,
        fences: ReferenceRows,
        evidence: Evidence,
        rules: Rules,
        cross_within: int | None,
        prefix: str,
    ) -> None:
        self._fences, self._evidence, self._rules = fences, evidence, rules
        self._cross_within = cross_within
        self.has_timers = fences.is_timed or rules.dwell_after != NEVER
        self.pool = Pool(STAY, fences)
        if isinstance(fences, ChangingRows):
            fences.on_renumber = self.pool.renumber

        self._copied = {
            name: "fence_id_field" if name == "id" else f"fence_{name}"
            for name in fences.fields
            if not (name == "id" and fences.schema.keys.id == "id")
        }
        kinds = {new: fences.fields[old] for old, new in self._copied.items()}
        self._results = Results(own, {"fence_id": pl.String(), **kinds, **_EVENT_FIELDS}, prefix)
        self.schema = self._results.schema

    def follow(self, moments: Moments) -> pl.DataFrame:
        rows = moments.rows
        if moments.kind[0] == RETEST:
            positions = moments.earlier(1)
        elif (no_news := moments.kind >= LATE).any():
            positions = rows.with_columns(rows[X].set(pl.Series(no_news), None))
        else:
            positions = rows
        hits, passages = self._evidence.hits(positions), NO_PASSAGES
        if self._cross_within and moments.kind[0] != RETEST:
            passages = self._evidence.passages(positions, moments.earlier(1), self._cross_within)

        new_stays = len(hits) + len(passages)
        self.pool.reserve(new_stays)
        work = Work(
            moments.kind,
            moments.slot,
            moments.time,
            moments.clock,
            moments.digest,
            ints(rows[TIME]),
            hits,
            passages,
            self._evidence.fences,
            moments.state["track"],
            moments.due,
            moments.fence_due,
            self.pool.records,
            self.pool.first,
            self.pool.free,
            np.empty(_MOST_EVENTS_A_STAY * (self.pool.used + new_stays), EVENT),
            np.zeros(1, np.int64),
        )
        has_position = frozen(has_value(positions[X]))
        visits.follow(work, self._rules, has_position, self.has_timers)
        return self._as_rows(rows, work.events[: work.emitted[0]])

    def _as_rows(self, rows: pl.DataFrame, events: Records) -> pl.DataFrame:
        fence = events["fence"]
        values = {
            "fence_id": rows_at(self._fences.ids, fence),
            **{new: rows_at(self._fences.rows[old], fence) for old, new in self._copied.items()},
            "event": rows_at(_EVENTS, events["event"]),
            "cause": rows_at(_CAUSES, events["cause"]),
            EVENT_TIME: instants(events["time"]),
            "visit_id": as_ids(events["id"]),
            "visit_start": instants(events["start"]),
            "visit_duration_s": seconds(events["until"] - events["start"]),
        }
        due = pl.Series(DUE, events["due"])
        rows = self._results.add(rows_at(rows, events["moment"]), values)
        return with_series(rows, due.set(due == NEVER, None))
