"""Cuts the lines of one sender into messages that each decode alone, for `tcp` and `udp`."""

import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from typing import Literal

from wakeline.formats.decoders import gps
from wakeline.formats.decoders.ais import MOST_LINES_BETWEEN_PARTS
from wakeline.formats.decoders.nmea import GPS_SENTENCE
from wakeline.plugin import SECOND, Inbox, InputOptions, WakelineError

_SENTENCE = re.compile(rb"!..VD[MO],([1-9]),([1-9]),(\d*,\w?),")
# A tag block's group or station tells apart the parts that several receivers send at once.
_GROUP = re.compile(rb"[\\,]g:\d+-\d+-(\d+)")
_STATION = re.compile(rb"[\\,]s:([^,*]*)")
_NMEA = re.compile(rb"!..VD[MO],[1-9],|\$(?<![^\\\s]\$)[A-Z]{2}(?:RMC|GGA|GLL|GNS|GS[AV]|VTG|ZDA),")
_NOISE = re.compile(rb"(?>[^$]*[^\t -~])[^$]*")
# Satellites, depth, wind and the like.
_OF_INSTRUMENT = re.compile(rb"(?:\\[^$!]*\\)?\$(?!PGHP)[A-Z]\w{2,9}[,*][^!]*\Z")
_FROM = b"\\from:"
_RECEIVER = re.compile(gps.STATION.encode())
_CLOCK = re.compile(rb"(?:RMC|GGA|GNS|GLL(?:,[^,]*){4}),(\d{6}(?:\.\d+)?)")
_DATED = re.compile(rb"RMC,[^,]+,A(?:,[^,]*){6},\d{6}|ZDA,[^,]+,\d")

LONGEST_LINE = 2**20
# At 4,800 baud, the sentences of one fix take up to a second.
FIX_WAIT_S = 1.0
_MOST_SENTENCES_IN_FIX = 30
_MOST_RECEIVERS = 10_000
_DATE_HOLDS_S = 3_600

Reject = Callable[[bytes, str], None]


class _Table(bytes):
    """A header, and rows that each fit it."""


@dataclass
class _Fix:
    """The latest of one receiver."""

    lines: list[bytes] = field(default_factory=list)
    clock: float | None = None
    # The last sentence with a date, and when it came.
    dated: tuple[bytes, float] = (b"", 0.0)


class _GpsFixes:
    """Holds the sentences of a fix until the next begins, or none has come for a while.

    They leave with a tag block that names their sender, as they have no id of their own.
    """

    def __init__(self, sender: tuple[str, int]) -> None:
        self._tag = _FROM + f"{sender[0]}:{sender[1]}".encode()
        self._fixes: dict[bytes, _Fix] = {}
        # By receiver, the soonest first.
        self.due: dict[bytes, float] = {}

    def add(self, line: bytes) -> list[bytes]:
        """The lines of the fix that this one ends."""
        # Some receivers send binary messages between their sentences.
        line = line[noise.end() :] if (noise := _NOISE.match(line)) else line
        named, found, ready = _RECEIVER.search(line), _CLOCK.search(line), []
        receiver = named[1] or named[2] if named else b""
        if receiver not in self._fixes and len(self._fixes) >= _MOST_RECEIVERS:
            ready = self.overdue(math.inf)
            self._fixes.clear()
        fix = self._fixes.get(receiver) or self._fixes.setdefault(receiver, _Fix())
        clock = float(found[1]) if found else fix.clock
        is_next = abs((clock or 0) - (fix.clock or 0)) * SECOND > gps.SAME_FIX
        if (is_next and fix.clock is not None) or len(fix.lines) >= _MOST_SENTENCES_IN_FIX:
            ready += self._released(fix)
        fix.lines.append(line)
        fix.clock = clock
        self.due.pop(receiver, None)
        self.due[receiver] = time.monotonic() + FIX_WAIT_S
        return ready

    def overdue(self, now: float) -> list[bytes]:
        ready = []
        for receiver in list(takewhile(lambda each: self.due[each] <= now, self.due)):
            del self.due[receiver]
            ready += self._released(self._fixes[receiver])
        return ready

    def _released(self, fix: _Fix) -> list[bytes]:
        ready = [self._tag + b"\\" + line for line in fix.lines]
        if dated := next(filter(_DATED.search, fix.lines), None):
            fix.dated = dated, time.monotonic()
        elif fix.dated[0] and time.monotonic() - fix.dated[1] < _DATE_HOLDS_S:
            ready.insert(0, self._tag + b",earlier\\" + fix.dated[0])
        fix.lines, fix.clock = [], None
        return ready


class _AisParts:
    """Holds the parts of an AIS message until its last has come. Other sentences do not wait."""

    def __init__(self) -> None:
        # The number of the first part's line, the parts so far, and their lines.
        self._waiting: dict[tuple[bytes, ...], tuple[int, int, list[bytes]]] = {}
        # A $PGHP line gives the time of the sentence after it.
        self._time_line: list[bytes] = []
        self._number = 0

    def whole(self, lines: list[bytes]) -> list[bytes]:
        """The lines that are ready, with the parts of each message side by side.

        Those of a message that will never be whole are among them, for the decoder to reject.
        """
        ready: list[bytes] = []
        for line in lines:
            self._number += 1
            if line.startswith(b"$PGHP,1,"):
                self._time_line = [line]
                continue
            ready += self._overdue() if self._waiting else []
            ready += self._completed(line, [*self._time_line, line])
            self._time_line = []
        return ready

    def give_up(self) -> list[bytes]:
        """The unfinished messages."""
        return [b"\n".join(self._waiting.pop(key)[2]) for key in list(self._waiting)]

    def _completed(self, line: bytes, lines: list[bytes]) -> list[bytes]:
        sentence = _SENTENCE.search(line)
        if not sentence or sentence[1] == b"1":
            return lines
        source = _GROUP.search(line) or _STATION.search(line)
        key = (sentence[1], sentence[3], source[1] if source else b"")
        first, parts, earlier = self._waiting.pop(key, (self._number, 0, []))
        part = int(sentence[2])
        if part == 1:
            self._waiting[key] = (self._number, 1, lines)
            return earlier
        if part == parts + 1 and part < int(sentence[1]):
            self._waiting[key] = (first, part, earlier + lines)
            return []
        return earlier + lines

    def _overdue(self) -> list[bytes]:
        oldest = self._number - MOST_LINES_BETWEEN_PARTS
        keys = [key for key, (first, _, _) in self._waiting.items() if first < oldest]
        return [line for key in keys for line in self._waiting.pop(key)[2]]


class LineFramer:
    """Gives the same rows however a sender's bytes are cut into reads."""

    def __init__(self, options: InputOptions, sender: tuple[str, int] = ("", 0)) -> None:
        self._options = options
        self._unended = b""
        self._is_skipping = False
        self._is_first = True
        self._header: tuple[bytes, bytes] | None = None
        self.is_nmea = options.format == "nmea"
        self._parts, self._fixes = _AisParts(), _GpsFixes(sender)

    @property
    def is_holding(self) -> bool:
        """Whether `overdue` is yet to give something."""
        return bool(self._fixes.due)

    def overdue(self, now: float) -> list[bytes]:
        """The fixes that have waited long enough for more sentences, by `time.monotonic`."""
        return [b"\n".join(lines)] if (lines := self._fixes.overdue(now)) else []

    def add(self, data: bytes, reject: Reject) -> list[bytes]:
        """The messages that this data completes."""
        # The dot stands for what is yet to come, so that the last item is the unended line.
        *lines, unended = (self._unended + data + b".").splitlines()
        self._unended = unended[:-1]
        if self._is_skipping:
            self._is_skipping = not lines
            lines, self._unended = lines[1:], self._unended if lines else b""
        if len(self._unended) > LONGEST_LINE:
            lines.append(self._unended)
            self._unended, self._is_skipping = b"", True
        for line in [line for line in lines if len(line) > LONGEST_LINE]:
            reject(line, f"The line is over the limit of {LONGEST_LINE:,} bytes.")
            lines.remove(line)
        return self._messages(list(filter(bytes.strip, lines)))

    def end(self, reject: Reject) -> list[bytes]:
        """What is left when the connection ends."""
        last = self._unended.strip()
        # JSON and NMEA show whether they are whole. A number that was cut short does not.
        if last and not (last.startswith(b"{") or self.is_nmea or is_sentence(last)):
            reject(last, "The connection ended before the line did.")
            last = b""
        return (
            self._messages([last] if last else []) + self._parts.give_up() + self.overdue(math.inf)
        )

    def _messages(self, lines: list[bytes]) -> list[bytes]:
        if lines and self._is_first:
            self._is_first = False
            self._header = self._as_header(lines[0])
            lines = lines[1:] if self._header else lines
        if self._options.format is None and not self.is_nmea and _NMEA.search(b"\n".join(lines)):
            self.is_nmea = any(map(is_sentence, lines))
        if not self.is_nmea and not self._header:
            return lines
        return [each for kind, run in groupby(lines, self._kind) for each in self._of(kind, [*run])]

    def _of(self, kind: str, lines: list[bytes]) -> Iterator[bytes]:
        if kind == "nmea":
            if whole := self._parts.whole(lines):
                yield b"\n".join(whole)
        elif kind == "gps":
            if whole := [each for line in lines for each in self._fixes.add(line)]:
                yield b"\n".join(whole)
        elif self._header and kind == "row":
            yield _Table(b"\n".join([self._header[0], *lines]))
        elif self._header and kind == "odd row":
            yield from (self._header[0] + b"\n" + line for line in lines)
        elif kind != "unread":
            yield from lines

    def _kind(self, line: bytes) -> Literal["nmea", "gps", "row", "odd row", "other", "unread"]:
        """A line that could spoil the reading of its neighbours is sent without them."""
        if self.is_nmea and GPS_SENTENCE.search(line) and not line.startswith(b"#"):
            return "gps"
        if self.is_nmea and _OF_INSTRUMENT.match(line):
            return "unread"
        if self.is_nmea:
            return "nmea" if line.isascii() and line.decode().isprintable() else "other"
        if not self._header or (self._options.format is None and line.startswith(b"{")):
            return "other"
        header, delimiter = self._header
        if line == header:
            return "unread"
        is_even = line.count(delimiter) == header.count(delimiter) and line.count(b'"') % 2 == 0
        return "row" if is_even and self._is_text(line) else "odd row"

    def _is_text(self, line: bytes) -> bool:
        try:
            line.decode(self._options.encoding or "utf-8")
        except (UnicodeDecodeError, LookupError):
            return False
        return True

    def _as_header(self, line: bytes) -> tuple[bytes, bytes] | None:
        """The line and its delimiter, if it names fields."""
        from wakeline.formats.decoders import decode

        options = self._options
        if options.header is False or options.format not in (None, "delimited"):
            return None
        if options.format is None and (line.startswith(b"{") or is_sentence(line)):
            return None
        try:
            # Twice, since the decoder warns of a lone line.
            records = decode(line + b"\n" + line, options)
        except WakelineError:
            return None
        delimiter = str(records.derived.get("delimiter", options.delimiter))
        has_names = records.derived.get("header") and len(records.untyped) > 1
        return (line, delimiter.encode()) if options.header or has_names else None


def put(messages: list[bytes], inbox: Inbox) -> None:
    """Joins the rows below one header, and all fixes, as a message costs much to decode.

    Fixes go in by themselves, to be read with the keys that AIS beside them has settled.
    """
    others: list[bytes] = []
    for header, run in groupby((each for each in messages if not each.startswith(_FROM)), _header):
        parts = [each[len(header) :] for each in run]
        others += [header + b"".join(parts)] if header else parts
    if others:
        inbox.put(others)
    if fixes := [each for each in messages if each.startswith(_FROM)]:
        inbox.put([b"\n".join(fixes)])


def _header(message: bytes) -> bytes:
    return message[: message.index(b"\n")] if type(message) is _Table else b""


def is_sentence(line: bytes) -> bool:
    """A JSON record may quote one."""
    return not line.startswith(b"{") and bool(_NMEA.search(line))
