"""The `match` setting: which reference rows have the same keys as a row."""

from collections.abc import Mapping

import polars as pl

from wakeline.core.errors import under
from wakeline.core.kernel import Flags, Indexes, Ints, ints
from wakeline.core.schema import Schema, track_id
from wakeline.core.spelling import is_ascii
from wakeline.tools.parts.reference_rows import ReferenceRows


class KeyMatch:
    """Turns the keys of both sides into numbers, equal where the keys are equal as text."""

    def __init__(self, match: Mapping[str, str], own: Schema, other: ReferenceRows) -> None:
        other.check_match(match, own)
        own_keys, other_keys = [], []
        for own_name, other_name in match.items():
            with under("match", own_name):
                own_keys.append({own_name: own.type_of(own_name)})
                other_keys.append({other_name: other.schema.type_of(other_name)})
        self._own_keys, self._other_keys = map(_as_texts, (own_keys, other_keys))
        self._other = other
        self._version = -1

    def codes(self, rows: pl.DataFrame) -> tuple[Ints, Ints]:
        """Those of the rows, and those of the reference rows."""
        # A null key matches nothing, not even another.
        if self._version != self._other.version:
            parts = self._other.rows.select(self._other_keys)
            has_accents = not all(map(is_ascii, parts))
            self._own_key = _as_one_text(self._own_keys, composing=has_accents)
            other_key = _as_one_text(self._other_keys, composing=has_accents)
            keys = self._other.rows.select(other_key).to_series()
            self._known = pl.Enum(keys.drop_nulls().unique(maintain_order=True))
            self._other_codes, self._version = self._codes(keys, unknown=-2), self._other.version
        return self._codes(rows.select(self._own_key).to_series(), unknown=-1), self._other_codes

    def matching(self, rows: pl.DataFrame, row: Indexes, other: Indexes) -> Flags:
        own_codes, other_codes = self.codes(rows)
        matching: Flags = own_codes[row] == other_codes[other]
        return matching

    def _codes(self, keys: pl.Series, unknown: int) -> Ints:
        codes = keys.cast(self._known, strict=False).to_physical()
        return ints(codes.cast(pl.Int64).fill_null(unknown))


def _as_texts(keys: list[dict[str, pl.DataType]]) -> list[pl.Expr]:
    return [track_id(key).alias(str(number)) for number, key in enumerate(keys)]


def _as_one_text(parts: list[pl.Expr], *, composing: bool) -> pl.Expr:
    if composing:
        parts = [part.str.normalize("NFC") for part in parts]
    if len(parts) == 1:
        return parts[0]
    return pl.concat_str(pl.format("{}:{}", part.str.len_bytes(), part) for part in parts)
