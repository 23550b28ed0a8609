"""What the engine's own saved state says is open. It is the truth, whatever a step emits."""

import time

import polars as pl

from wakeline.engine.tracks.clock import ACTIVE
from wakeline.store.checkpoints import saved_tables
from wakeline.store.database import Database
from wakeline.tools.detect_incidents import OPEN
from wakeline.tools.geofence.layout import VISITING
from wakeline.workspace.activity.logs import INCIDENTS

_IS_ACTIVE = pl.col("clock").struct.field("status") == ACTIVE


def open_incidents(database: Database, step: str) -> pl.DataFrame:
    incident = pl.col("tool.incident").struct
    start = pl.when(_IS_ACTIVE & (incident.field("phase") == OPEN)).then(incident.field("start"))
    tables = [
        table.select(step=pl.lit(step), track="track", start=start)
        for table in saved_tables(database, f"{step}/incidents")
    ]
    rows = pl.concat([pl.DataFrame(schema=INCIDENTS), *reversed(tables)])
    return rows.unique("track", keep="last", maintain_order=True).drop_nulls("start")


def open_visits(
    database: Database, step: str, track: str, deadline: float
) -> list[tuple[str, int]] | None:
    """The fence and start of each. None if the track was not found in time."""
    for table in saved_tables(database, f"{step}/visits"):
        if (own := table.filter(pl.col("track") == track)).height:
            found = own.tail(1).filter(_IS_ACTIVE)["pool"].to_list()
            stays = [stay for each in found for stay in each or ()]
            return [(stay["fence"], stay["start"]) for stay in stays if stay["phase"] >= VISITING]
        if time.monotonic() > deadline:
            return None
    return []
