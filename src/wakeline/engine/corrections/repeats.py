"""Corrects a step that passes one row of each key, such as `deduplicate`.

Its segment is that one operator, and its owners are keys. By the rows' own times, a row passes if
no other of its key is less than `remember` before it. That needs no snapshot and no second flow.
"""

import numpy as np
import polars as pl

from wakeline.core.columns import NOW, ORDER, RESULT, TIME
from wakeline.core.frames import repeated, rows_at, with_series
from wakeline.core.kernel import ints
from wakeline.core.units import NEVER
from wakeline.engine.corrections.journal import MARK, SINCE
from wakeline.engine.corrections.placing import ROW, in_force, keys_of
from wakeline.engine.corrections.replay import ROUNDS_THAT_YIELD, Correction, Replay, Work, alike
from wakeline.engine.results import MET, TIE, happened
from wakeline.plugin.operators import OnceOperator

_KEY, _TIME = pl.col("key"), pl.col("time")


class KeyReplay(Replay):
    def run(self) -> Work[Correction]:
        parts: list[pl.DataFrame] = []
        for number in range(ROUNDS_THAT_YIELD + 1):
            if parts and self._position == self._journal.position:
                break
            parts += yield from self._in_round(number, self._read())
        (node,), kinds = self._segment.nodes, parts[-1].schema
        assert isinstance(node.operator, OnceOperator)
        rows, remember = alike(parts, kinds), node.operator.remember
        runner = self._live.once_runners[node.step]

        every = rows.select(node.operator.key.alias("key"), time=happened(rows))
        keys = in_force(keys_of([rows]))
        keys = keys.hstack(rows_at(every, ints(keys[ROW]))).sort(
            "time", TIE, NOW, ORDER, ROW, nulls_last=True
        )
        # A spell may have begun before the journal does.
        logged = every.drop_nulls("key").group_by("key").agg(earliest=_TIME.min())
        spells = logged.join(runner.find(logged["key"]), "key", "left")
        is_older = pl.col("first") < pl.col("earliest")
        spells = spells.select(
            "key",
            began=pl.when(is_older).then("first"),
            before=pl.when(is_older).then(pl.min_horizontal("latest", "earliest")),
        )
        keys = keys.join(spells, "key", "left", maintain_order="left")
        gap = _TIME - _TIME.shift().over("key").fill_null(pl.col("before"))
        keys = keys.with_columns(passes=_KEY.is_null() | (gap > remember).fill_null(True))

        passed = rows_at(rows, ints(keys.filter("passes")[ROW]))
        self._made[node.point] = [with_series(passed, repeated(MARK, 0, passed.height))]
        corrections = self._compare(node.point, ())

        first = _TIME.filter("passes").max().fill_null(pl.first("began"))
        now = keys.group_by("key").agg(seen=pl.max(NOW), first=first, latest=_TIME.max())
        now = logged.select("key").join(now, "key", "left")
        runner.put(now.with_columns(pl.col("seen").fill_null(-NEVER)))
        rows_by_exit = {node.point: corrections} if corrections.height else {}
        return Correction(rows_by_exit, [], [], self._rows_read)

    def _met(self, point: str, corrections: pl.DataFrame) -> pl.Series:
        """It gives no row a place, so each keeps what it came with."""
        (passed,) = self._made[point]
        met = passed[RESULT, MET].unique(RESULT, keep="last")
        return corrections[[RESULT]].join(met, RESULT, "left", maintain_order="left")[MET]

    def _compared(self, results: pl.DataFrame) -> pl.DataFrame:
        """No row has an effect on earlier ones, whose own predecessors may have been let go of."""
        if TIME not in results:
            return results
        since = ints(self._late[SINCE])[self._places_of(results)]
        return results.filter(np.asarray(ints(happened(results)) >= since))
