"""A feed's derived types grow with its values: from int to float, and from any type to text."""

import logging

import polars as pl

from wakeline.formats.rows.fields import Fields
from wakeline.formats.rows.series import is_blank, null_where
from wakeline.formats.rows.values import convert, to_text, unfit_for_float

log = logging.getLogger(__name__)


def widen(fields: Fields) -> dict[str, pl.Series]:
    """Widen each field by one step, for the first kept row that has outgrown it.

    Gives the values to read again, by field. Rows before that one stay as they would be in a batch
    of their own.
    """
    batch, layout, again = fields.batch, fields.layout, {}
    for name, (misfits, typed) in fields.outgrown.items():
        kept = batch.kept(misfits.to_frame("misfit").with_row_index()).filter("misfit")
        if kept.is_empty():
            continue
        raw, first, before = batch.columns[name], kept["index"][0], layout.types[name]
        if before == "int" and _are_floats(raw.slice(first, 1), fields.mark(name)):
            layout.types[name], again[name] = "float", raw
        else:
            text = to_text(raw)
            log.warning("'%s' has become text, so as to hold %.60r.", name, text[first])
            earlier = to_text(typed).zip_with(typed.is_not_null(), null_where(text, is_blank(text)))
            layout.types[name], again[name] = "text", pl.concat([earlier[:first], text[first:]])
            layout.mixed |= {name} if before != "time" else set()
        layout.derived.add(name)
    return again


def note_mixed(fields: Fields) -> bool:
    """Note the fields of text that have been sent numbers or truth values. Whether any are new."""
    batch, layout = fields.batch, fields.layout

    def has_others(raw: pl.Series) -> bool:
        if raw.dtype == pl.String:
            return raw.name in batch.untyped and fields.has_types and raw.count() > 0
        return (raw.dtype.is_numeric() or raw.dtype == pl.Boolean) and raw.count() > 0

    texts = (name for name in batch.columns if layout.types.get(name) == "text")
    found = {name for name in texts if name not in layout.mixed and has_others(batch.columns[name])}
    if found := found and found - layout.required_types().keys():
        layout.mixed |= found
        layout.derived |= found
    return bool(found)


def _are_floats(values: pl.Series, mark: str | None) -> bool:
    codes = unfit_for_float(values)
    return not (convert(values, "float", mark).has_nulls() or (codes is not None and codes.any()))
