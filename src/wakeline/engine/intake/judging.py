"""What a feed rejects of its typed rows as they arrive, and the records that it keeps of them."""

import json
from dataclasses import replace

import polars as pl

from wakeline.core.connector import Table
from wakeline.core.rejects import reject
from wakeline.engine.early_rows import TOO_EARLY, too_early
from wakeline.engine.intake.decoding import number_in
from wakeline.formats.records import GEOMETRY, NUMBER, Records


def judged(table: Table, records: Records, received: int, max_future: int | None) -> Table:
    """The table of some records, which are numbered from 0, less the rows dated too far ahead."""
    rows, rejects = table.rows, table.rejects
    if (is_early := too_early(rows, received, max_future)) is not None:
        dropped = number_in(rejects.filter("dropped")["place"])
        early = records.frame.remove(pl.col(NUMBER).is_in(dropped.implode())).filter(is_early)
        rejects = rejects.filter(~number_in(rejects["place"]).is_in(early[NUMBER].implode()))
        place = pl.format(f"{records.unit} {{}}", NUMBER)
        rows, rejects = (
            rows.filter(~is_early),
            pl.concat([rejects, reject(early, TOO_EARLY, place)]),
        )
    if rejects.height and GEOMETRY in records.frame:
        rejects = _as_features(rejects, records)
    return table if rejects is table.rejects else replace(table, rows=rows, rejects=rejects)


def all_rejected(records: Records, reason: str) -> pl.DataFrame:
    frame = records.frame.with_columns(pl.int_range(pl.len()).alias(NUMBER))
    rejects = reject(frame, reason, pl.format(f"{records.unit} {{}}", NUMBER))
    if GEOMETRY in frame:
        rejects = _as_features(rejects, replace(records, frame=frame))
    return rejects.with_columns(place=pl.lit(None, pl.String))


def count_early(rejects: pl.DataFrame | None) -> int:
    return 0 if rejects is None else int((rejects["reason"] == TOO_EARLY).sum())


def _as_features(rejects: pl.DataFrame, records: Records) -> pl.DataFrame:
    """A record that is sent again must bring its geometry, which is none of its fields."""
    import shapely

    stored = records.frame[GEOMETRY].gather(number_in(rejects["place"]))
    shapes = shapely.from_wkb(stored.to_numpy(), on_invalid="ignore")
    geometry = pl.Series(shapely.to_geojson(shapes).tolist(), dtype=pl.String)
    crs = {"type": "name", "properties": {"name": records.crs}}
    stated = "" if records.crs in (None, "EPSG:4326") else f',"crs":{json.dumps(crs)}'
    opening = f'{{"type":"Feature"{stated},"properties":'
    feature = opening + rejects["record"] + ',"geometry":' + geometry + "}"
    is_wanted = rejects["dropped"] & feature.is_not_null()
    return rejects.with_columns(record=feature.zip_with(is_wanted, rejects["record"]))
