"""What went wrong with single records while one payload was decoded."""

import logging
from collections.abc import Sequence

import polars as pl

from wakeline.core.rejects import REJECTS, no_rejects
from wakeline.formats.decoders.limits import MAX_UNREADABLE, too_many_unreadable
from wakeline.formats.decoders.payload import Payload

log = logging.getLogger(__name__)

LONGEST_RECORD = 10_000
_MOST_NAMED = 10


class Ledger:
    def __init__(self, payload: Payload, unit: str) -> None:
        self.payload = payload
        # What the numbers count: "line", "record", "feature".
        self.unit = unit
        self._entries: list[tuple[int, str, str, bool]] = []

    def reject(self, number: int, reason: str, record: str, *, dropped: bool = True) -> None:
        if len(self._entries) >= MAX_UNREADABLE and self.payload.is_screened:
            raise too_many_unreadable(self.payload)
        self._entries.append((number, reason, record[:LONGEST_RECORD], dropped))

    def rejects(self) -> pl.DataFrame:
        if not self._entries:
            return no_rejects()
        rows = [(self.payload.place(self.unit, n), *rest) for n, *rest in sorted(self._entries)]
        return pl.DataFrame(rows, schema=REJECTS, orient="row")

    def warn_of_open_rings(self, numbers: Sequence[int]) -> None:
        if numbers:
            named = ", ".join(f"{self.unit} {number}" for number in numbers[:_MOST_NAMED])
            rest = f" and {len(numbers) - _MOST_NAMED} more" if numbers[_MOST_NAMED:] else ""
            log.warning("%s: closed an open ring in %s%s.", self.payload, named, rest)
