"""Every route, with every role and every kind of token."""

import re
from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import pytest
from fastapi import APIRouter, FastAPI, WebSocket
from starlette.responses import Response
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.server.api.support import VANS, ok, put, refusal
from tests.server.api.test_access import routes
from tests.server.people.support import team_in
from wakeline.server import app, console
from wakeline.workspace import secrets

ROLES = ("viewer", "operator", "editor", "admin")
RANKS = ("anyone", "reader", *ROLES)
# Who is first let in, by patterns of method and path. The first that fits counts, and a route that
# fits none must be for admins alone.
NEEDS = {
    "anyone": (
        r"GET /healthz|GET /api/session/ways|POST /api/session|GET /api/sign-on(/callback)?",
    ),
    "reader": (r"GET /api/layers.*|\w+ /(rest|ogc)\b.*|GET /basemap.*",),
    "viewer": (
        r"\w+ /api/session(/password)?|GET /(metrics|openapi.json)",
        r"GET /api/(status|feeds|maps|live/.*|fences.*|alerts.*|analytics/vans/runs)",
    ),
    "operator": (r"\w+ /api/(fences|alerts).*|\w+ /api/(feeds/vans/)?(set-aside|resend)",),
    "editor": (
        r"\w+ /api/(feeds|analytics|layers|maps|drafts|schedules)/.*",
        r"\w+ /api/(data|trials|basemap|components).*|GET /api/secrets",
    ),
}


def needed(method, path):
    asked = f"{method} {path}"
    fits = (rank for rank, all in NEEDS.items() if any(re.fullmatch(each, asked) for each in all))
    return next(fits, "admin")


def is_let_in(team, client, method, path):
    if method == "WS":
        try:
            with connect(f"{team.url.replace('http', 'ws')}{path}?token={client.token or ''}"):
                return True
        except InvalidStatus as refused:
            return refused.response.status_code not in (401, 403, 498, 499)
    # Whoever is let in gets no further than this body.
    with client.stream(method, path, content=None if method == "GET" else b"{") as reply:
        status = reply.status_code
        # ArcGIS clients expect the refusal in the body.
        if path.startswith("/rest") and reply.read().startswith(b'{"error"'):
            status = reply.json()["error"]["code"]
        elif "Content-Length" in reply.headers:
            reply.read()
    return status not in (401, 403, 498, 499)


@pytest.fixture
def callers(team, monkeypatch):
    """By name, a client and its rank."""
    ok(put(team.main, "feeds/vans", {**VANS, "token": "only-sends"}))
    revoked, expired = team.reader(), team.reader(expires="1 h")
    removed, left = team.hire("admin"), team.hire("admin")
    ok(team.main.delete(f"/api/tokens/{revoked.id}"))
    ok(team.main.delete(f"/api/users/{removed.name}"))
    ok(left.delete("/api/session"))
    scoped = team.reader(layers=["vans"], expires="30 d")
    in_two_hours = datetime.now(UTC) + timedelta(hours=2)
    monkeypatch.setattr(secrets, "datetime", Mock(now=lambda _: in_two_hours))
    yield {
        "nobody": (team.client(), "anyone"),
        "a wrong token": (team.client("wrong"), "anyone"),
        "a feed's token": (team.client("only-sends"), "anyone"),
        "a revoked token": (revoked, "anyone"),
        "an expired token": (expired, "anyone"),
        "a removed admin": (removed, "anyone"),
        "an admin who signed out": (left, "anyone"),
        "a read token": (team.reader(), "reader"),
        "a scoped token": (scoped, "reader"),
        "a token for metrics": (team.reader(metrics=True), "reader"),
        **{role: (team.a(role), role) for role in ROLES},
        "the main token": (team.client(team.main.headers["Authorization"][7:]), "admin"),
    }
    ok(team.main.delete("/api/feeds/vans"))


def test_every_route_lets_in_just_those_who_may(team, callers):
    console.mount(bare := FastAPI(openapi_url=None))
    pages = set(routes(bare))
    walked = [
        (method, path)
        for method, path in routes()
        if method not in ("HEAD", "OPTIONS") and (method, path) not in pages
        # These take their token from the path, or are another route again.
        if "~" not in path and not path.endswith("/")
        if (method, path[:5]) != ("POST", "/rest") or path.endswith("/query")
    ]
    assert len(walked) > 80
    assert "WS" in dict(walked)
    wrong = []
    for method, path in walked:
        for name, (client, rank) in callers.items():
            may = RANKS.index(rank) >= RANKS.index(needed(method, path))
            may |= (name, path) == ("a token for metrics", "/metrics")
            if path.startswith("/ingest"):
                may = name in ("a feed's token", "the main token")
            if is_let_in(team, client, method, path) != may:
                wrong.append((method, path, name, "refused" if may else "let in"))
    assert not wrong


def test_a_refusal_names_the_role(team):
    said = refusal(team.a("viewer").delete("/api/layers/vans"), 403)["message"]
    assert said == "This needs the role editor, and yours is viewer."
    assert ok(team.main.get("/api/layers/vans"))["rows"] == 3


def test_a_new_route_is_for_admins_until_it_says_otherwise(tmp_path, monkeypatch):
    router = APIRouter()
    router.get("/api/new/fast")(lambda: 1)
    router.add_route("/new/plain", lambda request: Response())

    @router.websocket("/new/stream")
    async def stream(socket: WebSocket):
        await socket.accept()

    monkeypatch.setattr(app, "_ROUTERS", (router, *app._ROUTERS))
    with team_in(tmp_path) as team:
        for route in (("GET", "/api/new/fast"), ("GET", "/new/plain"), ("WS", "/new/stream")):
            clients = team.client(), team.a("editor"), team.a("admin")
            assert [is_let_in(team, each, *route) for each in clients] == [False, False, True]


@pytest.mark.parametrize(
    "path",
    [
        "/api/layers/{}",
        "/api/layers/{}/rows",
        "/api/layers/{}/download",
        "/ogc/collections/{}/items",
        "/rest/services/{}/FeatureServer/0/query?where=1=1",
        "/rest/services/{}/StreamServer",
    ],
)
def test_a_scoped_token_cannot_tell_other_layers_from_missing_ones(team, path):
    scoped = team.reader(layers=["vans"])
    own, other, missing = (scoped.get(path.format(each)) for each in ("vans", "other", "absent"))
    assert own.is_success
    assert '"error"' not in own.text
    assert (other.status_code, other.text.replace("other", "absent")) == (
        missing.status_code,
        missing.text,
    )


def test_a_scope_holds_in_catalogs_and_in_links(team):
    scoped = team.reader(layers=["vans"])
    for path in ("/api/layers", "/rest/services", "/ogc/collections"):
        assert "vans" in (listed := scoped.get(path).text)
        assert '"other"' not in listed
    (offer,) = ok(scoped.get("/rest/services/vans/StreamServer"))["streamUrls"]
    linked = team.client(offer["token"])
    paths = "/ogc/collections/vans", "/ogc/collections/other", "/api/layers"
    assert [linked.get(each).status_code for each in paths] == [200, 404, 401]


def test_a_token_for_metrics_reads_no_layer(team):
    prometheus = team.reader(metrics=True)
    assert 'wakeline_layer_rows{layer="vans"} 3' in prometheus.get("/metrics").text
    for path in ("/api/layers", "/rest/services", "/ogc/collections"):
        assert "vans" not in prometheus.get(path).text
    for path in ("/api/layers/vans/rows", "/ogc/collections/vans/items"):
        assert prometheus.get(path).status_code == 404
    both = team.main.post("/api/tokens", json={"metrics": True, "layers": ["vans"]})
    assert "one for each" in refusal(both)["message"]


def test_no_link_shows_a_sessions_token(team):
    token = team.a("admin").token
    assert token not in team.client().get(f"/rest/services/vans/StreamServer?token={token}").text


@pytest.mark.parametrize(
    "asked", [{"expires": "2020-01-01T00:00:00Z"}, {"expires": "soon"}, {"layers": []}]
)
def test_a_token_that_could_read_nothing_is_refused(team, asked):
    assert refusal(team.main.post("/api/tokens", json=asked))["key"] == [*asked]
