from collections.abc import Sequence, Set

import numpy as np
import polars as pl
from pydantic import Field

from wakeline.core.columns import HIDDEN, NOW, ORDER, STAMPS, TIME, X, Y
from wakeline.core.errors import ConfigError
from wakeline.core.kernel import floats, ints
from wakeline.core.operators import GatherOperator, Operator
from wakeline.core.schema import Key, Schema
from wakeline.core.tool import BatchTool, Context
from wakeline.core.units import Distance, Duration
from wakeline.geo.encode import spread
from wakeline.geo.space import chord, in_space
from wakeline.tools.batch.dbscan import NOISE, clusters
from wakeline.tools.batch.new_rows import SPAN, NewRows, picked, positioned, span
from wakeline.tools.batch.outlines import Emit, check_unused, outline_columns, outline_geometry
from wakeline.tools.parts.results import ComputingTool, Results
from wakeline.tools.parts.statistics import COUNT, LEAST, MOST, Statistics, Summary, merged

_ID = {"cluster_id": pl.Int64()}
_CLUSTER, _FIRST, _LAST = f"{HIDDEN}cluster", f"{LEAST}time", f"{MOST}time"
_SHORTEST_DISTANCE = 0.001


class FindPointClusters(ComputingTool, BatchTool):
    """Finds crowds of points with DBSCAN. It needs all rows in one place. Batch only.

    Every row passes, with a `cluster_id` that is null for noise. The largest cluster is 1. A point
    with at least `min_points` within `distance`, itself included, is a core point. Core points
    that near each other are one cluster, and any other point that near joins the nearest.

    ```yaml
    berths: {tool: find_point_clusters, distance: 100 m, min_points: 10, emit: hulls}
    ```
    """

    kind = "find_point_clusters"
    group = "Patterns"

    distance: Distance
    """How close two points must be to be neighbours."""
    min_points: int = Field(default=5, ge=1, le=1_000_000_000)
    """How many points around it make a core point."""
    within_time: Duration | None = None
    """The most that the times of neighbours may be apart. By default time plays no part."""
    emit: Emit = "points"
    """`centres` and `hulls` give one row a cluster instead, with `cluster_id` and `count`, and with
    `within_time` its `start_time` and `end_time`."""
    summarize: Statistics = Field(default={})
    """Statistics of each cluster's points, named like `sum_duration_s`."""

    @property
    def needs(self) -> Set[Key]:
        return {"position"} if self.within_time is None else {"position", "time"}

    @property
    def reads(self) -> Set[str] | None:
        return None if self.emit == "points" else set(self.summarize)

    def build(self, context: Context) -> Sequence[Operator]:
        if self.distance < _SHORTEST_DISTANCE:
            raise ConfigError("This must be at least a millimetre.", "distance")
        own = context.schema.without(STAMPS)
        return [self._marking(own) if self.emit == "points" else self._outlining(own)]

    def _marking(self, own: Schema) -> Operator:
        check_unused(summarize=self.summarize)
        results = Results(own, _ID, self.prefix)
        return GatherOperator(
            results.schema,
            lambda rows: picked(rows, [*own.columns, NOW, ORDER]),
            by=(),
            finish=lambda rows: results.add(rows, {"cluster_id": self._ids(rows)}),
            order=(NOW, ORDER),
        )

    def _outlining(self, own: Schema) -> Operator:
        summary = Summary(self.summarize, own)
        time = {TIME: pl.Int64()} if own.has("time") else {}
        # Only clusters in time end, for an end would limit their use as fences.
        times = {} if self.within_time is None else SPAN
        added = {**_ID, **times, "count": pl.Int64(), **summary.kinds}
        new_rows = NewRows(own, {**time, **outline_columns(self.emit)}, added, self.prefix)

        def finish(rows: pl.DataFrame) -> pl.DataFrame:
            rows = rows.with_columns(self._ids(rows).alias(_CLUSTER)).drop_nulls(_CLUSTER)
            if rows.is_empty():
                return new_rows.schema.empty()
            rows = rows.sort(_CLUSTER, X, Y)
            partials = {_CLUSTER: rows[_CLUSTER], **summary.partials(rows)}
            partials |= {_FIRST: rows[TIME], _LAST: rows[TIME]} if time else {}
            groups = merged(pl.DataFrame(partials), [_CLUSTER]).sort(_CLUSTER)
            values = {"cluster_id": groups[_CLUSTER], "count": groups[COUNT]}
            values |= span(groups[_FIRST], groups[_LAST]) if times else {}
            number = ints(rows[_CLUSTER]) - 1
            carried = outline_geometry(self.emit, floats(rows[X]), floats(rows[Y]), number)
            carried = carried.with_columns(groups[_FIRST].alias(name) for name in time)
            return new_rows.make(carried, values | summary.results(groups))

        def keep(rows: pl.DataFrame) -> pl.DataFrame:
            return positioned(picked(rows, [*self.summarize, *time, X, Y]))

        return GatherOperator(new_rows.schema, keep, (), finish, order=())

    def _ids(self, rows: pl.DataFrame) -> pl.Series:
        placed = np.flatnonzero(rows[X].is_not_null().to_numpy())
        found = np.empty(0, np.int64)
        if len(placed):
            points = in_space(floats(rows[X])[placed], floats(rows[Y])[placed])
            times = ints(rows[TIME])[placed] if TIME in rows else np.zeros_like(placed)
            found = clusters(points, times, chord(self.distance), self.within_time, self.min_points)
        is_member = found != NOISE
        return spread(pl.Series(found[is_member] + 1), placed[is_member], rows.height)
