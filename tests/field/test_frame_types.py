"""A frame's columns come back as they were given, and its odd values convert."""

import pandas as pd
import polars as pl
import pytest

import wakeline

SIMS = [8949020000123456789, None, 8949020000123456788, 1]
VANS = pd.DataFrame(
    {
        "id": "a",
        "t": pd.date_range("2026-01-01", periods=4, freq="min", tz="Europe/Berlin")[::-1],
        "lon": 10.0,
        "lat": 50.0,
        "speed": [9, "N/A", 100, 3],
        "sim": pd.array(SIMS, dtype="Int64"),
        "seats": pd.array([2, None, 3, 4], dtype="Int8"),
        "kind": pd.Categorical(list("xyxy")),
        "serial": pd.Series([2**63 + 5, 1, 2, 3], dtype="uint64"),
        "odd": [1, "01067", None, True],
        "stops": [[1], [2, 3], None, ["a"]],
    }
)


def test_columns_that_pass_through_are_as_they_were():
    pd.testing.assert_frame_equal(wakeline.calculate_motion_statistics(VANS)[VANS.columns], VANS)
    vans = pl.from_pandas(VANS.drop(columns=["speed", "odd", "stops"]))
    assert wakeline.calculate_motion_statistics(vans)[vans.columns].schema == vans.schema


def test_long_ids_keep_their_digits_in_new_columns_and_merges():
    copied = wakeline.calculate_field(VANS, fields={"copy": "sim", "speed": "speed"})
    assert copied["copy"].equals(VANS["sim"])
    assert copied["speed"].dtype == float
    merged = wakeline.merge([VANS, VANS])[["sim", "seats"]]
    pd.testing.assert_frame_equal(merged, pd.concat([VANS, VANS])[["sim", "seats"]])


@pytest.mark.parametrize(
    "speeds", [[9, "N/A", 100, 3], [9, "broken", 100, 3], ["9", "N/A", "100", "3"]]
)
def test_numbers_among_words_are_numbers(speeds):
    fast = wakeline.filter_by_expression(VANS.assign(speed=speeds), where="speed > 20")
    assert fast["speed"].tolist() == [speeds[2]]


@pytest.mark.parametrize(
    ("values", "ends"),
    [(["9", "100", "-3", "-20"], ["-20", "100"]), (["b", "a", None, "c"], ["a", "c"])],
)
def test_the_least_and_most_of_text(values, ends):
    found = wakeline.summarize_attributes(VANS.assign(v=values), summarize={"v": ["min", "max"]})
    assert found[["min_v", "max_v"]].iloc[0].tolist() == ends
