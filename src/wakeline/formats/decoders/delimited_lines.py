"""Delimited text that may have bad lines: Polars takes the regular ones, Python judges the rest."""

import re
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from wakeline.formats.decoders.delimited_layout import VALUE, Layout
from wakeline.formats.decoders.ledger import Ledger
from wakeline.formats.decoders.limits import MAX_FIELDS
from wakeline.formats.records import NUMBER

_LINE = "line"
# A quote that is still open after this many lines is a stray one.
MOST_LINES_IN_RECORD = 500
# A pattern is compiled with a copy for each repeat, up to a limit on its size.
_MOST_REPEATS = 300


def read_cells(source: Path | bytes, layout: Layout, skipped: int) -> pl.LazyFrame:
    """Polars' reader, with a column of text for each field."""
    return pl.scan_csv(
        source,
        has_header=False,
        separator=layout.delimiter,
        skip_lines=skipped,
        schema=cell_schema(layout),
        missing_columns="insert",
        raise_if_empty=False,
        glob=False,
    )


def cell_schema(layout: Layout) -> pl.Schema:
    return pl.Schema({str(index): pl.String() for index in range(layout.width)})


def is_regular(layout: Layout) -> pl.Expr:
    """Whether a line is one whole record, quoted by the book."""
    delimiter = f"\\x{ord(layout.delimiter):02x}"
    cell = f'(?:"(?:[^"]|"")*"|[^"{delimiter}]*)'
    line, gaps = pl.col(_LINE), layout.width - 1
    if gaps <= _MOST_REPEATS:
        return line.str.contains(f"^{cell}(?:{delimiter}{cell}){{{gaps}}}$")
    found = line.str.replace_all('"[^"]*"', "").str.count_matches(delimiter)
    return line.str.contains(f"^{cell}(?:{delimiter}{cell})*$") & (found == gaps)


def read_carefully(text: str, layout: Layout, ledger: Ledger) -> pl.DataFrame:
    """The cells and line number of each good record. The others go to the ledger."""
    lines = pl.read_lines(text.encode(), name=_LINE).with_columns(
        pl.col(_LINE).str.strip_chars_end("\r"),
        pl.int_range(1, pl.len() + 1).alias(NUMBER),
    )[layout.skipped :]
    regular = lines.select(is_regular(layout) & (pl.col(_LINE) != "")).to_series()

    mended = []
    swallowed: list[int] = []
    for index, span, cells in _irregular_records(lines[_LINE], (~regular).arg_true(), layout):
        number = layout.skipped + index + 1
        swallowed += range(number + 1, number + span)
        if fault := _fault(cells, layout):
            ledger.reject(number, fault, "\n".join(lines[_LINE][index : index + span]))
        elif cells:
            mended.append([*(cells + [""] * layout.width)[: layout.width], number])

    kept = lines.filter(regular & ~lines[NUMBER].is_in(swallowed))
    schema = {**cell_schema(layout), NUMBER: pl.Int64()}
    parts = [pl.DataFrame(mended, schema=schema, orient="row")]
    if kept.height:
        joined = kept[_LINE].str.join("\n").cast(pl.Binary).item()
        # The empty line keeps Polars from taking the first record for packed data or a mark.
        cells_kept = read_cells(b"\n" + joined + b"\n", layout, 1).collect()
        parts.append(cells_kept.with_columns(kept[NUMBER]))
    return pl.concat(parts).sort(NUMBER)


def _fault(cells: list[str] | None, layout: Layout) -> str | None:
    if cells is None:
        return "The line has a stray quote."
    if len(cells) > MAX_FIELDS:
        return f"The line has more than {MAX_FIELDS:,} fields."
    if not any(cell.strip() for cell in cells):
        return None
    has_spare = layout.allows_spare and not any(cell.strip() for cell in cells[layout.width :])
    if len(cells) < layout.required or (len(cells) > layout.width and not has_spare):
        fields = "1 field" if len(cells) == 1 else f"{len(cells)} fields"
        return f"The line has {fields}, not {layout.required}."
    return None


def _irregular_records(
    lines: pl.Series, starts: pl.Series, layout: Layout
) -> Iterator[tuple[int, int, list[str] | None]]:
    """For each, its first line's index, its count of lines, and its cells unless a quote strays."""
    splitter = _Splitter(layout.delimiter)
    resume = 0
    for index, line in zip(starts, lines.gather(starts), strict=True):
        if index < resume:
            continue
        span, cells = 1, splitter.split(line)
        if cells is None and line.count('"') % 2:
            record = _until_quote_closes(lines[index : index + MOST_LINES_IN_RECORD].to_list())
            whole = splitter.split("\n".join(record))
            if whole and not _fault(whole, layout) and not _are_rows(record, layout):
                span, cells = len(record), whole
        resume = index + span
        yield index, span, cells


def _are_rows(lines: list[str], layout: Layout) -> bool:
    """Whether two stray quotes made one cell of what are plainly rows: alike, and with values."""
    rows = [line.replace('"', "").split(layout.delimiter, MAX_FIELDS) for line in lines]
    if any(len(row) != layout.width for row in rows):
        return False
    columns = zip(*rows, strict=True)
    return any(all(VALUE.fullmatch(cell.strip()) for cell in column) for column in columns)


def _until_quote_closes(lines: list[str]) -> list[str]:
    quotes = 0
    for count, line in enumerate(lines, 1):
        quotes += line.count('"')
        if quotes % 2 == 0:
            return lines[:count]
    return lines[:1]


class _Splitter:
    """Allows padding around a quoted cell, and a quote within a bare one, as in `5" pipe`."""

    def __init__(self, delimiter: str) -> None:
        self._delimiter = delimiter
        end = re.escape(delimiter)
        pad = "[{}]*+".format(" \t".replace(delimiter, ""))
        self._cell = re.compile(f'{pad}(?:"((?:[^"]++|"")*+)"{pad}|(?!")([^{end}\n]*+))({end}|\\Z)')

    def split(self, record: str) -> list[str] | None:
        if '"' not in record:
            return record.split(self._delimiter, MAX_FIELDS)
        cells, position = [], 0
        while match := self._cell.match(record, position):
            quoted, bare, delimiter = match.groups()
            cells.append(bare if quoted is None else quoted.replace('""', '"'))
            if not delimiter or len(cells) > MAX_FIELDS:
                return cells
            position = match.end()
        return None
