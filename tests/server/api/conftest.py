from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from tests.brokers import kafka, mosquitto, start_mosquitto  # noqa: F401
from tests.servers import postgis  # noqa: F401
from tests.serving import served

# The server's own, which no item that comes through the API may get at.
AMBIENT = {
    "SERVERS_OWN": "ambient-canary",
    "AWS_ACCESS_KEY_ID": "ambient-canary-id",
    "AWS_SECRET_ACCESS_KEY": "ambient-canary-key",
    "PGPASSWORD": "ambient-canary-password",
}


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with served(tmp_path_factory.mktemp("api") / "workspace", env=AMBIENT) as running:
        (running.folder / "data").mkdir(exist_ok=True)
        yield running


@pytest.fixture
def api(server):
    """A client whose items are deleted after the test."""
    yield server.client
    for kind in ("analytics", "feeds", "sources"):
        for file in (server.folder / kind).glob("*.yaml"):
            assert server.client.delete(f"/api/{kind}/{file.stem}?discard=true").status_code == 204


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.asked.append((self.path, dict(self.headers), body))
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(self.server.body)))
        self.end_headers()
        self.wfile.write(self.server.body)

    do_POST = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    """A web server that answers `status` and `body`, and notes what it was `asked`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as web:
        web.asked, web.status, web.body = [], 200, b"[]"
        web.url = f"http://127.0.0.1:{web.server_port}"
        web.handle_error = lambda *_: None
        Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        yield web
        web.shutdown()
