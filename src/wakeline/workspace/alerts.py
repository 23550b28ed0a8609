"""The server's care of alerts: their messages go out whether or not their analytic runs.

Not thread-safe, but for `inbox`, `answering` and `prune`.
"""

import time
from collections.abc import Callable, Mapping
from pathlib import Path

from wakeline.connectors.alert import AlertOutput
from wakeline.connectors.alert.courier import Courier
from wakeline.core.alarms import Alarm
from wakeline.core.clock import surely_past, wall_time
from wakeline.core.units import MINUTE
from wakeline.store.alerts.inbox import Inbox
from wakeline.store.alerts.messages import MessageQueue, explain_unserved
from wakeline.store.alerts.store import AlertStore
from wakeline.workspace.deploy.version import Version

# A message that waits longer raises an alarm.
PATIENCE = MINUTE
_REVIEW_EVERY_S = 2.0
# Pruning reads all alerts, so it waits an hour, or until their histories have grown by a part.
_PRUNE_EVERY_S, _ONE_NEW_ENTRY_IN, _FEWEST_NEW_ENTRIES = 3600.0, 10, 10_000
_NO_OUTPUT = "Its analytic is not valid, or no longer has this output."


class AlertDesk:
    def __init__(self, root: Path) -> None:
        # A connection each, so that no list waits behind an answer that waits for a run.
        self._stores = [AlertStore(root) for _ in range(4)]
        self._store, self._pruned = self._stores[:2]
        self.inbox, self.answering = map(Inbox, self._stores[2:])
        # By analytic: the version that they are of, and by output its couriers.
        self._couriers: dict[str, tuple[Version, dict[str, list[Courier]]]] = {}
        # By analytic.
        self.alarms: dict[str, list[Alarm]] = {}
        self._review_at = self._prune_at = 0.0
        self._prune_at_entry = 0
        # Where people open the console, once that is served.
        self.address: Callable[[], str] | None = None

    def close(self) -> None:
        couriers = [each for name in list(self._couriers) for each in self._dismiss(name)]
        for courier in couriers:
            courier.join()
        for store in self._stores:
            store.close()

    def follow(self, versions: Mapping[str, Version]) -> None:
        """Given the version in force of each analytic."""
        for name, (version, _) in list(self._couriers.items()):
            if versions.get(name) is not version:
                self._dismiss(name)
        for name in versions.keys() - self._couriers.keys():
            definition = versions[name].definition
            couriers = {
                output: settings.couriers(self._store)
                for output, settings in definition.outputs.items()
                if isinstance(settings, AlertOutput) and not definition.is_for_alarms(settings)
            }
            self._couriers[name] = versions[name], couriers
            if couriers:
                # So that the first message has its link.
                self._review_at = 0.0
            for courier in (each for own in couriers.values() for each in own):
                courier.start()

    def _note_address(self) -> None:
        if self.address and self._store.inbox != (inbox := f"{self.address()}/alerts"):
            self._store.inbox = inbox

    def _dismiss(self, analytic: str) -> list[Courier]:
        _, by_output = self._couriers.pop(analytic, (None, {}))
        couriers = [each for own in by_output.values() for each in own]
        for courier in couriers:
            courier.stop()
        return couriers

    def review(self) -> None:
        if time.monotonic() < self._review_at or not self._store.path.exists():
            return
        self._review_at, now = time.monotonic() + _REVIEW_EVERY_S, wall_time()
        self._note_address()
        alarms, served = dict[str, list[Alarm]](), set[int]()
        for analytic, (_, by_output) in self._couriers.items():
            for output, couriers in by_output.items():
                rule = couriers[0].queue.rule
                served.add(rule)
                queues = (MessageQueue(self._store, rule, each.queue.channel) for each in couriers)
                if cause := next(filter(None, (q.trouble(now - PATIENCE) for q in queues)), None):
                    alarm = Alarm("recipient_stuck", output, cause, now)
                    alarms.setdefault(analytic, []).append(alarm)
        self.alarms = alarms
        explain_unserved(self._store, served, now - PATIENCE, _NO_OUTPUT)

    def prune(self) -> None:
        """It takes a while, so another thread calls it."""
        if not (store := self._pruned).path.exists():
            return
        ((entry,),) = store.run("SELECT ifnull(max(number), 0) FROM history")
        if time.monotonic() >= self._prune_at or entry >= self._prune_at_entry:
            self._prune_at = time.monotonic() + _PRUNE_EVERY_S
            ((kept,),) = store.run("SELECT count(*) FROM alerts")
            self._prune_at_entry = entry + max(kept // _ONE_NEW_ENTRY_IN, _FEWEST_NEW_ENTRIES)
            store.prune(surely_past(wall_time()))
