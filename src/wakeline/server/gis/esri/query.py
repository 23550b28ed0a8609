"""The answer to a FeatureServer's `query`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl
from starlette.responses import Response

from wakeline.core.errors import ConfigError, under
from wakeline.server.gis.asking import Asked, reply
from wakeline.server.gis.esri.features import described, esri_features, geometry_head, geometry_of
from wakeline.server.gis.esri.filters import fields_asked, order_asked, rows_asked
from wakeline.server.gis.esri.statistics import asks_for_summary, summary
from wakeline.server.gis.fields import Field, Fields
from wakeline.server.gis.pages import (
    GEOJSON,
    MOST_ROWS,
    Page,
    geojson_features,
    page_of,
    with_features,
)
from wakeline.server.gis.parameters import Parameters
from wakeline.server.gis.systems import WGS84, System
from wakeline.store.layers import Layer, LayerInfo, Order, Query

MOST_IDS = 5_000_000

_LARGEST_INTEGER = 2**31 - 1


def answer(asked: Asked) -> Response:
    layer, info = asked.layer()
    parameters, fields = asked.parameters, Fields(info.schema)
    query = replace(
        rows_asked(parameters, info, fields, asked.deadline),
        offset=parameters.integer("resultOffset") or 0,
        limit=parameters.integer("resultRecordCount"),
    )
    is_geojson = parameters.choice("f", ("json", "pjson", "geojson"), "json") == "geojson"
    system = System.asked(parameters, "outSR")
    asking = _Asking(layer, info, fields, parameters, query, system, is_geojson)
    if parameters.flag("returnExtentOnly"):
        return asking.extent()
    if asks_for_summary(parameters):
        return asking.summary()
    if parameters.flag("returnCountOnly"):
        return asking.brief({"count": layer.count(query)})
    return asking.ids() if parameters.flag("returnIdsOnly") else asking.features()


@dataclass(frozen=True)
class _Asking:
    layer: Layer
    info: LayerInfo
    fields: Fields
    parameters: Parameters
    query: Query
    system: System
    is_geojson: bool

    def brief(self, values: dict[str, Any]) -> Response:
        if not self.is_geojson:
            return reply(values)
        empty = {"type": "FeatureCollection", "features": []}
        return reply({**empty, **values, "properties": values}, GEOJSON)

    def extent(self) -> Response:
        box = self.layer.extent(self.query) if self.info.geometry else None
        extent = self.system.extent(box)
        counted = self.parameters.flag("returnCountOnly")
        values = {"count": self.layer.count(self.query)} if counted else {}
        if self.is_geojson and box:
            extent["bbox"] = list(extent.values())[:4]
        return self.brief({**values, "extent": extent})

    def ids(self) -> Response:
        """All of them or none: a client would take a cut list for the whole layer."""
        query = self._ordered()
        most = MOST_IDS + 1 if query.limit is None else min(query.limit, MOST_IDS + 1)
        numbers = self.layer.numbers(replace(query, limit=most))
        if len(numbers) > MOST_IDS:
            hint = "Narrow it with where, time or geometry."
            raise ConfigError(f"There are over {MOST_IDS:,} ids.", "returnIdsOnly", hint=hint)
        name = self.fields.object_id.name
        return self.brief({"objectIdFieldName": name, "objectIds": numbers.to_numpy()})

    def features(self) -> Response:
        info, object_id = self.info, self.fields.object_id
        shown = fields_asked(self.parameters, self.fields) or [object_id]
        with_geometry = self.parameters.flag("returnGeometry", True)
        with_z = self.parameters.flag("returnZ")

        def encode(rows: pl.DataFrame) -> pl.Series:
            if self.is_geojson:
                return geojson_features(rows, shown, self.system if with_geometry else None)
            shapes = geometry_of(rows, info, self.system, with_z=with_z) if with_geometry else None
            return esri_features(rows, shown, shapes)

        page = page_of(self.layer, self._ordered(), shown, encode)
        if page.has_more and not self.parameters.flag("returnExceededLimitFeatures", True):
            page = Page(page.features.clear(), has_more=True)
        head = {"objectIdFieldName": object_id.name}
        head |= geometry_head(info, self.system, with_z=with_z)
        return self._feature_set(head, shown, info.wide, page)

    def summary(self) -> Response:
        table = summary(self.layer, self.query, self.fields, self.parameters)
        if self.parameters.flag("returnCountOnly"):
            return self.brief({"count": table.height})
        if self.parameters.flag("returnIdsOnly"):
            raise ConfigError("Statistics and distinct values have no ids.", "returnIdsOnly")
        shown = [Field(each.name, str(n), each.dtype) for n, each in enumerate(table)]
        table.columns = [each.column for each in shown]
        wide = [each.name for each in table if each.dtype == pl.Int64 and _is_wide(each)]
        rest = table[min(self.query.offset, table.height) :]
        rows = rest.head(
            MOST_ROWS if self.query.limit is None else min(self.query.limit, MOST_ROWS)
        )
        if self.is_geojson:
            features = geojson_features(rows, shown, None)
        else:
            features = esri_features(rows, shown, None)
        return self._feature_set({}, shown, wide, Page(features, rest.height > rows.height))

    def _ordered(self) -> Query:
        with under("orderByFields"):
            named = order_asked(self.parameters)
            order = [Order(self.fields.named(name).column, down) for name, down in named]
        return replace(self.query, order=order)

    def _feature_set(
        self, head: dict[str, Any], shown: Sequence[Field], wide: Collection[str], page: Page
    ) -> Response:
        cut = {"exceededTransferLimit": page.has_more}
        if not self.is_geojson:
            head = {**head, "fields": described(shown, wide), **cut}
            return with_features(head, page.features, "application/json")
        head = {"type": "FeatureCollection", **cut, "properties": cut}
        if self.system != WGS84:
            head["crs"] = {"type": "name", "properties": {"name": self.system.crs}}
        return with_features(head, page.features, GEOJSON)


def _is_wide(values: pl.Series) -> bool:
    return not values.is_between(-_LARGEST_INTEGER, _LARGEST_INTEGER).all()
