"""An analytic's sources: loaded whole where they are small, and else left in pieces."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl

from wakeline.analytic.defining.definition import Definition
from wakeline.analytic.defining.wiring import Wiring
from wakeline.analytic.planning.pushdown import narrowed, wanted_of
from wakeline.analytic.planning.source_fields import SourceFields
from wakeline.core.columns import TIME
from wakeline.core.connector import Pieces, Source, Spread, Table, Wanted
from wakeline.core.errors import ConfigError, under
from wakeline.core.occasion import Span
from wakeline.core.rejects import all_rejects
from wakeline.core.schema import Schema, conform
from wakeline.engine.batch import BATCH_ROWS

# The rows of a source, or what stands in for its `pieces`.
Given = Pieces | Callable[[Wanted], Pieces]


class Sources:
    def __init__(
        self,
        definition: Definition,
        wiring: Wiring,
        *,
        is_glance: bool,
        elsewhere: Spread | None,
        state: Path | None = None,
    ) -> None:
        self.fields = SourceFields(definition, state)
        self._definition, self._wiring = definition, wiring
        self._is_glance, self._elsewhere = is_glance, elsewhere
        # Each source is in one or the other.
        self.tables: dict[str, Table] = {}
        self._in_pieces: dict[str, Pieces] = {}
        # About how many rows there are of those that were only glanced at.
        self.glanced: dict[str, int] = {}

    def open(self, names: Iterable[str], given: Mapping[str, Given]) -> None:
        names = [name for name in names if isinstance(self._definition.inputs[name], Source)]
        with ThreadPoolExecutor() as threads:
            opening = [
                threads.submit(copy_context().run, self._open, name, given.get(name))
                for name in names
            ]
        for name, future in zip(names, opening, strict=True):
            if isinstance(opened := future.result(), Table):
                self.tables[name] = opened
            else:
                self._in_pieces[name] = opened

    def __contains__(self, name: str) -> bool:
        return name in self.tables or name in self._in_pieces

    def rows(self, name: str) -> Table | Pieces:
        return self.tables.get(name) or self._in_pieces[name]

    def schema(self, name: str) -> Schema:
        return self.rows(name).schema

    def whole(self, name: str) -> Table:
        if name not in self.tables:
            with under(*self._definition.key_of(name)):
                self.tables[name] = _joined(self._in_pieces.pop(name))
        return self.tables[name]

    def sample(self, name: str) -> pl.DataFrame:
        """Rows from all over a table or the first piece; none of what is read elsewhere."""
        source = self.rows(name)
        if isinstance(source, Pieces):
            if self._elsewhere:
                return source.schema.empty()
            with under(*self._definition.key_of(name)):
                source = source.loaders[0]()
        return source.rows.gather_every(source.rows.height // BATCH_ROWS + 1)

    def load(self, name: str) -> Table:
        """Read all of it anew."""
        source = self._definition.inputs[name]
        assert isinstance(source, Source)
        with under(*self._definition.key_of(name)):
            table = source.load(self._wiring.needs[name])
            if self._definition.is_live:
                table = self.fields.completed(name, table)
            span = self._span(name, table.schema)
            return _within(lambda: table, span) if span else table

    def _open(self, name: str, given: Given | None) -> Table | Pieces:
        with under(*self._definition.key_of(name)):
            if pieces := given if isinstance(given, Pieces) else self._pieces(name, given):
                if span := self._span(name, pieces.schema):
                    loaders = [partial(_within, load, span) for load in pieces.loaders]
                    pieces = replace(pieces, loaders=loaders)
                if self._is_glance and len(pieces.loaders) > 1:
                    self.glanced[name] = pieces.rows
                    return replace(pieces, loaders=pieces.loaders[:1], starts=None)
                return pieces if len(pieces.loaders) > 1 or self._elsewhere else _joined(pieces)
        return self.load(name)

    def _pieces(self, name: str, given: Callable[[Wanted], Pieces] | None) -> Pieces | None:
        definition, wiring = self._definition, self._wiring
        if definition.is_live:
            return None
        wanted = wanted_of(name, definition, wiring)
        wanted = replace(wanted, is_glance=self._is_glance, elsewhere=self._elsewhere)
        if given:
            return given(wanted)
        return definition.sources[name].pieces(narrowed(wanted, name, definition, wiring))

    def _span(self, name: str, schema: Schema) -> Span | None:
        span = self._definition.spans.get(name)
        if span and not schema.has("time"):
            raise ConfigError("These rows have no time.", "period", hint="Set `time`.")
        return span


def _within(load: Callable[[], Table], span: Span) -> Table:
    table = load()
    rows = table.rows.filter(pl.col(TIME).is_between(*span, closed="left"))
    return replace(table, rows=rows, passed_over=table.rows.height - rows.height)


def _joined(pieces: Pieces) -> Table:
    schema, tables = pieces.schema, [load() for load in pieces.loaders]
    rows = pl.concat([schema.empty(), *(conform(each.rows, schema.columns) for each in tables)])
    rejects = all_rejects(each.rejects for each in tables)
    return Table(rows, schema, rejects, passed_over=sum(each.passed_over for each in tables))
