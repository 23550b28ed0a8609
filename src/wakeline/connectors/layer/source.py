"""The `layer` source."""

import logging
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import polars as pl
from pydantic import JsonValue, model_validator

from wakeline.connectors.layer.keying import Keying
from wakeline.connectors.layer.named import NamedLayer
from wakeline.core.columns import TIME
from wakeline.core.connector import GrowingSource, Pieces, Table, Wanted
from wakeline.core.errors import ConfigError, RunError, suggest
from wakeline.core.reading import NONE, InputOptions
from wakeline.core.rejects import all_rejects
from wakeline.core.schema import Key
from wakeline.core.units import NEVER
from wakeline.store.layers import Cursor, Layers, Query, folders
from wakeline.store.layers.scan import Scan
from wakeline.store.layers.snapshot import Snapshot, position_column

log = logging.getLogger(__name__)

_HONOURED = ("summary", "fields", "track", "time", "end_time", "id", "radius", "geometry")


class LayerSource(NamedLayer, GrowingSource):
    """Reads a layer, with the types, key fields and geometry that it was stored with.

    `track`, `time`, `end_time` and `id` can name other fields, `fields` can drop and rename them,
    and `radius` and `geometry: none` work as in any source. Settings for parsing do not apply.

    ```yaml
    history: {type: layer, name: ships, period: 7 d}
    ```
    """

    kind = "layer"

    @model_validator(mode="after")
    def _parses_nothing(self) -> Self:
        given = self.model_dump(include=set(InputOptions.model_fields), exclude_defaults=True)
        refused = [name for name in given if name not in _HONOURED]
        refused += ["geometry"] if self.geometry not in (None, NONE) else []
        if any(each.type not in (None, "drop") or each.missing for each in self.fields.values()):
            raise ValueError("A layer's fields have their types: `fields` can only drop or rename.")
        if refused:
            raise ValueError(f"A layer's rows are parsed already, so '{refused[0]}' cannot be set.")
        return self

    def load(self, needs: Set[Key]) -> Table:
        pieces = self.pieces(Wanted(needs))
        tables = [load() for load in pieces.loaders]
        rows = pl.concat([pieces.schema.empty(), *(each.rows for each in tables)], rechunk=True)
        return Table(rows, pieces.schema, all_rejects(each.rejects for each in tables))

    def pieces(self, wanted: Wanted) -> Pieces:
        return self._pieces(self._snapshot(), wanted, Query())

    def since(self, cursor: JsonValue, wanted: Wanted) -> tuple[Pieces, JsonValue]:
        snapshot, after = self._snapshot(), 0
        epochs = snapshot.state.epochs
        match cursor:
            case [str(identity), int(position), *rest]:
                known = rest[0] if rest and isinstance(rest[0], int) else 0
                # All that a writer stored which began after the last run is new.
                new = [start for began, start in epochs if began > known]
                after = snapshot.position_of(Cursor(identity, min([position, *new])))
        query = Query(where=pl.col(position_column(snapshot.state)) > after)
        if after and snapshot.state.keep == "all":
            _warn_of_missed(snapshot, after)
        return self._pieces(snapshot, wanted, query), [
            *snapshot.cursor,
            max(epochs, default=[0])[0],
        ]

    def moment(self) -> "Moment":
        return Moment(self, self._snapshot())

    def _snapshot(self) -> Snapshot:
        layers = Layers(self._folder.parent)
        if not (layer := layers.open(self.name)):
            hint = suggest(self.name, layers.names()) or "A `layer` output makes one when it runs."
            raise RunError(f"There is no layer '{self.name}'.", "name", hint=hint)
        return layer.manifest.snapshot()

    def _pieces(self, snapshot: Snapshot, wanted: Wanted, query: Query) -> Pieces:
        keying = Keying(snapshot, self, wanted.needs)
        if lacking := sorted(key for key in wanted.needs if not keying.schema.has(key)):
            hint = "" if lacking[0] == "position" else f"Set `{lacking[0]}` to one of its fields."
            raise ConfigError(f"The layer '{self.name}' has no {lacking[0]}.", hint=hint)
        has_own_time = keying.schema.has("time") and not self.time
        query = replace(query, span=wanted.span if has_own_time else None)
        query = replace(query, fields=keying.stored_names(wanted.fields))
        parts = Scan(snapshot, query).parts
        starts = [part.ranges.get(TIME, (NEVER,))[0] for part in parts]
        return Pieces(
            keying.schema,
            [partial(_read, snapshot.only(part), query, keying) for part in parts],
            sum(part.rows for part in parts),
            starts if has_own_time else None,
        )


@dataclass(frozen=True)
class Moment:
    """A layer as it is now, however often it is read."""

    source: LayerSource
    snapshot: Snapshot

    @property
    def mark(self) -> JsonValue:
        state = self.snapshot.state
        return [state.identity, state.replacements, state.position]

    def pieces(self, wanted: Wanted) -> Pieces:
        return self.source._pieces(self.snapshot, wanted, Query())

    def added_since(self, mark: JsonValue) -> Callable[[Wanted], Pieces] | None:
        """None if it has gained no rows, or if some may only be replacements of others."""
        state = self.snapshot.state
        match mark:
            case [state.identity, state.replacements, int(after)] if after < state.position:
                read = partial(self.source._pieces, self.snapshot, query=Query(after=after))
                return read if state.keep == "all" else None
        return None


def _warn_of_missed(snapshot: Snapshot, after: int) -> None:
    scan = Scan(snapshot, Query(after=after))
    if (missed := snapshot.state.position - after - sum(map(scan.count, scan.parts))) > 0:
        log.warning("Missed %s row(s), which expired or were replaced before a run.", f"{missed:,}")


def _read(snapshot: Snapshot, query: Query, keying: Keying) -> Table:
    scan = Scan(snapshot, query)
    with folders.explained(snapshot.folder):
        return keying.table(scan.read(snapshot.files[0], scan.shown))
