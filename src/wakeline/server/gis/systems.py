"""The coordinate system that a client asks for, and geometry in it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import shapely

from wakeline.core.errors import ConfigError
from wakeline.core.kernel import Floats
from wakeline.formats.decoders.esrijson import crs_name
from wakeline.geo.distance import DEGREE, EQUATOR_RADIUS
from wakeline.geo.projection import project_points
from wakeline.geo.shapes import Geometries
from wakeline.server.gis.parameters import Parameters

# Mercator has no room for the poles.
_FARTHEST_LATITUDE = 89.99
_METRES_A_DEGREE = EQUATOR_RADIUS * DEGREE
_LONGEST_WKT = 10_000
_EDGE_SAMPLES = 21


@dataclass(frozen=True)
class System:
    crs: str

    @classmethod
    def asked(cls, parameters: Parameters, name: str) -> Self:
        """A well-known id, or a spatial reference object. By default WGS 84."""
        given = parameters.json(name) or 4326
        return cls.of(given if isinstance(given, dict) else {"wkid": given}, name)

    @classmethod
    def of(cls, reference: Any, name: str) -> Self:
        try:
            crs = crs_name(reference) if isinstance(reference, dict) else ""
            if not _is_code(crs) and not _is_wkt(crs):
                raise ValueError
            project_points(np.zeros(2), np.zeros(2), crs)
        except (ConfigError, ValueError):
            hint = "Give a well-known id, such as 4326 or 102100."
            raise ConfigError("This is no known spatial reference.", name, hint=hint) from None
        return cls(crs)

    @property
    def is_wgs84(self) -> bool:
        return self.crs == "EPSG:4326"

    @property
    def is_mercator(self) -> bool:
        return self.crs == "EPSG:3857"

    @property
    def reference(self) -> dict[str, Any]:
        if not _is_code(self.crs):
            return {"wkt": self.crs}
        code = int(self.crs.partition(":")[2])
        return {"wkid": 102100 if self.is_mercator else code, "latestWkid": code}

    def points(self, x: Floats, y: Floats) -> tuple[Floats, Floats]:
        """From degrees. NaN for those that it has no place for."""
        if self.is_mercator:
            y = np.clip(y, -_FARTHEST_LATITUDE, _FARTHEST_LATITUDE)
        return project_points(x, y, self.crs, back=True)

    def shapes(self, shapes: Geometries) -> Geometries:
        """From degrees. None for those that it has no place for."""
        if self.is_wgs84:
            return shapes
        xy, owner = shapely.get_coordinates(shapes, return_index=True)
        x, y = self.points(xy[:, 0], xy[:, 1])
        moved = shapely.set_coordinates(shapes.copy(), np.nan_to_num(np.column_stack([x, y])))
        moved[owner[np.isnan(x)]] = None
        return np.asarray(moved)

    def extent(self, box: tuple[float, float, float, float] | None) -> dict[str, Any]:
        """From degrees. ArcGIS writes an empty extent with NaN in quotes."""
        corners: list[Any] = ["NaN"] * 4
        if box:
            west, south, east, north = box
            grid = np.meshgrid(*np.linspace((west, south), (east, north), _EDGE_SAMPLES).T)
            xy = np.column_stack(self.points(*map(np.ravel, grid)))
            if len(xy := xy[~np.isnan(xy[:, 0])]):
                corners = [*xy.min(axis=0).tolist(), *xy.max(axis=0).tolist()]
        named = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
        return {**dict(named), "spatialReference": self.reference}

    def degrees(self, xy: Floats) -> Floats:
        """To degrees. Web Mercator's longitudes run on past 180, as its maps do."""
        if self.is_mercator:
            latitude = 2 * np.arctan(np.tanh(xy[:, 1] / EQUATOR_RADIUS / 2)) / DEGREE
            return np.column_stack([xy[:, 0] / _METRES_A_DEGREE, latitude])
        return np.column_stack(project_points(xy[:, 0], xy[:, 1], self.crs))


def _is_code(crs: str) -> bool:
    authority, _, code = crs.partition(":")
    return authority in ("EPSG", "ESRI") and code.isdecimal()


def _is_wkt(crs: str) -> bool:
    """PROJ would also take its own syntax, and WKT with parts that name files to open."""
    text = crs.upper()
    names_files = any(word in text for word in ("EXTENSION", "FILE", "PROJ4", "PROJ ", "PROJ-"))
    is_plain = text.startswith(("PROJCS[", "GEOGCS[")) and "=" not in text and not names_files
    return is_plain and len(crs) <= _LONGEST_WKT


WGS84 = System("EPSG:4326")
