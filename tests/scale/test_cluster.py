"""On two Dask workers a run gives what it gives on one machine."""

import json
import os
import pickle
import signal
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import wakeline
from tests.outputs.test_digest import inbox  # noqa: F401
from tests.scale.support import ACROSS_TRACKS, BY_TRACK, KEYS, assert_same, fleet, run
from tests.schedules.support import Folder
from tests.servers import BUCKET, closed_port
from tests.support import unavailable
from tests.tools.test_segment_tracks import BACK_AT_WORK, holiday, hours_on
from wakeline.connectors.object_store import Bucket, StorageOptions
from wakeline.core.errors import ConfigError, RunError
from wakeline.core.location import Location
from wakeline.engine.cluster import workers
from wakeline.engine.sorting import SortedRun
from wakeline.formats.decoders import parquet
from wakeline.plugin.testing.tools import VANS, as_sent, column, van

SOURCE = {"path": "vans.parquet", **KEYS}


@pytest.fixture(scope="module")
def cluster():
    try:
        from distributed import LocalCluster
    except ImportError:
        unavailable("Dask is not installed")
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **local) as started:
        yield started


@pytest.fixture(autouse=True)
def vans(tmp_path, monkeypatch):
    monkeypatch.setenv("WAKELINE_BUFFER_MB", "0.3")
    rows = fleet(1).sample(fraction=1, shuffle=True, seed=1)
    rows = rows.with_columns(id=pl.when(pl.int_range(pl.len()) % 250 > 0).then("id"))
    rows.write_parquet(tmp_path / "vans.parquet", row_group_size=50)


def on(cluster, folder, steps, source=SOURCE):
    return run(folder, source, steps, "cluster", cluster=cluster.scheduler_address)


def test_every_tool_by_track_and_no_row_but_the_rejected_reaches_the_client(
    cluster, tmp_path, monkeypatch, capsys
):
    expected, seen, read = run(tmp_path, SOURCE, BY_TRACK), [], SortedRun.read
    monkeypatch.setattr(parquet, "to_records", lambda *_: pytest.fail("The client read rows."))
    monkeypatch.setattr(SortedRun, "read", lambda *each: seen.append(read(*each)) or seen[-1])
    assert_same(on(cluster, tmp_path, BY_TRACK), expected)
    assert sum(map(len, seen)) == expected[0].rejected == 3
    assert "one worker" not in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.partial"))


def test_workers_work_out_the_results_that_a_step_looks_at(cluster, tmp_path, monkeypatch):
    steps = {
        "depots": {"tool": "find_point_clusters", "distance": "100 m", "emit": "hulls"},
        "at_depots": {"tool": "aggregate_points", "with": "depots", "prefix": "van_"},
    }
    expected = run(tmp_path, SOURCE, steps)
    monkeypatch.setattr(parquet, "to_records", lambda *_: pytest.fail("The client read rows."))
    assert_same(on(cluster, tmp_path, steps), expected)
    assert expected[1]["at_depots"].height == 3


@pytest.mark.parametrize("names", [["near"], ["first_of_job"], ["renamed", "job_gaps"]], ids=str)
def test_steps_that_need_all_tracks_run_on_one_worker(names, cluster, tmp_path, capsys):
    steps = {name: ACROSS_TRACKS[name] for name in names}
    assert_same(on(cluster, tmp_path, steps), run(tmp_path, SOURCE, steps))
    assert f"'{names[-1]}' needs the rows of all tracks" in capsys.readouterr().err


@pytest.mark.parametrize("store", ["s3", "azure"])
def test_workers_read_and_write_objects(store, cluster, request, tmp_path, monkeypatch):
    storage, root = request.getfixturevalue(store), f"{store[:2]}://{BUCKET}/cluster"
    bucket = Bucket(Location(f"{root}/a"), StorageOptions(**storage), 30_000_000)
    rows = pl.read_parquet(tmp_path / "vans.parquet")
    for number, part in enumerate(rows.iter_slices(200)):
        part.write_parquet(tmp_path / "part.parquet", row_group_size=50)
        bucket.upload(tmp_path / "part.parquet", f"cluster/in/{number}.parquet")
    rows.write_csv(tmp_path / "vans.csv")
    bucket.upload(tmp_path / "vans.csv", "cluster/in/all.csv")
    steps = {name: BY_TRACK[name] for name in ("gaps", "stops")}
    expected = run(tmp_path, SOURCE, steps)
    stored = {"type": "file", "storage": storage}

    for number, pattern in enumerate(("*.parquet", "all.csv")):
        paths = {name: f"{root}/out {number}/{name}.parquet" for name in steps}
        analytic = {
            "sources": {"vans": {**stored, "path": f"{root}/in/{pattern}", **KEYS}},
            "steps": {name: {"from": "vans", **each} for name, each in steps.items()},
            "outputs": {
                f"to_{n}": {**stored, "from": n, "path": each} for n, each in paths.items()
            },
        }
        with monkeypatch.context() as patch:
            patch.setattr(Bucket, "upload", lambda *_: pytest.fail("The client wrote rows."))
            counts = wakeline.run(analytic, state=tmp_path, cluster=cluster.scheduler_address)
        assert (counts.read, counts.rejected) == (expected[0].read, expected[0].rejected)
        for name, path in paths.items():
            back = run(tmp_path, {"path": path, "storage": storage}, name=f"{name} {number}")
            assert_frame_equal(back[1]["vans"], expected[1][name], check_dtypes=False)

    secret = next(key for key in ("secret_access_key", "account_key") if key in storage)
    analytic["outputs"]["to_gaps"]["storage"] = storage | {secret: "d3Jvbmcga2V5"}
    with pytest.raises(RunError, match="to_gaps") as refused:
        wakeline.run(analytic, state=tmp_path, cluster=cluster.scheduler_address)
    assert "d3Jvbmcga2V5" not in str(refused.value)


def test_a_table_with_no_tracks_keeps_its_order_and_gets_its_types(cluster, tmp_path):
    (tmp_path / "a.csv").write_text(
        "\n".join(["n,v", *(f"{-n},{n}" for n in range(3_000)), "1,.5\n"])
    )
    source = {"path": "a.csv"}
    assert_same(on(cluster, tmp_path, {}, source), run(tmp_path, source))


def test_the_client_writes_what_is_no_file(cluster, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs = {"shown": {"type": "stdout"}, "kept": {"type": "file", "path": "out.jsonl"}}
    analytic = {"sources": {"vans": {"type": "file", **SOURCE}}, "outputs": outputs}
    wakeline.run(analytic, cluster=cluster.scheduler_address)
    shown = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert len(shown) == 597
    assert shown == list(map(json.loads, Path("out.jsonl").read_text().splitlines()))


def test_a_failure_on_a_worker_names_its_step_and_leaves_the_outputs(cluster, tmp_path):
    def fail(rows):
        return rows.drop("v") if rows.height else rows

    (tmp_path / "cluster").mkdir()
    (tmp_path / "cluster/own.parquet").write_text("old")
    with pytest.raises(RunError, match=r"steps\.own\.function: It returned"):
        on(cluster, tmp_path, {"own": {"tool": "python", "function": fail}})
    assert (tmp_path / "cluster/own.parquet").read_text() == "old"
    assert not list(tmp_path.rglob("*.partial"))


def test_workers_get_no_variable_that_the_analytic_does_not_use(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("UNUSED", "an unrelated secret")
    sent, spread = [], workers.Workers.spread
    monkeypatch.setattr(
        workers.Workers, "spread", lambda own, jobs: sent.extend(jobs) or spread(own, jobs)
    )
    on(cluster, tmp_path, {"high": BY_TRACK["high"]})
    assert sent
    assert b"unrelated" not in pickle.dumps(sent)


def test_a_worker_with_another_version_is_named(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(workers.Workers, "_ask_one", lambda *_: "2.7.18")
    with pytest.raises(RunError, match=r"The worker '\d' at tcp://\S+ has Python 2\.7\.18"):
        on(cluster, tmp_path, {})


def test_a_folder_that_workers_do_not_see_is_refused(cluster, tmp_path, monkeypatch):
    blind_to = workers.Workers.blind_to
    monkeypatch.setattr(workers.Workers, "blind_to", lambda own, path: blind_to(own, path / "no"))
    with pytest.raises(RunError, match=r"(?s)does not see the folder.*WAKELINE_SCRATCH"):
        on(cluster, tmp_path, {})


def test_a_scheduler_that_is_not_there(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "CONNECT_S", 0.2)
    with closed_port() as port, pytest.raises(RunError, match="No Dask scheduler answers at"):
        run(tmp_path, SOURCE, cluster=f"tcp://127.0.0.1:{port}")
    with pytest.raises(ConfigError, match="not a scheduler's address"):
        run(tmp_path, SOURCE, cluster="")


def test_a_worker_that_is_killed_costs_nothing(cluster, tmp_path):
    client, mark = os.getpid(), tmp_path / "killed"

    def die_once(rows):
        if rows.height and os.getpid() != client and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return rows

    steps = {name: BY_TRACK[name] for name in ("gaps", "trips")}
    steps["own"] = {"tool": "python", "from": "gaps", "function": die_once}
    assert_same(on(cluster, tmp_path, steps), run(tmp_path, SOURCE, steps))
    assert mark.exists()


def test_outputs_that_are_owed_different_parts_of_a_period(cluster, tmp_path):
    folder, rows = Folder(tmp_path), as_sent([van(n * 600, v=n) for n in range(12)])
    outputs = {
        "kept": {"type": "layer", "name": "kept", "write": "append"},
        "report": {"type": "file", "path": "../out.jsonl"},
    }
    source = {"type": "inline", "rows": rows, "period": "1 h", **VANS}
    folder.write(sources={"rows": source}, outputs=outputs)
    for seconds in (3600, 5400):
        folder.run(seconds, cluster=cluster.scheduler_address)
    assert column(folder.rows(), "v") == list(range(3, 9))
    assert folder.layer("kept")["v"].to_list() == list(range(9))


@pytest.mark.parametrize("others", [{}, {"raw": "vans"}], ids=["alone", "beside a branch"])
def test_a_day_is_mailed_and_redone_with_its_own_file(cluster, tmp_path, inbox, others):  # noqa: F811
    analytic = holiday(tmp_path, 16, others)
    mail = {"type": "notify", "to": inbox.url, "digest": True, "attach": "to_days", "from": "days"}
    analytic["outputs"]["mail"] = mail
    options = {"cluster": cluster.scheduler_address}
    assert hours_on(19, analytic, tmp_path, **options)[0] == [("stop", 24)]
    with (tmp_path / "vans.csv").open("a") as file:
        late = pl.read_csv(file.name).head(1).with_columns(t=pl.lit("2026-01-19T12:00:00Z"))
        late.with_columns(id=pl.lit("b")).write_csv(file, include_header=False)
    assert [e for e in hours_on(20, analytic, tmp_path, **options)[0] if e != ("gap", 24)] == (
        BACK_AT_WORK
    )
    files = [pl.read_parquet(page.files["days.parquet"]) for page in inbox.take()]
    assert [(set(each["day"]), set(each["id"])) for each in files] == [
        ({"2026-01-19"}, {"a"}),
        ({"2026-01-19"}, {"a", "b"}),
        ({"2026-01-20"}, {"a", "b"}),
    ]
