import pytest

from tests.browser import chromium, watched_page
from tests.serving import served
from tests.support import unavailable
from wakeline.server.console import STATIC


@pytest.fixture(scope="module")
def browser():
    if not STATIC.exists():
        unavailable("the console is not built: run `make console`")
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """The folder that `server` serves. A module may override this to fill it."""
    return tmp_path_factory.mktemp("workspace")


@pytest.fixture(scope="module")
def server(workspace):
    with served(workspace) as server:
        yield server


@pytest.fixture
def allowed():
    """Add to this a part of each error that the test means to bring about in the browser."""
    return []


@pytest.fixture
def page(browser, server, allowed):
    """Signed in, and on no page yet: `page.goto("/feeds")`."""
    token = [{"name": "wakeline.token", "value": server.token}]
    signed_in = {"cookies": [], "origins": [{"origin": server.url, "localStorage": token}]}
    # With no graphics card, each frame of an animation is dear.
    options = {"storage_state": signed_in, "reduced_motion": "reduce"}
    with watched_page(browser, server.url, allowed=allowed, **options) as page:
        yield page
