"""Delimited text: CSV, TSV and the like. Every field comes as text."""

import logging
from dataclasses import replace

import polars as pl

from wakeline.core.errors import ConfigError
from wakeline.core.reading import InputOptions
from wakeline.formats.decoders.delimited_filler import only_records
from wakeline.formats.decoders.delimited_layout import Layout, derive_layout
from wakeline.formats.decoders.delimited_lines import is_regular, read_carefully, read_cells
from wakeline.formats.decoders.ledger import Ledger
from wakeline.formats.decoders.limits import MAX_FIELDS, check_cells
from wakeline.formats.decoders.names import unique_names
from wakeline.formats.decoders.payload import Payload
from wakeline.formats.records import NUMBER, Records

log = logging.getLogger(__name__)

_PADDING = " \t\r\xa0"
_PADDING_BYTES = b" \t\xa0"
_END_OF_FILE = "\x1a"
# Narrower files are spared the count of their lines.
_WIDE = 100


def decode(payload: Payload, options: InputOptions) -> Records:
    if b"\r" in payload.head and b"\n" not in payload.head:
        payload = replace(payload, data=payload.read().replace(b"\r", b"\n"))
    layout = derive_layout(payload, options)
    if layout is None:
        return Records(pl.DataFrame(schema={NUMBER: pl.Int64}), unit="line")
    return decode_as(payload, layout)


def decode_as(payload: Payload, layout: Layout) -> Records:
    if layout.width > MAX_FIELDS:
        raise ConfigError(f"{payload} has more than {MAX_FIELDS:,} fields.", "delimiter")
    if payload.is_screened or layout.width > _WIDE:
        check_cells(layout.width * payload.read().count(b"\n"), payload)
    if layout.titles:
        skipped = len(layout.titles), layout.titles[0][:80]
        log.info("%s: skipped %d line(s) above the table, from '%s'.", payload, *skipped)

    ledger = Ledger(payload, "line")
    if layout.units:
        ledger.reject(layout.skipped, "The line holds units.", layout.units)
    frame = _read_clean(payload, layout)
    if frame is None:
        cells = read_carefully(payload.text().rstrip(_END_OF_FILE), layout, ledger)
        frame = cells.with_columns(_unpadded(pl.exclude(NUMBER)))
    frame = only_records(frame, layout, ledger)

    if frame.is_empty() and layout.header and layout.width == 1:
        log.warning("%s has no rows, only the text '%s'.", payload, layout.header[0][:200])

    names = unique_names(layout.header or [""] * layout.width)
    frame.columns = [*names, NUMBER]
    # A separator at the end of every line makes no field.
    spare = [name for name in names[layout.required :] if frame[name].null_count() == len(frame)]
    return Records(
        frame.drop(spare).with_columns(pl.col(NUMBER) + payload.before),
        unit="line",
        untyped=frozenset(names).difference(spare),
        derived={"delimiter": layout.delimiter, "header": layout.header is not None},
        rejects=ledger.rejects(),
    )


def _read_clean(payload: Payload, layout: Layout) -> pl.DataFrame | None:
    """Read it in one go, or give None if some line is not one whole record."""
    with payload.view() as view:
        if view[-1:] == _END_OF_FILE.encode():
            return None
        # Looking for a byte runs at the speed of memory, and spares work on every cell.
        body = view.find(b"\n") if layout.skipped else 0
        signs = _PADDING_BYTES.replace(layout.delimiter.encode(), b"")
        has_quotes = view.find(b'"', body) >= 0
        is_padded = b"\r\r" in payload.head or any(view.find(bytes([b]), body) >= 0 for b in signs)
    cells = read_cells(payload.data, layout, layout.skipped)
    try:
        frame = (cells.select(_unpadded(pl.all())) if has_quotes or is_padded else cells).collect()
        # Polars fills a short line with nulls, and lets a quoted cell run over lines.
        if has_quotes or frame[:, -1].has_nulls():
            lines = pl.scan_lines(payload.data, glob=False).slice(layout.skipped)
            is_whole = is_regular(layout) | (pl.first() == "")
            if lines.select(is_whole.all(), n=pl.len()).collect().row(0) != (True, len(frame)):
                return None
    except (pl.exceptions.PolarsError, OSError):
        return None
    first = layout.skipped + 1
    return frame.with_columns(pl.int_range(first, first + len(frame)).alias(NUMBER))


def _unpadded(cells: pl.Expr) -> pl.Expr:
    stripped = cells.str.strip_chars(_PADDING)
    return pl.when(stripped.str.len_bytes() > 0).then(stripped)
