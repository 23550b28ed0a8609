"""`wakeline resend`: gives rows that were set aside another chance."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import polars as pl

from wakeline.analytic.defining.definition import Definition
from wakeline.analytic.reporting import reporting
from wakeline.analytic.runs.past_runs import last_success
from wakeline.analytic.set_aside.undelivered import Choice, chosen_queues, rejected
from wakeline.core.alarms import Alarms
from wakeline.core.connector import Recording
from wakeline.core.errors import ConfigError, RunError, suggest, under
from wakeline.core.output import Output
from wakeline.core.units import wall_time
from wakeline.engine.delivery import Outbox
from wakeline.store.checkpoints import Checkpoints, shared_database
from wakeline.store.database import Database
from wakeline.store.mailbox import Mailbox
from wakeline.store.queues import REASON, ROW_ID


def resend_undelivered(file: Path, folder: Path, choice: Choice) -> str:
    """Returns what became of the rows. Unless the analytic runs, queued rows are sent too."""
    with shared_database(folder) as database:
        again, queues = requeue(database, choice), chosen_queues(database, choice)
        waiting = {each.output: n for each in queues if (n := each.standing().queued)}
        if not waiting and not again:
            return "There is nothing to send."
        try:
            store = Checkpoints(folder)
        except RunError:
            return f"Queued again: {again:,}. The analytic is running, and will send them."
        with closing(store):
            refused = -sum(queue.count_undelivered() for queue in queues)
            # A run of its own would begin a dated file.
            definition = Definition(file, occasion=last_success(folder))
            _deliver(definition, list(waiting), store, folder)
            refused += sum(queue.count_undelivered() for queue in queues)
            left = sum(queue.standing().queued for queue in queues)
    delivered = sum(waiting.values()) - refused - left
    outcome = f"{delivered:,} delivered, {refused:,} refused, {left:,} still queued."
    if refused or left:
        raise RunError(outcome, hint="`wakeline rejected` lists them, with the reasons.")
    return outcome


def resend_rejected(file: Path, folder: Path, choice: Choice) -> str:
    """Hand dropped records back to their feeds. Returns what became of them."""
    feeds = [n for n, each in Definition(file).feeds.items() if not isinstance(each, Recording)]
    if not feeds:
        raise ConfigError(
            "This analytic reads its rows from files or tables, so none can be handed back.",
            hint="Correct them there, and run it again.",
        )
    count = hand_back(folder, feeds, choice)
    if not count:
        return "There is nothing to hand back."
    return f"Handed back: {count:,}. The analytic reads them now, or when it next runs."


def requeue(database: Database, choice: Choice) -> int:
    """Put undelivered rows back in their queues. Returns how many."""
    known = [each.output for each in chosen_queues(database, Choice())]
    _check_items(choice, known, "output with a queue")
    queues = chosen_queues(database, choice)
    return sum(queue.requeue(choice.test(ROW_ID, REASON)) for queue in queues)


def hand_back(folder: Path, feeds: list[str], choice: Choice) -> int:
    """Post these feeds' dropped records for the analytic to read again. Returns how many."""
    _check_items(choice, feeds, "feed")
    can_go_back = (pl.col("status") == "rejected") & pl.col("item").is_in(feeds) & choice.test()
    with shared_database(folder) as database:
        # All are found first: a record that is rejected again must not come round in this call.
        parts = [
            part.filter(can_go_back).select("id", "item", "record").drop_nulls()
            for part in rejected(folder, database, choice)
        ]
        return sum(Mailbox(database).post(part.iter_rows()) for part in parts)


def _deliver(definition: Definition, names: list[str], store: Checkpoints, folder: Path) -> None:
    outputs: Mapping[str, Output] = {n: o for n, o in definition.outputs.items() if n in names}
    mask = definition.variables.mask
    with reporting(definition) as reporter:
        for name in names:
            if name not in outputs:
                reporter.say(f"There is no output '{name}' any more, so its rows stay queued.")
        for name, output in outputs.items():
            with under("outputs", name):
                output.starting(definition.path, definition.outputs.values())
        outbox = Outbox(outputs, store, folder, Alarms(), mask, has_every_output=False)
        with closing(outbox):
            outbox.open({})
            if not definition.is_live:
                # A run's file is complete only once its output knows that no more rows come.
                outbox.deliver(wall_time())
            outbox.finish(is_final=True)


def _check_items(choice: Choice, known: list[str], what: str) -> None:
    for name in choice.items:
        if name not in known:
            raise ConfigError(f"There is no {what} called '{name}'.", hint=suggest(name, known))
