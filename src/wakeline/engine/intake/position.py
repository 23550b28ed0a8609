"""Where in a feed's log an analytic starts."""

import logging

from pydantic import JsonValue

from wakeline.core.receiving import ReceivingFeed
from wakeline.core.units import NEVER
from wakeline.engine.intake.edits import as_records
from wakeline.engine.intake.judging import all_rejected
from wakeline.engine.intake.pace import PACE
from wakeline.engine.intake.writer import CURSOR, REPLY, REPLY_REJECTS, SCHEMA
from wakeline.store.feed_keys import FeedKeys
from wakeline.store.feed_log import GONE, REJECTED, FeedLog, Mark

logger = logging.getLogger(__name__)

_SKIPPED = "It still waited in the log when the analytic started afresh."


def cursor_at(log: FeedLog, mark: Mark) -> JsonValue:
    return {"log": log.identity, "mark": list(mark)}


def resume(name: str, log: FeedLog, cursor: JsonValue, otherwise: Mark) -> Mark:
    """It may lie before the first row that is kept."""
    start = log.trimmed()
    if not (isinstance(cursor, dict) and cursor.get("log") == log.identity):
        logger.warning("The log of '%s' was removed, and with it any rows that waited there.", name)
        return otherwise
    assert isinstance(cursor["mark"], list)
    mark = Mark._make(cursor["mark"])
    if mark.entry >= start.entry and log.mark_at(mark.entry) != mark:
        # The log is a restored copy, which has given the same numbers to other rows.
        logger.warning("The log of '%s' is older than this analytic's state.", name)
        mark = log.received_by(mark.received)
    return mark


def start_anew(name: str, log: FeedLog, feed: ReceivingFeed) -> Mark:
    """Forget what an earlier analytic left, but for rows that this one asks for."""
    waiting = log.end.rows - log.start.rows
    # A feed with a cursor reads from the start again. Rows from the log would make those late.
    if waiting and feed.start == "earliest" and log.note(CURSOR) is None:
        return log.start
    keys = FeedKeys(log.database)
    with log.database.transaction():
        log.set_note(SCHEMA, None)
        log.set_note(CURSOR, None)
        log.set_note(PACE, None)
        log.set_frame(REPLY, None)
        log.set_frame(REPLY_REJECTS, None)
        keys.clear()
    if waiting:
        _set_aside_all(log)
        message = "Skipped %s acknowledged row(s) of '%s'. `wakeline resend --rejected` takes them."
        logger.warning(message, f"{waiting:,}", name)
    return log.start


def _set_aside_all(log: FeedLog) -> None:
    """Their senders were told that they had arrived, so they are kept as rejected rows."""
    end = log.end
    while log.start < end and (batch := log.next_batch(log.start, NEVER)):
        batch = min(batch, end)
        entries = [
            (
                REJECTED,
                rows if label == REJECTED else all_rejected(as_records(label, rows), _SKIPPED),
            )
            for label, rows in log.read(log.start.entry, batch.entry)
            if label != GONE
        ]
        with log.appending(entries, log.receipt_time()):
            pass
        log.trim(batch)
