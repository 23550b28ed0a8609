"""Rows that a step looks at, and that a join makes of a source and a feed."""

from dataclasses import replace

import polars as pl

from wakeline.core.schema import conform
from wakeline.plugin import HIDDEN, ID, POSITION, Broadcast, Ints, Referenced, Table, ints
from wakeline.plugin.operators import AS_OF, GONE, RANK
from wakeline.tools.shared.joining import TURN, Joining
from wakeline.tools.shared.reference.changing import ChangingRows
from wakeline.tools.shared.reference.fixed import ID_SEPARATOR

# On a joined row: the RANK of the arriving row that it is made of.
_MADE_OF = f"{HIDDEN}made_of"


class JoinedRows(ChangingRows):
    """The rows of a join, one of whose sides arrives one by one."""

    def __init__(self, arriving: Referenced) -> None:
        joining = Joining(arriving)
        schema = joining.schema.without([TURN]).with_columns({_MADE_OF: pl.Int64()})
        name = arriving.joined_by[-1].name
        super().__init__(replace(arriving, name=name, table=Table(schema.empty(), schema)))
        self._side = _ArrivingSide(arriving, joining, self)
        self._keeps_names = arriving.joined_by[0].own is None

    def broadcast(self, label: str, *, needs_position: bool = True) -> Broadcast:
        arriving = self._side.rows.broadcast(label, needs_position=False)
        return replace(arriving, state=self._side, joined=self)

    def _add(self, vanished: pl.DataFrame) -> None:
        """A fence whose site has left its source still has the fields of its order."""
        arrived = self._side.current
        alike = [n for n, kind in self.fields.items() if arrived.schema.get(n) == kind]
        if self._keeps_names and vanished.width == 1:
            parts = vanished.with_columns(pl.col(ID).str.split(ID_SEPARATOR).alias(_MADE_OF))
            orders = arrived[[ID, *alike]].rename({ID: _MADE_OF})
            found = parts.explode(_MADE_OF).join(orders, _MADE_OF).drop(_MADE_OF)
            found = found.filter(pl.col(ID).is_unique())
            vanished = vanished.join(found, ID, "left", maintain_order="left")
        super()._add(vanished)


class _ArrivingSide:
    """The broadcast state behind joined rows. A change ends the rows of its id, and makes new."""

    def __init__(self, arriving: Referenced, joining: Joining, joined: ChangingRows) -> None:
        # These rows are never searched, and so need no index.
        table = Table(arriving.table.rows, arriving.table.schema.without(POSITION))
        self.rows = ChangingRows(replace(arriving, table=table))
        self._joining, self._joined = joining, joined
        self._next_rank = 0

    @property
    def current(self) -> pl.DataFrame:
        return self.rows.current

    def preview(self, changes: pl.DataFrame) -> None:
        self._joined.preview(*self._following(changes))

    def apply(self, changes: pl.DataFrame) -> bool:
        self.rows.apply(changes)
        following, _ = self._following(changes.unique(RANK, keep="last").sort(RANK))
        self._next_rank += following.height
        return self._joined.apply(following)

    def _following(self, changes: pl.DataFrame) -> tuple[pl.DataFrame, Ints]:
        """The changes of the joined rows, and the turn of each."""
        changes = changes.with_columns(pl.int_range(pl.len()).alias(TURN))
        made = self._joining.of(changes.filter(~changes[GONE])).sort(TURN, maintain_order=True)
        made = made.with_columns(
            changes[RANK].gather(made[TURN]).alias(_MADE_OF), pl.lit(False).alias(GONE)
        )
        before = self._joined.current
        before = before.filter(pl.col(_MADE_OF).is_in(changes[RANK].implode()))
        kinds = {**before.schema, TURN: pl.Int64()}
        both = pl.concat([conform(before, kinds), conform(made, kinds)])
        # A row that is made again keeps its rank, and with that its visits.
        new_rank = self._next_rank + pl.int_range(pl.len()) - before.height
        both = both.with_columns(pl.col(RANK).fill_null(new_rank))
        both = both.with_columns(pl.col(RANK).first().over(ID))

        # Each ends with the next change of the row that it is made of.
        turns = changes.select(pl.col(RANK).alias(_MADE_OF), TURN)
        ends = both.with_columns(pl.col(TURN).fill_null(-1) + 1, pl.lit(True).alias(GONE))
        ends = ends.sort(TURN).join_asof(
            turns.with_columns(pl.col(TURN).alias(AS_OF)),
            on=TURN,
            by=_MADE_OF,
            strategy="forward",
            check_sortedness=False,
        )
        ends = ends.with_columns(pl.col(AS_OF).alias(TURN)).drop(AS_OF).drop_nulls(TURN)
        every = pl.concat([ends, both.slice(before.height)]).sort(TURN, maintain_order=True)
        return every.drop(TURN), ints(every[TURN])
