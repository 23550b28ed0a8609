"""The features that GeoJSON and Esri JSON share."""

import polars as pl

# Or else each row's as a JSON object.
Fields = pl.DataFrame | pl.Series


def features(opening: str, fields: Fields, geometry: pl.Series | None) -> bytes:
    """One object a line, with commas between."""
    return listed(each_feature(pl.lit(opening), fields, geometry))


def each_feature(opening: pl.Expr, fields: Fields, geometry: pl.Series | None) -> pl.Series:
    """For each row, `{OPENING:FIELDS,"geometry":GEOMETRY}`."""
    parts = [pl.lit("{"), opening, pl.lit(":"), _as_objects(fields)]
    if geometry is not None:
        parts += [pl.lit(',"geometry":'), geometry.fill_null("null")]
    return pl.select(pl.concat_str(*parts, pl.lit("}"))).to_series()


def _as_objects(fields: Fields) -> pl.Series | pl.Expr:
    if isinstance(fields, pl.Series):
        return fields
    return fields.to_struct().struct.json_encode() if fields.width else pl.lit("{}")


def listed(texts: pl.Series) -> bytes:
    text: str = texts.str.join(",\n").item()
    return text.encode()
