"""Columns of geometries: with points as plain coordinates, or as flat arrays of vertices."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
import shapely
from numpy.typing import NDArray
from shapely import GeometryType

from wakeline.core.columns import RADIUS, SHAPE, X, Y
from wakeline.core.kernel import Flags, Floats, Indexes, Ints, floats

Geometries = NDArray[Any]

# In metres. No place is farther from another.
HALF_THE_EARTH = 20_004_000.0
WORLD = shapely.box(-180, -90, 180, 90)


@dataclass(frozen=True)
class Shapes:
    # The point, or the centre of a line or polygon; NaN where there is no position.
    x: Floats
    y: Floats
    # Shapely objects, with None for each point; None if all are points.
    geometries: Geometries | None = None
    # Metres around each; None if none has a radius.
    radius: Floats | None = None

    @classmethod
    def of(cls, rows: pl.DataFrame) -> Self:
        """The geometry in the hidden columns of `rows`."""
        geometries = None
        if SHAPE in rows and rows[SHAPE].null_count() < rows.height:
            geometries = np.asarray(shapely.from_wkb(rows[SHAPE].to_numpy()))
        radius = floats(rows[RADIUS].fill_null(0)) if RADIUS in rows else None
        if radius is not None and (is_all := radius >= HALF_THE_EARTH).any():
            # Drawing so wide a circle would go wrong, or fill the memory.
            geometries = np.full(rows.height, None) if geometries is None else geometries
            geometries[is_all], radius = (
                shapely.box(-180, -90, 180, 90),
                np.where(is_all, 0, radius),
            )
        return cls(floats(rows[X]), floats(rows[Y]), geometries, radius)

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: Ints | Indexes) -> "Shapes":
        return Shapes(
            self.x[rows],
            self.y[rows],
            None if self.geometries is None else self.geometries[rows],
            None if self.radius is None else self.radius[rows],
        )

    def cores(self) -> Geometries:
        """Each as a Shapely object, without its radius. None where there is no position."""
        cores = np.full(len(self), None, dtype=object)
        known = np.isfinite(self.x + self.y)
        if self.geometries is not None:
            cores[known] = self.geometries[known]
        points = known & shapely.is_missing(cores)
        cores[points] = shapely.points(self.x[points], self.y[points])
        return cores

    def radii(self) -> Floats:
        """Metres around each, with 0 for none."""
        return np.zeros(len(self)) if self.radius is None else np.fmax(self.radius, 0.0)

    def are_points(self) -> Flags:
        """Which are plain coordinates, known or not."""
        if self.geometries is None:
            return np.ones(len(self), dtype=np.bool_)
        return shapely.is_missing(self.geometries)


def single_parts(geometries: Geometries) -> tuple[Geometries, Ints]:
    """Every point, line and polygon that is not empty, in order, and whose part it is."""
    parts, owner = geometries, np.arange(len(geometries))
    while (nested := shapely.get_type_id(parts) >= GeometryType.MULTIPOINT).any():
        inner = shapely.get_parts(parts[nested])
        counts = np.where(nested, shapely.get_num_geometries(parts), 1)
        parts, owner = np.repeat(parts, counts), np.repeat(owner, counts)
        parts[np.repeat(nested, counts)] = inner
    present = shapely.get_num_coordinates(parts) > 0
    return parts[present], owner[present]


def offsets(counts: Ints) -> Ints:
    """Where each run starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


class Paths(NamedTuple):
    """A path is a ring, a line or a point. A part is a polygon's rings, or one other path."""

    xy: Floats
    # Per path:
    length: Ints
    part: Ints
    # Per part:
    dimension: Ints
    owner: Ints

    @classmethod
    def of(cls, geometries: Geometries) -> Self:
        parts, owner = single_parts(geometries)
        holes = shapely.get_num_interior_rings(parts)
        part = np.repeat(np.arange(len(parts)), holes + 1)
        length = shapely.get_num_coordinates(parts).astype(np.int64)[part]
        length[holes[part] > 0] = shapely.get_num_coordinates(shapely.get_rings(parts[holes > 0]))
        dimension = shapely.get_dimensions(parts).astype(np.int64)
        return cls(
            shapely.get_coordinates(parts), length[length > 0], part[length > 0], dimension, owner
        )

    @classmethod
    def of_points(cls, x: Floats, y: Floats) -> Self:
        """Those that are known, with no Shapely object made for any."""
        owner = np.flatnonzero(np.isfinite(x + y))
        ones = np.ones(len(owner), np.int64)
        return cls(
            np.column_stack([x[owner], y[owner]]), ones, np.arange(len(owner)), 0 * ones, owner
        )

    @property
    def starts_edge(self) -> Flags:
        """Per vertex, whether its path goes on."""
        goes_on = np.ones(len(self.xy), dtype=np.bool_)
        goes_on[np.cumsum(self.length) - 1] = False
        return goes_on

    def assemble(self, like: Geometries) -> Geometries:
        """Geometries of the same kinds as those that the paths were taken from."""
        path = np.repeat(np.arange(len(self.length)), self.length)
        dimension = self.dimension[self.part]
        parts = np.full(len(self.owner), None, dtype=object)
        rings = np.full(len(self.length), None, dtype=object)
        points, lines, closed = (dimension[path] == each for each in range(3))
        parts[self.dimension == 0] = shapely.points(self.xy[points])
        shapely.linestrings(self.xy[lines], indices=self.part[path[lines]], out=parts)
        shapely.linearrings(self.xy[closed], indices=path[closed], out=rings)
        shapely.polygons(rings[dimension == 2], indices=self.part[dimension == 2], out=parts)

        whole = np.full(len(like), None, dtype=object)
        whole[self.owner] = parts
        kind = shapely.get_type_id(like)[self.owner]
        for each, collect in (
            (GeometryType.MULTIPOINT, shapely.multipoints),
            (GeometryType.MULTILINESTRING, shapely.multilinestrings),
            (GeometryType.MULTIPOLYGON, shapely.multipolygons),
            (GeometryType.GEOMETRYCOLLECTION, shapely.geometrycollections),
        ):
            collect(parts[kind == each], indices=self.owner[kind == each], out=whole)
        return whole
