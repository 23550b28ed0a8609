"""A source that is too large to load, as pieces whose types and keys fit all of them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np

from wakeline.core.columns import ID
from wakeline.core.connector import Pieces, Spread, Table, Wanted
from wakeline.core.kernel import Digests
from wakeline.core.reading import InputOptions
from wakeline.core.room import buffer_bytes
from wakeline.formats.decoders.parts import File, Part, Times, runs_up_to
from wakeline.formats.decoders.splitting import split
from wakeline.formats.records import GEOMETRY
from wakeline.formats.rows.batch import stem_of
from wakeline.formats.rows.findings import Findings, Rules, common_schema
from wakeline.formats.rows.survey import Reader
from wakeline.formats.rows.time_formats import AmbiguousDateError

Piece = Sequence[Part]

_PIECES_A_BUFFER = 8
# No file grows by more than this when it is decoded, but for freaks.
_MOST_GROWTH = 64
# Up to so many buffers, it is better to load a source whole than to read it twice.
_BUFFERS_LOADED_WHOLE = 2
# Up to so many buffers, a trip to disk costs less than a second reading to learn the order.
_BUFFERS_SPILLED_UNSEEN = 8


def to_pieces(files: Sequence[File], options: InputOptions, wanted: Wanted) -> Pieces | None:
    """None if the files had better be loaded whole."""
    most, spread = buffer_bytes() // _PIECES_A_BUFFER + 1, wanted.elsewhere or _on_two_threads
    if not wanted.elsewhere and sum(file.size for file in files) * _MOST_GROWTH < most:
        return None
    parts = [p for each in spread([partial(split, f, options, most) for f in files]) for p in each]
    pieces = _grouped(parts, most)
    if not wanted.elsewhere and len(pieces) < 2:
        return None

    reader = Reader(options, wanted.needs, wanted.fields, _telling_names(files))
    (first,) = spread([partial(reader.survey, pieces[0])])
    are_alike = parts[0].form is not None and len({part.form for part in parts}) == 1
    if first.error and are_alike and not isinstance(first.error, AmbiguousDateError):
        raise first.error
    rows_a_byte = first.rows / max(sum(part.weight for part in pieces[0]), 1)
    reader = replace(reader, rules=first.rules)
    if span := wanted.span:
        pieces = _grouped([p for p in parts if _may_overlap(_times(p, reader), *span)], most)

    weight = sum(part.weight for piece in pieces for part in piece)
    starts = [[_times(part, reader) for part in piece] for piece in pieces]
    is_timed = all(map(all, starts))
    pays_to_look = first.is_in_order and weight > buffer_bytes() * _BUFFERS_SPILLED_UNSEEN
    is_settled = are_alike and _is_settled(first, reader) and (is_timed or not pays_to_look)
    if first.error or (pieces and not (wanted.is_glance or is_settled)):
        fits = sum(part.weight for part in parts) < buffer_bytes() * _BUFFERS_LOADED_WHOLE
        if fits and not wanted.elsewhere:
            return None
        return _surveyed(reader, first, pieces or [parts[:1]], spread)
    reader.layout().announce()
    return Pieces(
        first.schema,
        [partial(reader.load, piece, first.schema) for piece in pieces],
        round(rows_a_byte * weight),
        [min(each.first for each in times if each) for times in starts] if is_timed else None,
    )


def _is_settled(first: Findings, reader: Reader) -> bool:
    """Whether no later row can change a type or a key, or meet a clock change."""
    if first.error or first.ids or first.schema.keys.geometry or GEOMETRY in first.rules.stored:
        return False
    if reader.options.time_zone != "UTC":
        return False
    return not (reader.doubtful_keys() or any(map(reader.keeps, first.undecided)))


def _surveyed(reader: Reader, first: Findings, pieces: Sequence[Piece], spread: Spread) -> Pieces:
    """Reads every piece, and again if one changes how the others are to be read."""
    while True:
        found: list[Findings] = list(spread([partial(reader.survey, piece) for piece in pieces]))
        rules = reduce(Rules.joined, (each.rules for each in found), reader.rules)
        before, reader = reader.rules, replace(reader, rules=rules)
        surveyed, pieces = len(pieces), _with_whole_nights(pieces, found)
        if rules.reads_like(before) and len(pieces) == surveyed:
            break
    if error := next((each.error for each in found if each.error), None):
        raise error
    schema = common_schema(found, first)
    loaders = [partial(reader.load, piece, schema) for piece in pieces]
    rows = sum(each.rows for each in found)
    if any(each.ids for each in found) and _have_repeated_ids(found, loaders, rows, spread):
        schema = replace(schema.without([ID]), keys=replace(schema.keys, id=None))
        reader = replace(reader, rules=replace(rules, keys=replace(schema.keys, crs=None)))
        loaders = [partial(reader.load, piece, schema) for piece in pieces]
    reader.layout().announce()
    return Pieces(schema, loaders, rows, [each.start for each in found])


def _with_whole_nights(pieces: Sequence[Piece], found: Sequence[Findings]) -> list[Piece]:
    """Times in a repeated hour are placed by a track's rows around them, so those stay together."""
    joined = [pieces[0]]
    for piece, (before, own) in zip(pieces[1:], pairwise(found), strict=True):
        both = [*joined[-1], *piece]
        if before.nights & own.nights and sum(part.weight for part in both) <= buffer_bytes():
            joined[-1] = both
        else:
            joined.append(piece)
    return joined


def _have_repeated_ids(
    found: Sequence[Findings], loaders: Sequence[Callable[[], Table]], rows: int, spread: Spread
) -> bool:
    """Rising ids cannot repeat. Others are compared by their hashes, a bufferful at a time."""
    ranges = [each.ids for each in found if each.ids]
    is_one_type = len({type(least) for least, _ in ranges}) == 1
    if is_one_type and all(one[1] < other[0] for one, other in pairwise(sorted(ranges))):
        return False
    turns = rows * np.dtype(np.uint64).itemsize // buffer_bytes() + 1
    for turn in range(turns):
        hashes = np.concatenate([*spread([partial(_hashes, f, turn, turns) for f in loaders])])
        hashes.sort()
        if (hashes[1:] == hashes[:-1]).any():
            return True
    return False


def _hashes(load: Callable[[], Table], turn: int, turns: int) -> Digests:
    hashes = load().rows[ID].hash()
    return hashes.filter(hashes % turns == turn).to_numpy()


def _times(part: Part, reader: Reader) -> Times | None:
    """What a file says of the key time, where that is read just as it is stored."""
    options, keys = reader.options, reader.rules.keys
    if not keys or len(keys.time) != 1 or options.time_format:
        return None
    times = next((t for n, t in part.times.items() if options.name_of(n) == keys.time[0]), None)
    return times if times and (times.has_zone or options.time_zone == "UTC") else None


def _may_overlap(times: Times | None, start: int, end: int) -> bool:
    """Rows with no time are read, so that they are rejected."""
    return not (times and times.is_complete) or (times.first < end and times.last >= start)


def _grouped(parts: Sequence[Part], most: int) -> list[Piece]:
    return [parts[run.start : run.stop] for run in runs_up_to([p.weight for p in parts], most)]


def _telling_names(files: Sequence[File]) -> list[str]:
    """Two names that only their endings tell apart, if there are such; else any one."""
    by_stem: dict[str, set[str]] = defaultdict(set)
    for file in files:
        by_stem[stem_of(file.name)].add(file.name)
    namesakes = max(by_stem.values(), key=len)
    return sorted(namesakes)[:2]


def _on_two_threads(jobs: Sequence[Callable[[], Any]]) -> Iterator[Any]:
    context = copy_context()
    with ThreadPoolExecutor(2) as threads:
        yield from threads.map(lambda job: context.copy().run(job), jobs)
