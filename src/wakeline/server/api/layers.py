"""Layers as tables and as files. GIS clients have protocols of their own."""

import time
from dataclasses import replace
from datetime import datetime
from threading import BoundedSemaphore
from typing import Annotated, Literal, Self

from fastapi import APIRouter, Depends, HTTPException
from fastapi import Query as Parameter
from starlette.responses import StreamingResponse

from wakeline.core.errors import under
from wakeline.core.occasion import Span
from wakeline.core.units import NEVER, SECOND, to_datetime, to_instant
from wakeline.expr.translate import to_condition
from wakeline.server.access import CurrentWorkspace, layer_infos, needs_any_token
from wakeline.server.api.downloads import Download, Format
from wakeline.server.api.models import Moment, Rows, Shape
from wakeline.server.gis.where import parsed
from wakeline.store.layers import NUMBER, Layer, LayerInfo, Order, Query
from wakeline.workspace.editing.bounds import one_of

router = APIRouter(prefix="/api/layers", tags=["layers"])
# What a read token may ask too.
reading = APIRouter(prefix="/api/layers", tags=["layers"], dependencies=[Depends(needs_any_token)])

_QUERY_S = 30
_QUERIES = BoundedSemaphore(4)


class LayerSummary(Shape):
    name: str
    summary: str | None
    keep: Literal["all", "latest"]
    public: bool
    retain_s: float | None
    geometry: str | None
    """`point`, `multipoint`, `line`, `polygon` or `mixed`; null for a plain table."""
    rows: int
    extent: tuple[float, float, float, float] | None
    """West, south, east, north."""
    time_extent: tuple[datetime, datetime] | None
    bytes: int

    @classmethod
    def describing(cls, info: LayerInfo) -> Self:
        return cls.model_validate(
            vars(info)
            | vars(Shape.of(info.schema))
            | {
                "retain_s": info.retain and info.retain / SECOND,
                "time_extent": info.time_extent and tuple(map(to_datetime, info.time_extent)),
            }
        )


def _layer(workspace: CurrentWorkspace, name: str) -> Layer:
    if layer := workspace.layers.open(name):
        return layer
    raise HTTPException(404, f"There is no layer '{name}'.")


NamedLayer = Annotated[Layer, Depends(_layer)]


def _filter(
    layer: NamedLayer,
    where: Annotated[str, Parameter(max_length=10_000, description="An expression.")] = "",
    track: Annotated[tuple[str, ...], Parameter()] = (),
    start: Annotated[Moment | None, Parameter(description="The earliest key time.")] = None,
    end: Annotated[Moment | None, Parameter(description="Key times lie before this.")] = None,
) -> Query:
    condition = None
    if where.strip():
        with under("where"):
            condition = to_condition(parsed(where), layer.info().schema, None)
    span = Span(to_instant(start) if start else -NEVER, to_instant(end) if end else NEVER)
    return Query(where=condition, tracks=track or None, span=span if start or end else None)


Filter = Annotated[Query, Depends(_filter)]


@reading.get("")
def list_layers(workspace: CurrentWorkspace) -> list[LayerSummary]:
    return [LayerSummary.describing(each) for each in layer_infos(workspace)]


@reading.get("/{name}")
def read_layer(layer: NamedLayer) -> LayerSummary:
    return LayerSummary.describing(layer.info())


@reading.get("/{name}/rows")
def layer_rows(
    layer: NamedLayer,
    query: Filter,
    order: Annotated[str | None, Parameter(description="A field. By default as stored.")] = None,
    descending: bool = False,
    offset: Annotated[int, Parameter(ge=0, lt=2**31)] = 0,
    limit: Annotated[int, Parameter(ge=1, le=10_000)] = 100,
) -> Rows:
    """A page of rows, as GeoJSON."""
    schema = layer.info().schema
    if order:
        with under("order"):
            schema.type_of(order)
    query = replace(query, deadline=time.monotonic() + _QUERY_S)
    by = [Order(order or NUMBER, descending)] if order or descending else []
    with one_of(_QUERIES, "queries"):
        rows = layer.select(replace(query, order=by, offset=offset, limit=limit))
        return Rows.holding(rows, schema, layer.count(query))


@reading.get("/{name}/download", response_class=StreamingResponse)
def download_layer(layer: NamedLayer, query: Filter, format: Format = "csv") -> StreamingResponse:
    """All rows that pass, as CSV, GeoJSON or GeoParquet."""
    return Download(layer, query, format)


@router.delete("/{name}", status_code=204)
def delete_layer(workspace: CurrentWorkspace, layer: NamedLayer) -> None:
    """Deletes all of its rows. An analytic that writes it makes it anew."""
    workspace.layers.remove(layer.name)
