"""The rows that a workspace's analytics and feeds have set aside, and sending them again."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from threading import Lock

import polars as pl

from wakeline.analytic import resending, undelivered
from wakeline.analytic.undelivered import LISTING, Choice
from wakeline.core.columns import INSTANT
from wakeline.core.folders import STATE, Kind
from wakeline.core.receiving import ReceivingFeed
from wakeline.core.schema import conform
from wakeline.store.database import Database
from wakeline.store.feed_log import REJECTED, FeedLog
from wakeline.store.mailbox import Mailbox
from wakeline.workspace.errors import ConflictError
from wakeline.workspace.hosted_feed import HostedFeed
from wakeline.workspace.workspace import Workspace

FORMAT_VERSION = 1

_HANDING_BACK = Lock()


def listing(workspace: Workspace, kind: Kind, name: str, choice: Choice) -> Iterator[pl.DataFrame]:
    """Parts with the columns of LISTING, oldest first. A feed has those that its log keeps."""
    workspace.status(kind, name)
    if kind == "analytics":
        yield from undelivered.listing(workspace.state_folder(name), choice)
    elif (feed := workspace.feed(name)) and choice.has_item(name):
        with _mailbox(workspace) as mailbox:
            status = undelivered.status_of_rejects(mailbox)
        for part in _rejects(feed):
            rows = conform(part.with_columns(status=status, item=pl.lit(name)), LISTING.columns)
            yield choice.among(rows)


def send_again(workspace: Workspace, kind: Kind, name: str, choice: Choice) -> int:
    """Put undelivered rows back in their outputs' queues. Returns how many."""
    workspace.status(kind, name)
    if kind != "analytics":
        return 0
    with undelivered.shared_database(workspace.state_folder(name)) as database:
        return resending.requeue(database, choice)


def hand_back(workspace: Workspace, kind: Kind, name: str, choice: Choice) -> int:
    """Give rejected records to their feeds again. Returns how many."""
    status = workspace.status(kind, name)
    if kind == "analytics":
        hosted = {n: workspace.feed(f"{name}/{n}") or workspace.feed(n) for n in status.feeds}
        feeds = [each for each, feed in hosted.items() if _takes_records(feed)]
        return resending.hand_back(workspace.state_folder(name), feeds, choice)
    if not _takes_records(workspace.feed(name)):
        raise ConflictError("This feed makes its own rows or is not valid, so none can go back.")
    with _HANDING_BACK, _mailbox(workspace) as mailbox:
        # All are found first: a record that is rejected again must not come round in this call.
        parts = [
            part.filter(status="rejected").select("id", "item", "record").drop_nulls()
            for part in listing(workspace, kind, name, choice)
        ]
        count = sum(mailbox.post(part.iter_rows()) for part in parts)
        while _deliver_some(workspace, mailbox):
            pass
    return count


def _takes_records(feed: HostedFeed | None) -> bool:
    return feed is not None and isinstance(feed.feed, ReceivingFeed)


def _deliver_some(workspace: Workspace, mailbox: Mailbox) -> bool:
    """What a feed cannot take now stays in the mailbox, for the next time."""
    with mailbox.take() as waiting:
        for name, records in waiting.items():
            if (feed := workspace.feed(name)) and _takes_records(feed):
                feed.resend(records)
    return bool(waiting)


@contextmanager
def _mailbox(workspace: Workspace) -> Iterator[Mailbox]:
    path = workspace.root / STATE / "handed_back.sqlite"
    with closing(Database(path, FORMAT_VERSION)) as database:
        yield Mailbox(database)


def _rejects(feed: HostedFeed) -> Iterator[pl.DataFrame]:
    log = FeedLog(feed.path, is_writer=False)
    with closing(log.database):
        query = "SELECT number, received FROM entries WHERE label = ? ORDER BY number"
        for number, received in log.database.run(query, REJECTED):
            row_id = pl.format(f"{log.identity}-{number}-{{}}", pl.int_range(pl.len()))
            for _, rejects in log.read(number - 1, number):
                yield rejects.with_columns(id=row_id, time=pl.lit(received).cast(INSTANT))
