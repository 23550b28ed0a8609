import resource
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from tests.formats.encoders.samples import placed, schema_of, write
from wakeline.connectors.file import FileOutput
from wakeline.core.errors import ConfigError, RunError
from wakeline.plugin.output import Delivery

ROWS = pl.DataFrame({"n": [1, 2]})
SCHEMA = schema_of(ROWS)
KILLED_RUN = """
import os, sys, polars as pl
from wakeline.connectors.file import FileOutput
from wakeline.core.schema import Schema
writer = FileOutput(path=sys.argv[1]).writer(Schema({"n": pl.Int64()}))
writer.write(pl.DataFrame({"n": [7]}))
writer.finish()
os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.gpkg"])
@pytest.mark.parametrize("finishes", [False, True])
def test_a_failed_run_leaves_the_previous_file(tmp_path, name, finishes):
    path = write(tmp_path / "new/folder" / name, ROWS)
    before = path.read_bytes()
    writer = FileOutput(path=path).writer(SCHEMA)
    writer.write(ROWS + 5)
    if finishes:
        writer.finish()
    writer.discard()
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["a.csv", "a.geojson", "a.gpkg", "a.shp", "a.shp.zip"])
def test_a_file_that_the_disk_cut_short_is_not_published(tmp_path, name):
    rows = placed({"note": ["x" * 200] * 10_000})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(RunError, match="path: Cannot write"):
            write(tmp_path / name, rows, batch=rows.height)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_the_next_run_clears_up_after_a_killed_one(tmp_path):
    path = write(tmp_path / "a.csv", ROWS)
    assert subprocess.run([sys.executable, "-c", KILLED_RUN, path]).returncode == -9
    assert path.read_text() == "n\n1\n2\n"
    assert len(list(tmp_path.iterdir())) == 2
    write(path, ROWS)
    assert list(tmp_path.iterdir()) == [path]


def test_a_shapefile_never_has_parts_of_two_runs(tmp_path, monkeypatch):
    def parts():
        return {file.name: file.read_bytes() for file in tmp_path.glob("a.*")}

    def replace(file, target):
        seen.append(parts())
        if len(seen) == failing:
            raise PermissionError(13, "In use")
        return move(file, target)

    path = write(tmp_path / "a.shp", placed({"old": [1, 2]}))
    (tmp_path / "a.qix").write_text("an index")
    old, move = parts(), Path.replace
    monkeypatch.setattr(Path, "replace", replace)
    for failing in (1, 4, 8, 11):  # noqa: B007
        seen = []
        with pytest.raises(RunError, match="In use"):
            write(path, placed({"new": [3]}))
        assert parts() == old
        assert all(each == old for each in seen if "a.shp" in each)
    seen, failing = [], None
    write(path, placed({"new": [3]}))
    # Each is what a kill would have left.
    assert [each for each in seen if "a.shp" in each] == [old]
    assert parts().keys() == old.keys() - {"a.qix"}
    assert b"new" in parts()["a.dbf"]


def test_a_run_leaves_another_that_still_writes_alone(tmp_path):
    slow = FileOutput(path=tmp_path / "a.csv").writer(SCHEMA)
    slow.write(ROWS + 5)
    write(tmp_path / "a.csv", ROWS)
    slow.finish()
    slow.publish()
    assert (tmp_path / "a.csv").read_text() == "n\n6\n7\n"


def test_links_and_permissions_stay(tmp_path):
    real, link = write(tmp_path / "real.csv", ROWS), tmp_path / "link.csv"
    real.chmod(0o600)
    link.symlink_to(real)
    write(link, ROWS.head(1))
    assert (link.is_symlink(), real.read_text()) == (True, "n\n1\n")
    assert real.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("opening", ["writer", "appender"])
@pytest.mark.parametrize(("name", "told"), [("file/a.csv", "is a file"), ("b.csv", "directory")])
def test_a_place_that_cannot_be_written(tmp_path, opening, name, told):
    (tmp_path / "file").touch()
    (tmp_path / "b.csv").mkdir()
    delivery = [Delivery("one", tmp_path / "state")] if opening == "appender" else []
    with pytest.raises(RunError, match=f"path: Cannot write .*{told}"):
        getattr(FileOutput(path=tmp_path / name), opening)(SCHEMA, *delivery)


@pytest.mark.parametrize(
    ("path", "live", "told"),
    [
        ("a.xlsx", False, "End the name with one of: .csv"),
        ("a.shp", False, "needs geometry"),
        ("a.geojson", False, "needs geometry"),
        ("a.parquet", True, "Parquet cannot be appended to"),
        ("s3://bucket/a.csv", True, "an object store cannot be appended to"),
        ("s3://a.csv", False, "does not name a bucket and a file"),
        ("https://127.0.0.1/a.csv", False, "cannot be written to https://"),
    ],
)
def test_what_cannot_work_is_refused_beforehand(path, live, told):
    with pytest.raises(ConfigError, match=told) as raised:
        FileOutput(path=path).check(SCHEMA, live=live)
    assert raised.value.key == ("path",)
