"""The `summarize` setting: statistics of groups of rows, which may be worked out in parts.

Sums have twice the digits of a float, as a high and a low part. Once rounded they are the same in
whatever order they were added up. They also leave enough digits for the variance of values that
are large and close together.

Percentiles and distinct counts are exact, so their partial results list the values themselves.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Annotated

import numpy as np
import polars as pl
from pydantic import AfterValidator, WithJsonSchema

from wakeline.core.conversions import as_number, note_conversion
from wakeline.core.frames import frame_of, lists_of, only, repeated
from wakeline.core.kernel import exact_sum
from wakeline.core.schema import conform, type_name
from wakeline.plugin import (
    HIDDEN,
    ORDER,
    TIME,
    TRACK,
    ConfigError,
    FieldName,
    Floats,
    Ints,
    OneOrMore,
    Schema,
    floats,
    ints,
    kernel,
    suggest,
    under,
)
from wakeline.plugin.operators import Sort

_OF_SUMS = ("sum", "mean", "stddev", "variance")
_OF_ANY_TYPE = ("min", "max", "distinct", "first", "last")
_NAMED = ("sum", "mean", "min", "max", "range", "stddev", "variance", "median", *_OF_ANY_TYPE[2:])
_PERCENTILE = r"^p(100|[0-9]{1,2}(\.[0-9]{1,4})?)$"
# Their results are values of the field.
PICKED = ("min", "max", "first", "last")


def _known(name: str) -> str:
    if name in _NAMED or re.fullmatch(_PERCENTILE, name):
        return name
    hint = "Percentiles go from p0 to p100." if re.match(r"p\d", name) else suggest(name, _CHOICES)
    raise ValueError(f"There is no statistic '{name}'. {hint}")


_CHOICES = (*_NAMED, "p10", "p25", "p75", "p90", "p95", "p99")
_FORMS = [{"type": "string", "enum": [*_CHOICES]}, {"type": "string", "pattern": _PERCENTILE}]
Statistic = Annotated[str, AfterValidator(_known), WithJsonSchema({"anyOf": _FORMS})]
Statistics = dict[FieldName, OneOrMore[Statistic]]

# The name of a column of partial results starts with how they are merged.
ADDED, LEAST, MOST, HIGH, LOW = (
    f"{HIDDEN}{way}:" for way in ("added", "least", "most", "high", "low")
)
# The earliest or latest of structs, and lists of all values or of those that differ.
_FIRST, _LAST, _ALL, _UNIQUE = (f"{HIDDEN}{way}:" for way in ("first", "last", "all", "unique"))
COUNT = f"{ADDED}rows"
_MEMBERS = f"{HIDDEN}members"
# Of the largest 64-bit number.
_RANK_DIGITS = 20
# Rows are put on disk and read back whole, so none may be large.
_MOST_LISTED = 4096
# Rows come first or last by these. Those of two tracks at one instant may arrive either way round.
_PLACING = (TIME, TRACK, ORDER)


def merged(partials: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """One row of partial results for each group, in no order."""
    ways = {ADDED: pl.Expr.sum, LEAST: pl.Expr.min, MOST: pl.Expr.max}
    wanted = [
        way(pl.nth(number))
        for number, name in enumerate(partials.columns)
        for start, way in ways.items()
        if name.startswith(start)
    ]
    highs = [name for name in partials.columns if name.startswith(HIGH)]
    ends = [name for name in partials.columns if name.startswith((_FIRST, _LAST))]
    orders = {name: _in_order(partials[name]) for name in ends}
    rows = partials.with_columns(_places(partials[name], orders[name]) for name in ends)
    wanted += [pl.col(n).min() if n.startswith(_FIRST) else pl.col(n).max() for n in ends]
    for name in _listing(partials):
        values = pl.col(name).explode() if partials[name].dtype == pl.List else pl.col(name)
        values = values.drop_nulls()
        wanted.append((values.unique() if name.startswith(_UNIQUE) else values).implode())
    if highs:
        rows = rows.with_columns(pl.int_range(pl.len()).alias(_MEMBERS))
        wanted.append(pl.col(_MEMBERS).implode())
    groups = rows.group_by(keys).agg(wanted) if keys else rows.select(wanted)
    for high in highs:
        low, members = high.replace(HIGH, LOW, 1), groups[_MEMBERS]
        sums = _group_sums(
            floats(rows[high].fill_null(0)),
            floats(rows[low].fill_null(0)),
            ints(members.explode().drop_nulls()),
            ints(members.list.len()),
        )
        groups = groups.with_columns(pl.Series(high, sums[0]), pl.Series(low, sums[1]))
    found = (partials[name].gather(orders[name].gather(groups[name])) for name in ends)
    return groups.with_columns(found).select(partials.columns)


def in_small_rows(groups: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """The same partial results, with each long list cut up over rows of its own."""
    parts = []
    for name in _listing(groups):
        is_long = groups[name].list.len() > _MOST_LISTED
        if is_long.any():
            long = groups.filter(is_long).select(*keys, name)
            starts = pl.int_ranges(0, pl.col(name).list.len(), _MOST_LISTED).alias(_MEMBERS)
            sizes = pl.col(name).list.len().alias(f"{_MEMBERS} size")
            cuts = long.select(*keys, starts, sizes).explode(_MEMBERS)
            counts = (cuts[f"{_MEMBERS} size"] - cuts[_MEMBERS]).clip(upper_bound=_MOST_LISTED)
            lists = lists_of(long[name].explode(), ints(counts))
            parts.append(lists.to_frame().hstack(only(cuts, keys).get_columns()))
            groups = groups.with_columns(pl.when(~is_long).then(name))
    return pl.concat([groups, *parts], how="diagonal")


def _listing(partials: pl.DataFrame) -> list[str]:
    return [name for name in partials.columns if name.startswith((_ALL, _UNIQUE))]


def _in_order(structs: pl.Series) -> pl.Series:
    fields = structs.struct.unnest()
    return fields.select(pl.arg_sort_by(fields.columns)).to_series()


def _places(structs: pl.Series, order: pl.Series) -> pl.Series:
    """Where each comes in an order. A null has no place."""
    places = np.empty(len(order), np.uint32)
    places[order.to_numpy()] = np.arange(len(order))
    return pl.Series(structs.name, places).set(structs.is_null(), None)


class Summary:
    def __init__(self, wanted: Mapping[str, Sequence[Statistic]], schema: Schema) -> None:
        self._fields = []
        for name, chosen in wanted.items():
            with under("summarize", name):
                self._fields.append(_Summarized(name, _type_for(chosen, name, schema), chosen))
        has_ends = any(field.chosen & {"first", "last"} for field in self._fields)
        self._placing = [name for name in _PLACING if has_ends and name in schema.columns]
        # What `partials` looks at. Rows that lack the hidden columns count as they are ordered.
        self.columns = [*wanted, *self._placing]
        nothing = merged(pl.DataFrame(self.partials(schema.empty())), [])
        self.kinds = {name: values.dtype for name, values in self.results(nothing).items()}

    def partials(self, rows: pl.DataFrame) -> dict[str, pl.Series]:
        """Partial results that each stand for one row."""
        found = {COUNT: pl.ones(rows.height, pl.Int64, eager=True)}
        placing = [rows[name] for name in self._placing if name in rows]
        if ORDER not in rows:
            placing.append(pl.int_range(rows.height, eager=True).alias(ORDER))
        for field in self._fields:
            found |= field.partials(rows[field.name], placing)
        return found

    @property
    def lists_values(self) -> bool:
        """Whether a group's partial results grow with its rows."""
        return any(field.shares or "distinct" in field.chosen for field in self._fields)

    def settled(
        self, partials: Iterable[pl.DataFrame], keys: Sequence[str], sort: Sort
    ) -> pl.DataFrame:
        """One row for each of a few groups whose values do not fit in memory.

        In place of its lists, a row has the statistics that they give.
        """
        groups: dict[tuple[str, ...], _LargeGroup] = {}
        # Each list of each group has a number.
        lists: dict[tuple[_LargeGroup, str], int] = {}

        def values() -> Iterator[pl.DataFrame]:
            for frame in partials:
                parts = frame.partition_by(keys, as_dict=True) if keys else {(): frame}
                for key, rows in parts.items():
                    # As text, since NaN is a group and does not equal itself.
                    group = groups.setdefault((*map(repr, key),), _LargeGroup(keys))
                    for name, listed in group.add(rows):
                        yield _sortable(listed, lists.setdefault((group, name), len(lists)))

        for frame in sort(values(), ("list", "number", "text")):
            for rows in frame.partition_by("list"):
                group, name = list(lists)[rows["list"][0]]
                group.scan(name, rows, self._fields)
        return pl.concat(group.settled(self._fields) for group in groups.values())

    def results(self, groups: pl.DataFrame) -> dict[str, pl.Series]:
        """By the name of its field, each statistic of merged partial results."""
        return {
            f"{statistic}_{field.name}": field.result(statistic, groups)
            for field in self._fields
            for statistic in field.chosen
        }


class _LargeGroup:
    """Gives up a group's lists to be sorted, and is then shown their values in order."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self._rest = pl.DataFrame()
        # By list: its length, how many of its values were scanned, and how many of those differ.
        self._lengths, self._scanned, self._distinct = (Counter[str]() for _ in range(3))
        self._last: dict[str, tuple[object, ...]] = {}
        # By list and place, the values that percentiles lie between.
        self._found: dict[tuple[str, int], float] = {}

    def add(self, rows: pl.DataFrame) -> Iterator[tuple[str, pl.Series]]:
        rest = pl.concat([self._rest, rows.drop(_listing(rows))], how="diagonal")
        self._rest = merged(rest, self._keys)
        for name in _listing(rows):
            values = rows[name].explode().drop_nulls()
            self._lengths[name] += len(values)
            yield name, values

    def scan(self, name: str, rows: pl.DataFrame, fields: Sequence["_Summarized"]) -> None:
        before = self._scanned[name]
        self._scanned[name] += rows.height
        runs = rows["number" if rows["text"].has_nulls() else "text"].rle_id()[-1] + 1
        self._distinct[name] += runs - (rows.row(0) == self._last.get(name))
        self._last[name] = rows.row(-1)
        for share in (s for field in fields if field.all == name for s in field.shares.values()):
            for place in _around(share, np.array([self._lengths[name]]))[:2]:
                if before <= place[0] < before + rows.height:
                    bits = ints(rows["number"].slice(int(place[0]) - before, 1))
                    self._found[name, place[0]] = _flipped(bits).view(np.float64)[0]

    def settled(self, fields: Sequence["_Summarized"]) -> pl.DataFrame:
        found = []
        for field in fields:
            found.append(pl.Series(field.settled("distinct"), [self._distinct[field.unique]]))
            for statistic, share in field.shares.items():
                *places, part = _around(share, np.array([self._lengths[field.all]]))
                ends = (np.array([self._found.get((field.all, p[0]), np.nan)]) for p in places)
                found.append(_between(next(ends), next(ends), part).alias(field.settled(statistic)))
        return self._rest.with_columns(found)


def _sortable(values: pl.Series, number: int) -> pl.DataFrame:
    """Whatever their type, in the same columns. Numbers sort much faster than text."""
    if values.dtype.is_float():
        values = pl.Series(_flipped(floats(values).view(np.int64)))
    values = values.bin.encode("hex") if values.dtype == pl.Binary else values
    name = "number" if values.dtype == pl.Int64 else "text"
    rows = frame_of([repeated("list", number, len(values)), values.alias(name)])
    return conform(rows, {"list": pl.Int64(), "number": pl.Int64(), "text": pl.String()})


def _flipped(bits: Ints) -> Ints:
    """Between the bits of floats, and whole numbers that are in the same order."""
    return np.where(bits < 0, bits ^ (2**63 - 1), bits)


def _around(share: Fraction, counts: Ints) -> tuple[Ints, Ints, Floats]:
    """In so many sorted values: the places on both sides of a percentile, and how far it lies."""
    lower, rest = np.divmod(share.numerator * np.maximum(counts - 1, 0), share.denominator)
    return lower, lower + (rest > 0), rest / share.denominator


def _between(lower: Floats, upper: Floats, part: Floats) -> pl.Series:
    with np.errstate(all="ignore"):
        return _finite(pl.Series(lower + (upper - lower) * part))


def _type_for(chosen: Sequence[Statistic], name: str, schema: Schema) -> pl.DataType:
    """A field that a feed has typed counts as numbers, if it has had some or nothing else does."""
    kind = schema.type_of(name)
    wants_numbers = name in schema.mixed or not set(chosen) <= set(_OF_ANY_TYPE)
    if name in schema.convertible and wants_numbers and not (kind.is_numeric() or kind == pl.Null):
        note_conversion(name, "a number", as_number)
        return pl.Float64()
    return kind


class _Summarized:
    """One field. Its nulls are left out."""

    def __init__(self, name: str, kind: pl.DataType, chosen: Sequence[Statistic]) -> None:
        self.name, self.chosen, self._kind = name, dict.fromkeys(chosen).keys(), kind
        self._count, self._whole = f"{ADDED}count:{name}", f"{ADDED}sum:{name}"
        self._least, self._most = f"{LEAST}value:{name}", f"{MOST}value:{name}"
        self.all, self.unique = _ALL + name, _UNIQUE + name
        self.shares = {
            each: Fraction(50 if each == "median" else each[1:]) / 100
            for each in chosen
            if each == "median" or each not in _NAMED
        }
        # Durations are worked out as counts of their unit.
        self._duration = kind if isinstance(kind, pl.Duration) else None
        if self._duration and "variance" not in chosen:
            self._kind = pl.Int64()
        elif self._duration:
            raise ConfigError(f"'{name}' is a duration, which has no variance.", hint="Use stddev.")
        elif kind.is_numeric() or (kind == pl.Null and self.chosen - set(_OF_ANY_TYPE)):
            self._kind = pl.Int64() if kind.is_integer() else pl.Float64()
        elif unfit := [each for each in chosen if each not in _OF_ANY_TYPE or kind.is_nested()]:
            hint = f"If it holds numbers, give its input `fields: {{{name}: float}}`."
            message = f"'{name}' is {type_name(kind)}, which has no {unfit[0]}."
            raise ConfigError(message, hint=hint if kind == pl.String else "")

    def settled(self, statistic: str) -> str:
        """Names a column that stands in for a list."""
        return f"{MOST}{statistic}:{self.name}"

    def partials(self, values: pl.Series, placing: Sequence[pl.Series]) -> dict[str, pl.Series]:
        found = self._as_they_are(values, placing)
        if self._kind.is_float() and not values.dtype.is_numeric():
            values = pl.select(as_number(pl.lit(values))).to_series()
        values = values.cast(self._kind, strict=False)
        if self._kind.is_float():
            values = _finite(values)
        if self.shares:
            found[self.all] = values.cast(pl.Float64) + 0.0
        if self.chosen & {"min", "max", "range", "stddev", "variance"}:
            values = _ranks(values) + values if self._kind == pl.String else values
            found |= {self._least: values, self._most: values}
        if self.chosen & set(_OF_SUMS):
            found[self._count] = values.is_not_null().cast(pl.Int64)
            numbers = floats(values.fill_null(0))
            sums = {"sum": (numbers, np.zeros(len(numbers)))}
            if self.chosen & {"stddev", "variance"}:
                with np.errstate(all="ignore"):
                    sums["squares"] = _product(numbers, numbers)
            for what, (high, low) in sums.items():
                found[f"{HIGH}{what}:{self.name}"] = pl.Series(high)
                found[f"{LOW}{what}:{self.name}"] = pl.Series(low)
        if "sum" in self.chosen and self._kind.is_integer():
            found[self._whole] = values
        return found

    def _as_they_are(self, values: pl.Series, placing: Sequence[pl.Series]) -> dict[str, pl.Series]:
        """For the statistics that take no text for a number."""
        found: dict[str, pl.Series] = {}
        if not self.chosen & {"distinct", "first", "last"}:
            return found
        if values.dtype.is_float():
            # Adding zero makes -0.0 the same as 0.0.
            values = _finite(values) + 0.0
        if "distinct" in self.chosen:
            is_plain = values.dtype not in (pl.Null, pl.Categorical, pl.Enum)
            found[self.unique] = values.to_physical() if is_plain else values.cast(pl.String)
        placed = pl.struct(*map(pl.lit, placing), pl.lit(values).alias("value"))
        for way, statistic in ((_FIRST, "first"), (_LAST, "last")):
            if statistic in self.chosen:
                ends = pl.when(pl.lit(values).is_not_null()).then(placed)
                found[way + self.name] = pl.select(ends).to_series()
        return found

    def _percentile(self, share: Fraction, lists: pl.Series) -> pl.Series:
        counts = ints(lists.list.len())
        lower, upper, part = _around(share, counts)
        values = np.append(floats(lists.list.sort().explode().drop_nulls()), np.nan)
        starts = np.where(counts > 0, np.cumsum(counts) - counts, -1)
        return _between(values[starts + lower], values[starts + upper], part)

    def result(self, statistic: Statistic, groups: pl.DataFrame) -> pl.Series:
        found = self._result(statistic, groups)
        if self._duration and statistic not in ("distinct", "first", "last"):
            return found.round().cast(pl.Int64, strict=False).cast(self._duration)
        return found

    def _result(self, statistic: Statistic, groups: pl.DataFrame) -> pl.Series:
        if self.settled(statistic) in groups:
            return groups[self.settled(statistic)]
        if statistic in self.shares:
            return self._percentile(self.shares[statistic], groups[self.all])
        if statistic == "distinct":
            return groups[self.unique].list.len().cast(pl.Int64)
        if statistic in ("first", "last"):
            way = _FIRST if statistic == "first" else _LAST
            return groups[way + self.name].struct.field("value")
        if statistic in ("min", "max"):
            found = groups[self._least if statistic == "min" else self._most]
            return found.str.slice(_RANK_DIGITS) if self._kind == pl.String else found
        if statistic == "range":
            return groups[self._most] - groups[self._least]
        count, total = groups[self._count], self._sum("sum", groups)
        if statistic == "sum":
            if self._kind.is_float():
                return _finite(pl.Series(total[0])).set(count == 0, None)
            has_wrapped = pl.Series(np.abs(total[0]) >= 2.0**63)
            return groups[self._whole].set(has_wrapped | (count == 0), None)
        with np.errstate(all="ignore"):
            if statistic == "mean":
                return _finite(pl.Series(total[0] / floats(count)))
            spread = pl.Series(_variance(floats(count), total, self._sum("squares", groups)))
        all_equal = (groups[self._least] == groups[self._most]) & (count > 1)
        spread = _finite(spread.set(all_equal, 0.0))
        return spread if statistic == "variance" else spread.sqrt()

    def _sum(self, what: str, groups: pl.DataFrame) -> tuple[Floats, Floats]:
        high, low = (floats(groups[f"{part}{what}:{self.name}"]) for part in (HIGH, LOW))
        return high, low


def _ranks(texts: pl.Series) -> pl.Series:
    """Digits that put texts which spell numbers in their order, and ahead of all words."""
    numbers = pl.select(as_number(pl.lit(texts))).to_series()
    bits = floats(numbers.fill_null(0)).view(np.uint64)
    sign = np.uint64(2**63)
    ranks = pl.Series(np.where(bits >= sign, ~bits, bits | sign)).set(numbers.is_null(), 2**64 - 1)
    return ranks.cast(pl.String).str.zfill(_RANK_DIGITS)


def _finite(values: pl.Series) -> pl.Series:
    return values.set(~values.is_finite(), None)


@kernel
def _group_sums(high: Floats, low: Floats, members: Ints, sizes: Ints) -> tuple[Floats, Floats]:
    """The sum of each group. `members` lists the positions in one group after another."""
    highs, lows = np.zeros(len(sizes)), np.zeros(len(sizes))
    end = 0
    for group in range(len(sizes)):
        total, rest = 0.0, 0.0
        start, end = end, end + sizes[group]
        for at in members[start:end]:
            total, lost = exact_sum(total, high[at])
            rest += lost + low[at]
            before, total = total, total + rest
            rest -= total - before
        highs[group], lows[group] = total, rest
    return highs, lows


def _product(a: Floats, b: Floats) -> tuple[Floats, Floats]:
    """Dekker's exact product."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    high = a * b
    return high, a_high * b_high - high + a_high * b_low + a_low * b_high + a_low * b_low


def _variance(
    count: Floats, total: tuple[Floats, Floats], squares: tuple[Floats, Floats]
) -> Floats:
    """Of a sample, from the sum of its values and that of their squares."""
    first, first_low = _product(count, squares[0])
    second, second_low = _product(total[0], total[0])
    low = (first_low - second_low) + (count * squares[1] - 2 * total[0] * total[1])
    return np.asarray(np.maximum(first - second + low, 0) / (count * (count - 1)))


def _halves(value: Floats) -> tuple[Floats, Floats]:
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high
