"""A query against one snapshot, a part at a time."""

import time
from collections.abc import Collection, Sequence
from typing import Any

import polars as pl

from wakeline.core.columns import TIME, TRACK, is_hidden
from wakeline.core.errors import NoSuchFieldError, RunError, suggest
from wakeline.core.schema import conform
from wakeline.store.layers.columns import INTERNAL, KEYS, column, edges
from wakeline.store.layers.limits import Limit, conjuncts, limit_in
from wakeline.store.layers.manifest import Manifest
from wakeline.store.layers.parts import Part, naming_damage
from wakeline.store.layers.query import NUMBER, Box, Query, QueryLimitError
from wakeline.store.layers.snapshot import Snapshot

_MOST_COUNTS_KEPT = 16
_MOST_INT = 2**63 - 1


class Scan:
    def __init__(self, snapshot: Snapshot, query: Query) -> None:
        self.snapshot, self.query, self.kinds = snapshot, query, snapshot.schema.columns
        fields = snapshot.schema.fields
        for name in (*(query.fields or ()), *(each.column for each in query.order)):
            if name not in self.kinds:
                raise NoSuchFieldError(name, suggest(name, fields))
        # The columns of a result.
        self.shown = [name for name in fields if query.fields is None or name in query.fields]
        self.shown += [name for name in self.kinds if is_hidden(name) and name not in INTERNAL]
        self.shown.append(NUMBER)
        # A part that lies wholly within a limit needs no test of it.
        self._limits: list[Limit] = []
        self._conditions: list[pl.Expr] = []
        self._can_match = self._take_in(query)
        self.parts = [part for part in snapshot.parts if self._may_meet(part)]

    def passes_whole(self, part: Part) -> bool:
        return self.query.exact is None and not self._tests(part)

    def count(self, part: Part) -> int:
        if self.passes_whole(part):
            return part.rows
        key = self._key_of(part)
        if (count := part.counts.get(key)) is None:
            count = self.collected(part, self.passing(part).select(pl.len())).item()
            if len(part.counts) >= _MOST_COUNTS_KEPT:
                part.counts.clear()
            if key:
                part.counts[key] = count
        return count

    def read(
        self, part: Part, names: Sequence[str], skip: int = 0, most: int | None = None
    ) -> pl.DataFrame:
        """The rows that pass, in order of NUMBER. `names` includes that."""
        rows = self.passing(part, names)
        if most is not None and (start := self._start_of_unbroken(part)):
            # The page's numbers are known, so no other rows need sorting.
            last = min(start + skip + most - 1, part.last)
            rows, skip = rows.filter(pl.col(NUMBER).is_between(start + skip, last)), 0
        length = None if most is None else min(most, part.rows)
        return self.collected(
            part, rows.select(map(column, names)).sort(NUMBER).slice(skip, length)
        )

    def passing(self, part: Part, names: Collection[str] = ()) -> pl.LazyFrame:
        """In no order, with at least these columns."""
        if self.query.deadline is not None and time.monotonic() > self.query.deadline:
            raise QueryLimitError(
                "The query took too long.", hint="Narrow it to a shorter time or a smaller area."
            )
        rows = self._all_of(part)
        if tests := self._tests(part):
            rows = rows.filter(tests)
        if self.query.exact is None:
            return rows
        needed = {*names, *KEYS, NUMBER}
        found = self.collected(
            part, rows.select(column(name) for name in self.kinds if name in needed)
        )
        return (found.filter(self.query.exact(found)) if found.height else found).lazy()

    def collected(self, part: Part, rows: pl.LazyFrame) -> pl.DataFrame:
        # Where conditions share a term, Polars would read every row group to work it out once.
        with naming_damage([part], self.snapshot.history):
            return rows.collect(optimizations=pl.QueryOptFlags(comm_subexpr_elim=False))

    def check_files(self) -> None:
        for part in self.parts:
            if part.held is None and (damage := part.damage(self.snapshot.history)):
                raise damage

    def _take_in(self, query: Query) -> bool:
        """Gives whether any row can pass."""
        if query.after is not None:
            self._limits.append(Limit(NUMBER, min(max(query.after, 0) + 1, _MOST_INT)))
        if query.span:
            self._limits.append(Limit(TIME, query.span.start, query.span.end - 1))
        for name, listed in ((NUMBER, query.numbers), (TRACK, query.tracks)):
            if listed is None:
                continue
            if name not in self.kinds:
                return False
            values = pl.Series(list(listed), dtype=self.kinds[name], strict=False).drop_nulls()
            if values.is_empty():
                return False
            self._limits.append(Limit(name, values.min(), values.max()))
            self._conditions.append(pl.col(name).is_in(values.implode()))
        for condition in () if query.where is None else conjuncts(query.where):
            if limit := limit_in(condition, self.kinds):
                self._limits.append(limit)
            else:
                self._conditions.append(condition)
        return True

    def _may_meet(self, part: Part) -> bool:
        if not self._can_match or not all(limit.may_meet(part) for limit in self._limits):
            return False
        box = self.query.box
        return box is None or bool(part.extent and _touches(box, *part.extent))

    def _tests(self, part: Part) -> list[pl.Expr]:
        limits = [each for each in self._limits if not each.covers(part)]
        tests = [each.condition(self.kinds[each.name]) for each in limits]
        if self.query.box:
            tests.append(_touches(self.query.box, *edges(self.kinds)))
        return tests + self._conditions

    def _key_of(self, part: Part) -> bytes | None:
        """Stands for all conditions, unless one is a long list or a Python function."""
        if self.query.exact or self.query.numbers is not None:
            return None
        try:
            return pl.all_horizontal(self._tests(part)).meta.serialize()
        except pl.exceptions.PolarsError:
            return None

    def _start_of_unbroken(self, part: Part) -> int | None:
        """The first NUMBER that passes, where every one from there to the part's last does."""
        query = self.query
        limits = [each for each in self._limits if not each.covers(part)]
        if query.exact or query.box or self._conditions or part.last - part.first >= part.rows:
            return None
        if any(each.name != NUMBER or each.most is not None for each in limits):
            return None
        return max([part.first, *(each.least for each in limits)])

    def _all_of(self, part: Part) -> pl.LazyFrame:
        old = self.snapshot
        if part.held is not None or not (damage := part.damage(old.history)):
            return part.lazy(old.history, self.kinds)
        new = Manifest(old.folder).snapshot()
        if any(each.file == part.file for each in new.files):
            raise damage
        # The file was compacted and vacuumed since the snapshot. Its rows kept their numbers.
        if any(vars(new.state)[n] != vars(old.state)[n] for n in ("identity", "replacements")):
            raise RunError(f"The layer '{old.folder.name}' was replaced while it was being read.")
        heirs = [each for each in new.files if each.first <= part.last and part.first <= each.last]
        own = pl.col(NUMBER).is_between(part.first, part.last)
        found = (each.lazy(new.history, new.schema.columns).filter(own).collect() for each in heirs)
        with naming_damage(heirs, new.history):
            return pl.concat([old.schema.empty(), *(conform(e, self.kinds) for e in found)]).lazy()


def _touches(box: Box, *sides: Any) -> Any:
    """Of numbers or of expressions."""
    west, south, east, north = sides
    reaches_west, reaches_east = east >= box.west, west <= box.east
    across = reaches_west & reaches_east if box.west <= box.east else reaches_west | reaches_east
    return across & (north >= box.south) & (south <= box.north)
