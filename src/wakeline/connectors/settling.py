"""Corrections for a table that is kept elsewhere and has one row a key."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import polars as pl

from wakeline.core.syncing import replacing
from wakeline.plugin import SEQUENCE, Delivery
from wakeline.plugin.keeping import KEY, SENDER, Keeping
from wakeline.plugin.output import owner_of
from wakeline.store.layers import folders
from wakeline.store.layers.earlier import EarlierRows


class Settling:
    def __init__(self, keeping: Keeping, delivery: Delivery, *, is_corrected: bool) -> None:
        self._keeping, self._identity, self._earlier = keeping, delivery.identity, None
        self._is_checked = False
        if is_corrected:
            self._earlier = EarlierRows(delivery.folder / "earlier", keeping, keeping.schema)

    @contextmanager
    def of(self, rows: pl.DataFrame, key_fields: Sequence[str] = ()) -> Iterator[pl.DataFrame]:
        """Keyed rows, with corrections turned into the rows that now stand. Write them inside.

        Each has the SEQUENCE of a row that is to blame if it is refused, and its `key_fields`.
        """
        owner = pl.lit(owner_of(self._identity)).alias(SENDER)
        rows = self._keeping.keyed(rows).with_columns(owner)
        if self._earlier is None:
            yield rows
            return
        if not self._is_checked:
            _drop_if_edited(self._earlier, self._keeping.setting)
            self._is_checked = True
        with self._earlier.settling(rows, self._identity) as changes:
            if changes[SEQUENCE].has_nulls():
                last = rows[KEY, SEQUENCE, *key_fields].unique(KEY, keep="last")
                causes = changes[[KEY]].join(last, KEY, "left", maintain_order="left")
                # A row that has moved to another key changes one that no row of the batch has.
                causes = causes.with_columns(causes[SEQUENCE].fill_null(rows[SEQUENCE][-1]))
                changes = changes.with_columns(changes[c.name].fill_null(c) for c in causes)
            yield changes

    def close(self) -> None:
        """It opens again when it is next used."""
        if self._earlier:
            self._earlier.close()


def _drop_if_edited(earlier: EarlierRows, setting: str) -> None:
    """Else a retraction would bring a row back under a key of the setting before."""
    note = earlier.folder.with_suffix(".keep")
    with folders.explained(earlier.folder):
        if note.exists():
            if note.read_bytes() == setting.encode():
                return
            earlier.drop()
        with replacing(note) as file:
            file.write(setting.encode())
