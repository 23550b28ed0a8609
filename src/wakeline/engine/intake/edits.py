"""Rows that were logged before the feed's settings were edited are read again by the new ones."""

import hashlib
import json
from collections.abc import Set
from functools import cached_property

import numpy as np
import polars as pl

from wakeline.core.columns import RECEIVED, SHAPE, TIME, X, Y, Z, is_hidden
from wakeline.core.reading import InputOptions
from wakeline.core.schema import Key, Schema
from wakeline.engine.intake.decoding import SENDER, Part
from wakeline.engine.intake.reading import Haul, MessageReader
from wakeline.formats.records import GEOMETRY, NUMBER, Records

_WITHOUT_EFFECT = {"summary", "sample", "max_future"}


class Labels:
    """The label of logged rows says how they were read."""

    def __init__(self, options: InputOptions, needs: Set[Key]) -> None:
        self._options, self._needs = options, needs

    def of(self, schema: Schema) -> str:
        keys, fields = schema.keys, self._options.fields
        return json.dumps(
            {
                "settings": self.settings,
                "renamed": {each.rename: name for name, each in fields.items() if each.rename},
                "crs": None if self._options.crs else keys.crs,
                "has_own_geometry": schema.has("position") and not (keys.x or keys.geometry),
            }
        )

    def is_current(self, label: str) -> bool:
        return bool(json.loads(label)["settings"] == self.settings)

    @cached_property
    def settings(self) -> str:
        names = sorted(InputOptions.model_fields.keys() - _WITHOUT_EFFECT)
        settings = [getattr(self._options, name) for name in names], sorted(self._needs)
        return hashlib.sha256(repr(settings).encode()).hexdigest()[:16]


def read_again(label: str, logged: pl.DataFrame, reader: MessageReader) -> Haul:
    """Each row keeps its time of receipt."""
    haul, receipts = Haul(), logged[RECEIVED]
    # Each receipt stands in for a sender, which is what the reader keeps track of.
    part = Part(as_records(label, logged), receipts.to_numpy())
    reader.read_part(part, receipts[-1], haul)
    stamps = [RECEIVED] if reader.schema and reader.schema.keys.time else [RECEIVED, TIME]
    haul.rows = [rows.with_columns(pl.col(SENDER).alias(n) for n in stamps) for rows in haul.rows]
    return haul


def as_records(label: str, logged: pl.DataFrame) -> Records:
    """Logged rows under the names that they were sent with, numbered from 1."""
    then = json.loads(label)
    fields = [each.alias(then["renamed"].get(each.name, each.name)) for each in logged]
    fields = [each for each in fields if not is_hidden(each.name)]
    fields.append(pl.int_range(1, logged.height + 1, eager=True).alias(NUMBER))
    crs = then["crs"]
    if then["has_own_geometry"]:
        fields.append(_geometry(logged))
        crs = "EPSG:4326"
    return Records(pl.DataFrame(fields), unit="row", crs=crs)


def _geometry(rows: pl.DataFrame) -> pl.Series:
    import shapely

    coordinates = rows.select(name for name in (X, Y, Z) if name in rows).to_numpy()
    points = pl.Series(
        np.asarray(shapely.to_wkb(shapely.points(coordinates))).tolist(), dtype=pl.Binary
    )
    placed = pl.when(pl.col(X).is_not_null()).then(points)
    return (
        rows.select(pl.coalesce(SHAPE, placed) if SHAPE in rows else placed)
        .to_series()
        .alias(GEOMETRY)
    )
