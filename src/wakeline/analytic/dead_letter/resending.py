"""`wakeline resend`: gives rows that were set aside another chance."""

from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import polars as pl

from wakeline.analytic.config.definition import Definition
from wakeline.analytic.config.wiring import Wiring
from wakeline.analytic.dead_letter.listing import (
    Choice,
    chosen_queues,
    queue_folders,
    rejected,
    shared_feeds,
)
from wakeline.analytic.outbox import open_outbox
from wakeline.analytic.past_runs import last_success
from wakeline.analytic.terminal import reporting
from wakeline.core.alarms import Alarms
from wakeline.core.clock import wall_time
from wakeline.core.errors import ConfigError, RunError, suggest, under
from wakeline.plugin.inputs import Recording
from wakeline.plugin.output import Output
from wakeline.store.dead_letters import ResendQueue
from wakeline.store.feed_log import FeedLog, log_path, logs_folder
from wakeline.store.queues import REASON, ROW_ID
from wakeline.store.state import StateStore, shared_database


def resend_undelivered(file: Path, folder: Path, choice: Choice) -> str:
    """Returns what became of the rows. Unless the analytic runs, queued rows are sent too."""
    with shared_database(folder) as database:
        again, queues = requeue(folder, choice), chosen_queues(database, choice)
        waiting = {each.output: n for each in queues if (n := each.status().queued)}
        if not waiting and not again:
            return "There is nothing to send."
        try:
            store = StateStore(folder)
        except RunError:
            return f"Queued again: {again:,}. The analytic is running, and will send them."
        with closing(store):
            refused = -sum(queue.count_undelivered() for queue in queues)
            # A run of its own would begin a dated file.
            definition = Definition(file, run_context=last_success(folder))
            _deliver(definition, list(waiting), store, folder)
            refused += sum(queue.count_undelivered() for queue in queues)
            left = sum(queue.status().queued for queue in queues)
    delivered = sum(waiting.values()) - refused - left
    outcome = f"{delivered:,} delivered, {refused:,} refused, {left:,} still queued."
    if refused or left:
        raise RunError(outcome, hint="`wakeline rejected` lists them, with the reasons.")
    return outcome


def resend_rejected(file: Path, folder: Path, choice: Choice) -> str:
    """Hand dropped records back to their feeds. Returns what became of them."""
    definition = Definition(file)
    received = (n for n, each in definition.feeds.items() if not isinstance(each, Recording))
    feeds = list(map(definition.shared_name, received))
    if not feeds:
        raise ConfigError(
            "This analytic reads its rows from files or tables, so none can be handed back.",
            hint="Correct them there, and run it again.",
        )
    count = hand_back(folder, feeds, choice)
    if not count:
        return "There is nothing to hand back. Rows that a step rejected cannot be."
    return f"Handed back: {count:,}. The analytic reads them now, or when it next runs."


def requeue(folder: Path, choice: Choice) -> int:
    """Put undelivered rows back in their queues. Returns how many."""
    with ExitStack() as opened:
        states = [opened.enter_context(shared_database(each)) for each in queue_folders(folder)]
        queues = [queue for state in states for queue in chosen_queues(state, Choice())]
        _check_items(choice, [each.output for each in queues], "output with a queue")
        chosen = choice.test(ROW_ID, REASON)
        return sum(queue.requeue(chosen) for queue in queues if choice.has_item(queue.output))


def hand_back(folder: Path, feeds: list[str], choice: Choice) -> int:
    """Post these feeds' dropped records for them to read again. Returns how many."""
    _check_items(choice, feeds, "feed")
    can_go_back = (pl.col("status") == "rejected") & pl.col("item").is_in(feeds) & choice.test()
    with shared_database(folder) as database, shared_feeds(folder, database) as shared:
        # All are found first: a record that is rejected again must not come round in this call.
        parts = [
            part.filter(can_go_back).select("id", "key", "item", "record").drop_nulls()
            for part in rejected(folder, database, shared, choice)
        ]
        if any((part["id"] != part["key"]).any() for part in parts):
            _note_resent_copies(folder.parent)
        count = 0
        for part in parts:
            for (name,), rows in part.drop("id").group_by("item"):
                if name in shared:
                    count += shared[name].resend_queue.post(rows.iter_rows())
                else:
                    count += _post_to_own_feed(
                        rows, log_path(logs_folder(folder), name), ResendQueue(database)
                    )
        return count


def _post_to_own_feed(rows: pl.DataFrame, path: Path, own: ResendQueue) -> int:
    """With no log yet, the analytic's own queue keeps the records until it subscribes."""
    if not path.exists():
        return own.post(rows.iter_rows())
    with closing(FeedLog(path, is_writer=False).database) as log:
        count = ResendQueue(log).post(rows.iter_rows())
    own.mark(rows["key"])
    return count


def _note_resent_copies(states: Path) -> None:
    """Under release 0.1, only the analytic that handed a copy back knew of it."""
    for folder in filter(Path.is_dir, states.iterdir()):
        with (
            suppress(RunError),
            shared_database(folder) as database,
            shared_feeds(folder, database) as feeds,
        ):
            for name, feed in feeds.items() if ResendQueue(database).handed_back() else ():
                for part in rejected(folder, database, feeds, Choice([name])):
                    feed.resend_queue.mark(part.filter(status="resent")["key"])


def _deliver(definition: Definition, names: list[str], store: StateStore, folder: Path) -> None:
    outputs: Mapping[str, Output] = {n: o for n, o in definition.outputs.items() if n in names}
    with reporting(definition) as reporter:
        for name in names:
            if name not in outputs:
                reporter.say(f"There is no output '{name}' any more, so its rows stay queued.")
        # It tells some outputs where their rows come from.
        Wiring(definition)
        for name, output in outputs.items():
            with under("outputs", name):
                output.starting(definition.path, definition.outputs.values())
        outbox = open_outbox(definition, outputs, store, folder, Alarms(), has_every_output=False)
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
