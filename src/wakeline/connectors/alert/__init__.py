"""The `alert` output: rows become alerts in the workspace's inbox, and people are told of them."""

import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import polars as pl
from pydantic import Field, JsonValue, PrivateAttr, SecretStr, model_validator

from wakeline.connectors.alert.courier import Courier, Route
from wakeline.connectors.alert.sightings import in_parts, is_fresh_start, sightings
from wakeline.connectors.alert.wording import LINK, Wording
from wakeline.connectors.notify import NotifyOutput
from wakeline.connectors.template import Template
from wakeline.core.clock import surely_past, wall_time
from wakeline.core.folders import root_of
from wakeline.core.units import HOUR
from wakeline.plugin import (
    SEQUENCE,
    Address,
    Appender,
    Delivery,
    MessageTemplate,
    OneOrMore,
    Options,
    PositiveDuration,
    RunError,
    Schema,
    under,
)
from wakeline.plugin.alerting import AlertingOutput
from wakeline.plugin.output import owner_of
from wakeline.store.alerts.messages import Channel
from wakeline.store.alerts.recording import Recorder
from wakeline.store.alerts.store import AlertStore, as_json

log = logging.getLogger(__name__)

_MOST_LOGGED = 10
_PRUNE_EVERY = HOUR


class Escalation(Options):
    after: PositiveDuration
    """How long an alert may stay open with no answer."""
    to: Address[OneOrMore[SecretStr]] = Field(min_length=1)
    """Who is then told, once. Apprise URLs, as in `notify`."""


class AlertOutput(AlertingOutput):
    """Opens alerts in the console's inbox, and tells people until one of them answers.

    One visit, incident or gap is one alert: its first row opens it, and its end marks it `cleared`.
    Any other row is an alert of its own. A correction updates an alert, and a retraction withdraws
    it.

    ```yaml
    outputs:
      exposed:
        type: alert
        title: "{{ crew }} is inside {{ fence_name }}"
        to: ${DISPATCH_URL}
        remind: 10 min
        escalate: {after: 30 min, to: "${DUTY_URL}"}
    ```
    """

    kind = "alert"
    open_to_api = True

    title: str = ""
    """A template for one line that says what happened. By default the track and the event."""
    to: Address[OneOrMore[SecretStr]] = ()
    """Who is told when an alert opens: Apprise URLs, as in `notify`. With none, it is only in the
    inbox."""
    body: MessageTemplate | None = None
    """A template for the message. By default the rule, its values, the time, the place and a link
    to the alert, which is `{{ alert_link }}`."""
    remind: PositiveDuration | None = None
    """Tells `to` again this often, until the alert is acknowledged, cleared or closed."""
    escalate: Escalation | None = None
    """Tells someone else of an alert that stays open."""

    _root: Path = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        self._root = root_of((context or {}).get("folder", Path())).resolve()

    @model_validator(mode="after")
    def _has_someone_to_tell(self) -> Self:
        if self.remind and not self.to:
            raise ValueError("`remind` needs `to`, which says who is reminded.")
        return self

    def check_for_api(self) -> None:
        for key, to in self._recipients:
            with under(*key):
                NotifyOutput(to=to).check_for_api()

    def check(self, schema: Schema, *, live: bool) -> None:
        super().check(schema, live=live)
        self._check_templates(schema)

    def check_without_fields(self) -> None:
        self._check_templates(None)

    def appender(self, schema: Schema, delivery: Delivery) -> Appender:
        return _AlertAppender(self, AlertStore(self._root), schema, delivery)

    def couriers(self, store: AlertStore) -> list[Courier]:
        """One for `to` and one for `escalate`, yet to be started."""
        rule, escalate = store.rule_id(self.rule, self.title), self.escalate
        to, after = (escalate.to, escalate.after) if escalate else ((), None)
        routes: dict[Channel, Route] = {
            "to": Route(self.rule.output, self.to, self.remind),
            "escalate": Route(self.rule.output, to, after),
        }
        wording = Wording(self.body)
        return [Courier(self._root, rule, name, route, wording) for name, route in routes.items()]

    @property
    def _recipients(self) -> list[tuple[tuple[str, ...], Collection[SecretStr]]]:
        found = {(): self.to, ("escalate",): self.escalate.to if self.escalate else ()}
        return [(key, to) for key, to in found.items() if to]

    def _check_templates(self, schema: Schema | None) -> None:
        with under("title"):
            Template(self.title).check(schema)
        with under("body"):
            Template(self.body or "").check(schema and schema.with_columns({LINK: pl.String()}))
        for key, to in self._recipients:
            with under(*key):
                (notify := NotifyOutput(to=to)).check_without_fields()
                if schema is not None:
                    with under("to"):
                        for name in notify.recipient_fields:
                            schema.type_of(name)


class _AlertAppender(Appender):
    def __init__(
        self, output: AlertOutput, store: AlertStore, schema: Schema, delivery: Delivery
    ) -> None:
        self._output, self._store, self._schema, self._delivery = output, store, schema, delivery
        self._title = Template(output.title)
        self._recorder: Recorder | None = None
        self._couriers: list[Courier] = []
        self._prune_at = 0
        # A damaged file must stop no other output. It is tried again, as is any that is down.
        with suppress(RunError):
            self._opened()

    def append(self, rows: pl.DataFrame, after: JsonValue) -> None:
        recorder, identity = self._opened(), self._delivery.identity
        for part in in_parts(rows.filter(rows[SEQUENCE] > recorder.last_sequence(identity))):
            is_fresh, now = is_fresh_start(part).any(), wall_time()
            rule, told = self._output.rule, part.clear() if is_fresh else part
            found = sightings(told, self._schema, rule, self._title, identity)
            with self._store.database.transaction():
                recorder.note_delivery(identity, part[SEQUENCE][-1], now)
                recorder.follow_state(owner_of(identity), now)
                if is_fresh:
                    recorder.start_afresh(now)
                opened = recorder.record(found, now)
                if rule.ends_come_last:
                    recorder.drop_lone_ends(found)
            for each in recorder.titles(opened[:_MOST_LOGGED]):
                log.info("Alert %s: %s", *each)
            if more := len(opened[_MOST_LOGGED:]):
                log.info("And %s more, up to %s.", f"{more:,}", opened[-1])
            for courier in self._couriers:
                courier.wake()

    def catch_up(self, now: int, *, is_final: bool) -> None:
        self._opened()
        if (past := surely_past(wall_time())) >= self._prune_at:
            self._store.prune(past)
            self._prune_at = past + _PRUNE_EVERY
        for courier in self._couriers if is_final else ():
            courier.flush()

    def close(self) -> None:
        for courier in self._couriers:
            courier.stop()
        for courier in self._couriers:
            courier.join()
        self._store.close()

    def _opened(self) -> Recorder:
        if self._recorder is None:
            output, rule = self._output, self._output.rule
            why = {name: getattr(rule, name) for name in ("tested", "feeds", "fences")}
            why["conditions"] = [each._asdict() for each in rule.conditions]
            number = self._store.rule_id(rule, output.title)
            self._couriers = [each for each in output.couriers(self._store) if each.route.to]
            self._recorder = Recorder(
                *(self._store, number, as_json(why)),
                *(bool(output.to), self._delivery.correct_late, rule.is_filtered),
            )
            for courier in self._couriers:
                courier.start()
        return self._recorder
