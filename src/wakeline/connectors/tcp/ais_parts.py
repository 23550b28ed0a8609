"""Holds the parts of an AIS message until its last has come. Other sentences do not wait."""

import re

from wakeline.formats.decoders.nmea_sentences import MOST_LINES_BETWEEN_PARTS

SENTENCE = re.compile(rb"!..VD[MO],([1-9]),([1-9]),(\d*,\w?),")
# A tag block's group or station tells apart the parts that several receivers send at once.
_GROUP = re.compile(rb"[\\,]g:\d+-\d+-(\d+)")
_STATION = re.compile(rb"[\\,]s:([^,*]*)")


class AisParts:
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
        sentence = SENTENCE.search(line)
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
