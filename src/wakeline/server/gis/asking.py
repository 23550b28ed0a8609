"""From an HTTP request to a plain function that answers it in a thread, and back."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

import orjson
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from wakeline.connectors.http.bodies import chunks_of
from wakeline.server.gis.callers import Caller, StandIns
from wakeline.server.gis.errors import RefusalError, refusal_of
from wakeline.server.gis.hosting import Hosting
from wakeline.server.gis.parameters import Parameters
from wakeline.store.layers import Layer, LayerInfo

LONGEST_QUERY_S = 20.0
MOST_FORM_BYTES = 2**20
MOST_PARAMETERS = 200

# Any page may ask: a token is never a cookie, so a browser adds none by itself.
_HEADERS = {
    "Access-Control-Allow-Origin": "*",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}
_PREFLIGHT = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Methods": "GET, POST",
    "Access-Control-Allow-Headers": "Authorization, X-Esri-Authorization, Content-Type, *",
    "Access-Control-Max-Age": "7200",
}
_ADVICE = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_FORM = "application/x-www-form-urlencoded"


@dataclass(frozen=True)
class Asked:
    caller: Caller
    parameters: Parameters
    path: Mapping[str, str]
    # The server's address as the caller knows it, with no slash at the end.
    base: str
    deadline: float
    stand_ins: StandIns

    def layer(self) -> tuple[Layer, LayerInfo]:
        return self.caller.open(self.path["name"])

    def token_to_show(self) -> str | None:
        """With it an address works for this caller. It is never the main token."""
        token = self.caller.token
        return token and (self.caller.shown or self.stand_ins.issue(token))


def reply(value: Any, media_type: str = "application/json", status: int = 200) -> Response:
    body = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, status, media_type=media_type)


def not_found(asked: Asked) -> Response:
    raise asked.caller.not_found()


@dataclass(frozen=True)
class Protocol:
    methods: Sequence[str]
    refuse: Callable[[RefusalError], Response]

    def route(
        self, path: str, answer: Callable[[Asked], Response], *, reads_rows: bool = False
    ) -> Route:
        async def endpoint(request: Request) -> Response:
            if request.method == "OPTIONS":
                return Response(None, 204, _PREFLIGHT)
            try:
                response = await _answered(request, answer, reads_rows)
            except Exception as error:
                refusal = refusal_of(error)
                response = self.refuse(refusal)
                response.headers.update(_ADVICE.get(refusal.status, {}))
            response.headers.update(_HEADERS)
            return response

        return Route(path, endpoint, methods=[*self.methods, "OPTIONS"], include_in_schema=False)


async def _answered(
    request: Request, answer: Callable[[Asked], Response], reads_rows: bool
) -> Response:
    hosting = Hosting.of(request)
    parameters = Parameters([*request.query_params.multi_items(), *await _form(request)])
    caller = hosting.identify(request, parameters)
    deadline = time.monotonic() + LONGEST_QUERY_S
    base = _base(request.headers, request.scope["scheme"])
    asked = Asked(caller, parameters, request.path_params, base, deadline, hosting.stand_ins)
    lanes = hosting.lanes(caller)
    lane = lanes.queries if reads_rows else lanes.descriptions
    lane.check_room()

    def work() -> Response:
        response = answer(asked)
        if reads_rows:
            # Rows that were stored as the layer turned private must not leave.
            asked.layer()
        return response

    return lanes.outbox.paced(await lane.run(work))


async def _form(request: Request) -> list[tuple[str, str]]:
    if request.method != "POST":
        return []
    body = bytearray()
    async for chunk in chunks_of(request):
        body += chunk
        if len(body) > MOST_FORM_BYTES:
            raise RefusalError(413, f"The form is over the limit of {MOST_FORM_BYTES:,} bytes.")
    if body and not request.headers.get("Content-Type", _FORM).lower().startswith(_FORM):
        raise RefusalError(415, f"Content-Type: Send the parameters as {_FORM}.")
    try:
        return parse_qsl(body.decode(errors="replace"), max_num_fields=MOST_PARAMETERS)
    except ValueError:
        raise RefusalError(413, f"The form has over {MOST_PARAMETERS} parameters.") from None


def _base(headers: Headers, scheme: str) -> str:
    """Anyone can claim to be a proxy, but changes only the links in a reply that nobody caches."""

    def first(name: str) -> str:
        return headers.get(name, "").partition(",")[0].strip()

    forwarded = dict(re.findall(r'(proto|host)="?([^";]+)', first("Forwarded").lower()))
    scheme = first("X-Forwarded-Proto").lower() or forwarded.get("proto") or scheme
    host = first("X-Forwarded-Host") or forwarded.get("host") or first("Host") or "localhost"
    base = f"{scheme}://{host}{first('X-Forwarded-Prefix').rstrip('/')}"
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w.~%/-]*)?", base, re.ASCII):
        raise RefusalError(400, "Host: With the X-Forwarded headers, this makes no web address.")
    return base
