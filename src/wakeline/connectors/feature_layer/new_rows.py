"""The features that are new by a field which rises with each edit.

Each poll asks again for those at and just before the latest value, since more may have joined
them. The cursor has a digest of each that was already passed on.
"""

from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

import orjson

from wakeline.connectors.feature_layer.layer import Layer, Reply
from wakeline.connectors.feature_layer.paging import Feature, feature_set
from wakeline.core.clock import wall_time
from wakeline.core.errors import ConfigError, suggest
from wakeline.core.units import HOUR, to_datetime

_DATE = "esriFieldTypeDate"
_INTEGERS = {f"esriFieldType{each}" for each in ("OID", "SmallInteger", "Integer", "BigInteger")}
_MILLISECOND = 1000
_FARTHEST_BEHIND_UTC = 12 * HOUR


class NewRows:
    def __init__(self, layer: Layer, where: str, name: str, overlap: int) -> None:
        usable = {_DATE, *_INTEGERS}
        field = layer.field(name)
        if field is None or field.get("type") not in usable:
            fields = layer.description["fields"] or []
            hint = suggest(name, (each["name"] for each in fields if each.get("type") in usable))
            raise ConfigError(f"The layer has no date or integer field '{name}'.", hint=hint)
        self._layer, self._where, self._name = layer, where, field["name"]
        self._is_date = field["type"] == _DATE
        self._overlap = overlap // _MILLISECOND if self._is_date else 0

    def after(self, cursor: Mapping[str, Any]) -> tuple[Reply, dict[str, Any]]:
        """A feature set of what is new, and the cursor that follows it."""
        now = wall_time() // _MILLISECOND
        floor = cursor["floor"] if "floor" in cursor else self._first_floor(cursor["started"])
        reply = feature_set(self._layer, self._from(floor))
        dated = [
            (value, _digest(feature), feature)
            for feature in reply["features"]
            if (value := self._value(feature)) is not None and (floor is None or value >= floor)
        ]
        seen = set(cursor.get("seen", ()))
        new = [each for each in dated if each[1] not in seen]
        new.sort(key=lambda each: each[0])

        # One wrong date far ahead must not hide all the right ones that follow.
        values = [value for value, *_ in dated if value <= now or not self._is_date]
        if values and (floor is None or max(values) - self._overlap > floor):
            floor = max(values) - self._overlap
        kept = sorted(digest for value, digest, _ in dated if floor is None or value >= floor)
        features = [feature for *_, feature in new]
        return {**reply, "features": features}, {**cursor, "floor": floor, "seen": kept}

    def _first_floor(self, started: int | None) -> int | None:
        if started is None or self._is_date:
            return started and started // _MILLISECOND
        one = {"resultRecordCount": "1"} if self._layer.takes_offsets else {}
        reply = self._layer.query(
            where=self._from(None),
            outFields=self._name,
            orderByFields=f"{self._name} DESC",
            returnGeometry="false",
            **one,
        )
        values = map(self._value, reply.get("features") or [])
        return max((value + 1 for value in values if value is not None), default=None)

    def _from(self, floor: int | None) -> str:
        if floor is None:
            return f"({self._where}) AND {self._name} IS NOT NULL"
        if not self._is_date:
            return f"({self._where}) AND {self._name} >= {floor}"
        # The server reads this in the layer's own zone, though it answers in UTC.
        moment = floor * _MILLISECOND - (0 if self._is_in_utc() else _FARTHEST_BEHIND_UTC)
        literal = to_datetime(moment).strftime("%Y-%m-%d %H:%M:%S")
        return f"({self._where}) AND {self._name} >= TIMESTAMP '{literal}'"

    def _is_in_utc(self) -> bool:
        description = self._layer.description
        references = (
            description.get("dateFieldsTimeReference"),
            (description.get("editFieldsInfo") or {}).get("dateFieldsTimeReference"),
            (description.get("timeInfo") or {}).get("timeReference"),
        )
        return all((each or {}).get("timeZone", "UTC") in ("UTC", "Etc/UTC") for each in references)

    def _value(self, feature: Feature) -> int | None:
        value = (feature.get("attributes") or {}).get(self._name)
        return int(value) if isinstance(value, int | float) else None


def _digest(feature: Feature) -> str:
    return blake2b(orjson.dumps(feature, option=orjson.OPT_SORT_KEYS), digest_size=8).hexdigest()
