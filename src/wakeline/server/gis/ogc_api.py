"""The OpenAPI 3.0 description of /ogc. GDAL and QGIS read the size of a page from it."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from wakeline.server.gis.pages import GEOJSON, MOST_ROWS

USUAL_LIMIT = 1_000
CRS84 = "http://www.opengis.net/def/crs/OGC/1.3/CRS84"

_COUNT = {"type": "integer", "minimum": 0}
_SYSTEM = ("The only coordinate system.", {"type": "string", "enum": [CRS84]})
_GENERAL = {
    "f": ("Both give the same.", {"type": "string", "enum": ["json", "geojson"]}),
    "crs": _SYSTEM,
}
_QUERY = {
    "limit": (
        "The most features in a page. A larger value means the maximum.",
        {"type": "integer", "minimum": 1, "maximum": MOST_ROWS, "default": USUAL_LIMIT},
    ),
    "bbox": (
        "West, south, east and north, in degrees. Heights are accepted and play no part.",
        {"type": "array", "minItems": 4, "maxItems": 6, "items": {"type": "number"}},
    ),
    "datetime": ("A time, or an interval such as 2026-01-15T08:00:00Z/..", {"type": "string"}),
    "after": ("Only features with a higher id. The link `next` uses it.", _COUNT),
    "offset": ("How many features to skip.", _COUNT),
    "bbox-crs": _SYSTEM,
    "fields": ("Any FIELD=VALUE asks for features with that value.", {"type": "object"}),
}


def description(address: str, names: Sequence[str]) -> dict[str, Any]:
    listed = {"enum": list(names)} if names else {}
    parameters = {
        name: {"name": name, "in": "path", "required": True, "schema": {"type": "string", **more}}
        for name, more in (("collectionId", listed), ("featureId", {}))
    }
    for name, (text, schema) in (_GENERAL | _QUERY).items():
        form = {"in": "query", "required": False, "style": "form", "explode": name == "fields"}
        parameters[name] = {"name": name, "description": text, **form, "schema": schema}
    collection = "/collections/{collectionId}"
    return {
        "openapi": "3.0.3",
        "info": {"title": "Wakeline layers", "version": version("wakeline")},
        "servers": [{"url": address}],
        "security": [{}, {"header": []}, {"query": []}],
        "paths": {
            "/": _get("getLandingPage", "Links to the rest"),
            "/conformance": _get("getConformanceDeclaration", "The standards that are met"),
            "/collections": _get("getCollections", "The layers that the caller may read"),
            collection: _get("describeCollection", "One layer", "collectionId"),
            f"{collection}/items": _get(
                "getFeatures", "A page of features", "collectionId", *_QUERY, kind=GEOJSON
            ),
            f"{collection}/items/{{featureId}}": _get(
                "getFeature", "One feature", "collectionId", "featureId", kind=GEOJSON
            ),
        },
        "components": {
            "parameters": parameters,
            "securitySchemes": {
                "header": {"type": "http", "scheme": "bearer"},
                "query": {"type": "apiKey", "in": "query", "name": "token"},
            },
        },
    }


def _get(name: str, text: str, *parameters: str, kind: str = "application/json") -> dict[str, Any]:
    content = {"schema": {"type": "object"}}
    refusal = {"description": "Why it was refused", "content": {"application/json": content}}
    operation = {
        "operationId": name,
        "summary": text,
        "parameters": [
            {"$ref": f"#/components/parameters/{each}"} for each in (*parameters, *_GENERAL)
        ],
        "responses": {"200": {"description": text, "content": {kind: content}}, "default": refusal},
    }
    return {"get": operation}
