"""Who may read which layer, and with what token a link that we hand out will work."""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Lock
from typing import NamedTuple

from starlette.requests import HTTPConnection

from wakeline.connectors.http.tokens import digest
from wakeline.core.errors import RunError
from wakeline.server.gis.errors import RefusalError
from wakeline.server.gis.parameters import Parameters
from wakeline.server.publication import is_public
from wakeline.store.layers import Layer, LayerInfo, NoSuchLayerError
from wakeline.workspace.workspace import Workspace

# A stand-in is handed out for this long, and then works for as long again.
STAND_IN_S = 3600.0

_HEADERS = ("Authorization", "X-Esri-Authorization")
_WRONG_TOKEN, _NO_TOKEN = 498, 499


class _StandIn(NamedTuple):
    token: str
    original: str
    issued: float


class StandIns:
    """Short-lived tokens that only read layers, for links that must not show the caller's own."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = Lock()
        self._issued: dict[bytes, _StandIn] = {}

    def issue(self, original: str) -> str:
        with self._lock:
            now = self._clock()
            for each in self._issued.values():
                if digest(each.original) == digest(original) and now < each.issued + STAND_IN_S:
                    return each.token
            token = secrets.token_hex(24)
            kept = {key: each for key, each in self._issued.items() if self._works(each)}
            self._issued = {**kept, digest(token): _StandIn(token, original, now)}
            return token

    def original(self, token: str) -> str | None:
        found = self._issued.get(digest(token))
        return found.original if found and self._works(found) else None

    def _works(self, stand_in: _StandIn) -> bool:
        return self._clock() < stand_in.issued + 2 * STAND_IN_S


@dataclass(frozen=True)
class Caller:
    workspace: Workspace
    # The main token or a read token; None for the public.
    token: str | None = field(default=None, repr=False)
    # What came as the parameter `token`, if a reply may show it. A stand-in is thus never renewed.
    shown: str | None = field(default=None, repr=False)
    # Whether the client repeats its token by itself when it follows a link.
    sends_header: bool = False

    def may_read(self, info: LayerInfo) -> bool:
        """Asks anew each time, as a token can be revoked while a stream is open."""
        if self.token is None:
            return is_public(self.workspace, info)
        return self.workspace.secrets.role_of(self.token) is not None

    def open(self, name: str) -> tuple[Layer, LayerInfo]:
        # A layer that cannot be read may be a private one.
        with suppress(NoSuchLayerError if self.token else RunError):
            if layer := self.workspace.layers.open(name):
                layer = layer if self.token else layer.for_public()
                if self.may_read(info := layer.info()):
                    return layer, info
        raise self.not_found()

    def layers(self) -> list[LayerInfo]:
        """All that it may read. Where that is nothing, the public is asked for a token."""
        found = []
        for name in self.workspace.layers.names():
            with suppress(RefusalError, RunError):
                found.append(self.open(name)[1])
        if not found and self.token is None:
            raise self.not_found()
        return found

    def not_found(self) -> RefusalError:
        """The public cannot tell what is private from what does not exist."""
        if self.token is None:
            message = "This needs a token. Send `Authorization: Bearer TOKEN`, or `token=TOKEN`."
            return RefusalError(401, message, _NO_TOKEN)
        return RefusalError(404, "There is no such layer or address.")


def identify(
    connection: HTTPConnection, parameters: Parameters, workspace: Workspace, stand_ins: StandIns
) -> Caller:
    role_of = workspace.secrets.role_of
    headers = (connection.headers.get(name, "").partition(" ") for name in _HEADERS)
    in_headers = [value.strip() for scheme, _, value in headers if scheme.lower() == "bearer"]
    for token in in_headers:
        if role_of(token):
            return Caller(workspace, token, sends_header=True)
    # GDAL and QGIS add the user's token to a link that has ours, which may have expired.
    given = [value.strip() for name, value in parameters.pairs if name.lower() == "token"][-2:]
    for token in given:
        if role := role_of(token):
            return Caller(workspace, token, token if role == "read" else None)
    for token in (*given, *in_headers):
        if (original := stand_ins.original(token)) and role_of(original):
            return Caller(workspace, original, token)
    if given or in_headers:
        raise RefusalError(401, "The token is wrong, has expired or was revoked.", _WRONG_TOKEN)
    return Caller(workspace)
