"""Small bodies that stand for a huge table, each with words from its refusal."""

import gzip
import io
import sqlite3
import zipfile
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

# Unpacked. Below 16 MiB, a body is not refused for how well it packs.
SIZE = 16 * 10**6


def packed(unit, before=b"", after=b"", size=SIZE):
    return gzip.compress(before + unit * (size // len(unit)) + after, 1)


def zipped(files):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as out:
        for name, content in files.items():
            out.writestr(name, content)
    return stream.getvalue()


def parquet(column, groups=1, **settings):
    table, stream = pa.table({"a": column}), io.BytesIO()
    settings = {"compression": "zstd", "write_statistics": False, "store_schema": False, **settings}
    with pq.ParquetWriter(stream, table.schema, **settings) as writer:
        for _ in range(groups):
            writer.write_table(table)
    return stream.getvalue()


def long_lists():
    return parquet(pa.ListArray.from_arrays([0, 10**6], np.zeros(10**6, np.int64)), 50)


def one_text(count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), ["x" * 10**4])


def sparse(form, keys=1000):
    """Many keys, of which each record has one."""
    return b"".join(form % (n, b"x" * 20) for n in range(keys))


def geopackage(column):
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(f"""
            PRAGMA application_id = {int.from_bytes(b"GPKG")};
            CREATE TABLE gpkg_contents AS SELECT 't' AS table_name, 'attributes' AS data_type;
            CREATE TABLE t (fid INTEGER PRIMARY KEY);
            WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n LIMIT 30000)
            INSERT INTO t SELECT i FROM n;
            ALTER TABLE t ADD COLUMN {column}""")
        return database.serialize()


GTFS_HEADER = b"\x0a\x05\x0a\x032.0"
DELTA = {"use_dictionary": False, "column_encoding": {"a": "DELTA_BYTE_ARRAY"}}
BOMBS = {
    "one line over and over": (lambda: gzip.compress(b"a van,a time\n" * 4 * 10**6), "unpacks"),
    "empty lines of JSON": (lambda: packed(b"{}\n"), "nearly empty"),
    "the same in a zip": (lambda: zipped({"a.jsonl": b"{}\n" * (SIZE // 3)}), "nearly empty"),
    "an array of empty objects": (lambda: packed(b"{},", b"[", b"{}]"), "nearly empty"),
    "an array of empty arrays": (lambda: packed(b"[],", b"[", b"[]]"), "nearly empty"),
    "broken lines of JSON": (
        lambda: packed(b'{"id": "a van", "speed": ?}\n', size=10**7),
        "cannot be read",
    ),
    "one long array": (lambda: packed(b"1,", b"[", b"1]", 10**7), "5,000 fields"),
    "sparse lines": (lambda: packed(sparse(b'{"k%d":"%s"}\n')), "cells"),
    "sparse tags": (lambda: packed(sparse(b'{"id":"van","t":{"k%d":"%s"}}\n', 500)), "cells"),
    "a sparse array": (lambda: packed(sparse(b'{"k%d":"%s"},'), b'{"rows":[', b"{}]}"), "cells"),
    "a long name": (lambda: b'{"%s":{%s"a":1}}' % (b"n" * 10**4, sparse(b'"k%d":"%s",')), "name"),
    "a long id": (
        lambda: b'{"%s":[%s{}]}' % (b"1" * 10**4, b'{"lon":1,"lat":2},' * 10**4),
        "id|name",
    ),
    "empty lines of CSV": (lambda: packed(b"\n", b"a,b\n1,2\n"), "nearly empty"),
    "short lines of CSV": (lambda: packed(b"1\r", b"a\r"), "nearly empty"),
    "empty cells": (lambda: packed(b"," * 999 + b"\n", b"a," * 999 + b"a\n"), "cells"),
    "a wide header": (lambda: packed(b"a,", after=b"\n1\n"), "separators"),
    "a wide row": (
        lambda: packed(b"ab,", b"id,b\n" + b",\n" * 10**5, size=10**7),
        "5,000 fields",
    ),
    "a long header": (lambda: packed(b"1" * 20 + b"\n", b"n" * 10**4 + b"\n", size=10**6), "name"),
    "empty elements": (lambda: packed(b"<r/>", b"<a>", b"</a>"), "nearly empty"),
    "sparse elements": (lambda: packed(sparse(b'<r k%d="%s"/>'), b"<a>", b"</a>"), "cells"),
    "a long track name": (
        lambda: packed(
            b'<trkpt lon="1" lat="2"/>',
            b"<gpx><trk><name>%s</name><trkseg>" % (b"n" * 10**4),
            b"</trkseg></trk></gpx>",
            10**5,
        ),
        "name",
    ),
    "empty vehicles": (lambda: packed(b"\x12\x02\x22\x00", GTFS_HEADER), "nearly empty"),
    "a huge entity": (
        lambda: packed(b"\x22\x00", GTFS_HEADER + b"\x12\x80\x80\x80\x04", size=2**23),
        "entity",
    ),
    "empty lines of NMEA": (lambda: packed(b"!\n", b"!AIVDM,1,1,\n"), "nearly empty"),
    "long lists": (long_lists, "values"),
    "a text in a dictionary": (lambda: parquet(one_text(10**5)), "values"),
    "the same in a list": (
        lambda: parquet(pa.ListArray.from_arrays([0, 10**5], one_text(10**5))),
        "values",
    ),
    "a text as a shared prefix": (
        lambda: parquet(pa.array(["x" * 10**4] * 200), 200, **DELTA),
        "values",
    ),
    "wide nulls": (lambda: parquet(pa.nulls(100, pa.binary(10**5)), 30), "values"),
    "many rows": (lambda: parquet(np.zeros(10**6), 4), "rows"),
    "a long default": (lambda: geopackage(f"a TEXT DEFAULT '{'x' * 10**4}'"), "default"),
    "a computed column": (lambda: geopackage("a BLOB AS (zeroblob(10000))"), "computed"),
}
