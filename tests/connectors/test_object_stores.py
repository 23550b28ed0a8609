"""Against Ceph's S3 gateway and Azurite, always by a loopback endpoint."""

import base64
import os
import sys
import traceback

import numpy as np
import polars as pl
import pytest

from tests.connectors.rolling import files, killed_at_each_step, rows_at, run
from tests.formats.encoders.samples import placed, schema_of, write
from tests.servers import BUCKET, azure_signature, closed_port
from wakeline.connectors.file import FileOutput, FileSource
from wakeline.connectors.file.rolling import PeriodSpool
from wakeline.connectors.object_store import Bucket
from wakeline.core.columns import X
from wakeline.core.errors import ConfigError, RunError

ROWS = pl.DataFrame({"n": [1, 2], "name": ["a", "é"]})
WRONG = base64.b64encode(b"wrong-secret").decode()


@pytest.fixture(autouse=True)
def no_cloud_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_"))]:
        monkeypatch.delenv(name)


@pytest.fixture(params=["s3", "azure"])
def store(request):
    """The bucket's address, and its options."""
    return f"{request.param[:2]}://{BUCKET}", request.getfixturevalue(request.param)


def load(path, storage=None):
    return FileSource(path=path, storage=storage).load(set()).rows


def without_keys(storage):
    return {name: storage[name] for name in ("endpoint", "account") if name in storage}


@pytest.mark.parametrize("name", ["a.csv", "a b+é%20#.parquet", "a.shp"])
def test_what_is_written_is_read_back(store, name):
    root, storage = store
    path = write(f"{root}/both/{name}", placed(ROWS), storage=storage)
    assert load(path, storage).select("n", "name", X).rows() == [(1, "a", 1), (2, "é", 2)]


def test_a_shapefile_that_is_half_replaced_does_not_open(store, monkeypatch):
    def upload(bucket, file, key):
        if key.endswith(".shx"):
            raise RunError("The store went away.")
        send(bucket, file, key)

    root, storage = store
    path, send = write(f"{root}/half/a.shp", placed(ROWS), storage=storage), Bucket.upload
    monkeypatch.setattr(Bucket, "upload", upload)
    with pytest.raises(RunError, match="went away"):
        write(path, placed(ROWS.reverse()), storage=storage)
    with pytest.raises((ConfigError, RunError), match=r"a\.shp"):
        load(path, storage)


def test_a_file_of_several_parts(store):
    root, storage = store
    rows = pl.DataFrame({"v": np.random.default_rng(0).random(1_500_000)})
    path = write(f"{root}/large.parquet", rows, batch=rows.height, storage=storage)
    assert load(path, storage)["v"].equals(rows["v"])


def test_globs(store):
    root, storage = store
    for name in ("b.csv", "a.csv", ".a.csv", "deep/c.csv", "z.shp"):
        write(f"{root}/glob/{name}", placed(ROWS), storage=storage)

    def names(pattern):
        source = FileSource(path=f"{root}/{pattern}", storage=storage)
        return [part.name for part in source.records()]

    assert names("glob/*") == ["a.csv", "b.csv", "z.shp"]
    assert names("gl*/**/?.csv") == ["a.csv", "b.csv", "c.csv"]
    with pytest.raises(ConfigError, match="No file matches"):
        names("glob/*.json")


def test_a_failed_run_leaves_the_previous_object(store):
    root, storage = store
    path = write(f"{root}/kept.csv", ROWS, storage=storage)
    writer = FileOutput(path=path, storage=storage).writer(schema_of(ROWS))
    writer.write(ROWS.head(1))
    writer.finish()
    writer.discard()
    assert load(path, storage).height == 2


def test_a_missing_file_or_bucket(store):
    root, storage = store
    with pytest.raises(ConfigError, match=f"path: There is no file '{root}/none.csv'"):
        load(f"{root}/none.csv", storage)
    with pytest.raises(ConfigError, match="no bucket or container"):
        write(f"{root}-none/a.csv", ROWS, storage=storage)
    with pytest.raises(ConfigError, match="no bucket or container"):
        load(f"{root}-none/*.csv", storage)


def test_a_wrong_key_is_named_but_not_shown(store):
    root, storage = store
    wrong = {**storage, "secret_access_key": WRONG, "account_key": WRONG}
    with pytest.raises(RunError, match=r"denied.*\n.*under 'storage'") as raised:
        load(f"{root}/a.csv", wrong)
    assert WRONG not in "".join(traceback.format_exception(raised.value))


def test_with_no_key_a_private_file_says_what_to_set(store):
    root, storage = store
    path = write(f"{root}/private.csv", ROWS, storage=storage)
    with pytest.raises(RunError, match=r"denied.*\n.*Under 'storage', set"):
        load(path, without_keys(storage))
    with pytest.raises(ConfigError, match="needs credentials"):
        write(path, ROWS, storage=without_keys(storage))


@pytest.mark.parametrize("scheme", ["s3", "az"])
def test_with_no_key_requests_are_unsigned(serve, monkeypatch, scheme):
    headers = {"Last-Modified": "Thu, 15 Jan 2026 12:00:00 GMT", "ETag": '"1"'}
    url, requests = serve(lambda request: (200, headers, b"n,name\n1,a\n"))
    # Were the driver to look for credentials, it would ask this server and no other.
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", url)
    monkeypatch.setenv("AZURE_MSI_ENDPOINT", url)
    assert load(f"{scheme}://open/a.csv", {"endpoint": url, "account": "any"}).height == 1
    [request] = requests
    assert request.path == "/open/a.csv"
    assert "authorization" not in map(str.lower, request.headers)


def test_s3_variables_serve_unless_options_are_set(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3["endpoint"])
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3["access_key_id"])
    with pytest.raises(ConfigError, match="needs both"):
        load(f"s3://{BUCKET}/variables.csv")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3["secret_access_key"])
    path = write(f"s3://{BUCKET}/variables.csv", ROWS)
    with closed_port() as port:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("AWS_SESSION_TOKEN", "of-another-key")
        assert load(path, s3).height == 2


def test_azure_variables_and_signatures(azure, monkeypatch):
    text = "AccountName={account};AccountKey={account_key};BlobEndpoint={endpoint};"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text.format(**azure))
    path = write(f"az://{BUCKET}/variables.csv", ROWS)
    assert load(path, {**without_keys(azure), "sas_token": azure_signature(azure)}).height == 2
    forged = azure_signature({**azure, "account_key": WRONG})
    with pytest.raises(RunError, match="denied") as raised:
        load(path, {**without_keys(azure), "sas_token": forged})
    assert "sig=" not in "".join(traceback.format_exception(raised.value))


def test_a_store_that_is_down():
    keys = {"access_key_id": "a", "secret_access_key": "b"}
    with closed_port() as port, pytest.raises(RunError, match="cannot be reached"):
        load("s3://b/a.csv", {"endpoint": f"http://127.0.0.1:{port}", **keys})


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with closed_port() as port, pytest.raises(ConfigError, match="Wakeline with its 'cloud' extra"):
        load("s3://b/a.csv", {"endpoint": f"http://127.0.0.1:{port}"})


def test_rolled_files_hold_each_row_once_after_a_kill_at_any_step(store, tmp_path):
    root, storage = store

    def attempt(n):
        run(f"{root}/rolled{n}/a.gpkg", tmp_path / str(n), rows_at(0, 60), storage=storage)

    for n in killed_at_each_step(attempt, [(PeriodSpool, "claim"), (Bucket, "create")]):
        found = files(f"{root}/rolled{n}/*", storage=storage)
        assert found == {"a_20260115T120000Z.gpkg": [0], "a_20260115T130000Z.gpkg": [60]}


def test_no_rolled_object_is_overwritten(store, tmp_path):
    root, storage = store
    for n in (1, 2):
        run(f"{root}/again/a.shp", tmp_path / str(n), rows_at(n), storage=storage)
    found = files(f"{root}/again/*", storage=storage)
    assert found == {"a_20260115T120000Z.shp": [1], "a_20260115T120000Z_2.shp": [2]}


def test_the_store_itself_refuses_a_key_that_is_taken(store, tmp_path):
    root, storage = store
    output = FileOutput(path=f"{root}/taken.csv", storage=storage)
    bucket = Bucket(output.path, output.storage, 60_000_000)
    file = write(tmp_path / "a.csv", ROWS)
    assert [bucket.create(file, bucket.key) for _ in range(2)] == [True, False]


def test_rolled_rows_wait_for_a_bucket(store, tmp_path):
    root, storage = store
    with pytest.raises(RunError, match="no bucket"):
        run(f"{root}-missing/late/a.csv", tmp_path, rows_at(1), storage=storage)
