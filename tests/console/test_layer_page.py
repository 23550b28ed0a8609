import json

import httpx
import pytest
from playwright.sync_api import expect

from tests.server.gis.support import TRACKED, store, vans


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    store(folder, "open", vans(3), TRACKED, public=True, retain="1 d")
    for first in (0, 10):
        store(folder, "cut", vans(10, first), TRACKED)
    next(folder.glob("layers/cut/history/*.parquet")).write_bytes(b"")
    return folder


def test_a_layer_is_unpublished(page, server):
    address = f"{server.url}/ogc/collections/open"
    page.goto("/layers/open")
    expect(page.get_by_text("3 rows came too late to be kept")).to_be_visible()
    assert httpx.get(address, trust_env=False).status_code == 200
    page.get_by_role("button", name="Unpublish").click()
    expect(page.get_by_role("button", name="Unpublish")).to_be_hidden()
    assert httpx.get(address, trust_env=False).status_code == 401
    assert not json.loads((server.folder / "open.yaml").read_text())["outputs"]["layer"]["public"]


def test_the_rows_of_a_damaged_file_are_dropped(page, allowed):
    allowed.append("424")
    page.goto("/layers/cut")
    page.get_by_role("button", name="Drop damaged rows").click()
    page.get_by_role("button", name="Drop rows").click()
    expect(page.get_by_role("table", name="Rows").get_by_role("row")).to_have_count(11)
