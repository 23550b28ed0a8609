"""One version of an analytic, and when it is worth trying to start."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from wakeline.analytic.config.definition import Definition, Draft
from wakeline.analytic.config.wiring import Wiring
from wakeline.analytic.config.yaml_file import YamlFile
from wakeline.connectors.local_files import Stamps, stamps_at
from wakeline.core import retry
from wakeline.core.folders import Kind
from wakeline.core.location import Location
from wakeline.plugin.inputs import Feed, Recording
from wakeline.plugin.receiving import ReceivingFeed
from wakeline.workspace.deploy.written_files import written_files
from wakeline.workspace.status import Problem

# What it reads from elsewhere may yet be mended, which no file here would show.
_PAUSE_WHEN_INVALID_S = 120.0


class Version:
    """An analytic's file, with the feeds, sources and secrets that it names."""

    def __init__(self, draft: Draft, secrets: Mapping[str, str]) -> None:
        """Raises ConfigError for all that shows without reading any data."""
        self.definition = definition = Definition(draft)
        with definition.explaining():
            self.needs = Wiring(definition).needs
        shared_inputs: dict[Kind, dict[str, YamlFile]] = {}
        for (kind, name), file in definition.uses.items():
            shared_inputs.setdefault(kind, {})[name] = file
        self.draft = replace(draft, shared_inputs=shared_inputs)
        files = [draft.file, *definition.borrowed.values()]
        used = {
            name: value for name, value in secrets.items() if any(name in f.text for f in files)
        }
        # The order of keys counts, and comments do not.
        self._substance = repr([file.data for file in files]), used

        self.written_files = written_files(draft)
        parts = (*definition.inputs.values(), *definition.steps.values())
        self._reads = [v for each in parts for _, v in each if isinstance(v, Location)]
        # Of those files, at the last try and at the last look.
        self._tried_with: list[Stamps] = []
        self._seen: list[Stamps] = []

        # Why its last worker failed, and whether another would fail alike.
        self.problem: Problem | None = None
        self.is_invalid = False
        # Whether a worker has found it to work, and whether its feeds have come to their end.
        self.has_passed = self.has_ended = False
        self._backoff = retry.Backoff(retry.WORKERS)

    def is_like(self, other: "Version | None") -> bool:
        return other is not None and self._substance == other._substance

    @property
    def runs_by_itself(self) -> bool:
        return self.definition.is_live or bool(self.definition.schedule)

    @property
    def may_share(self) -> bool:
        """Whether it may share a process. Code of others may change what is the whole process's,
        and Dask leaves threads behind."""
        definition = self.definition
        parts = (
            *definition.inputs.values(),
            *definition.steps.values(),
            *definition.outputs.values(),
        )
        is_built_in = all(type(each).__module__.startswith("wakeline.") for each in parts)
        runs_code = any(each.traits.runs_code for each in definition.steps.values())
        return definition.is_live and is_built_in and not (runs_code or definition.cluster)

    @cached_property
    def hosted(self) -> dict[str, str]:
        """By feed that the server runs for it, the workspace's name for that feed."""
        definition, names = self.definition, {}
        for name, feed in definition.feeds.items():
            if ("feeds", name) in definition.borrowed:
                names[name] = definition.shared_name(name)
            # One that ends takes its analytic with it, and starts again with it.
            elif not (isinstance(feed, Recording) or feed.has_end):
                names[name] = f"{definition.name}/{name}"
        return names

    @cached_property
    def waits_for(self) -> set[str]:
        """Those of `hosted` that give it no rows while stopped. It plays a replay for itself."""
        return {n for n in self.hosted if not isinstance(self.definition.feeds[n], Recording)}

    @property
    def pushed(self) -> set[str]:
        """Its own feeds that senders post to."""
        own = {n: self.definition.feeds[n] for n, key in self.hosted.items() if "/" in key}
        return {name for name, feed in own.items() if isinstance(feed, Feed) and feed.is_pushed}

    def sources_in(self, file: Path) -> list[str]:
        """Those that read a local file, or did until it was deleted."""
        named, real = Location(str(file)), file.resolve()
        return [
            name
            for name, source in self.definition.sources.items()
            if (location := source.reads())
            and (location.covers(named) or real in map(Path.resolve, stamps_at(location)))
        ]

    def starts_earliest(self, feed: str) -> bool:
        settings = self.definition.feeds[feed]
        own = settings.start if isinstance(settings, ReceivingFeed) else None
        return (self.definition.start or own) == "earliest"

    @property
    def is_due(self) -> bool:
        return not self.has_ended and self._backoff.is_due

    @property
    def failures(self) -> int:
        """In a row: with no worker that lasted in between."""
        return self._backoff.failures

    def try_now(self) -> None:
        self.has_ended = False
        self._backoff.reset()

    def note_files(self) -> None:
        """As a try begins."""
        self._tried_with = self._seen = list(map(stamps_at, self._reads))

    def look_for_mended_files(self) -> None:
        """After a failure, it is tried again once a file that it reads has changed and is still."""
        if self.problem and not self.is_due:
            before, self._seen = self._seen, list(map(stamps_at, self._reads))
            if before == self._seen != self._tried_with:
                self._backoff.due_at = 0.0

    def passed(self) -> None:
        self.problem, self.is_invalid, self.has_passed = None, False, True

    def failed(self, problem: Problem, *, is_invalid: bool, lasted_s: float) -> None:
        self.problem, self.is_invalid = problem, is_invalid
        if lasted_s > retry.WORKERS.longest_s:
            self._backoff.reset()
        if is_invalid:
            self._backoff.due_at = time.monotonic() + _PAUSE_WHEN_INVALID_S
        else:
            self._backoff.failed()

    def put_off(self, problem: Problem) -> None:
        self.problem, self._backoff.due_at = problem, time.monotonic() + retry.WORKERS.longest_s

    def give_up(self) -> None:
        self._backoff.due_at = math.inf
