"""Sends a row's message to each of its recipients, so that one's trouble is no other's."""

import time
from collections import Counter
from collections.abc import Mapping

import polars as pl
from pydantic import JsonValue

from wakeline.connectors.notify.address import Address
from wakeline.connectors.notify.recipients import Recipient
from wakeline.connectors.notify.service import Failure, send
from wakeline.connectors.template import Row, Template, UnfitRowError, template_rows
from wakeline.core.output import RECIPIENT, SERVED, Appender, NotDelivered, PartlyDelivered
from wakeline.core.schema import Schema

# A server that hangs is then left alone this many times as long, so that the others get a turn.
_REST_FACTOR = 10
_LONGEST_REST_S = 60.0
_REMOVED = "The recipient for whom this message waited is no longer in `to`."

# By key, each with the URL that it is of. A failure stands for one that the row does not name.
_Recipients = Mapping[str, tuple[Address, Recipient | Failure]]


class Messenger(Appender):
    # Progress is saved after each, so that a crash repeats one message at most.
    most_rows = 1

    def __init__(
        self, schema: Schema, addresses: list[Address], subject: Template, body: Template
    ) -> None:
        self._schema, self._addresses, self._subject, self._body = schema, addresses, subject, body
        # The URLs whose server has failed: until when each is left alone, and why.
        self._resting: dict[Address, tuple[float, Failure]] = {}

    def append(self, rows: pl.DataFrame, after: JsonValue) -> None:
        (row,) = template_rows(rows, self._schema)
        everyone = self._recipients(row)
        served = set((rows[SERVED][0] or "").split() if SERVED in rows else ())
        awaited: str = rows[RECIPIENT][0] if RECIPIENT in rows else ""
        owed = [awaited] if awaited in everyone else [k for k in everyone if k not in served]
        if awaited and not owed:
            raise PartlyDelivered(served, {}, {awaited: _REMOVED})

        behind = [key for key in owed if key in self.deferred and key != awaited]
        failures = self._send({key: everyone[key] for key in owed if key not in behind}, row)
        passing = {key: each for key, each in failures.items() if not each.is_final}
        # Then no later row could go out either, and this one may as well keep its place.
        is_outage = len(passing) == len(everyone) and all(
            everyone[key][0].is_fixed or each.is_of_server for key, each in passing.items()
        )
        if is_outage or awaited in passing:
            raise NotDelivered(next(iter(passing.values())).cause)
        if failures or behind:
            deferred = dict.fromkeys(behind) | {key: each.cause for key, each in passing.items()}
            refused = {key: each.cause for key, each in failures.items() if each.is_final}
            raise PartlyDelivered(served | everyone.keys(), deferred, refused)

    def _recipients(self, row: Row) -> _Recipients:
        found: dict[str, tuple[Address, Recipient | Failure]] = {}
        repeats = Counter[str]()
        for number, address in enumerate(self._addresses):
            try:
                for each in address.recipients(row):
                    repeats[each.key] += 1
                    found[f"{each.key}.{repeats[each.key]}"] = address, each
            except UnfitRowError as error:
                found[f"url.{number}"] = address, Failure(str(error), is_final=True)
        return found

    def _send(self, recipients: _Recipients, row: Row) -> dict[str, Failure]:
        try:
            subject = " ".join(self._subject.render(row).split())
            if not (body := self._body.render(row).strip() or subject):
                raise UnfitRowError("The message is empty.")
        except UnfitRowError as error:
            return dict.fromkeys(recipients, Failure(str(error), is_final=True))
        failures = {key: each for key, (_, each) in recipients.items() if isinstance(each, Failure)}
        for address in self._addresses:
            keys = {
                each: key
                for key, (its, each) in recipients.items()
                if its is address and isinstance(each, Recipient)
            }
            failed = self._send_through(address, list(keys), subject, body)
            failures |= {keys[each]: failure for each, failure in failed.items()}
        return failures

    def _send_through(
        self, address: Address, recipients: list[Recipient], subject: str, body: str
    ) -> dict[Recipient, Failure]:
        failures: dict[Recipient, Failure] = {}
        if address in self._resting and time.monotonic() < self._resting[address][0]:
            return dict.fromkeys(recipients, self._resting[address][1])
        while recipients:
            first, *others = recipients
            recipients, began = [each for each in others if not each.is_copied], time.monotonic()
            failures |= send(first, [each for each in others if each.is_copied], subject, body)
            if (failure := failures.get(first)) and failure.is_of_server:
                if len(self._addresses) > 1:
                    now = time.monotonic()
                    rest = min((now - began) * _REST_FACTOR, _LONGEST_REST_S)
                    self._resting[address] = now + rest, failure
                return failures | dict.fromkeys(recipients, failure)
        return failures
