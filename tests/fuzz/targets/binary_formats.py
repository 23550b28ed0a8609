"""The decoders of bytes. The seeds are written by Wakeline's own encoders where it has one."""

import gzip
import io
import json
import tempfile
import zipfile
from pathlib import Path

import polars as pl
import shapely
from google.transit import gtfs_realtime_pb2

from tests.formats.encoders.samples import NOON, every_type, placed, write
from tests.fuzz.target import target
from tests.fuzz.targets.reading import read_both_ways

_FIELDS = {"name": ["a", "é"], "n": [1, None], "time": [NOON, NOON]}
_ROWS = placed(_FIELDS, "POLYGON ((1 1, 4 1, 4 4, 1 1))", "POLYGON ((5 5, 6 5, 6 6, 5 5))")
_CSV = b"id,lon,lat\na,10,50\n"
_SHAPEFILE = (".shp", ".shx", ".dbf", ".prj")


def _written(rows, *endings):
    with tempfile.TemporaryDirectory() as folder:
        path = write(Path(folder, f"a{endings[0]}"), rows, batch=2)
        return [path.with_suffix(ending).read_bytes() for ending in endings]


def _zipped(files, method=zipfile.ZIP_STORED):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return packed.getvalue()


def _parquet(rows, **settings):
    rows.write_parquet(data := io.BytesIO(), compression="uncompressed", **settings)
    return data.getvalue()


def _vehicles():
    vehicle = {
        "vehicle": {"id": "bus", "label": "7"},
        "position": {"latitude": 50, "longitude": 10, "speed": 3, "odometer": 9},
        "trip": {"trip_id": "t", "direction_id": 1, "schedule_relationship": 1},
        "current_status": 1,
        "timestamp": 1768464000,
    }
    header = {"gtfs_realtime_version": "2.0", "timestamp": 1768464000}
    feed = gtfs_realtime_pb2.FeedMessage(header=header, entity=[{"id": "1", "vehicle": vehicle}])
    return feed.SerializeToString()


gtfs_target = target([_vehicles()])(read_both_ways)
packed_target = target(
    [gzip.compress(_CSV, mtime=0), _zipped({"a/b.csv": _CSV, "readme": b""}, zipfile.ZIP_DEFLATED)]
)(read_both_ways)
parquet_target = target(
    [_written(_ROWS, ".parquet"), _parquet(pl.DataFrame(_FIELDS)), _parquet(every_type())]
)(read_both_ways)
geopackage_target = target([_written(_ROWS, ".gpkg")])(read_both_ways)


def _geo(name, **described):
    return json.dumps({"primary_column": name, "columns": {name: described}})


@target(
    [
        [_geo(name, **described), shapely.LineString([(1, 1), (2, 2)]).wkb]
        for name, described in {
            "wkb": {"encoding": "WKB", "covering": {"bbox": {"xmin": ["box", "x"]}}},
            "box": {"encoding": "point", "crs": {"id": {"authority": "EPSG", "code": 3857}}},
        }.items()
    ],
    ["wkb", "box", "n", "point", "polygon", "multipoint"],
)
def geoparquet_target(geo, wkb):
    rows = pl.DataFrame({"n": [1], "wkb": [wkb], "box": [{"x": 1.0, "y": 2.0}]})
    read_both_ways(_parquet(rows, metadata={"geo": geo}))


@target([_written(_ROWS, *_SHAPEFILE), _written(placed(_FIELDS), *_SHAPEFILE)])
def shapefile_target(*files):
    read_both_ways(_zipped({f"a{end}": data for end, data in zip(_SHAPEFILE, files, strict=True)}))
