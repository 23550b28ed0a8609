"""GeoJSON: one feature collection."""

import polars as pl

from wakeline.core.schema import Schema
from wakeline.formats.encoders import mixed
from wakeline.formats.encoders.encoder import Encoder
from wakeline.formats.encoders.features import features
from wakeline.formats.encoders.fields import convert, fields_of
from wakeline.formats.encoders.values import as_json_value
from wakeline.geo.encode import to_geojson


def geojson_features(rows: pl.DataFrame, schema: Schema) -> bytes:
    """One row or more, with commas between. Those of a plain table have a null geometry."""
    properties = convert(pl.DataFrame(fields_of(rows, schema)), as_json_value)
    nowhere = pl.Series(dtype=pl.String).clear(rows.height)
    geometry = to_geojson(rows) if schema.has("position") else nowhere
    properties, spelled = mixed.for_json(properties, schema)
    written = mixed.objects(properties, spelled) if spelled else properties
    return features('"type":"Feature","properties"', written, geometry)


class GeoJson(Encoder):
    title = "GeoJSON"
    needs_geometry = True

    def start(self) -> None:
        self._add(b'{"type":"FeatureCollection","features":[')
        self._separator = b"\n"

    def write(self, rows: pl.DataFrame) -> None:
        self._add(self._separator + geojson_features(rows, self.schema))
        self._separator = b",\n"

    def finish(self) -> None:
        self._add(b"\n]}\n")
