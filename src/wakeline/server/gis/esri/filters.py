"""The parameters that say which rows and fields an ArcGIS client wants, and in what order."""

import re

from wakeline.core.errors import ConfigError, under
from wakeline.core.occasion import Span
from wakeline.core.units import NEVER
from wakeline.server.gis.esri.places import in_asked_place
from wakeline.server.gis.fields import Field, Fields
from wakeline.server.gis.parameters import Parameters, integer
from wakeline.server.gis.where import condition, during
from wakeline.store.layers import LayerInfo, Query

_MILLISECOND = 1_000
_UNSUPPORTED = (
    *("having", "havingClause", "gdbVersion", "historicMoment", "relationParam", "fullText"),
    *("datumTransformation", "returnCentroid", "returnEnvelope", "uniqueIds", "lod", "text"),
    "returnUniqueIdsOnly",
)
_USUAL_TIME_RELATION = "esriTimeRelationOverlaps"


def rows_asked(
    parameters: Parameters, info: LayerInfo, fields: Fields, deadline: float | None
) -> Query:
    """With no deadline, the query is one that lasts: a stream's."""
    parameters.refuse(_UNSUPPORTED)
    ids = parameters.items("objectIds")
    query = Query(
        where=condition(parameters.text("where"), fields, lasting=deadline is None),
        numbers=[integer(each, "objectIds") for each in ids] if ids else None,
        deadline=deadline,
    )
    if span := _span(parameters):
        if fields.start is None:
            raise ConfigError("The layer has no time.", "time")
        query = during(query, span, fields)
    return in_asked_place(query, info, parameters)


def fields_asked(parameters: Parameters, fields: Fields, name: str = "outFields") -> list[Field]:
    with under(name):
        return fields.chosen(each.strip('"') for each in parameters.items(name) if each)


def order_asked(parameters: Parameters) -> list[tuple[str, bool]]:
    """Names, and whether each is descending."""
    order = []
    for each in filter(None, parameters.items("orderByFields")):
        name, direction = each.rpartition(" ")[::2]
        if not name or not re.fullmatch("asc|desc", direction, re.IGNORECASE):
            name, direction = each, "asc"
        order.append((name.strip().strip('"'), direction.lower() == "desc"))
    return order


def _span(parameters: Parameters) -> Span | None:
    """Both ends count, to the millisecond."""
    ends = parameters.items("time")
    if all(each.lower() == "null" for each in ends):
        return None
    parameters.choice("timeRelation", (_USUAL_TIME_RELATION,), _USUAL_TIME_RELATION)
    if len(ends) > 2:
        raise ConfigError("This must be one time or two, in milliseconds since 1970.", "time")
    first, last = (
        None if each.lower() in ("", "null") else integer(each, "time") * _MILLISECOND
        for each in (ends[0], ends[-1])
    )
    span = Span(-NEVER if first is None else first, NEVER if last is None else last + _MILLISECOND)
    if span.start >= span.end:
        raise ConfigError("The end is before the start.", "time")
    return span
