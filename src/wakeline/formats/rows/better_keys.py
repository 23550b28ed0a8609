"""A feed's keys that were derived for want of better give way to a field that is clearly theirs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import polars as pl

from wakeline.core.errors import ConfigError
from wakeline.core.schema import KeyFields
from wakeline.core.units import DAY
from wakeline.formats.rows.batch import Batch
from wakeline.formats.rows.guess.time import guess_time, is_better_time, is_clearly_time
from wakeline.formats.rows.guess.track import guess_track, is_better_track
from wakeline.formats.rows.layout import Layout
from wakeline.formats.rows.series import written
from wakeline.formats.rows.time_fields import TimeFields
from wakeline.formats.rows.values import to_text

_UNSET = r"(?i)^(0|0000-00-00[0:. TZ]*|unknown|undefined|invalid( date)?)$"


def better_keys(layout: Layout, batch: Batch, new: Sequence[str], received: int) -> KeyFields:
    """`new` are the batch's fields that have had no value so far."""
    keys, options = layout.keys, layout.options
    if options.sample is not None:
        return keys
    if not options.time:
        keys = replace(keys, time=_time(layout, batch, new, received) or keys.time)
    if keys.track and not options.track:
        keys = replace(keys, track=_track(layout, batch, new) or keys.track)
    return keys


def is_unset_clock(layout: Layout, column: pl.Series) -> bool:
    """Whether a field would be the time, but says `0`, `N/A` or the like."""
    name = column.name
    if layout.options.time or name in layout.given_types or column.dtype.is_temporal():
        return False
    if not (is_clearly_time(name) and is_better_time(name, layout.keys.time)):
        return False
    return written(to_text(column.drop_nulls())).str.contains(_UNSET).all()


def _time(layout: Layout, batch: Batch, new: Sequence[str], received: int) -> tuple[str, ...]:
    better = {
        name
        for name in new
        if (layout.is_young or is_clearly_time(name)) and is_better_time(name, layout.keys.time)
    }
    if all(is_unset_clock(layout, batch.columns[name]) for name in better):
        return ()
    others = {n: column for n, column in batch.columns.items() if n not in layout.keys.end_time}
    with suppress(ConfigError):
        names = guess_time(others, has_format=layout.time_format is not None).fields
        if found := better.intersection(names):
            if any(map(is_clearly_time, found)):
                return names
            # Where the name leaves a doubt, the rows must be from about now.
            trial = replace(layout, time_formats={})
            times = TimeFields(batch, trial, received).read(names).cast(pl.Int64)
            return names if ((times - received).abs() < DAY).any() else ()
    return ()


def _track(layout: Layout, batch: Batch, new: Sequence[str]) -> tuple[str, ...]:
    better = {
        name: column
        for name in new
        if is_better_track(column := batch.columns[name], layout.keys.track, layout.is_young)
        and (to_text(column).str.strip_chars() != "").any()
    }
    with suppress(ConfigError):
        return guess_track(better, is_whole=False).fields if better else ()
    return ()
