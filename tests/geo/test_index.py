from typing import get_args

import numpy as np
import pyogrio.raw
import pytest
import shapely

from tests.geo.figures import PLACES, any_figure, as_list, edges_of, scatter, shapes_of, star
from tests.support import shared
from wakeline.geo.index import FenceIndex, Relation
from wakeline.geo.prepare import position_columns
from wakeline.geo.shapes import Shapes

METRE = 1e-5


def awkward_points(rng, geometries, count=4000):
    """Vertices, points on edges, their neighbouring floats, and points in and around each box."""
    edges = np.concatenate([edges_of(each) for each in geometries])
    edges = edges[rng.integers(len(edges), size=count)]
    start, end = edges[:, :2], edges[:, 2:]
    on = np.concatenate([start, (start + end) / 2, start + rng.random((count, 1)) * (end - start)])
    beside = np.nextafter(on, on + rng.integers(-1, 2, on.shape))
    boxes = shapely.bounds(geometries)[rng.integers(len(geometries), size=3 * count)]
    around = boxes[:, :2] + rng.uniform(-0.1, 1.1, (3 * count, 2)) * (boxes[:, 2:] - boxes[:, :2])
    level = np.column_stack([around[:count, 0], start[:, 1]])
    xy = np.concatenate([on, beside, around, level])
    # GEOS and the index alike multiply differences, which underflow right beside 0.
    return Shapes(*np.where(abs(xy) < 1e-100, 0, xy).T)


def assert_equals_shapely(fences, points):
    fence, row = shapely.STRtree(points.cores()).query(fences.cores(), "intersects")
    expected = sorted(zip(row.tolist(), fence.tolist(), strict=True))
    index = FenceIndex(fences)
    assert expected
    assert as_list(index.relate(points, "intersects")) == expected
    assert as_list(index.relate(points, "within")) == expected
    assert as_list(index.near(points, 0)) == [(*pair, 0) for pair in expected]


@pytest.mark.parametrize("place", PLACES)
def test_points_in_random_figures(place):
    rng = np.random.default_rng(1)
    fences = shapes_of([any_figure(rng, *PLACES[place]) for _ in range(30)])
    assert_equals_shapely(fences, awkward_points(rng, fences.cores(), 1500))


def test_tiny_and_huge_fences_in_one_set():
    rng = np.random.default_rng(2)
    stars = [star(rng, *rng.uniform(-40, 40, 2), 40, 3000) for _ in range(3)]
    for x, y in ((-170, -80), (10, 20), (179, 60)):
        for size in (METRE, 100 * METRE, 0.1):
            centres = zip(*scatter(rng, 60, x, y, 3 * size), strict=True)
            stars += [star(rng, *centre, size) for centre in centres]
    fences = shapes_of(stars)
    assert_equals_shapely(fences, awkward_points(rng, fences.cores()))


@pytest.mark.parametrize("step", [1, 0.1])
def test_points_and_fences_on_one_lattice(step):
    rng = np.random.default_rng(3)
    fences = shapes_of([shapely.Polygon(rng.integers(1, 17, (5, 2)) * step) for _ in range(60)])
    x, y = np.mgrid[0:18:0.25, 0:18:0.25].reshape(2, -1) * step
    assert_equals_shapely(fences, Shapes(x, y))


@pytest.mark.parametrize(
    "name",
    [
        "nyc_taxi_zones/taxi_zones.shp",
        "ne_50m_marine.geojson",
        "ne_110m_countries.geojson",
        "swiss_cantons.geojson",
    ],
)
def test_points_in_real_fences(name):
    meta, _, wkb, _ = pyogrio.raw.read(shared(f"data/fences/{name}"), columns=[])
    fences = Shapes.of(position_columns(shapely.from_wkb(wkb), meta["crs"]).columns)
    known = fences.cores()[np.isfinite(fences.x)]
    assert len(known) == np.count_nonzero(shapely.area(shapely.from_wkb(wkb)) > 0)
    assert_equals_shapely(fences, awkward_points(np.random.default_rng(4), known))


@pytest.mark.parametrize("relation", get_args(Relation))
def test_relations_between_any_shapes(relation):
    rng = np.random.default_rng(5)
    kinds = (
        lambda xy: shapely.Point(xy[0]),
        shapely.LineString,
        shapely.Polygon,
        shapely.MultiPoint,
    )
    figures = [kinds[n % 4](rng.integers(1, 6, (3, 2))) for n in range(120)]
    rows, fences = shapes_of([None, *figures[:80]]), shapes_of([*figures[50:], None])
    test = getattr(shapely, {"within": "covered_by", "contains": "covers"}.get(relation, relation))
    expected = np.argwhere(test(rows.cores()[:, None], fences.cores())).tolist()
    assert expected
    assert as_list(FenceIndex(fences).relate(rows, relation)) == list(map(tuple, expected))


def test_relations_with_a_radius():
    index = FenceIndex(shapes_of([shapely.Point(10, 0)], np.array([1000.0])))
    rows = Shapes(
        np.array([10.001, 10.009, 10.0, 10.1]), np.zeros(4), None, np.array([9, 99, 2e3, 9])
    )
    assert index.relate(rows, "intersects").row.tolist() == [0, 1, 2]
    assert index.relate(rows, "within").row.tolist() == [0]
    assert index.relate(rows, "overlaps").row.tolist() == [1]
    assert index.relate(rows, "contains").row.tolist() == [2]


@pytest.mark.parametrize("fences", [[], [None], [shapely.box(1, 1, 2, 2)]])
@pytest.mark.parametrize("rows", [[], [None], [shapely.box(8, 8, 9, 9)]])
def test_nothing_to_match(fences, rows):
    index, rows = FenceIndex(shapes_of(fences)), shapes_of(rows)
    for relation in get_args(Relation):
        assert as_list(index.relate(rows, relation)) == []
    assert as_list(index.near(rows, 10)) == []
    assert as_list(index.crossings(rows.x, rows.y, rows.y + 1, rows.x)) == []


def test_edits_equal_a_fresh_index():
    rng = np.random.default_rng(6)
    figures, radius = np.full(40, None, dtype=object), np.zeros(40)
    index = FenceIndex(shapes_of([]))
    points, ends = Shapes(*scatter(rng, 150, *PLACES["town"])), scatter(rng, 150, *PLACES["town"])
    for step in range(40):
        numbers = rng.integers(min(step + 2, 40), size=rng.integers(6))
        if step % 3 == 2:
            index.remove(numbers)
            figures[numbers] = None
        else:
            new = [any_figure(rng, *PLACES["town"]) for _ in numbers]
            radii = rng.choice([0.0, 0.0, 90.0 * (step > 20)], len(numbers))
            index.put(numbers, shapes_of(new, radii))
            figures[numbers], radius[numbers] = new, radii
        fresh = FenceIndex(shapes_of(figures, radius))
        for ask in (
            lambda each: each.relate(points, "intersects"),
            lambda each: each.near(points, 200),
            lambda each: each.crossings(points.x, points.y, *ends),
        ):
            assert as_list(ask(index)) == as_list(ask(fresh))
        assert index.without_inside().tolist() == fresh.without_inside().tolist()


def test_a_few_edits_among_many_fences_equal_a_fresh_index():
    rng = np.random.default_rng(7)
    figures = np.array([any_figure(rng, *PLACES["town"]) for _ in range(300)], dtype=object)
    index, points = FenceIndex(shapes_of(figures)), Shapes(*scatter(rng, 60, *PLACES["town"]))
    for number in range(8):
        figures[number] = None if number % 3 == 1 else any_figure(rng, *PLACES["town"])
        index.put([number], shapes_of(figures[[number]]))
        fresh = FenceIndex(shapes_of(figures))
        assert as_list(index.relate(points, "within")) == as_list(fresh.relate(points, "within"))
        assert as_list(index.near(points, 50)) == as_list(fresh.near(points, 50))


def test_points_and_lines_have_no_inside():
    line, point = shapely.LineString([(1, 1), (2, 2)]), shapely.Point(1, 1)
    figures = [line, line, point, point, None, shapely.box(1, 1, 2, 2)]
    index = FenceIndex(shapes_of(figures, np.array([0, 5, 5, 0, 0, 0.0])))
    assert index.without_inside().tolist() == [0, 3]
