"""One page of a layer's rows, as GeoJSON or Esri JSON text."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import orjson
import polars as pl
import shapely
from starlette.responses import Response

from wakeline.core.columns import X, is_hidden
from wakeline.formats.encoders.features import each_feature, listed
from wakeline.formats.encoders.fields import convert
from wakeline.formats.encoders.values import as_json_value
from wakeline.geo.buffer import outlines
from wakeline.geo.encode import to_geojson
from wakeline.geo.shapes import Shapes
from wakeline.server.gis.fields import Field
from wakeline.server.gis.systems import WGS84, System
from wakeline.store.layers import NUMBER, Layer, Query

MOST_ROWS = 10_000
MOST_BYTES = 32 * 2**20
GEOJSON = "application/geo+json"


class Page(NamedTuple):
    features: pl.Series
    has_more: bool
    last_number: int | None = None


def page_of(
    layer: Layer, query: Query, shown: Sequence[Field], encode: Callable[[pl.DataFrame], pl.Series]
) -> Page:
    """Up to the query's limit and ours."""
    size = min(MOST_ROWS if query.limit is None else query.limit, MOST_ROWS)
    rows = layer.select(replace(query, fields=own_columns(shown), limit=size + 1))
    if rows.is_empty() or not size:
        return Page(pl.Series(dtype=pl.String), not rows.is_empty())
    features = encode(rows.head(size))
    fitting = int((features.str.len_bytes().cast(pl.Int64).cum_sum() <= MOST_BYTES).sum()) or 1
    return Page(features.head(fitting), rows.height > fitting, rows[NUMBER][fitting - 1])


def own_columns(shown: Sequence[Field]) -> list[str]:
    return list(dict.fromkeys(each.column for each in shown if not is_hidden(each.column)))


def with_features(head: dict[str, Any], features: pl.Series, media_type: str) -> Response:
    # GDAL tells the format by what comes first, so the features come last.
    start = orjson.dumps(head).removesuffix(b"}")
    return Response(b'%b,"features":[%b]}' % (start, listed(features)), media_type=media_type)


def values_of(rows: pl.DataFrame, shown: Sequence[Field]) -> pl.DataFrame:
    return pl.DataFrame([each.values(rows).alias(each.name) for each in shown])


def geojson_features(
    rows: pl.DataFrame, shown: Sequence[Field], system: System | None = WGS84
) -> pl.Series:
    """With no system, they have no geometry."""
    if system is None or X not in rows:
        geometry = pl.Series(dtype=pl.String).clear(rows.height)
    elif system.is_wgs84:
        geometry = to_geojson(rows)
    else:
        shapes = shapely.orient_polygons(system.shapes(outlines(Shapes.of(rows))))
        geometry = pl.Series(shapely.to_geojson(shapes).tolist(), dtype=pl.String)
    opening = pl.lit('"type":"Feature","properties"')
    if NUMBER in rows:
        opening = pl.format('"type":"Feature","id":{},"properties"', pl.lit(rows[NUMBER]))
    return each_feature(opening, convert(values_of(rows, shown), as_json_value), geometry)
