"""Track state as a table with one row a track, and back. It names no slot or fence number."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wakeline.core.errors import ConfigError
from wakeline.core.frames import frame_of, rows_at, with_series, without
from wakeline.core.kernel import Indexes, Records, frozen, kernel
from wakeline.core.pool import END, Pool
from wakeline.core.schema import conform, fitted
from wakeline.core.spelling import composed, respelled
from wakeline.engine.tracks.clock import ACTIVE
from wakeline.engine.tracks.state import TrackState

_TRACK = "track"
_CLOCK = "clock"
_POOL = "pool"
_TOOL = "tool."


def save(state: TrackState, slots: Indexes, gone: Sequence[pl.Series] = ()) -> pl.DataFrame:
    """The state of these slots, after a row of nulls for each track that is gone."""
    columns = {_TRACK: state.slots.names_of(slots)}
    columns |= {name: _to_series(each.take(slots, 0)) for name, each in _arrays(state).items()}
    if state.pool:
        columns[_POOL] = _save_pool(state.pool, slots)
    for name, history in state.histories.items():
        for back in range(1, history.depth + 1):
            rows = history.store.get(history.positions(slots, back))
            columns[f"{name}.{back}"] = rows.to_struct()
    table = frame_of(column.alias(name) for name, column in columns.items())
    return pl.concat([*(conform(names.to_frame(_TRACK), table.schema) for names in gone), table])


def restore(
    state: TrackState, saved: Iterable[pl.DataFrame], fences: pl.DataFrame | None
) -> Indexes:
    """Load tables from `save`, newest first, into an empty state. Returns the slots filled."""
    stays = []
    for table in saved:
        table = with_series(table, composed(table[_TRACK]))
        table = table.unique(_TRACK, keep="last", maintain_order=True)
        slots = state.slots_of(table[_TRACK])
        # Until the end, `changed` marks the tracks that a newer table has had.
        counts = ~state.changed[slots] & table[_CLOCK].is_not_null().to_numpy()
        state.changed[slots] = True
        if counts.any():
            table, slots = table.filter(counts), slots[counts]
            _restore_slots(state, table, slots)
            if state.pool:
                lists = pl.DataFrame({"slot": slots, _POOL: table[_POOL]}).drop_nulls()
                stays.append(lists.explode(_POOL).unnest(_POOL))
    if state.pool and stays:
        _restore_pool(state.pool, pl.concat(stays), fences)
    met = state.where(state.changed)
    state.changed[:] = False
    state.let_go(met[state.clocks["status"][met] != ACTIVE])
    return met


def _restore_slots(state: TrackState, table: pl.DataFrame, slots: Indexes) -> None:
    clocks = table[_CLOCK].struct.unnest()
    for name in clocks.columns:
        state.clocks[name][slots] = clocks[name].to_numpy()
    for name, array in _arrays(state).items():
        is_lacking = name not in table and name.removeprefix(_TOOL) in state.optional_arrays
        if name != _CLOCK and not is_lacking:
            array[slots] = _from_series(table.get_column(name, default=None), array)
    for name, history in state.histories.items():
        for back in range(1, history.depth + 1):
            if (column := f"{name}.{back}") in table:
                rows = fitted(table[column].struct.unnest(), history.store.kinds)
                history.store.put(history.positions(slots, back), rows)


def _arrays(state: TrackState) -> dict[str, Records]:
    own = {_TOOL + name: array for name, array in state.arrays.items()}
    return {_CLOCK: state.clocks, "due": state.due, **own}


def _to_series(array: NDArray[Any]) -> pl.Series:
    if array.dtype.names:
        return frame_of(pl.Series(n, array[n].copy()) for n in array.dtype.names).to_struct()
    if array.ndim > 1:
        width = int(np.prod(array.shape[1:]))
        return pl.Series(array.ravel(), dtype=pl.Float64).reshape((len(array), width))
    return pl.Series(array)


def _from_series(column: pl.Series | None, like: NDArray[Any]) -> NDArray[Any]:
    if column is None or column.dtype != _to_series(like[:0]).dtype:
        raise ConfigError("it was saved with other settings")
    if not like.dtype.names:
        return column.to_numpy().reshape(-1, *like.shape[1:])
    array = np.zeros(len(column), like.dtype)
    for name in like.dtype.names:
        array[name] = column.struct.field(name).to_numpy()
    return array


def _save_pool(pool: Pool, slots: Indexes) -> pl.Series:
    starts, members = _members(pool.records, pool.first, frozen(slots), pool.used)
    records, counts = pool.records.take(members), np.diff(starts)
    fields = without(_to_series(records).struct.unnest(), "next")
    fields = with_series(fields, rows_at(pool.fences.ids, records["fence"]).alias("fence"))
    owners = pl.Series("owner", np.repeat(np.arange(len(slots)), counts))
    flat = frame_of([owners, fields.to_struct(_POOL)])
    lists = flat.group_by("owner", maintain_order=True).agg(_POOL)[_POOL]
    own = pl.Series(np.cumsum(counts > 0, dtype=np.uint32) - 1)
    return lists.rechunk()[own.set(pl.Series(counts == 0), None)]


def _restore_pool(pool: Pool, flat: pl.DataFrame, fences: pl.DataFrame | None) -> None:
    if flat.is_empty():
        return
    numbers = pool.fences.numbers(respelled(flat["fence"], pool.fences.ids), fences)
    flat = flat.with_columns(fence=pl.Series(numbers)).sort("slot", "fence")
    following = pl.int_range(1, pl.len() + 1, dtype=pl.Int32)
    link = pl.when(pl.col("slot").is_last_distinct()).then(END).otherwise(following)
    fields = flat.select(link.alias("next"), pl.exclude("slot"))
    pool.records = _from_series(fields.to_struct(), pool.records)
    heads = flat["slot"].is_first_distinct().arg_true().to_numpy()
    pool.first[flat["slot"].to_numpy()[heads]] = heads


@kernel
def _members(
    records: Records, first: Indexes, slots: Indexes, most: int
) -> tuple[Indexes, Indexes]:
    """The records of each slot in turn, and where each slot's begin."""
    starts, members = np.zeros(len(slots) + 1, np.int32), np.empty(most, np.int32)
    count = 0
    for index in range(len(slots)):
        at = first[slots[index]]
        while at != END:
            members[count] = at
            count += 1
            at = records[at]["next"]
        starts[index + 1] = count
    return starts, members[:count]
