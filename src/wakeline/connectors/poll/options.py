"""The settings of a `poll` feed: what to ask, how to sign in, and how to find the next page."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import ByteSize, Field, SecretStr, model_validator

from wakeline.connectors.options import Body, Headers, WebAddress
from wakeline.connectors.polling import Parameters, PolledFeed
from wakeline.core.run_context import EPOCHS
from wakeline.core.units import to_datetime
from wakeline.plugin import Duration, Options, quantity

_TIME = re.compile(r"\{(last_poll|first_poll)(?::([^{}]*))?\}")
_ISO = "%Y-%m-%dT%H:%M:%SZ"
# What each needs, and what more it takes.
_WAYS_TO_SIGN_IN: tuple[tuple[set[str], set[str]], ...] = (
    ({"username", "password"}, set()),
    ({"username", "password", "sign_in"}, {"database"}),
    ({"token"}, set()),
    ({"token_url", "client_id", "client_secret"}, {"scope", "audience"}),
)


class SignIn(Options):
    """A call that trades a user and password for a token, by default a bearer token."""

    login_url: WebAddress | None = None
    """Where to post it. By default the feed's `url`."""
    body: Body
    """JSON or a form, with `{username}`, `{password}` and `{database}` in it."""
    path: str
    """The dotted path to the token in the JSON reply."""
    header: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_-]+$")
    """The header that takes the token."""
    parameter: str | None = None
    """The parameter that takes the token."""
    in_body: bool = False
    """Whether `parameter` is a dotted path in the feed's JSON `body`."""
    expired: str | None = Field(default=None, min_length=1)
    """Words by which a reply says that the token has expired, where it is no 401."""
    server: str | None = None
    """The dotted path to the host that is to be asked from then on. It must be in the domain of
    the feed's `url`."""

    @model_validator(mode="after")
    def _has_one_place(self) -> Self:
        if (self.header and self.parameter) or (self.in_body and not self.parameter):
            raise ValueError("Set 'header', or 'parameter' with or without 'in_body'.")
        return self


class Auth(Options):
    """A user and password, a bearer token, or OAuth 2 client credentials."""

    username: str | None = None
    """The user, for HTTP basic authentication or for `sign_in`."""
    password: SecretStr | None = None
    """That user's password."""
    database: str | None = None
    """The database or account, where `sign_in` asks for one."""
    sign_in: SignIn | None = None
    """A call that trades the user and password for a token."""
    token: SecretStr | None = None
    """A bearer token."""
    token_url: WebAddress | None = None
    """Where an OAuth client gets its tokens."""
    client_id: str | None = None
    """The OAuth client's id."""
    client_secret: SecretStr | None = None
    """The OAuth client's secret."""
    scope: str | None = None
    """The OAuth scopes to ask for, with spaces between them."""
    audience: str | None = None
    """The API to ask a token for, where the provider needs that."""

    @model_validator(mode="after")
    def _is_one_way(self) -> Self:
        given = {name for name, value in self if value is not None}
        if not any(needed <= given <= needed | more for needed, more in _WAYS_TO_SIGN_IN):
            raise ValueError(
                "Set 'username' and 'password', or 'token', "
                "or 'token_url', 'client_id' and 'client_secret'. Only the first takes a 'sign_in'."
            )
        return self


class Paging(Options):
    """How to get the rest of a reply that comes in pages."""

    by: Literal["link", "cursor", "page", "offset"]
    """What leads to the next page: its address, a token, its number, or the records so far."""
    path: str | None = None
    """The dotted path to the link or the cursor in a JSON reply. By default a link is the `Link`
    header's `next`."""
    parameter: str | None = None
    """The parameter that takes the cursor or the number. By default it is called as `by` is."""
    in_body: bool = False
    """Whether `parameter` is a dotted path in the JSON `body`, and not part of the address."""
    first: int | None = Field(default=None, ge=0)
    """The number of the first page, 1 by default, or the first offset, 0 by default."""
    size: int | None = Field(default=None, gt=0)
    """The records in a full page, so that a shorter one is the last. By default numbered pages go
    on until one is empty."""
    has_more: str | None = None
    """The dotted path to a value that is false on the last page, such as `meta.hasNextPage`."""
    max_pages: int = Field(default=1000, gt=0)
    """A poll with more pages than this fails. A change feed goes on with the next poll."""
    resume: bool | None = None
    """Whether the last cursor starts the next poll, as in a change feed. By default the last page
    tells. It never does with `snapshot` or `{last_poll}`."""

    @property
    def is_numbered(self) -> bool:
        return self.by in ("page", "offset")

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if self.by == "cursor" and not self.path:
            raise ValueError("Set 'path' to where the reply has its cursor, such as 'meta.next'.")
        unused = {"link": ("parameter", "in_body", "first", "size"), "cursor": ("first",)}
        only_cursors = () if self.by == "cursor" else ("resume",)
        for name in (*unused.get(self.by, ("path",)), *only_cursors):
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"'{name}' has no meaning with 'by: {self.by}'.")
        return self


class PollOptions(PolledFeed):
    url: WebAddress
    """The address. `{last_poll}` in it is when the last good poll began, in UTC: ISO 8601, or as
    `{last_poll:epoch_s}`, `{last_poll:epoch_ms}` or `{last_poll:%Y-%m-%d %H:%M}`.
    `{first_poll}` is when the feed first began."""
    parameters: Parameters = Field(default={})
    """Added to the address's query, but for those that it has."""
    method: Literal["GET", "POST"] | None = None
    """By default `POST` with a `body`, else `GET`."""
    body: Body = None
    """What to send, which may hold `{last_poll}`. A mapping is sent as JSON."""
    headers: Headers = Field(default={})
    """HTTP headers. Like `auth` and `body`, they go only to the server that `url` names."""
    auth: Auth | None = None
    """How to sign in."""
    paging: Paging | None = None
    """How to get the rest of a reply that comes in pages."""
    weather_alerts: bool = False
    """Whether the reply is the US weather service's list of alerts. Its messages then become one
    fence for each event, with the outlines of its zones."""
    overlap: Duration | None = None
    """Moves `{last_poll}` back this far, for a server that lists rows late or whose clock lags. By
    default 1 min or ten times `every`, whichever is less, and none for rows with no time."""
    max_size: ByteSize = Field(default=quantity("64 MiB"), gt=0)
    """A poll whose pages come to more than this fails."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.body and self.method == "GET":
            raise ValueError("A 'body' needs 'method: POST'.")
        if self.uses_last_poll and self.snapshot:
            raise ValueError("A reply that starts at {last_poll} is no 'snapshot' of all rows.")
        in_body = (each and each.in_body for each in (self.paging, self.auth and self.auth.sign_in))
        if any(in_body) and not _is_json_object(self.body_text):
            raise ValueError("'in_body' needs a 'body' that is a JSON object.")
        if self.weather_alerts and (self.paging or not self.snapshot):
            raise ValueError("'weather_alerts' needs a 'snapshot' with no 'paging'.")
        return self

    @property
    def body_text(self) -> str:
        return self.body.get_secret_value() if self.body else ""

    @property
    def times(self) -> set[str]:
        """Which of `last_poll` and `first_poll` its requests hold."""
        return _times_in(self.url.text) | _times_in(self.body_text)

    @property
    def uses_last_poll(self) -> bool:
        return "last_poll" in self.times

    @property
    def origin(self) -> str:
        """What a cursor belongs to. Not the host or the query, where a move or a new key would
        cost the feed its place."""
        parts = urlsplit(self.url.text).path, self.paging and self.paging.path
        database = (self.auth.database,) if self.auth and self.auth.database else ()
        return hashlib.sha256(repr(parts + database).encode()).hexdigest()

    @property
    def may_resume(self) -> bool:
        """Whether it may be a change feed, whose last cursor starts the next poll."""
        paging = self.paging
        has_cursor = paging is not None and paging.by == "cursor" and paging.resume is not False
        return has_cursor and not (self.snapshot or self.uses_last_poll)


def _times_in(text: str) -> set[str]:
    """Raises ValueError for a format that is none."""
    found = _TIME.findall(text)
    for name, form in found:
        if form and form not in EPOCHS and "%" not in form:
            raise ValueError(
                f"The format of {{{name}}} must be epoch_s, epoch_ms or a pattern such as %Y-%m-%d."
            )
    return {name for name, _ in found}


def with_times(text: str, times: Mapping[str, int], escape: Callable[[str], str] = str) -> str:
    """Fills in `{last_poll}` and `{first_poll}`. Every format rounds down, so that no row falls
    between two polls."""

    def written(found: re.Match[str]) -> str:
        moment = times.get(found[1], 0)
        if found[2] in EPOCHS:
            return str(moment // EPOCHS[found[2]])
        return escape(to_datetime(moment).strftime(found[2] or _ISO))

    return _TIME.sub(written, text)


def _is_json_object(body: str) -> bool:
    with suppress(ValueError):
        return isinstance(json.loads(with_times(body, {})), dict)
    return False
