"""The hour that a zone has twice when its clocks go back."""

from dataclasses import replace

import polars as pl

from wakeline.core.columns import INSTANT
from wakeline.core.units import DAY, MINUTE
from wakeline.formats.rows.times.reading import TimeReader

# A smaller step back is a row out of order, not the clock's change.
_LEAST_STEP_BACK = 10 * MINUTE
_FASTEST_CLOCK = 10 * MINUTE


def second_readings(column: pl.Series, times: pl.Series, reader: TimeReader) -> pl.Series | None:
    """The later instant of each value that has two, else null; None if no value has."""
    if reader.zone == "UTC":
        return None
    wall = times.dt.convert_time_zone(reader.zone).dt.replace_time_zone(None)
    later = wall.dt.replace_time_zone(reader.zone, ambiguous="latest").cast(INSTANT)
    rows = (later != times).arg_true()
    if rows.is_empty():
        return None
    # A value with its own offset reads the same again.
    again = replace(reader, second_pass=True).read(column.gather(rows))
    differs = again != times.gather(rows)
    if not differs.any():
        return None
    return times.clear(len(times)).scatter(rows.filter(differs), again.filter(differs))


def by_receipt(first: pl.Series, second: pl.Series, received: int) -> pl.Series:
    """The second reading once its time has come."""
    has_come = second.to_physical() <= received + _FASTEST_CLOCK
    return second.zip_with(has_come.fill_null(False), first)


def by_order(first: pl.Series, second: pl.Series, track: pl.Series | None) -> pl.Series:
    """The second reading from where a track's times step back, in a file in either order."""
    rows = pl.DataFrame({"first": first.to_physical(), "second": second.to_physical()})
    rows = rows.with_columns(track=pl.lit(0) if track is None else track)
    time, twice = pl.col("first"), pl.col("second").is_not_null()
    rows = rows.with_columns(forward=time.diff().sign().sum().over("track") >= 0)
    night = ("track", twice, time // DAY)
    step = pl.when("forward").then(time.diff()).otherwise(-time.diff())
    turn = (step <= -_LEAST_STEP_BACK).fill_null(False)
    turned = turn.cum_sum().over(night) > 0
    is_second = twice & turn.any().over(night) & (turned == pl.col("forward"))
    chosen = pl.when(is_second).then("second").otherwise("first")
    return rows.select(chosen.cast(INSTANT).alias(first.name)).to_series()
