"""The features that GeoJSON and Esri JSON share."""

import polars as pl


def features(opening: str, fields: pl.DataFrame, geometry: pl.Series | None) -> bytes:
    """One object a line, with commas between."""
    return listed(each_feature(pl.lit(opening), fields, geometry))


def each_feature(opening: pl.Expr, fields: pl.DataFrame, geometry: pl.Series | None) -> pl.Series:
    """For each row, `{OPENING:FIELDS,"geometry":GEOMETRY}`."""
    attributes = fields.to_struct().struct.json_encode() if fields.width else pl.lit("{}")
    parts = [pl.lit("{"), opening, pl.lit(":"), attributes]
    if geometry is not None:
        parts += [pl.lit(',"geometry":'), geometry.fill_null("null")]
    return pl.select(pl.concat_str(*parts, pl.lit("}"))).to_series()


def listed(texts: pl.Series) -> bytes:
    text: str = texts.str.join(",\n").item()
    return text.encode()
