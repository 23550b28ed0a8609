"""Keeps a running analytic going while a feed shows its fields and their types bit by bit."""

import logging
from collections.abc import Callable, Mapping, Set
from dataclasses import replace
from typing import Any

import polars as pl

from wakeline.core.alarms import Troubles
from wakeline.core.conversions import noting_conversions
from wakeline.core.errors import ConfigError, NoSuchFieldError
from wakeline.core.schema import KeyFields, Schema
from wakeline.engine.graph import Graph
from wakeline.engine.respelled_fields import RespelledFields
from wakeline.engine.unfit_values import UnfitValues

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
        self._missing: Troubles = {}
        self._unfit = UnfitValues()
        self._respelled = RespelledFields()
        self._built_for: Mapping[str, Schema] | None = None

    @property
    def troubles(self) -> Troubles:
        return {**self._respelled.troubles, **self._missing, **self._unfit.troubles}

    def see(self, passed: Mapping[str, pl.DataFrame]) -> None:
        """The rows that have just left each input and step."""
        self._unfit.see(passed)
        self._respelled.see(passed)

    def schemas(self, sent: Mapping[str, Schema]) -> dict[str, Schema]:
        schemas = {}
        for feed, schema in sent.items():
            renamed = self._renamed.get(feed, {})
            awaited = [name for name in self._awaited.get(feed, ()) if name not in schema.columns]
            schema = schema.renamed({name: renamed.get(name, name) for name in schema.columns})
            schema = schema.with_columns(dict.fromkeys(awaited, pl.Null()))
            schemas[feed] = replace(schema, derived=schema.derived.union(awaited))
        return schemas

    def rows(self, feed: str, sent: pl.DataFrame) -> pl.DataFrame:
        if awaited := [name for name in self._awaited.get(feed, ()) if name not in sent]:
            sent = sent.with_columns(pl.lit(None).alias(name) for name in awaited)
        return sent.rename(self._renamed[feed], strict=False) if feed in self._renamed else sent

    def graph(
        self, make: MakeGraph, sent: Mapping[str, Schema], before: Mapping[str, Schema]
    ) -> Graph:
        """For feeds that have sent their first rows since `before`, or new fields."""
        # A feed's first rows may have been logged while no step ran.
        unseen = {feed for feed in sent.keys() - self._seen.keys() if sent[feed].derived}
        with noting_conversions() as noted:
            graph = self._awaiting_fields(make, sent, sent.keys() - before.keys() | unseen)
            self._missing = {}
            if any(self._awaited.get(feed) for feed in sent):
                self._missing = self._still_missing(make, sent)
                for cause in self._missing.values() if sent.keys() - before.keys() else ():
                    log.warning("%s", cause)
                noted.clear()
                graph = make(self.schemas(sent))
        # The same fields may get a graph that was built earlier, which notes nothing.
        if noted or sent != self._built_for:
            self._unfit.follow(graph, noted)
        if sent != self._built_for:
            self._respelled.follow(graph, make, self.schemas(sent))
        for feed in sent.keys() & before.keys():
            _warn_of_new_keys(feed, before[feed].keys, sent[feed].keys)
        self._built_for = dict(sent)
        self._seen |= {feed: list(schema.fields) for feed, schema in sent.items()}
        return graph

    def _awaiting_fields(
        self, make: MakeGraph, sent: Mapping[str, Schema], first: Set[str]
    ) -> Graph:
        """A field that the `first` feeds are taken to have is null until they send it."""
        tried = set()
        while True:
            try:
                return self._with_new_fields(make, sent)
            except NoSuchFieldError as error:
                if not first or error.name in tried:
                    raise
                tried.add(error.name)
                for feed in first:
                    self._awaited.setdefault(feed, []).append(error.name)
            except ConfigError as error:
                if not self._give_way(sent, first, error):
                    raise

    def _give_way(self, sent: Mapping[str, Schema], first: Set[str], error: ConfigError) -> bool:
        """Rename a field of the first rows that a step or output adds too. Whether there is one."""
        for feed in sorted(first):
            for name in sorted(sent[feed].derived - self._renamed.get(feed, {}).keys()):
                if f"adds the field '{name}'" in error.message:
                    self._rename(feed, name, sent[feed], error)
                    return True
        return False

    def _still_missing(self, make: MakeGraph, sent: Mapping[str, Schema]) -> Troubles:
        """Stop waiting for each field that has come, or that no step or output lacks."""
        causes: dict[str, list[str]] = {}
        for feed, schema in sent.items():
            for name in list(self._awaited.get(feed, ())):
                awaited = self._awaited[feed]
                self._awaited[feed] = [each for each in awaited if each != name]
                if name in schema.columns:
                    continue
                try:
                    make(self.schemas(sent))
                except ConfigError as error:
                    self._awaited[feed] = awaited
                    cause = f"No row has had '{name}' yet, so it is null for now. {error.hint}"
                    item = str(error.key[1]) if len(error.key) > 1 else feed
                    causes.setdefault(item, []).append(cause.strip())
        return {("field_missing", item): " ".join(each) for item, each in causes.items()}

    def _with_new_fields(self, make: MakeGraph, sent: Mapping[str, Schema]) -> Graph:
        """Each new field that a step or output would refuse is named after its feed."""
        try:
            return make(self.schemas(sent))
        except NoSuchFieldError:
            raise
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
            except NoSuchFieldError:
                continue
            except ConfigError as error:
                self._rename(feed, name, sent[feed], error)
        return make(self.schemas(sent))

    def _rename(self, feed: str, name: str, schema: Schema, error: ConfigError) -> None:
        renamed, new = self._renamed.setdefault(feed, {}), f"{feed}_{name}"
        while new in schema.columns or new in renamed.values():
            new += "_"
        renamed[name] = new
        log.warning("The new field '%s' of '%s' goes by '%s'. %s", name, feed, new, error.message)


def _warn_of_new_keys(feed: str, before: KeyFields, now: KeyFields) -> None:
    for key, old, new in (("track", before.track, now.track), ("time", before.time, now.time)):
        if new and old != new and (old or key == "time"):
            earlier = f"'{', '.join(old)}'" if old else "the time of receipt"
            message = "The %s of '%s' is now '%s'. Its earlier rows went by %s. Set `%s` to choose."
            log.warning(message, key, feed, ", ".join(new), earlier, key)
