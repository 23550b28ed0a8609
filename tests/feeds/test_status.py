import httpx

from tests.cli.test_commands import LOG, started, write
from tests.servers import free_port
from tests.support import eventually


def test_the_cause_of_a_feed_that_is_down_shows_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("WAKELINE_TOKEN", "a-token-for-tests")
    monkeypatch.setenv("KEY", "hunter2")
    feed = {"type": "poll", "url": f"http://127.0.0.1:{free_port()}/${{KEY}}", "every": "1 s"}
    write(tmp_path / "job.yaml", feeds={"vans": feed}, outputs=LOG)
    with started("run", tmp_path / "job.yaml", "--port", "0") as process:
        said = next(line for line in process.stderr if line.startswith("Listening on"))
        url = f"{said.split()[2].rstrip('.')}/api/status?token=a-token-for-tests"
        eventually(lambda: httpx.get(url).json()["feeds"]["vans"]["failures"])
        status = httpx.get(url).text
    assert "${KEY}" in status
    assert "hunter2" not in status
