"""How far each analytic has read a feed's log, and so what the log may let go of."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from wakeline.store.feed_log import FeedLog, Mark

_NOTE = "readers"


class Start(NamedTuple):
    mark: Mark
    # Of a replay, which each analytic plays for itself: the recording's time.
    played: int | None = None


class Readers:
    """An analytic's own cursor is the truth. These trail it, and place one that has none."""

    def __init__(self, log: FeedLog) -> None:
        self._log = log
        noted: Any = log.note(_NOTE)
        self._saved = noted or {}
        self.places = {name: Start(Mark(*mark), at) for name, (mark, at) in self._saved.items()}

    def place(self, analytic: str, start: Start) -> None:
        self.places[analytic] = start
        self.save()

    def advance(self, analytic: str, mark: Mark) -> None:
        if analytic in self.places:
            self.places[analytic] = self.places[analytic]._replace(mark=mark)

    def remove(self, analytic: str) -> None:
        if self.places.pop(analytic, None):
            self.save()

    def marks(self, analytics: Iterable[str]) -> list[Mark]:
        return [start.mark for name in analytics if (start := self.places.get(name))]

    def save(self) -> None:
        noted: Any = {name: [list(mark), at] for name, (mark, at) in self.places.items()}
        if noted != self._saved:
            self._log.set_note(_NOTE, noted)
            self._saved = noted
