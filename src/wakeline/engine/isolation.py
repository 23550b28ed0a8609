"""Finds the rows that crash an operator, which would otherwise crash it after every restart."""

import polars as pl

from wakeline.core.alarms import Troubles
from wakeline.core.errors import RunError, WakelineError
from wakeline.core.operators import RowOperator
from wakeline.core.rejects import all_rejects, no_rejects, reject
from wakeline.core.schema import conform

# With more than this at once, the step is at fault and a batch run had better fail.
MOST_CRASHING_ROWS = 100
_FAILURES_IN_A_ROW = 10


class Failures:
    """Notices a live step that fails on every row, so that no alert can come of it."""

    def __init__(self) -> None:
        # By step and operator: how many rows in a row it has failed on, and why it last did.
        self._runs: dict[tuple[str, int], tuple[int, str]] = {}

    def note(self, step: str, operator: int, rows: int, rejects: pl.DataFrame) -> None:
        if rejects.height < rows:
            self._runs.pop((step, operator), None)
        elif rows:
            count, _ = self._runs.get((step, operator), (0, ""))
            self._runs[step, operator] = count + rows, rejects["reason"][-1]

    @property
    def troubles(self) -> Troubles:
        return {
            ("step_failing", step): f"Its last {count:,} rows were all rejected. {reason}"
            for (step, _), (count, reason) in self._runs.items()
            if count >= _FAILURES_IN_A_ROW
        }


def apply_isolating(
    operator: RowOperator, rows: pl.DataFrame, *, gives_up: bool
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The operator's result, and the rows that it failed on."""
    if rows.is_empty():
        return operator.schema.empty(), no_rejects()
    results, rejects, waiting = [], [], [rows]
    while waiting:
        part = waiting.pop()
        try:
            results.append(conform(operator.apply(part), operator.schema.columns))
        except (WakelineError, MemoryError):
            raise
        except Exception as error:
            if part.height > 1:
                half = part.height // 2
                waiting += [part.slice(half), part.head(half)]
                continue
            cause = f"{type(error).__name__}: {error}"
            rejects.append(reject(part, f"The step failed on this row. {cause}"))
            if gives_up and len(rejects) > MOST_CRASHING_ROWS:
                message = f"The step failed on more than {MOST_CRASHING_ROWS} rows. {cause}"
                raise RunError(message) from error
    return pl.concat(results) if results else operator.schema.empty(), all_rejects(rejects)
