"""Finds in a condition the bounds on single columns, by which files and row groups are skipped."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import polars as pl

from wakeline.core.columns import INSTANT
from wakeline.core.instants import instant
from wakeline.core.units import NEVER
from wakeline.store.layers.columns import column
from wakeline.store.layers.parts import Part

# For `column SIGN constant`: what to add to the constant for the least value, and for the most.
_SIGNS = (
    (operator.eq, 0, 0),
    (operator.ge, 0, None),
    (operator.gt, 1, None),
    (operator.le, None, 0),
    (operator.lt, None, -1),
)


class Limit(NamedTuple):
    """A column is not null and lies within these, ends included. Times are numbers."""

    name: str
    least: Any = None
    most: Any = None

    def condition(self, kind: pl.DataType) -> pl.Expr:
        ends = ((operator.ge, self.least), (operator.le, self.most))
        tests = [
            sign(column(self.name), pl.lit(end, kind)) for sign, end in ends if end is not None
        ]
        return pl.all_horizontal(tests)

    def may_meet(self, part: Part) -> bool:
        if not (ends := self._range_in(part)):
            return part.nulls_in(self.name) < part.rows
        return (self.least is None or self.least <= ends[1]) and (
            self.most is None or ends[0] <= self.most
        )

    def covers(self, part: Part) -> bool:
        if not (ends := self._range_in(part)) or part.nulls_in(self.name):
            return False
        return (self.least is None or self.least <= ends[0]) and (
            self.most is None or ends[1] <= self.most
        )

    def _range_in(self, part: Part) -> tuple[Any, Any] | None:
        """The range of a file from before the column became text says nothing of text."""
        ends, is_text = part.range_of(self.name), str in (type(self.least), type(self.most))
        return ends if ends and isinstance(ends[0], str) == is_text else None


def conjuncts(condition: pl.Expr) -> Iterator[pl.Expr]:
    """What AND joins, less what is always true."""
    if sides := _sides(condition, operator.and_):
        for side in sides:
            yield from conjuncts(side)
    elif not condition.meta.is_literal(allow_aliasing=True) or not pl.select(condition).item():
        yield condition


def limit_in(condition: pl.Expr, kinds: Mapping[str, pl.DataType]) -> Limit | None:
    """The same condition as a limit, if it is one."""
    for sign, least, most in _SIGNS:
        if not (sides := _sides(condition, sign)):
            continue
        left, right = sides
        if left.meta.is_literal():
            left, right, least, most = right, left, most and -most, least and -least
        if not right.meta.is_literal() or not (name := _plain_column(left, kinds)):
            return None
        constant = pl.select(right).to_series()
        constant = constant.cast(pl.Int64) if constant.dtype == pl.Int32 else constant
        if constant.dtype != kinds[name] or constant.count() != 1:
            return None
        value = constant.to_physical().item()
        if not (least or most) or (isinstance(value, int) and abs(value) < NEVER):
            return Limit(name, _moved(value, least), _moved(value, most))
    return None


def _moved(value: Any, step: int | None) -> Any:
    if step is None:
        return None
    return value + step if step else value


def _sides(condition: pl.Expr, sign: Any) -> tuple[pl.Expr, pl.Expr] | None:
    """Polars does not say which operator an expression has, but it can compare two."""
    inputs = condition.meta.pop()
    if len(inputs) == 2:
        for left, right in (inputs, inputs[::-1]):
            if condition.meta.eq(sign(left, right)):
                return left, right
    return None


def _plain_column(value: pl.Expr, kinds: Mapping[str, pl.DataType]) -> str | None:
    """The column that an expression only reads, also in the way that users' expressions do."""
    for name in value.meta.root_names()[:1]:
        plain, kind = pl.col(name), kinds.get(name)
        if kind in (pl.Int64, pl.String, INSTANT):
            checked = instant(plain.to_physical()) if kind == INSTANT else plain.cast(kind)
            if value.meta.eq(plain) or value.meta.eq(checked):
                return name
    return None
