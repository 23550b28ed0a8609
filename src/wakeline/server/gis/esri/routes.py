"""The addresses under /rest."""

from collections.abc import Callable

from starlette.responses import Response
from starlette.routing import BaseRoute, WebSocketRoute

from wakeline.server.gis.asking import Asked, Protocol, not_found, reply
from wakeline.server.gis.errors import RefusalError
from wakeline.server.gis.esri import descriptions, query
from wakeline.server.gis.esri.stream import error_object, subscribe

_SERVICE = "/rest/services/{name}"
_DESCRIPTIONS = {
    "/rest/info": descriptions.server,
    "/rest/services": descriptions.catalog,
    f"{_SERVICE}/FeatureServer": descriptions.feature_service,
    f"{_SERVICE}/FeatureServer/layers": descriptions.all_layers,
    f"{_SERVICE}/FeatureServer/0": descriptions.feature_layer,
    f"{_SERVICE}/StreamServer": descriptions.stream_service,
}


def _refuse(refusal: RefusalError) -> Response:
    # ArcGIS clients show what is wrong with a query only if it comes with the status 200.
    status = 200 if refusal.status == 400 else refusal.status
    return reply({"error": error_object(refusal)}, status=status)


def _replying(describe: Callable[[Asked], descriptions.Description]) -> Callable[[Asked], Response]:
    return lambda asked: reply(describe(asked))


_route = Protocol(["GET", "POST"], _refuse).route
ROUTES: list[BaseRoute] = [
    *(
        _route(path + ending, _replying(describe))
        for path, describe in _DESCRIPTIONS.items()
        for ending in ("", "/")
    ),
    _route(f"{_SERVICE}/FeatureServer/0/query", query.answer, reads_rows=True),
    WebSocketRoute(f"{_SERVICE}/StreamServer/subscribe", subscribe),
    _route("/rest/{rest:path}", not_found),
]
