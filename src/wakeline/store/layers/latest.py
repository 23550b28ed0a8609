"""A layer with `keep: latest`. Its tail holds each track's newest row, and some before it."""

import polars as pl

from wakeline.core.columns import TIME, TRACK
from wakeline.store.layers.columns import CHANGE
from wakeline.store.layers.manifest import Edit
from wakeline.store.layers.query import NUMBER
from wakeline.store.layers.snapshot import Snapshot

_MOST_BLOBS = 256
_FEWEST_ROWS_TO_THIN = 100_000


def in_time(rows: pl.DataFrame) -> pl.DataFrame:
    """Less the rows that are earlier than one of their track before them."""
    return rows.filter(pl.col(TIME) == pl.col(TIME).cum_max().over(TRACK))


def add(edit: Edit, rows: pl.DataFrame, *, replaces: bool = False) -> None:
    """If the rows replace all others, none is late, but tracks keep their numbers."""
    state, current, rows = edit.state, edit.before.current, in_time(rows)
    known = current.select(TRACK, TIME, NUMBER).filter(pl.col(TRACK).is_in(rows[TRACK].implode()))
    before = rows.select(TRACK).join(known, TRACK, "left", maintain_order="left")
    rows = rows.with_columns(before[NUMBER])
    if not replaces:
        rows = rows.filter((rows[TIME] >= before[TIME]).fill_null(True))
    new = rows[TRACK].filter(rows[NUMBER].is_null()).unique(maintain_order=True)
    if len(new):
        numbers = pl.int_range(len(new), eager=True) + state.tracks + 1
        given = pl.col(TRACK).replace_strict(new, numbers, default=None)
        rows = rows.with_columns(pl.coalesce(NUMBER, given))
    edit.add_to_tail(rows.with_columns((pl.int_range(pl.len()) + state.position + 1).alias(CHANGE)))
    state.tracks += len(new)
    state.position += rows.height


def is_bulky(snapshot: Snapshot) -> bool:
    state, tracks = snapshot.state, snapshot.current.height
    gained = state.position - state.cut_position
    return state.blobs > _MOST_BLOBS or gained > max(tracks, _FEWEST_ROWS_TO_THIN)


def thin(edit: Edit, horizon: int, now: int) -> None:
    """Drop rows from before a horizon, and replaced rows that streams have had time to take."""
    is_recent = pl.col(CHANGE) > edit.state.cut_position
    is_needed = is_recent | pl.col(NUMBER).is_last_distinct()
    edit.cut_tail(edit.state.position, now)
    edit.add_to_tail(edit.before.tail.filter(is_needed & (pl.col(TIME) >= horizon)))
