"""Keeps rows that are dated ahead from making the rest of their track late."""

import polars as pl

from wakeline.core.columns import NOW, RECEIVED, TIME, TRACK
from wakeline.core.rejects import reject
from wakeline.core.schema import Schema, conform
from wakeline.core.units import MINUTE
from wakeline.engine.outcome import Outcome
from wakeline.store.checkpoints import Checkpoints

HELD = "held rows"
MAX_FUTURE = 10 * MINUTE
TOO_EARLY = "Its time is further ahead of its receipt than `max_future` allows."
PASSES_AHEAD = MINUTE


def too_early(
    rows: pl.DataFrame, received: int | pl.Series, max_future: int | None
) -> pl.Series | None:
    """Which rows of tracks are dated too far ahead; None if there are none."""
    if TRACK not in rows or TIME not in rows:
        return None
    found = rows[TIME] - received > (MAX_FUTURE if max_future is None else max_future)
    return found if found.any() else None


class EarlyRows:
    def __init__(self, feed: str, max_future: int | None, store: Checkpoints) -> None:
        self._feed, self._name = feed, f"{feed}/{HELD}"
        self._max_future = MAX_FUTURE if max_future is None else max_future
        saved = store.whole_state(self._name)
        # Their NOW is when they leave, and they are in that order.
        self._held = pl.DataFrame() if saved is None else saved
        self.has_changes = False

    @property
    def is_empty(self) -> bool:
        return self._held.is_empty()

    def admit(
        self, rows: pl.DataFrame | None, schema: Schema, now: int, outcome: Outcome
    ) -> pl.DataFrame | None:
        """Of the held rows and these, which have RECEIVED and NOW, all that may pass by `now`."""
        if rows is None:
            if self.is_empty or self._held[NOW][0] > now:
                return None
            rows = schema.with_columns({RECEIVED: pl.Int64(), NOW: pl.Int64()}).empty()
        if not (schema.has("track") and schema.has("time")):
            return rows
        if (
            self.is_empty
            and not (rows[TIME] - rows[RECEIVED] > min(PASSES_AHEAD, self._max_future)).any()
        ):
            return rows

        ahead = pl.col(TIME) - pl.col(RECEIVED)
        # A feed's log has such rows only from an earlier release, or from before an edit.
        outcome.set_aside(self._feed, reject(rows.filter(ahead > self._max_future), TOO_EARLY))
        rows = pl.concat([conform(self._held, rows.schema), rows.filter(ahead <= self._max_future)])

        # Nor may a row overtake an earlier one of its track that is being held.
        is_held = (ahead > PASSES_AHEAD) | (pl.int_range(pl.len()) < self._held.height)
        rows = rows.with_columns(pl.when(is_held).then(TIME).alias(HELD))
        first_held = pl.col(HELD).cum_min().forward_fill().over(TRACK)
        leaves = (
            pl.when(pl.col(TIME) >= first_held).then(pl.max_horizontal(TIME, NOW)).otherwise(NOW)
        )
        rows = rows.with_columns(leaves.alias(NOW)).drop(HELD).sort(NOW, maintain_order=True)
        held = rows.filter(pl.col(NOW) > now)
        self.has_changes |= not held.equals(self._held)
        self._held = held
        return rows.head(rows.height - held.height)

    def save(self, store: Checkpoints) -> None:
        if self.has_changes:
            store.drop_state(self._name)
            if not self.is_empty:
                store.add_state(self._name, self._held)
