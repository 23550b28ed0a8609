import numpy as np
import pyproj
import pytest
import shapely
from shapely import box

from wakeline.core.columns import SHAPE, X, Y, Z
from wakeline.core.errors import ConfigError
from wakeline.geo.prepare import position_columns
from wakeline.geo.projection import is_wgs84, project_points, project_shapes

ACROSS = shapely.MultiPolygon([box(170, 0, 180, 10), box(-180, 0, -170, 10)])


def prepare(*texts, crs=None):
    return position_columns(shapely.from_wkt(np.array(texts, dtype=object), on_invalid="fix"), crs)


def shape_of(text, crs=None):
    shape = shapely.from_wkb(prepare(text, crs=crs).columns[SHAPE][0])
    assert shape.is_valid
    return shape


def test_points_are_coordinates_alone():
    columns = prepare("POINT (1 2)", "POINT Z (3 4 5)", "LINESTRING Z (0 0 1, 2 2 1)").columns
    assert columns.select(X, Y, Z).rows() == [(1, 2, None), (3, 4, 5), (1, 1, None)]
    assert columns[SHAPE].to_list() == [None, None, shapely.LineString([(0, 0), (2, 2)]).wkb]


@pytest.mark.parametrize("crs", [None, "EPSG:3857"])
def test_no_rows(crs):
    assert prepare(crs=crs).columns.columns == [X, Y, SHAPE]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    "text",
    [
        None,
        "POINT EMPTY",
        "POLYGON EMPTY",
        "GEOMETRYCOLLECTION (POINT EMPTY)",
        "POINT (0 0)",
        "POINT (181 0)",
        "LINESTRING (0 0, 0 0)",
        "LINESTRING (0 0, 1 91)",
        "LINESTRING (0 0, 1 NaN, 2 2)",
        "POLYGON ((0 0, 5000 0, 5000 10, 0 0))",
    ],
)
def test_what_is_no_position_is_null(text):
    assert prepare(text, "POINT (1 2)").columns.rows() == [(None, None, None), (1, 2, None)]


@pytest.mark.parametrize(
    ("text", "area"),
    [
        ("POLYGON ((0 0, 2 2, 2 0, 0 2, 0 0))", 2),
        ("MULTIPOLYGON (((0 0, 2 0, 2 2, 0 2, 0 0)), ((1 1, 3 1, 3 3, 1 3, 1 1)))", 7),
        ("POLYGON ((0 0, 3 0, 3 3, 1 3, 1 1, 4 1, 4 2, 0 2, 0 0))", 9),
        ("POLYGON ((0 0, 1 0, 1 1, 0 1, 0 0, 1 0, 1 1, 0 1, 0 0))", 1),
        ("POLYGON ((0 0, 1 0, 1 1, 0 1, 0 0), (5 5, 6 5, 6 6, 5 6, 5 5))", 2),
        ("POLYGON ((1 1, 2 1, 2 2, 1 2, 1 1), (0 0, 3 0, 3 3, 0 3, 0 0))", 8),
        ("POLYGON ((0 0, 5 0, 5 5, 0 5, 0 0), (1 1, 3 1, 3 3, 1 3), (2 2, 4 2, 4 4, 2 4))", 18),
        ("POLYGON ((179 0, -179 2, -179 0, 179 2, 179 0))", 2),
        ("POLYGON ((1 1, 2 2, 3 3, 1 1))", 0),
    ],
)
def test_repair_loses_no_area(text, area):
    assert shape_of(text).area == pytest.approx(area)
    assert list(prepare("POINT (1 1)", text).repaired) == [1]


def test_repair_keeps_all_that_a_random_ring_winds_round():
    rng = np.random.default_rng(2)
    for _ in range(40):
        ring, points = rng.random((12, 2)), rng.random((300, 2))
        spokes = (ring[None] - points[:, None]) @ [1, 1j]
        winding = np.angle(np.roll(spokes, -1, axis=1) / spokes).sum(axis=1) / (2 * np.pi)
        inside = shapely.intersects_xy(shape_of(shapely.Polygon(ring).wkt), points)
        assert inside[winding.round() != 0].all()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("POLYGON ((170 0, -170 0, -170 10, 170 10, 170 0))", ACROSS),
        ("POLYGON ((170 0, 190 0, 190 10, 170 10, 170 0))", ACROSS),
        ("POLYGON ((-190 0, -170 0, -170 10, -190 10, -190 0))", ACROSS),
        ("POLYGON ((170 0, 180 0, -180 0, -170 0, -170 10, 170 10, 170 0))", ACROSS),
        (
            "POLYGON ((170 0, -170 0, -170 10, 170 10), (-175 2, 175 2, 175 4, -175 4))",
            ACROSS - box(175, 2, 180, 4) - box(-180, 2, -175, 4),
        ),
        ("POLYGON ((-180 0, 180 0, 180 10, -180 10, -180 0))", box(-180, 0, 180, 10)),
        ("POLYGON ((-180 0, 180.0000001 0, 180 10, -180 10))", box(-180, 0, 180, 10)),
        ("POLYGON ((0 80, 120 80, -120 80, 0 80))", box(-180, 80, 180, 90)),
        (
            "POLYGON ((0 -70, 120 -70, -120 -70), (9 -80, -99 -80, 99 -80))",
            box(-180, -80, 180, -70),
        ),
        (
            "LINESTRING (170 0, -170 10, 170 20)",
            shapely.from_wkt(
                "MULTILINESTRING ((170 0, 180 5), (-180 5, -170 10, -180 15), (180 15, 170 20))"
            ),
        ),
        ("MULTIPOINT (190 1, 170 2)", shapely.MultiPoint([(-170, 1), (170, 2)])),
    ],
)
def test_the_antimeridian(text, expected):
    assert shape_of(text).equals(expected)
    assert not prepare(text).repaired


def test_splitting_moves_no_vertex():
    ring = [(179.1, 0.1), (-179.123456789, 0.2), (-178.7, 1.3), (179.3, 1.1)]
    vertices = shapely.get_coordinates(shape_of(shapely.Polygon(ring).wkt))
    assert set(ring) <= set(map(tuple, vertices))


def test_the_centre_lies_across_the_antimeridian():
    columns = prepare("POLYGON ((178 0, -170 0, -170 10, 178 10))").columns
    assert columns.select(X, Y).row(0) == pytest.approx((-176, 5))


@pytest.mark.parametrize(
    ("crs", "start", "end"),
    [
        ("EPSG:32632", (2e5, 5e6), (8e5, 5.5e6)),
        ("EPSG:3857", (-3e6, -3e6), (3e6, 3e6)),
        ("EPSG:3832", (3e6, 1e6), (4e6, 2e6)),
    ],
)
def test_long_edges_keep_their_course(crs, start, end):
    line = shape_of(shapely.LineString([start, end]).wkt, crs)
    along = project_points(*np.linspace(start, end, 101).T, crs)
    assert shapely.distance(line, shapely.points(*along)).max() < 3e-7


def test_projecting_keeps_every_kind_of_geometry():
    texts = [
        "MULTIPOINT (10 10, 20 20)",
        "MULTILINESTRING ((0 0, 9 9), (5 0, 9 0))",
        "MULTIPOLYGON (((0 0, 9 0, 9 9, 0 9, 0 0), (1 1, 2 1, 2 2, 1 1)))",
        "GEOMETRYCOLLECTION (POINT (50 50), POLYGON ((0 0, 9 0, 9 9, 0 0)))",
    ]
    shapes = shapely.from_wkb(prepare(*texts, crs="EPSG:3857").columns[SHAPE].to_numpy())
    back = shapely.transform(shapes, lambda xy: np.radians(xy) * 6378137)
    assert shapely.equals_exact(back, shapely.from_wkt(texts), 1e-6).all()


def test_a_projected_bow_tie_keeps_both_halves():
    assert len(shape_of("POLYGON ((0 0, 2e5 2e5, 2e5 0, 0 2e5))", "EPSG:3857").geoms) == 2


def test_a_projected_square_round_the_pole():
    shape = shape_of(box(-1e5, -1e5, 1e5, 1e5).wkt, "EPSG:3413")
    x, y = np.random.default_rng(3).uniform(-2e5, 2e5, (2, 500))
    inside = shapely.intersects_xy(shape, *project_points(x, y, "EPSG:3413"))
    assert (inside == (np.maximum(abs(x), abs(y)) < 1e5)).all()


def test_what_cannot_be_projected_is_missing():
    assert np.isnan(project_points(np.array([1e30]), np.array([1.0]), "EPSG:32632")).all()
    assert prepare("LINESTRING (0 0, 1e30 1)", crs="EPSG:32632").columns[X][0] is None


@pytest.mark.filterwarnings("error")
def test_a_vertex_far_off_the_map_is_not_wrapped_round_the_world():
    far = shapely.from_wkt(["LINESTRING (1 1, -1e308 4, -1e308 1)", "POINT (1e15 1)"])
    assert project_shapes(far, "EPSG:3857").tolist() == [None, None]


def test_wgs84_is_known_by_any_name():
    assert all(map(is_wgs84, ["epsg:4326", "EPSG:4979", pyproj.CRS(4326).to_wkt("WKT1_ESRI")]))
    assert not is_wgs84("EPSG:2263")


@pytest.mark.parametrize("crs", ["EPSG:0", "nonsense", "EPSG:5703", "EPSG:4978"])
def test_a_wrong_crs_is_blamed_on_its_key(crs):
    with pytest.raises(ConfigError) as error:
        project_points(np.zeros(2), np.zeros(2), crs)
    assert error.value.key == ("crs",)
