"""Everything that one operator knows of its tracks: in memory by slot, and saved as a frame.

The saved frame has one row a track, and a row of nulls for a track that is gone. It names tracks
and fences by id, never by slot or number, so any selection of its rows can be restored by itself.
Only a commit's frames may lean on older ones, for the records of deques.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wakeline.core.columns import X
from wakeline.core.digest import digest_of, digest_texts
from wakeline.core.errors import ConfigError
from wakeline.core.frames import rows_at, series_of, starts_run, with_series
from wakeline.core.kernel import Codes, Flags, Indexes, Ints, Records, frozen, kernel
from wakeline.core.schema import Schema, fitted
from wakeline.core.spelling import composed, respelled
from wakeline.core.units import NEVER
from wakeline.engine.keyed.arrays import grown
from wakeline.engine.keyed.clock import ACTIVE, TRACK_CLOCK, UNUSED, Clocks
from wakeline.engine.keyed.deques import fill_deques, restore_deques, save_deques
from wakeline.engine.keyed.history import Fallback, RowHistory
from wakeline.engine.keyed.row_store import RowStore
from wakeline.engine.keyed.slots import Slots
from wakeline.engine.keyed.timers import Timers
from wakeline.plugin.operators import TrackOperator
from wakeline.plugin.pool import END, Pool, add, remove
from wakeline.plugin.track_events import TICK
from wakeline.store.packed import Column, Lists, PackedTable, as_series

# The columns of the saved frame.
_TRACK = "track"
_CLOCK = "clock"
_DUE = "due"
_POOL = "pool"
_LATEST = "latest.1"
_TOOL = "tool."
# Only in the frames of `copy_tracks`. After a restart, a retest works it out.
_FENCE_DUE = "fence due"

# Sorting a row takes as long as passing over this many slots.
_SLOTS_SCANNED_A_ROW = 200
_NO_TRACKS = pl.Series(dtype=pl.String)


class TrackState:
    def __init__(
        self,
        name: str,
        operator: TrackOperator,
        schema: Schema,
        *,
        keeps_latest: bool,
        is_durable: bool,
    ) -> None:
        self.name = self.salt = name
        self.slots = Slots()
        self.clocks, self.timers = Clocks.none(), Timers(operator)
        # Since the last commit.
        self.changed: Flags = np.zeros(0, np.bool_)
        # Since the last snapshot for corrections.
        self.moved: Flags = np.zeros(0, np.bool_)
        self.arrays = {key: np.zeros(0, kind) for key, kind in operator.arrays.items()}
        self.optional_arrays, self.lacking_arrays = (
            operator.optional_arrays,
            operator.lacking_arrays,
        )
        self.pool, self.deques = operator.pool, operator.deques
        # The pool's records, while saved frames are being loaded.
        self.loaded_stays: list[pl.DataFrame] = []
        self.bytes_a_slot = sum(kind.itemsize for kind in (TRACK_CLOCK, *operator.arrays.values()))

        # States that are alike in this hold the same for a track.
        stays = self.pool.records.dtype if self.pool else None
        self.layout = (
            dict(operator.arrays),
            stays,
            operator.recall,
            keeps_latest,
            [*schema.columns.items()],
        )

        self.histories: dict[str, RowHistory] = {}
        latest = None
        if keeps_latest:
            # A tick comes before nearly every row, and repeats the one before it.
            is_seldom_read = is_durable and TICK not in operator.wants
            store = RowStore(schema.columns, is_seldom_read=is_seldom_read)
            latest = self.histories["latest"] = RowHistory(store, 1, needed=None, for_rows=False)
        if recall := operator.recall:
            store = RowStore({column: schema.columns[column] for column in recall.columns})
            needed = X if recall.positioned else recall.columns[0] if recall.skips_nulls else None
            self.histories["recall"] = (
                Fallback(store, needed, latest)
                if latest and needed and not recall.for_rows
                else RowHistory(store, recall.depth, needed=needed, for_rows=recall.for_rows)
            )
        # Its operator fills a shelf, which is otherwise kept like a history.
        self.shelved: dict[str, RowHistory] = {}
        if shelf := operator.shelf:
            kept = RowHistory(RowStore(shelf.kinds), shelf.places, needed=None, for_rows=False)
            self.shelved["shelf"], shelf.store = kept, kept.store

    @property
    def kept_rows(self) -> dict[str, RowHistory]:
        return self.histories | self.shelved

    @property
    def status(self) -> Codes:
        """By slot."""
        return self.clocks.tracks["status"]

    def slots_of(self, tracks: pl.Series) -> Indexes:
        """Each row's slot, with room made for new tracks."""
        slots, new = self.slots.assign(tracks)
        # Only composed ids are kept, so any other is new, and known tracks need no look.
        if len(new) and not composed(names := rows_at(tracks, new)).equals(names):
            self.slots.release(slots[new])
            slots, new = self.slots.assign(composed(tracks))
        if len(self.changed) < self.slots.capacity:
            self._resize(self.slots.capacity)
        if len(new):
            digests = digest_texts(rows_at(tracks, new), digest_of(f"{self.salt}\n"))
            self.clocks.tracks["digest"][slots[new]] = digests
        return slots

    def find(self, tracks: pl.Series) -> tuple[Indexes, Flags]:
        """The slots of those of these distinct tracks that it knows, and which those are."""
        slots = self.slots_of(tracks)
        is_known = self.status[slots] != UNUSED
        if not is_known.all():
            self.slots.release(slots[~is_known])
        return slots[is_known], is_known

    def where(self, flags: Flags) -> Indexes:
        return flags.nonzero()[0].astype(np.int32)

    def distinct(self, slots: Indexes) -> Indexes:
        if len(slots) * _SLOTS_SCANNED_A_ROW < len(self.changed):
            # Several times quicker than `np.unique`.
            slots = np.sort(slots)
            return slots[starts_run(slots)]
        return self.where(_flagged(frozen(slots), len(self.changed)))

    def let_go(self, slots: Indexes) -> pl.Series:
        """Free what these tracks no longer need. Returns those that are gone altogether."""
        status = self.status[slots]
        ended, gone = slots[status != ACTIVE], slots[status == UNUSED]
        if not len(ended):
            return _NO_TRACKS
        self.timers.set(ended, NEVER)
        for history in self.kept_rows.values():
            history.forget(ended)
        if self.deques:
            self.deques.clear(ended)
        names = self.slots.names_of(gone)
        if len(gone):
            self.slots.release(gone)
            self.changed[gone] = self.moved[gone] = False
        return names

    def _resize(self, size: int) -> None:
        self.clocks = self.clocks.resized(size)
        self.timers.resize(size)
        self.changed, self.moved = grown(self.changed, size), grown(self.moved, size)
        for key, array in self.arrays.items():
            self.arrays[key] = grown(array, size)
        if self.pool:
            self.pool.first = grown(self.pool.first, size, END)
        if self.deques:
            self.deques.ends = grown(self.deques.ends, size)
        for history in self.kept_rows.values():
            history.resize(size)


class ToolState(NamedTuple):
    """A copy of what a tool may change, of some tracks."""

    arrays: list[Records]
    timers: tuple[Ints, Ints]
    # The pool's records of each in turn, and how many each has.
    stays: Records
    counts: Indexes

    @classmethod
    def of(cls, state: TrackState, slots: Indexes) -> Self:
        stays, counts = np.zeros(0), np.zeros(len(slots), np.int32)
        if pool := state.pool:
            counts, members = _members(pool.records, pool.first, frozen(slots), pool.used)
            stays = pool.records.take(members)
        timers = state.timers.due[slots], state.timers.fence_due[slots]
        return cls([each.take(slots, 0) for each in state.arrays.values()], timers, stays, counts)

    def differs(self, other: Self) -> Flags:
        """By track. Timers count only in a fence, since a retest sets the others anew."""
        as_many = self.counts == other.counts
        own, theirs = (each.stays[as_many.repeat(each.counts)] for each in (self, other))
        differs: Flags = ~as_many
        differs[np.flatnonzero(as_many).repeat(self.counts[as_many])[own != theirs]] = True
        for old, new in zip(self.timers, other.timers, strict=True):
            differs |= (old != new) & (self.counts > 0)
        for old, new in zip(self.arrays, other.arrays, strict=True):
            differs |= (old != new).any(axis=tuple(range(1, old.ndim)))
        return differs


@kernel
def _flagged(slots: Indexes, size: int) -> Flags:
    flags = np.zeros(size, np.bool_)
    for slot in slots:
        flags[slot] = True
    return flags


def save_tracks(
    state: TrackState, slots: Indexes, gone: Sequence[pl.Series] = (), *, is_whole: bool = True
) -> PackedTable:
    """The state of these slots, after a row of nulls for each track that is gone."""
    columns: dict[str, Column] = {_TRACK: state.slots.names_of(slots)}
    columns |= {_CLOCK: state.clocks.of(slots), _DUE: state.timers.due[slots]}
    columns |= {_TOOL + name: each.take(slots, 0) for name, each in state.arrays.items()}
    if state.pool:
        columns[_POOL] = _save_pool(state.pool, slots)
    if state.deques:
        columns |= save_deques(state.deques, slots, is_whole=is_whole)
    kept: dict[str, pl.DataFrame] = {}
    for name, history in state.kept_rows.items():
        for back in range(1, history.depth + 1):
            kept[f"{name}.{back}"] = (
                history.or_latest(slots, kept[_LATEST])
                if isinstance(history, Fallback)
                else history.store.get(history.positions(slots, back))
            )
    columns |= {name: rows.to_struct() for name, rows in kept.items()}
    return PackedTable(columns, gone)


def load_tracks(state: TrackState, table: pl.DataFrame) -> None:
    """Load the next of the saved frames, newest first, into a state that was empty."""
    every = with_series(table, composed(table[_TRACK]))
    table = every.unique(_TRACK, keep="last", maintain_order=True)
    slots = state.slots_of(table[_TRACK])
    # Until the end, `changed` marks the tracks that a newer table has had.
    counts = ~state.changed[slots] & table[_CLOCK].is_not_null().to_numpy()
    state.changed[slots] = True
    if counts.any():
        table, slots = table.filter(counts), slots[counts]
        _restore_slots(state, table, slots)
        if state.pool:
            lists = pl.DataFrame({"slot": slots, _POOL: table[_POOL]}).drop_nulls()
            state.loaded_stays.append(lists.explode(_POOL).unnest(_POOL))
    if state.deques:
        fill_deques(state.deques, every, state.slots_of(every[_TRACK]))


def finish_loading(state: TrackState, fences: pl.DataFrame | None) -> Indexes:
    """After the oldest frame. Returns the slots filled."""
    stays, state.loaded_stays = state.loaded_stays, []
    met = state.where(state.changed)
    state.changed[:] = False
    if state.pool and stays:
        state.changed[_restore_pool(state.pool, pl.concat(stays), fences)] = True
    state.let_go(met[state.status[met] != ACTIVE])
    return met


def hand_over(state: TrackState, new: TrackState) -> Indexes:
    """Make it what loading it would make of an empty state, which is for another operator."""
    pool = new.pool
    if pool and (old := state.pool):
        records, slots = old.in_use()
        names = _unlinked(records.dtype).names or ()
        flat = pl.DataFrame({"slot": slots, **{name: records[name].copy() for name in names}})
        flat = flat.with_columns(fence=rows_at(old.fences.ids, records["fence"]))
        pool.first = np.full_like(old.first, END)
        state.changed[_restore_pool(pool, flat, old.fences.known())] = True
    new.timers.resize(len(state.changed))
    new.timers.set(slice(None), state.timers.due)
    state.pool, state.timers = pool, new.timers
    return state.where(state.status != UNUSED)


def copy_tracks(state: TrackState, slots: Indexes) -> pl.DataFrame:
    """All that `put_tracks` needs to go on with these tracks at the same instant."""
    fence_due = series_of(_FENCE_DUE, state.timers.fence_due[slots])
    return with_series(save_tracks(state, slots).frame(), fence_due)


def put_tracks(state: TrackState, copy: pl.DataFrame, fences: pl.DataFrame | None) -> Indexes:
    """Add these tracks to a state, or replace what it knows of them. Returns their slots."""
    slots = state.slots_of(copy[_TRACK])
    _restore_slots(state, copy, slots)
    state.timers.set(slots, copy[_DUE].to_numpy(), copy[_FENCE_DUE].to_numpy())
    if pool := state.pool:
        _clear_lists(pool.records, pool.first, pool.free, frozen(slots))
        lists = pl.DataFrame({"slot": slots, _POOL: copy[_POOL]}).drop_nulls()
        _restore_pool(pool, lists.explode(_POOL).unnest(_POOL), fences)
    state.let_go(slots)
    return slots


def drop_tracks(state: TrackState, slots: Indexes) -> pl.Series:
    """Returns their ids."""
    if pool := state.pool:
        _clear_lists(pool.records, pool.first, pool.free, frozen(slots))
    state.status[slots] = UNUSED
    return state.let_go(slots)


def saved_records(saved: pl.DataFrame, array: str | None) -> pl.DataFrame:
    """Of the active tracks in a saved frame, `track` and the fields of a tool's records.

    They are those of one of its arrays or, with None, of its pool.
    """
    column = _POOL if array is None else _TOOL + array
    active = saved.filter(pl.col(_CLOCK).struct.field("status") == ACTIVE).select(_TRACK, column)
    if array is None:
        active = active.drop_nulls(column).explode(column)
    return active.unnest(column)


def _restore_slots(state: TrackState, table: pl.DataFrame, slots: Indexes) -> None:
    clocks = np.zeros(len(slots), TRACK_CLOCK)
    for field in table[_CLOCK].struct.unnest():
        clocks[field.name] = field.to_numpy()
    state.clocks.put(slots, clocks)
    state.timers.set(slots, table[_DUE].to_numpy())
    saved = {each.name.removeprefix(_TOOL): each for each in table if each.name.startswith(_TOOL)}
    if state.arrays.keys() - saved.keys():
        saved = {n: as_series(each) for n, each in state.lacking_arrays(saved).items()} | saved
    for name, array in state.arrays.items():
        if name in saved or name not in state.optional_arrays:
            array[slots] = _from_series(saved.get(name), array)
    if state.deques:
        restore_deques(state.deques, table, slots)
    for name, history in state.kept_rows.items():
        for back in range(1, history.depth + 1):
            if (column := f"{name}.{back}") in table:
                rows = fitted(table[column].struct.unnest(), history.store.kinds)
                history.store.put(history.positions(slots, back), rows)
        if isinstance(history, Fallback) and _LATEST in table:
            history.forget_copies(slots, table[_LATEST].struct.unnest())


def _from_series(column: pl.Series | None, like: NDArray[Any]) -> NDArray[Any]:
    if column is None or column.dtype != as_series(like[:0]).dtype:
        raise ConfigError("it was saved with other settings")
    if not like.dtype.names:
        return column.to_numpy().reshape(-1, *like.shape[1:])
    array = np.zeros(len(column), like.dtype)
    for name in like.dtype.names:
        array[name] = column.struct.field(name).to_numpy()
    return array


def _save_pool(pool: Pool, slots: Indexes) -> Lists:
    counts, members = _members(pool.records, pool.first, frozen(slots), pool.used)
    records = pool.records.take(members)
    fences = rows_at(pool.fences.ids, records["fence"]).alias("fence")
    return Lists(counts, records.view(_unlinked(records.dtype)), fences)


@cache
def _unlinked(kind: np.dtype[Any]) -> np.dtype[Any]:
    return kind[[name for name in kind.names or () if name != "next"]]


def _restore_pool(pool: Pool, flat: pl.DataFrame, fences: pl.DataFrame | None) -> Indexes:
    """Returns the slots in a fence that now has another id."""
    if flat.is_empty():
        return np.zeros(0, np.int32)
    before = pool.fences.ids
    numbers = pool.fences.numbers(respelled(flat["fence"], before), fences)
    if pool.used and not pool.fences.ids.head(len(before)).equals(before):
        # Fences that had vanished were put in front.
        pool.renumber(np.arange(len(before), dtype=np.int32) + len(pool.fences.ids) - len(before))
    renamed = flat["slot"].filter(rows_at(pool.fences.ids, numbers) != flat["fence"]).to_numpy()
    # From the highest fence down, each record goes at the head of its list.
    flat = flat.with_columns(fence=pl.Series(numbers)).sort("slot", "fence", descending=True)
    fields = flat.select(pl.lit(END, pl.Int32).alias("next"), pl.exclude("slot"))
    records = _from_series(fields.to_struct(), pool.records)
    pool.reserve(len(records))
    _add_records(pool.records, pool.first, pool.free, frozen(flat["slot"].to_numpy()), records)
    return renamed


@kernel
def _add_records(
    records: Records, first: Indexes, free: Indexes, slots: Indexes, added: Records
) -> None:
    for index in range(len(slots)):
        at = add(records, first, free, slots[index], added[index]["fence"])
        added[index]["next"] = records[at]["next"]
        records[at] = added[index]


@kernel
def _clear_lists(records: Records, first: Indexes, free: Indexes, slots: Indexes) -> None:
    for slot in slots:
        while first[slot] != END:
            remove(records, first, free, slot, first[slot])


@kernel
def _members(
    records: Records, first: Indexes, slots: Indexes, most: int
) -> tuple[Indexes, Indexes]:
    """The records of each slot in turn, and how many each has."""
    counts, members = np.zeros(len(slots), np.int32), np.empty(most, np.int32)
    count = 0
    for index in range(len(slots)):
        at = first[slots[index]]
        while at != END:
            members[count] = at
            count += 1
            counts[index] += 1
            at = records[at]["next"]
    return counts, members[:count]
