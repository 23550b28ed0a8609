import numpy as np
import polars as pl
import pyproj
import pytest
import shapely

from wakeline.core.columns import RADIUS, SHAPE, X, Y, Z
from wakeline.geo.encode import leg_shapes, to_geojson, to_wkb, to_wkt

GEOD = pyproj.Geod(ellps="WGS84")
ENCODINGS = pytest.mark.parametrize(
    ("encode", "decode"),
    [(to_wkb, shapely.from_wkb), (to_wkt, shapely.from_wkt), (to_geojson, shapely.from_geojson)],
)


@ENCODINGS
def test_geometry_survives_encoding(encode, decode):
    line = shapely.LineString([(0.1, 0.2), (1 / 3, 2)])
    rows = pl.DataFrame(
        {
            X: [1 / 3, 3.0, None, 0.5],
            Y: [1e-9, 4.0, None, 1.0],
            Z: [None, 5.0, 1.0, None],
            SHAPE: [None, None, None, line.wkb],
            RADIUS: [0.0, None, 5.0, None],
        }
    )
    expected = [shapely.Point(1 / 3, 1e-9), shapely.Point(3, 4, 5), None, line]
    assert list(decode(encode(rows).to_numpy())) == expected
    assert decode(encode(rows.select(X, Y))[1]) == shapely.Point(3, 4)
    assert encode(rows.clear()).dtype == encode(rows).dtype
    assert encode(rows.clear()).is_empty()


@ENCODINGS
@pytest.mark.parametrize(("x", "y"), [(10.0, 50.0), (179.99, -20.0), (30.0, 89.99)])
def test_a_radius_becomes_a_geodesic_circle(encode, decode, x, y):
    circle = decode(encode(pl.DataFrame({X: [x], Y: [y], RADIUS: [5000.0]}))[0])
    assert circle.is_valid
    for metres, inside in ((4990, True), (5010, False)):
        ring = GEOD.fwd([x] * 360, [y] * 360, list(range(360)), [metres] * 360)[:2]
        assert (shapely.intersects_xy(circle, *ring) == inside).all()


def test_circles_of_any_size_and_latitude_keep_their_radius():
    rng = np.random.default_rng(1)
    x, y = rng.uniform(-170, 170, 500), rng.uniform(-88, 88, 500)
    metres = 10 ** rng.uniform(-1, 5, 500) * np.cos(np.radians(y))
    rows = pl.DataFrame({X: x, Y: y, RADIUS: metres})
    circles = shapely.from_wkb(to_wkb(rows).to_numpy())
    assert shapely.is_valid(circles).all()
    assert shapely.equals_exact(circles, shapely.from_wkt(to_wkt(rows).to_numpy()), 1e-12).all()
    xy, row = shapely.get_coordinates(circles, return_index=True)
    bearing, _, reach = GEOD.inv(x[row], y[row], *xy.T)
    np.testing.assert_allclose(reach, metres[row], rtol=1e-6, atol=1e-8)
    turns = np.diff(bearing.reshape(500, 129)) % 360
    np.testing.assert_allclose(turns, 360 / 128, rtol=1e-4)


@pytest.mark.parametrize("east", [0.1, 40.0])
def test_a_corridor_keeps_its_width(east):
    line = shapely.LineString([(0, 60), (east, 60)])
    rows = pl.DataFrame({X: [0.0], Y: [60.0], SHAPE: [line.wkb], RADIUS: [1000.0]})
    corridor = shapely.from_wkb(to_wkb(rows)[0])
    for metres, inside in ((998, True), (1002, False)):
        for side in (0, 180):
            y = GEOD.fwd(0, 60, side, metres)[1]
            assert (shapely.intersects_xy(corridor, np.linspace(0, east, 99), y) == inside).all()


def test_legs():
    legs = {
        (179, 0, -179, 2): "MULTILINESTRING ((179 0, 180 1), (-180 1, -179 2))",
        (1, 2, 3, 4): "LINESTRING (1 2, 3 4)",
        (1, 2, 1, 2): None,
        (np.nan, 2, 1, 2): None,
        (180, 2, -180, 2): None,
        (180, 0, -179, 2): "LINESTRING (-180 0, -179 2)",
        (-179, 0, 179, 2): "MULTILINESTRING ((-179 0, -180 1), (180 1, 179 2))",
    }
    shapes = leg_shapes(*np.array(list(legs)).T)
    assert list(shapely.to_wkt(shapely.from_wkb(shapes.to_numpy()))) == list(legs.values())
    assert leg_shapes(*np.zeros((4, 0))).is_empty()
