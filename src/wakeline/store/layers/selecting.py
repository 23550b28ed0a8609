"""Puts the answers of a scan's parts together, holding no more than a part and the result."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import polars as pl

from wakeline.core.columns import X, Y
from wakeline.core.schema import conform
from wakeline.store.layers.columns import BOUNDS, column
from wakeline.store.layers.parts import Part, around, extent_of
from wakeline.store.layers.query import NUMBER, Box, Cursor, Order, Query, QueryLimitError
from wakeline.store.layers.scan import Scan
from wakeline.store.layers.snapshot import Snapshot, position_column

MOST_BYTES = 512 * 2**20
_ROWS_A_BATCH = 100_000


def select(scan: Scan) -> pl.DataFrame:
    return _gathered(batches(scan), scan, scan.shown)


def numbers(scan: Scan) -> pl.Series:
    return _ranked(scan) if _order_of(scan) else columns_of(scan, [NUMBER])[NUMBER]


def columns_of(scan: Scan, names: Sequence[str]) -> pl.DataFrame:
    """In order of NUMBER, which is one of them."""
    return _gathered(_by_number(scan, names), scan, names)


def batches(scan: Scan) -> Iterator[pl.DataFrame]:
    if not _order_of(scan):
        for rows in _by_number(scan, scan.shown):
            yield from rows.iter_slices(_ROWS_A_BATCH)
        return
    # Its conditions stay, since they say which row groups to read.
    query = replace(scan.query, exact=None, order=(), offset=0, limit=None)
    for wanted in _ranked(scan).to_frame().iter_slices(_ROWS_A_BATCH):
        rows = select(Scan(scan.snapshot, replace(query, numbers=wanted[NUMBER])))
        yield rows[rows[NUMBER].search_sorted(wanted[NUMBER])]


def extent(scan: Scan) -> Box | None:
    names = [name for name in (X, Y, *BOUNDS) if name in scan.kinds]

    def of(part: Part) -> Box | None:
        if part.extent is None or scan.passes_whole(part):
            return part.extent
        return extent_of(scan.collected(part, scan.passing(part, names).select(names)))

    return around([of(part) for part in scan.parts])


def changes(snapshot: Snapshot, cursor: Cursor | None, most: int) -> tuple[pl.DataFrame, Cursor]:
    end, tail, key = snapshot.cursor, snapshot.tail, position_column(snapshot.state)
    after = snapshot.position_of(cursor or end)
    if snapshot.files and snapshot.files[-1].last > after:
        rows = select(Scan(snapshot, Query(after=after, limit=most)))
    else:
        rows = tail.slice(tail[key].search_sorted(after, side="right"), most)
    if rows.height == most:
        end = end._replace(position=rows[key][-1])
    return conform(rows, {**snapshot.info.schema.columns, NUMBER: pl.Int64()}), end


def _order_of(scan: Scan) -> list[Order]:
    """Ends with NUMBER. Empty for the stored order."""
    order: dict[str, Order] = {}
    for each in (*scan.query.order, Order(NUMBER)):
        if NUMBER not in order:
            order.setdefault(each.column, each)
    return [] if list(order.values()) == [Order(NUMBER)] else list(order.values())


def _by_number(scan: Scan, names: Sequence[str]) -> Iterator[pl.DataFrame]:
    skip, left = scan.query.offset, scan.query.limit
    for part in scan.parts:
        if left == 0:
            return
        if skip and (count := scan.count(part)) <= skip:
            skip -= count
            continue
        rows, skip = scan.read(part, names, skip, left), 0
        left = None if left is None else left - rows.height
        if rows.height:
            yield rows


def _ranked(scan: Scan) -> pl.Series:
    """The numbers of the rows, in the query's order. Only the columns to sort by are read."""
    order, query = _order_of(scan), scan.query
    names, descending = zip(*order, strict=True)
    keys, total = [column(name) for name in names], sum(part.rows for part in scan.parts)
    most = total if query.limit is None else min(query.offset + query.limit, total)
    best = pl.DataFrame(schema={name: scan.kinds[name] for name in names})
    for part in reversed(scan.parts) if descending[0] else scan.parts:
        if not most or (best.height == most and _is_beyond(part, order[0], best)):
            continue
        rows = pl.concat([best.lazy(), scan.passing(part, names).select(keys)])
        if most < total:
            rows = rows.sort(keys, descending=descending, nulls_last=True).head(most)
        best = scan.collected(part, rows)
        _check_size(best.estimated_size())
    return best.sort(keys, descending=descending, nulls_last=True)[NUMBER][query.offset :]


def _is_beyond(part: Part, first: Order, best: pl.DataFrame) -> bool:
    """Whether all of a part's rows would follow those that are sorted in `best`."""
    worst, ends = best[first.column].alias("").to_physical()[-1], part.range_of(first.column)
    if worst is None or ends is None:
        return False
    return bool(ends[1] < worst if first.descending else ends[0] > worst)


def _gathered(frames: Iterable[pl.DataFrame], scan: Scan, names: Sequence[str]) -> pl.DataFrame:
    found, size = [pl.DataFrame(schema={name: scan.kinds[name] for name in names})], 0.0
    for rows in frames:
        found.append(rows)
        _check_size(size := size + rows.estimated_size())
    return pl.concat(found, rechunk=True)


def _check_size(size: float) -> None:
    if size > MOST_BYTES:
        raise QueryLimitError(
            f"The result is larger than the limit of {MOST_BYTES // 2**20} MB.",
            hint="Narrow the query, or ask for it in pages.",
        )
