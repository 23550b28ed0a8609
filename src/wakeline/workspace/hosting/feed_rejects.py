"""What a hosted feed has rejected. Each of its readers has a copy, and only its own goes back."""

from collections.abc import Iterable, Iterator, Sequence

import polars as pl

from wakeline.analytic.set_aside.undelivered import LISTING, status_of_rejects
from wakeline.core.schema import conform
from wakeline.workspace.hosting.hosted_feed import HostedFeed


def rejects_of(feed: HostedFeed) -> Iterator[pl.DataFrame]:
    """Parts with the columns of LISTING, oldest first."""
    status = status_of_rejects(feed.mailbox)
    for part in reversed(list(feed.rejected())):
        rows = part.with_columns(status=status, item=pl.lit(feed.name), time="received")
        yield conform(rows, LISTING.columns)


def whole(parts: Iterable[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat([LISTING.empty(), *parts])


def originals(feed: HostedFeed, copies: Sequence[str]) -> pl.DataFrame:
    """The feed's own rejects that have these records."""
    records = pl.Series(copies, dtype=pl.String).implode()
    return whole(part.filter(pl.col("record").is_in(records)) for part in rejects_of(feed))


def send_back(feed: HostedFeed, rows: pl.DataFrame) -> int:
    """What the feed cannot take now stays in its mailbox, for the next time."""
    dropped = rows.filter(status="rejected").select("id", "item", "record").drop_nulls()
    with feed.handing_back:
        count = feed.mailbox.post(dropped.iter_rows())
        while True:
            with feed.mailbox.take() as waiting:
                if not waiting:
                    return count
                feed.resend(waiting[feed.name])


def hand_back_copies(feed: HostedFeed, copies: Sequence[str]) -> None:
    """Records from an analytic, which another may have handed back before."""
    own = originals(feed, copies)
    send_back(feed, own)
    known = set(own["record"])
    if others := [record for record in copies if record not in known]:
        feed.resend(others)
