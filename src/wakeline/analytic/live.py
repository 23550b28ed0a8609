"""Drives the live loop for a runner: its feeds and clock, changed sources, and periodic tasks."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event

import polars as pl

from wakeline.analytic.config.definition import Definition
from wakeline.analytic.feeds import LiveFeeds
from wakeline.analytic.pace import Pace
from wakeline.analytic.planning.fence_ids import FenceIds
from wakeline.analytic.planning.live_sources import Refresher
from wakeline.analytic.planning.plan import Plan
from wakeline.analytic.planning.saved_editions import SavedEditions
from wakeline.analytic.sinks import Sinks
from wakeline.core.alarms import Alarms, Troubles
from wakeline.core.clock import until_beat, wall_time
from wakeline.core.digest import digest_texts
from wakeline.core.errors import DiskFullError, RunError, under
from wakeline.core.logs import restating, withdraw
from wakeline.core.units import SECOND
from wakeline.engine.batch import Progress
from wakeline.engine.clock_steps import ClockKeeper, catch_up_with_clock
from wakeline.engine.inflow import Inflow, Replays, Streams
from wakeline.engine.live import STEP_TROUBLES, LiveLoop, Watcher
from wakeline.engine.outcome import REJECTED, Outcome, require_good_rows
from wakeline.engine.schema_drift import SchemaDrift
from wakeline.engine.shards.hosts import CLUSTER_DOWN, CLUSTER_TROUBLES, Shards
from wakeline.engine.sinks import ALARM_SCHEMA
from wakeline.plugin.inputs import GeneratedFeed, Recording, Stream, Table
from wakeline.store.state import StateStore, cursor_note, saved_clock

log = logging.getLogger(__name__)

# For what gives no wake-up and has no known time, such as a replay's next row.
_POLL_S = 0.05
# Nothing wakes a run for a signal, or for a feed that goes down.
_IDLE_S = 0.25
# For so long one turn may hold several steps, if the clock has stopped that far short.
_CATCHING_UP_S, _SHORT = 0.25, SECOND // 4
# An analytic that is further behind has a backlog, and takes no rest.
_BEHIND = SECOND
_FAR_BEHIND = 3 * SECOND
# Rows that come one by one share a step, which leaves the cores to their senders.
_GATHER_S = 0.025
_TASKS_EVERY_S = 1.0
_FIRST_LOAD_RETRY_S = 5.0


def first_plan(
    definition: Definition, state: Path | None = None, stop: Event | None = None
) -> Plan:
    """A source that is refreshed may well fail now and then, so its first load is waited for."""
    while True:
        try:
            plan = Plan(definition, state=state)
        except RunError as error:
            source = definition.sources.get(str(error.key[1])) if len(error.key) > 1 else None
            if not (source and source.refresh):
                raise
            with restating("first load"):
                log.warning("Waiting for the source '%s': %s", error.key[1], error.message)
            if (stop or Event()).wait(min(_FIRST_LOAD_RETRY_S, source.refresh / SECOND)):
                raise
            continue
        withdraw("first load")
        for name, table in plan.tables.items():
            require_good_rows(table, *definition.key_of(name), hint=partial(_first_reject, table))
        return plan


class LiveRun:
    """`Runner.go_live` makes it. `start` it, and then let it `work`, or step its `loop` by hand."""

    def __init__(
        self,
        plan: Plan,
        feeds: LiveFeeds,
        sinks: Sinks,
        state: StateStore,
        alarms: Alarms,
        clock: Callable[[], int] | None,
        watcher: Watcher | None,
        progress: Progress,
        shards: Shards | None,
    ) -> None:
        definition = plan.definition
        self._plan, self._feeds, self._sinks, self._alarms = plan, feeds, sinks, alarms
        self._progress, self.shards = progress, shards
        self._is_on_disk = state.database.path is not None and not feeds.history
        # Set it to have an idle run take a step at once.
        self.wake = Event()
        # When the step in hand began, by the monotonic clock.
        self.stepping_since: float | None = None
        # How long the last step took with the wait for its turn, or how far behind it ended.
        self.waited_s = 0.0

        if not (clock or any(isinstance(feed, Recording) for feed in definition.feeds.values())):
            catch_up_with_clock(state)
        for_alarms = sinks.route_alarms(plan.wiring.alarm_outputs)
        self._end_alarms_of_removed_items()
        streams = feeds.subscribe(plan, state, alarms, self.wake.set)
        self._inflow = feeds.history or self._open_inflow(streams, state, clock or wall_time)
        self.is_real_time = self._inflow.is_real_time
        self.had_ended = self._inflow.ended and bool(saved_clock(state))

        looked_at = {each.name for tool in definition.steps.values() for each in tool.references}
        plan.fence_ids = FenceIds(state, looked_at - definition.feeds.keys())
        now = self._inflow.wall_time if self.is_real_time else None
        self.refresher = Refresher(plan, alarms, self.wake.set, now)
        self._editions = SavedEditions(state)
        if self.is_real_time and not self._editions.is_empty:
            self.refresher.go_back_to(
                self._editions.read(plan.tables),
                saved_clock(state).get("now", 0),
                SchemaDrift(state.note("fields")).schemas(self._inflow.schemas),
            )
        fixed_outputs = dict.fromkeys(for_alarms, ALARM_SCHEMA)
        self.loop = LiveLoop(plan.graph, self._inflow, sinks, state, fixed_outputs, watcher, shards)
        self.loop.add_sources(plan.flowing_sources, plan.load_rejects(), again=False)
        self._keep_fields()

    def carry_on(self) -> None:
        """Before `start`: its feeds have been up since the last commit, so that was no downtime."""
        self.loop.carry_on()
        for subscription in self._feeds.subscriptions.values():
            subscription.down_times.look()
            subscription.down_times.carry_on()

    def start(self) -> None:
        """From now on, the feeds accept rows."""
        self.refresher.load_changed()
        self._adopt_sources()
        if self._feeds.subscriptions:
            # Where each feed starts is on disk before it accepts a row.
            self.loop.step()
            self.loop.save_clock()
        self._feeds.start()

    def work(
        self,
        stop: Event,
        system_clock: ClockKeeper | None = None,
        *,
        idle_s: float = _IDLE_S,
        pace: Pace | None = None,
    ) -> None:
        """Until stopped, or until every feed has ended.

        With no `system_clock`, a server keeps the time, and starts the analytic again when that
        clock is set. With no row and no timer, it takes a step every `idle_s`. `pace` is that of
        the analytics with which it shares its process.
        """
        loop, tasks_at, pace = self.loop, 0.0, pace or Pace()
        self.refresher.start()
        if self.is_real_time and any(self._plan.wiring.needs.values()):
            _start_numba()
        while not stop.is_set():
            read, asked_at = loop.counts.read, time.monotonic()
            try:
                with pace.turn() as share:
                    self.wake.clear()
                    self.stepping_since = time.monotonic()
                    # A recording can wait for its outputs.
                    must_wait = not self.is_real_time and self._sinks.is_behind
                    must_wait |= self.refresher.is_behind
                    began, next_edit = self._inflow.wall_time(), self.refresher.next_edit()
                    is_busy = not must_wait and loop.step(next_edit, share)
                    if is_busy:
                        self._catch_up(min(began, next_edit))
                    if must_wait:
                        self._sinks.deliver(loop.now)
                    if self.refresher.load_edited(loop.now) or time.monotonic() >= tasks_at:
                        self._do_periodic_tasks(system_clock)
                        tasks_at = time.monotonic() + until_beat(_TASKS_EVERY_S)
            except DiskFullError as error:
                self._alarms.start("disk_full", "state", error.message)
                self.stepping_since = None
                stop.wait(_TASKS_EVERY_S)
                continue
            if loop.is_saved:
                self._alarms.end("disk_full", "state")
            self._progress(*self._inflow.progress or (loop.counts.read, None))
            if loop.has_ended:
                break
            behind_s = (self._inflow.wall_time() - loop.now) / SECOND if is_busy else 0
            self.stepping_since, self.waited_s = None, max(time.monotonic() - asked_at, behind_s)
            if loop.counts.read > read and (rest := self._gathering_s(pace.rest_s())):
                stop.wait(rest)
            elif not (is_busy or stop.is_set()):
                self.wake.wait(_POLL_S if must_wait else self._quiet_s(idle_s))
        self.stepping_since = None
        with suppress(DiskFullError):
            self._save_editions()

    def _catch_up(self, until: int) -> None:
        """A step stops short where a feed went down or came up, however briefly. The steps that
        follow must not each wait for a turn."""
        loop, ends = self.loop, (self.stepping_since or 0) + _CATCHING_UP_S
        while self.is_real_time and loop.now < until - _SHORT and time.monotonic() < ends:
            if loop.has_ended or not loop.step(until, share=0):
                break

    def _gathering_s(self, wanted_s: float) -> float:
        """For how long to let rows gather, after a step that had some."""
        if not self.is_real_time or self._inflow.wall_time() - self.loop.now > _BEHIND:
            return 0
        is_crowded = any(each.is_crowded for each in self._feeds.subscriptions.values())
        return 0 if self.loop.is_correcting else max(wanted_s, _GATHER_S * is_crowded)

    def _quiet_s(self, idle_s: float) -> float:
        """For how long there is nothing to do, unless it is woken."""
        due = min(self.loop.next_due, self.refresher.next_edit())
        if not self.is_real_time or self.loop.waits_for_shards:
            return _POLL_S
        # A timer is put off for as long as its feed is down, and so may always be about to fire.
        due_s = max((due - self._inflow.wall_time()) / SECOND, _POLL_S)
        return min(due_s, until_beat(idle_s))

    def close(self) -> None:
        """Take no more rows."""
        self.refresher.close()
        self._feeds.close()

    def _open_inflow(
        self, subscribed: Mapping[str, Stream], state: StateStore, clock: Callable[[], int]
    ) -> Inflow:
        """Feeds that have no log make their own rows, or replay a file."""
        plan, feeds = self._plan, self._plan.definition.feeds
        streams: dict[str, Stream] = {}
        for name, feed in feeds.items():
            with under("feeds", name):
                if name in subscribed:
                    streams[name] = subscribed[name]
                elif isinstance(feed, Recording):
                    played = saved_clock(state).get("now", self._feeds.played)
                    return Replays({each: plan.tables[each] for each in feeds}, feed.pace, played)
                elif isinstance(feed, GeneratedFeed):
                    cursor = state.note(cursor_note(name))
                    streams[name] = feed.connect(plan.wiring.needs[name], cursor)
        max_future = {name: feed.max_future for name, feed in feeds.items()}
        down_times = {name: each.down_times for name, each in self._feeds.subscriptions.items()}
        return Streams(streams, max_future, clock, state, down_times)

    def _end_alarms_of_removed_items(self) -> None:
        """They were restored, and nothing else would end them."""
        definition = self._plan.definition
        refreshed = (name for name, each in definition.sources.items() if each.refresh)
        known = {
            "",
            REJECTED,
            *definition.outputs,
            *definition.feeds,
            *definition.steps,
            *refreshed,
        }
        for trouble, item in list(self._alarms.active):
            if item not in known and trouble not in ("rows_stranded", "worker_refused"):
                self._alarms.end(trouble, item)

    def _do_periodic_tasks(self, system_clock: ClockKeeper | None) -> None:
        step = system_clock.review(self._alarms) if system_clock else 0
        if system_clock and step and (not self.is_real_time or self.loop.move_clock(step)):
            system_clock.follow(step)
        troubles = self.loop.troubles
        for trouble, item in troubles.keys() - self._alarms.active.keys():
            # It may have begun in an earlier run.
            if trouble == "late_rows" and self.is_real_time:
                since = self.loop.too_late_since(item)
                self._alarms.start(trouble, item, troubles[trouble, item], since)
        self._alarms.keep(STEP_TROUBLES, troubles)
        self._alarms.keep(CLUSTER_TROUBLES, self._cluster_troubles())
        self._sinks.tend(self._resend)
        if self.loop.is_saved:
            self._adopt_sources()
        self._save_editions()

    def _save_editions(self) -> None:
        """From when rows may have long to wait, until they have been caught up with."""
        behind = self._inflow.wall_time() - self.loop.now if self.is_real_time else 0
        may_matter = self.refresher.has_waiting or self.loop.waits_for_shards
        is_needed = may_matter and behind > _FAR_BEHIND
        is_needed |= not self._editions.is_empty and behind > _BEHIND
        self._editions.keep_only(self.refresher.editions if is_needed else {})

    def _cluster_troubles(self) -> Troubles:
        """An outage, even one that an earlier run met, is over only once there are shards."""
        if not self.shards:
            return {}
        troubles, down = self.shards.troubles, self._alarms.active.get(CLUSTER_DOWN)
        if not down or self.shards.health:
            return troubles
        cause = troubles.get(CLUSTER_DOWN, down.cause)
        self._alarms.explain(*CLUSTER_DOWN, cause)
        return {**troubles, CLUSTER_DOWN: cause}

    def _resend(self, feed: str, records: list[str]) -> None:
        if subscription := self._feeds.subscriptions.get(feed):
            subscription.resend(records)

    def _adopt_sources(self) -> None:
        if changed := self.refresher.adopt(self.loop.schemas):
            rejects, flowing = Outcome(), {}
            for name, (old, new) in changed.items():
                rejects.set_aside(name, new.rejects)
                if name in self._plan.flowing:
                    is_whole = self._plan.definition.sources[name].refresh
                    flowing[name] = new if is_whole else _new_rows(old, new)
            self.loop.add_sources(flowing, rejects, again=True)
            self.loop.rebuild()
        assert self._plan.fence_ids
        self._plan.fence_ids.save()
        self._keep_fields()

    def _keep_fields(self) -> None:
        self._plan.sources.fields.keep(self._plan.tables, on_disk=self._is_on_disk)


def _first_reject(table: Table) -> str:
    return "{}: {}".format(*table.rejects.select("place", "reason").row(0))


def _new_rows(old: Table, new: Table) -> Table:
    """Those that an edit has added or changed. The others have been through the steps."""
    shared = [
        name for name, kind in new.schema.fields.items() if old.schema.fields.get(name) == kind
    ]
    if not shared:
        return new
    before, now = (each.rows[shared].hash_rows() for each in (old, new))
    return replace(new, rows=new.rows.filter(~now.is_in(before.implode())))


def _start_numba() -> None:
    """Whichever kernel is called first takes a second, which no row should have to wait for."""
    digest_texts(pl.Series([""]))
