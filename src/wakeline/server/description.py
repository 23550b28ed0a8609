"""What /openapi.json says of the routes that FastAPI does not see, and of tokens."""

from typing import Any

from wakeline.connectors.http.routes import INGEST

_TEXT = {"type": "string"}
_COUNTS = {"accepted": {"type": "integer"}, "rejected": {"type": "integer"}}


def _reply(description: str, **properties: Any) -> dict[str, Any]:
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"description": description, "content": {"application/json": {"schema": schema}}}


_INGEST = {
    "operationId": "ingest",
    "tags": ["rows"],
    "summary": "Send rows to an `http` feed",
    "description": "The feed's own `token` works here, as does the main token.",
    "parameters": [
        {"name": "name", "in": "path", "required": True, "schema": _TEXT},
        {
            "name": "Idempotency-Key",
            "in": "header",
            "description": "A request that repeats a key adds nothing.",
            "schema": _TEXT,
        },
    ],
    "requestBody": {
        "description": "Rows in the feed's format, as they are or packed with gzip.",
        "required": True,
        "content": {
            "application/json": {"schema": {}},
            "application/octet-stream": {"schema": {**_TEXT, "format": "binary"}},
        },
    },
    "responses": {
        "200": _reply("The accepted rows are safely on disk.", **_COUNTS),
        "422": _reply("Every row was rejected.", **_COUNTS, error=_TEXT),
        "429": _reply("The server cannot keep up. Send it again after `Retry-After`.", error=_TEXT),
        "4XX": _reply("The request is refused.", error=_TEXT),
        "5XX": _reply("The feed is stopped, or the disk full. Send it again later.", error=_TEXT),
    },
}
_HEALTH = {
    "operationId": "health",
    "tags": ["status"],
    "summary": "Whether the server answers",
    "security": [],
    "responses": {"200": _reply("It does.", status=_TEXT)},
}


def completed(described: dict[str, Any]) -> dict[str, Any]:
    bearer = {"token": {"type": "http", "scheme": "bearer"}}
    return described | {
        "paths": {INGEST: {"post": _INGEST}, **described["paths"], "/healthz": {"get": _HEALTH}},
        "components": {**described["components"], "securitySchemes": bearer},
        "security": [{"token": []}],
    }
