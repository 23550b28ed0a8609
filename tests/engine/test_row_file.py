"""Rows that have gone to scratch files, held equal to those in memory."""

import errno
import os
from datetime import date
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

from wakeline.core.frames import rows_at
from wakeline.core.spill import SCRATCH
from wakeline.engine.keyed import row_file, row_store
from wakeline.engine.keyed.row_store import RowStore
from wakeline.plugin.testing.tools import IN_SQUARE, OUTSIDE, SQUARE, Live, column, van, zones

POSITIONS = 60
TEXTS = pl.DataFrame({"v": [f"{n:50}" for n in range(99)]})
VALUES = pl.DataFrame(
    {
        "*": [-0.0, 0.0, float("nan"), None, float("-inf")],
        "^a.*$": pl.Series([-0.0, 1.5, None, float("nan"), 0.0], dtype=pl.Float32),
        "text": ["", None, "é" * 300, "\0", "twelve bytes"],
        "shape": [b"", b"\xff" * 70_000, None, b"\0", b"\xfe"],
        "whole": [-(2**63), 2**63 - 1, 0, None, 7],
        "time": pl.Series([0, None, -1, 2**50, 5]).cast(pl.Datetime("us", "UTC")),
        "day": [date(1, 1, 1), None, None, date(2024, 2, 29), date(1970, 1, 1)],
        "price": [Decimal("-1.25"), None, Decimal(0), Decimal(10**20), Decimal(1)],
        "flag": [True, False, None, True, False],
        "nothing": [None] * 5,
    }
)


@pytest.fixture(autouse=True)
def filing_early(monkeypatch, tmp_path):
    monkeypatch.setenv(SCRATCH, str(tmp_path / "scratch"))
    for name in ("_BYTES_BEFORE_FILING", "_BYTES_WHILE_FILING", "_SLACK_ROWS"):
        monkeypatch.setattr(row_store, name, 0)
    monkeypatch.setattr(row_store, "_LAST_NUMBER", 100)
    monkeypatch.setattr(row_file, "_BYTES_A_FILE", 500)


def churn(values, turns):
    """Gives the store after each turn, once it has shown the last rows put."""
    rng, store = np.random.default_rng(1), RowStore(values.schema, is_seldom_read=True)
    kept, nothing = {}, (None,) * values.width
    for turn in range(turns):
        size = min(10 + turn, POSITIONS)
        store.resize(size)
        positions, chosen = rng.choice(size, 6, replace=False), rng.integers(0, len(values), 6)
        store.put(positions, rows_at(values, chosen))
        store.clear(positions[:1])
        for number, position in enumerate(positions):
            kept[position] = values.row(chosen[number]) if number else nothing
        asked = rng.integers(0, size, 12) if turn % 4 else np.arange(size)
        found = store.get(asked)
        assert found.schema == values.schema
        # As text, since -0.0 equals 0.0.
        assert repr(found.rows()) == repr([kept.get(at, nothing) for at in asked])
        yield store


def test_every_kind_of_value_comes_back_as_it_was():
    *_, store = churn(VALUES, 16)
    assert store._file.bytes_in_use


def test_the_files_stay_near_the_size_of_the_rows_in_use():
    for store in churn(TEXTS, 150):
        files = store._file._files if store._file else []
        assert sum(os.fstat(each.fileno()).st_size for each in files) < 3 * 52 * POSITIONS
    assert files
    del store
    assert all(each.closed for each in files)


def test_rows_with_lists_stay_in_memory():
    *_, store = churn(pl.DataFrame({"v": [[-0.0], [], None]}), 5)
    assert not store._file


def test_a_full_disk_loses_no_row(monkeypatch, caplog):
    def write_some(file, data, at, write=os.pwrite, room=iter(range(40))):  # noqa: B008
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, data[:70], at)

    monkeypatch.setattr(os, "pwrite", write_some)
    assert max(store._file.bytes_in_use for store in churn(TEXTS, 30) if store._file)
    assert caplog.text.count("No space left") == 1


def test_a_new_fence_finds_a_track_with_its_whole_row():
    steps = {"visits": {"tool": "geofence", "with": "zones"}}
    far = {"name": "far", "shape": "POLYGON ((100 0, 101 0, 101 1, 100 0))"}
    live = Live(steps, {"zones": zones(far)})
    for t in range(4):
        live.at(t).send(van(t, OUTSIDE if t == 2 else IN_SQUARE, id=f"van {t}", v=t))
    live.edit(steps, {"zones": zones(far, {"name": "a", "shape": SQUARE})}).at(5)
    assert column(live.take(), "id", "v") == [("van 0", 0), ("van 1", 1), ("van 3", 3)]
