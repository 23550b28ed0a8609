"""Adds a tool's computed fields to rows, without ever overwriting a field."""

from abc import ABC
from collections.abc import Mapping
from dataclasses import replace

import polars as pl

from wakeline.core.columns import INSTANT, is_hidden
from wakeline.core.errors import ConfigError
from wakeline.core.frames import with_series
from wakeline.core.kernel import Ints
from wakeline.core.schema import Schema
from wakeline.core.tool import Tool
from wakeline.core.units import SECOND

# The one computed field that a later step replaces.
EVENT_TIME = "event_time"


class ComputingTool(Tool, ABC):
    prefix: str = ""
    """Goes before the name of every field that the step adds."""


class Results:
    def __init__(self, schema: Schema, kinds: Mapping[str, pl.DataType], prefix: str) -> None:
        self._prefix = prefix
        added = {prefix + name: kind for name, kind in kinds.items()}
        for name in added:
            check_name(name, "prefix")
            if name in schema.columns and not (name == EVENT_TIME and name in schema.computed):
                raise ConfigError(
                    f"This step adds the field '{name}', which its rows already have.",
                    hint=f"Give the step a prefix, such as `prefix: {prefix or 'new'}_`.",
                )
        self.schema = replace(schema.with_columns(added), computed=schema.computed | set(added))

    def add(self, rows: pl.DataFrame, values: Mapping[str, pl.Series]) -> pl.DataFrame:
        return with_series(rows, *(each.alias(self._prefix + n) for n, each in values.items()))


def check_name(name: str, *setting: str) -> None:
    """Refuse a name for a new field that no field may have."""
    if not name or is_hidden(name):
        raise ConfigError(f"'{name}' cannot be the name of a field.", *setting)


def instants(microseconds: Ints) -> pl.Series:
    return pl.Series(microseconds).cast(INSTANT)


def seconds(microseconds: Ints) -> pl.Series:
    return pl.Series(microseconds / SECOND)
