"""What the rows at one point of an analytic look like."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Literal, Self

import polars as pl

from wakeline.core import columns
from wakeline.core.conversions import as_number, note_conversion
from wakeline.core.errors import ConfigError, NoSuchFieldError, suggest
from wakeline.core.frames import frame_of, nulls

Key = Literal["track", "time", "position"]
KEY_COLUMNS: Mapping[Key, str] = {
    "track": columns.TRACK,
    "time": columns.TIME,
    "position": columns.X,
}


@dataclass(frozen=True)
class KeyFields:
    """The user's fields that the hidden columns were made from, while rows still have them."""

    track: tuple[str, ...] = ()
    time: tuple[str, ...] = ()
    end_time: tuple[str, ...] = ()
    id: str | None = None
    x: str | None = None
    y: str | None = None
    z: str | None = None
    geometry: str | None = None
    # The system of the position fields, where that is not WGS 84.
    crs: str | None = None


@dataclass(frozen=True)
class Schema:
    """Columns in order, hidden ones included, and the part that each field plays."""

    columns: Mapping[str, pl.DataType]
    keys: KeyFields = field(default_factory=KeyFields)
    # Fields that a step added, as opposed to the user's own.
    computed: frozenset[str] = frozenset()
    # Fields whose type is a matter of which values came: a feed's, which later rows may widen, and
    # those of a source that are text for some odd values. Steps convert them as they need.
    derived: frozenset[str] = frozenset()
    # Fields whose values were sent in several types, and are written as they came: whole numbers
    # among floats, and numbers or truth values among text.
    mixed: frozenset[str] = frozenset()
    # A source's fields that are text for want of any value. Steps convert them too, but no output
    # widens a column for them.
    blank: frozenset[str] = frozenset()

    @cached_property
    def convertible(self) -> frozenset[str]:
        """The fields that a step may take for whatever type it needs."""
        return self.derived | self.blank

    @property
    def fields(self) -> dict[str, pl.DataType]:
        """The columns that the user sees."""
        return {name: kind for name, kind in self.columns.items() if not columns.is_hidden(name)}

    @property
    def geometry_in_fields(self) -> bool:
        """Whether the fields alone spell out each row's geometry."""
        spelled = bool(self.keys.geometry or (self.keys.x and self.keys.y))
        return spelled and columns.RADIUS not in self.columns

    def has(self, key: Key) -> bool:
        return KEY_COLUMNS[key] in self.columns

    def type_of(self, name: str) -> pl.DataType:
        """The type of a field that a user named."""
        fields = self.fields
        if name not in fields:
            raise NoSuchFieldError(name, suggest(name, fields))
        return fields[name]

    def check_number(self, name: str) -> None:
        """Refuse a field that is known to hold something else."""
        if not ((kind := self.type_of(name)).is_numeric() or kind == pl.Null):
            raise ConfigError(f"'{name}' is {type_name(kind)}, not a number.")

    def numbers(self, name: str) -> pl.Expr:
        """A field that a user named, as floats."""
        kind = self.type_of(name)
        if name in self.convertible and not (kind.is_numeric() or kind == pl.Null):
            note_conversion(name, "a number", as_number)
            return as_number(pl.col(name))
        self.check_number(name)
        return pl.col(name).cast(pl.Float64)

    def with_columns(self, added: Mapping[str, pl.DataType]) -> Self:
        return replace(self, columns={**self.columns, **added})

    def without(self, names: Iterable[str]) -> Self:
        gone = set(names)
        return replace(self, columns={n: t for n, t in self.columns.items() if n not in gone})

    def renamed(self, names: Mapping[str, str]) -> Self:
        """Only these columns, in this order, under their new names."""

        def one(name: str | None) -> str | None:
            return names.get(name) if name else None

        def every(parts: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(names[part] for part in parts) if set(parts) <= set(names) else ()

        def among(marked: frozenset[str]) -> frozenset[str]:
            return frozenset(names[name] for name in marked if name in names)

        old = self.keys
        keys = KeyFields(
            track=every(old.track),
            time=every(old.time),
            end_time=every(old.end_time),
            id=one(old.id),
            x=one(old.x),
            y=one(old.y),
            z=one(old.z),
            geometry=one(old.geometry),
            crs=old.crs,
        )
        return type(self)(
            {new: self.columns[name] for name, new in names.items()},
            keys,
            among(self.computed),
            among(self.derived),
            among(self.mixed),
            among(self.blank),
        )

    def inheriting(self, other: "Schema", names: Mapping[str, str] | None = None) -> Self:
        """With fields that hold the values of another's, by default under the same names."""
        if not (other.derived or other.mixed or other.blank):
            return self

        def own(marked: frozenset[str]) -> set[str]:
            found = marked if names is None else {names[name] for name in marked if name in names}
            return self.columns.keys() & found

        derived, mixed = self.derived | own(other.derived), self.mixed | own(other.mixed)
        return replace(self, derived=derived, mixed=mixed, blank=self.blank | own(other.blank))

    def empty(self) -> pl.DataFrame:
        return self._no_rows.clone()

    @cached_property
    def _no_rows(self) -> pl.DataFrame:
        return frame_of(nulls(name, kind, 0) for name, kind in self.columns.items())


def free_name(wanted: str, taken: Container[str]) -> str:
    """`wanted`, or else the first of `wanted_1`, `wanted_2` and so on that is not taken."""
    if wanted not in taken:
        return wanted
    return next(name for n in count(1) if (name := f"{wanted}_{n}") not in taken)


def type_name(kind: pl.DataType) -> str:
    """A type in the words of the `fields` setting."""
    if kind.is_integer():
        return "int"
    if kind.is_numeric():
        return "float"
    if isinstance(kind, pl.Datetime):
        return "time"
    return {"String": "text", "Boolean": "bool"}.get(str(kind), kind.base_type().__name__.lower())


def common_type(kinds: Iterable[pl.DataType]) -> pl.DataType | None:
    """The narrowest type that holds values of all these, unless some are lists or bytes."""
    distinct = {kind for kind in kinds if kind != pl.Null} or {pl.Null()}
    if len(distinct) == 1:
        return distinct.pop()
    if all(kind.is_numeric() for kind in distinct):
        return pl.Int64() if all(kind.is_integer() for kind in distinct) else pl.Float64()
    is_plain = not any(kind.is_nested() or kind in (pl.Binary, pl.Duration) for kind in distinct)
    return pl.String() if is_plain else None


def as_text(value: pl.Expr, kind: pl.DataType) -> pl.Expr:
    """A value as an id: 70.0 is `70`, and a time is ISO 8601."""
    if kind.is_float() or kind.is_decimal():
        whole = value.cast(pl.Int64, strict=False)
        text = pl.when(whole == value).then(whole.cast(pl.String))
        return text.otherwise(value.cast(pl.String))
    if isinstance(kind, pl.Datetime):
        return value.dt.to_string("%Y-%m-%dT%H:%M:%S%.fZ")
    return value.cast(pl.String)


def column_as_text(column: pl.Series) -> pl.Series:
    return pl.select(as_text(pl.lit(column), column.dtype).alias(column.name)).to_series()


def track_id(fields: Mapping[str, pl.DataType]) -> pl.Expr:
    """One track id from one or more fields; null if any of them is."""
    parts = [as_text(pl.col(name), kind) for name, kind in fields.items()]
    if len(parts) == 1:
        return parts[0]
    # Escaped, so that ("a|b", "c") and ("a", "b|c") stay two tracks.
    escaped = [part.str.replace_all(r"([\\|])", r"\$1") for part in parts]
    return pl.concat_str(escaped, separator="|")


def conform(rows: pl.DataFrame, kinds: Mapping[str, pl.DataType]) -> pl.DataFrame:
    """Exactly these columns, with nulls for those that the rows lack."""
    if rows.columns == list(kinds) and rows.dtypes == list(kinds.values()):
        return rows
    return frame_of(
        _cast(rows[name], kind) if name in rows else nulls(name, kind, rows.height)
        for name, kind in kinds.items()
    )


def _cast(column: pl.Series, kind: pl.DataType) -> pl.Series:
    """When a field widens to text, 70.0 must still equal the `70` that comes next."""
    if (has := column.dtype) == kind:
        return column
    if kind == pl.String and (has.is_float() or has == pl.Datetime):
        return column_as_text(column)
    return column.cast(kind)


def fitted(rows: pl.DataFrame, kinds: Mapping[str, pl.DataType]) -> pl.DataFrame:
    """Saved rows with the columns that they have after an edit."""
    try:
        return conform(rows, kinds)
    except pl.exceptions.PolarsError:
        changed = [name for name, kind in rows.schema.items() if kinds.get(name, kind) != kind]
        raise ConfigError(f"the type of {', '.join(changed)} has changed") from None
