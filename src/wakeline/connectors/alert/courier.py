"""Sends the messages of one `alert` output to one `to`, by way of `notify`.

- It has a thread of its own, so a mail server that hangs keeps no alert from the inbox, and none
  from being escalated.
- A run has couriers, and so has the server, which sends while no run does. A lock on a file lets
  one of them send at a time.
- Reminders or escalations that are due together, for the same people, go as one message.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from threading import Event, Lock, Thread
from typing import NamedTuple

import orjson
import polars as pl
from filelock import FileLock, Timeout
from pydantic import SecretStr

from wakeline.connectors.alert.wording import Text, Wording
from wakeline.connectors.notify import NotifyOutput
from wakeline.connectors.template import as_text
from wakeline.core import retry
from wakeline.core.clock import wall_time
from wakeline.core.errors import WakelineError, unexpected
from wakeline.core.redaction import Redactor
from wakeline.core.units import MINUTE, SECOND
from wakeline.plugin import (
    REVISION,
    SENT,
    SERVED,
    TIME,
    Appender,
    Delivery,
    NotDelivered,
    PartlyDelivered,
    RunError,
    Schema,
)
from wakeline.store.alerts.messages import Channel, Message, MessageQueue
from wakeline.store.alerts.store import AlertStore

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.5
_WAIT_AT_STOP_S = 2.0
# After a start, rows that came meanwhile get so long to clear their alerts before a reminder goes.
_SETTLES = 10 * SECOND
_READ_AT_ONCE = 20_000
_MOST_APART = 3
# Another process may have a newer version of the output, which names someone.
_GIVES_UP_AFTER = MINUTE
_LONGEST_CAUSE = 500
_SUBJECT, _BODY = "alert_subject_", "alert_body_"
_WAITING = "%s The messages of '%s' wait, and are tried again."
_NOBODY = "The output no longer names anyone to send it to."


class Route(NamedTuple):
    output: str
    to: Sequence[SecretStr]
    # How long an alert may go unanswered before they hear of it, again or for the first time.
    after: int | None


class Courier:
    def __init__(
        self, root: Path, rule: int, channel: Channel, route: Route, wording: Wording
    ) -> None:
        self.route, self._wording, self._store = route, wording, AlertStore(root)
        self.queue = MessageQueue(self._store, rule, channel)
        self._lock_file = self._store.path.with_suffix("") / f"{rule}-{channel}.lock"
        self._thread = Thread(target=self._run, name=f"alerts {channel}", daemon=True)
        self._woken, self._stopped, self._sending = Event(), Event(), Lock()
        self._backoff = retry.Backoff(retry.OUTPUTS)
        # By key, the recipients whose messages wait while the others are served.
        self._deferred: dict[str, retry.Backoff] = {}
        # Each message up to this one has been tried, and waits only for those.
        self._tried = 0
        self._cause = ""
        self._began = wall_time()

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopped.set()
        self._woken.set()

    def join(self) -> None:
        """A message that takes longer is sent again by the next courier."""
        if self._thread.ident is None:
            self._store.close()
        else:
            self._thread.join(_WAIT_AT_STOP_S)

    def flush(self) -> None:
        """At the end of a run, from any thread. Raises RunError if a message is left."""
        with self._sending:
            self._deferred.clear()
            self._tried = 0
            if self._send_waiting() and self.queue.has_waiting:
                raise NotDelivered(self._cause)

    def send_due(self, now: int) -> None:
        """Raises RunError if no message can go out."""
        with self._sending:
            if (after := self.route.after) and now - self._began >= min(after, _SETTLES):
                self.queue.add_due(after, now)
            if not self.route.to:
                if self.queue.has_waiting:
                    self.queue.give_up(_NOBODY, now - _GIVES_UP_AFTER, now)
            elif self._backoff.is_due:
                self._send_waiting()

    def _run(self) -> None:
        logged = ""
        with closing(self._store):
            while not self._stopped.is_set():
                self._woken.clear()
                try:
                    self.send_due(wall_time())
                except Exception as error:
                    is_known = isinstance(error, WakelineError)
                    cause = str(error) if is_known else unexpected(error)
                    if cause != logged:
                        log.warning(_WAITING, cause, self.route.output)
                    logged = cause
                    if self._backoff.is_due:
                        self._backoff.failed()
                self._woken.wait(_LOOK_EVERY_S)

    def _send_waiting(self) -> bool:
        """False if another process is at it."""
        if not self.queue.has_waiting:
            self._deferred.clear()
            return True
        if not self._deferred or any(each.is_due for each in self._deferred.values()):
            self._tried = 0
        with self._turn() as has_turn:
            while has_turn and (messages := self.queue.waiting(self._tried, _READ_AT_ONCE)):
                for numbers in self._in_groups(messages):
                    if self._stopped.is_set():
                        return True
                    # An answer or a correction may have come meanwhile.
                    if owed := self.queue.begin(numbers):
                        self._send(owed)
                self._tried = messages[-1].number
        # One that is due and was not tried has nothing waiting any more.
        self._deferred = {key: each for key, each in self._deferred.items() if not each.is_due}
        return has_turn

    @contextmanager
    def _turn(self) -> Iterator[bool]:
        try:
            self._lock_file.parent.mkdir(exist_ok=True)
            lock = FileLock(self._lock_file, timeout=0).acquire()
        except Timeout:
            yield False
        except OSError as error:
            raise RunError(f"Cannot use '{self._lock_file}': {error.strerror}.") from None
        else:
            with lock:
                yield True

    def _in_groups(self, messages: list[Message]) -> list[list[int]]:
        """The numbers of those that go as one."""
        alike = defaultdict[object, list[int]](list)
        for each in messages:
            is_news = each.kind not in ("reminder", "escalation")
            key = each.number if is_news else (each.served, *self._addressees(each))
            alike[key].append(each.number)
        groups = [each for each in alike.values() if len(each) > _MOST_APART]
        apart = ([n] for each in alike.values() if len(each) <= _MOST_APART for n in each)
        return sorted([*groups, *apart])

    def _send(self, messages: list[Message]) -> None:
        first, numbers, now = messages[0], [each.number for each in messages], wall_time()
        words, inbox = self._wording, self._store.inbox
        text = words.of_many(messages, inbox) if messages[1:] else words.of_one(first, now, inbox)
        served, waits_for, cause, refusal = set(first.served.split()), set[str](), None, None
        try:
            self._appender.deferred = {k for k, each in self._deferred.items() if not each.is_due}
            self._appender.append(self._row(first, text, now), None)
        except PartlyDelivered as outcome:
            waits_for = set(outcome.deferred)
            served = {*outcome.recipients} - waits_for
            refusal = self._shown(outcome.message) or None
            for key, why in outcome.deferred.items():
                if why:
                    self._cause = self._shown(why)
                    self._deferred.setdefault(key, retry.Backoff(retry.OUTPUTS)).failed()
            cause = self._cause if waits_for else None
        except WakelineError as error:
            self._cause = self._shown(error.message)
            self.queue.end(numbers, wall_time(), served=served, cause=self._cause)
            self.queue.explain(self._cause)
            raise NotDelivered(self._cause) from None
        self._backoff.reset()
        self.queue.end(numbers, wall_time(), served=served, cause=cause, refusal=refusal)

    def _row(self, message: Message, text: Text, now: int) -> pl.DataFrame:
        texts = dict(zip(self._fields, self._addressees(message), strict=True))
        texts |= {_SUBJECT: text.subject, _BODY: text.body}
        texts |= {REVISION: text.revision, SERVED: message.served}
        kinds = dict.fromkeys(texts, pl.String()) | dict.fromkeys((TIME, SENT), pl.Int64())
        return pl.DataFrame([{**texts, TIME: text.time, SENT: now}], kinds)

    def _addressees(self, message: Message) -> list[str | None]:
        """The values of the fields that name recipients. A phone number may be a float."""
        fields = orjson.loads(message.json) if self._fields else {}
        values = (fields.get(name) for name in self._fields)
        return [None if each is None else as_text(each) for each in values]

    def _shown(self, cause: str) -> str:
        return Redactor.of(self._notify).redact(cause)[:_LONGEST_CAUSE]

    @cached_property
    def _fields(self) -> list[str]:
        return self._notify.recipient_fields

    @cached_property
    def _notify(self) -> NotifyOutput:
        subject, body = (f"{{{{ {name} }}}}" for name in (_SUBJECT, _BODY))
        return NotifyOutput(to=self.route.to, subject=subject, body=body)

    @cached_property
    def _appender(self) -> Appender:
        schema = Schema(dict.fromkeys((*self._fields, _SUBJECT, _BODY), pl.String()))
        return self._notify.appender(schema, Delivery("alerts", self._lock_file.parent))
