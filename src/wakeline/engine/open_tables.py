"""Gives a table with `keep: open` the visits and incidents that were open before it was added.
An `alert` output gets them too, and gaps.

- Those rows are made from the steps' state, and go to that output alone. Steps in between that keep
  state do not see them, so the fields that such steps add are null.
- They wait as long as a `delay` in between holds other rows back.
- No correction names them. So while rows from before may be corrected, each correction is followed
  by the rows that bring the table into line with the state. The end of one that did happen has
  HAPPENED, and that of one which did not has none.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from wakeline.core.columns import NOW, ORDER, RECEIVED, RESULT, RETRACTED, REVISION, TIME, TRACK
from wakeline.core.digest import digest_texts
from wakeline.core.frames import repeated, with_series
from wakeline.core.schema import conform
from wakeline.core.units import NEVER, SECOND
from wakeline.engine.flow import Arrivals, Flow, apply_isolating
from wakeline.engine.graph import Node
from wakeline.engine.outcome import Outcome
from wakeline.engine.saved_steps import latest_steps
from wakeline.plugin.events import ENDS, EPISODE, FROM_STATE, HAPPENED
from wakeline.plugin.operators import RowOperator, TrackOperator
from wakeline.plugin.output import BARE_END
from wakeline.store.state import StateStore

_NOTE, _CHOICE = "open tables", "choice "
_FENCE, _START = "fence_id", "start"
_SPANS = pl.Schema(
    {
        **dict.fromkeys((EPISODE, TRACK, _FENCE), pl.String()),
        **dict.fromkeys((_START, HAPPENED), pl.Int64()),
        ENDS: pl.Boolean(),
        REVISION: pl.String(),
    }
)


@dataclass
class _Table:
    # The destination, the ids of the steps whose visits or incidents it holds, and its last choice.
    identity: list[str]
    # Until then, rows from before it was added may be corrected.
    until: int
    # The episodes that are open as far as it has been told, and those of them that no step told.
    known: set[str] = field(default_factory=set)
    unnamed: set[str] = field(default_factory=set)
    # As `_SPANS`, all that no step told, be they open or not.
    found: pl.DataFrame = field(default_factory=_SPANS.to_frame)
    # Rows for it, each with when they are due.
    waiting: list[tuple[int, pl.DataFrame]] = field(default_factory=list)


class OpenTables:
    def __init__(self, store: StateStore) -> None:
        self._store = store
        self._tables: dict[str, _Table] = {}
        noted: Any = store.note(_NOTE)
        # By output that has had its first rows, its `identity` and `until`.
        self._noted: dict[str, Any] = noted or {}
        self._is_saved = True

    def follow(self, flow: Flow, now: int) -> None:
        """After each build, once the state is restored."""
        self._flow, graph, before = flow, flow.graph, self._tables
        saved, self._tables = latest_steps(self._store.database), {}
        if gone := self._noted.keys() - graph.open_tables.keys():
            self._noted = {name: each for name, each in self._noted.items() if name not in gone}
            self._is_saved = False
        for output, (destination, steps, choice) in graph.open_tables.items():
            if output not in graph.outputs:
                continue
            identity = [destination, *sorted(saved[step].id for step in steps)]
            had, until = self._noted.get(output, (None, now + graph.correct_late))
            # With a new choice it is another table, and so gets what is going on. With none, it
            # stays the one that it was.
            if choice:
                identity.append(_CHOICE + choice)
            else:
                identity += (each for each in had or () if each.startswith(_CHOICE))
            if output in before and before[output].identity == identity:
                self._tables[output] = before[output]
            elif had != identity:
                is_new = not any(runner.size for runner in flow.keyed_runners.values())
                self._tables[output] = _Table(identity, now if is_new else now + graph.correct_late)
                self._bring_into_line(output, now, _SPANS.to_frame())
            elif now < until:
                found = self._spans(output, self._open(output, now))
                known = set(found[EPISODE])
                self._tables[output] = _Table(identity, until, known, set(known), found)

    @property
    def next_due(self) -> int:
        return min((t.waiting[0][0] for t in self._tables.values() if t.waiting), default=NEVER)

    def add_to(self, arrivals: Arrivals, outcome: Outcome) -> None:
        """After the flow's step."""
        now = arrivals.now
        for output, table in self._tables.items():
            if now < table.until or table.waiting:
                self._see(output, outcome)
            if now < table.until and outcome.was_replayed:
                corrections = {
                    step: rows.drop_nulls(REVISION)
                    for step, rows in outcome.passed.items()
                    if REVISION in rows
                }
                self._bring_into_line(output, now, self._spans(output, corrections))
            while table.waiting and (table.waiting[0][0] <= now or arrivals.is_last):
                _, rows = table.waiting.pop(0)
                if rows.height:
                    usual = outcome.rows[output]
                    outcome.rows[output] = pl.concat([usual, rows], how="diagonal_relaxed")
                if self._noted.get(output) != (noted := [table.identity, table.until]):
                    self._noted[output], self._is_saved = noted, False

    def save(self) -> None:
        """Inside the step's transaction, which may be rolled back and tried again."""
        if not self._is_saved:
            self._store.set_note(_NOTE, self._noted)

    def committed(self) -> None:
        self._is_saved = True

    def _see(self, output: str, outcome: Outcome) -> None:
        table = self._tables[output]
        for step in self._flow.graph.open_tables[output].steps:
            if (rows := outcome.passed.get(step)) is not None and rows.height:
                begun, ended = _begun_and_ended(rows)
                # If one that was found goes on after all, only the state's row takes back its end.
                again = table.found[EPISODE].filter(table.found[EPISODE].is_in(list(begun)))
                table.known = (table.known | begun.difference(again)) - ended
                table.unnamed -= ended
        if BARE_END in (rows := outcome.rows[output]) and rows.height:
            # Some ends are withheld from all others.
            ended = _begun_and_ended(rows.filter(BARE_END))[1]
            table.known -= ended
            table.unnamed -= ended
        if table.waiting and (rows := outcome.rows[output]).height:
            is_over = pl.col(EPISODE).is_in(list(_begun_and_ended(rows)[1]))
            table.waiting = [(due, each.filter(~is_over)) for due, each in table.waiting]

    def _bring_into_line(self, output: str, now: int, corrected: pl.DataFrame) -> None:
        """`corrected` has the `_SPANS` of the steps' corrections."""
        flow, table, frames = self._flow, self._tables[output], self._open(output, now)
        origin, spans = flow.graph.outputs[output], self._spans(output, frames)
        episodes = set(spans[EPISODE])
        new, gone = episodes - table.known, table.unnamed - episodes
        table.known, table.unnamed = episodes, (table.unnamed | new) - gone
        found = pl.concat([table.found, spans.filter(pl.col(EPISODE).is_in(list(new)))])
        table.found = found.unique(EPISODE, keep="first")

        columns = flow.graph.schemas[origin].columns
        over = table.found.filter(~pl.col(EPISODE).is_in(list(episodes)))
        gone |= _undone(over, spans, corrected)
        ends = _ends_of(over, gone, corrected, now).with_columns(
            pl.lit(True).alias(ENDS), pl.lit(now).alias(TIME)
        )
        table.found = table.found.join(ends.filter(pl.col(HAPPENED).is_null()), EPISODE, "anti")
        rows = frames[origin].filter(pl.col(EPISODE).is_in(list(new)))
        if HAPPENED in rows:
            # The row of an incident is its latest, which is no event.
            starts = spans[EPISODE, _START].unique(EPISODE)
            began = rows[[EPISODE]].join(starts, EPISODE, "left", maintain_order="left")[_START]
            rows = with_series(rows, rows[HAPPENED].fill_null(began))
        rows = pl.concat([rows, conform(_stamped(ends, now), columns)])
        if flow.graph.correct_late:
            # With one, the table goes back to such a row when a later one is retracted.
            names = rows.select(pl.format("{} {} {}", pl.lit(now), EPISODE, pl.row_index()))
            rows = with_series(rows, pl.Series(RESULT, digest_texts(names.to_series())))
        lag = flow.lag_of(origin) - min(map(flow.lag_of, flow.graph.open_tables[output].steps))
        table.waiting.append((now + lag, rows))

    def _spans(self, output: str, frames: Mapping[str, pl.DataFrame]) -> pl.DataFrame:
        """Of the steps' rows. Those from before the output came have no marks of their own."""
        graph, spans = self._flow.graph, [_SPANS.to_frame()]
        for step in graph.open_tables[output].steps & frames.keys():
            if (rows := frames[step]).height and (events := graph.built[step][0].raises):
                rows, told = events.marked(rows), events.describe(rows)
                start = events.incident.start if events.incident else pl.lit(told.get(_START))
                if events.kind == "gap":
                    # Just after the row before it, which may have ended another.
                    lasted = (pl.lit(told.get("duration_s")) * SECOND).round().cast(pl.Int64)
                    start = pl.col(TIME) - lasted.fill_null(0) + 1
                fence = pl.lit(told.get(_FENCE)).alias(_FENCE)
                rows = rows.with_columns(fence, start.cast(pl.Int64).alias(_START))
                spans.append(conform(rows.drop_nulls(EPISODE), _SPANS))
        return pl.concat(spans)

    def _open(self, output: str, now: int) -> dict[str, pl.DataFrame]:
        """By point on the way to an output, the rows of all that is open."""
        graph, frames = self._flow.graph, dict[str, pl.DataFrame]()
        above, steps = {graph.outputs[output]}, graph.open_tables[output].steps
        for node in reversed(graph.nodes):
            above.update(node.inputs if node.point in above else ())
        for node in (each for each in graph.nodes if each.point in above):
            operator = node.operator
            if node.step in steps and isinstance(operator, TrackOperator) and operator.open_rows:
                rows = self._flow.keyed_runners[f"{node.step}/{operator.label}"].open_rows()
                frames[node.point] = conform(_stamped(rows, now), operator.schema.columns)
            else:
                taken = [frames[each] for each in node.inputs if each in frames]
                frames[node.point] = self._passed(node, [rows for rows in taken if rows.height])
        return frames

    def _passed(self, node: Node, taken: list[pl.DataFrame]) -> pl.DataFrame:
        operator, graph = node.operator, self._flow.graph
        if taken and isinstance(operator, RowOperator):
            return apply_isolating(operator, taken[0], gives_up=False)[0]
        # Only its state could say which rows such a filter wants.
        if isinstance(operator, TrackOperator) and node.point in graph.built:
            traits = graph.built[node.point][0].traits
            taken = [] if traits.only_filters and not traits.throttles else taken
        return pl.concat(
            conform(rows, operator.schema.columns) for rows in (operator.schema.empty(), *taken)
        )


def _undone(over: pl.DataFrame, open_: pl.DataFrame, corrected: pl.DataFrame) -> set[str]:
    """Those that had ended, and have lost that end, or have become part of one that is open."""
    since = open_.select(TRACK, _FENCE, since=_START)
    taken_in = over.join(since, [TRACK, _FENCE], nulls_equal=True)
    taken_in = taken_in.filter(pl.col("since") <= pl.col(_START))
    lost = corrected.filter(ENDS, pl.col(REVISION) == RETRACTED)
    return {*taken_in[EPISODE], *over.join(lost, EPISODE, "semi")[EPISODE]}


def _ends_of(over: pl.DataFrame, gone: Set[str], corrected: pl.DataFrame, now: int) -> pl.DataFrame:
    """EPISODE and HAPPENED, for those that were found, and that corrections end or do away with."""
    # A late row may have moved its start too, and so given it another id.
    ends = over[EPISODE, TRACK, _FENCE, _START].join(
        corrected.filter(ENDS, pl.col(REVISION) != RETRACTED).select(
            TRACK, _FENCE, HAPPENED, since=_START
        ),
        [TRACK, _FENCE],
        nulls_equal=True,
    )
    ends = ends.filter(pl.col(_START).is_between("since", HAPPENED))[EPISODE, HAPPENED]
    # If nothing of its track was corrected, it stands, and its end is one that is not emitted.
    stands = ~pl.col(TRACK).is_in(corrected[TRACK].implode())
    others = over.filter(pl.col(EPISODE).is_in(list(gone))).join(ends, EPISODE, "anti")
    others = others.select(EPISODE, pl.when(stands).then(pl.lit(now, pl.Int64)).alias(HAPPENED))
    return pl.concat([ends, others]).sort(EPISODE)


def _stamped(rows: pl.DataFrame, now: int) -> pl.DataFrame:
    stamps = ((RECEIVED, now), (NOW, now), (ORDER, FROM_STATE))
    return with_series(rows, *(repeated(name, value, rows.height) for name, value in stamps))


def _begun_and_ended(rows: pl.DataFrame) -> tuple[set[str], set[str]]:
    if REVISION in rows:
        rows = rows.filter(pl.col(REVISION).ne_missing(RETRACTED))
    rows = rows.select(EPISODE, ENDS).drop_nulls().unique()
    return set(rows.filter(~pl.col(ENDS))[EPISODE]), set(rows.filter(ENDS)[EPISODE])
