"""Rows that have the right number of fields, and yet are no records."""

import logging
import re

import polars as pl

from wakeline.formats.decoders.delimited_layout import Layout
from wakeline.formats.decoders.ledger import Ledger
from wakeline.formats.records import NUMBER

log = logging.getLogger(__name__)

_TOTAL = re.compile(r"(?:grand |sub)?(?:totals?|sum):?", re.IGNORECASE)
_NUMERIC = re.compile(r"[\d.,:TZ /+-]*")
_ROWS_COMPARED = 1_000
_FEWEST_ROWS_TO_REJECT = 50


def only_records(frame: pl.DataFrame, layout: Layout, ledger: Ledger) -> pl.DataFrame:
    frame = _without_cut_end(_without_filler(frame, layout), layout, ledger)
    return _without_totals(frame, layout, ledger)


def _without_filler(frame: pl.DataFrame, layout: Layout) -> pl.DataFrame:
    """Less empty rows, and the headers of further files that were joined to this one."""
    columns = frame.get_columns()[:-1]
    if all(column.has_nulls() for column in columns):
        frame = frame.filter(pl.any_horizontal(pl.exclude(NUMBER).is_not_null()))
    if layout.header and layout.required > 1:
        named = [(str(index), name) for index, name in enumerate(layout.header) if name]
        last, name = named[-1]
        if (frame[last] == name).any():
            same = (pl.col(key).str.strip_prefix("\ufeff").eq_missing(name) for key, name in named)
            frame = frame.filter(~pl.all_horizontal(same))
    return frame


def _without_cut_end(frame: pl.DataFrame, layout: Layout, ledger: Ledger) -> pl.DataFrame:
    """Judge a last line that has no line break: its last number may have lost digits."""
    payload = ledger.payload
    with payload.view() as view:
        last_line = view[view.rfind(b"\n") + 1 :].decode(errors="replace")
    if len(frame) < 2 or not last_line.strip():
        return frame
    *above, last = frame[str(layout.width - 1)].tail(_ROWS_COMPARED).fill_null("")
    ending = last_line.rpartition(layout.delimiter)[2]
    if ending != last or not _NUMERIC.fullmatch(last) or len(last) >= max(map(len, above)):
        return frame
    number = frame[NUMBER][-1]
    if len(above) >= _FEWEST_ROWS_TO_REJECT and len(last) < min(map(len, above)):
        reason = f"The line seems cut off: it ends in '{last}', with no line break."
        ledger.reject(number, reason, last_line)
        return frame[:-1]
    if last and not payload.is_message:
        place = payload.place("line", number)
        log.warning("%s ends in '%s' with no line break: it may be cut off.", place, last)
    return frame


def _without_totals(frame: pl.DataFrame, layout: Layout, ledger: Ledger) -> pl.DataFrame:
    """A last row called Total is a record, such as a filling station, unless it adds up."""
    cells = frame.drop(NUMBER)
    if len(cells) < 3 or not _TOTAL.fullmatch(next(filter(None, cells.row(-1)))):
        return frame
    numbers = cells.select(pl.all().str.replace(",", ".").cast(pl.Float64, strict=False))
    total, above = pl.all().last(), pl.all().head(len(cells) - 1).sum()
    adds_up = total.is_close(above, rel_tol=1e-4)
    if ledger.payload.before:
        # These are only the last lines of the file, which a total must outweigh.
        adds_up = total.abs() > pl.all().head(len(cells) - 1).abs().sum()
    if not any(numbers.select(adds_up & (total != 0)).row(0)):
        return frame
    line = layout.delimiter.join(cell or "" for cell in cells.row(-1))
    ledger.reject(frame[NUMBER][-1], "The line holds totals.", line)
    return frame[:-1]
