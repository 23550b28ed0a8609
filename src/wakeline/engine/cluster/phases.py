"""A run's tasks in their order. Only counts and the places of rows come back from them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from wakeline.core.connector import Pieces, Spread, Table
from wakeline.engine.cluster.recipe import Recipe
from wakeline.engine.cluster.tasks import Dealer, Done, finish_groups, run_later_stages, run_part
from wakeline.engine.gathering import result_order
from wakeline.engine.graph import Graph
from wakeline.engine.outcome import Counts
from wakeline.engine.sorting import Run
from wakeline.engine.stages import Stage, stages_of
from wakeline.engine.timeline import BEGINNING, runs_by_time


class SpreadRun:
    def __init__(self, recipe: Recipe, spread: Spread, parts: int, counts: Counts) -> None:
        self._recipe, self._spread, self._parts, self._counts = recipe, spread, parts, counts
        # By output, rejected rows among them.
        self.runs: dict[str, list[Run]] = defaultdict(list)
        self._dealt: dict[tuple[str, int], list[Run]] = defaultdict(list)
        self._latest = BEGINNING

    def run(self, graph: Graph, inputs: Mapping[str, Table | Pieces]) -> list[str]:
        """As `run_batch`, but the rows of the outputs are left in `runs`."""
        first, *later = stages_of(graph)
        names = first.graph.in_turn(inputs)
        all_rejected = self._deal({name: inputs[name] for name in names})
        shares = [{n: self._dealt[n, part] for n in names} for part in range(self._parts)]
        work = partial(run_part, self._recipe, latest=self._latest, parts=self._parts)
        self._take(self._spread([partial(work, each) for each in shares if any(each.values())]))
        if later:
            self._finish(first, later)
            given = {name: self.runs[name] for name in first.handed_on}
            self._take(self._spread([partial(run_later_stages, self._recipe, given)]))
        return all_rejected

    def _deal(self, inputs: Mapping[str, Table | Pieces]) -> list[str]:
        by_time = runs_by_time(each.schema for each in inputs.values())
        dealer = Dealer(self._parts, by_time, self._recipe.run_time, self._recipe.folder)
        number, all_rejected = 0, []
        for name, source in inputs.items():
            if isinstance(source, Table):
                self._take([dealer.deal(name, number, partial(Table, source.rows, source.schema))])
                self._counts.add_read(replace(source, rows=source.rows.clear()))
                number += 1
                continue
            jobs = [partial(dealer.deal, name, *pair) for pair in enumerate(source.loaders, number)]
            counts = self._take(self._spread(jobs))
            number += len(jobs)
            if counts.is_all_rejected:
                all_rejected.append(name)
        return all_rejected

    def _finish(self, first: Stage, later: Sequence[Stage]) -> None:
        for name, operator in first.handed_on.items():
            if operator:
                by_time = next(stage.is_by_time for stage in later if name in stage.inputs)
                order = result_order(operator, by_time=by_time)
                shares = filter(None, (self._dealt[name, part] for part in range(self._parts)))
                jobs = [partial(finish_groups, self._recipe, name, kept, order) for kept in shares]
                self.runs[name] = list(self._spread(jobs))

    def _take(self, results: Iterable[Done]) -> Counts:
        counts = Counts()
        for done in results:
            counts.add(done.counts)
            self._latest = max(self._latest, done.latest)
            for name, run in done.runs.items():
                self.runs[name].append(run)
            for key, runs in done.dealt.items():
                self._dealt[key] += runs
        self._counts.add(counts)
        return counts
