"""Counts and statistics by step of time, group and place."""

from collections.abc import Callable, Mapping, Sequence

import polars as pl

from wakeline.core.columns import HIDDEN, TIME, TRACK
from wakeline.core.errors import ConfigError
from wakeline.core.kernel import ints
from wakeline.core.operators import GatherOperator
from wakeline.core.schema import Schema, type_name
from wakeline.tools.batch.new_rows import SPAN, NewRows, span, types_of
from wakeline.tools.batch.time_steps import SteppingTool
from wakeline.tools.parts.statistics import COUNT, LEAST, Statistics, Summary, merged

# The number of a cell or polygon.
PLACE = f"{HIDDEN}place"
# When a step of time starts.
STEP = f"{HIDDEN}step"
EARLIEST = f"{LEAST}time"

Frames = Callable[[pl.DataFrame], pl.DataFrame]


class Tally:
    """Partial results, and the rows that are made of them.

    Without steps of time a result's time is that of its earliest row, so that it still belongs to
    the period that it was made from.
    """

    def __init__(
        self,
        tool: SteppingTool,
        own: Schema,
        summarize: Statistics,
        group_by: Sequence[str] = (),
        *,
        has_place: bool = True,
    ) -> None:
        self._own, self._prefix, self.steps = own, tool.prefix, tool.steps
        self._has_place = has_place
        self.summary = Summary(summarize, own)
        self._groups = types_of(own, group_by, "group_by")
        for name, kind in self._groups.items():
            if kind.is_nested():
                message = f"'{name}' is {type_name(kind)}, which rows cannot be grouped by."
                raise ConfigError(message, "group_by")
        if own.has("track") and own.keys.track and set(own.keys.track) <= set(group_by):
            self._groups[TRACK] = pl.String()
        self._keys = {f"{HIDDEN}group:{name}": name for name in self._groups}
        self.by = [*([STEP] if self.steps else []), *self._keys, *([PLACE] if has_place else [])]

    def keep(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Partial results, from rows that have their PLACE."""
        columns = {key: rows[name] for key, name in self._keys.items()}
        if self._has_place:
            columns[PLACE] = rows[PLACE]
        if self.steps:
            columns[STEP] = pl.Series(self.steps.starts(ints(rows[TIME])))
        elif self._own.has("time"):
            columns[EARLIEST] = rows[TIME]
        return self.merge(pl.DataFrame(columns | self.summary.partials(rows)))

    def merge(self, partials: pl.DataFrame) -> pl.DataFrame:
        return merged(partials, self.by) if partials.height else partials

    def new_rows(
        self,
        carried: Mapping[str, pl.DataType],
        named: Mapping[str, pl.DataType],
        measured: Mapping[str, pl.DataType],
    ) -> NewRows:
        """Rows with what names a place before the times, and what was measured after them."""
        if both := [name for name in self._groups if name in carried]:
            message = f"The rows and the polygons both have a field '{both[0]}'."
            raise ConfigError(message, "group_by", hint="Rename one with select_fields.")
        time = {TIME: pl.Int64()} if self._own.has("time") else {}
        added = {**named, **(SPAN if self.steps else {}), **measured}
        return NewRows(self._own, {**carried, **self._groups, **time}, added, self._prefix)

    @property
    def kinds(self) -> dict[str, pl.DataType]:
        return {"count": pl.Int64(), **self.summary.kinds}

    def results(self, groups: pl.DataFrame) -> dict[str, pl.Series]:
        return {"count": groups[COUNT], **self.summary.results(groups)}

    def make(
        self,
        new_rows: NewRows,
        groups: pl.DataFrame,
        carried: pl.DataFrame | None,
        added: Mapping[str, pl.Series],
    ) -> pl.DataFrame:
        columns = {name: groups[name] for name in self.by}
        columns |= {name: groups[key] for key, name in self._keys.items()}
        if self.steps:
            added = {**added, **span(groups[STEP], self.steps.ends(ints(groups[STEP])))}
        elif EARLIEST in groups:
            columns[TIME] = groups[EARLIEST]
        columns |= {} if carried is None else carried.to_dict()
        # With no key at all, this gives the one row its height.
        return new_rows.make(pl.DataFrame(columns or {COUNT: groups[COUNT]}), added)

    def operator(
        self,
        new_rows: NewRows,
        keep: Frames,
        finish: Frames,
        vet: Callable[[pl.DataFrame], None] | None = None,
    ) -> GatherOperator:
        """`finish` is given one row a group."""
        return GatherOperator(
            new_rows.schema,
            keep,
            self.by,
            lambda partials: finish(self.merge(partials)),
            order=self.by,
            shrink=self.merge,
            vet=vet,
        )
