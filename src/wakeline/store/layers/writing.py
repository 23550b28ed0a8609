"""Adding rows to a layer: a live analytic's as they come, and a batch run's in one transaction.

Until that transaction, a batch run's rows wait in files beside the layer.
"""

import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import polars as pl

from wakeline.core.clock import surely_past, wall_time
from wakeline.core.columns import ADDED, RESULT, REVISION, TIME
from wakeline.core.errors import ConfigError, RunError
from wakeline.core.run_context import Span
from wakeline.core.schema import Schema, conform
from wakeline.core.syncing import sync_folder
from wakeline.core.units import NEVER
from wakeline.plugin.events import TIE
from wakeline.plugin.keeping import DATED, ENDED, KEY, SENDER, Keep, Keeping
from wakeline.plugin.output import SEQUENCE, Ticket, owner_of
from wakeline.store.layers import amending, columns, folders, latest, upkeep
from wakeline.store.layers.columns import EXACT_IN_FLOAT, FILED, SINCE, key_column
from wakeline.store.layers.earlier import EarlierRows
from wakeline.store.layers.freshness import Freshness
from wakeline.store.layers.manifest import Manifest, ManifestEdit
from wakeline.store.layers.parts import Part, filefuls, largest, rows_in, weight_of
from wakeline.store.layers.query import Geometry
from wakeline.store.layers.scan import Limit
from wakeline.store.layers.snapshot import Claim, LayerState, Snapshot
from wakeline.store.layers.upkeep import Upkeep

log = logging.getLogger(__name__)


# Keeps a layer as it was while nothing writes it.
_FORMER = "its last writer"
# The columns of a layer whose keys can lose their row.
_FOR_ENDS = {ENDED: pl.Boolean(), SINCE: pl.Int64()}


@dataclass(frozen=True)
class Target:
    """A layer, and what an analytic asks of it."""

    folder: Path
    keep: Keep
    claim: Claim
    summary: str | None = None
    # None for an analytic that has no file.
    analytic: Path | None = None
    # What this output takes its rows from, and the same of all the analytic's for this layer.
    origin: str = ""
    origins: frozenset[str] = frozenset()
    key: tuple[str, ...] = ()

    @property
    def _claimant(self) -> str:
        return _claimant(self.analytic, self.folder) if self.analytic else ""

    def restrict(self) -> None:
        """Before any row is known. What makes the layer safer counts at once."""
        if not folders.exists(self.folder):
            return
        with Manifest(self.folder).editing() as edit:
            self.check(edit.before)
            claims = edit.state.claims
            if self._claimant not in claims:
                edit.state.written[self._claimant] = {}
            before = claims.get(self._claimant, edit.state.granted)
            claims[self._claimant] = Claim.safest([before, self.claim])

    def keep_longer(self) -> None:
        """If the analytic has asked for less `retain` so far."""
        with closing(Manifest(self.folder)) as manifest:
            before = manifest.state().claims.get(self._claimant)
            if before and (retain := Claim.safest([before, self.claim]).retain) != before.retain:
                with manifest.editing() as edit:
                    public = edit.state.claims.get(self._claimant, Claim()).public
                    edit.state.claims[self._claimant] = Claim(public=public, retain=retain)

    def granted_in(self, state: LayerState) -> Claim:
        return Claim.safest((state.claims | {self._claimant: self.claim}).values())

    def check(self, snapshot: Snapshot) -> None:
        keep, key = snapshot.state.keep, snapshot.state.key
        if (keep, key) != (self.keep, self.key):
            by = f" and 'key: {', '.join(key)}'" if key else " and no key" * (keep == self.keep)
            raise ConfigError(
                f"The layer '{self.folder.name}' was made with 'keep: {keep}'{by}.",
                "key" if keep == self.keep else "keep",
                hint="Give this one another name, or remove the layer first.",
            )

    def declare(self, edit: ManifestEdit, schema: Schema) -> None:
        self.check(edit.before)
        before = edit.state.written.get(self._claimant, {})
        others = {origin: fields for origin, fields in before.items() if origin in self.origins}
        edit.state.written[self._claimant] = others | {self.origin: [*schema.fields]}
        if not self.claim.public:
            edit.state.unpublished.discard(self._claimant)
        edit.state.claims[self._claimant] = self.claim
        edit.state.summary = self.summary or edit.state.summary

    def settle_claims(self, edit: ManifestEdit) -> None:
        """Forget analytics that are gone, and say where another overrules this one."""
        claims, name = edit.state.claims, self.folder.name
        if self.claim.public and not self.analytic:
            log.warning("The layer '%s' is public only while an analytic's file says so.", name)
        for claimant, claim in list(claims.items()):
            who = f"'{Path(claimant).name}'" if claimant else "an analytic with no file"
            if claimant == self._claimant:
                continue
            if _is_gone(claimant, self.folder):
                del claims[claimant]
                # A private writer's rows outlast its file, and a mere restart must not show them.
                if self.claim.public and not claim.public and claimant not in (_FORMER, ""):
                    claims[claimant] = Claim(retain=self.claim.retain)
            elif self.claim.public and not claim.public:
                log.warning("The layer '%s' is not public, since %s writes it too.", name, who)
            elif Claim.safest([self.claim, claim]).retain != self.claim.retain:
                log.warning("The layer '%s' keeps its rows longer, for %s.", name, who)


class LayerWriter:
    """Any number of them may write one layer, from any process. Fields have Delta's types."""

    def __init__(self, target: Target, schema: Schema, keeping: Keeping | None = None) -> None:
        """With `keeping`, the rows that it gets are keyed."""
        self.target, self._keeping, self.schema = target, keeping, columns.kept(schema)
        # What the rows bring along, beside fields and keys.
        self._own: dict[str, pl.DataType] = {}
        # The same, from the first row that may be corrected.
        self._for_results: dict[str, pl.DataType] = dict(_FOR_ENDS) if keeping else {}
        if not keeping or keeping.may_go_back:
            self._for_results[RESULT] = pl.Int64()
        self._earlier: EarlierRows | None = None
        if keeping:
            if not keeping.is_by_track:
                self._own |= {KEY: pl.String(), DATED: pl.Int64(), **_FOR_ENDS}
            if keeping.keep == "open":
                self._own[SENDER] = pl.String()
            if keeping.has_event_times:
                self._own[TIE] = pl.Int64()
            own = (columns.CHANGE, columns.PLACED) if schema.has("position") else (columns.CHANGE,)
            self.schema = self.schema.with_columns(dict.fromkeys(own, pl.Int64()) | self._own)
        self.manifest = Manifest(target.folder)
        self.upkeep = Upkeep(self.manifest)
        self._has_warned = False
        # Of the rows that were prepared, and are not stored yet.
        self._freshness = Freshness()

    def create_if_missing(self) -> None:
        folders.create_if_missing(
            self.target.folder, self.target.keep, self.schema, self.target.key
        )

    def close(self) -> None:
        self.manifest.close()
        if self._earlier:
            self._earlier.close()

    def open(self) -> None:
        """Have the layer show its settings and fields before the first row."""
        self.create_if_missing()
        with self.manifest.editing() as edit:
            self._join(edit)
            self.target.settle_claims(edit)

    def append(self, rows: pl.DataFrame, identity: str) -> pl.Series:
        """Store the rows whose SEQUENCE is new under an identity, or negative.

        Gives, for each row, the reason if it was refused.
        """
        self.create_if_missing()
        if RESULT in rows and rows[RESULT].count() and self._for_results.keys() - self._own:
            self._own |= self._for_results
            self.schema = self.schema.with_columns(self._own)
        sequence = rows[SEQUENCE]
        if self._keeping and SENDER in self._own:
            rows = rows.with_columns(pl.lit(owner_of(identity)).alias(SENDER))
            for start in sequence.filter(self._keeping.starts_afresh(rows)):
                with self.manifest.editing() as edit:
                    self._join(edit)
                    if edit.note_delivery(identity, start) < start:
                        latest.without_rows_of(edit, owner_of(identity))
        passing = {REVISION: pl.String(), SEQUENCE: pl.Int64()}
        rows, geometries = self.prepared(rows, passing)
        with ExitStack() as afterwards, self.manifest.editing() as edit:
            self._join(edit)
            rows, reasons = columns.fit(rows, {**edit.schema.columns, **passing})
            if reasons.count():
                # What takes a row out needs none of its values.
                is_end = amending.IS_RETRACTED | (latest.HAS_ENDED if ENDED in rows else False)
                reasons = reasons.set(rows.select(is_end).to_series(), None)
            done = edit.note_delivery(identity, sequence[-1])
            fitting = rows.filter(reasons.is_null()) if reasons.count() else rows
            if (new := _beyond(fitting, done)).height:
                edit.state.geometries |= geometries
                self.note_arrival(edit, self.count_expired(new, edit.state.granted))
            if self._keeping:
                changes = self._settled(edit, fitting, identity, afterwards)
                latest.add(edit, _beyond(changes, done))
            elif damage := amending.store(edit, new, _horizon(edit.state.granted)):
                blocked = rows[RESULT].replace_strict(damage, default=None, return_dtype=pl.String)
                reasons = reasons.fill_null(blocked)
        return reasons

    def prepared(
        self, rows: pl.DataFrame, passing: Mapping[str, pl.DataType] | None = None
    ) -> tuple[pl.DataFrame, set[Geometry]]:
        """With no hidden column that a layer must not keep, but for those that are `passing`."""
        self._freshness = self._freshness.joined(
            Freshness.of(rows.drop_nulls(KEY) if KEY in self._own else rows)
        )
        kinds = {**self.schema.without(columns.INTERNAL).columns, **self._own, **(passing or {})}
        return columns.with_bounds(conform(rows, kinds))

    def count_expired(self, rows: pl.DataFrame, granted: Claim) -> int:
        if not granted.retain or TIME not in rows:
            return 0
        is_expired = rows[TIME] < _horizon(granted)
        if REVISION in rows:
            is_expired &= rows[REVISION].fill_null(ADDED) == ADDED
        return int(is_expired.sum())

    def note_arrival(self, edit: ManifestEdit, expired: int) -> None:
        """Of the rows that were prepared, in the transaction that stores them."""
        before = edit.state.freshness or edit.before.info.freshness
        edit.state.freshness = before.joined(self._freshness)
        edit.state.expired_on_arrival += expired
        self._freshness = Freshness()
        if expired and not self._has_warned:
            self._has_warned = True
            log.warning("Some rows are already older than `retain`, and will soon be removed.")

    def _settled(
        self, edit: ManifestEdit, rows: pl.DataFrame, identity: str, afterwards: ExitStack
    ) -> pl.DataFrame:
        if RESULT not in self._own:
            return rows.filter(~amending.IS_RETRACTED) if rows[REVISION].count() else rows
        assert self._keeping
        folder = folders.earlier_rows(self.target.folder, edit.state)
        if not (self._earlier and self._earlier.folder == folder):
            self._earlier = EarlierRows(folder, self._keeping, edit.schema)
        # Rows from batch runs and other writers are in the layer alone, with no RESULT.
        key, unseen = key_column(rows.schema), edit.before.current
        if RESULT in unseen:
            unseen = unseen.filter(unseen[RESULT].is_null())
        unseen = unseen.filter(amending.is_among(key, rows[key])) if unseen.height else unseen
        return afterwards.enter_context(self._earlier.settling(rows, identity, unseen))

    def _join(self, edit: ManifestEdit) -> None:
        self.target.declare(edit, self.schema)
        edit.set_schema(columns.merged(edit.schema, self.schema, edit.before.may_become))


def withdraw(folder: Path, analytic: Path) -> None:
    """End an analytic's say in a layer that it does not write."""
    claimant = _claimant(analytic, folder)
    with closing(Manifest(folder)) as manifest:
        if claimant in manifest.state().claims:
            with manifest.editing() as edit:
                claims = edit.state.claims
                granted = edit.state.granted
                claims.pop(claimant, None)
                if all(_is_gone(other, folder) for other in claims):
                    edit.state.claims = {_FORMER: granted}


def hold_back(folder: Path, analytics: Iterable[Path]) -> None:
    """Keep a layer closed until just these have run without `public`."""
    with closing(Manifest(folder)) as manifest:
        claimants = {_claimant(each, folder) for each in analytics}
        if claimants != manifest.state().unpublished:
            with manifest.editing() as edit:
                edit.state.unpublished = claimants


def hand_over(folder: Path, analytic: Path, renamed: Path) -> None:
    """Give an analytic's say in a layer to the same under another name."""
    old, new = _claimant(analytic, folder), _claimant(renamed, folder)
    with closing(Manifest(folder)) as manifest:
        state = manifest.state()
        if old not in {*state.claims, *state.written, *state.unpublished}:
            return
        with manifest.editing() as edit:
            state = edit.state
            if claim := state.claims.pop(old, None):
                # A private writer that had the new name may have left rows.
                state.claims[new] = Claim.safest([claim, state.claims.get(new, claim)])
            if old in state.written:
                state.written[new] = state.written.pop(old)
            state.unpublished = {new if each == old else each for each in state.unpublished}


def _claimant(analytic: Path, layer: Path) -> str:
    return os.path.relpath(analytic.resolve(), layer.parent.resolve())


def _is_gone(claimant: str, layer: Path) -> bool:
    return claimant == _FORMER or not (layer.parent.resolve() / claimant).exists()


def _beyond(rows: pl.DataFrame, done: int) -> pl.DataFrame:
    """Those that are not stored yet. A settled row has no SEQUENCE, and may be stored twice."""
    if not (sequence := rows[SEQUENCE]).count() or cast(int, sequence.min()) > done:
        return rows
    return rows.filter(~sequence.is_between(0, done).fill_null(False))


def _horizon(granted: Claim) -> int:
    return surely_past(wall_time()) - granted.retain if granted.retain else -NEVER


_WAIT_TO_TIDY_S = 60


class Load:
    """Adds to the layer's rows, or replaces them all, or those of a period."""

    def __init__(self, writer: LayerWriter, *, replaces: bool, period: Span | None) -> None:
        self._writer, self._replaces, self._period = writer, replaces, period
        self._folder, self._keep = writer.target.folder, writer.target.keep
        self._schema = writer.schema.with_columns({FILED: pl.Int64()} if period else {})
        # Files are numbered on from here, which is right unless others store rows meanwhile.
        self._start = self._expired = self._keys = 0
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
        self._stack.callback(writer.close)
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
        if self._keep != "all":
            if self._waiting.height > 2 * self._keys:
                self._fold()
        elif weight_of(self._waiting) >= 1:
            *full, self._waiting = filefuls(self._waiting)
            for each in full:
                self._stage(each)

    def finish(self) -> None:
        if self._keep != "all":
            self._fold()
        elif self._waiting.height:
            self._stage(self._waiting)
            self._waiting = self._schema.empty()

    def commit(self, ticket: Ticket | None = None) -> None:
        writer, now = self._writer, wall_time()
        writer.create_if_missing()
        with folders.explained(self._folder), folders.lock(self._folder):
            if self._period:
                writer.upkeep.flush(now)
            seen = writer.manifest.snapshot()
            old, rewritten = _without_period(seen, self._period) if self._period else ([], [])
            with writer.manifest.editing() as edit:
                is_added = not (self._replaces or self._period)
                if ticket and is_added and edit.note_delivery(*ticket) == ticket.number:
                    return
                self._prepare(edit, now)
                if self._keep == "all":
                    old = list(edit.before.files) if self._replaces else old
                    upkeep.swap(edit, old, rewritten, now, seen)
                    self._move_in(edit, is_appended=rows_in(old) == rows_in(rewritten))
                else:
                    latest.add(edit, _fitted(self._waiting, edit.schema), replaces=self._replaces)
            if self._replaces:
                folders.drop_earlier_rows(self._folder)
        writer.upkeep.attend(now, flush_every=0, wait_s=_WAIT_TO_TIDY_S)

    def close(self) -> None:
        self._stack.close()

    @property
    def _staged(self) -> int:
        return rows_in(self._files)

    def _fold(self) -> None:
        self._waiting = latest.last_of_each(latest.changes(self._waiting, self._schema.keys))
        self._keys = self._waiting.height

    def _stage(self, rows: pl.DataFrame) -> None:
        with folders.explained(self._folder):
            part = Part.written(amending.numbered(rows, self._start + self._staged), self._scratch)
        self._files.append(part)

    def _prepare(self, edit: ManifestEdit, now: int) -> None:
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

    def _move_in(self, edit: ManifestEdit, *, is_appended: bool) -> None:
        """Rows that take the place of others reach the Delta log in one commit with their loss."""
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
        state.appended |= {part.file for part in [*moved, *(self._files if is_appended else ())]}
        for part in self._files:
            (self._scratch / part.file).rename(history / part.file)
            shift = state.position - self._start
            moved.append(replace(part, shift=shift, retypings=state.retypings))
        sync_folder(history)
        state.position += self._staged
        edit.swap_files((), moved)


def _without_period(snapshot: Snapshot, period: Span) -> tuple[list[Part], list[Part]]:
    """The files that have rows of the period, and new ones with their other rows."""
    keys = [name for name in (FILED, TIME) if name in snapshot.schema.columns]
    limits = [Limit(name, period.start, period.end - 1) for name in keys]
    old = [part for part in snapshot.files if any(each.may_meet(part) for each in limits)]
    if not old:
        return [], []
    stays = (~pl.coalesce(keys).is_between(*period, closed="left")).fill_null(True)
    rest = (upkeep.read_files(snapshot, [part], stays) for part in old)
    return old, upkeep.write_files(snapshot, rest)


def _fitted(rows: pl.DataFrame, schema: Schema) -> pl.DataFrame:
    rows, reasons = columns.fit(rows, schema.columns)
    if reasons.count():
        hint = "Set its type under the input's 'fields', or rename it with select_fields."
        raise RunError(reasons.drop_nulls()[0], hint=hint)
    return rows
