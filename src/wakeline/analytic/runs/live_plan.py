"""The plan of a live analytic, whose sources' files may be replaced while it runs."""

from dataclasses import replace
from pathlib import Path

from wakeline.analytic.defining.definition import Definition
from wakeline.analytic.planning.plan import Plan
from wakeline.analytic.runs.fence_ids import FenceIds
from wakeline.connectors.file.local import stamps_at
from wakeline.core.columns import ID
from wakeline.core.connector import Table


class LivePlan(Plan):
    def __init__(self, definition: Definition, state: Path | None = None) -> None:
        located = {name: source.reads() for name, source in definition.sources.items()}
        # From before the load, so that a change during it is not missed.
        self.stamps = {
            n: stamps_at(each) for n, each in located.items() if each and not each.scheme
        }
        # Given once the state is this process's.
        self.fence_ids: FenceIds | None = None
        super().__init__(definition, state=state)

    def replace(self, name: str, table: Table) -> None:
        super().replace(name, table)
        if self.fence_ids:
            self.fence_ids.forget_unsaved()

    def table_of(self, name: str) -> Table:
        table, origins = super().table_of(name), self.wiring.origins(name)
        has_ids = all(ID in self.sources.schema(each).columns for each in origins)
        may_shift = not (has_ids or origins.isdisjoint(self.stamps))
        if not (self.fence_ids and may_shift and table.schema.has("position")):
            return table
        ids = self.fence_ids.of(name, table)
        schema = table.schema.with_columns({ID: ids.dtype})
        return replace(table, rows=table.rows.with_columns(ids.alias(ID)), schema=schema)
