"""OGC API - Features, part 1: core and GeoJSON."""

import re
import time
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any
from urllib.parse import quote, urlencode

import orjson
import polars as pl
import shapely
from shapely.geometry.base import BaseGeometry
from starlette.responses import Response

from wakeline.core.errors import ConfigError, suggest, under
from wakeline.core.occasion import Span
from wakeline.core.units import DAY, NEVER, to_datetime, to_instant
from wakeline.expr import tree
from wakeline.server.gis import ogc_api
from wakeline.server.gis.areas import box_of, in_place
from wakeline.server.gis.asking import Asked, Protocol, not_found, reply
from wakeline.server.gis.errors import RefusalError
from wakeline.server.gis.fields import Field, Fields
from wakeline.server.gis.ogc_api import CRS84
from wakeline.server.gis.pages import GEOJSON, geojson_features, page_of, with_features
from wakeline.server.gis.parameters import Parameters, integer
from wakeline.server.gis.where import checked, during
from wakeline.store.layers import LayerInfo, Query, QueryLimitError

_JSON = "application/json"
_OPENAPI = "application/vnd.oai.openapi+json;version=3.0"
_CLASSES = "http://www.opengis.net/spec/ogcapi-features-1/1.0/conf"
_PAGING = ("token", "after", "offset")
_KNOWN = (*_PAGING, "f", "limit", "bbox", "datetime", "crs", "bbox-crs")
_LONGEST_COUNT_S = 3.0
_DATE_LENGTH = len("2026-01-15")


def _landing_page(asked: Asked) -> Response:
    asked.caller.layers()
    links = [
        _link(asked, "self", ""),
        _link(asked, "service-desc", "/api", _OPENAPI),
        _link(asked, "conformance", "/conformance"),
        _link(asked, "data", "/collections"),
    ]
    return reply({"title": "Wakeline", "description": "Layers of features.", "links": links})


def _conformance(asked: Asked) -> Response:
    asked.caller.layers()
    return reply({"conformsTo": [f"{_CLASSES}/{name}" for name in ("core", "geojson", "oas30")]})


def _api(asked: Asked) -> Response:
    names = [info.name for info in asked.caller.layers()]
    return reply(ogc_api.description(f"{asked.base}/ogc", names), _OPENAPI)


def _collections(asked: Asked) -> Response:
    found = [_described(asked, info) for info in asked.caller.layers()]
    return reply({"links": [_link(asked, "self", "/collections")], "collections": found})


def _collection(asked: Asked) -> Response:
    return reply(_described(asked, asked.layer()[1]))


def _items(asked: Asked) -> Response:
    layer, info = asked.layer()
    fields = Fields(info.schema)
    query, shown = _query(asked, info, fields), _properties(fields)
    page = page_of(layer, query, shown, lambda rows: geojson_features(rows, shown))
    given = [pair for pair in asked.parameters.pairs if pair[0].lower() != "token"]
    path = f"{_path(info)}/items"
    links = [_link(asked, "self", path, GEOJSON, given)]
    if page.has_more:
        # By the last id and not by an offset, so that rows which come or expire shift no page.
        kept = [pair for pair in given if pair[0].lower() not in _PAGING]
        links.append(_link(asked, "next", path, GEOJSON, [*kept, ("after", page.last_number)]))
    head: dict[str, Any] = {"type": "FeatureCollection", "numberReturned": len(page.features)}
    if query.after is None and not (page.has_more or query.offset):
        head["numberMatched"] = len(page.features)
    elif query.after is None:
        # The count is optional, and must not hold up the page.
        with suppress(QueryLimitError):
            hurried = replace(query, deadline=time.monotonic() + _LONGEST_COUNT_S)
            head["numberMatched"] = layer.count(hurried)
    return with_features({**head, "links": links}, page.features, GEOJSON)


def _item(asked: Asked) -> Response:
    layer, info = asked.layer()
    _check_parameters(asked.parameters, Fields(info.schema))
    given = asked.path["id"]
    numbers = [int(given)] if re.fullmatch(r"[0-9]{1,18}", given) else []
    rows = layer.select(Query(numbers=numbers, deadline=asked.deadline))
    if rows.is_empty():
        raise RefusalError(404, "There is no feature with this id.")
    feature = orjson.loads(geojson_features(rows, _properties(Fields(info.schema))).item())
    links = [
        _link(asked, "self", f"{_path(info)}/items/{given}", GEOJSON),
        _link(asked, "collection", _path(info)),
    ]
    return reply({**feature, "links": links}, GEOJSON)


def _properties(fields: Fields) -> list[Field]:
    return [each for each in fields.all if each is not fields.object_id]


def _described(asked: Asked, info: LayerInfo) -> dict[str, Any]:
    extent: dict[str, Any] = {}
    if info.extent:
        extent["spatial"] = {"bbox": [list(info.extent)], "crs": CRS84}
    if info.time_extent:
        ends = [to_datetime(each).isoformat().replace("+00:00", "Z") for each in info.time_extent]
        extent["temporal"] = {"interval": [ends]}
    links = [
        _link(asked, "self", _path(info)),
        _link(asked, "items", f"{_path(info)}/items", GEOJSON),
    ]
    named = {"id": info.name, "title": info.name, "description": info.summary or ""}
    return {**named, "itemType": "feature", "crs": [CRS84], "extent": extent, "links": links}


def _path(info: LayerInfo) -> str:
    return f"/collections/{quote(info.name)}"


def _link(
    asked: Asked, rel: str, path: str, kind: str = _JSON, pairs: list[tuple[str, Any]] | None = None
) -> dict[str, str]:
    token = None if asked.caller.sends_header else asked.token_to_show()
    query = urlencode([*(pairs or []), *([("token", token)] if token else [])])
    return {"rel": rel, "type": kind, "href": f"{asked.base}/ogc{path}?{query}".removesuffix("?")}


def _query(asked: Asked, info: LayerInfo, fields: Fields) -> Query:
    parameters = asked.parameters
    _check_parameters(parameters, fields)
    query = Query(
        where=_equalities(parameters, fields),
        after=parameters.integer("after"),
        offset=parameters.integer("offset") or 0,
        limit=parameters.integer("limit", 1) or ogc_api.USUAL_LIMIT,
        deadline=asked.deadline,
    )
    # By the standard, a layer with no time or geometry matches every `datetime` or `bbox`.
    if (span := _span(parameters.text("datetime"))) and fields.start:
        query = during(query, span, fields)
    if (place := _bbox(parameters)) is None or info.geometry is None:
        return query
    return in_place(query, info, place, shapely.intersects)


def _check_parameters(parameters: Parameters, fields: Fields) -> None:
    """A misspelt filter that was ignored would give every row.

    Descriptions take any parameter: GDAL repeats those of its address in every request.
    """
    known = [*_KNOWN, *(each.name for each in _properties(fields))]
    folded = {name.lower() for name in known}
    for name in (name[:100] for name, _ in parameters.pairs if name.lower() not in folded):
        raise ConfigError("There is no such parameter or field.", name, hint=suggest(name, known))
    parameters.choice("f", ("json", "geojson"), "json")
    for name in ("crs", "bbox-crs"):
        parameters.choice(name, (CRS84,), CRS84)


def _equalities(parameters: Parameters, fields: Fields) -> pl.Expr | None:
    """A parameter that is named after a field asks for rows with that value."""
    whole = None
    for field in _properties(fields):
        if field.name.lower() in _KNOWN or (text := parameters.text(field.name)) is None:
            continue
        value: Any = text
        if field.kind == pl.Boolean:
            value = parameters.flag(field.name)
        elif field.kind.is_integer():
            value = integer(text, field.name, -(2**63), 2**63 - 1)
        elif field.kind.is_numeric():
            value = parameters.number(field.name)
        with under(field.name):
            test = checked(tree.Call("=", (tree.Field(field.name), tree.Constant(value))), fields)
        whole = test if whole is None else whole & test
    return whole


def _bbox(parameters: Parameters) -> BaseGeometry | None:
    match parameters.numbers("bbox"):
        case []:
            return None
        case [west, south, east, north] | [west, south, _, east, north, _] if south <= north:
            return box_of(west, south, east, north)
    raise ConfigError("This must be west,south,east,north, in degrees.", "bbox")


def _span(text: str | None) -> Span | None:
    """A date alone is that whole day."""
    if text is None:
        return None
    # A `+` that was not escaped arrives as a space.
    ends = re.sub(r"(?<=:\d\d) |(?<=\.\d{3}) |(?<=\.\d{6}) ", "+", text.upper()).split("/")
    try:
        if len(ends) > 2 or set(ends) <= {"", ".."}:
            raise ValueError
        first, last = (
            None if each in ("", "..") else to_instant(datetime.fromisoformat(each))
            for each in (ends[0], ends[-1])
        )
    except (ValueError, OverflowError):
        hint = "Write 2026-01-15T08:00:00Z, or two with / between. One of those may be .."
        raise ConfigError("This is no time or interval.", "datetime", hint=hint) from None
    length = DAY if len(ends[-1]) <= _DATE_LENGTH else 1
    span = Span(-NEVER if first is None else first, NEVER if last is None else last + length)
    if span.start >= span.end:
        raise ConfigError("The interval ends before it starts.", "datetime")
    return span


def _refuse(refusal: RefusalError) -> Response:
    body = {"code": str(refusal.status), "description": refusal.message}
    return reply(body, status=refusal.status)


_route = Protocol(["GET"], _refuse).route
ROUTES = [
    _route("/ogc", _landing_page),
    _route("/ogc/", _landing_page),
    _route("/ogc/conformance", _conformance),
    _route("/ogc/api", _api),
    _route("/ogc/collections", _collections),
    _route("/ogc/collections/{name}", _collection),
    _route("/ogc/collections/{name}/items", _items, reads_rows=True),
    _route("/ogc/collections/{name}/items/{id}", _item, reads_rows=True),
    _route("/ogc/{rest:path}", not_found),
]
