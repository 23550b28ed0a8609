"""The times that belong to one run of an analytic, and how they are spelt in paths and URLs."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple
from urllib.parse import quote
from zoneinfo import ZoneInfo

from wakeline.core.errors import ConfigError
from wakeline.core.units import SECOND, to_datetime, to_instant

# Not after `$`, which makes it an environment variable.
PLACEHOLDER = re.compile(r"(?<!\$)\{(run_time|previous_run_time)(?::([^{}]*))?\}")

# The directives that mean the same on every system.
_PATTERN = re.compile(r"(?!.*\.\.)(?:%[YymdHMSfjGVuUWwaAbBIpzZF][^%]*)+")
EPOCHS = {"epoch_s": SECOND, "epoch_ms": SECOND // 1000}
_YEARS = range(1900, 3000)


class Span(NamedTuple):
    """From `start` until just before `end`."""

    start: int
    end: int


@dataclass(frozen=True)
class RunContext:
    """When a run was scheduled, or else started, and the same of the last that succeeded."""

    run_time: int
    previous_run_time: int | None = None
    # Whether it goes back to an earlier time, so that it makes up for no missed run.
    is_rerun: bool = False
    # Whether its steps go on from the state that the last run left.
    carries_state: bool = False
    # While no run has succeeded, the time of the first that was tried.
    first_run_time: int | None = None

    def fill(self, text: str, zone: str, *, is_url: bool) -> str:
        """A path or URL with its placeholders replaced. Before the first run lies 1970."""

        def spelt(found: re.Match[str]) -> str:
            name, pattern = found.groups()
            time = self.run_time if name == "run_time" else self.previous_run_time or 0
            if pattern is None:
                # Not every file system takes a colon.
                return iso(time) if is_url else re.sub("[-:]", "", iso(time))
            shown = _formatted(time, pattern, zone)
            return quote(shown, safe="/:") if is_url else shown

        return PLACEHOLDER.sub(spelt, text)


def iso(time: int) -> str:
    return to_datetime(time).strftime("%Y-%m-%dT%H:%M:%SZ")


def parse_time(value: datetime | str) -> int:
    """A time with no offset is UTC."""
    try:
        moment = datetime.fromisoformat(value) if isinstance(value, str) else value
    except ValueError:
        raise ConfigError(f"'{value}' is not a time such as 2026-01-15T08:00:00Z.") from None
    if moment.year not in _YEARS:
        raise ConfigError(f"'{value}' is not in the years {_YEARS[0]} to {_YEARS[-1]}.")
    return to_instant(moment)


def _formatted(time: int, pattern: str, zone: str) -> str:
    if pattern in EPOCHS:
        return str(time // EPOCHS[pattern])
    if not _PATTERN.fullmatch(pattern) or not pattern.isprintable():
        raise ConfigError(
            f"'{pattern}' is not a pattern for a time.",
            hint="Write one such as `%Y-%m-%d` or `%G-W%V`, or `epoch_s` or `epoch_ms`.",
        )
    return to_datetime(time).astimezone(ZoneInfo(zone)).strftime(pattern)
