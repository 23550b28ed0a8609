"""The files of runs with `new_rows_only`, where the path has a run's time.

Each row names its run, so it reaches that run's file even if a later run delivers it.
"""

import shutil
from collections.abc import Callable
from dataclasses import replace

import polars as pl
from pydantic import JsonValue

from wakeline.core.columns import HIDDEN
from wakeline.core.occasion import Occasion
from wakeline.core.output import Appender, Delivery, NotDelivered

# Text, from `run_label`.
RUN = f"{HIDDEN}run"


def run_label(occasion: Occasion) -> str:
    return f"run_{occasion.run_time}_{occasion.previous_run_time or 0}"


class RunFiles(Appender):
    def __init__(
        self, open_file: Callable[[Occasion, Delivery], Appender], now: Occasion, delivery: Delivery
    ) -> None:
        self._open_file, self._delivery, self._own = open_file, delivery, run_label(now)
        self._run: str | None = None
        self._file = self._opened(self._own)

    @property
    def mark(self) -> JsonValue:
        return self._file.mark

    def append(self, rows: pl.DataFrame, after: JsonValue) -> None:
        # Rows from before an edit put the time into the path name no run.
        runs = rows[RUN] if RUN in rows else pl.repeat(self._own, rows.height, eager=True)
        count = runs.rle()[0]["len"]
        self._turn_to(runs[0]).append(rows.head(count).drop(RUN, strict=False), after)
        if count < rows.height:
            raise NotDelivered("The rest are for another file.", taken=count)

    def catch_up(self, now: int, *, is_final: bool) -> None:
        # A run's folder stays until its file is complete, through any number of kills.
        for folder in sorted(self._delivery.folder.glob("run_*")) if is_final else ():
            self._turn_to(folder.name).catch_up(now, is_final=True)
            self.close()
            shutil.rmtree(folder)

    def close(self) -> None:
        self._file.close()
        self._run = None

    def _turn_to(self, run: str) -> Appender:
        if run != self._run:
            self.close()
            self._file = self._opened(run)
        return self._file

    def _opened(self, run: str) -> Appender:
        _, time, previous = run.split("_")
        occasion = Occasion(int(time), int(previous))
        file = self._open_file(
            occasion, replace(self._delivery, folder=self._delivery.folder / run)
        )
        self._run = run
        return file
