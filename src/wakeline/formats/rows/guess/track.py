"""The field that tells moving things apart."""

from collections.abc import Mapping

import polars as pl

from wakeline.formats.rows.guess.choice import Guess, not_found, undecided, words
from wakeline.formats.rows.numbers import to_floats
from wakeline.formats.rows.series import is_unique, sample_of
from wakeline.formats.rows.values import to_text

_WHAT = "the track id"
_REGISTERED = {"mmsi", "icao24", "icao", "imei", "vin", "deveui"}
_THINGS = {
    *("track", "trajectory", "traj", "vehicle", "veh", "device", "tracker", "asset", "unit"),
    *("vessel", "ship", "boat", "aircraft", "drone", "bus", "truck", "van", "car", "taxi", "cab"),
    *("train", "tram", "bike", "scooter", "trailer", "animal", "individual", "buoy", "object"),
}
# These follow one thing too, but give way to the thing's own id.
_STAND_INS = {
    *("user", "driver", "rider", "courier", "person", "tag", "sensor", "trip", "flight"),
    *("voyage", "callsign", "plate", "registration", "imo", "hex"),
}
_ID_WORDS = {"id", "identifier", "uid", "uuid", "no", "nr", "num", "number", "ref", "serial"}
_FILLERS = {"local", "string", "str", "properties", "attributes", "data", "meta", "license"}

_SURE, _STAND_IN, _OTHER_ID = range(3)


def guess_track(columns: Mapping[str, pl.Series], *, is_whole: bool) -> Guess:
    """`is_whole` says that these are all the rows, so that a value seen once never repeats."""
    ranks = {name: rank for name, column in columns.items() if (rank := _rank(column)) is not None}
    bare = next((name for name in ranks if words(name) == ["id"]), None)
    numbers_rows = bare is not None and is_unique(columns[bare])
    if bare and numbers_rows:
        repeating = [name for name in ranks if not is_unique(columns[name].drop_nulls())]
        if any(ranks[name] == _SURE for name in repeating):
            del ranks[bare]
        elif is_whole and repeating:
            raise undecided(_WHAT, "track", [bare, *repeating])
    if not ranks:
        raise not_found(_WHAT, "track", columns, "`track` to a field, to several or to {file_name}")
    best = min(ranks.values())
    first, *others = sorted(
        (name for name in ranks if ranks[name] == best),
        key=lambda name: (columns[name].null_count(), name == bare),
    )
    if not all(_same_tracks(columns[first], columns[other]) for other in others):
        raise undecided(_WHAT, "track", [first, *others])
    return Guess((first,), best == _SURE and not (first == bare and numbers_rows and is_whole))


def is_better_track(column: pl.Series, track: tuple[str, ...], is_young: bool) -> bool:
    """Once a feed is no longer young, a new `id` more likely numbers its messages."""
    rank, present = _rank(column), _rank(pl.Series(track[0], dtype=pl.String))
    if rank is None or present is None or rank >= present:
        return False
    return is_young or (rank == _SURE and words(column.name) != ["id"])


def _rank(column: pl.Series) -> int | None:
    name = [word for word in words(column.name) if word not in _FILLERS]
    if not name or column.dtype.is_nested() or column.dtype in (pl.Boolean, pl.Datetime):
        return None
    if len(column) and column.null_count() == len(column):
        return None
    if name == ["id"] or _REGISTERED & {name[-1], "".join(name[-2:])}:
        return _SURE
    if name[-1].endswith("id") and name[-1][:-2] in _THINGS | _STAND_INS:
        name = [*name[:-1], name[-1][:-2], "id"]
    says_id = len(name) > 1 and name[-1] in _ID_WORDS
    if not says_id and len(name) > 1 and name[-1] in ("name", "label") and name[-2] in _THINGS:
        return _STAND_IN
    if not says_id and (len(name) > 1 or _is_measure(column)):
        return None
    subject = name[-2] if says_id else name[0]
    # An OBJECTID numbers the rows of a GIS table, and a `unit` may be km/h.
    if (subject, says_id) == ("unit", False) or (subject == "object" and is_unique(column)):
        return None
    if subject in _THINGS:
        return _SURE
    if subject in _STAND_INS:
        return _STAND_IN
    return _OTHER_ID if name[-1] == "id" else None


def _is_measure(column: pl.Series) -> bool:
    """Whether a field such as `track` holds a heading. Tracks numbered 1, 2, 3 are not one."""
    if words(column.name) != ["track"]:
        return False
    numbers = to_floats(to_text(sample_of(column))).drop_nulls()
    if numbers.is_empty():
        return column.is_empty()
    if (numbers != numbers.round()).any():
        return True
    is_numbering = (numbers == 1).any() and (numbers <= min(numbers.n_unique(), 99)).all()
    return not is_numbering and (numbers.abs() <= 360).sum() * 2 > len(numbers)


def _same_tracks(one: pl.Series, other: pl.Series) -> bool:
    """Whether it makes no difference which of two fields is taken."""
    pairs = pl.DataFrame([one, other]).drop_nulls()
    distinct = pairs.unique()
    if (to_text(distinct[one.name]) == to_text(distinct[other.name])).all():
        return not pairs.is_empty()
    return 1 < len(distinct) < len(pairs) and all(map(is_unique, distinct))
