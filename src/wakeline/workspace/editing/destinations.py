"""Only an admin can make a stored secret go to a host that it did not go to before.

Anyone else may use a secret only as some saved item already does. A *use* is the secret, where it
stands, and all settings that may decide where it goes. A setting counts among those unless it is
known only to be sent along, so a new connector is covered as it is.

Where it stands counts because a secret could otherwise be read back: from a page that quotes what
was searched for, a message to oneself, or the error of a template that took it apart.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

from wakeline.analytic.config import presets
from wakeline.analytic.config.settings import VARIABLE, Variables, names_in, scalars_in, texts_in
from wakeline.analytic.config.yaml_file import KeyPath
from wakeline.core.errors import ConfigError
from wakeline.core.redaction import MESSAGE_SETTINGS, Secrecy, credential_fields, secrecy_at
from wakeline.plugin.component import Component
from wakeline.plugin.connector import Connector
from wakeline.workspace.editing import limits
from wakeline.workspace.editing.proposal import Proposal
from wakeline.workspace.errors import ForbiddenError

# Whether the request in hand is an admin's.
MAY_REDIRECT = ContextVar("may_redirect", default=False)

# Each takes time by the size of its settings.
_MOST_VARIABLES = 200
_SENT_ALONG = (*MESSAGE_SETTINGS, "parameters")
_IDENTITIES = ("username", "client_id")
# A proxy in front of many sites goes by these.
_ROUTING_HEADER = re.compile("host|forward|authority|original|rewrite", re.IGNORECASE)
# Narrow enough that all parsers agree on the host. Any other address counts as a whole.
_START = r"://(?:[^@/?#\\\s]*@)?(?P<host>[^@/?#\\\s]+)"
_WEB = re.compile(rf"(?P<scheme>https?|wss?){_START}(?:[/?].*)?", re.IGNORECASE)
_OTHER = re.compile(rf"(?P<scheme>[\w+.-]+){_START}(?:(?P<slash>/)[^@?]+)?(?P<query>\?.*)?")
_RECIPIENTS = re.compile(r"(?<=[?&])(to|cc|bcc)=[^&;#]*")
# Any other statement can catch what a template gives, and compute with it.
_CONDITIONS = ("if", "elif", "else", "endif")


class _Use(NamedTuple):
    secret: str
    position: tuple[object, ...]
    destination: frozenset[tuple[KeyPath, object]]


def check_destinations(proposal: Proposal, saved: Iterable[Proposal]) -> None:
    """Raises ForbiddenError, before anything is made of the item."""
    if MAY_REDIRECT.get() or not (names := names_in(proposal.data)):
        return
    if len(names) > _MOST_VARIABLES:
        raise ForbiddenError(f"Only an admin can use over {_MOST_VARIABLES} variables in an item.")
    alike = (item for item in saved if {*names} & {*names_in(item.data)})
    known = {use for item in alike for _, use in _uses_in(item)}
    for key, use in _uses_in(proposal):
        if use not in known:
            with proposal.explaining():
                # What not even an admin may do is the better thing to say.
                proposal.check_written()
                raise _refusal(key, use, known)


def _refusal(key: KeyPath, use: _Use, known: set[_Use]) -> ForbiddenError:
    alike = [each for each in known if each.secret == use.secret]
    if not alike:
        cause = "No saved item uses it yet."
    elif all(each.position != use.position for each in alike):
        cause = "No saved item has it in this place."
    else:
        changes = (e.destination ^ use.destination for e in alike if e.position == use.position)
        names = sorted({f"`{name[0]}`" for name, _ in min(changes, key=len)})
        cause = f"It differs in {' and '.join(names)} from the saved items that use it."
    message = f"Only an admin can send {use.secret} to where it did not go before. {cause}"
    hint = "Ask an admin to save this, or enter the credential itself."
    return ForbiddenError(message, *key, hint=hint)


def _uses_in(item: Proposal) -> Iterator[tuple[KeyPath, _Use]]:
    environment = item.surroundings.environment
    for part, settings in item.parts.items():
        # Nothing is built of a part whose type is unknown, or that lacks a variable.
        if (names := {*names_in(settings)}) and names <= environment.keys():
            model = limits.model_of(part[0], settings)
            for key, use in _uses(model, settings, environment) if model else ():
                yield (*part, *key), use


def _uses(
    model: type[Component], settings: Mapping[str, Any], environment: Mapping[str, str]
) -> Iterator[tuple[KeyPath, _Use]]:
    filled = Variables(environment).fill(settings)
    with suppress(ConfigError):
        filled = presets.expanded(filled, is_whole=False)
    # A setting that is off is as one that is left out.
    values = dict(scalars_in({name: value for name, value in filled.items() if value}))
    deciding = {key: value for key, value in values.items() if _decides(model, key)}
    hosts = {key: _host(v) if _is_address(model, key) else v for key, v in deciding.items()}
    recipients = {key[0] for key in hosts if "to" in key}
    for key, text in texts_in(settings):
        for found in (each for each in VARIABLE.finditer(text) if not each[1]):
            destination = hosts
            if _is_message(model, key):
                # On a shared service, the rest of an address says whose inbox it is.
                destination = deciding
            elif "to" in key and key in hosts:
                # Each address to notify stands alone.
                destination = {k: v for k, v in hosts.items() if k[0] not in recipients}
                destination[("to",)] = hosts[key]
            pairs = frozenset((_names(each), value) for each, value in destination.items())
            yield key, _Use(found[2], _position(model, key, found), pairs)


def _decides(model: type[Component], key: KeyPath) -> bool:
    """Whether a setting may have a say in where the component's credentials go."""
    if not issubclass(model, Connector) or model.is_address(key):
        return True
    if "headers" in key:
        return bool(_ROUTING_HEADER.search(str(key[-1])))
    is_sent = key[0] in _SENT_ALONG or key[-1] in _IDENTITIES
    is_sent = is_sent or secrecy_at(credential_fields(model), key) is not None
    return key[0] in model.connection_settings() and not is_sent


def _host(address: object) -> object:
    """An address less what does not choose its server."""
    if found := _WEB.fullmatch(str(address)):
        return found["scheme"].lower(), found["host"].lower()
    if found := _OTHER.fullmatch(str(address)):
        # These may name another host in their query. To some, a path or a recipient turns what
        # follows `://` from a key into a host.
        return *found.group("scheme", "host", "slash"), _RECIPIENTS.sub(r"\1", found["query"] or "")
    return str(address)


def _position(model: type[Component], key: KeyPath, variable: re.Match[str]) -> tuple[object, ...]:
    """What must stay as it is around a variable."""
    names, text = _names(key), variable.string
    before, after = text[: variable.start()], text[variable.end() :]
    if _is_address(model, key) and _is_only_copied(text):
        # In a query only its own parameter, and elsewhere all that comes before it.
        before = "?" + re.split("[?&]", before)[-1] if "?" in before else before
        secrecy = secrecy_at(credential_fields(model), key)
        return names[-1], secrecy, before, re.split("[/?&,]", after)[0]
    if _is_message(model, key) and _is_only_copied(text):
        return *names, *re.findall(r"\w+", before)[-1:]
    return *map(str.lower, names), text


@lru_cache(maxsize=16)
def _is_only_copied(template: str) -> bool:
    """Whether a template can do nothing with its variables but put them into the message."""
    from jinja2 import Environment, TemplateSyntaxError

    try:
        tokens = [each[1:] for each in Environment().lex(template) if each[1] != "whitespace"]
    except TemplateSyntaxError:
        return False
    statements = (tokens[n][1] for n in range(1, len(tokens)) if tokens[n - 1][0] == "block_begin")
    copied = names_in([text for kind, text in tokens if kind == "data"])
    return all(each in _CONDITIONS for each in statements) and copied == names_in(template)


def _is_address(model: type[Component], key: KeyPath) -> bool:
    return issubclass(model, Connector) and model.is_address(key)


def _is_message(model: type[Component], key: KeyPath) -> bool:
    is_template = secrecy_at(credential_fields(model), key) is Secrecy.TEMPLATE
    return is_template or any(name in MESSAGE_SETTINGS for name in key)


def _names(key: KeyPath) -> tuple[str, ...]:
    """Without positions in lists."""
    return tuple(each for each in key if isinstance(each, str))
