"""A batch run's rows, which wait in files beside the layer and join it in one transaction."""

from contextlib import ExitStack
from dataclasses import replace

import polars as pl

from wakeline.core.clock import wall_time
from wakeline.core.columns import TIME, TRACK
from wakeline.core.errors import RunError
from wakeline.core.occasion import Span
from wakeline.core.output import Ticket
from wakeline.core.schema import Schema
from wakeline.core.syncing import sync_folder
from wakeline.store.layers import columns, folders, latest, upkeep
from wakeline.store.layers.columns import EXACT_IN_FLOAT, FILED
from wakeline.store.layers.limits import Limit
from wakeline.store.layers.manifest import Edit
from wakeline.store.layers.parts import Part, filefuls, largest, weight_of
from wakeline.store.layers.query import Geometry
from wakeline.store.layers.writing import LayerWriter, numbered

_WAIT_TO_TIDY_S = 60


class Load:
    """Adds to the layer's rows, or replaces them all, or those of a period."""

    def __init__(self, writer: LayerWriter, *, replaces: bool, period: Span | None) -> None:
        self._writer, self._replaces, self._period = writer, replaces, period
        self._folder, self._keep = writer.target.folder, writer.target.keep
        self._schema = writer.schema.with_columns({FILED: pl.Int64()} if period else {})
        # Files are numbered on from here, which is right unless others store rows meanwhile.
        self._start = self._expired = 0
        self._granted = writer.target.claim
        if folders.exists(self._folder):
            snapshot = writer.manifest.snapshot()
            writer.target.check(snapshot)
            self._start = snapshot.state.position
            self._granted = writer.target.granted_in(snapshot.state)
            if not replaces:
                self._schema = columns.merged(snapshot.schema, self._schema, snapshot.may_become)
        self._waiting = self._schema.empty()
        self._files: list[Part] = []
        self._geometries: set[Geometry] = set()
        self._stack = ExitStack()
        self._stack.callback(writer.manifest.close)
        with folders.explained(self._folder):
            folders.check_free(self._folder)
            self._scratch = self._stack.enter_context(folders.scratch(self._folder.parent))

    def write(self, rows: pl.DataFrame) -> None:
        rows, geometries = self._writer.prepared(rows)
        self._geometries |= geometries
        self._expired += self._writer.count_expired(rows, self._granted)
        if self._period:
            nearest = pl.col(TIME).clip(self._period.start, self._period.end - 1)
            rows = rows.with_columns(pl.when(nearest != pl.col(TIME)).then(nearest).alias(FILED))
        self._waiting = pl.concat([self._waiting, _fitted(rows, self._schema)])
        if self._keep == "latest":
            changes = latest.changes(self._waiting, self._schema.keys)
            self._waiting = changes.filter(pl.col(TRACK).is_last_distinct())
        elif weight_of(self._waiting) >= 1:
            *full, self._waiting = filefuls(self._waiting)
            for each in full:
                self._stage(each)

    def finish(self) -> None:
        if self._keep == "all" and self._waiting.height:
            self._stage(self._waiting)
            self._waiting = self._schema.empty()

    def commit(self, ticket: Ticket | None = None) -> None:
        writer, now = self._writer, wall_time()
        writer.create_if_missing()
        with folders.explained(self._folder), folders.lock(self._folder):
            old, rewritten = self._without_period(self._period, now) if self._period else ([], [])
            with writer.manifest.editing() as edit:
                is_added = not (self._replaces or self._period)
                if ticket and is_added and edit.note_delivery(*ticket) == ticket.number:
                    return
                self._prepare(edit, now)
                if self._keep == "all":
                    old = list(edit.before.files) if self._replaces else old
                    upkeep.swap(edit, old, [*rewritten, *self._moved_in(edit)], now)
                else:
                    latest.add(edit, _fitted(self._waiting, edit.schema), replaces=self._replaces)
        writer.upkeep.attend(now, flush_every=0, wait_s=_WAIT_TO_TIDY_S)

    def close(self) -> None:
        self._stack.close()

    @property
    def _staged(self) -> int:
        return sum(part.rows for part in self._files)

    def _stage(self, rows: pl.DataFrame) -> None:
        with folders.explained(self._folder):
            part = Part.written(numbered(rows, self._start + self._staged), self._scratch)
        self._files.append(part)

    def _without_period(self, period: Span, now: int) -> tuple[list[Part], list[Part]]:
        """The files that have rows of the period, and new ones with their other rows."""
        self._writer.upkeep.flush(now)
        snapshot = self._writer.manifest.snapshot()
        keys = [name for name in (FILED, TIME) if name in snapshot.schema.columns]
        limits = [Limit(name, period.start, period.end - 1) for name in keys]
        old = [part for part in snapshot.files if any(each.may_meet(part) for each in limits)]
        if not old:
            return [], []
        stays = (~pl.coalesce(keys).is_between(*period, closed="left")).fill_null(True)
        rest = (upkeep.read_files(snapshot, [part], stays) for part in old)
        return old, upkeep.write_files(snapshot, rest)

    def _prepare(self, edit: Edit, now: int) -> None:
        self._writer.target.declare(edit, self._writer.schema)
        self._writer.target.settle_claims(edit)
        if self._replaces or self._period:
            edit.state.replacements += 1
        if self._replaces:
            edit.cut_tail(edit.state.position, now)
            edit.set_schema(self._schema)
            edit.state.geometries = set()
        else:
            edit.set_schema(columns.merged(edit.schema, self._schema, edit.before.may_become))
        edit.state.geometries |= self._geometries
        self._writer.note_arrival(edit, self._expired)

    def _moved_in(self, edit: Edit) -> list[Part]:
        for name, kind in self._schema.columns.items():
            if kind not in (pl.Null, now := edit.schema.columns[name]):
                is_widened = kind == pl.Int64 and now == pl.Float64
                if not is_widened or largest(self._files, name) > EXACT_IN_FLOAT:
                    raise RunError(f"Another analytic has changed the type of '{name}' meanwhile.")
        state, history = edit.state, edit.before.history
        # Files come before the tail in order of NUMBER, so what is there must move as well.
        tail = edit.before.tail.clear() if self._replaces else edit.before.tail
        moved = upkeep.write_files(edit.before, [tail])
        if moved:
            edit.cut_tail(state.position, state.cut_at)
        for part in self._files:
            (self._scratch / part.file).rename(history / part.file)
            shift = state.position - self._start
            moved.append(replace(part, shift=shift, retypings=state.retypings))
        sync_folder(history)
        state.position += self._staged
        return moved


def _fitted(rows: pl.DataFrame, schema: Schema) -> pl.DataFrame:
    rows, reasons = columns.fit(rows, schema.columns)
    if reasons.count():
        hint = "Set its type under the input's 'fields', or rename it with select_fields."
        raise RunError(reasons.drop_nulls()[0], hint=hint)
    return rows
