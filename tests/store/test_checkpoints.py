from contextlib import closing
from types import SimpleNamespace

import pytest

from wakeline.store import database as database_module
from wakeline.store import tables
from wakeline.store.database import Database


@pytest.mark.parametrize("size", [100_000, 1_000_000])
def test_the_write_ahead_log_starts_again_and_goes_with_the_last_connection(tmp_path, size):
    path, log = tmp_path / "state.sqlite", tmp_path / "state.sqlite-wal"
    with closing(Database(path, tables.STATE)) as database:
        for number in range(60_000_000 // size):
            with database.transaction():
                database.run("REPLACE INTO state VALUES (1, '', ?)", bytes([number % 10]) * size)
            database.after_commit()
        assert log.stat().st_size < 50_000_000
    assert not log.exists()
    with closing(Database(path, tables.STATE)) as database:
        assert database.run("SELECT arrow FROM state") == [(bytes([9]) * size,)]


@pytest.mark.parametrize("has_a_main_writer", [False, True])
def test_the_log_of_a_file_that_has_calmed_down_is_small(tmp_path, monkeypatch, has_a_main_writer):
    clock, sizes = SimpleNamespace(monotonic=lambda: now), []
    monkeypatch.setattr(database_module, "time", clock)
    now = 0
    with closing(Database(tmp_path / "state.sqlite", tables.STATE)) as database:
        for size, pause, commits in ((1_000_000, 0.01, 30), (50_000, 1, 60)):
            for number in range(commits):
                now += pause
                with database.transaction():
                    database.run("REPLACE INTO state VALUES (1, '', ?)", bytes([number]) * size)
                if has_a_main_writer:
                    database.after_commit()
            sizes.append((tmp_path / "state.sqlite-wal").stat().st_size)
    assert sizes[0] > 8_000_000 > 2_500_000 > sizes[1]
