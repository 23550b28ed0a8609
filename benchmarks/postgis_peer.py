"""Count per-fence enters and exits in a workload.py folder with PostGIS, and time the query.

    python postgis_peer.py DIR        (starts the server that the tests use)

Loading the tables and indexing the fences are not timed.
"""

import json
import sys
import time
from contextlib import closing
from pathlib import Path

import polars as pl
import psycopg
import pytest

sys.path.append(str(Path(__file__).parent.parent))
from tests import servers

# Rows are grouped by track, so the fence that PostGIS has prepared is often the next one needed.
QUERY = """
WITH numbered AS (
    SELECT id, place, row_number() OVER w AS n, lead(t) OVER w IS NOT NULL AS has_next
    FROM fixes WINDOW w AS (PARTITION BY id ORDER BY t)
), hits AS (
    SELECT id, n, has_next, name FROM numbered JOIN fences ON ST_Intersects(shape, place)
), runs AS (
    SELECT n, has_next, lag(n) OVER w AS earlier, lead(n) OVER w AS later
    FROM hits WINDOW w AS (PARTITION BY id, name ORDER BY n)
)
SELECT count(*) FILTER (WHERE n > 1 AND earlier IS DISTINCT FROM n - 1),
       count(*) FILTER (WHERE has_next AND later IS DISTINCT FROM n + 1)
FROM runs
"""


def load(database: psycopg.Connection, folder: Path) -> None:
    database.execute("""
        CREATE TABLE fences (name text, shape geometry);
        ALTER TABLE fences ALTER shape SET STORAGE MAIN;
        CREATE TABLE fixes (
            id text COLLATE "C", t timestamptz, lon float8, lat float8,
            place geometry GENERATED ALWAYS AS (ST_SetSRID(ST_MakePoint(lon, lat), 4326)) STORED
        )""")
    with database.cursor().copy("COPY fixes FROM STDIN (FORMAT csv, HEADER)") as copy:
        copy.write(pl.read_parquet(folder / "fixes.parquet").write_csv())
    features = json.loads((folder / "fences.geojson").read_text())["features"]
    database.cursor().executemany(
        "INSERT INTO fences VALUES (%s, ST_GeomFromGeoJSON(%s::text))",
        [(each["properties"]["name"], json.dumps(each["geometry"])) for each in features],
    )
    database.execute("CREATE INDEX ON fences USING gist (shape); ANALYZE; SET work_mem = '1GB'")


def main() -> None:
    with closing(servers.postgis.__wrapped__()) as server:
        try:
            url = next(server)
        except pytest.skip.Exception as missing:
            print(f"skipped: {missing}")
            return
        with psycopg.connect(url, autocommit=True) as database:
            load(database, Path(sys.argv[1]))
            started = time.perf_counter()
            events = database.execute(QUERY).fetchall()[0]
            print(*events, time.perf_counter() - started)


if __name__ == "__main__":
    main()
