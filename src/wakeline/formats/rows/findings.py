"""What pieces of a source show of its fields, each on its own and all together."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import polars as pl

from wakeline.core.columns import is_hidden
from wakeline.core.errors import ConfigError
from wakeline.core.schema import KeyFields, Schema
from wakeline.core.units import NEVER


@dataclass(frozen=True)
class Rules:
    """What a piece is read by, beside the settings. More pieces can only make them stricter."""

    # The data's fields, with the types that its formats give them.
    stored: Mapping[str, frozenset[pl.DataType]] = field(default_factory=dict)
    untyped: frozenset[str] = frozenset()
    crs: str | None = None
    keys: KeyFields | None = None
    time_formats: Mapping[str, str] = field(default_factory=dict)
    decimals: Mapping[str, str] = field(default_factory=dict)

    @property
    def mixed(self) -> set[str]:
        """The fields on whose type the files differ."""
        several = {name: kinds for name, kinds in self.stored.items() if len(kinds) > 1}
        return {name for name, kinds in several.items() if not all(k.is_numeric() for k in kinds)}

    def joined(self, later: Self) -> Self:
        stored = dict(self.stored)
        spelled = {name.casefold(): name for name in stored.keys() - later.stored.keys()}
        for name, kinds in later.stored.items():
            name = name if name in stored else spelled.get(name.casefold(), name)
            stored[name] = stored.get(name, frozenset()) | kinds
        keys = self.keys or later.keys
        if self.keys and later.keys:
            keys = replace(self.keys, **{n: v for n, v in vars(later.keys).items() if not v})
        return type(self)(
            stored,
            self.untyped | later.untyped,
            self.crs or later.crs,
            keys,
            {**later.time_formats, **self.time_formats},
            {**later.decimals, **self.decimals},
        )

    def reads_like(self, other: Self) -> bool:
        same_fields = list(self.stored) == list(other.stored) and self.mixed == other.mixed
        return same_fields and replace(self, stored={}) == replace(other, stored={})


class Findings(NamedTuple):
    rules: Rules
    # It may be no error once other pieces have had their say.
    error: ConfigError | None = None
    schema: Schema = Schema({})
    # The fields that have no value here, and those whose type other values could change.
    blank: Set[str] = frozenset()
    undecided: Set[str] = frozenset()
    rows: int = 0
    start: int = NEVER
    is_in_order: bool = False
    # The least and the greatest default id.
    ids: tuple[Any, Any] | None = None
    # Each track and night that has times in the hour that a clock change repeats.
    nights: Set[tuple[Any, ...]] = frozenset()


def common_schema(findings: Sequence[Findings], first: Findings) -> Schema:
    """With the types that fit every piece. Only the `first` look had the unwanted fields."""
    columns: dict[str, pl.DataType] = {}
    shown: dict[str, set[pl.DataType]] = {}
    for each in findings:
        for name, kind in each.schema.columns.items():
            if name in each.blank:
                columns.setdefault(name, kind)
            else:
                columns[name] = kind
                shown.setdefault(name, set()).add(kind)
    for name, kinds in shown.items():
        widest = pl.Float64() if all(kind.is_numeric() for kind in kinds) else pl.String()
        columns[name] = next(iter(kinds)) if len(kinds) == 1 else widest
    columns |= {name: kind for name, kind in first.schema.fields.items() if name not in columns}
    keys = [each.schema.keys for each in findings]
    retyped = {name for name, kinds in shown.items() if kinds - {pl.String()}}
    derived = frozenset(name for name in retyped if columns[name] == pl.String)
    return Schema(
        dict(sorted(columns.items(), key=lambda column: is_hidden(column[0]))),
        next((each for each in keys if each.crs), keys[0]),
        derived=derived.union(*(each.schema.derived for each in findings)),
    )
