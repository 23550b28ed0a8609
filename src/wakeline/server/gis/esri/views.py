"""What one listener of a stream wants: which rows, which fields, in which system."""

from dataclasses import dataclass, field
from typing import Any

import orjson
import polars as pl

from wakeline.core.errors import ConfigError
from wakeline.server.gis.areas import passing
from wakeline.server.gis.esri.features import esri_features, geometry_of, with_reference
from wakeline.server.gis.esri.filters import fields_asked, rows_asked
from wakeline.server.gis.fields import Field, Fields
from wakeline.server.gis.parameters import Parameters
from wakeline.server.gis.systems import System
from wakeline.store.layers import LayerInfo, Query

_FILTER = ("where", "geometry", "outFields", "spatialRel", "inSR", "distance", "units")
_UNSUPPORTED = ("time", "objectIds")
_SETTINGS = (*_FILTER, *_UNSUPPORTED, "outSR")


@dataclass(frozen=True)
class View:
    """Two are equal if they were asked for in the same words."""

    settings: tuple[tuple[str, str], ...]
    # By the layer's columns, as those may grow while the stream is open.
    _plans: dict[Any, tuple[Query, list[Field], System]] = field(
        default_factory=dict, compare=False
    )

    @classmethod
    def asked(cls, parameters: Parameters) -> "View":
        return cls(tuple((name, text) for name in _SETTINGS if (text := parameters.text(name))))

    @property
    def filter(self) -> dict[str, str | None]:
        return {**dict.fromkeys(_FILTER[:3]), **{n: v for n, v in self.settings if n in _FILTER}}

    def changed(self, message: str | bytes) -> "View":
        """By a client's filter. What that leaves out stays, and what it sets to null goes."""
        try:
            given = orjson.loads(message)["filter"]
            pairs = dict.fromkeys(_FILTER).items() if given is None else given.items()
            changes = {name.lower(): _as_text(value) for name, value in pairs}
        except (orjson.JSONDecodeError, LookupError, TypeError, AttributeError, RecursionError):
            raise ConfigError('Send {"filter": {"where": ...}}.', "filter") from None
        settings = {name.lower(): text for name, text in self.settings}
        return self.asked(Parameters((settings | changes).items()))

    def plan(self, info: LayerInfo) -> tuple[Query, list[Field], System]:
        """Raises ConfigError for a view that does not fit the layer."""
        key = (*info.schema.columns.items(), info.geometry)
        if key not in self._plans:
            parameters, fields = Parameters(self.settings), Fields(info.schema)
            parameters.refuse(_UNSUPPORTED)
            chosen = fields_asked(parameters, fields) or fields.all
            # A client cannot place a feature without these.
            keys = filter(None, (fields.object_id, fields.track, fields.start))
            shown = list(dict.fromkeys([*keys, *chosen]))
            query = rows_asked(parameters, info, fields, deadline=None)
            self._plans[key] = (query, shown, System.asked(parameters, "outSR"))
        return self._plans[key]

    def frames(self, rows: pl.DataFrame, info: LayerInfo) -> pl.Series:
        query, shown, system = self.plan(info)
        rows = passing(rows, query)
        if rows.is_empty():
            return pl.Series(dtype=pl.String)
        geometry = geometry_of(rows, info, system, with_z=True)
        if geometry is not None:
            geometry = with_reference(geometry, system)
        return esri_features(rows, shown, geometry)


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    if isinstance(value, dict):
        return orjson.dumps(value).decode()
    return "" if value is None else str(value)
