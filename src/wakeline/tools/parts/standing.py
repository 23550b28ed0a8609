"""Keeps the answers of `inside()` and `near()` true to each track's last known position."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from wakeline.core.columns import POSITION, TIME, TRACK, X
from wakeline.core.digest import digest_texts
from wakeline.core.frames import has_value, only, rows_at, with_series
from wakeline.core.kernel import Records, frozen, ints
from wakeline.core.moments import LATE, RETEST, TICK, Moments
from wakeline.core.operators import Recall
from wakeline.core.schema import Schema
from wakeline.core.units import NEVER
from wakeline.expr.lookups import Place
from wakeline.geo.shapes import Shapes
from wakeline.tools.parts import standing_loop
from wakeline.tools.parts.reference_rows import ReferenceRows
from wakeline.tools.parts.standing_loop import ANSWER, HIT, STANDING, Work

_STATE = "standing"


class Answered(NamedTuple):
    """A row for each row or expiry among the moments, and for each change of the answers."""

    rows: pl.DataFrame
    # ANSWER records, one a row.
    answers: Records


class Standing:
    """For a track operator that takes on its state and timers."""

    def __init__(self, fences: Mapping[Place, ReferenceRows], schema: Schema) -> None:
        self._fences = fences
        self.is_timed = any(each.is_timed for each in fences.values())
        self.wants = frozenset({RETEST, TICK} if self.is_timed else {RETEST})
        self.arrays = {_STATE: STANDING}
        self._position = [name for name in POSITION if name in schema.columns]
        self.recall = Recall(self._position, positioned=True, for_rows=False)
        self._questions = "\n".join(place.column for place in fences)
        self._digest: np.uint64 | None = None
        self._spans: dict[Place, tuple[int, Records]] = {}

    def follow(self, moments: Moments) -> Answered:
        rows = positions = moments.rows
        if moments.kind.max() > LATE:
            positions = self._last_known(moments)
        if self._digest is None:
            self._digest = digest_texts(pl.Series([self._questions]))[0]
        hits = self._hits(positions)
        work = Work(
            moments.kind,
            moments.slot,
            moments.time,
            moments.clock,
            ints(rows[TIME]),
            frozen(has_value(positions[X])),
            hits,
            moments.state[_STATE],
            moments.fence_due,
            # Each hit may begin and end, by the clock and again by a row.
            np.empty(rows.height + 4 * len(hits) * self.is_timed, ANSWER),
            np.zeros(1, np.int64),
        )
        standing_loop.follow(work, self._digest, self.is_timed)
        answers = work.answers[: work.answered[0]]
        if positions is not rows:
            rows = rows_at(rows, answers["moment"])
        return Answered(self._with_answers(rows, answers["bits"], answers["is_known"]), answers)

    def at_own_time(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Rows with their answers, whatever their tracks did."""
        hits, bits = self._hits(rows), np.zeros(rows.height, np.int64)
        time = ints(rows[TIME])[hits["moment"]]
        hits = hits[(hits["start"] <= time) & (time <= hits["end"])]
        np.bitwise_or.at(bits, hits["moment"], hits["bit"])
        return self._with_answers(rows, bits, has_value(rows[X]))

    def _with_answers(self, rows: pl.DataFrame, bits: Records, is_known: Records) -> pl.DataFrame:
        columns = [
            pl.Series(place.column, bits >> number & 1 == 1)
            for number, place in enumerate(self._fences)
        ]
        if not is_known.all():
            columns = [each.set(pl.Series(~is_known), None) for each in columns]
        return with_series(rows, *columns)

    def _last_known(self, moments: Moments) -> pl.DataFrame:
        """A repeated row that has no position is tested at the last that its track had."""
        rows = only(moments.rows, (*self._position, TIME, TRACK))
        lacks = (moments.kind > LATE) & ~has_value(rows[X])
        if not lacks.any():
            return rows
        before, mask = moments.earlier(1), pl.Series(lacks)
        return with_series(rows, *(each.zip_with(mask, rows[each.name]) for each in before))

    def _hits(self, rows: pl.DataFrame) -> Records:
        shapes, parts = Shapes.of(rows), []
        for number, (place, fences) in enumerate(self._fences.items()):
            if place.relation == "near":
                row, fence, _ = fences.index.near(shapes, place.distance)
            else:
                row, fence = fences.index.relate(shapes, "intersects")
            eligible = fences.eligible(rows, row, fence)
            row, fence = row[eligible], fence[eligible]
            hits = np.empty(len(row), HIT)
            hits["moment"], hits["bit"] = row, 1 << number
            starts, ends = self._spans_of(place) if fences.is_timed else (None, None)
            hits["start"] = -NEVER if starts is None else starts[fence]
            hits["end"] = NEVER if ends is None else ends[fence]
            parts.append(hits)
        if len(parts) == 1:
            return parts[0]
        hits = np.concatenate(parts, dtype=HIT)
        return hits[np.argsort(hits["moment"], kind="stable")]

    def _spans_of(self, place: Place) -> Records:
        fences = self._fences[place]
        if place not in self._spans or self._spans[place][0] != fences.version:
            self._spans[place] = fences.version, np.stack(fences.spans())
        return self._spans[place][1]
