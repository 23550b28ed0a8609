"""Where a feed's tracks are now. It reads the feed's log only when it is asked."""

import time
from collections.abc import Iterator

import polars as pl

from wakeline.core.clock import wall_time
from wakeline.core.columns import HIDDEN, RECEIVED, TIME, TRACK, X, Y
from wakeline.core.connector import Recording
from wakeline.core.receiving import ReceivingFeed
from wakeline.engine.early_rows import PASSES_AHEAD
from wakeline.workspace.hosting.hosted_feed import HostedFeed

MOST_TRACKS = 50_000
# Trails are long in a small fleet, and short in a large one.
_MOST_POSITIONS = 40_000
_LONGEST_TRAIL = 60
_MOST_ROWS_READ = 200_000
_LOOK_BACK_S = 0.5

# What makes a row late.
_CLOCK = f"{HIDDEN}clock"
_POSITIONS = {
    "track": pl.String(),
    "time": pl.Int64(),
    "clock": pl.Int64(),
    "x": pl.Float64(),
    "y": pl.Float64(),
    "heading": pl.Int16(),
    "version": pl.Int64(),
}


class Tracks:
    def __init__(self, feed: HostedFeed, version: int) -> None:
        """Each position is marked with the version at which it was read."""
        self._feed, self._settings, self.first_version = feed, feed.feed, version
        self._positions = pl.DataFrame(schema=_POSITIONS)
        # Each track's latest row, with or without a position.
        self._rows = pl.DataFrame(schema={TRACK: pl.String(), TIME: pl.Int64()})
        self._cursor = feed.last
        # Rows that are dated ahead wait for their own time, as they do in an analytic.
        self._held = pl.DataFrame()
        # Without track ids, each place counts as a track.
        self.has_ids = True
        if batches := list(_lately(feed)):
            self._add(pl.concat(reversed(batches), how="diagonal_relaxed"), version)

    @property
    def count(self) -> int:
        return self._positions["track"].n_unique()

    def follows(self, feed: HostedFeed) -> bool:
        """Not after an edit, which may tell tracks apart in another way."""
        return feed is self._feed and feed.feed == self._settings

    def catch_up(self, version: int) -> None:
        if self._feed.last > self._cursor:
            table, self._cursor = self._feed.after(self._cursor, _MOST_ROWS_READ)
            self._add(table.rows, version)
        elif self._held.height:
            self._add(self._held.clear(), version)

    def positions(self, after: int) -> pl.DataFrame:
        """Those of later versions, each track's together and in order."""
        return self._positions.filter(pl.col("version") > after).drop("version", "clock")

    def latest_row(self, track: str) -> pl.DataFrame:
        return self._rows.filter(pl.col(TRACK) == track)

    def _add(self, rows: pl.DataFrame, version: int) -> None:
        if isinstance(self._settings, ReceivingFeed) and TRACK in rows and TIME in rows:
            rows = pl.concat([self._held, rows], how="diagonal_relaxed")
            is_held = (rows[TIME] - rows[RECEIVED] > PASSES_AHEAD) & (rows[TIME] > wall_time())
            self._held, rows = rows.filter(is_held).tail(_MOST_ROWS_READ), rows.filter(~is_held)
        if rows.is_empty() or TIME not in rows or not (TRACK in rows or X in rows):
            return
        self.has_ids = TRACK in rows
        if not self.has_ids and (rows := _by_place(rows)).is_empty():
            return
        # A replay's rows are never late. Its time goes back only when it starts again.
        clock = pl.lit(0, pl.Int64) if isinstance(self._settings, Recording) else pl.col(TIME)
        unknown = {name: pl.lit(None, pl.Float64) for name in (X, Y) if name not in rows}
        rows = rows.with_columns(clock.alias(_CLOCK), **unknown)
        latest = pl.concat([self._rows, rows], how="diagonal_relaxed")
        latest = latest.sort(_CLOCK, maintain_order=True).unique(TRACK, keep="last")
        new = rows.select(track=TRACK, time=TIME, clock=_CLOCK, x=X, y=Y)
        new = new.with_columns(version=pl.lit(version, pl.Int64))
        positions = pl.concat([self._positions, new.drop_nulls()], how="diagonal")
        if latest.height > MOST_TRACKS:
            latest = latest.top_k(MOST_TRACKS, by=RECEIVED if RECEIVED in latest else TIME)
            positions = positions.filter(pl.col("track").is_in(latest[TRACK].implode()))
        trail = min(max(_MOST_POSITIONS // latest.height, 1), _LONGEST_TRAIL)
        self._rows, self._positions = latest, _trails(positions, trail)


def _by_place(rows: pl.DataFrame) -> pl.DataFrame:
    place = pl.format("{}, {}", pl.col(X).round(6), pl.col(Y).round(6))
    return rows.drop_nulls([X, Y]).with_columns(place.alias(TRACK))


def _lately(feed: HostedFeed) -> Iterator[pl.DataFrame]:
    rows, deadline = 0, time.monotonic() + _LOOK_BACK_S
    for table in feed.backwards():
        yield table.rows
        rows += table.rows.height
        if rows >= _MOST_ROWS_READ or time.monotonic() > deadline:
            return


def _trails(positions: pl.DataFrame, length: int) -> pl.DataFrame:
    """The last positions of each track that are not late, with headings."""
    x, y, clock = pl.col("x"), pl.col("y"), pl.col("clock")
    east = ((x - x.shift() + 180) % 360 - 180) * y.radians().cos()
    north = y - y.shift()
    has_moved = (pl.col("run") == pl.col("run").shift()) & ((east != 0) | (north != 0))
    course = pl.when(has_moved).then(pl.arctan2(east, north).degrees().round() % 360)
    return (
        positions.lazy()
        .sort("track", maintain_order=True)
        .with_columns(run=pl.col("track").rle_id())
        .filter(clock >= clock.cum_max().over("run"))
        # One that stands still keeps facing the way that it came.
        .with_columns(heading=pl.coalesce("heading", course.cast(pl.Int16)))
        .with_columns(pl.col("heading").forward_fill().over("run"))
        .filter(pl.col("run").shift(-length).ne_missing(pl.col("run")))
        .select(*_POSITIONS)
        .collect()
    )
