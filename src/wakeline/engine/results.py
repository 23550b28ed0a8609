"""Which results are the same, and how two runs' results differ.

In a segment every row has RESULT, its identity, and OWNER, a digest of the track under which it
entered. They are in no step's schema. The engine puts them back after each operator, so no tool
knows of them.

- A row that enters is known by its track, time, receipt and number. So an identity is not given
  twice, though numbers are after a restore.
- A row's result is known by that row, and a timer's by its track and time. Several from one row or
  timer are told apart by the operator's `distinct_by`, and else by their order.
- What is made of a row from a shelf is known by that row, whichever row or timer let it go.
- No identity depends on a step's name, on the batch, or on when a timer happened to fire.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from wakeline.core.columns import (
    ADDED,
    CHANGED,
    FEED,
    HIDDEN,
    NOW,
    ORDER,
    OWNER,
    RECEIVED,
    REPLACED,
    RESULT,
    RETRACTED,
    REVISION,
    STAMPS,
    TIME,
    TRACK,
)
from wakeline.core.digest import digest_of, digest_texts, mix
from wakeline.core.frames import frame_of, has_value, repeated, rows_at, series_of, with_series
from wakeline.core.kernel import Digests, Ints, frozen, ints, kernel
from wakeline.core.schema import Schema, column_as_text
from wakeline.core.units import NEVER
from wakeline.expr.tree import ANSWERS
from wakeline.plugin.operators import RowOperator, TrackOperator
from wakeline.plugin.shelf import MADE_OF
from wakeline.plugin.tool import EVENT_TIME
from wakeline.plugin.track_events import DUE, LATE, TICK, TrackEvents

IDENTITY = {RESULT: pl.UInt64(), OWNER: pl.UInt64()}
# Rows with no track are spread over so many owners.
_OWNERS_OF_TRACKLESS = 1024
# On corrections that go on to other steps: orders those of one track and time as they were made.
TIE = f"{HIDDEN}order in time"
# Likewise: when its row would have arrived, to meet the steps that it met above. A lower step sees
# too few of a track's rows to tell.
MET = f"{HIDDEN}met"
# In place of CHANGED, on a result that has only been given a TIE.
RESTATED = "restated"
_PLACE = f"{HIDDEN}place among results"


def identified(schema: Schema) -> Schema:
    return schema.with_columns(IDENTITY)


def entering(rows: pl.DataFrame, key: pl.Expr | None = None) -> pl.DataFrame:
    """Rows as a segment takes them. Those from another segment keep their RESULT.

    With a `key`, that is their owner.
    """
    owners = digest_texts(rows[TRACK]) if TRACK in rows else np.zeros(rows.height, np.uint64)
    results = rows.get_column(RESULT, default=None)
    if results is None or results.has_nulls():
        times = (ints(rows[name]) for name in (TIME, RECEIVED, ORDER) if name in rows)
        new = _numbered(_folded(owners, *times), ints(rows[ORDER]))
        results = new if results is None else results.zip_with(results.is_not_null(), new)
    if key is not None:
        keys = rows.select(key).to_series()
        owners = np.where(has_value(keys), digest_texts(keys.fill_null("")), results.to_numpy())
    elif TRACK not in rows:
        owners = results.to_numpy() % np.uint64(_OWNERS_OF_TRACKLESS)
    return with_series(rows, results, series_of(OWNER, owners))


def opening(rows: pl.DataFrame, distinct_by: Sequence[str]) -> pl.DataFrame:
    """`TrackOperator.open_rows`, which come of no row or timer."""
    owners = digest_texts(rows[TRACK])
    rows = with_series(rows, series_of(RESULT, owners), series_of(OWNER, owners))
    return _told_apart(rows, np.arange(rows.height), distinct_by)


def salted(rows: pl.DataFrame, salt: str) -> pl.DataFrame:
    """With identities that the same results do not have where they come by another way."""
    if RESULT not in rows or rows.is_empty():
        return rows
    before = rows[RESULT]
    known = before.fill_null(0) if before.has_nulls() else before
    after = series_of(RESULT, _folded(known.to_numpy(), np.full(rows.height, digest_of(salt))))
    return with_series(rows, after.set(before.is_null(), None) if before.has_nulls() else after)


def without_corrections(rows: pl.DataFrame) -> pl.DataFrame:
    if REVISION not in rows:
        return rows
    return rows.filter(rows[REVISION].is_null()).drop(REVISION, TIE, MET, strict=False)


def as_shown(rows: pl.DataFrame) -> pl.DataFrame:
    """For outputs and those who watch."""
    if REVISION not in rows:
        return rows
    is_inner = rows[REVISION].is_in([REPLACED, RESTATED]).fill_null(False)
    return rows.filter(~is_inner).drop(TIE, MET, strict=False)


def happened(rows: pl.DataFrame) -> pl.Series:
    """When a batch run would have come to each row. A timer's row has its track's latest TIME."""
    times = rows[TIME] if TIME in rows else rows[NOW]
    if isinstance(rows.schema.get(EVENT_TIME), pl.Datetime):
        dates = ints(rows[EVENT_TIME].cast(pl.Int64).fill_null(-NEVER))
        return series_of(TIME, np.maximum(ints(times), dates))
    return times


def identifying_rows(operator: RowOperator) -> RowOperator:
    """The same operator, whose rows and results have an identity."""

    def apply(rows: pl.DataFrame) -> pl.DataFrame:
        results, at = _traced(operator.apply(_counted(rows)), rows)
        return _told_apart(results, at, operator.distinct_by)

    return replace(operator, schema=identified(operator.schema), apply=apply)


def identifying_events(operator: TrackOperator) -> TrackOperator:
    """Likewise for an operator that follows tracks."""

    def apply(events: TrackEvents) -> pl.DataFrame:
        rows = events.rows
        if (results := operator.apply(replace(events, rows=_counted(rows)))).is_empty():
            return results
        results, at = _traced(results, rows)
        if (is_timer := events.kind[at] > LATE).any():
            owners = digest_texts(rows_at(rows[TRACK], at))
            dates = timer_dates(operator, results, events.time[at])
            own = _folded(owners, dates, np.full(len(at), digest_of(operator.label)))
            if operator.has_fence_timers and operator.time_window:
                # A slow track may expire, come back, and meet the same start of a fence again.
                is_past = (events.kind[at] == TICK) & (dates < events.clock["known"][at])
                own = np.where(is_past, _folded(own, events.digest[at]), own)
            own = np.where(is_timer, own, results[RESULT].to_numpy())
            results = with_series(results, series_of(RESULT, own), series_of(OWNER, owners))
        if operator.shelf:
            held = results[MADE_OF].alias(RESULT)
            results = with_series(results, held.zip_with(held.is_not_null(), results[RESULT]))
        return _told_apart(results, at, operator.distinct_by)

    return replace(operator, schema=identified(operator.schema), apply=apply)


def timer_dates(operator: TrackOperator, results: pl.DataFrame, times: Ints) -> Ints:
    """When the timer behind each result was due, given the time of its track event."""
    dates = results.get_column(operator.dated_by or DUE, default=None)
    if dates is None:
        return times
    dates = dates.cast(pl.Int64)
    return ints(dates.zip_with(dates.is_not_null(), series_of("", times)))


def _counted(rows: pl.DataFrame) -> pl.DataFrame:
    """Every operator hands on ORDER, so for the while that says which row a result is from."""
    return with_series(rows, series_of(ORDER, np.arange(rows.height)))


def _traced(results: pl.DataFrame, rows: pl.DataFrame) -> tuple[pl.DataFrame, Ints]:
    at = ints(results[ORDER])
    stamps = [rows[name] for name in (ORDER, *IDENTITY)]
    if len(at) != rows.height or not _rises(at):
        places = series_of("", at.astype(np.uint32))
        stamps = [each[places] for each in stamps]
    return with_series(results, *stamps), at


def _told_apart(results: pl.DataFrame, at: Ints, distinct_by: Sequence[str]) -> pl.DataFrame:
    if results.is_empty() or (not distinct_by and _rises(at)):
        return results
    fields = (digest_texts(_as_text(results[name])) for name in distinct_by)
    return with_series(results, _numbered(_folded(results[RESULT].to_numpy(), *fields), at))


def _as_text(column: pl.Series) -> pl.Series:
    if column.dtype != pl.String:
        column = column_as_text(column)
    return column.fill_null("") if column.has_nulls() else column


def _numbered(digests: Digests, sources: Ints) -> pl.Series:
    """Those that repeat an earlier one get their turn mixed in. Only those of one source can."""
    results = series_of(RESULT, digests)
    if _rises(sources) or _rises(np.sort(digests)):
        return results
    turns = ints(results.to_frame().select(pl.int_range(pl.len()).over(RESULT)).to_series())
    return series_of(RESULT, np.where(turns > 0, _folded(digests, turns), digests))


def _rises(numbers: Ints | Digests) -> bool:
    return len(numbers) < 2 or bool((numbers[1:] > numbers[:-1]).all())


def _folded(digests: Digests, *values: Digests | Ints) -> Digests:
    for each in values:
        digests = _mixed(frozen(digests), frozen(each.view(np.uint64)))
    return digests


@kernel
def _mixed(digests: Digests, values: Digests) -> Digests:
    mixed = np.empty(len(digests), np.uint64)
    for at in range(len(digests)):
        mixed[at] = mix(digests[at], values[at])
    return mixed


def places_in(old: pl.DataFrame, new: pl.DataFrame) -> Ints:
    """For each new result, where the same one is among the old; -1 if it is not."""
    known = old.select(RESULT).with_row_index(_PLACE)
    found = new.select(RESULT).join(known, RESULT, "left", maintain_order="left")
    return ints(found[_PLACE].cast(pl.Int64).fill_null(-1))


def with_known_identities(old: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """The new results. One that looks just like an old one that is gone takes over its identity.

    Another row of the same instant may have given it, and nobody needs to hear of that.
    """
    gone, added = (
        one.select(pl.int_range(pl.len()).alias(_PLACE), pl.all()).join(other, RESULT, "anti")
        for one, other in ((old, new[[RESULT]]), (new, old[[RESULT]]))
    )
    if gone.is_empty() or added.is_empty():
        return new
    look, turn = pl.col("look"), pl.int_range(pl.len()).over("look").alias("turn")
    gone, added = (
        each[_PLACE, RESULT].with_columns(look=each[OWNER, *_compared(new)].hash_rows())
        for each in (gone, added)
    )
    pairs = added.select(_PLACE, look, turn).join(gone.select(RESULT, look, turn), ["look", "turn"])
    pairs = pairs.sort(_PLACE)
    return with_series(new, new[RESULT].clone().scatter(pairs[_PLACE], pairs[RESULT]))


def _compared(results: pl.DataFrame) -> list[str]:
    return [name for name in results.columns if name not in (*STAMPS, *IDENTITY, FEED, ANSWERS)]


def differences(
    old: pl.DataFrame, new: pl.DataFrame, places: Ints | None = None, *, with_ties: bool = False
) -> pl.DataFrame:
    """The corrections that make the old results into the new, which have the same columns.

    Retractions come first, and then the rest. Each are in time order, as far as that keeps the
    order in which an owner's results were made. `places` are those of `places_in`, if at hand.
    `with_ties` restates the results that share an owner and a time with one that is corrected.
    """
    places = places_in(old, new) if places is None else places
    shared = np.flatnonzero(places >= 0)
    is_gone, differs = np.ones(old.height, np.bool_), np.zeros(len(shared), np.bool_)
    is_gone[places[shared]] = False
    compared = _compared(new)
    before, after = rows_at(old[compared], places[shared]), rows_at(new[compared], shared)
    for name in compared:
        differs |= before[name].ne_missing(after[name]).to_numpy()
    is_news = places < 0
    is_news[shared[differs]] = True
    is_told = is_news
    if with_ties and TIME in new:
        instants = pl.Series(_folded(new[OWNER].to_numpy(), ints(new[TIME])))
        is_told = instants.is_in(instants.filter(is_news).implode()).to_numpy()
        old = with_series(old, repeated(TIE, 0, old.height))
        new = with_series(new, pl.Series(TIE, np.arange(new.height)))

    gone, news = np.flatnonzero(is_gone), np.flatnonzero(is_told)
    gone, news = gone[_by_time(rows_at(old, gone))], news[_by_time(rows_at(new, news))]
    # A changed result is two rows, of which the first has its old values.
    pairs = np.column_stack([places[news], old.height + news]).ravel()
    kinds = np.select([places[news] < 0, is_news[news]], [3, 2], 4)
    kinds = np.column_stack([np.full(len(news), 1), kinds]).ravel()
    kinds = np.concatenate([np.zeros(len(gone), np.int64), kinds[pairs >= 0]])
    rows = rows_at(pl.concat([old, new]), np.concatenate([gone, pairs[pairs >= 0]]))
    revisions = pl.Series(REVISION, [RETRACTED, REPLACED, CHANGED, ADDED, RESTATED])
    return with_series(rows, rows_at(revisions, kinds))


def _by_time(rows: pl.DataFrame) -> Ints:
    if rows.height < 2 or TIME not in rows:
        return np.arange(rows.height)
    times = happened(rows)
    if OWNER in rows:
        times = frame_of([times, rows[OWNER]]).select(pl.col(TIME).cum_max().over(OWNER))[TIME]
    return np.argsort(times.to_numpy(), kind="stable")
