"""Who is asking, of which workspace, and what each route needs of them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from threading import Lock
from typing import Annotated, Any, TypeVar

from fastapi import Depends
from fastapi.routing import RouteContext
from starlette.requests import HTTPConnection

from wakeline.core.errors import RunError
from wakeline.store.layers import LayerInfo
from wakeline.workspace.people.accounts import Accounts
from wakeline.workspace.people.audit import AuditLog
from wakeline.workspace.people.roles import Caller, Rank
from wakeline.workspace.people.settings import complain
from wakeline.workspace.workspace import Workspace

T = TypeVar("T")


async def _workspace(connection: HTTPConnection) -> Workspace:
    workspace: Workspace = connection.app.state.workspace
    return workspace


CurrentWorkspace = Annotated[Workspace, Depends(_workspace)]


def of_server(connection: HTTPConnection, kind: Callable[[Workspace], T]) -> T:
    """The server's one object of a kind, made at its first use. For the event loop's thread."""
    state = connection.app.state
    if not hasattr(state, kind.__name__):
        setattr(state, kind.__name__, kind(state.workspace))
    found: T = getattr(state, kind.__name__)
    return found


def layer_infos(workspace: Workspace) -> Iterator[LayerInfo]:
    """A damaged layer must not hide the others. Its upkeep tells the log of it."""
    for name in workspace.layers.names():
        with suppress(RunError):
            if layer := workspace.layers.open(name):
                yield layer.info()


# Who is asking


class People:
    """Those of one server. Their files are read at first use, which the main token is not."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.audit = AuditLog(workspace.root)
        self._accounts: Accounts | None = None
        self._lock = Lock()

    @property
    def accounts(self) -> Accounts:
        with self._lock:
            self._accounts = self._accounts or Accounts(self.workspace.root)
            return self._accounts

    def identify(self, token: str) -> Caller | None:
        """As of this moment. It is quick, and any thread may ask."""
        if not token:
            return None
        return self.workspace.secrets.caller(token) or (
            self.accounts.caller(token) if self.is_sound() else None
        )

    def is_sound(self) -> bool:
        """Whether the accounts can be read."""
        try:
            return bool(self.accounts)
        except RunError as error:
            complain(f"No user can sign in. {error.message}")
            return False


async def _people(connection: HTTPConnection) -> People:
    return of_server(connection, People)


async def _caller(connection: HTTPConnection) -> Caller:
    caller: Caller = connection.state.caller
    return caller


CurrentPeople = Annotated[People, Depends(_people)]
# On a route that is open to anyone, it is ANYONE if no token that works was sent.
CurrentCaller = Annotated[Caller, Depends(_caller)]


# What a route needs. The gate enforces it.


@dataclass(frozen=True)
class Rule:
    role: Rank
    is_audited: bool = True
    takes_metrics_token: bool = False

    def admits(self, caller: Caller) -> bool:
        return caller.has(self.role) or (self.takes_metrics_token and caller.is_for_metrics)

    async def __call__(self) -> None:
        """FastAPI takes nothing but a callable for a dependency."""


# Of a route that has not said what it needs.
CLOSED = Rule("admin")


def needs(role: Rank, *, is_audited: bool = True, takes_metrics_token: bool = False) -> Any:
    """For the `dependencies` of a route or router. A route's own counts before its router's.

    Any request but a GET goes into the audit log. One that changes nothing may say otherwise.
    """
    return Depends(Rule(role, is_audited, takes_metrics_token))


def public(endpoint: T) -> T:
    """Opens a plain Starlette endpoint or mounted app to anyone. Any checks are its own."""
    endpoint.rule = Rule("anyone", is_audited=False)  # type: ignore[attr-defined]
    return endpoint


def rule_of(route: RouteContext) -> Rule:
    target = route.endpoint or route.app
    declared = [each.dependency for each in getattr(route, "dependencies", ())]
    rules = [getattr(target, "rule", CLOSED), *(d for d in declared if isinstance(d, Rule))]
    return rules[-1]
