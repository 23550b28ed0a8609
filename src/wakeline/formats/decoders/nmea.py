"""NMEA 0183: the fixes of GPS receivers and the messages of AIS, apart or in one stream."""

import codecs
import re

import polars as pl

from wakeline.core.clock import wall_time
from wakeline.core.columns import INSTANT
from wakeline.core.errors import ConfigError, suggest
from wakeline.formats.decoders import ais, gps
from wakeline.formats.decoders.payload import Payload, RecordFaults
from wakeline.formats.decoders.tabulate import KNOWN
from wakeline.formats.records import NUMBER, Records, stem_of
from wakeline.plugin.inputs import InputOptions

GPS_SENTENCE = re.compile(gps.START.encode())
_ROOTS = ("ais", "gps")


def decode(payload: Payload, options: InputOptions) -> Records:
    if options.root not in (None, *_ROOTS):
        hint = suggest(options.root or "", _ROOTS)
        raise ConfigError(f"NMEA has no '{options.root}'.", "root", hint=hint)
    is_by_mmsi = options.name_of("mmsi") in options.track
    root = options.root or ("ais" if is_by_mmsi else None)
    data, faults = payload.read().removeprefix(codecs.BOM_UTF8), RecordFaults(payload, "line")
    if root == "gps" or (root is None and GPS_SENTENCE.search(data)):
        lines = _lines(data)
        fixes = gps.read(lines, faults)
        messages = ais.read(*_not_of_instruments(lines.clear() if root else lines), faults)
    else:
        sentences = data.splitlines()
        fixes, messages = None, ais.read(range(1, len(sentences) + 1), sentences, faults)

    # A feed keeps its keys, so the rows of one kind need those that the other has settled.
    known = set() if root else KNOWN.get()
    has_ais = not messages.is_empty() or options.name_of("mmsi") in known
    keys = {"track": "mmsi", "x": "lon", "y": "lat"}
    if fixes is None or (has_ais and fixes.is_empty()):
        is_mixed = options.name_of("fix_quality") in known
        frame = _beside_fixes(messages, payload) if is_mixed else messages
    elif has_ais:
        fixes = _named(fixes, payload).with_columns(mmsi="source")
        both = pl.concat([messages, fixes], how="diagonal_relaxed")
        frame = _beside_fixes(both.sort(NUMBER, maintain_order=True), payload)
    else:
        frame, keys["track"] = _named(fixes, payload), "source"
        # Messages that name no receiver may come from many.
        if payload.is_message and fixes["source"].has_nulls():
            del keys["track"]
    # With no time from a receiver or a logger, a live feed uses the time of receipt.
    if frame["time"].count() or (frame.is_empty() and not has_ais and fixes is not None):
        keys["time"] = "time"
    else:
        frame = frame.drop("time")
    return Records(frame, unit="line", crs="EPSG:4326", keys=keys, rejects=faults.rejects())


def _lines(data: bytes) -> pl.DataFrame:
    text = data.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    lines = pl.Series("line", [text]).str.split("\n").explode().str.strip_chars()
    numbered = pl.DataFrame([lines, pl.int_range(1, len(lines) + 1, eager=True).alias(NUMBER)])
    return numbered.filter(~lines.str.starts_with("#") & (lines != ""))


def _not_of_instruments(lines: pl.DataFrame) -> tuple[list[int], list[bytes]]:
    """AIS, and whatever else is no sentence and must be rejected."""
    line = lines["line"]
    is_wanted = line.str.contains(r"!..VD[MO]|\$PGHP") | ~line.str.contains(r"\$[A-Z]\w{2,9}[,*]")
    return lines[NUMBER].filter(is_wanted).to_list(), line.filter(is_wanted).cast(
        pl.Binary
    ).to_list()


def _named(fixes: pl.DataFrame, payload: Payload) -> pl.DataFrame:
    """The receivers of two files must not become one."""
    name = stem_of(payload.name) or "gps"
    fixes = fixes if fixes["port"].count() else fixes.drop("port")
    return fixes.with_columns(fixes["source"].fill_null(name))


def _beside_fixes(rows: pl.DataFrame, payload: Payload) -> pl.DataFrame:
    """AIS messages get the keys of fixes. In a file, their time is that of the fix before."""
    time = pl.col("time")
    heard = time.forward_fill().backward_fill()
    if payload.is_message:
        heard = time.fill_null(pl.lit(wall_time()).cast(INSTANT))
    return rows.with_columns(heard, source=pl.col("mmsi").cast(pl.String))
