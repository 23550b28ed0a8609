"""Notices that a feed's rows lack a field that a step uses, and have it under a similar name."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import permutations

import polars as pl

from wakeline.core.alarms import Troubles
from wakeline.core.columns import NOW, TRACK
from wakeline.core.errors import ConfigError
from wakeline.core.schema import Schema
from wakeline.core.units import MINUTE
from wakeline.engine.graph import Graph
from wakeline.formats.rows.guess.choice import words

# What two names may differ in and still mean one thing: a unit, or whose value it is.
_ASIDES = {
    *("kmh", "kph", "kmph", "mph", "mps", "kn", "kt", "kts", "knots", "km", "mi", "miles", "m"),
    *("meters", "metres", "ft", "feet", "h", "s", "ms", "sec", "seconds", "per", "hour", "kg"),
    *("lb", "lbs", "c", "f", "celsius", "fahrenheit", "deg", "degrees", "pct", "percent", "l"),
    *("litres", "liters", "v", "mv", "volts", "bar", "psi", "kpa", "level", "value", "val"),
    *("current", "gps", "gnss", "obd", "can", "vehicle", "device", "ground", "data", "payload"),
    *("properties", "attributes", "telemetry", "position", "location", "is"),
}
# More names than this with one stem are a series, and not spellings.
_MOST_ALIKE = 8
# Tracks that lacked the field and fell silent are forgotten, once others have it.
_REMEMBERED = 10 * MINUTE
_MOST_TRACKS = 1_000


@dataclass
class _Spelling:
    feed: str
    field: str
    alike: str
    # The step or output that uses the field, once that has been looked for.
    user: str | None = None
    # While the field is missing: some tracks that lack it, and when one last did.
    tracks: pl.Series | None = None
    at: int = 0


class RespelledFields:
    """Only feeds that have similar names are watched."""

    def __init__(self) -> None:
        self._watched: dict[tuple[str, str, str], _Spelling] = {}
        self._user_of: Callable[[str, str], str | None] = lambda feed, field: None

    @property
    def troubles(self) -> Troubles:
        causes = defaultdict(list)
        for each in self._watched.values():
            if each.user and each.tracks is not None:
                causes[each.user].append(
                    f"Rows of '{each.feed}' have no '{each.field}', so it is null. "
                    f"They have '{each.alike}'. Use that, or rename it under the feed's `fields`."
                )
        return {("field_missing", user): " ".join(each) for user, each in causes.items()}

    def follow(
        self,
        graph: Graph,
        make: Callable[[Mapping[str, Schema]], Graph],
        feeds: Mapping[str, Schema],
    ) -> None:
        self._user_of = partial(_user_of, graph, make, feeds)
        found = ((feed, *pair) for feed in feeds for pair in _similar(feed, graph, feeds))
        self._watched = {each: self._watched.get(each) or _Spelling(*each) for each in found}

    def see(self, passed: Mapping[str, pl.DataFrame]) -> None:
        """`passed` has the rows that have just left each input and step."""
        for names, each in list(self._watched.items()):
            rows = passed.get(each.feed)
            if rows is None or rows.is_empty() or not _note(each, rows) or each.user:
                continue
            # Steps that use both spellings know of them.
            if not self._user_of(each.feed, each.alike):
                each.user = self._user_of(each.feed, each.field)
            if not each.user:
                del self._watched[names]


def _note(spelling: _Spelling, rows: pl.DataFrame) -> bool:
    """Whether the field is missing after these rows. One track that lacks it is one alarm."""
    field = rows.get_column(spelling.field, default=None)
    before = spelling.tracks
    if before is None and field is not None and not field.has_nulls():
        return False
    has = pl.repeat(False, rows.height, eager=True) if field is None else field.is_not_null()
    lacks = ~has & rows[spelling.alike].is_not_null()
    tracks = rows[TRACK] if TRACK in rows else pl.repeat("", rows.height, eager=True)
    if lacks.any():
        lacking = tracks.filter(lacks)
        before = lacking if before is None else pl.concat([before, lacking])
        before = before.unique(maintain_order=True).tail(_MOST_TRACKS)
        spelling.tracks, spelling.at = before, rows[NOW][-1]
        has = has.slice(lacks.arg_true()[-1])
        tracks = tracks.tail(len(has))
    if before is not None and has.any():
        is_back = tracks.filter(has).is_in(before.implode()).any()
        if is_back or rows[NOW][-1] - spelling.at > _REMEMBERED:
            spelling.tracks = None
    return spelling.tracks is not None


def _similar(feed: str, graph: Graph, feeds: Mapping[str, Schema]) -> Iterator[tuple[str, str]]:
    """A field of this feed or of one that it is merged with, and this feed's look-alike."""
    by_stem: dict[str, dict[str, None]] = defaultdict(dict)
    for schema in (feeds[each] for each in _merged_with(feed, graph, feeds)):
        keys = schema.keys
        for name in schema.fields:
            if name not in (*keys.track, *keys.time, keys.x, keys.y):
                stem = "".join(word for word in words(name) if word not in _ASIDES)
                by_stem[stem or name.casefold()][name] = None
    for names in by_stem.values():
        if len(names) <= _MOST_ALIKE:
            yield from (pair for pair in permutations(names, 2) if pair[1] in feeds[feed].columns)


def _merged_with(feed: str, graph: Graph, feeds: Mapping[str, Schema]) -> list[str]:
    meeting = (inputs for step in graph.steps if feed in (inputs := graph.inputs_of(step)))
    return sorted({feed}.union(*meeting) & feeds.keys())


def _user_of(
    graph: Graph,
    make: Callable[[Mapping[str, Schema]], Graph],
    feeds: Mapping[str, Schema],
    feed: str,
    field: str,
) -> str | None:
    """The first step or output below a feed that cannot be built without a field."""

    def user(lacking: Iterable[str]) -> str | None:
        try:
            make({**feeds, **{each: feeds[each].without([field]) for each in lacking}})
        except ConfigError as error:
            item = str(error.key[1]) if len(error.key) > 1 else feed
            origins = [graph.outputs.get(item, item)] if error.key[:1] == ("outputs",) else [item]
            origins += graph.steps[item].followed if item in graph.steps else []
            return item if any(feed in graph.inputs_of(each) for each in origins) else None
        return None

    merged = _merged_with(feed, graph, feeds)
    own = user([feed]) if field in feeds[feed].columns else None
    return own or (user(merged) if len(merged) > 1 else None)
