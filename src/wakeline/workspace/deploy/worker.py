"""A worker, and the process that it runs in, as the server sees them.

Nothing here waits without a limit for a process that hangs. Killing one loses nothing.
"""

import itertools
import multiprocessing
import os
import secrets
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Event, Lock, Thread

from wakeline.feeds.host import FeedHost
from wakeline.workspace.deploy.version import Version
from wakeline.workspace.errors import ConflictError
from wakeline.workspace.status import Problem
from wakeline.workspace.worker import messages, threads
from wakeline.workspace.worker.messages import (
    Assignment,
    Ended,
    News,
    Order,
    ProgressReport,
    Pulse,
    Reply,
    Tapped,
    Wake,
)
from wakeline.workspace.worker.process import main

# Then the process of a worker that was told to stop is killed. Rows wait for one that only moves.
STOP_PATIENCE_S = 15.0
_MOVE_PATIENCE_S = 6.0
_ANSWER_PATIENCE_S = 2.0
_WARNINGS_KEPT = 20
# Wake-ups that come sooner after one another would find their analytic still at work.
_SHORTEST_STEP_S = 0.003
_HEARTBEAT_S = 1.0
_LOOK_EVERY_S = 0.1
_LONGEST_LAST_WORDS = 2**16

_WAKE = Wake()
_numbers = itertools.count(1)


class Worker:
    def __init__(
        self,
        version: Version,
        job: Assignment,
        process: "WorkerProcess",
        feeds_up_since: Mapping[str, int],
        changed: Callable[[], None],
    ) -> None:
        """`changed` is called, from another thread, when it is ready, has started or has ended."""
        self.version, self.assignment, self._process = version, job, process
        self._feeds_up_since, self._changed = feeds_up_since, changed
        self.name, self.hosted = job.draft.file.path.stem, version.hosted
        self.number, self.pid = next(_numbers), process.pid
        # No other has it, under this server or the next.
        self.id = secrets.token_hex(8)
        self._spawned = time.monotonic()
        self.is_ready = False
        # Whether it may have the saved state.
        self._has_state = job.run is not None
        # When its deployment first saw that it had taken up the saved state.
        self.started: float | None = None
        self.progress: ProgressReport | None = None
        # Warnings of what has happened; by topic, those of how things stand; and all of the latter
        # that there have lately been.
        self._warned = deque[str](maxlen=_WARNINGS_KEPT)
        self._standing: dict[str, tuple[str, ...]] = {}
        self._stood = deque[str](maxlen=50 * _WARNINGS_KEPT)
        # The pool wants it replaced by one in another process.
        self.must_move = False
        # What it has said of its end, while its process may yet do something for it.
        self.result: Ended | None = None
        # Set once nothing of it is left.
        self.ended: Ended | None = None
        self._stopped_at: float | None = None
        self._is_stopping, self._has_ended = Event(), Event()
        self._unconfirmed = deque[Event]()
        self._tapping, self._tapped = Lock(), SimpleQueue[Tapped]()

    @property
    def warnings(self) -> list[str]:
        standing = (text for texts in self._standing.values() for text in texts)
        return list(dict.fromkeys([*standing, *self._warned]))

    @property
    def was_stopped(self) -> bool:
        return self._stopped_at is not None

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._spawned

    @property
    def vitals(self) -> messages.Vitals:
        """When its process last said."""
        pulse = self._process.pulse
        return (pulse and pulse.vitals.get(self.number)) or messages.Vitals()

    @property
    def idle_s(self) -> float:
        """For how long no step is known to have ended."""
        return time.monotonic() - self._process.heard_at + self.vitals.step_s

    @property
    def is_spent(self) -> bool:
        """Whether it has nothing left to finish, and so may as well be killed."""
        return self.result is not None or (self.was_stopped and not self._has_state)

    @property
    def lingers(self) -> bool:
        """Whether it looks as if it will end only with its process."""
        patience_s = STOP_PATIENCE_S / 2 if self._has_state else _ANSWER_PATIENCE_S
        return self.result is not None or self._stopping_s > patience_s

    @property
    def feeds_up_since(self) -> int | None:
        """Since when its feeds have taken rows without a break, if they all do."""
        times = [self._feeds_up_since.get(key) for key in self.hosted.values()]
        return None if None in times else max(filter(None, times), default=None)

    def tell(self, order: Order) -> None:
        self._has_state |= isinstance(order, messages.Go)
        self._process.tell(self, order)

    def load_again(self, sources: Sequence[str], edited: int) -> Event:
        """The event is set once no later row can meet them as they were."""
        self._unconfirmed.append(confirmed := Event())
        self.tell(messages.LoadAgain(sources, edited))
        if self.ended:
            confirmed.set()
        return confirmed

    def wake(self) -> None:
        self._process.wake(self)

    def stop(self) -> None:
        if self.was_stopped:
            return
        self._stopped_at = time.monotonic()
        self.tell(messages.Stop(self.must_move))
        # One that loads its sources hears nothing.
        if not self.is_ready and all(each.is_spent for each in self._process.workers):
            self._kill()

    def wait_until_stopping(self) -> None:
        """After `stop`. Returns once it takes no more rows."""
        if not self._is_stopping.wait(_ANSWER_PATIENCE_S):
            self._kill()

    def kill_if_overdue(self) -> None:
        is_moving = self.must_move and self._has_state
        if self._stopping_s > (_MOVE_PATIENCE_S if is_moving else STOP_PATIENCE_S):
            self._kill()

    def join(self) -> None:
        self.stop()
        patience_s = STOP_PATIENCE_S if self._has_state else _ANSWER_PATIENCE_S
        while self._stopping_s < patience_s and not (self.result and self._process.is_shared):
            if self._has_ended.wait(_LOOK_EVERY_S):
                return
        self._kill()
        self._has_ended.wait()

    def tap(self, step: str, after: int | None) -> Tapped:
        with self._tapping:
            self._tapped = SimpleQueue()
            self.tell(messages.TapRequest(step, after))
            try:
                return self._tapped.get(timeout=_ANSWER_PATIENCE_S)
            except Empty:
                raise ConflictError("The analytic does not answer.") from None

    # What its process tells it, from another thread.

    def hear(self, reply: Reply) -> None:
        match reply:
            case messages.Ready():
                self.is_ready = True
                self._changed()
            case messages.Confirmed():
                self._unconfirmed.popleft().set()
            case messages.Stopping():
                self._is_stopping.set()
            case ProgressReport():
                before, self.progress = self.progress, reply
                if before is None or before.alarms != reply.alarms:
                    self._changed()
            # A correction builds its steps with sources as they were, and warns of them again.
            case messages.Warned(text=text) if text not in (*self._warned, *self._stood):
                self._warned.append(text)
            case messages.Restated(topic=topic, texts=texts):
                self._standing = self._standing | {topic: texts[:_WARNINGS_KEPT]}
                self._stood.extend(set(texts).difference(self._stood))
            case Tapped():
                self._tapped.put(reply)

    def end(self, ended: Ended) -> None:
        self.ended = ended
        for event in (self._is_stopping, self._has_ended, *list(self._unconfirmed)):
            event.set()
        self._changed()

    @property
    def _stopping_s(self) -> float:
        return 0 if self._stopped_at is None else time.monotonic() - self._stopped_at

    def _kill(self) -> None:
        if self in self._process.workers:
            self._process.kill()


class WorkerProcess:
    """It has a thread to write to the process, and one to read."""

    def __init__(self, feeds: FeedHost, *, is_shared: bool, group: Set[str] | None = None) -> None:
        """One with a `group` is for those analytics alone."""
        self._feeds, self.is_shared, self.group = feeds, is_shared, group
        self._workers: dict[int, Worker] = {}
        self._changing = Lock()
        # It gets no more workers, and ends with its last.
        self.is_retired = not is_shared
        self.pulse: Pulse | None = None
        self.heard_at = self.used_at = time.monotonic()
        self.is_gone = self._was_killed = False
        # Once it has ended unasked: why, and the analytics of which one may have been the cause.
        self.mishap: Problem | None = None
        self.suspects: Set[str] = frozenset()
        self._orders = deque[tuple[int, Assignment | Order]]()
        self._woken, self._has_mail = set[int](), Event()

        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._last_words, to_last_words = context.Pipe(duplex=False)
        arguments = theirs, to_last_words, is_shared
        self._process = context.Process(target=main, args=arguments)
        self._process.start()
        self.pid = self._process.pid or 0
        theirs.close()
        to_last_words.close()
        self._sender = Thread(target=self._send, daemon=True)
        self._receiver = Thread(target=self._receive, daemon=True)
        self._sender.start()
        self._receiver.start()

    @property
    def workers(self) -> list[Worker]:
        return list(self._workers.copy().values())

    @property
    def analytics(self) -> set[str]:
        return {each.name for each in self.workers}

    def take(self, worker: Worker) -> None:
        with self._changing:
            if self.is_gone:
                worker.end(Ended(problem=_sudden_end(self._process.exitcode)))
                return
            self._workers[worker.number] = worker
        self.tell(worker, worker.assignment)

    def tell(self, worker: Worker, order: Assignment | Order) -> None:
        self._orders.append((worker.number, order))
        self._has_mail.set()

    def wake(self, worker: Worker) -> None:
        """However many commits and workers come meanwhile, they make one message."""
        self._woken.add(worker.number)
        if not self._has_mail.is_set():
            self._has_mail.set()

    def kill(self) -> None:
        self.is_retired = self._was_killed = True
        self._process.kill()

    def join(self) -> None:
        self._receiver.join()

    def _send(self) -> None:
        # By worker, the feeds that are down, as it was last told within this beat.
        beat_at, told = 0.0, dict[int, Set[str]]()
        with suppress(OSError):
            while not self.is_gone:
                self._has_mail.clear()
                orders = [self._orders.popleft() for _ in range(len(self._orders))]
                woken = [self._woken.pop() for _ in range(len(self._woken))]
                if is_beat := (now := time.monotonic()) >= beat_at:
                    beat_at, told = now + _HEARTBEAT_S, {}
                addressed = self._workers.copy() if is_beat else {*woken, *(n for n, _ in orders)}
                news = [(n, each) for n, each in self._news(addressed) if told.get(n) != each.down]
                told |= {number: each.down for number, each in news}
                if mail := [*news, *orders, *((number, _WAKE) for number in woken)]:
                    self._pipe.send(mail)
                if woken:
                    # Not `time.sleep`, which raises OSError under libfaketime.
                    Event().wait(_SHORTEST_STEP_S)
                self._has_mail.wait(beat_at - time.monotonic())

    def _news(self, numbers: Iterable[int]) -> list[tuple[int, News]]:
        by_feeds: dict[object, News] = {}
        found = []
        for number in numbers:
            if (worker := self._workers.get(number)) and worker.is_ready:
                if (feeds := tuple(worker.hosted.items())) not in by_feeds:
                    by_feeds[feeds] = self._feeds.news(worker.hosted)
                found.append((number, by_feeds[feeds]))
        return found

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while self._hear_next():
                pass
        self.is_retired = True
        # In short waits, since `join` misses the end of a process whose children outlive it.
        deadline = time.monotonic() + STOP_PATIENCE_S
        while self._process.is_alive() and time.monotonic() < deadline:
            self._process.join(_LOOK_EVERY_S)
        self._process.kill()
        self._process.join()
        with self._changing:
            ends = self._judge_end()
            self.is_gone, self._workers = True, {}
        self._has_mail.set()
        self._sender.join()
        self._pipe.close()
        self._last_words.close()
        for worker, ended in ends.items():
            worker.end(worker.result or ended)

    def _hear_next(self) -> bool:
        """Returns whether more may come."""
        number, reply = self._pipe.recv()
        self.heard_at = time.monotonic()
        if isinstance(reply, Pulse):
            self.pulse = reply
        elif not isinstance(reply, Ended):
            if worker := self._workers.get(number):
                worker.hear(reply)
        elif self.is_shared and reply.has_let_go:
            self.used_at = self.heard_at
            self._workers.pop(number).end(reply)
        else:
            # It has ended only once the process has.
            self._workers[number].result = reply
            return self.is_shared
        return True

    def _judge_end(self) -> dict[Worker, Ended]:
        """A worker fails only if the end is known to be its own."""
        workers, failed = self.workers, Ended(problem=_sudden_end(self._process.exitcode))
        if not self.is_shared:
            return dict.fromkeys(workers, failed)
        ends = dict.fromkeys(workers, Ended(is_displaced=True))
        if self._was_killed:
            return ends
        if culprit := self._workers.get(self._crashed_worker() or 0):
            self.mishap, self.suspects = failed.problem, {culprit.name}
            return ends | {culprit: failed}
        if len(self.analytics) > 1:
            self.mishap, self.suspects = failed.problem, self.analytics
            return ends
        return dict.fromkeys(workers, failed)

    def _crashed_worker(self) -> int | None:
        with suppress(OSError):
            if self._last_words.poll():
                return threads.owner_in(os.read(self._last_words.fileno(), _LONGEST_LAST_WORDS))
        return None


def _sudden_end(status: int | None) -> Problem:
    if status is not None and status < 0:
        if -status in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGKILL):
            hint = "The system does that when memory runs out." * (-status == signal.SIGKILL)
            return Problem(message="Its process was ended from outside Wakeline.", hint=hint)
        return Problem(message=f"Its process crashed: {signal.strsignal(-status)}.")
    return Problem(message=f"Its process ended by itself, with the exit code {status}.")
