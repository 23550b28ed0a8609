"""Small things done to whole columns."""

import polars as pl

from wakeline.core.conversions import MARKERS

SAMPLE_SIZE = 1_000

# What a spreadsheet shows where a formula has failed.
_ERRORS = ["#div/0!", "#n/a", "#name?", "#null!", "#num!", "#ref!", "#spill!", "#value!"]
# Unlike `NA` or `none`, these are nobody's name or code.
_NO_VALUE = ["", "n/a", "null", "(null)", "<na>", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "\\n"]


def sample_of(column: pl.Series) -> pl.Series:
    """Values from all over a column."""
    values = column.drop_nulls()
    return values.gather_every(len(values) // SAMPLE_SIZE + 1)


def is_marker(text: pl.Series) -> pl.Series:
    return text.str.strip_chars().str.to_lowercase().is_in([*MARKERS, *_ERRORS])


def is_blank(text: pl.Series) -> pl.Series:
    """A marker that, unlike a spreadsheet's error, tells of no value that was lost."""
    words = text.str.strip_chars().str.to_lowercase()
    return words.is_in(MARKERS) & ~words.is_in(_ERRORS)


def says_nothing(text: pl.Series) -> bool:
    """Whether all values are markers that can mean nothing else, even in a field of text."""
    return text.str.strip_chars().str.to_lowercase().is_in([*_NO_VALUE, *_ERRORS]).all()


def written(text: pl.Series) -> pl.Series:
    """The values that say something, without their padding."""
    return text.filter(~is_marker(text)).str.strip_chars()


def null_where(column: pl.Series, which: pl.Series) -> pl.Series:
    if not which.any():
        return column
    return column.zip_with(~which.fill_null(False), column.clear(1))


def lost(before: pl.Series, after: pl.Series) -> pl.Series | None:
    """Which values a conversion turned into null, if any."""
    if after.null_count() == before.null_count():
        return None
    return before.is_not_null() & after.is_null()


def is_unique(column: pl.Series) -> bool:
    """Whether no value repeats. A long column that has repeats mostly shows them early."""
    start = column.head(100 * SAMPLE_SIZE)
    if start.n_unique() < len(start):
        return False
    return len(start) == len(column) or column.n_unique() == len(column)


def ends(numbers: pl.Series) -> tuple[float, float]:
    """The least and the greatest; zeros if there are none."""
    low, high = numbers.min(), numbers.max()
    if isinstance(low, int | float) and isinstance(high, int | float):
        return low, high
    return 0, 0
