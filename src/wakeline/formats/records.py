"""What a decoder hands on: the records of one file or message, not yet typed or keyed."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import polars as pl

from wakeline.core.columns import HIDDEN
from wakeline.core.rejects import no_rejects

# Int64, from 1: each record's line or number, for messages.
NUMBER = f"{HIDDEN}number"
# WKB in `Records.crs`, perhaps with z: the geometry of a format that has its own.
GEOMETRY = f"{HIDDEN}geometry"
# Every row of a feed pays for each of its fields, for good.
MOST_FEED_FIELDS = 1_000
JSON_FORMATS = ("json", "geojson", "esrijson")


@dataclass(frozen=True)
class Records:
    # The user's fields and NUMBER, and GEOMETRY where the format has one.
    frame: pl.DataFrame
    # The file's name, or "" for a message.
    name: str = ""
    # What NUMBER counts: "line", "record", "feature".
    unit: str = "record"
    # Fields of text whose real type the format does not say, as in CSV and XML.
    untyped: frozenset[str] = frozenset()
    # The coordinate system, where the data states it or the format fixes it.
    crs: str | None = None
    # Key fields that the format fixes, by setting: {"time": "timestamp", "track": "mmsi"}.
    keys: Mapping[str, str] = field(default_factory=dict)
    # The settings that were derived: {"format": "delimited", "delimiter": ";"}.
    derived: Mapping[str, str | bool] = field(default_factory=dict)
    # Whether the file goes on beyond these records.
    is_sample: bool = False
    # Records that could not be parsed.
    rejects: pl.DataFrame = field(default_factory=no_rejects)
