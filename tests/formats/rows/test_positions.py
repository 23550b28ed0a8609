import json
import random

import pytest
import shapely

from tests.formats.rows.reading import read
from wakeline.core.columns import RADIUS, SHAPE, X, Y, Z
from wakeline.core.errors import ConfigError

RING = [[10, 50], [10, 51], [11, 51], [11, 50], [10, 50]]
SQUARE = shapely.Polygon(RING)
# 10 degrees east and 50 north, in Web Mercator.
EASTING, NORTHING = 1113194.9079, 6446275.8410


def test_a_bad_position_is_null_and_its_row_stays():
    table = read("lon,lat\n1,2\n0,0\n181,91\n5,\nx,3\nNaN,3\n0,5\n", {"position"})
    expected = [(1, 2), *[(None, None)] * 5, (0, 5)]
    assert table.rows.select(X, Y).rows() == table.rows.select("lon", "lat").rows() == expected
    assert table.rejects["dropped"].to_list() == [False]
    assert SHAPE not in table.rows


@pytest.mark.parametrize(
    "text",
    [
        "location-lat,location-long\n50,10\n",
        "decimalLatitude,decimalLongitude\n50,10\n",
        "home_lat,home_lon,Latitude (deg),Longitude (deg)\n1,2,50,10\n",
        "POINT_X,POINT_Y\n010.0,50\n",
        "lat;lng\n50,000;10,000\n",
        "name,WKT\na,POINT (10 50)\n",
    ],
)
def test_the_position_is_derived(text):
    assert read(text, {"position"}).rows.select(X, Y).rows() == [(10, 50)]


@pytest.mark.parametrize(
    ("text", "key", "message"),
    [
        ("pickup_lon,pickup_lat,dropoff_lon,dropoff_lat\n1,2,3,4\n", "x", "Either"),
        ("lon,lat\n37.7,-122.4\n", "x", "swapped"),
        ("x,y\n1002553,225426\n", "crs", "cannot be degrees"),
        ("n,geom\n1,POINT (1002553 225426)\n", "crs", "cannot be degrees"),
        ("a,b\n1,2\n", "x", "No field"),
    ],
)
def test_an_unclear_position_names_the_key_to_set(text, key, message):
    with pytest.raises(ConfigError, match=message) as raised:
        read(text, {"position"})
    assert raised.value.key == (key,)


def test_names_that_seem_swapped_get_a_warning(caplog):
    read("lon,lat\n10,50\n", x="lat", y="lon")
    assert "`x` is the longitude" in caplog.text


def test_fields_in_another_system_keep_their_values():
    table = read([{"x": EASTING, "y": NORTHING}, {"x": 0, "y": 0}], crs="EPSG:3857")
    assert table.rows.select("x", X, Y).rows() == [pytest.approx((EASTING, 10, 50)), (None,) * 3]
    assert table.schema.keys.crs == "EPSG:3857"


@pytest.mark.parametrize(
    "value",
    [
        SQUARE.wkt,
        SQUARE.wkb_hex,
        {"type": "Polygon", "coordinates": [RING]},
        json.dumps({"rings": [RING], "spatialReference": {"wkid": 4326}}),
    ],
)
def test_a_geometry_field_in_any_notation(value):
    table = read([{"area": value}], {"position"})
    assert shapely.from_wkb(table.rows[SHAPE][0]).equals(SQUARE)
    assert table.schema.keys.geometry == "area"


@pytest.mark.parametrize(
    "value",
    [
        f"SRID=3857;POINT ({EASTING} {NORTHING})",
        shapely.to_wkb(
            shapely.set_srid(shapely.Point(EASTING, NORTHING), 3857), hex=True, include_srid=True
        ),
        {"x": EASTING, "y": NORTHING, "spatialReference": {"wkid": 102100}},
    ],
)
def test_a_geometry_may_name_its_own_system(value):
    table = read([{"g": value}, {"g": "POINT (1 2)"}], geometry="g")
    assert table.rows.select(X, Y).rows() == [pytest.approx((10, 50)), (1, 2)]


def test_an_open_ring_is_repaired_and_named(caplog):
    rows = [{"name": "YARD", "g": "POLYGON ((10 50, 10 51, 11 51, 11 50))"}]
    table = read(rows, id="name", geometry="g")
    assert shapely.from_wkb(table.rows[SHAPE][0]).equals(SQUARE)
    assert "'YARD' in row 1 (an open ring)" in caplog.text


@pytest.mark.parametrize(
    "value", ["POLYGON ((", "here", "{", "010", '{"rings": 1}', "CIRCULARSTRING (0 0, 1 1, 2 0)"]
)
def test_a_geometry_that_cannot_be_read_is_kept(value):
    table = read([{"g": "POINT Z (1 2 3)"}, {"g": value}], geometry="g")
    assert table.rows.select(X, Z).rows() == [(1, 3), (None, None)]
    assert table.rejects.select("place", "dropped").rows() == [("row 2", False)]


def test_the_formats_geometry_wins_unless_fields_are_named():
    point = {"type": "Point", "coordinates": [10, 50]}
    rows = [{"type": "Feature", "geometry": point, "properties": {"lon": 1, "lat": 2}}]
    assert read(rows).rows[X][0] == 10
    assert read(rows, x="lon", y="lat").rows[X][0] == 1


def test_radius_is_a_quantity_or_a_field():
    rows = [{"lon": 1, "lat": 2, "the size": size} for size in (2, None, -1)]
    assert read(rows, radius="1 nmi").rows[RADIUS].to_list() == [1852] * 3
    table = read(rows, radius="the size km")
    assert table.rows[RADIUS].to_list() == [2000, None, None]
    assert table.rejects["place"].to_list() == ["row 3"]


@pytest.mark.parametrize(
    ("lat", "lon"), [("50.5N", "73.975W"), ("50.5°", "-73.975°"), ("N 50° 30'", "73°58'30\"W")]
)
def test_angles_as_people_write_them(lat, lon):
    table = read([{"lat": lat, "lon": lon}], {"position"})
    assert table.rows.select(X, Y).row(0) == pytest.approx((-73.975, 50.5))


def test_degrees_under_a_projected_system_get_a_warning(caplog):
    read([{"lon": 10, "lat": 50}], crs="EPSG:2263")
    assert "look like degrees" in caplog.text


@pytest.mark.parametrize(
    "value",
    [
        "GEOMETRYCOLLECTION(" * 50_000 + "POINT(1 2)" + ")" * 50_000,
        "010700000001000000" * 50_000 + "010700000000000000",
        "GEOMETRYCOLLECTION(CIRCULARSTRING(0 0, 1 1, 2 0))",
        "010800000000000000",
        "0104000000ffffffff",
    ],
    ids=["deep WKT", "deep WKB", "curved WKT", "curved WKB", "endless WKB"],
)
def test_geometry_that_would_stop_geos_is_only_unread(value):
    table = read([{"g": "POINT (1 2)"}, {"g": value}], geometry="g")
    assert table.rows[X].to_list() == [1, None]
    assert "is not WKT" in table.rejects["reason"].item()


@pytest.mark.parametrize("flavor", ["iso", "extended"])
@pytest.mark.parametrize("byte_order", [0, 1])
def test_collections_in_every_kind_of_wkb(flavor, byte_order):
    flat = shapely.GeometryCollection([shapely.MultiPolygon([SQUARE]), shapely.Point(1, 2)])
    high = shapely.set_srid(shapely.force_3d(flat, 5), 4326)
    written = {"flavor": flavor, "byte_order": byte_order, "include_srid": flavor == "extended"}
    table = read([{"g": shapely.to_wkb(high, hex=True, **written)}], geometry="g")
    assert shapely.from_wkb(table.rows[SHAPE].item()).equals(flat)


def test_a_scribble_is_left_out_and_a_long_ring_with_one_twist_is_repaired():
    draw = random.Random(1).random
    scribble = shapely.Polygon([(1 + draw(), 1 + draw()) for _ in range(2_000)])
    twisted = shapely.segmentize(
        shapely.LineString([(1, 1), (2, 2), (2, 1), (1, 2), (1, 1)]), 0.003
    )
    table = read([{"g": scribble.wkt}, {"g": shapely.Polygon(twisted.coords).wkt}], geometry="g")
    left_out, repaired = shapely.from_wkb(table.rows[SHAPE].to_numpy())
    assert left_out is None
    assert repaired.area == pytest.approx(0.5)
    assert "crosses itself too often" in table.rejects["reason"].item()
    assert table.rejects["dropped"].to_list() == [False]


def test_an_edge_that_runs_far_off_the_map_is_not_halved_without_end():
    lines = ["LINESTRING (1 1, 4 1, 1e40 4, 1 1)", "LINESTRING (0 0, 4e6 6e6)"]
    table = read([{"g": each} for each in lines], geometry="g", crs="EPSG:3857")
    assert table.rows[SHAPE].is_null().to_list() == [True, False]
