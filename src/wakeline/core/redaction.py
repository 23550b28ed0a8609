"""What a secret looks like, and how it is taken out of text, addresses, settings and logs.

No other module knows either. There are three ways to tell a secret:

- A component declares it, by the type of a setting: `SecretStr`, `SecretAddress` or
  `MessageTemplate`. See `credential_fields`.
- The name beside it says so, as with `api_key=`. This guess also covers headers, misspelt settings
  and files that do not parse. It errs on the side of masking.
- Its value is known, because it came from a variable or from one of the above. A `Redactor` then
  takes it out of any text that may quote it.
"""

import logging
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from functools import cache
from typing import Annotated, Any, Self, get_args, get_origin
from urllib.parse import quote, quote_plus, unquote, urlsplit

from pydantic import BaseModel, SecretStr

from wakeline.core.errors import CURRENT_KEY

# Where in a text a secret starts and ends.
TextRange = tuple[int, int]
_Key = tuple[str | int, ...]

MASK = "***"
# In what the API shows of an item. Sent back, it stands for the saved credential.
FILE_MASK = "********"


# What components declare


class Secrecy(Enum):
    """How much of a setting is secret."""

    WHOLE = auto()
    ADDRESS = auto()
    TEMPLATE = auto()


# An address of which the password and parameters such as `token` are secret, but not the host.
SecretAddress = Annotated[SecretStr, Secrecy.ADDRESS]
# A message to send, in which a credential may stand beside its name.
MessageTemplate = Annotated[str, Secrecy.TEMPLATE]

# By the names that lead to a setting, with `*` for any key of a mapping.
CredentialFields = Mapping[tuple[str, ...], Secrecy]


@cache
def credential_fields(model: type[BaseModel]) -> CredentialFields:
    """The settings, at any depth, whose types say that they hold credentials."""
    return dict(_declared(model, (), frozenset()))


def _declared(
    annotation: Any, path: tuple[str, ...], around: frozenset[type]
) -> Iterator[tuple[tuple[str, ...], Secrecy]]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if marks := [each for each in arguments if isinstance(each, Secrecy)]:
        yield path, marks[0]
    elif isinstance(origin, type) and issubclass(origin, Mapping) and arguments:
        yield from _declared(arguments[-1], (*path, "*"), around)
    elif origin is not None:
        for each in arguments:
            yield from _declared(each, path, around)
    elif isinstance(annotation, type) and issubclass(annotation, SecretStr):
        yield path, Secrecy.WHOLE
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items() if annotation not in around else ():
            inner = (*path, field.alias or name)
            yield from _declared(field.rebuild_annotation(), inner, around | {annotation})


def secrecy_at(fields: CredentialFields, key: _Key) -> Secrecy | None:
    """What is declared of a setting as it is written, or of one that it lies within."""
    names = _names_in(key)
    for path, secrecy in fields.items():
        pairs = zip(path, names, strict=False)
        if len(path) <= len(names) and all(declared in (name, "*") for declared, name in pairs):
            # A message that is written as a mapping or list is sent as JSON. Its names tell.
            is_json = path == key[:1] != key and path[0] in MESSAGE_SETTINGS
            return None if is_json and secrecy is Secrecy.WHOLE else secrecy
    return None


def _secret_values(value: object, key: _Key = ()) -> Iterator[tuple[_Key, str]]:
    if isinstance(value, SecretStr):
        yield key, value.get_secret_value()
    elif isinstance(value, BaseModel | Mapping):
        for name, each in dict(value).items():
            yield from _secret_values(each, (*key, name))
    elif isinstance(value, list | tuple):
        # Not into other lists, which may be thousands of inline rows.
        for each in value if value and isinstance(value[0], SecretStr | BaseModel) else ():
            yield from _secret_values(each, key)


# The guess by name

_SECRET_WORD = (
    r"pas+w|pwd|passphrase|\bpass\b|\bpw\b|secret|token|credential|signature|key\d?\b|key_?id"
)
_SECRET_SETTING = re.compile(rf"(?!.*_url$).*(?:{_SECRET_WORD})|sasl\..*config$", re.IGNORECASE)
_SECRET_IN_MESSAGE = re.compile(
    rf".*(?:{_SECRET_WORD}|auth(?!or(?!i[sz]ation))|session_?id|app_?id|\bsig\b|\bjwt\b)",
    re.IGNORECASE,
)
# In a request for data, where anything may be called anything.
_SECRET_PARAMETER = re.compile(
    rf"{_SECRET_IN_MESSAGE.pattern}|.*(?:auth|session|\bcode\b)|username$", re.IGNORECASE
)
_HARMLESS_HEADER = re.compile(r"accept(-\w+)?|content-type|user-agent|cache-control", re.IGNORECASE)
MESSAGE_SETTINGS = ("body", "send")
_TELLING_LINE = re.compile(
    rf"(?:{_SECRET_WORD}|auth|headers|url|path|\bto\b|body|send)[\w\"' -]{{0,40}}[:=]|://",
    re.IGNORECASE,
)

_USER = re.compile(
    r"^\s*[\w+.-]+://(?:[^:/?#]*:(?!\d+(?:[/?#]|$))(?P<a>[^?]*|[^/]*)|(?P<b>[^:/?#]*))@"
)
_PARAMETER = re.compile(r"(?:^|[?&;\s])([\w.-]{1,100}) ?= ?('(?:[^'\\]|\\.)*'|[^&#\s]+)")

# A statement that only names a text is left to be searched.
_TAG = re.compile(
    r"\{\{.*?(?:\}\}|\Z)|\{%(?![-+]?\s*set\s+\w+\s*=\s*[\"']).*?(?:%\}|\Z)", re.DOTALL
)
_FIELD, _STATEMENT = "\0", "\1"
_NAME = r"(?P<name>[\w.:%\[\]-]{1,100})"
_QUOTED = r"""(?P<quote>["'])(?P<value>(?:(?!(?P=quote))[^\\]|\\.)*+)(?P=quote)"""
_ELEMENT_TEXT = r">\s*+(?:<!\[CDATA\[)?+(?P<value>[^<]*?[^<\s])\s*+(?:\]\]>\s*)?</"
# Compiled on first use, since most runs have no template.
_NAMED_VALUES = (
    # JSON
    rf'"{_NAME}"\s*:\s*{_QUOTED}',
    rf'"{_NAME}"\s*:\s*(?P<value>[\d*]+)',
    # A form or a query, and a form in parts
    rf"""(?:^|[?&;\s\x01]){_NAME}=(?P<value>[^&\s"'<>\\\x01]+)""",
    rf'name="{_NAME}"\r?\n\r?\n(?P<value>[^\r\n]+)',
    # XML
    rf"<{_NAME}(?:\s[^<>]*+)?{_ELEMENT_TEXT}",
    rf"\s{_NAME}\s*=\s*{_QUOTED}",
    # A name that is itself a value: <add name="key" value="...">, and the same in JSON
    rf'="{_NAME}"\s*{_ELEMENT_TEXT}',
    rf'"{_NAME}"[\s,]*+"?[vV]alue"?\s*[:=]\s*{_QUOTED}',
    r"""(?P<name>)://[^\s:/?#"']*+:(?P<value>[^\s/@"']++)@""",
)


def is_secret_setting(key: _Key, text: str, secrecy: Secrecy | None, has_password: bool) -> bool:
    """Whether all of a setting is secret. `has_password` is whether one stands beside it."""
    names = _names_in(key)
    setting, name = names[0], names[-1]
    if setting == "headers":
        return not _HARMLESS_HEADER.fullmatch(name)
    if secrecy:
        return secrecy is Secrecy.WHOLE
    if setting in MESSAGE_SETTINGS:
        return len(key) == 1 or any(map(_SECRET_PARAMETER.match, names[1:]))
    if setting == "parameters":
        return bool(_SECRET_PARAMETER.match(name))
    if name == "username":
        # Some brokers and APIs take a token as the user.
        return not has_password
    if names[-2:] == ["tls", "key"]:
        return "PRIVATE KEY" in text
    # Any part of an address to notify may be the secret.
    return setting == "to" or bool(_SECRET_SETTING.match(name))


def secrets_in_setting(key: _Key, text: str, secrecy: Secrecy | None) -> list[TextRange]:
    """The secret parts of a setting that is not masked whole."""
    names = _names_in(key)
    if secrecy is Secrecy.TEMPLATE:
        return _secrets_in_template(text)
    is_address = names[-1] == "url" or ("://" in text and names[0] != "subject")
    if names[0] in MESSAGE_SETTINGS:
        return _secrets_in_template(text) or (_secrets_in_address(text) if is_address else [])
    return _secrets_in_address(text) if secrecy or is_address else []


def masked_lines(text: str) -> str:
    """For a text that is not YAML: masks all after any word that may lead to a credential."""
    lines, depth = [], None
    for line in text.split("\n"):
        indent = len(line) - len(line.lstrip())
        is_below = depth is not None and (indent > depth or line.lstrip()[:1] in ("", "-"))
        if is_below:
            line = line[:indent] + FILE_MASK if line.strip() else line
        elif found := _TELLING_LINE.search(line):
            rest, depth = line[found.end() :], indent
            line = f"{line[: found.end()]} {FILE_MASK}" if rest.strip() else line
        else:
            depth = None
        lines.append(line)
    return "\n".join(lines)


def public_address(address: str) -> str:
    """Without its user, password and query, so that a message can name it."""
    return re.sub(r"(?<=://)[^/]*@", "", address).partition("?")[0]


def _names_in(key: _Key) -> list[str]:
    return [part for part in key if isinstance(part, str)] or [""]


def _secrets_in_address(text: str) -> list[TextRange]:
    ranges = []
    if user := _USER.match(text):
        # On the web, a user with no password is a token.
        is_token = user["b"] is not None and text.lstrip().lower().startswith(("http", "ws"))
        ranges += [user.span("b")] if is_token else [user.span("a")] if user["a"] else []
    for found in _PARAMETER.finditer(text, user.end() if user else 0):
        if _SECRET_PARAMETER.match(found[1]) and found[1] != "sslkey" and found[2][0] != "{":
            ranges.append(found.span(2))
    return ranges


def _secrets_in_template(template: str) -> list[TextRange]:
    """In JSON, a form, XML or prose with links. A value that a row fills in is none."""
    text = _TAG.sub(
        lambda tag: (_FIELD if tag[0][1] == "{" else _STATEMENT) * len(tag[0]), template
    )
    found = {
        each.span("value")
        for pattern in _NAMED_VALUES
        for each in re.finditer(pattern, text)
        if (not each["name"] or _SECRET_IN_MESSAGE.match(each["name"]))
        and each["value"].strip()
        and not {_FIELD, _STATEMENT} & {*each["value"]}
    }
    ranges: list[TextRange] = []
    for start, end in sorted(found, key=lambda each: (each[0], -each[1])):
        if not ranges or start >= ranges[-1][1]:
            ranges.append((start, end))
    return ranges


# Known values

# Masking a shorter guess would garble messages, and so give it away.
_SHORTEST_GUESS = 4
# A variable need not hold a secret. A shorter value is masked only where it stands alone.
_SHORTEST_VARIABLE_IN_A_WORD = 6


class Redactor:
    """Takes the values that it was told of out of any text, be they quoted or part of an address.

    One thread may add to it while others redact.
    """

    def __init__(self, *secrets: str | None, mask: str = MASK) -> None:
        self._mask = mask
        # By each form of a value: its pattern, and what takes its place. Replaced, never changed.
        self._forms: dict[str, tuple[str, str]] = {}
        self._compiled: tuple[object, re.Pattern[str]] | None = None
        # By setting, the words in its variables' values, each with its variable.
        self._words: dict[_Key, dict[str, str]] = {}
        self._add(form for each in secrets if each for form in _forms_of(each))

    @classmethod
    def of(cls, component: BaseModel) -> Self:
        """For what a connector says of its own failures: masks each `SecretStr` that it has."""
        return cls(*(value for _, value in _secret_values(component)))

    @classmethod
    def of_request(cls, url: str, headers: Mapping[str, str], template: str = "") -> Self:
        """For the reply of a server that may quote a request, any part of which may be secret."""
        address, redactor = urlsplit(url), cls()
        parts = [address.hostname or "", address.password or "", *address.path.split("/")]
        parts += [pair.split("=", 1)[-1] for pair in address.query.split("&")]
        parts += [template[start:end] for start, end in _secrets_in_template(template)]
        for name, value in headers.items():
            parts += [] if name.lower() in ("content-type", "user-agent") else value.split()
        redactor.add_guesses(parts)
        return redactor

    def add_guesses(self, texts: Iterable[str]) -> None:
        """Texts that may be secret. Very short ones are left alone."""
        long = (each for each in texts if len(each) >= _SHORTEST_GUESS)
        self._add(form for each in long for form in _forms_of(each) if len(form) >= _SHORTEST_GUESS)

    def add_credentials(self, component: BaseModel) -> None:
        """For all that a run says. Hosts and headers such as a version stay readable there."""
        fields = credential_fields(type(component))
        self.add_guesses(
            value
            for key, value in (_secret_values(component) if fields else ())
            if secrecy_at(fields, key) is not Secrecy.ADDRESS
            and (key[0] != "headers" or _SECRET_PARAMETER.match(str(key[-1])))
        )

    def add_variable(self, name: str, value: str) -> None:
        """`${NAME}` takes the value's place. It is noted for the setting that is being read."""
        words = self._words.setdefault(CURRENT_KEY.get(), {})
        words |= dict.fromkeys(re.findall(r"\w{3,}", value), name)
        forms = {}
        for form in _forms_of(value):
            pattern = re.escape(form)
            if len(form) < _SHORTEST_VARIABLE_IN_A_WORD and not self._is_masked_anywhere(form):
                pattern = rf"(?<!\w){pattern}(?!\w)"
            forms[form] = pattern, f"${{{name}}}"
        self._forms = self._forms | forms

    def redact(self, text: str) -> str:
        if not (forms := self._forms):
            return text
        compiled = self._compiled
        if compiled is None or compiled[0] is not forms:
            longest_first = (forms[each][0] for each in sorted(forms, key=len, reverse=True))
            compiled = self._compiled = forms, re.compile("|".join(longest_first))
        return compiled[1].sub(lambda found: forms[found[0]][1], text)

    def redact_error(self, text: str, key: _Key) -> str:
        """A complaint about a setting may quote any word of its variables, in any case."""
        text = self.redact(text)
        for word, name in list(self._words.get(key, {}).items()):
            text = re.sub(rf"(?<![\w{{]){word}\b", f"${{{name}}}", text, flags=re.IGNORECASE)
        return text

    def _add(self, forms: Iterable[str]) -> None:
        # A variable's name says more than a mask, so it stays.
        known, unknown = self._forms, ("", self._mask)
        self._forms = known | {f: (re.escape(f), known.get(f, unknown)[1]) for f in forms}

    def _is_masked_anywhere(self, form: str) -> bool:
        return form in self._forms and self._forms[form][0] == re.escape(form)


def _forms_of(value: str) -> Sequence[str]:
    """A message may show a value as it is, within quotes, or as part of an address."""
    encoded = value.encode(errors="backslashreplace")
    in_address = (quote(encoded, safe=""), quote_plus(encoded), unquote(value))
    forms = (value, value.strip(), repr(value)[1:-1], *in_address) if value.strip() else ()
    return [form for form in forms if form.strip()]


# Libraries' logs

# These log whole addresses, signatures included.
HTTP_LOGGERS = (
    "httpx",
    *(f"httpcore.{each}" for each in ("connection", "http11", "http2", "proxy")),
)

_diverted_to: ContextVar[list[logging.LogRecord] | None] = ContextVar("diverted", default=None)


@contextmanager
def diverted(*loggers: str) -> Iterator[list[logging.LogRecord]]:
    """This thread's records go to the list alone. Other users of the libraries keep their logs."""
    for name in loggers:
        logging.getLogger(name).addFilter(_divert)
    records: list[logging.LogRecord] = []
    token = _diverted_to.set(records)
    try:
        yield records
    finally:
        _diverted_to.reset(token)


def hear_everything(name: str) -> None:
    """Have `diverted` catch this logger's debug records too, without showing them to others."""
    logger = logging.getLogger(name)
    if (level := logger.level) != logging.DEBUG:
        logger.addFilter(_divert)
        logger.addFilter(lambda record: record.levelno >= (level or logging.root.level))
        logger.setLevel(logging.DEBUG)


def _divert(record: logging.LogRecord) -> bool:
    if (records := _diverted_to.get()) is not None:
        # What the library was handling as it logged says more than its words.
        record.exc_info = sys.exc_info()
        records.append(record)
    return records is None
