"""The rows that a workspace's analytics and feeds have set aside, and sending them again."""

from collections.abc import Iterator

import polars as pl

from wakeline.analytic.set_aside import resending, undelivered
from wakeline.analytic.set_aside.undelivered import Choice
from wakeline.core.folders import Kind
from wakeline.core.receiving import ReceivingFeed
from wakeline.store.checkpoints import shared_database
from wakeline.store.mailbox import Mailbox
from wakeline.workspace.errors import ConflictError
from wakeline.workspace.hosting.feed_rejects import originals, rejects_of, send_back, whole
from wakeline.workspace.hosting.hosted_feed import HostedFeed
from wakeline.workspace.workspace import Workspace

# What is posted to it is marked as handed back, and goes nowhere.
_NO_FEED = ""


def listing(workspace: Workspace, kind: Kind, name: str, choice: Choice) -> Iterator[pl.DataFrame]:
    """Parts with the columns of LISTING, oldest first. A feed has those that its log keeps."""
    workspace.status(kind, name)
    if kind == "analytics":
        yield from undelivered.listing(workspace.state_folder(name), choice)
    elif (feed := workspace.feed(name)) and choice.has_item(name):
        yield from map(choice.among, rejects_of(feed))


def send_again(workspace: Workspace, kind: Kind, name: str, choice: Choice) -> int:
    """Put undelivered rows back in their outputs' queues. Returns how many."""
    workspace.status(kind, name)
    if kind != "analytics":
        return 0
    with shared_database(workspace.state_folder(name)) as database:
        return resending.requeue(database, choice)


def hand_back(workspace: Workspace, kind: Kind, name: str, choice: Choice) -> int:
    """Give rejected records to their feeds again. Returns how many."""
    status = workspace.status(kind, name)
    if kind == "feeds":
        if not (feed := _receiving(workspace.feed(name))):
            raise ConflictError("This feed makes its own rows or is not valid, so none go back.")
        return send_back(feed, whole(listing(workspace, kind, name, choice)))
    named = {n: workspace.feed(f"{name}/{n}") or workspace.feed(n) for n in status.feeds}
    feeds = {each: found for each, feed in named.items() if (found := _receiving(feed))}
    chosen, folder = whole(listing(workspace, kind, name, choice)), workspace.state_folder(name)
    count = 0
    for each, feed in feeds.items():
        copies = chosen.filter(item=each, status="rejected")
        own = originals(feed, copies["record"].to_list())
        count += send_back(feed, own)
        with shared_database(folder) as database:
            ids = copies.join(own, "record", "semi")["id"]
            Mailbox(database).post((row_id, _NO_FEED, "") for row_id in ids)
    return count + resending.hand_back(folder, list(feeds), choice)


def _receiving(feed: HostedFeed | None) -> HostedFeed | None:
    return feed if feed and isinstance(feed.feed, ReceivingFeed) else None
