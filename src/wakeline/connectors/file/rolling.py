"""A live run's file for each period, with each row once, whenever the run is killed.

Rows wait on a stage beside the state. When their period is over:

1. A name is found that no file has, and the file is written beside the stage.
2. The name is claimed on the stage.
3. The file is published, unless the name is taken. If by the same bytes, a killed run has
   published it; if by others, it is back to 1.
4. The rows and the claim leave the stage.
"""

import logging
import shutil
from contextlib import suppress
from itertools import count

import polars as pl
from pydantic import JsonValue

from wakeline.connectors.file.disk import writing
from wakeline.connectors.file.periods import encode, rolled_name, stamp
from wakeline.connectors.file.shelves import Shelf
from wakeline.connectors.file.side_files import READ_WITH_SHP, side_names, sides_first
from wakeline.connectors.file.stage import Stage, StagedFile
from wakeline.core.errors import ConfigError, RunError
from wakeline.core.location import Location
from wakeline.core.output import Appender, Delivery
from wakeline.core.schema import Schema
from wakeline.core.syncing import sync_file, sync_folder
from wakeline.core.units import NEVER
from wakeline.formats.encoders import UnfitRowsError, ending_of

log = logging.getLogger(__name__)

STAGE = "periods.db"


class RollingAppender(Appender):
    def __init__(
        self,
        target: Location,
        shelf: Shelf,
        schema: Schema,
        delivery: Delivery,
        length: int,
        escape_formulas: bool,
        *,
        is_stamped: bool = True,
    ) -> None:
        """Unless `is_stamped`, a file's name does not have the start of its period."""
        self._target, self._shelf, self._is_stamped = target, shelf, is_stamped
        self._identity, self._escape_formulas = delivery.identity, escape_formulas
        self._ready = delivery.folder / "ready"
        self._stage = Stage(delivery.folder / STAGE, schema, length)

    def append(self, rows: pl.DataFrame, after: JsonValue) -> None:
        self._stage.add_new(rows, self._identity)

    def catch_up(self, now: int, *, is_final: bool) -> None:
        while file := self._stage.next_file(NEVER if is_final else now):
            try:
                with writing(self._target):
                    self._publish(file)
            except ConfigError as error:
                # A missing bucket can be made while the rows wait.
                raise RunError(error.message, *error.key, hint=error.hint) from None

    def close(self) -> None:
        self._stage.close()

    def _publish(self, file: StagedFile) -> None:
        name = self._stage.claimed(file)
        if name is None or not (self._ready / name).exists():
            self._prepare(file)
        while not all(map(self._shelf.add, sides_first(self._ready.iterdir()))):
            self._prepare(file)
        self._stage.remove(file)
        shutil.rmtree(self._ready)

    def _prepare(self, file: StagedFile) -> None:
        self._stage.claim(file, None)
        try:
            name = self._write(file, self._shelf.name)
        except UnfitRowsError as error:
            # One odd row must not hold back its period and all later ones for good.
            stem = self._shelf.name.removesuffix(ending_of(self._shelf.name))
            name = self._write(file, f"{stem}.parquet")
            log.warning("%s They are in '%s' instead.", error.message, name)
        self._stage.claim(file, name)

    def _write(self, file: StagedFile, base: str) -> str:
        """The bytes are kept, since not every format gives the same ones twice."""
        first = rolled_name(base, stamp(file.start)) if self._is_stamped else base
        names = (first if n == 1 else rolled_name(first, str(n)) for n in count(1))
        name = next(name for name in names if self._is_free(name))
        with suppress(FileNotFoundError):
            shutil.rmtree(self._ready)
        self._ready.mkdir()
        try:
            encode(self._stage, file, self._ready / name, self._escape_formulas)
            for each in self._ready.iterdir():
                sync_file(each)
        except Exception:
            shutil.rmtree(self._ready, ignore_errors=True)  # The disk may need the room.
            raise
        sync_folder(self._ready)
        sync_folder(self._ready.parent)
        return name

    def _is_free(self, name: str) -> bool:
        return not any(map(self._shelf.has, [name, *side_names(name, READ_WITH_SHP)]))
