"""Works out from its first lines how delimited text is laid out."""

import codecs
import csv
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from wakeline.core.errors import ConfigError
from wakeline.core.reading import InputOptions
from wakeline.formats.decoders.limits import TooLargeError
from wakeline.formats.decoders.payload import HEAD_BYTES, Payload

_DELIMITERS = (",", ";", "\t", "|")
_SPELLED_OUT = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)
_LINE_END = re.compile(r"\r*\n|\r")
_QUOTED = re.compile(r'"[^"]*"')
# A number, a date or a time: what a field is not likely to be called.
VALUE = re.compile(r"[-+]?[.,]?\d[-+\d.,:/ TZeE]*")
_LINES_JUDGED = 100
_MOST_SEPARATORS = 500_000


@dataclass(frozen=True)
class Layout:
    delimiter: str
    # The cells of the header, or None.
    header: list[str] | None
    # Lines of title above the table.
    titles: list[str]
    # The row of units that some exports put below the header.
    units: str | None
    # Physical lines before the first record.
    skipped: int
    # The fields of a record, and how many of those it must have: the rest have no name.
    width: int
    required: int
    # Whether empty cells beyond the width are harmless, rather than the sign of a shifted row.
    allows_spare: bool


@dataclass(frozen=True)
class _Row:
    cells: list[str]
    first_line: int
    next_line: int

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def reach(self) -> int:
        """The width, less the empty cells at the end."""
        return max((n for n, cell in enumerate(self.cells, 1) if cell), default=0)

    @property
    def values(self) -> set[int]:
        return {index for index, cell in enumerate(self.cells) if VALUE.fullmatch(cell)}


def derive_layout(payload: Payload, options: InputOptions) -> Layout | None:
    """None for text with nothing in it."""
    lines = _first_lines(payload)
    hint = _EXCEL_HINT.fullmatch(lines[0].rstrip(" "))
    if hint:
        lines[0] = ""
    delimiter = _checked(options.delimiter or (hint[1] if hint else _likeliest_delimiter(lines)))
    rows = [row for row in _rows(lines, delimiter) if row.filled]
    if not rows:
        return None
    usual = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    top = _top_of_table(rows, usual, options)
    first, below = rows[top], rows[top + 1 :]
    has_header = options.header
    if has_header is None:
        is_sparse = first.filled == 1 and any(row.reach > first.reach for row in below)
        has_header = not is_sparse and _is_header(first, below, options)
    width = len(first.cells) if has_header else usual
    required = first.reach if has_header else width
    is_last_filled = all(row.reach >= required for row in below)
    units = below[0] if has_header and below and _is_units(below[0], below[1:]) else None
    return Layout(
        delimiter,
        header=first.cells if has_header else None,
        titles=[lines[row.first_line] for row in rows[:top]],
        units=lines[units.first_line] if units else None,
        skipped=(units or first).next_line if has_header else first.first_line,
        width=width,
        required=required,
        allows_spare=usual > width or is_last_filled,
    )


def _first_lines(payload: Payload) -> list[str]:
    with payload.view() as view:
        head = view[: max(HEAD_BYTES, view.find(b"\n") * 4)]
    is_long = payload.is_screened and len(head) > HEAD_BYTES
    if (
        is_long
        and sum(head.count(each.encode()) for each in (*_DELIMITERS, " ")) > _MOST_SEPARATORS
    ):
        raise TooLargeError(
            f"{payload} has over {_MOST_SEPARATORS:,} separators in its first lines."
        )
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(head)
    except UnicodeDecodeError:
        text = payload.text()  # Raises, with the line.
    lines = _LINE_END.split(text, _LINES_JUDGED)
    is_cut = len(lines) > _LINES_JUDGED or len(head) < payload.size
    return lines[:-1] if is_cut and len(lines) > 1 else lines


def _checked(delimiter: str) -> str:
    delimiter = _SPELLED_OUT.get(delimiter.lower(), delimiter)
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n':
        message = f"{delimiter!r} cannot separate fields."
        raise ConfigError(message, "delimiter", hint="Give one ASCII character, or `tab`.")
    return delimiter


def _likeliest_delimiter(lines: list[str]) -> str:
    """The one that most lines have, and have equally often."""
    bare = [line for line in _QUOTED.sub("", "\n".join(lines)).split("\n") if line.strip()]

    def merit(delimiter: str) -> tuple[int, bool, int]:
        counts = Counter(line.count(delimiter) for line in bare if delimiter in line)
        if not counts or counts.total() * 3 < len(bare):
            return 0, False, 0
        usual, lines_with_usual = counts.most_common(1)[0]
        # At a tie, commas are more likely to be decimal commas.
        return counts.total() + lines_with_usual, delimiter in ";\t", usual

    return max(_DELIMITERS, key=merit)


def _rows(lines: list[str], delimiter: str) -> list[_Row]:
    rows, start = [], 0
    while start < len(lines):
        ended = (f"{line}\n" for line in islice(lines, start, None))
        reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=delimiter != " ")
        try:
            cells, span = next(reader), reader.line_num
        except csv.Error:
            cells, span = [], len(lines)
        if span > 1 and not _is_well_quoted("\n".join(lines[start : start + span]), delimiter):
            cells, span = lines[start].replace('"', "").split(delimiter), 1
        rows.append(
            _Row([" ".join(cell.split("\n")).strip() for cell in cells], start, start + span)
        )
        start += span
    return rows


def _is_well_quoted(record: str, delimiter: str) -> bool:
    try:
        return len(list(csv.reader([record], delimiter=delimiter, strict=True))) == 1
    except csv.Error:
        return False


def _top_of_table(rows: list[_Row], usual: int, options: InputOptions) -> int:
    """The index of the first row that is not a title."""
    full = max(row.reach for row in rows if len(row.cells) == usual)
    broad = [n for n, row in enumerate(rows) if row.filled > 1 or row.reach == full]
    first_record = next(n for n, row in enumerate(rows) if len(row.cells) == usual or n in broad)
    if options.header is False:
        return first_record
    if not any(row.values for row in rows):
        return next(n for n in broad if rows[n].reach * 2 > full)
    # The header is the widest row of words above the records.
    headers = []
    for index in broad:
        if _is_header(rows[index], rows[index + 1 :], options):
            headers.append(index)
        elif rows[index].reach == full or (headers and rows[headers[-1]].reach >= full - 1):
            break
    unheaded = broad[0] if options.header else first_record
    return max(headers, key=lambda index: min(rows[index].reach, full), default=unheaded)


def _is_header(row: _Row, below: list[_Row], options: InputOptions) -> bool:
    named = {options.x, options.y, options.geometry, *options.time, *options.track, *options.fields}
    if named & set(row.cells):
        return True
    if not (values := row.values):
        return True
    # A name may be a number, such as a year, but most columns of values have a word above them.
    words = {n for n in _columns_of_values(below) - values if any(row.cells[n : n + 1])}
    return len(words) > len(values)


def _is_units(row: _Row, below: list[_Row]) -> bool:
    """Whether it has words above columns of values, and nothing above columns of words."""
    worded = {index for index, cell in enumerate(row.cells) if cell not in ("", "-")}
    valued = _columns_of_values(below)
    return bool(valued) and worded <= valued and row.filled > 1 and not row.values


def _columns_of_values(rows: list[_Row]) -> set[int]:
    return {index for row in rows[:10] for index in row.values}
