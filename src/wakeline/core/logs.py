"""What those who show or collect the package's log have in common."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from wakeline.core.errors import CURRENT_KEY, under

# Inside `restating`, where whoever keeps warnings for a status puts them meanwhile.
RESTATED: ContextVar[list[str] | None] = ContextVar("restated", default=None)
# Each is told a topic, and the warnings that now take the place of its earlier ones.
ON_RESTATED: list[Callable[[str, list[str]], None]] = []
# The analytic for which the server is working.
SPEAKER = ContextVar("speaker", default="")
# As a record's `extra`: it tells of something that happened, and not of how things stand. So it is
# shown each time, and kept in no status.
EVENT = {"is_event": True}

# What another process has logged: the setting that it was about, its level and its text.
Said = list[tuple[tuple[str | int, ...], int, str]]

_INVISIBLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def is_event(record: logging.LogRecord) -> bool:
    return EVENT.keys() <= vars(record).keys()


def say_again(said: Said) -> None:
    for key, level, text in said:
        with under(*key):
            logging.getLogger("wakeline").log(level, "%s", text)


@contextmanager
def speaking_for(analytic: str) -> Iterator[None]:
    """The server's log names it, as a worker's would."""
    token = SPEAKER.set(analytic)
    try:
        yield
    finally:
        SPEAKER.reset(token)


@contextmanager
def restating(topic: str) -> Iterator[None]:
    """Round work that warns anew of all that is amiss with a topic, as loading a file does.

    If it fails, what it worked on stays as it was, and so do the warnings.
    """
    warnings: list[str] = []
    token = RESTATED.set(warnings)
    try:
        yield
    finally:
        RESTATED.reset(token)
    for hear in ON_RESTATED:
        hear(topic, warnings)


def withdraw(topic: str) -> None:
    """Its trouble is over, so its warnings leave the status."""
    for hear in ON_RESTATED:
        hear(topic, [])


def printable(text: str) -> str:
    """The text with nothing in it that a terminal would obey, but for line ends."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def visible(text: str) -> str:
    """Printable on one line, and with nothing that would turn the text around."""
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)


def item_prefix() -> str:
    """Names the feed, source, step or output that is being worked on, if there is one."""
    return "".join(f"{name}: " for name in CURRENT_KEY.get()[1:2])


def heading(record: logging.LogRecord) -> str:
    """What goes before a message on a terminal, as in `warning: vans: `."""
    level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
    return (f"[{SPEAKER.get()}] " if SPEAKER.get() else "") + level + item_prefix()


@contextmanager
def warnings_to(hear: Callable[[str], object]) -> Iterator[None]:
    log, handler = logging.getLogger("wakeline"), _WarningsHandler(hear)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


class _WarningsHandler(logging.Handler):
    def __init__(self, hear: Callable[[str], object]) -> None:
        super().__init__(logging.WARNING)
        self._hear = hear

    def emit(self, record: logging.LogRecord) -> None:
        self._hear(record.getMessage())
