"""What a feed rejects of its typed rows as they arrive, and the records that it keeps of them."""

import json
from dataclasses import replace

import polars as pl

from wakeline.core.clock import vouch_for
from wakeline.core.columns import HIDDEN, TIME, TRACK
from wakeline.core.connector import Table
from wakeline.core.rejects import reject
from wakeline.core.units import HOUR, MINUTE
from wakeline.engine.early_rows import TOO_EARLY, too_early
from wakeline.engine.intake.decoding import number_in
from wakeline.engine.intake.key_watch import KeyWatch
from wakeline.formats.records import GEOMETRY, NUMBER, Records

_REASON = f"{HIDDEN}reason"


def judged(
    table: Table, records: Records, received: int, max_future: int | None, watch: KeyWatch
) -> Table:
    """The table of some records, which are numbered from 0, less the rows dated too far ahead."""
    rows, rejects, ahead = table.rows, table.rejects, None
    if (is_early := too_early(rows, received, max_future)) is not None:
        if is_early.all():
            vouch_for(rows[TIME][-1])
        dropped = number_in(rejects.filter("dropped")["place"])
        early = records.frame.remove(pl.col(NUMBER).is_in(dropped.implode())).filter(is_early)
        rejects = rejects.filter(~number_in(rejects["place"]).is_in(early[NUMBER].implode()))
        place = pl.format(f"{records.unit} {{}}", NUMBER)
        ahead = rows.filter(is_early).select(track=TRACK, reason=_why(pl.col(TIME) - received))
        early = early.with_columns(ahead["reason"].alias(_REASON))
        rows, rejects = (
            rows.filter(~is_early),
            pl.concat([rejects, reject(early, pl.col(_REASON), place)]),
        )
    if TRACK in rows:
        watch.saw_times(rows[TRACK], ahead, received)
    if rejects.height and GEOMETRY in records.frame:
        rejects = _as_features(rejects, records)
    return table if rejects is table.rejects else replace(table, rows=rows, rejects=rejects)


def all_rejected(records: Records, reason: str) -> pl.DataFrame:
    frame = records.frame.with_columns(pl.int_range(pl.len()).alias(NUMBER))
    rejects = reject(frame, reason, pl.format(f"{records.unit} {{}}", NUMBER))
    if GEOMETRY in frame:
        rejects = _as_features(rejects, replace(records, frame=frame))
    return rejects.with_columns(place=pl.lit(None, pl.String))


def lasting(reason: pl.Expr) -> pl.Expr:
    """A reason, less what changes as time passes."""
    return pl.when(reason.str.starts_with(TOO_EARLY)).then(pl.lit(TOO_EARLY)).otherwise(reason)


def _why(ahead: pl.Expr) -> pl.Expr:
    """In round figures, since a run logs one row for each reason."""

    def counted(unit: int, name: str) -> pl.Expr:
        return pl.format(f"{{}} {name}", ((ahead + unit // 2) // unit).clip(1))

    span = (
        pl.when(ahead < 50 * MINUTE)
        .then(counted(MINUTE, "min"))
        .when(ahead < 48 * HOUR)
        .then(counted(HOUR, "h"))
        .otherwise(counted(24 * HOUR, "days"))
    )
    hint = "Check the feed's `time_zone`, and the sender's clock."
    return pl.format(f"{TOO_EARLY} It is about {{}} ahead. {hint}", span)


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
