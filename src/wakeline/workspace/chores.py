"""Work that the server does again and again. One piece that fails holds up no other."""

import logging
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from wakeline.core.errors import WakelineError, unexpected

log = logging.getLogger(__name__)


class Chores:
    def __init__(self) -> None:
        self._said: dict[Hashable, str] = {}

    @contextmanager
    def apart(self, chore: Hashable) -> Iterator[None]:
        """An error inside is logged, unless it is the one that this chore last had."""
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, WakelineError) else unexpected(error)
            if cause != self._said.get(chore):
                log.error("%s", cause)
            self._said[chore] = cause
        else:
            self._said.pop(chore, None)
