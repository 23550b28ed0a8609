"""A look at the data of a feed or source that need not be saved."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Literal

import polars as pl

from wakeline.analytic.defining.validation import validated
from wakeline.analytic.inspecting.inspection import Inspection, examine
from wakeline.connectors.http import HttpFeed
from wakeline.core.clock import wall_time
from wakeline.core.connector import Feed, GeneratedFeed, Source, Table
from wakeline.core.errors import ConfigError, WakelineError
from wakeline.core.location import Location
from wakeline.core.reading import InputOptions
from wakeline.core.receiving import ReceivingFeed
from wakeline.core.schema import Key
from wakeline.core.units import SECOND
from wakeline.engine.intake import decoding
from wakeline.formats.decoders import decode, from_rows
from wakeline.formats.records import GEOMETRY, NUMBER, Records
from wakeline.formats.rows import FeedReader
from wakeline.geo.encode import to_wkb
from wakeline.workspace.editing import limits
from wakeline.workspace.editing.bounds import SAMPLE_BYTES, Recent, within
from wakeline.workspace.editing.listening import messages_of
from wakeline.workspace.editing.proposal import Proposal
from wakeline.workspace.editing.sources import first_rows, records_of
from wakeline.workspace.hosting.hosted_feed import HostedFeed
from wakeline.workspace.workspace import Workspace

Origin = Literal["pasted", "connection", "running", "sample", "none"]

_MOST_RECENT = 1_000
_MESSAGES = Recent[list[bytes]](300)


@dataclass(frozen=True)
class Sampled:
    origin: Origin
    table: Table | None = None
    # Where the rows were derived from records.
    inspection: Inspection | None = None


def connect(workspace: Workspace, proposal: Proposal, seconds: float) -> None:
    with proposal.explaining():
        item = _input(proposal)
        if isinstance(item, Source):
            within(
                seconds, lambda: records_of(item, may_reuse=False) or first_rows(item, frozenset())
            )
        elif isinstance(item, ReceivingFeed) and not _is_served(
            item, workspace.feed(proposal.name)
        ):
            messages_of(item, seconds, only_connect=True)


def sample(
    workspace: Workspace, proposal: Proposal, pasted: str | None, seconds: float, *, fresh: bool
) -> Sampled:
    with proposal.explaining():
        if pasted is not None:
            options = _reading_alone(proposal)
            return _examined(
                "pasted", [decode(pasted.encode(), options, "The pasted text")], options
            )
        item = _input(proposal)
        if isinstance(item, Feed):
            return _of_feed(item, workspace.feed(proposal.name), seconds, fresh)
        if found := within(seconds, lambda: records_of(item, may_reuse=not fresh)):
            return _examined("connection", *found)
        return Sampled("connection", first_rows(item, frozenset()))


def generated(feed: GeneratedFeed, needs: Set[Key]) -> Table | None:
    """The rows of its first minute."""
    stream, now = feed.connect(needs, None), wall_time()
    first = stream.take(now)
    return stream.take(now + 60 * SECOND) or first


def sample_records(options: InputOptions) -> Records | None:
    """Of the `sample` setting."""
    if not isinstance(given := options.sample, Location):
        return from_rows(given, options) if given else None
    return decode(given.path, options, most_bytes=SAMPLE_BYTES)


def _input(proposal: Proposal) -> Feed | Source:
    if proposal.kind == "analytics":
        raise ConfigError("This is for a feed or a source. An analytic has a preview.", "kind")
    item = proposal.component(next(iter(proposal.parts)))
    assert isinstance(item, Feed | Source)
    return item


def _reading_alone(proposal: Proposal) -> InputOptions:
    """Pasted data needs no connection, so the settings for one may still be missing."""
    known = InputOptions.model_fields.keys() - {"sample"}
    settings = {key: value for key, value in proposal.file.data.items() if key in known}
    limits.check_written(None, settings)
    options = validated(InputOptions, settings, proposal.root)
    limits.check_crs(options)
    return options


def _is_served(feed: ReceivingFeed, running: HostedFeed | None) -> bool:
    """Whether senders come to it, at a door that the server already holds open."""
    if not dict(feed).get("listen") or not (running and running.is_on and running.feed):
        return isinstance(feed, HttpFeed)
    return bool(dict(running.feed).get("port") == dict(feed)["port"])


def _of_feed(feed: Feed, running: HostedFeed | None, seconds: float, fresh: bool) -> Sampled:
    if isinstance(feed, GeneratedFeed):
        return Sampled("connection", generated(feed, frozenset()))
    assert isinstance(feed, ReceivingFeed)
    if not _is_served(feed, running) and (parts := _decoded(_messages(feed, seconds, fresh), feed)):
        return _examined("connection", parts, feed)
    if running and running.feed and (recent := running.recent(_MOST_RECENT)).rows.height:
        records = _as_records(recent, running.feed)
        # Its times have been read already.
        return _examined("running", [records], feed.model_copy(update={"time_format": None}))
    if records_given := sample_records(feed):
        return _examined("sample", [records_given], feed)
    schema = FeedReader(feed, frozenset()).schema
    return Sampled("none", Table(schema.empty(), schema) if schema else None)


def _messages(feed: ReceivingFeed, seconds: float, fresh: bool) -> list[bytes]:
    key = {name: value for name, value in feed if name not in InputOptions.model_fields}
    if fresh or (messages := _MESSAGES.get(key)) is None:
        messages = messages_of(feed, seconds)
        _MESSAGES.put(key, messages)
    return messages


def _decoded(messages: list[bytes], options: InputOptions) -> list[Records]:
    """A greeting that is no record is left out. If all are such, that is the error."""
    parts, failure = [], None
    for run in decoding.runs([decoding.Message(0, each) for each in messages], options):
        try:
            parts.append(decoding.decoded(run, options, set()).records)
        except WakelineError as error:
            failure = error
    parts = [each for each in parts if each.frame.height]
    if failure and not parts:
        raise failure
    return parts


def _as_records(table: Table, read_with: InputOptions) -> Records:
    """Logged rows, under the names that their fields arrived with."""
    before = {read_with.name_of(name): name for name in read_with.fields}
    fields = [table.rows[name].alias(before.get(name, name)) for name in table.schema.fields]
    keys = table.schema.keys
    has_own = table.schema.has("position") and not (keys.x or keys.geometry)
    own = [to_wkb(table.rows).alias(GEOMETRY)] if has_own else []
    numbers = pl.int_range(1, table.rows.height + 1, eager=True).alias(NUMBER)
    frame = pl.DataFrame([*{each.name: each for each in fields}.values(), *own, numbers])
    return Records(frame, crs="EPSG:4326" if has_own else None)


def _examined(origin: Origin, parts: list[Records], options: InputOptions) -> Sampled:
    found = examine(parts, options, origin, {}, is_sample=True)
    return Sampled(origin, found.table, found)
