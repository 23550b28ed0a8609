from datetime import date
from decimal import Decimal

import httpx
import polars as pl
import pytest
import shapely

from tests.server.gis.support import TRACKED, features, scattered, store, vans
from tests.serving import served

ODD = pl.DataFrame(
    {
        "OBJECTID": ["mine", "mine", None],
        "big": [2**53 + 1, -5, None],
        "small": [1, 2, None],
        "ok": [True, False, None],
        "day": [date(2026, 1, 15), None, None],
        "price": [Decimal("1.50"), None, None],
        "Vessel Type": ['O\'Hare "quoted" \n', "Ærø", None],
        "ratio": [float("nan"), 0.1, None],
        "x": [10.0, 179.5, None],
        "y": [50.0, 90.0, None],
        "height": [7.0, None, None],
    }
)


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gis") / "workspace"
    folder.mkdir()
    store(folder, "many", vans(100_000), TRACKED)
    store(folder, "vans", vans(300), TRACKED)
    store(folder, "open", vans(30), TRACKED, keep="latest", public=True)
    store(folder, "odd", ODD, {"x": "x", "y": "y", "z": "height"})
    store(folder, "table", pl.DataFrame({"n": [0, 1]}), {"geometry": "none"})
    store(
        folder,
        "empty",
        vans(3),
        TRACKED,
        steps={"none": {"tool": "filter_by_expression", "where": "n < 0"}},
    )
    store(folder, "circles", vans(3), {**TRACKED, "radius": "1 km"})
    for kind in ("lines", "polygons"):
        store(folder, kind, features([*scattered(kind), None]), {})
    mixed = [shapely.Point(1, 1), shapely.LineString([(2, 2), (2.1, 2)]), shapely.box(4, 4, 5, 5)]
    store(folder, "mixed", features(mixed), {})
    with served(folder) as running:
        yield running
        assert "Traceback" not in running.log
        assert running.token not in running.log


@pytest.fixture(scope="package")
def client(server):
    return server.client


@pytest.fixture(scope="package")
def public(server):
    """A client with no token."""
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as anonymous:
        yield anonymous


@pytest.fixture
def read_token(client):
    return client.post("/api/tokens", json={"label": "a map"}).json()
