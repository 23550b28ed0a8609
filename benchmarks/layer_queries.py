"""Fill a layer through its live writer, and time queries of its FeatureServer over HTTP.

    python layer_queries.py DIR [--rows 50000000] [--tracks 10000]

DIR becomes a workspace. A layer that is already there is used again. The peer is Polars, reading
the same Delta table in this process with no HTTP and no JSON.
"""

import argparse
import os
import secrets
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import polars as pl
import workload

from wakeline.connectors.layer import LayerOutput
from wakeline.core.columns import INSTANT, TIME, TRACK, X, Y
from wakeline.core.output import SEQUENCE, Delivery
from wakeline.core.schema import KeyFields, Schema
from wakeline.core.units import DAY, HOUR, SECOND, to_datetime, wall_time
from wakeline.store.layers import NUMBER, LayerInfo, Layers

ROWS_MADE_AT_ONCE = 2_000_000
ROWS_A_STEP = 20_000
PAGE = 2_000
VIEW = (-74.02, 40.70, -73.96, 40.75)
KEYS = KeyFields(track=("id",), time=("t",), x="lon", y="lat")


def steps(rows: int, tracks: int) -> Iterator[pl.DataFrame]:
    rng = np.random.default_rng(1)
    for start in range(0, rows, ROWS_MADE_AT_ONCE):
        made = workload.fixes(rng, min(ROWS_MADE_AT_ONCE, rows - start), tracks)
        instant = pl.col("t").dt.epoch("us") + start // tracks * 10 * SECOND
        yield from made.with_columns(
            instant.cast(INSTANT),
            instant.alias(TIME),
            pl.col("id").alias(TRACK),
            pl.col("lon").alias(X),
            pl.col("lat").alias(Y),
            (pl.int_range(pl.len()) + start).alias(SEQUENCE),
        ).iter_slices(ROWS_A_STEP)


def fill(folder: Path, rows: int, tracks: int) -> None:
    output = LayerOutput.model_validate({"name": "fleet"}, context={"folder": folder})
    schema = Schema(dict(next(steps(tracks, tracks)).schema), KEYS)
    appender, seconds = output.appender(schema, Delivery("benchmark", folder)), 0.0
    for step in steps(rows, tracks):
        seconds += timed(lambda step=step: appender.append(step, None))
    seconds += timed(appender.close)
    Layers(folder / "layers").maintain(wall_time() + HOUR)
    print(f"Stored {rows / seconds:,.0f} rows a second, compaction included.")


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


@contextmanager
def served(folder: Path) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex()
    command = [sys.executable, "-m", "wakeline", "serve", str(folder), "--port", str(port)]
    client = httpx.Client(
        base_url=f"http://127.0.0.1:{port}",
        headers={"Authorization": f"Bearer {token}"},
        transport=httpx.HTTPTransport(retries=8),
        timeout=60,
    )
    with client, subprocess.Popen(command, env={**os.environ, "WAKELINE_TOKEN": token}) as server:
        try:
            client.get("/healthz")
            yield client
        finally:
            server.terminate()


def questions(info: LayerInfo) -> dict[str, tuple[dict[str, object], pl.Expr]]:
    """Each as a client asks it, and as the peer does."""
    assert info.time_extent
    first, last = info.time_extent
    day = first - first % DAY, first - first % DAY + DAY
    since, until = (f"TIMESTAMP '{to_datetime(each):%F %T}'" for each in day)
    start_ms = (first + last) // 2_000
    west, south, east, north = VIEW
    return {
        "One track's day": (
            {"where": f"id = 'V0000042' AND t >= {since} AND t < {until}"},
            (pl.col("id") == "V0000042") & pl.col(TIME).is_between(*day, closed="left"),
        ),
        "One map view's hour": (
            {"geometry": ",".join(map(str, VIEW)), "time": f"{start_ms},{start_ms + 3_600_000}"},
            pl.col(X).is_between(west, east)
            & pl.col(Y).is_between(south, north)
            & pl.col(TIME).is_between(start_ms * 1_000, start_ms * 1_000 + HOUR),
        ),
        "The last page": ({"resultOffset": info.rows - PAGE}, pl.col(NUMBER) > info.rows - PAGE),
    }


def fetch(client: httpx.Client, asked: dict[str, object]) -> tuple[int, int]:
    """Every page. Gives the numbers of rows and of requests."""
    rows, requests, more = 0, 0, True
    while more:
        page = {"f": "json", "outFields": "*", "resultOffset": rows, **asked}
        reply = client.get("/rest/services/fleet/FeatureServer/0/query", params=page).json()
        rows, requests = rows + len(reply["features"]), requests + 1
        more = reply.get("exceededTransferLimit")
    return rows, requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--tracks", type=int, default=10_000)
    args = parser.parse_args()

    layers = Layers(args.folder / "layers")
    if not layers.open("fleet"):
        fill(args.folder, args.rows, args.tracks)
    info = layers.open("fleet").info()
    print(f"{info.rows:,} rows, {info.bytes / 1e6:,.0f} MB")
    with served(args.folder) as client:
        for title, (asked, condition) in questions(info).items():
            peer = pl.scan_delta(str(info.history)).filter(condition)
            cold = timed(lambda asked=asked: fetch(client, asked))
            ours = statistics.median(timed(lambda a=asked: fetch(client, a)) for _ in range(5))
            theirs = statistics.median(timed(peer.collect) for _ in range(3))
            rows, requests = fetch(client, asked)
            assert rows == peer.collect().height, "the peer found other rows"
            print(
                f"{title}: {rows:,} rows in {requests} requests, {ours:.3f} s "
                f"({cold:.3f} s at first); {ours / theirs:.1f} times the peer's time"
            )


if __name__ == "__main__":
    main()
