"""Keeps a feed receiving: it connects again after every failure, and watches for alarms."""

import logging
import random
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from threading import Thread

from pydantic import BaseModel, SecretStr

from wakeline.core.errors import ConfigError, RunError, WakelineError, under, unexpected
from wakeline.core.receiving import ReceivingFeed
from wakeline.engine.intake.down_times import DownTimes
from wakeline.engine.intake.inbox import LogInbox
from wakeline.engine.intake.pace import PACE

log = logging.getLogger(__name__)

FIRST_PAUSE_S = 0.25
LONGEST_PAUSE_S = 30.0
REVIEW_EVERY_S = 0.25
_MOST_STOP_S = 10.0


class Supervisor:
    def __init__(self, name: str, feed: ReceivingFeed, inbox: LogInbox) -> None:
        self._name, self._feed, self._inbox = name, feed, inbox
        self._threads: list[Thread] = []
        self.failures = 0
        # Trying again would not help.
        self.fatal: ConfigError | None = None
        self.down_times = DownTimes(self.brings_no_rows)

    @property
    def is_started(self) -> bool:
        return bool(self._threads)

    def start(self) -> None:
        self._inbox.connection.report("It has not connected yet.")
        self._inbox.pace.interrupt()
        for job in (self._receive, self._watch):
            self._threads.append(Thread(target=job, name=f"feed {self._name}", daemon=True))
            self._threads[-1].start()

    def stop(self) -> None:
        self._inbox.stop.set()
        deadline = time.monotonic() + _MOST_STOP_S
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _receive(self) -> None:
        inbox, pause = self._inbox, FIRST_PAUSE_S
        with under("feeds", self._name):
            while (cause := self._until_failure()) and not inbox.stop.is_set():
                inbox.connection.review()
                if inbox.connection.is_over:
                    pause = FIRST_PAUSE_S
                if pause == FIRST_PAUSE_S:
                    log.warning("%s Trying again.", cause)
                inbox.connection.report(cause)
                self.failures += 1
                # Jitter keeps the clients of a server that comes back from arriving all at once.
                if inbox.stop.wait(pause * random.uniform(0.5, 1)):
                    return
                pause = min(pause * 2, LONGEST_PAUSE_S)

    def _until_failure(self) -> str | None:
        """Why the feed is down, if it is worth another try."""
        try:
            self._feed.receive(self._inbox)
        except ConfigError as error:
            error.message, error.hint = self._masked(error.message), self._masked(error.hint)
            self.fatal = error
            self._inbox.connection.report(error.message)
            return None
        except WakelineError as error:
            return self._masked(f"{error.message} {error.hint}".strip())
        except BaseException as error:
            return unexpected(error)
        return "The connection was closed."

    def _watch(self) -> None:
        inbox = self._inbox
        while not inbox.stop.wait(REVIEW_EVERY_S):
            self.down_times.look()
            if self._is_held_up():
                inbox.pace.interrupt()
            inbox.connection.report(inbox.pace.review(), PACE)
            inbox.key_fields.review()
            inbox.losses.review()
            with suppress(RunError):
                inbox.disk.review()
                inbox.pace.save()
                inbox.take_mail()

    def brings_no_rows(self) -> bool:
        if not self.is_started or self._is_held_up():
            return True
        return self._feed.is_overdue() or self._inbox.pace.is_overdue

    def _is_held_up(self) -> bool:
        inbox = self._inbox
        if inbox.connection.cause_from("") or inbox.disk.cause:
            return True
        return inbox.is_full or inbox.is_keyless

    def _masked(self, text: str) -> str:
        for secret in sorted(filter(None, _secrets(self._feed)), key=len, reverse=True):
            text = text.replace(secret, "***")
        return text


def _secrets(value: object) -> Iterator[str]:
    if isinstance(value, SecretStr):
        yield value.get_secret_value()
    elif isinstance(value, BaseModel | Mapping):
        for each in dict(value).values():
            yield from _secrets(each)
