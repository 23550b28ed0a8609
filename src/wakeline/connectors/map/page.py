"""The HTML file: the viewer, with the rows as data inside it."""

import base64
import hashlib
import html
from dataclasses import dataclass, field
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np
import orjson
import polars as pl
import shapely
from numpy.typing import NDArray

from wakeline.core.schema import Schema, conform, type_name
from wakeline.formats.encoders.encoder import Encoder, UnfitRowsError
from wakeline.formats.encoders.fields import convert
from wakeline.formats.encoders.values import as_cell
from wakeline.geo.buffer import outlines
from wakeline.geo.paths import single_parts
from wakeline.geo.shapes import Shapes

MOST_ROWS = 200_000
MOST_BYTES = 100_000_000

_SCRIPTS = ("shapes.js", "colours.js", "camera.js", "painting.js", "panels.js", "viewer.js")
# Coordinates travel as whole numbers of about 1 cm.
_UNITS_A_DEGREE = 1e7
_LARGEST_EXACT_IN_JAVASCRIPT = 2**53


def check_size(rows: int, size: float) -> None:
    if rows > MOST_ROWS or size > MOST_BYTES:
        raise UnfitRowsError(
            f"A map holds at most {MOST_ROWS:,} rows and {MOST_BYTES // 10**6} MB.",
            hint="Show fewer, sum them up with aggregate_points, or write a layer or a file.",
        )


@dataclass(kw_only=True)
class Page(Encoder):
    title = "A map"

    heading: str
    coloured: str | None
    context: pl.DataFrame | None
    _parts: list[pl.DataFrame] = field(default_factory=list)

    def start(self) -> None:
        self._parts.append(self.schema.empty())

    def write(self, rows: pl.DataFrame) -> None:
        self._parts.append(conform(rows, self.schema.columns))
        check_size(sum(map(len, self._parts)), sum(part.estimated_size() for part in self._parts))

    def finish(self) -> None:
        rows = pl.concat(self._parts)
        data = {
            "count": rows.height,
            "fields": _fields(rows, self.schema),
            "coloured": self.coloured,
            "shapes": _shapes(rows),
            "context": None if self.context is None else _shapes(self.context),
        }
        script, style = "".join(map(_text_of, _SCRIPTS)), _text_of("viewer.css")
        page = Template(_text_of("page.html")).substitute(
            heading=html.escape(self.heading),
            # With no "<" in it, no value can end its element or open a comment.
            data=orjson.dumps(data).decode().replace("<", r"\u003c"),
            script=script,
            script_digest=_digest(script),
            style=style,
            style_digest=_digest(style),
        )
        check_size(rows.height, len(page))
        self._add(page.encode())


def _fields(rows: pl.DataFrame, schema: Schema) -> list[dict[str, Any]]:
    shown = {name: kind for name, kind in schema.fields.items() if name != schema.keys.geometry}
    found = []
    for values in convert(conform(rows, shown), as_cell):
        kind, is_long = type_name(shown[values.name]), False
        if kind == "int":
            is_long = (values.cast(pl.Float64).abs() >= _LARGEST_EXACT_IN_JAVASCRIPT).any()
        if is_long or (kind != "time" and not values.dtype.is_numeric()):
            kind, values = "text", values.cast(pl.String)
        is_key = values.name in schema.keys.track or values.name.lower().endswith("_id")
        found.append(
            {"name": values.name, "type": kind, "isKey": is_key, "values": values.to_list()}
        )
    return found


def _shapes(rows: pl.DataFrame) -> dict[str, str]:
    """Single points, lines and polygons. Each has one path, or one for each of its rings."""
    parts, row = single_parts(outlines(Shapes.of(rows)))
    dimension = shapely.get_dimensions(parts)
    rings, ring_part = shapely.get_rings(parts, return_index=True)
    others = np.flatnonzero(dimension < 2)
    part = np.concatenate([ring_part, others])
    paths = np.concatenate([rings, parts[others]])[np.argsort(part, kind="stable")]
    return {
        "row": _packed(row),
        "dimension": _packed(dimension),
        "paths": _packed(np.bincount(part, minlength=len(parts))),
        "vertices": _packed(shapely.get_num_coordinates(paths)),
        "coordinates": _packed((shapely.get_coordinates(paths) * _UNITS_A_DEGREE).round()),
    }


def _packed(numbers: NDArray[Any]) -> str:
    return base64.b64encode(numbers.astype("<i4").tobytes()).decode()


def _text_of(name: str) -> str:
    return (files("wakeline.connectors.map") / "viewer" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
