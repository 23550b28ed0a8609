"""Comparisons, three-valued logic, and choices between values."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from wakeline.core.conversions import as_number
from wakeline.expr.values import (
    NUMBERS,
    WHOLE_NUMBERS,
    Kind,
    Value,
    coerce,
    constant,
    is_derived_text,
    once,
    unify,
)

COMPARISONS: dict[str, Callable[[pl.Expr, pl.Expr], pl.Expr]] = {
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "IS": pl.Expr.eq_missing,
    "IS NOT": pl.Expr.ne_missing,
}
_PICKS: dict[str, Callable[..., pl.Expr]] = {
    "greatest": pl.max_horizontal,
    "least": pl.min_horizontal,
}


def compare(sign: str, left: Value, right: Value) -> Value:
    if sign == "IS" and right.kind is Kind.NULL:
        return Value(left.expr.is_null(), Kind.BOOL)
    if is_derived_text(left) or is_derived_text(right):
        return once(partial(_compare_as_sent, sign), left, right)
    return _compare(sign, left, right)


def _compare(sign: str, left: Value, right: Value) -> Value:
    left, right = unify((left, right), "compare")
    return Value(COMPARISONS[sign](left.expr, right.expr), Kind.BOOL)


def _compare_as_sent(sign: str, left: Value, right: Value) -> Value:
    """Text may stand for numbers, which must compare as they did before their field widened."""
    test, plain = COMPARISONS[sign], _compare(sign, left, right)
    if {left.kind, right.kind} & {*WHOLE_NUMBERS}:
        # Floats cannot tell long ids apart.
        a, b = (each.expr.cast(pl.Int128, strict=False) for each in (left, right))
        are_whole = a.is_not_null() & b.is_not_null()
        return Value(pl.when(are_whole).then(test(a, b)).otherwise(plain.expr), Kind.BOOL)
    if is_derived_text(left) and is_derived_text(right) and sign in ("<", "<=", ">", ">="):
        a, b = as_number(left.expr), as_number(right.expr)
        are_words = a.is_null() & b.is_null()
        return Value(pl.when(are_words).then(plain.expr).otherwise(test(a, b)), Kind.BOOL)
    return plain


def connect(word: str, *conditions: Value) -> Value:
    """A run of AND or OR, as a balanced tree so that a long one is not deep."""
    if len(conditions) == 1:
        return coerce(conditions[0], Kind.BOOL, word)
    half = len(conditions) // 2
    left, right = connect(word, *conditions[:half]).expr, connect(word, *conditions[half:]).expr
    return Value(left & right if word == "AND" else left | right, Kind.BOOL)


def negate(word: str, condition: Value) -> Value:
    return Value(~coerce(condition, Kind.BOOL, word).expr, Kind.BOOL)


def between(_: str, *values: Value) -> Value:
    def build(value: Value, low: Value, high: Value) -> Value:
        return connect("AND", compare(">=", value, low), compare("<=", value, high))

    return once(build, *values)


def is_in(_: str, *values: Value) -> Value:
    def build(value: Value, *items: Value) -> Value:
        tests = [compare("=", value, item) for item in items if not item.is_constant]
        listed = [item.constant for item in items if item.is_constant]
        if known := [each for each in listed if each is not None]:
            found = value.expr.is_in(pl.Series(known, dtype=value.kind.dtype).implode())
            tests.append(Value(found, Kind.BOOL))
        if None in listed:
            tests.append(constant(None, Kind.BOOL))
        return connect("OR", *tests)

    if is_derived_text(values[0]) and any(map(_is_long, values[1:])):
        values = (coerce(values[0], Kind.WIDE_INT, "IN"), *values[1:])
    unified = unify(values, "compare")
    return build(*unified) if all(v.is_constant for v in unified[1:]) else once(build, *unified)


def _is_long(number: Value) -> bool:
    return number.kind in WHOLE_NUMBERS and abs(number.constant or 0) > 2**53


def case(name: str, *parts: Value) -> Value:
    """Conditions and their results by turns, and last the result where none is true."""
    conditions = [coerce(condition, Kind.BOOL, name) for condition in parts[:-1:2]]
    *results, otherwise = _choices((*parts[1::2], parts[-1]))
    expr = otherwise.expr
    for condition, result in zip(reversed(conditions), reversed(results), strict=True):
        expr = pl.when(condition.expr).then(result.expr).otherwise(expr)
    return _one_of(expr, [*results, otherwise])


def case_of(_: str, *values: Value) -> Value:
    """`CASE subject WHEN ...`."""

    def build(subject: Value, *parts: Value) -> Value:
        tested = list(parts)
        tested[:-1:2] = [compare("=", subject, choice) for choice in parts[:-1:2]]
        return case("CASE", *tested)

    return once(build, *values)


def pick(name: str, *values: Value) -> Value:
    """`coalesce`, `greatest` and `least`, all of which pass over nulls."""
    if name not in _PICKS:
        choices = _choices(values)
        return _one_of(pl.coalesce([value.expr for value in choices]), choices)
    if all(map(is_derived_text, values)):
        return once(partial(_extreme_as_sent, name), *values)
    unified = unify(values, "mix")
    return _one_of(_PICKS[name]([value.expr for value in unified]), unified)


def _extreme_as_sent(name: str, *texts: Value) -> Value:
    """Of those that are numbers, if any are."""
    extreme = _PICKS[name]([as_number(text.expr) for text in texts])
    numbers = [pl.when(as_number(text.expr) == extreme).then(text.expr) for text in texts]
    return _one_of(pl.coalesce(*numbers, _PICKS[name]([text.expr for text in texts])), texts)


def _choices(values: Sequence[Value]) -> list[Value]:
    """In one kind. A choice passes a value on whole, so derived kinds meet others as text."""
    derived = frozenset[str]().union(*(value.derived for value in values))
    kinds = {value.kind for value in values} - {Kind.NULL}
    if not derived:
        return unify(values, "mix")
    if len(kinds) > 1 and not kinds <= {*NUMBERS} and not kinds & {Kind.OTHER, Kind.MONTHS}:
        values = [coerce(replace(value, derived=derived), Kind.TEXT, "") for value in values]
    return [replace(value, derived=derived) for value in unify(values, "mix")]


def null_if(name: str, *values: Value) -> Value:
    def build(value: Value, other: Value) -> Value:
        return case(name, compare("=", value, other), constant(None, Kind.NULL), value)

    return once(build, *values)


def _one_of(expr: pl.Expr, choices: Sequence[Value]) -> Value:
    longest = max(choice.longest for choice in choices)
    derived = frozenset[str]().union(*(choice.derived for choice in choices))
    return Value(expr, choices[0].kind, longest=longest, derived=derived)
