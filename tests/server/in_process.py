"""A server in the test's own process, where its parts can be patched."""

from contextlib import contextmanager

import httpx

from wakeline.connectors.http import bound, url_of
from wakeline.connectors.http.server import serving
from wakeline.server.app import application
from wakeline.workspace.workspace import Workspace


@contextmanager
def client_of(folder):
    with (
        Workspace(folder) as workspace,
        bound("127.0.0.1", 0) as sock,
        serving(application(workspace), sock),
    ):
        headers = {"Authorization": f"Bearer {workspace.secrets.token.get_secret_value()}"}
        url = url_of("127.0.0.1", sock)
        with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as client:
            yield client
