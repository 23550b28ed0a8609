"""An analytic's alarms, as the server has them: those of its process, of its feeds and of the
server, and those that only show from outside, such as that it has no process."""

import logging
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from wakeline.core.alarms import Alarm, Alarms, Trouble
from wakeline.core.errors import RunError
from wakeline.core.folders import LAYERS
from wakeline.store.checkpoints import shared_database
from wakeline.store.queues import Queues
from wakeline.workspace.hosting.feeds import Feeds
from wakeline.workspace.keeping.alarm_outputs import AlarmOutputs
from wakeline.workspace.keeping.keeper import Attempt, Keeper
from wakeline.workspace.keeping.runs import RunHistory
from wakeline.workspace.keeping.version import Version
from wakeline.workspace.status import OutputStatus

log = logging.getLogger(__name__)

Key = tuple[Trouble, str]
Causes = dict[Key, str]

# A live analytic is down once it has not started, or not finished a step, for this long.
PATIENCE_S = 60.0
# A run hangs once it has cost a later one its turn, and has lasted this long and unusually long.
RUN_PATIENCE_S = 600.0
_TIMES_THE_USUAL = 3
# A moment of trouble, as between two edits, is none.
_MOMENT_S = 1.5
# So long does it take a new process, and a new server, to find again what is still wrong.
_PROCESS_SETTLES_S = 3.0
_SERVER_SETTLES_S = 10.0
# One that kept failing is up once it has worked for this long.
_PROVEN_S = 30.0
_QUEUES_EVERY_S = 2.0

_OF_FEEDS: tuple[Trouble, ...] = ("feed_down", "key_field_gone")
_OF_OUTPUTS: tuple[Trouble, ...] = ("output_stuck", "rows_refused")
_FROM_OUTSIDE: tuple[Trouble, ...] = ("analytic_down", "run_failed")
_DOWN: Key = "analytic_down", ""


class Watch:
    def __init__(
        self,
        keeper: Keeper,
        folder: Path,
        feeds: Feeds,
        runs: RunHistory,
        scrub: Callable[[str], str],
    ) -> None:
        """`scrub` takes out of a cause the credentials that are written in the items' files."""
        self.keeper, self._folder, self._feeds, self._runs = keeper, folder, feeds, runs
        self._scrub = scrub
        # Each is in the log already, from where it arose.
        self.alarms = Alarms(is_logged=False)
        self.outputs = AlarmOutputs(folder, self.alarms)
        self._began = self._worked_at = self._well_at = time.monotonic()
        # Those that were on when the server last ended, until they have been judged.
        self._restored: Causes | None = None
        # What its process last reported, and what those before that one left behind.
        self._reported: Causes = {}
        self._inherited: Causes = {}
        self._reporter: Attempt | None = None
        # Of a batch analytic: the outputs whose rows a run has left undelivered.
        self.left_over: dict[str, OutputStatus] = {}
        self._queues_at = 0.0

    def look(self, of_server: Iterable[Alarm]) -> None:
        """Start and end alarms, so that they say what is wrong now."""
        keeper, active = self.keeper, _causes(self.alarms.active.values())
        if self._restored is None:
            self._restore(active)
        if keeper.is_stopped:
            self._restored, self._reported, self._inherited, found = {}, {}, {}, Causes()
            self._worked_at = self._well_at = time.monotonic()
        else:
            version = keeper.live.version if keeper.live else keeper.in_force
            found = {**self._of_feeds(version, active), **_causes(of_server)}
            if version and not version.definition.is_live:
                self._reported, self._inherited = {}, {}
                found |= self._of_runs(version)
            else:
                self.left_over = {}
                found |= self._of_process()
            found |= self._down(version, active)
            if self._restored and time.monotonic() - self._began < _SERVER_SETTLES_S:
                # Nothing else is known yet of those that are not found again.
                self._restored = {k: c for k, c in self._restored.items() if k not in found}
                found |= self._restored
        self._keep(found, active)
        keeper.output_alarms = [a for k, a in self._others() if k[0] in _OF_OUTPUTS]

    def _others(self) -> list[tuple[Key, Alarm]]:
        """All but the alarms that the alarm outputs raise and end for themselves."""
        active, own = list(self.alarms.active.items()), self.outputs.names
        return [(key, a) for key, a in active if not (key[0] in _OF_OUTPUTS and key[1] in own)]

    def _keep(self, found: Causes, active: Causes) -> None:
        for key, _ in self._others():
            if key not in found:
                self.alarms.end(*key)
        for key, cause in found.items():
            self.alarms.start(*key, active.get(key) or self._scrub(cause))
        if _DOWN in found.keys() - active.keys():
            log.error("[%s] analytic down: %s", self.keeper.name, self._scrub(found[_DOWN]))

    def _restore(self, active: Causes) -> None:
        judged_at_once = (*_FROM_OUTSIDE, *_OF_OUTPUTS, "feed_down")
        self._restored = {k: cause for k, cause in active.items() if k[0] not in judged_at_once}
        not_its_own = (*_FROM_OUTSIDE, *_OF_FEEDS, "clock_stepped")
        self._inherited = {
            (trouble, item): alarm.cause
            for (trouble, item), alarm in self._others()
            if trouble not in not_its_own and not item.startswith(f"{LAYERS}/")
        }

    def _of_feeds(self, version: Version | None, active: Causes) -> Causes:
        if version is None or version.has_ended:
            return {}
        news = self._feeds.news(version.hosted)
        # A feed that is connecting again has not recovered yet.
        found = {k: cause for k, cause in active.items() if k[0] in _OF_FEEDS and k[1] in news.down}
        for name in version.waits_for:
            if (feed := self._feeds.hosted.get(version.hosted[name])) and not feed.is_on:
                found["feed_down", name] = "It is stopped."
        return found | _causes(news.alarms)

    def _of_process(self) -> Causes:
        live = self.keeper.live
        if live and live.started and (progress := live.process.progress):
            if live is not self._reporter:
                self._reporter, self._inherited = live, self._inherited | self._reported
            self._reported = _causes(progress.alarms)
            if time.monotonic() - live.started > _PROCESS_SETTLES_S:
                self._inherited = {}
        return self._inherited | self._reported

    def _down(self, version: Version | None, active: Causes) -> Causes:
        now, keeper, live = time.monotonic(), self.keeper, self.keeper.live
        is_live = version and version.definition.is_live and not version.has_ended
        if not is_live or (live and live.started):
            self._worked_at = now
        if cause := self._why_down(version, now):
            is_lasting = now - self._well_at >= _MOMENT_S or _DOWN in active
            return {_DOWN: cause} if is_lasting else {}
        self._well_at = now
        if _DOWN not in active or not version:
            return {}
        if not is_live:
            return {_DOWN: active[_DOWN]} if keeper.trial else {}
        steady_s = _PROVEN_S if version.failures and keeper.failure else _PROCESS_SETTLES_S
        is_up = live and live.started and now - live.started >= steady_s
        return {} if is_up else {_DOWN: active[_DOWN]}

    def _why_down(self, version: Version | None, now: float) -> str | None:
        keeper, live = self.keeper, self.keeper.live
        if live and live.started:
            if keeper.latest and keeper.latest.problem and (feed := self._misread(live.version)):
                cause = f"An earlier version runs, with the old settings of the feed '{feed}'."
                return f"{cause} {keeper.latest.problem}"
            idle_s = live.process.idle_s
            return (
                f"It hangs: no step has ended for {idle_s:.0f} s." if idle_s > PATIENCE_S else None
            )
        if version is None or version.is_invalid:
            return f"It is not valid. {version.problem if version else keeper.file_problem}"
        if version.problem and version.failures > 1:
            return f"It keeps failing. {version.problem}"
        if now - self._worked_at > PATIENCE_S:
            said = version.problem or (keeper.trial and keeper.trial.process.last_warning) or ""
            return f"It has not started in {PATIENCE_S:.0f} s. {said}".strip()
        return None

    def _misread(self, version: Version) -> str | None:
        """A feed that logs its rows in another form than this version reads."""
        for name, key in version.hosted.items():
            feed = self._feeds.hosted.get(key)
            if feed and feed.reads_otherwise(version.definition.feeds[name]):
                return name
        return None

    def _of_runs(self, version: Version) -> Causes:
        name, run, found = self.keeper.name, self.keeper.run, Causes()
        if (last := self._runs.last_finished(name)) and last.problem:
            found["run_failed", ""] = f"The run of {last.scheduled:%FT%TZ} failed. {last.problem}"
        elif run and run.lasted_s > RUN_PATIENCE_S and self._is_overdue(run):
            found["run_failed", ""] = "A run does not end, and those that are due are skipped."
        # A run has its rows in hand.
        if run:
            self._queues_at = 0.0
        elif time.monotonic() >= self._queues_at:
            self._queues_at = time.monotonic() + _QUEUES_EVERY_S
            with suppress(RunError):
                self.left_over = _left_over(self._folder, version.definition.outputs)
        for output, left in self.left_over.items():
            if left.queued:
                cause = f"Rows that wait for the next run: {left.queued:,}. {left.cause or ''}"
                found["output_stuck", output] = cause.strip()
            # As in a live analytic, it is over once the output takes rows again.
            if left.refused and not (last and last.state == "succeeded"):
                found["rows_refused", output] = f"Rows that were refused: {left.refused:,}."
        return found

    def _is_overdue(self, run: Attempt) -> bool:
        name = self.keeper.name
        took = [r.ended - r.started for r in self._runs.successes(name, 5) if r.started and r.ended]
        is_unusual = not took or run.lasted_s > _TIMES_THE_USUAL * max(took).total_seconds()
        return is_unusual and self._runs.list(name, 1)[0].state == "skipped"


def _left_over(folder: Path, outputs: Collection[str]) -> dict[str, OutputStatus]:
    found = {}
    with shared_database(folder) as database:
        for queue in Queues(database).all():
            standing, refused = queue.standing(), queue.count_undelivered()
            if queue.output in outputs and (standing.queued or refused):
                left = OutputStatus(queued=standing.queued, refused=refused, cause=standing.error)
                found[queue.output] = left
    return found


def _causes(alarms: Iterable[Alarm]) -> Causes:
    return {(each.trouble, each.item): each.cause for each in list(alarms)}
