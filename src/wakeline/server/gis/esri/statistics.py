"""`outStatistics` and `returnDistinctValues`, which dashboards and renderers ask for."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import polars as pl

from wakeline.core.errors import ConfigError, under
from wakeline.server.gis.esri.filters import fields_asked, order_asked
from wakeline.server.gis.fields import Field, Fields
from wakeline.server.gis.pages import own_columns
from wakeline.server.gis.parameters import Parameters
from wakeline.store.layers import Layer, Query

MOST_SUMMARISED = 5_000_000
MOST_STATISTICS = 50

_ON_ANY: dict[str, Callable[[pl.Expr], pl.Expr]] = {
    "count": lambda values: values.count().cast(pl.Int64),
    "min": pl.Expr.min,
    "max": pl.Expr.max,
}
_ON_NUMBERS: dict[str, Callable[[pl.Expr], pl.Expr]] = {
    "sum": lambda values: pl.when(values.count() > 0).then(values.sum()),
    "avg": pl.Expr.mean,
    "stddev": pl.Expr.std,
    "var": pl.Expr.var,
}


def asks_for_summary(parameters: Parameters) -> bool:
    return bool(parameters.json("outStatistics")) or parameters.flag("returnDistinctValues")


def summary(layer: Layer, query: Query, fields: Fields, parameters: Parameters) -> pl.DataFrame:
    """A row for each group, in a stable order, under the names that the client expects."""
    given = parameters.json("outStatistics") or []
    by = fields_asked(parameters, fields, "groupByFieldsForStatistics" if given else "outFields")
    if given and parameters.flag("returnDistinctValues"):
        raise ConfigError("This cannot go with outStatistics.", "returnDistinctValues")
    if not given and not by:
        raise ConfigError("Name the fields whose distinct values are wanted.", "outFields")
    with under("outStatistics"):
        if not isinstance(given, list) or len(given) > MOST_STATISTICS:
            raise ConfigError(f"This must be a list of up to {MOST_STATISTICS} statistics.")
        asked = [_statistic(each, fields) for each in given]
        names = [*(each.name for each in by), *(name for name, *_ in asked)]
        if len({name.lower() for name in names}) < len(names):
            raise ConfigError("Two results have the same name.")
    # By position, since Polars reads some names as patterns.
    rows = _read(layer, query, [*by, *(field for _, field, _ in asked)])
    columns = rows.columns
    results = [
        work(pl.col(c)).alias(c) for c, (*_, work) in zip(columns[len(by) :], asked, strict=True)
    ]
    table = rows.group_by(columns[: len(by)]).agg(results) if by else rows.select(results)
    order = _order(parameters, names, len(by))
    if order:
        table = table.sort(list(order), descending=list(order.values()), nulls_last=True)
    table.columns = names
    return table


def _statistic(given: Any, fields: Fields) -> tuple[str, Field, Callable[[pl.Expr], pl.Expr]]:
    if not isinstance(given, dict):
        raise ConfigError("Each statistic is an object, with statisticType and onStatisticField.")
    kind, on = str(given.get("statisticType")).lower(), str(given.get("onStatisticField"))
    if kind not in (*_ON_ANY, *_ON_NUMBERS):
        raise ConfigError(f"statisticType must be one of: {', '.join(_ON_ANY | _ON_NUMBERS)}.")
    field = fields.object_id if kind == "count" and on in ("*", "1") else fields.named(on)
    name = str(given.get("outStatisticFieldName") or f"{kind}_{field.name}")
    if kind in _ON_ANY:
        return name, field, _ON_ANY[kind]
    if field.kind.is_numeric() or field.kind in (pl.Boolean, pl.Null):
        return name, field, lambda values: _ON_NUMBERS[kind](values.cast(pl.Float64))
    raise ConfigError(f"There is no {kind} of '{field.name}'.")


def _read(layer: Layer, query: Query, used: list[Field]) -> pl.DataFrame:
    wanted = replace(query, fields=own_columns(used), offset=0, limit=None)
    if layer.count(wanted) * len(used) > MOST_SUMMARISED:
        raise ConfigError(
            f"Statistics and distinct values read up to {MOST_SUMMARISED:,} values.",
            "where",
            hint="Ask for a shorter time, a smaller place or fewer fields.",
        )
    parts = [
        pl.DataFrame([each.values(rows).alias(str(n)) for n, each in enumerate(used)])
        for rows in layer.batches(wanted)
    ]
    empty = pl.DataFrame(schema={str(n): each.kind for n, each in enumerate(used)})
    return pl.concat([empty, *parts], how="vertical_relaxed").fill_nan(None)


def _order(parameters: Parameters, names: list[str], groups: int) -> dict[str, bool]:
    places = {name.lower(): str(n) for n, name in enumerate(names)}
    order: dict[str, bool] = {}
    for name, descending in order_asked(parameters):
        if name.lower() not in places:
            raise ConfigError(f"This must be among: {', '.join(names)}.", "orderByFields")
        order.setdefault(places[name.lower()], descending)
    return order | {str(n): False for n in range(groups) if str(n) not in order}
