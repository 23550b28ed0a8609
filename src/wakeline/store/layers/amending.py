"""Stores rows in a layer with `keep: all`, and corrects those that it has.

- No file is changed. A correction becomes an *amendment* in the manifest: a row's NUMBER, with its
  new values or none. Readers lay these over the file or the tail, until `upkeep` writes it again.
- A row is found by its RESULT, in the files that its time and track point to. So the cost follows
  the corrections, and not the size of the layer.
- What a part says of its rows stays true. Its count, extent and times stay exact.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from wakeline.core.clock import wall_time
from wakeline.core.columns import (
    ADDED,
    CHANGED,
    HIDDEN,
    RESULT,
    RETRACTED,
    REVISION,
    TIME,
    TRACK,
    X,
    Y,
)
from wakeline.core.errors import DamagedFileError
from wakeline.core.frames import series_of, with_series
from wakeline.core.schema import conform
from wakeline.core.units import DAY, NEVER
from wakeline.plugin.keeping import DATED, KEY
from wakeline.store.layers.columns import BOUNDS, column, edges, key_column
from wakeline.store.layers.manifest import ManifestEdit
from wakeline.store.layers.parts import Part, around, naming_damage
from wakeline.store.layers.query import NUMBER
from wakeline.store.layers.snapshot import Snapshot

IS_RETRACTED = pl.col(REVISION).eq_missing(RETRACTED)

_PLACING = (TIME, X, Y, *BOUNDS)
_PLACE = f"{HIDDEN}place"
# With more, hardly any row group could be skipped.
_MOST_TRACKS_NAMED = 32

Kinds = Mapping[str, pl.DataType]


@dataclass
class Located:
    """Where some results are stored."""

    # By file, or None for the tail: the rows' NUMBER, RESULT and keys.
    rows: dict[Part | None, pl.DataFrame] = field(default_factory=dict)
    # By RESULT, for those that may be in a damaged file, what is wrong with that.
    damage: dict[int, str] = field(default_factory=dict)

    def has(self) -> pl.Expr:
        found = [each[RESULT] for each in self.rows.values()]
        return is_among(RESULT, pl.concat(found)) if found else pl.lit(False)


def is_among(name: str, values: pl.Series) -> pl.Expr:
    return pl.col(name).is_in(values.drop_nulls().implode()).fill_null(False)


def having(name: str, values: pl.Series) -> Sequence[pl.Expr]:
    """A condition by which row groups are skipped, if the values are few enough for that."""
    values = values.unique()
    if len(values) > _MOST_TRACKS_NAMED or values.has_nulls():
        return ()
    return [pl.any_horizontal(pl.col(name) == each for each in values)]


def append(edit: ManifestEdit, rows: pl.DataFrame) -> None:
    edit.add_to_tail(numbered(conform(rows, edit.schema.columns), edit.state.position))
    edit.state.position += rows.height


def numbered(rows: pl.DataFrame, after: int) -> pl.DataFrame:
    return with_series(rows, series_of(NUMBER, np.arange(rows.height, dtype=np.int64) + after + 1))


def store(edit: ManifestEdit, rows: pl.DataFrame, horizon: int = -NEVER) -> dict[int, str]:
    """Rows in the layer's types, corrections among them. Gives `Located.damage`.

    A changed row that the layer lacks is added, unless it is from before the horizon.
    """
    if REVISION not in rows or not rows[REVISION].count():
        append(edit, rows)
        return {}
    rows = rows.with_row_index(_PLACE)
    is_revised = is_among(RESULT, rows[RESULT].filter(rows[REVISION].is_not_null()))
    revised = rows.filter(is_revised)
    first = revised.filter(pl.col(RESULT).is_first_distinct())
    last = revised.filter(pl.col(RESULT).is_last_distinct()).drop(_PLACE)
    found = locate(edit.before, first.drop_nulls(REVISION), horizon)
    for part, old in found.rows.items():
        new = last.drop(NUMBER, strict=False).join(old[RESULT, NUMBER], RESULT)
        _amend(edit, part, old, new)
        edit.state.retracted += int((new[REVISION] == RETRACTED).sum())
        if TIME in old and (times := pl.concat([old[TIME], new[TIME]]).drop_nulls()).len():
            edit.state.note_corrected(int(times.to_numpy().min()), int(times.to_numpy().max()))
    is_lacking = ~found.has() & ~is_among(RESULT, pl.Series(list(found.damage), dtype=pl.Int64))
    lacking = first.filter(is_lacking, ~_has_expired(first, horizon))[_PLACE, RESULT]
    added = lacking.join(last, RESULT).select(rows.columns)
    append(edit, pl.concat([rows.filter(~is_revised), added]).filter(~IS_RETRACTED).sort(_PLACE))
    return found.damage


def locate(snapshot: Snapshot, corrections: pl.DataFrame, horizon: int = -NEVER) -> Located:
    """The stored rows that corrections name, each of which has another RESULT."""
    found, kinds = Located(), snapshot.schema.columns
    if RESULT not in kinds or corrections.is_empty():
        return found
    names = [name for name in (RESULT, NUMBER, TRACK, KEY, DATED, *_PLACING) if name in kinds]
    tail = snapshot.tail.select(names).filter(is_among(RESULT, corrections[RESULT]))
    if tail.height:
        found.rows[None] = tail
    files = [part for part in reversed(snapshot.files) if RESULT in part.layout]
    sought = corrections.filter(~found.has())
    damaged: dict[Part, str] = {}

    def search(part: Part, wanted: pl.DataFrame, by: str | None) -> None:
        nonlocal sought
        hints = having(by, wanted[by]) if by and by in kinds else ()
        try:
            rows = read(snapshot, part, names, *hints, is_among(RESULT, wanted[RESULT]))
        except DamagedFileError as error:
            damaged[part] = error.message
            return
        if rows.height:
            found.rows[part] = pl.concat([found.rows.get(part, rows.clear()), rows])
            sought = sought.filter(~is_among(RESULT, rows[RESULT]))

    for part, wanted in _by_time(files, sought):
        search(part, wanted, key_column(kinds))
    unfound = sought
    # A changed row may have had another track, another time (as a timer's row often has), or both.
    sought = sought.filter(pl.col(REVISION) == CHANGED, ~_has_expired(sought, horizon))
    for leeway, by in ((0, None), (NEVER, TRACK), (DAY, None)):
        for part, wanted in _by_time(files, sought, leeway):
            if sought.is_empty():
                break
            search(part, wanted, by)
    for part, wanted in _by_time(list(damaged), unfound.filter(~found.has())):
        results = wanted.filter(pl.col(REVISION) != ADDED)[RESULT]
        found.damage |= dict.fromkeys(results, damaged[part])
    return found


def carry_over(edit: ManifestEdit, files: Sequence[Part], seen: int) -> None:
    """Give new files the amendments that came after the first `seen`, as they were written."""
    if seen == edit.state.amendments or not files:
        return
    late, kinds = edit.amendments_after(seen), edit.before.schema.columns
    for part in files:
        own = late.filter(pl.col(NUMBER).is_between(part.first, part.last))
        if own.height:
            names = [name for name in (NUMBER, *_PLACING) if name in kinds]
            # Some of their rows may have expired.
            old = read(edit.before, part, names, is_among(NUMBER, own[NUMBER]))
            _amend(edit, part, old, own.filter(is_among(NUMBER, old[NUMBER])), is_news=False)


def _has_expired(rows: pl.DataFrame, horizon: int) -> pl.Expr:
    if TIME not in rows:
        return pl.lit(False)
    return (pl.col(REVISION).eq_missing(CHANGED) & (pl.col(TIME) < horizon)).fill_null(False)


def _by_time(
    files: Sequence[Part], rows: pl.DataFrame, leeway: int = 0
) -> Iterator[tuple[Part, pl.DataFrame]]:
    """Each file whose times come near some of the rows, with those."""
    if rows.is_empty():
        return
    if TIME not in rows or rows[TIME].has_nulls():
        yield from ((part, rows) for part in files)
        return
    rows = rows.sort(TIME)
    times = rows[TIME].to_numpy()
    ends = np.array([part.ranges.get(TIME, (0, -1)) for part in files], np.int64).reshape(-1, 2)
    starts, stops = (
        times.searchsorted(ends[:, 0] - leeway),
        times.searchsorted(ends[:, 1] + leeway, "right"),
    )
    for at in np.flatnonzero(starts < stops).tolist():
        yield files[at], rows[int(starts[at]) : int(stops[at])]


def read(snapshot: Snapshot, part: Part, names: Iterable[str], *tests: pl.Expr) -> pl.DataFrame:
    if damage := part.damage(snapshot.history):
        raise damage
    rows = part.lazy(snapshot.history, snapshot.schema.columns)
    with naming_damage([part], snapshot.history):
        return (rows.filter(tests) if tests else rows).select(map(column, names)).collect()


def _amend(
    edit: ManifestEdit,
    part: Part | None,
    old: pl.DataFrame,
    new: pl.DataFrame,
    *,
    is_news: bool = True,
) -> None:
    """`old` has the keys of the rows as they are, and `new` a row for each NUMBER of those."""
    if new.is_empty():
        return
    kinds = edit.schema.columns
    changed = conform(new.filter(~IS_RETRACTED), kinds)
    gone = conform(new.filter(IS_RETRACTED).select(NUMBER), kinds)
    marked = ((changed, CHANGED), (gone, RETRACTED))
    amendments = pl.concat(e.with_columns(pl.lit(how).alias(REVISION)) for e, how in marked)
    if part:
        before, part = part, _widened(part, changed, kinds).with_amendments([amendments], kinds)
        part = replace(
            part,
            rows=part.rows - gone.height,
            amended=part.amended + amendments.height,
            amended_at=part.amended_at or wall_time(),
        )
        if _leaves_edge(before, old, changed):
            part = _measured(edit.before, part, [name for name in _PLACING if name in old])
    edit.amend(part, amendments, is_news=is_news)


def _widened(part: Part, rows: pl.DataFrame, kinds: Kinds) -> Part:
    """So that what it says of its rows holds for these too."""
    if rows.is_empty():
        return part
    more, ranges = Part.of(rows), dict(part.ranges)
    for name in (name for name in kinds if name != NUMBER and more.nulls[name] < more.rows):
        ours, theirs = ranges.pop(name, None), more.ranges.get(name)
        if ours and theirs and type(ours[0]) is type(theirs[0]):
            ranges[name] = min(ours[0], theirs[0]), max(ours[1], theirs[1])
        elif theirs and not ours and kinds[name] != pl.String:
            # Only text may have values and no range.
            ranges[name] = theirs
    nulls = {name: part.nulls_in(name) + more.nulls[name] for name in kinds}
    return replace(part, ranges=ranges, nulls=nulls, extent=around([part.extent, more.extent]))


def _leaves_edge(part: Part, old: pl.DataFrame, changed: pl.DataFrame) -> bool:
    """Whether a row that marked the part's extent or times is no longer where it was."""
    names = [name for name in (NUMBER, *_PLACING) if name in old]
    tests = [pl.col(TIME).is_in(list(part.ranges[TIME]))] if TIME in part.ranges else []
    if part.extent:
        tests += [side == end for side, end in zip(edges(old.schema), part.extent, strict=True)]
    at_edge = old.filter(pl.any_horizontal(False, *tests))
    return not at_edge.join(changed.select(names), names, "anti", nulls_equal=True).is_empty()


def _measured(snapshot: Snapshot, part: Part, names: Sequence[str]) -> Part:
    rows = Part.of(read(snapshot, part, names))
    ranges = {name: ends for name, ends in part.ranges.items() if name != TIME or not rows.rows}
    return replace(part, ranges={**ranges, **rows.ranges}, extent=rows.extent)
