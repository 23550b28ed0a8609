"""Parquet, which is GeoParquet where rows have a position."""

from typing import Any

import orjson
import polars as pl

from wakeline.core.columns import RADIUS, SHAPE, Z
from wakeline.formats.encoders.encoder import Encoder
from wakeline.formats.encoders.fields import fields_of, free_name
from wakeline.geo.encode import to_wkb

_ROW_GROUP = 2**17
# Rows with long lines fill a group sooner.
_GROUP_BYTES = 2**25


class Parquet(Encoder):
    title = "Parquet"

    _file: Any = None

    def start(self) -> None:
        # Polars cannot add to an open Parquet file.
        from pyarrow.parquet import ParquetWriter

        self._geometry = free_name("geometry", self.schema.fields)
        self._waiting: list[pl.DataFrame] = []
        self._waiting_rows = self._waiting_bytes = 0
        empty = self._shown(self.schema.empty())
        layout = _to_arrow(empty).schema
        if self.schema.has("position"):
            layout = layout.with_metadata({"geo": orjson.dumps(self._geo_metadata())})
        # Dictionaries would double the time to write, for files a twentieth smaller.
        self._file = ParquetWriter(
            self.path,
            layout,
            compression="snappy",
            use_dictionary=False,
            write_statistics=[name for name, kind in empty.schema.items() if kind != pl.Binary],
        )

    def write(self, rows: pl.DataFrame) -> None:
        self._waiting.append(self._shown(rows))
        self._waiting_rows += rows.height
        self._waiting_bytes += int(self._waiting[-1].estimated_size())
        if self._waiting_rows >= _ROW_GROUP or self._waiting_bytes >= _GROUP_BYTES:
            self._flush()

    def finish(self) -> None:
        if self._waiting:
            self._flush()
        self.close()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _flush(self) -> None:
        self._file.write_table(_to_arrow(pl.concat(self._waiting)))
        self._waiting, self._waiting_rows, self._waiting_bytes = [], 0, 0

    def _shown(self, rows: pl.DataFrame) -> pl.DataFrame:
        fields = fields_of(rows, self.schema)
        if self.schema.has("position"):
            fields.append(to_wkb(rows).alias(self._geometry))
        return pl.DataFrame(fields).cast({pl.Int128: pl.Decimal(38), pl.UInt128: pl.Decimal(38)})

    def _geo_metadata(self) -> dict[str, object]:
        # No types means any; no `crs` means longitude and latitude on WGS 84.
        only_points = self.schema.columns.keys().isdisjoint((SHAPE, RADIUS, Z))
        column = {"encoding": "WKB", "geometry_types": ["Point"] if only_points else []}
        return {
            "version": "1.1.0",
            "primary_column": self._geometry,
            "columns": {self._geometry: column},
        }


def _to_arrow(rows: pl.DataFrame) -> Any:
    # The file records its Arrow types, and not every reader knows the newer ones.
    return rows.to_arrow(compat_level=pl.CompatLevel.oldest())
