"""The earlier rows of each key, for a table that keeps only one: what stands if that is retracted.

They are a private layer with `keep: all`, whose files are sorted by key. A `layer` output has it
beside the layer, and any other in its own folder.

- The table gets a batch first, and this store after it. After a crash between the two, the same
  rows come again and are settled again, to the same effect.
- Once rows are too old to be corrected, only the last few of each key are kept.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

import polars as pl
from filelock import Timeout

from wakeline.core.clock import wall_time
from wakeline.core.columns import ADDED, CHANGED, RESULT, REVISION, TIME, X, is_hidden
from wakeline.core.errors import DamagedFileError, RunError
from wakeline.core.schema import Schema, common_type, conform
from wakeline.core.units import MINUTE, NEVER
from wakeline.plugin.events import TIE
from wakeline.plugin.keeping import DATED, ENDED, KEY, SENDER, Keeping
from wakeline.plugin.output import SEQUENCE
from wakeline.store.layers import amending, folders, latest, upkeep
from wakeline.store.layers.amending import IS_RETRACTED, is_among
from wakeline.store.layers.columns import (
    BOUNDS,
    CHANGE,
    KEYS,
    PLACED,
    UP_TO,
    date_column,
    key_column,
    with_stored_results,
)
from wakeline.store.layers.manifest import Manifest
from wakeline.store.layers.parts import Part
from wakeline.store.layers.query import NUMBER
from wakeline.store.layers.snapshot import Snapshot

_FLUSH_EVERY = MINUTE
# A track that was silent for long may yet take back its last row and what its timers gave since.
_OLD_ROWS_A_KEY = 8
# In multiples of `correct_late`: how long a key is remembered once it has ended.
_ENDED_KEPT_FOR = 7
_LIGHTEST_TO_THIN = 0.5


class EarlierRows:
    """Not thread-safe. Several may share a folder."""

    def __init__(self, folder: Path, keeping: Keeping, schema: Schema) -> None:
        self.folder, self._keeping, self._given = folder, keeping, schema
        self._manifest = Manifest(folder)
        self._upkeep = upkeep.Upkeep(self._manifest)

    def close(self) -> None:
        self._manifest.close()

    def takes(self, rows: pl.DataFrame) -> bool:
        """Rows that nothing can correct need no store, unless they hide others that are in it."""
        is_correctable = RESULT in rows and rows[RESULT].count() > 0
        return (is_correctable and self._keeping.may_go_back) or folders.exists(self.folder)

    @contextmanager
    def settling(
        self, rows: pl.DataFrame, identity: str, unseen: pl.DataFrame | None = None
    ) -> Iterator[pl.DataFrame]:
        """From keyed rows with SEQUENCE, what the table must take inside the block.

        A key that corrections touch gets one row, with UP_TO: the one that now stands, or one that
        says that it has ENDED. The rows of other keys pass as they are. `unseen` are rows of the
        table that have not come this way.
        """
        if rows.is_empty() or not self.takes(rows):
            yield rows.filter(~IS_RETRACTED) if REVISION in rows else rows
            return
        rows = with_stored_results(rows)
        with self._healing():
            self._make_room(rows)
            if unseen is not None and unseen.height:
                self._store(unseen)
            snapshot, last = self._manifest.snapshot(), rows[SEQUENCE][-1]
            done = self._manifest.delivered(identity)
            rows = rows.filter((pl.col(SEQUENCE) > done) | (pl.col(SEQUENCE) < 0))
            changes = self._settled(snapshot, rows) if rows[REVISION].count() else rows
        yield changes
        with self._healing():
            self._store(rows, (identity, last))
        now = wall_time()
        self._upkeep.attend(now, _FLUSH_EVERY)
        # It is tried again with the next rows.
        with suppress(Timeout, RunError), folders.explained(self.folder):
            self._thin(now)

    @contextmanager
    def _healing(self) -> Iterator[None]:
        """These rows are only a fallback, and must not hold up the table for good."""
        try:
            with folders.explained(self.folder):
                yield
        except DamagedFileError as error:
            self.drop()
            raise RunError(f"{error.message} The keys' earlier rows were dropped.") from None

    def drop(self) -> None:
        self._manifest.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _make_room(self, rows: pl.DataFrame) -> None:
        """The store is made, or widened to take such rows."""
        hidden = (*KEYS, *BOUNDS, KEY, DATED, TIE, ENDED, SENDER, RESULT)
        kinds = {n: kind for n, kind in rows.schema.items() if n in hidden or not is_hidden(n)}
        kinds |= dict.fromkeys([NUMBER, CHANGE, *[PLACED] * (X in rows)], pl.Int64())
        folders.create_if_missing(self.folder, "all", Schema(kinds), is_private=True)
        before = self._manifest.snapshot().schema
        wider = dict(before.columns)
        for name, kind in kinds.items():
            if (common := common_type([wider.get(name, kind), kind])) is None:
                self.drop()
                self._make_room(rows)
                return
            wider[name] = common
        if wider != before.columns:
            with self._manifest.editing() as edit:
                edit.set_schema(edit.schema.with_columns(wider))

    def _store(self, rows: pl.DataFrame, delivery: tuple[str, int] | None = None) -> None:
        with self._manifest.editing() as edit:
            if delivery:
                edit.note_delivery(*delivery)
            rows = _in_turn(rows, edit.before)
            edit.state.arrivals += rows.height
            # A row that has lost its key must still replace the one that had it.
            has_key = pl.col(key_column(rows.schema)).is_not_null()
            amending.store(edit, rows.filter(has_key | pl.col(REVISION).ne(ADDED)))

    def _settled(self, snapshot: Snapshot, rows: pl.DataFrame) -> pl.DataFrame:
        kinds = snapshot.schema.columns
        key, date = key_column(kinds), date_column(kinds)
        shown = {n: kinds.get(n, kind) for n, kind in rows.schema.items()}
        shown |= dict.fromkeys([UP_TO, *[PLACED] * (X in rows)], pl.Int64())
        given, rows = conform(rows, shown), _in_turn(rows, snapshot)
        # What has ended is not in the table, so only this store knows that an added row is too old.
        in_doubt = pl.col(REVISION).ne(ADDED) | (self._keeping.keep == "open")
        results = rows.filter(in_doubt, pl.col(REVISION).is_not_null())[RESULT]
        revised = rows.filter(is_among(RESULT, results))
        first = revised.filter(pl.col(RESULT).is_first_distinct()).drop_nulls(REVISION)
        old = [each[key, date] for each in amending.locate(snapshot, first).rows.values()]
        keys = pl.concat([revised[key, date], *old])[key].drop_nulls().unique()
        if keys.is_empty():
            return given.filter(~is_among(RESULT, results))

        is_superseded = is_among(RESULT, results) & ~pl.col(RESULT).is_last_distinct()
        own = rows.filter(is_among(key, keys))
        new = rows.filter(~is_superseded).filter(is_among(key, keys), ~IS_RETRACTED)
        earlier = _last_rows(snapshot, keys, results)
        candidates = pl.concat([earlier, conform(new, kinds)]).sort(CHANGE)
        standing = latest.last_of_each(latest.changes(candidates, self._given.keys))

        dates = pl.concat([own[key, date], earlier[key, date], *old]).drop_nulls(key)
        bounds = dates.group_by(key).agg(pl.col(date).max().alias(UP_TO)).sort(key)
        is_new = is_among(RESULT, own.filter(pl.col(REVISION).fill_null(ADDED) == ADDED)[RESULT])
        how = pl.when(is_new).then(pl.lit(ADDED)).otherwise(pl.lit(CHANGED)).alias(REVISION)
        standing = standing.join(bounds, key, maintain_order="left").with_columns(how)
        left = bounds.join(standing, key, "anti", maintain_order="left")
        left = left.with_columns(**dict.fromkeys((TIME, date), pl.col(UP_TO)), **{ENDED: True})
        others = given.filter(~is_among(key, keys), ~is_among(RESULT, results))
        return pl.concat([conform(left, shown), conform(standing, shown), others])

    def _thin(self, now: int) -> None:
        snapshot = self._manifest.snapshot()
        if not _old_files(snapshot, now, self._keeping.correct_late)[0]:
            return
        with folders.lock(self.folder, 0):
            snapshot = self._manifest.snapshot()
            old, newest = _old_files(snapshot, now, self._keeping.correct_late)
            forgotten = newest - _ENDED_KEPT_FOR * self._keeping.correct_late
            stays = is_among(NUMBER, _worth_keeping(snapshot, old, forgotten))
            new = upkeep.write_files(
                snapshot, (upkeep.read_files(snapshot, [e], stays) for e in old)
            )
            with self._manifest.editing() as edit:
                upkeep.swap(edit, old, new, now, snapshot)
                edit.state.thinned = sum(part.rows for part in new)


def _in_turn(rows: pl.DataFrame, snapshot: Snapshot) -> pl.DataFrame:
    """In the store's columns, with REVISION, and with CHANGE for the order in which they came."""
    rows = conform(rows, {**snapshot.schema.columns, REVISION: pl.String()})
    return rows.with_columns((pl.int_range(pl.len()) + snapshot.state.arrivals).alias(CHANGE))


def _last_rows(snapshot: Snapshot, keys: pl.Series, but: pl.Series) -> pl.DataFrame:
    """Of these keys and not these results, at least the latest row and the latest position."""
    kinds = snapshot.schema.columns
    key, date = key_column(kinds), date_column(kinds)
    found = snapshot.tail.filter(is_among(key, keys), ~is_among(RESULT, but))
    files = [part for part in reversed(snapshot.files) if date in part.ranges]
    newest = pl.Series([part.ranges[date][1] for part in files], dtype=pl.Int64)
    for part, latest_left in zip(files, newest.cum_max(reverse=True), strict=True):
        placed = found.drop_nulls(X) if X in found else found
        keys = keys.filter(~keys.is_in(placed[key].filter(placed[date] > latest_left).implode()))
        if keys.is_empty():
            break
        rows = amending.read(
            snapshot, part, kinds, *amending.having(key, keys), is_among(key, keys)
        )
        found = pl.concat([found, rows.filter(~is_among(RESULT, but))])
    return found


def _old_files(snapshot: Snapshot, now: int, correct_late: int) -> tuple[Sequence[Part], int]:
    """Those that no correction should reach, once enough have gathered; and the latest time.

    That is the rows' own, since a replay or a scheduled run may be far behind the clock.
    """
    date = date_column(snapshot.schema.columns)
    ends = {part: part.ranges.get(date, (-NEVER,))[-1] for part in snapshot.files}
    newest = min(max(ends.values(), default=now), now)
    old = list(takewhile(lambda part: ends[part] < newest - correct_late, snapshot.files))
    has_doubled = sum(part.rows for part in old) > 2 * snapshot.state.thinned
    return old if has_doubled and sum(e.weight for e in old) >= _LIGHTEST_TO_THIN else (), newest


def _worth_keeping(snapshot: Snapshot, files: Sequence[Part], forgotten: int) -> pl.Series:
    kinds = snapshot.schema.columns
    key, date = key_column(kinds), date_column(kinds)
    order = [name for name in (ENDED, date, TIE, CHANGE) if name in kinds]
    names = [key, NUMBER, *order, *[X] * (X in kinds)]
    is_needed = pl.int_range(pl.len()).over(key) < _OLD_ROWS_A_KEY
    if X in kinds:
        is_placed = pl.col(X).is_not_null()
        is_needed |= is_placed & (is_placed.cum_sum().over(key) == 1)
    kept = snapshot.schema.empty().select(names)
    for part in files:
        rows = pl.concat([kept, amending.read(snapshot, part, names)])
        kept = rows.sort(order, descending=True, nulls_last=True).filter(is_needed)
    if ENDED in kinds:
        kept = kept.filter(~(pl.col(ENDED) & (pl.col(date) < forgotten)).any().over(key))
    return kept[NUMBER]
