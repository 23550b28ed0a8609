"""An accent may be one character with its letter, or two. Either way it is the same id."""

import polars as pl


def composed(texts: pl.Series) -> pl.Series:
    """In Unicode's form NFC."""
    return texts if is_ascii(texts) else texts.str.normalize("NFC")


def is_ascii(texts: pl.Series) -> bool:
    return bool(texts.str.len_bytes().sum() == texts.str.len_chars().sum())


def respelled(ids: pl.Series, known: pl.Series) -> pl.Series:
    """Each id as `known` spells it, or else as its first row does."""
    if is_ascii(ids):
        return ids
    both = pl.concat([known, ids]).to_frame("id")
    first = both.select(pl.col("id").first().over(pl.col("id").str.normalize("NFC"))).to_series()
    return ids.zip_with(ids.is_in(known.implode()), first.slice(len(known)))
