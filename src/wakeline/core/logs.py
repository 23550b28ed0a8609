"""What those who show or collect the package's log have in common."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from wakeline.core.errors import CURRENT_KEY


def item_prefix() -> str:
    """Names the feed, source, step or output that is being worked on, if there is one."""
    return "".join(f"{name}: " for name in CURRENT_KEY.get()[1:2])


def heading(record: logging.LogRecord) -> str:
    """What goes before a message on a terminal, as in `warning: vans: `."""
    level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
    return level + item_prefix()


@contextmanager
def warnings_to(hear: Callable[[str], object]) -> Iterator[None]:
    log, handler = logging.getLogger("wakeline"), _Warnings(hear)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


class _Warnings(logging.Handler):
    def __init__(self, hear: Callable[[str], object]) -> None:
        super().__init__(logging.WARNING)
        self._hear = hear

    def emit(self, record: logging.LogRecord) -> None:
        self._hear(record.getMessage())
