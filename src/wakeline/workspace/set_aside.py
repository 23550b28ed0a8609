"""The rows that a workspace's analytics and feeds have set aside, and sending them again."""

from collections.abc import Iterator
from threading import Lock

import polars as pl

from wakeline.analytic import resending, undelivered
from wakeline.analytic.undelivered import LISTING, Choice
from wakeline.core.folders import Kind
from wakeline.core.receiving import ReceivingFeed
from wakeline.core.schema import conform
from wakeline.store.mailbox import Mailbox
from wakeline.workspace.errors import ConflictError
from wakeline.workspace.hosted_feed import HostedFeed
from wakeline.workspace.workspace import Workspace

_HANDING_BACK = Lock()
# What is posted to it is marked as handed back, and goes nowhere.
_NO_FEED = ""


def listing(workspace: Workspace, kind: Kind, name: str, choice: Choice) -> Iterator[pl.DataFrame]:
    """Parts with the columns of LISTING, oldest first. A feed has those that its log keeps."""
    workspace.status(kind, name)
    if kind == "analytics":
        yield from undelivered.listing(workspace.state_folder(name), choice)
    elif (feed := workspace.feed(name)) and choice.has_item(name):
        yield from map(choice.among, _rejects(feed))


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
    with _HANDING_BACK:
        if kind == "feeds":
            if not (feed := _receiving(workspace.feed(name))):
                raise ConflictError(
                    "This feed makes its own rows or is not valid, so none go back."
                )
            return _resend(feed, _whole(listing(workspace, kind, name, choice)))
        named = {n: workspace.feed(f"{name}/{n}") or workspace.feed(n) for n in status.feeds}
        feeds = {each: found for each, feed in named.items() if (found := _receiving(feed))}
        chosen, folder = (
            _whole(listing(workspace, kind, name, choice)),
            workspace.state_folder(name),
        )
        count = 0
        # Each reader has a copy of what its feed rejected. Only the feed's own goes back, once.
        for each, feed in feeds.items():
            own, copies = _whole(_rejects(feed)), chosen.filter(item=each, status="rejected")
            count += _resend(feed, own.join(copies, "record", "semi", maintain_order="left"))
            with undelivered.shared_database(folder) as database:
                ids = copies.join(own, "record", "semi")["id"]
                Mailbox(database).post((row_id, _NO_FEED, "") for row_id in ids)
        return count + resending.hand_back(folder, list(feeds), choice)


def _receiving(feed: HostedFeed | None) -> HostedFeed | None:
    return feed if feed and isinstance(feed.feed, ReceivingFeed) else None


def _whole(parts: Iterator[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat([LISTING.empty(), *parts])


def _rejects(feed: HostedFeed) -> Iterator[pl.DataFrame]:
    status = undelivered.status_of_rejects(feed.mailbox)
    for part in reversed(list(feed.rejected())):
        rows = part.with_columns(status=status, item=pl.lit(feed.name), time="received")
        yield conform(rows, LISTING.columns)


def _resend(feed: HostedFeed, rows: pl.DataFrame) -> int:
    """What the feed cannot take now stays in its mailbox, for the next time."""
    dropped = rows.filter(status="rejected").select("id", "item", "record").drop_nulls()
    count = feed.mailbox.post(dropped.iter_rows())
    while True:
        with feed.mailbox.take() as waiting:
            if not waiting:
                return count
            feed.resend(waiting[feed.name])
