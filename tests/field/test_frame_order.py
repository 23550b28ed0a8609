"""A frame function's result lines up with the frame that it was given."""

import geopandas
import pandas as pd
import polars as pl
import pytest
import shapely

import wakeline

# Out of time order. Van a goes ten times as fast as van b, and `n` is each row's position.
VANS = pd.DataFrame(
    {
        "n": range(6),
        "id": list("babbaa"),
        "t": pd.to_datetime([120, 60, 0, 60, 0, 120], unit="s", utc=True),
        "lon": [10.002, 10.01, 10.0, 10.001, 10.0, 10.02],
        "lat": 0.0,
    }
)
SPEEDS = [1.855, 18.55, None, 1.855, None, 18.55]
ZONES = geopandas.GeoDataFrame(geometry=[shapely.box(10.005, -1, 10.015, 1)], crs=4326)
INDEXES = {
    "plain": VANS,
    "shuffled": VANS.set_axis([3, 5, 0, 1, 4, 2]),
    "repeated": VANS.set_axis([0, 0, 1, 1, 0, 2]),
    "text": VANS.set_axis(list("zyxwvu")),
    "levels": VANS.set_axis(pd.MultiIndex.from_product([["q", "p"], [2, 0, 1]])),
    "keys": VANS.set_index(["id", "t"]),
    "geopandas": geopandas.GeoDataFrame(
        VANS[["n", "id", "t"]], geometry=geopandas.points_from_xy(VANS.lon, VANS.lat), crs=4326
    ).set_axis([9, 9, 7, 1, 2, 3]),
}
EVERY_ROW = {
    "calculate_motion_statistics": {},
    "calculate_field": {"fields": {"before": "prev(n)"}},
    "calculate_distance": {"with_": ZONES},
    "create_buffers": {"distance": "1 m"},
    "select_fields": {"keep": ["n"]},
    "drop_jumps": {"max_speed": "10 m/s"},
    "delay": {"by": "1 min"},
    "deduplicate": {},
    "filter_by_expression": {"where": "n >= 0"},
    "join_features": {"with_": ZONES, "keep": "all"},
    "detect_incidents": {"open": "n > 3", "emit": "all"},
    "python": {"function": lambda rows: rows.reverse()},
    "find_dwell_locations": {"distance": "1 km", "duration": "1 min", "emit": "points"},
    "find_point_clusters": {"distance": "1 km", "min_points": 2, "emit": "points"},
}


def speeds(column):
    return [None if pd.isna(each) else pytest.approx(each, rel=0.01) for each in column]


@pytest.mark.parametrize("frame", INDEXES.values(), ids=INDEXES)
def test_each_van_gets_its_own_speed(frame):
    result = wakeline.calculate_motion_statistics(frame)
    assert result.index.identical(frame.index) or frame is VANS
    assert speeds(frame.assign(v=result["speed_mps"])["v"]) == SPEEDS
    assert result.groupby("id").size().tolist() == [3, 3]
    assert wakeline.to_geopandas(result)["n"].to_dict() == frame["n"].to_dict()


@pytest.mark.parametrize("tool", EVERY_ROW)
def test_a_tool_that_passes_every_row_keeps_their_order(tool):
    call, frame = getattr(wakeline, tool), INDEXES["shuffled"]
    assert call(frame, **EVERY_ROW[tool])["n"].equals(frame["n"])
    assert call(pl.from_pandas(VANS).lazy(), **EVERY_ROW[tool])["n"].to_list() == [*range(6)]


@pytest.mark.parametrize("labels", [list("zyxwvu"), list("aabcde"), list("abbcde")])
def test_a_rejected_row_gets_no_value_of_another(labels):
    frame = VANS.assign(id=[None, *"abbaa"]).set_axis(labels)
    frame["v"] = wakeline.calculate_motion_statistics(frame, track="id")["speed_mps"]
    assert speeds(frame["v"]) == [None, *SPEEDS[1:]]


def test_an_event_has_the_label_of_the_row_that_it_repeats():
    frame = INDEXES["text"]
    events = wakeline.geofence(frame, ZONES, dwell_after="30 s")
    assert list(events["event"].items()) == [("y", "enter"), ("y", "dwell"), ("u", "exit")]
    gaps = wakeline.detect_gaps(frame, after="45 s")
    assert gaps["n"].tolist() == frame.loc[gaps.index, "n"].tolist()
    assert gaps["event_time"].is_monotonic_increasing
    assert wakeline.geofence(frame.iloc[:1], ZONES).empty


def test_merged_frames_keep_their_labels():
    merged = wakeline.merge([INDEXES["text"], INDEXES["shuffled"].head(2)])
    assert list(merged["n"].items()) == [*zip([*"zyxwvu", 3, 5], [*range(6), 0, 1], strict=True)]


def test_a_level_that_a_tool_changes_is_a_field_too():
    result = wakeline.calculate_field(VANS.set_index("n"), fields={"n": "n + 1"})
    assert result["n"].to_dict() == {n: n + 1 for n in range(6)}


def test_a_summary_has_an_index_of_its_own():
    frame = INDEXES["text"]
    assert wakeline.reconstruct_tracks(frame).index.tolist() == [0, 1]
    assert wakeline.summarize_visits(wakeline.geofence(frame, ZONES)).index.tolist() == [0]
