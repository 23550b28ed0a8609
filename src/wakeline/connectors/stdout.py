"""The `stdout` output."""

import sys
from itertools import zip_longest

import polars as pl
from pydantic import JsonValue

from wakeline.core.logs import visible
from wakeline.formats.encoders import json_lines
from wakeline.formats.encoders.fields import as_cell, convert, fields_with_wkt, revision_field
from wakeline.plugin import REVISION, Appender, Delivery, Output, Schema, Writer

_WIDEST_COLUMN = 40
_ROWS_AT_ONCE = 10_000


class StdoutOutput(Output):
    """Prints rows as JSON Lines, or as a table on a terminal.

    ```yaml
    outputs:
      screen: {type: stdout}
    ```
    """

    kind = "stdout"
    display_name = "Standard output"
    open_to_api = True
    prints_to_stdout = True

    def writer(self, schema: Schema) -> Writer:
        return _Printer(schema)

    def appender(self, schema: Schema, delivery: Delivery) -> Appender:
        return _Printer(schema)


class _Printer(Writer, Appender):
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._table = _TerminalTable() if sys.stdout.isatty() else None
        self._has_corrected = False

    def write(self, rows: pl.DataFrame) -> None:
        for part in rows.iter_slices(_ROWS_AT_ONCE):
            if self._table:
                text = self._table.lines(self._columns(part))
                encoding = sys.stdout.encoding or "utf-8"
                sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
            else:
                _print_utf8(json_lines(part, self._schema))
        sys.stdout.flush()

    def append(self, rows: pl.DataFrame, after: JsonValue) -> None:
        self.write(rows)

    def _columns(self, rows: pl.DataFrame) -> pl.DataFrame:
        """From the first correction on, the table has a column for the revision."""
        fields, name = fields_with_wkt(rows, self._schema), revision_field(self._schema)
        if name and (self._has_corrected or rows[REVISION].is_not_null().any()):
            self._has_corrected = True
            return fields.hstack([rows[REVISION].alias(name)])
        return fields


def _print_utf8(data: bytes) -> None:
    # A notebook's standard output takes only text.
    if not hasattr(sys.stdout, "buffer"):
        sys.stdout.write(data.decode())
        return
    sys.stdout.flush()
    sys.stdout.buffer.write(data)


class _TerminalTable:
    """One table that grows batch by batch. Its heading is repeated when a column widens."""

    def __init__(self) -> None:
        self._widths: list[int] = []

    def lines(self, fields: pl.DataFrame) -> str:
        from rich.cells import cell_len

        names = [visible(name) for name in fields.columns]
        texts = convert(fields, lambda value, kind: as_cell(value, kind).cast(pl.String))
        rows = [[visible(cell or "") for cell in row] for row in texts.iter_rows()]
        # A longer value pushes the rest of its row along; nothing is cut.
        needed = [
            min(max(map(cell_len, c)), _WIDEST_COLUMN) for c in zip(names, *rows, strict=True)
        ]
        widths = [max(pair) for pair in zip_longest(needed, self._widths, fillvalue=0)]
        if widths != self._widths:
            self._widths = widths
            rows = [names, ["-" * width for width in widths], *rows]
        to_right = [kind.is_numeric() for kind in fields.dtypes]

        def line(row: list[str]) -> str:
            cells = []
            for cell, width, right in zip(row, widths, to_right, strict=True):
                gap = " " * (width - cell_len(cell))
                cells.append(gap + cell if right else cell + gap)
            return "  ".join(cells).rstrip() + "\n"

        return "".join(map(line, rows))
