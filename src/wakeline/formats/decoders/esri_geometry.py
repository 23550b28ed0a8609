"""Esri JSON geometry, in the terms of GeoJSON."""

from typing import Any

from wakeline.formats.decoders import wkb

# Rounding may push a hole that touches its shell a little way through it.
_SHARE_INSIDE = 0.99
# The other rings that one touches or overlaps, on average. Each such pair costs an overlay.
_MOST_NEIGHBOURS = 50


def as_geojson(shape: dict[str, Any]) -> wkb.Geometry | None:
    if "x" in shape:
        if shape["x"] in (None, "NaN"):
            return None
        height = shape.get("z") if shape.get("z") != "NaN" else None
        return {"type": "Point", "coordinates": [shape["x"], shape["y"], height]}
    if "points" in shape:
        return {"type": "MultiPoint", "coordinates": shape["points"]}
    if "paths" in shape:
        return wkb.one_or_many("LineString", shape["paths"])
    if "rings" in shape:
        return wkb.one_or_many("Polygon", _polygons([ring for ring in shape["rings"] if ring]))
    if shape.get("xmin") not in (None, "NaN"):
        return wkb.box(shape["xmin"], shape["ymin"], shape["xmax"], shape["ymax"])
    if "curveRings" in shape or "curvePaths" in shape:
        raise ValueError("it has true curves; query the layer with returnTrueCurves=false")
    if shape and not shape.keys() & {"xmin", "spatialReference"}:
        raise ValueError("it is no Esri geometry")
    return None


def _polygons(rings: list[Any]) -> list[list[Any]]:
    """Sort rings into shells and their holes.

    Esri winds shells clockwise, but not every writer does. So a hole is a ring that lies in a
    shell, whichever way it winds.
    """
    if len(rings) < 2:
        return [rings] if rings else []
    sizes, parents = _nesting(rings)
    polygons: dict[int, list[Any]] = {}
    for index in sorted(range(len(rings)), key=lambda index: -sizes[index]):
        if (parent := parents.get(index)) in polygons:
            polygons[parent].append(rings[index])
        else:
            polygons[index] = [rings[index]]
    return [polygons[index] for index in sorted(polygons)]


def _nesting(rings: list[Any]) -> tuple[list[float], dict[int, int]]:
    """Each ring's area, and the smallest ring around it."""
    import shapely

    outlines = [[position[:2] for position in ring + ring[:1] * 3] for ring in rings]
    parents: dict[int, int] = {}
    try:
        areas = shapely.make_valid([shapely.Polygon(outline) for outline in outlines])
        shapely.prepare(areas)
        sizes = shapely.area(areas).tolist()
        index, pairs = shapely.STRtree(areas), []
        for outer, area in enumerate(areas):
            pairs += [(outer, inner) for inner in index.query(area, "intersects").tolist()]
            if len(pairs) > _MOST_NEIGHBOURS * len(rings):
                raise ValueError("too many of its rings lie over each other")
        for outer, inner in pairs:
            if sizes[inner] < sizes[outer] <= sizes[parents.get(inner, outer)] and (
                areas[outer].covers(areas[inner])
                or areas[outer].intersection(areas[inner]).area > sizes[inner] * _SHARE_INSIDE
            ):
                parents[inner] = outer
    except shapely.errors.GEOSException as error:
        raise ValueError("its rings cannot be sorted into shells and holes") from error
    return sizes, parents
