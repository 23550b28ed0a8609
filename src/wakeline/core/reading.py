"""The settings that every feed and source takes: how its data becomes rows."""

import zoneinfo
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from wakeline.core.component import Component, FieldName, OneOrMore, Options
from wakeline.core.errors import suggest
from wakeline.core.location import LocationOption
from wakeline.core.units import Duration

FILE_NAME = "{file_name}"
# For `geometry` and `time`: there is none, so derive none.
NONE = "none"

Format = Literal[
    "delimited",
    "json",
    "geojson",
    "esrijson",
    "rss",
    "xml",
    "shapefile",
    "parquet",
    "geopackage",
    "gpx",
    "gtfs_realtime",
    "nmea",
]


class FieldOptions(Options):
    type: Literal["text", "int", "float", "bool", "time", "drop"] | None = None
    """The field's type, or `drop` to leave it out."""
    rename: str | None = None
    """A new name, which key fields and steps then use."""
    missing: OneOrMore[Any] = ()
    """Values that mean null."""


def _type_alone(value: object) -> object:
    return {"type": value} if isinstance(value, str) else value


def _file_name_unquoted(value: object) -> object:
    """YAML reads `{file_name}` as a mapping."""
    return FILE_NAME if value == {"file_name": None} else value


def _known_zone(name: str) -> str:
    if name != "UTC" and name not in (known := zoneinfo.available_timezones()):
        cities = {zone.rpartition("/")[2].casefold(): zone for zone in sorted(known)}
        hint = suggest(cities.get(name.casefold(), name), sorted(known))
        raise ValueError(f"'{name}' is not a time zone such as Europe/Berlin. {hint}")
    return name


TimeZone = Annotated[str, AfterValidator(_known_zone)]


class InputOptions(Component):
    """Whatever is left out is derived from the data."""

    format: Format | None = None
    """How the data is written. Gzip is undone first."""
    delimiter: str | None = None
    """The character between the fields of delimited text."""
    header: bool | None = None
    """Whether delimited text has a row of field names."""
    encoding: str | None = None
    """The character set of text, or of a Shapefile's fields."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of numbers in text, where `1,234` could be read either way."""
    root: str | None = None
    """The dotted path to the records in JSON or XML, or `.` for the whole document. In JSON, `*`
    stands for each member of an object. It also picks a GeoPackage's table, and GPX's `trk`, `wpt`
    or `rte`."""
    flatten: bool = True
    """Whether nested names are joined with `_` into fields of their own."""
    fields: dict[str, Annotated[FieldOptions, BeforeValidator(_type_alone)]] = Field(default={})
    """Per field a type (`text`, `int`, `float`, `bool`, `time`), `drop`, or
    `{type, rename, missing}`."""
    x: FieldName | None = None
    """The field with the longitude or easting."""
    y: FieldName | None = None
    """The field with the latitude or northing."""
    z: FieldName | None = None
    """The field with the height in metres."""
    geometry: FieldName | None = None
    """A field of WKT, WKB, GeoJSON or Esri JSON; `none` for a plain table."""
    radius: str | None = None
    """Makes circles of points and corridors of lines: `500 m`, or a field and its unit."""
    crs: str | None = None
    """The coordinate system, where the data does not say. WGS 84 by default."""
    time: OneOrMore[FieldName] = ()
    """The field with the time, or several: date and time; year, month, day, hour. With `none`,
    a feed uses the time of receipt."""
    end_time: OneOrMore[FieldName] = ()
    """The field or fields with the time at which a row stops counting."""
    time_format: str | None = None
    """`epoch_s`, `epoch_ms`, or a pattern such as `%d/%m/%Y` or `dd/MM/yyyy`."""
    time_zone: TimeZone = "UTC"
    """The zone of times that have no offset."""
    track: OneOrMore[Annotated[FieldName, BeforeValidator(_file_name_unquoted)]] = ()
    """The field or fields that tell tracks apart, or `{file_name}`."""
    id: FieldName | None = None
    """The field that identifies a fence. By default `id` if that is unique, else the row number."""
    max_future: Duration | None = None
    """Rejects a track's rows dated more than this after their receipt. 10 min for rows that
    arrive live; no limit for files."""
    sample: list[Any] | LocationOption | None = None
    """A file or rows to derive the fields from, for a feed that has sent none."""

    def name_of(self, field: str) -> str:
        """What a field of the data is called after `rename`."""
        setting = self.fields.get(field)
        return setting.rename if setting and setting.rename else field
