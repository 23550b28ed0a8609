import h3
import numpy as np
import polars as pl
import pytest
import shapely
from sklearn.cluster import DBSCAN

import wakeline
from tests.batch_tools.making import CENTRES, PLACE, all_distances, at, points, shapes_of

CITY = CENTRES[0]


def crowd(seed, centre, count=500, spread=300):
    random = np.random.default_rng(seed)
    blobs = random.uniform(-spread, spread, (2, 6))[:, random.integers(6, size=count)]
    east, north = blobs + random.normal(size=(2, count)) * random.choice([8, 80], count)
    times = [at(each) for each in random.integers(40, size=count) * 60]
    return points(centre, east, north, t=times, w=random.uniform(0, 5, count))


@pytest.mark.parametrize("cells", [{"square": "40 m"}, {"h3": 11}, {}], ids=str)
@pytest.mark.parametrize("centre", CENTRES)
def test_density_is_the_plain_sum_and_loses_no_weight(centre, cells):
    rows = crowd(1, centre, 150)
    found = wakeline.calculate_density(rows, radius="200 m", weight="w", **cells, **PLACE)
    density = found["density_per_km2"].to_numpy()
    assert density @ found["area_km2"].to_numpy() == pytest.approx(rows["w"].sum(), rel=1e-12)
    if "h3" in cells:
        lat, lon = np.array([h3.cell_to_latlng(cell) for cell in found["cell"]]).T
    else:
        lon, lat = shapely.get_coordinates(shapely.centroid(shapes_of(found))).T
    shares = all_distances(lon, lat, rows["lon"], rows["lat"]) / 200
    expected = np.maximum(1 - shares**2, 0) ** 2 @ rows["w"].to_numpy() * 3 / (np.pi * 0.2**2)
    assert density == pytest.approx(expected, rel=0.015, abs=1e-6)


def test_density_in_steps_of_time():
    rows = crowd(2, CITY)
    found = wakeline.calculate_density(rows, h3=10, every="20 min", time="t", **PLACE)
    later = wakeline.calculate_density(rows.filter(pl.col("t") >= at(1200)), h3=10, **PLACE)
    assert found.filter(start_time=at(1200)).select(later.columns).equals(later)


def uniform(seed, count, reach=2000):
    return points(CITY, *np.random.default_rng(seed).uniform(-reach, reach, (2, count)))


def hot_spots(rows, with_=None, **settings):
    return wakeline.find_hot_spots(rows, with_, **{"square": "200 m", **settings}, **PLACE)


@pytest.mark.parametrize("count", [400, 20_000])
def test_chance_makes_no_hot_spot_even_beside_a_stray_position(count):
    rows = uniform(4, count).vstack(pl.DataFrame({"lon": [-60.0], "lat": [3.0]}))
    found = hot_spots(rows)
    assert found["gi_bin"].max() == 0
    assert 350 < found.height < 470
    assert found["count"].sum() == count + 1


def test_a_crowd_is_hot_and_corrections_are_stricter():
    rows = uniform(5, 4000).vstack(uniform(6, 150, 250))
    found = {way: hot_spots(rows, correction=way) for way in ("none", "fdr", "bonferroni")}
    counts = [(each["gi_bin"] != 0).sum() for each in found.values()]
    assert counts[0] > counts[1] > counts[2] > 0
    hot = shapes_of(found["fdr"].filter(gi_bin=3))
    assert shapely.union_all(hot).contains(shapely.Point(CITY))


@pytest.mark.parametrize("cells", [{"h3": 9, "square": None}, {}], ids=["h3", "squares"])
def test_polygons_set_the_study_area(cells):
    area = shapely.Point(CITY).buffer(0.03).difference(shapely.box(10, 50, 11, 51))
    found = hot_spots(uniform(7, 300, 500), pl.DataFrame({"shape": [area.wkt]}), **cells)
    every = wakeline.aggregate_points(uniform(8, 30_000, 4000), **{"square": "200 m", **cells})
    is_inside = area.contains(shapely.centroid(shapes_of(every)))
    assert found["cell"].to_list() == every["cell"].filter(is_inside).to_list()


def test_hot_spots_by_weight_and_step():
    rows = crowd(3, CITY)
    found = hot_spots(rows, square="50 m", weight="w", every="20 min", time="t")
    later = hot_spots(rows.filter(pl.col("t") >= at(1200)), square="50 m", weight="w")
    assert found.filter(start_time=at(1200)).select(later.columns).equals(later)
    assert found["sum_w"].sum() == pytest.approx(rows["w"].sum())


def test_one_cell_has_no_score():
    assert hot_spots(uniform(1, 1)).select("count", "z_score", "gi_bin").rows() == [(1, None, 0)]


@pytest.mark.parametrize(
    ("tool", "settings", "message"),
    [
        ("find_hot_spots", {"h3": 8, "distance": "100 m"}, "from one cell to the next"),
        ("calculate_density", {"square": "1 m", "radius": "50 km"}, "at least 1,000 m across"),
        ("calculate_density", {"radius": "1 km", "weight": "name"}, "text, not a number"),
        ("find_point_clusters", {"distance": "0 m"}, "millimetre"),
        ("find_point_clusters", {"distance": "5 m", "summarize": {"lon": "min"}}, "emit"),
    ],
)
def test_mistakes(tool, settings, message):
    rows = uniform(1, 3000, 50_000).with_columns(name=pl.lit("a"))
    with pytest.raises(wakeline.ConfigError, match=message):
        getattr(wakeline, tool)(rows, **settings, **PLACE)


@pytest.mark.parametrize("minutes", [None, 0, 5])
@pytest.mark.parametrize("centre", CENTRES)
def test_clusters_are_those_of_scikit_learn(centre, minutes):
    rows, within = crowd(5, centre), {} if minutes is None else {"within_time": f"{minutes} min"}
    settings = {"distance": "25 m", "min_points": 3, "time": "t", **within, **PLACE}
    found = wakeline.find_point_clusters(rows, **settings)
    assert found.drop("cluster_id").equals(rows)

    distances = all_distances(rows["lon"], rows["lat"], rows["lon"], rows["lat"])
    if within:
        times = rows["t"].dt.epoch("s").to_numpy()
        distances[np.abs(times[:, None] - times) > minutes * 60] = 1e9
    peer = DBSCAN(eps=25, min_samples=3, metric="precomputed").fit(distances)
    cores, ours = peer.core_sample_indices_, found["cluster_id"].fill_null(0).to_numpy()
    nearest = peer.labels_[cores[distances[:, cores].argmin(axis=1)]]
    theirs = np.where(peer.labels_ < 0, -1, nearest)
    assert len(set(zip(ours, theirs, strict=True))) == len(set(ours)) == len(set(theirs)) > 5
    assert (np.diff(np.bincount(ours)[1:]) <= 0).all()
    backwards = wakeline.find_point_clusters(rows.reverse(), **settings)
    assert backwards.reverse().equals(found)


def test_clusters_far_apart_in_place_and_time_are_as_if_alone():
    crowds = [crowd(5, centre) for centre in CENTRES]
    crowds[0] = crowds[0].with_columns(pl.col("t").dt.offset_by("-20y"))
    settings = {"distance": "25 m", "min_points": 3, "time": "t", "within_time": "1 s", **PLACE}

    def sizes(rows):
        found = wakeline.find_point_clusters(rows, **settings)["cluster_id"]
        return found.drop_nulls().unique_counts().to_list()

    alone = [size for each in crowds for size in sizes(each)]
    assert sorted(sizes(pl.concat(crowds))) == sorted(alone) != []


def test_two_dense_crowds_just_too_far_apart():
    random = np.random.default_rng(1)
    east = random.uniform(0, 2, 200_000) + np.repeat([0, 55], [120_000, 80_000])
    rows = points(CITY, east, random.uniform(0, 2, len(east)))
    found = wakeline.find_point_clusters(rows, distance="50 m", emit="centres", **PLACE)
    assert found.select("cluster_id", "count").rows() == [(1, 120_000), (2, 80_000)]


def test_the_hull_of_a_cluster_on_the_antimeridian():
    rows = points(CENTRES[1], [-20, 20, 20, -20, 900], [-20, -20, 20, 20, 0], v=[1, 2, 3, 4, 5])
    rows = rows.with_columns(t=pl.Series([at(n) for n in range(5)]))
    settings = {"min_points": 4, "within_time": "1 h", "summarize": {"v": "sum"}, "time": "t"}
    found = wakeline.find_point_clusters(rows, distance="60 m", emit="hulls", **settings, **PLACE)
    assert found.drop("geometry").rows() == [(1, at(0), at(3), 4, 10)]
    hull = shapely.from_wkt(found["geometry"].item())
    assert (len(hull.geoms), hull.area) == (2, pytest.approx(1.36e-7, rel=0.01))
