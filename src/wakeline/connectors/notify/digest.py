"""A batch run as one message: a table of its rows, and its files.

The queue holds all of it as one row, so a message that has to wait keeps the files of its own run.
It is laid out only when it is sent, to suit the service.
"""

import hashlib
import html
import io
import mimetypes
import zipfile
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self
from zoneinfo import ZoneInfo

import polars as pl
from pydantic import BaseModel

from wakeline.connectors.template import as_text, template_rows
from wakeline.core.clock import wall_time
from wakeline.core.schema import free_name
from wakeline.core.units import to_datetime
from wakeline.formats.encoders import json_lines
from wakeline.plugin import HIDDEN, INSTANT, NOW, REVISION, RunError, Schema
from wakeline.plugin.output import REVISION_FIELD, Digest, Occasion

if TYPE_CHECKING:
    from apprise import NotifyBase

# `_Contents` as JSON, and the bytes of its attachments.
CONTENTS, _FILES = f"{HIDDEN}digest", f"{HIDDEN}files"
DIGEST_SCHEMA = Schema(
    {
        **dict.fromkeys(("analytic", "period"), pl.String()),
        "count": pl.Int64(),
        "run_time": INSTANT,
        NOW: pl.Int64(),
        CONTENTS: pl.String(),
        _FILES: pl.List(pl.Binary),
    }
)

MB = 1_000_000
_LONGEST_CELL = 200
_DECIMALS = 6
# A file that is more times too large than this is not worth zipping.
_BEST_SQUEEZE = 20
# Chat services that take HTML know no tables, and take only short messages.
_ROOM_OF_MAIL = 30_000
# In bytes a second, an uplink over which files must still get through.
_SLOW_UPLINK = 50_000
_TABLE = '<table border="1" cellpadding="4" style="border-collapse:collapse;border-color:#ccc">'


class _Contents(BaseModel, defer_build=True):
    version: int = 1
    header: list[str]
    is_number: list[bool]
    # The first of `count`.
    rows: list[list[str]]
    count: int
    attached: list[str]
    notes: list[str]
    # Whether it takes the place of an earlier message about the same period.
    is_changed: bool


class TableDigest(Digest):
    schema = DIGEST_SCHEMA

    def __init__(
        self,
        schema: Schema,
        occasion: Occasion,
        *,
        max_rows: int,
        max_bytes: int,
        send_empty: bool,
        shows_revision: bool,
    ) -> None:
        self._occasion, self._max_rows, self._max_bytes = occasion, max_rows, max_bytes
        self._send_empty, self._names = send_empty, {name: name for name in schema.fields}
        if shows_revision:
            self._names[REVISION] = free_name(REVISION_FIELD, schema.fields)
        self._shown, self._count = self._table(schema.empty()), 0
        self._hash = hashlib.blake2b(digest_size=16)

    def add(self, rows: pl.DataFrame) -> None:
        table = self._table(rows)
        self._hash.update(json_lines(table, Schema(dict(table.schema))))
        self._count += table.height
        if room := self._max_rows - self._shown.height:
            self._shown = pl.concat([self._shown, table.head(room)], how="vertical_relaxed")

    @property
    def fingerprint(self) -> str:
        return self._hash.hexdigest()

    def row(self, *, is_changed: bool) -> pl.DataFrame | None:
        if not (self._count or self._send_empty or is_changed):
            return None
        occasion, shown = self._occasion, self._shown
        files, notes = _fitted(occasion.files, self._max_bytes)
        times = [name for name, kind in shown.schema.items() if kind == INSTANT]
        if times and self._count:
            notes.insert(0, f"Times are in {occasion.time_zone}.")
        spelt = shown.with_columns(_local(shown[name], occasion.time_zone) for name in times)
        rows = template_rows(spelt, Schema(dict(spelt.schema))) if shown.height else ()
        contents = _Contents(
            header=[_cell(name) for name in shown.columns],
            is_number=[kind.is_numeric() for kind in shown.dtypes],
            rows=[[_cell(each) for each in row.values()] for row in rows],
            count=self._count,
            attached=[name for name, _ in files],
            notes=notes,
            is_changed=is_changed,
        )
        values = {
            "analytic": occasion.analytic,
            "period": _period(occasion),
            "count": self._count,
            "run_time": to_datetime(occasion.run_context.run_time),
            NOW: wall_time(),
            CONTENTS: contents.model_dump_json(),
            _FILES: [data for _, data in files],
        }
        return pl.DataFrame({n: [each] for n, each in values.items()}, dict(self.schema.columns))

    def _table(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Rounded, so that a change which nobody would see is none."""
        if REVISION in self._names and REVISION not in rows:
            rows = rows.with_columns(pl.lit(None, pl.String).alias(REVISION))
        columns = (rows[name].alias(title) for name, title in self._names.items())
        return pl.DataFrame([c.round(_DECIMALS) if c.dtype.is_float() else c for c in columns])


def _local(times: pl.Series, zone: str) -> pl.Series:
    pattern = "%F %T" if times.dt.second().cast(pl.Boolean).any() else "%F %R"
    return times.dt.convert_time_zone(zone).dt.to_string(pattern)


def _cell(value: object) -> str:
    text = " ".join(as_text(value).split())
    return text if len(text) <= _LONGEST_CELL else f"{text[: _LONGEST_CELL - 1]}…"


def _period(occasion: Occasion) -> str:
    def local(instant: int) -> datetime:
        return to_datetime(instant).astimezone(ZoneInfo(occasion.time_zone))

    if not occasion.period:
        return f"{local(occasion.run_context.run_time):%Y-%m-%d %H:%M %Z}"
    start, end = map(local, occasion.period)
    # Where the clocks change at midnight, a day may start at 01:00.
    if all(local(each - 1).date() != local(each).date() for each in occasion.period):
        first, last = start.date(), end.date() - timedelta(1)
        return f"{first}" if first == last else f"{first} to {last}"
    return f"{start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M %Z}"


def _fitted(paths: Sequence[Path], room: int) -> tuple[list[tuple[str, bytes]], list[str]]:
    """The files that fit, if need be zipped, and a note on each that does not."""
    files, notes = {}, []
    try:
        # Small ones first, so that no large one crowds them out.
        for size, path in sorted((path.stat().st_size, path) for path in paths):
            if size <= room:
                files[path] = path.name, path.read_bytes()
            elif size <= room * _BEST_SQUEEZE and len(zipped := _zipped(path)) <= room:
                files[path] = f"{path.name}.zip", zipped
            else:
                notes.append(f"Too large to attach: {path.name} ({size / MB:,.1f} MB).")
                continue
            room -= len(files[path][1])
    except OSError as error:
        raise RunError(f"Cannot attach '{error.filename}': {error.strerror}.", "attach") from None
    return [files[path] for path in paths if path in files], notes


def _zipped(path: Path) -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(path, path.name)
    return data.getvalue()


@dataclass(frozen=True)
class QueuedDigest:
    contents: _Contents
    files: Sequence[bytes]

    @classmethod
    def of(cls, row: pl.DataFrame) -> Self:
        return cls(_Contents.model_validate_json(row[CONTENTS][0]), row[_FILES][0].to_list())

    def without_files(self, why: str) -> Self:
        if not self.files:
            return self
        notes = [*self.contents.notes, f"Not attached, {why}: {', '.join(self.contents.attached)}."]
        return type(self)(self.contents.model_copy(update={"attached": [], "notes": notes}), [])

    @contextmanager
    def for_service(self, service: "NotifyBase", title: str, text: str) -> Iterator[dict[str, Any]]:
        """The arguments of its `notify`. `text` goes above the table."""
        from apprise import AppriseAttachment, NotifyFormat
        from apprise.attachment.file import AttachFile

        own = self
        if not service.attachment_support:
            own = self.without_files("as this service takes no files")
        takes_html = service.resolve_format(NotifyFormat.HTML) == NotifyFormat.HTML
        if takes_html and service.body_maxlen >= _ROOM_OF_MAIL:
            body, form = _as_html(own.contents, text), NotifyFormat.HTML
        else:
            shares_room = service.title_maxlen <= 0 or service.overflow_amalgamate_title
            room = service.body_maxlen - (len(title) + 2) * shares_room
            body, form = _as_text(own.contents, text, room), NotifyFormat.TEXT

        upload_s = sum(map(len, own.files)) / _SLOW_UPLINK
        service.socket_connect_timeout = max(service.socket_connect_timeout, upload_s)
        service.socket_read_timeout = max(service.socket_read_timeout, upload_s)
        # Some services open an attachment by its path.
        with TemporaryDirectory(prefix="wakeline-") as folder:
            files = AppriseAttachment()
            for number, (name, data) in enumerate(
                zip(own.contents.attached, own.files, strict=True)
            ):
                (path := Path(folder, str(number))).write_bytes(data)
                file = AttachFile(str(path), name=name, mimetype=_media_type(name))  # type: ignore[no-untyped-call]
                files.add(file)
            yield {"title": title, "body": body, "body_format": form, "attach": files or None}


def _media_type(name: str) -> str:
    return mimetypes.guess_type(name)[0] or "application/octet-stream"


def _footer(contents: _Contents, shown: int) -> list[str]:
    if not contents.count:
        return ["There are no rows.", *contents.notes]
    cut = [f"Rows shown: {shown:,} of {contents.count:,}."] * (shown < contents.count)
    return [*cut, *contents.notes]


def _as_html(contents: _Contents, text: str) -> str:
    def paragraph(words: str) -> str:
        return f"<p>{'<br>'.join(map(html.escape, words.splitlines()))}</p>"

    def line(tag: str, cells: Sequence[str]) -> str:
        sides = (["left", "right"][each] for each in contents.is_number)
        pairs = zip(sides, map(html.escape, cells), strict=True)
        return f"<tr>{''.join(f'<{tag} align={side}>{cell}</{tag}>' for side, cell in pairs)}</tr>"

    parts = [paragraph(text)] if text else []
    if contents.rows:
        parts += [_TABLE, line("th", contents.header)]
        parts += [*(line("td", each) for each in contents.rows), "</table>"]
    return "\n".join([*parts, *map(paragraph, _footer(contents, len(contents.rows)))])


def _as_text(contents: _Contents, text: str, room: int) -> str:
    """With as many whole rows as fit."""
    lines = [" | ".join(each) for each in (contents.header, *contents.rows)]

    def with_rows(shown: int) -> str:
        table = lines[: shown + 1] if shown else []
        return "\n".join([*filter(None, [text]), *table, *_footer(contents, shown)])

    if len(whole := with_rows(len(contents.rows))) <= room:
        return whole
    fitting = bisect_right(range(1, len(contents.rows)), room, key=lambda n: len(with_rows(n)))
    return with_rows(fitting)
