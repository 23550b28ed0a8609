"""A feed's way from its connection to its log."""

from collections.abc import Callable, Sequence, Set
from threading import Event

from pydantic import JsonValue

from wakeline.core.alarms import Alarms
from wakeline.core.errors import WakelineError
from wakeline.core.receiving import Receipt, ReceivingFeed
from wakeline.core.schema import Key
from wakeline.core.units import to_datetime
from wakeline.engine.intake.inbox import LogInbox
from wakeline.engine.intake.pace import PACE
from wakeline.engine.intake.supervisor import Supervisor
from wakeline.engine.intake.writer import LogWriter, Put
from wakeline.store.feed_log import FeedLog


class Receiver:
    def __init__(
        self,
        name: str,
        feed: ReceivingFeed,
        needs: Set[Key],
        log: FeedLog,
        *,
        backlog: Callable[[], int],
        identity: str,
        alarms: Alarms,
        wake: Callable[[], None],
    ) -> None:
        """`backlog` gives the bytes that wait to be read. `wake` is called after each commit."""
        self._name, self._feed, self._log = name, feed, log
        self.inbox = LogInbox(
            name,
            log,
            LogWriter(log, feed, needs),
            is_full=lambda: backlog() >= self._feed.max_backlog,
            identity=identity,
            alarms=alarms,
            wake=wake,
        )
        self.supervisor = Supervisor(name, feed, self.inbox)

    def start(self) -> None:
        if self.inbox.stop.is_set():
            self.inbox.stop = Event()
            self.supervisor = Supervisor(self._name, self._feed, self.inbox)
        self.supervisor.start()

    def stop(self) -> None:
        self.supervisor.stop()

    def change(self, feed: ReceivingFeed, needs: Set[Key]) -> None:
        """Read with other settings from now on, and connect with them at the next start."""
        with self.inbox.writing:
            self.inbox.writer, self._feed = LogWriter(self._log, feed, needs), feed

    def resend(self, records: Sequence[str]) -> Receipt:
        """Put the `record` texts of rejected rows through the feed again."""
        put = Put([record.encode() for record in records], is_resent=True)
        return self.inbox.submit(put, wait=False)

    @property
    def is_down(self) -> bool:
        return self.inbox.stop.is_set() or self.supervisor.brings_no_rows()

    @property
    def fatal(self) -> WakelineError | None:
        return self.supervisor.fatal

    @property
    def health(self) -> dict[str, JsonValue]:
        """`accepted` and `failures` are of this process."""
        inbox = self.inbox
        last_row = inbox.last_row and to_datetime(inbox.last_row).isoformat()
        return {
            "state": self._state,
            "cause": inbox.disk.cause or inbox.connection.cause or inbox.key_fields.cause or None,
            "last_row": last_row.replace("+00:00", "Z") if last_row else None,
            "accepted": inbox.accepted,
            "rejected": self._log.rejected,
            "failures": self.supervisor.failures,
        }

    @property
    def _state(self) -> str:
        inbox = self.inbox
        if inbox.stop.is_set() or not self.supervisor.is_started:
            return "stopped"
        if inbox.disk.cause:
            return "disk_full"
        if inbox.connection.cause:
            has_failed = self.supervisor.failures or self.fatal or inbox.connection.cause_from(PACE)
            return "down" if has_failed else "connecting"
        return "log_full" if inbox.is_full else "connected"
