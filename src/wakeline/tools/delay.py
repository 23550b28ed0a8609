from collections.abc import Sequence, Set
from typing import Literal

import polars as pl

from wakeline.core.columns import NOW, TIME
from wakeline.core.operators import HoldOperator, Operator
from wakeline.core.schema import Key
from wakeline.core.tool import Context, Tool
from wakeline.core.units import Duration


class Delay(Tool):
    """Holds each row back for a while, as for a public map that must lag.

    Held rows are on disk, and none leaves early after a restart. In a batch analytic nothing
    waits, and at the end of a replay all rows leave.

    ```yaml
    lagging: {tool: delay, by: 15 min}
    ```
    """

    kind = "delay"
    group = "Flow"
    passes_rows = True

    by: Duration
    """How long."""
    since: Literal["received", "time"] = "received"
    """`received` keeps the order of arrival. With `time`, a row leaves at its own time plus `by`,
    so rows are spaced as they happened; one that is already overdue leaves at once."""

    @property
    def needs(self) -> Set[Key]:
        return {"time"} if self.since == "time" else set()

    def build(self, context: Context) -> Sequence[Operator]:
        def due(rows: pl.DataFrame, held: pl.DataFrame) -> pl.Series:
            return rows[TIME if self.since == "time" else NOW] + self.by

        return [HoldOperator(context.schema, due, lag=self.by)]
