"""Keeps a running analytic going while a feed shows its fields bit by bit."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import polars as pl

from wakeline.core.alarms import Troubles
from wakeline.core.errors import ConfigError, NoSuchFieldError
from wakeline.core.schema import Schema
from wakeline.engine.graph import Graph

log = logging.getLogger(__name__)

MakeGraph = Callable[[Mapping[str, Schema]], Graph]


class GainedFields:
    def __init__(self, saved: Any) -> None:
        # By feed: the fields that go by another name, those that are null until they come, and
        # all that it had sent when the steps were last built.
        self.saved: dict[str, Any] = saved or {"renamed": {}, "awaited": {}}
        self._seen: dict[str, list[str]] = self.saved.setdefault("seen", {})
        self._renamed: dict[str, dict[str, str]] = self.saved["renamed"]
        self._awaited: dict[str, list[str]] = self.saved["awaited"]
        self.troubles: Troubles = {}

    def schemas(self, sent: Mapping[str, Schema]) -> dict[str, Schema]:
        schemas = {}
        for feed, schema in sent.items():
            renamed = self._renamed.get(feed, {})
            awaited = [name for name in self._awaited.get(feed, ()) if name not in schema.columns]
            schema = schema.renamed({name: renamed.get(name, name) for name in schema.columns})
            schemas[feed] = schema.with_columns(dict.fromkeys(awaited, pl.Null()))
        return schemas

    def rows(self, feed: str, sent: pl.DataFrame) -> pl.DataFrame:
        if awaited := [name for name in self._awaited.get(feed, ()) if name not in sent]:
            sent = sent.with_columns(pl.lit(None).alias(name) for name in awaited)
        return sent.rename(self._renamed[feed], strict=False) if feed in self._renamed else sent

    def graph(
        self, make: MakeGraph, sent: Mapping[str, Schema], before: Mapping[str, Schema]
    ) -> Graph:
        """For feeds that have sent their first rows since `before`, or new fields."""
        first = sent.keys() - before.keys()
        missing: dict[str, NoSuchFieldError] = {}
        while True:
            try:
                graph = self._with_new_fields(make, sent)
                break
            except NoSuchFieldError as error:
                if not first or error.name in missing:
                    raise
                missing[error.name] = error
                for feed in first:
                    self._awaited.setdefault(feed, []).append(error.name)
        for name, cause in missing.items():
            log.error("No row has had '%s' yet, so it is null for now. %s", name, cause.hint)
        self._seen |= {feed: list(schema.fields) for feed, schema in sent.items()}
        return graph

    def _with_new_fields(self, make: MakeGraph, sent: Mapping[str, Schema]) -> Graph:
        """Each new field that a step or output would refuse is named after its feed."""
        try:
            return make(self.schemas(sent))
        except ConfigError:
            gained = [
                (feed, name)
                for feed in sent.keys() & self._seen.keys()
                for name in sent[feed].fields
                if name not in self._seen[feed]
            ]
            if not gained:
                raise
        for number, (feed, name) in enumerate(gained, 1):
            later = gained[number:]
            so_far = {f: s.without(n for of, n in later if of == f) for f, s in sent.items()}
            try:
                make(self.schemas(so_far))
            except ConfigError as error:
                self._rename(feed, name, sent[feed], error)
        return make(self.schemas(sent))

    def _rename(self, feed: str, name: str, schema: Schema, error: ConfigError) -> None:
        renamed, new = self._renamed.setdefault(feed, {}), f"{feed}_{name}"
        while new in schema.columns or new in renamed.values():
            new += "_"
        renamed[name] = new
        log.warning("The new field '%s' of '%s' goes by '%s'. %s", name, feed, new, error.message)
