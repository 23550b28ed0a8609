"""Items and calls that the API's tests share."""

VANS = {"type": "http", "track": "id", "time": "t", "x": "lon", "y": "lat"}
ZONES = {
    "type": "inline",
    "geometry": "wkt",
    "rows": [{"id": "depot", "wkt": "POLYGON ((10 50, 11 50, 11 51, 10 51, 10 50))"}],
}
DRIVE = [
    {"id": "a", "t": "2026-01-15T12:00:00Z", "lon": 9.5, "lat": 50.5, "load": 1},
    {"id": "a", "t": "2026-01-15T12:01:00Z", "lon": 10.5, "lat": 50.5, "load": 2},
]


def ok(reply):
    assert reply.is_success, reply.text
    return reply.json() if reply.content else None


def refusal(reply, status=422):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]


def put(api, path, item, **more):
    return api.put(f"/api/{path}", json={_form(item): item, **more})


def draft(api, action, kind, item, **more):
    return api.post(f"/api/drafts/{action}", json={"kind": kind, _form(item): item, **more})


def values(rows, field):
    return [each["properties"][field] for each in rows["features"]]


def _form(item):
    return "text" if isinstance(item, str) else "settings"
