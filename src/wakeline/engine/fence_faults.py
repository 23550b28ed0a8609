"""Fences that no row can match: those with no shape, and those written latitude first."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import polars as pl
import shapely

from wakeline.core.alarms import Troubles
from wakeline.core.columns import ID, RADIUS, SHAPE, X, Y
from wakeline.core.errors import under
from wakeline.engine.flow import Flow

log = logging.getLogger(__name__)

_MOST_NAMED = 3
# In degrees. A row this near a fence shows that both are in the same part of the world.
_NEAR = 0.05
_METRES_A_DEGREE = 111_000
_ROWS_TRIED = 10_000
_BATCHES_KEPT = 4


def shapeless(name: str, fences: pl.DataFrame, rejected: int = 0) -> str | None:
    """Says which of the fences have no shape, counting those that were `rejected` whole."""
    count, total = fences[X].null_count(), fences.height + rejected
    if not count + rejected:
        return None
    has = "has" if count + rejected == 1 else "have"
    named = ""
    if count and ID in fences:
        ids = fences[ID].filter(fences[X].is_null())
        named = ", ".join(f"'{each:.60}'" for each in ids.head(_MOST_NAMED))
        named = f" ({named}{', ...' if count + rejected > min(count, _MOST_NAMED) else ''})"
    fault = f"{has} no shape" if not rejected else f"{has} no shape, or cannot be read,"
    share = f"{count + rejected:,} of {total:,} {'fence' if total == 1 else 'fences'}"
    return f"In '{name}', {share}{named} {fault} and can never match."


class Whereabouts:
    """Roughly where some fences are."""

    def __init__(self, name: str, fences: pl.DataFrame) -> None:
        self._name = name
        self._fences = fences.select(n for n in (X, Y, SHAPE, RADIUS) if n in fences).drop_nulls(X)

    @property
    def is_empty(self) -> bool:
        return self._fences.is_empty()

    def is_near(self, rows: pl.DataFrame) -> bool:
        if self.is_empty:
            return False
        among = (
            pl.col(axis).is_between(each.min() - _NEAR, each.max() + _NEAR)
            for axis, each in ((axis, self._fences[axis].to_numpy()) for axis in (X, Y))
        )
        return rows.select(pl.all_horizontal(among).any()).item() or bool(
            self._first_near(rows, X, Y)
        )

    def swapped(self, rows: pl.DataFrame) -> str | None:
        """Of rows that are not near: says so if they would be, with x and y swapped."""
        if self.is_empty or not (place := self._first_near(rows, Y, X)):
            return None
        y, x = place
        return (
            f"The fences of '{self._name}' seem to have the latitude first: no row is near them, "
            f"but the one at longitude {x:g}, latitude {y:g} would be if the two were swapped. "
            "If the fences have it first, set their `axis_order: lat_lon`, or swap their `x` and "
            "`y`. If the rows have, do that for the rows."
        )

    def _first_near(self, rows: pl.DataFrame, x: str, y: str) -> list[float] | None:
        places = rows.select(x, y).drop_nulls()
        places = places.gather_every(places.height // _ROWS_TRIED + 1)
        found, _ = self._boxes.query_nearest(
            shapely.points(places.to_numpy()), max_distance=_NEAR, all_matches=False
        )
        return list(places.row(int(found[0]))) if len(found) else None

    @cached_property
    def _boxes(self) -> shapely.STRtree:
        fences = self._fences
        bounds = np.tile(fences.select(X, Y).to_numpy(), 2)
        if SHAPE in fences:
            drawn = shapely.bounds(shapely.from_wkb(fences[SHAPE].to_numpy()))
            bounds = np.where(np.isnan(drawn), bounds, drawn)
        if RADIUS in fences:
            reach = fences[RADIUS].fill_null(0).to_numpy() / _METRES_A_DEGREE
            bounds = bounds + np.outer(reach, [-1, -1, 1, 1])
        return shapely.STRtree(shapely.box(*bounds.T))


@dataclass
class _Use:
    """One step's use of one set of fences."""

    step: str
    name: str
    # The input or step whose rows are tested.
    own: str
    fences: Callable[[], pl.DataFrame]
    # Whether they come on a feed. Those of a source are checked as it is loaded.
    changes: bool
    recent: deque[pl.DataFrame] = field(default_factory=lambda: deque(maxlen=_BATCHES_KEPT))
    has_new_rows: bool = True
    has_new_fences: bool = True
    has_been_near: bool = False
    whereabouts: Whereabouts | None = None
    warned: str | None = None
    unusable: str | None = None
    swapped: str | None = None


class FenceWatch:
    """Of a live run. A step only notes its rows, and they are looked at when troubles are."""

    def __init__(self) -> None:
        self._uses: list[_Use] = []
        self._faults: dict[str, Callable[[], str | None]] = {}

    def follow(self, flow: Flow) -> None:
        """After each build. The fences may be others, and the rows are where they were."""
        recent = {(use.step, use.name): use.recent for use in self._uses}
        self._uses = list(_uses_in(flow))
        for use in self._uses:
            use.recent.extend(recent.get((use.step, use.name), ()))
        self._faults = {name: each.fence_fault for name, each in flow.keyed_runners.items()}

    def see(self, passed: Mapping[str, pl.DataFrame]) -> None:
        for use in self._uses:
            if use.changes and len(passed.get(use.name, ())):
                use.has_new_fences = True
            if not use.has_been_near and len(passed.get(use.own, ())):
                use.recent.append(passed[use.own])
                use.has_new_rows = True

    @property
    def troubles(self) -> Troubles:
        for use in self._uses:
            with under("steps", use.step):
                _look_at(use)
        causes = [(name.partition("/")[0], fault()) for name, fault in self._faults.items()]
        causes += ((use.step, use.unusable or use.swapped) for use in self._uses)
        return {("fences_unusable", step): cause for step, cause in causes if cause}


def _uses_in(flow: Flow) -> Iterator[_Use]:
    for step, (tool, context) in flow.graph.built.items():
        # A join by key may only hand out positions, and test none.
        if "position" not in tool.needs:
            continue
        own = flow.graph.steps[step].inputs[0]
        followed = [
            each.broadcast
            for name, each in flow.broadcast_runners.items()
            if name.partition("/")[0] == step
        ]
        for name in {each.name for each in tool.references if "position" in each.needs}:
            referenced = context.referenced[name]
            key = referenced.name, bool(referenced.joined_by)
            broadcast = next((e for e in followed if (e.origin, bool(e.joined)) == key), None)
            if broadcast is None:
                yield _Use(step, name, own, referenced.table.rows.clone, False)
            elif not broadcast.by_track:
                fences = partial(getattr, broadcast.joined or broadcast.state, "current")
                yield _Use(step, broadcast.origin, own, fences, True)


def _look_at(use: _Use) -> None:
    # Fences may also leave with no new row, by growing old or being left out of a snapshot.
    if use.has_new_fences or use.unusable or (use.changes and use.swapped):
        fences = use.fences()
        use.whereabouts, use.has_new_rows = Whereabouts(use.name, fences), True
        fault = shapeless(use.name, fences) if use.changes else None
        if fault and fault != use.warned:
            log.warning("%s", fault)
        use.warned, use.unusable = fault, None if fences[X].count() else fault
    if use.has_new_rows and use.whereabouts and use.recent and not use.has_been_near:
        rows = pl.concat(each.select(X, Y) for each in use.recent)
        use.has_been_near = use.whereabouts.is_near(rows)
        found = None if use.has_been_near else use.whereabouts.swapped(rows)
        if found and not use.swapped:
            log.warning("%s", found)
        # Rows that have moved on to where there is no fence either way prove nothing.
        stays = not use.has_been_near and not use.whereabouts.is_empty
        use.swapped = (use.swapped or found) if stays else None
        if use.has_been_near:
            use.recent = deque([rows], _BATCHES_KEPT)
    use.has_new_rows = use.has_new_fences = False
