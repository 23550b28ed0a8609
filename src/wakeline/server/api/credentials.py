"""Secrets, which can be set and never read, and read tokens."""

import re
from datetime import datetime
from typing import Annotated, Self

from fastapi import APIRouter, HTTPException, Path
from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator

from wakeline.core.clock import wall_time
from wakeline.core.units import parse_duration, to_datetime, to_instant
from wakeline.server.access import CurrentWorkspace, needs
from wakeline.server.api.models import RequestBody, UtcTime
from wakeline.server.auditing import CurrentChange
from wakeline.workspace.editing import files
from wakeline.workspace.secrets import PREFIX, ReadToken
from wakeline.workspace.status import Report

router = APIRouter(prefix="/api", tags=["credentials"], dependencies=[needs("admin")])

SecretName = Annotated[
    str,
    Path(
        pattern=r"^[A-Za-z0-9_]+$",
        max_length=200,
        description=f"With or without `{PREFIX}` before it.",
    ),
]


LayerName = Annotated[str, Field(min_length=1, max_length=200)]


def _from_now(value: object) -> object:
    # A number too small for a date, such as 3600, would be read as a time in 1970.
    if isinstance(value, int | float) and value < 1e9:
        raise ValueError("Give this a unit, as in '30 d', or write a time.")
    if isinstance(value, str) and not re.search(r"\d[-:]", value):
        return to_datetime(wall_time() + parse_duration(value))
    return value


def _ahead(moment: datetime) -> datetime:
    if to_instant(moment) <= wall_time():
        raise ValueError("This must lie in the future.")
    return moment


class Secret(Report):
    name: str
    """Items write it as `${NAME}`."""
    used_by: list[str]
    """The items that do, such as `feeds/vans`."""


class SecretValue(RequestBody):
    value: SecretStr = Field(min_length=1, max_length=65_536)


class NewToken(RequestBody):
    label: str = Field(default="", max_length=200)
    """Who or what it is for."""
    request_id: str | None = Field(default=None, pattern=r"^[\w-]{16,200}$")
    """Random. A request that is repeated with it makes no second token."""
    layers: tuple[LayerName, ...] | None = Field(default=None, min_length=1, max_length=1_000)
    """The only layers that it reads. By default all."""
    metrics: bool = False
    """Whether it is for Prometheus. It then reads `/metrics`, and no layer."""
    expires: Annotated[UtcTime, BeforeValidator(_from_now), AfterValidator(_ahead)] | None = None
    """A time, or how long it lasts, such as `30 d`. By default for ever."""

    @model_validator(mode="after")
    def _reads_one_kind(self) -> Self:
        if self.metrics and self.layers:
            raise ValueError("A token is for 'metrics' or for 'layers'. Issue one for each.")
        return self


class IssuedToken(ReadToken):
    token: str
    """Shown only this once."""


@router.get("/secrets", dependencies=[needs("editor")])
def list_secrets(workspace: CurrentWorkspace) -> list[Secret]:
    users = files.secret_users(workspace)
    names = sorted(workspace.secrets.variables())
    return [Secret(name=name, used_by=users.get(name, [])) for name in names]


@router.put("/secrets/{name}", status_code=204)
def set_secret(workspace: CurrentWorkspace, name: SecretName, secret: SecretValue) -> None:
    """The items that use it take up the new value."""
    files.set_secret(workspace, _whole(name), secret.value.get_secret_value())


@router.delete("/secrets/{name}", status_code=204)
def delete_secret(workspace: CurrentWorkspace, name: SecretName) -> None:
    """Refused while an item uses it."""
    files.delete_secret(workspace, _whole(name))


@router.get("/tokens")
def list_tokens(workspace: CurrentWorkspace) -> list[ReadToken]:
    return workspace.secrets.read_tokens()


@router.post("/tokens", status_code=201)
def issue_token(
    workspace: CurrentWorkspace, change: CurrentChange, asked: NewToken | None = None
) -> IssuedToken:
    """A token that can only read layers, or only `/metrics`."""
    asked = asked or NewToken()
    issued, token = workspace.secrets.issue(
        asked.label, asked.request_id, asked.layers, asked.expires, metrics=asked.metrics
    )
    change.note(None, issued, target=f"tokens/{issued.id}")
    return IssuedToken(**dict(issued), token=token)


@router.delete("/tokens/{token_id}", status_code=204)
def revoke_token(workspace: CurrentWorkspace, change: CurrentChange, token_id: str) -> None:
    """Its open streams end at once."""
    revoked = next((each for each in workspace.secrets.read_tokens() if each.id == token_id), None)
    if not revoked:
        raise HTTPException(404, "There is no such read token.")
    workspace.secrets.revoke(token_id)
    change.note(revoked, None)


def _whole(name: str) -> str:
    return PREFIX + name.removeprefix(PREFIX)
