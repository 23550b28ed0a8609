"""Under a server, a feed keeps the rows that it rejects, and its analytics only show them."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import polars as pl

from wakeline.core.errors import RunError
from wakeline.engine.inflow import cursor_note
from wakeline.store.database import Database
from wakeline.store.feed_log import FeedLog
from wakeline.store.feed_rejects import FeedRejects

# An analytic that reads a row later may know more fields, or have other types for its numbers.
_WITHOUT_MEANING = r',"[^"]*":null|\.0\b'


@contextmanager
def shared_feeds(folder: Path, state: Database) -> Iterator[dict[str, FeedRejects]]:
    """By name, the server's feeds in which an analytic's state has a place."""
    notes = dict(state.run("SELECT name, json FROM notes")) if state.has_table("notes") else {}
    hosted, found = folder.parent.parent / "feeds", {}
    with ExitStack() as opened:
        for name in json.loads(notes.get("feeds", "{}")):
            cursor = json.loads(notes.get(cursor_note(name), "null"))
            file = f"{quote(name, safe='')}.sqlite"
            paths = (hosted / quote(folder.name, safe="") / file, hosted / file)
            for path in filter(Path.is_file, paths if isinstance(cursor, dict) else ()):
                # A damaged log is its feed's trouble, and hides none of the analytic's own rows.
                with suppress(RunError):
                    log = FeedLog(path, is_writer=False)
                    opened.callback(log.database.close)
                    if log.identity == cursor.get("log"):
                        found[name] = FeedRejects(log)
        yield found


def keyed_by_content(copies: pl.DataFrame, feed: FeedRejects) -> pl.DataFrame:
    """Of records that an analytic holds, those that the feed does not, each with a `key`.

    Each analytic that reads the feed may hold them: release 0.1 made copies, and rows that wait
    are read again after an edit. The key is the same in all, so that a record goes back once.
    """
    texts = copies["record"].str.replace_all(_WITHOUT_MEANING, "")
    digests = pl.Series(
        [hashlib.sha256(t.encode()).hexdigest()[:32] for t in texts], dtype=pl.String
    )
    key = pl.format(f"{feed.identity}-{{}}-{{}}", "key", pl.int_range(pl.len()).over("key"))
    copies = copies.with_columns(key=digests).with_columns(key=key)
    # One that went back and was rejected again is not the original of its own copy.
    has_gone_back = pl.col("key").is_in(
        pl.Series(feed.mailbox.handed_back(), dtype=pl.String).implode()
    )
    for part in feed.parts() if copies.height else ():
        copies = copies.filter(has_gone_back | ~pl.col("record").is_in(part["record"].implode()))
    return copies
