"""Checks the WKB that a file stores, so that every geometry handed on can be parsed."""

import numpy as np
import polars as pl

from wakeline.core.errors import RunError
from wakeline.formats.decoders.ledger import Ledger
from wakeline.formats.decoders.wkb_screen import screened
from wakeline.formats.records import GEOMETRY

_POINT_BYTES = 21
_POINT_HEADER = b"\x01\x01\x00\x00\x00"


class CurvesError(RunError):
    """Some geometry has circular arcs."""


@np.errstate(all="ignore")
def checked(stored: pl.Series, ledger: Ledger) -> pl.Series:
    """Close open rings, and null what is no geometry. Rows are numbered from 1."""
    stored = stored.alias(GEOMETRY)
    is_point = (stored.bin.size() == _POINT_BYTES) & stored.bin.starts_with(_POINT_HEADER)
    others = (~is_point).arg_true()
    if others.is_empty():
        return stored
    import shapely

    safe, has_curves = screened(stored)
    if has_curves:
        raise CurvesError(f"{ledger.payload} has curves, which only a GeoPackage may.")
    parsed = shapely.from_wkb(safe.gather(others).to_numpy(), on_invalid="ignore")
    faulty = others.filter(shapely.is_missing(parsed)).to_list()
    if not faulty:
        return stored
    mended = shapely.from_wkb(safe.gather(faulty).to_numpy(), on_invalid="fix")
    ledger.warn_of_open_rings([n + 1 for n, shape in zip(faulty, mended, strict=True) if shape])
    for index, shape in zip(faulty, mended, strict=True):
        if shape is None:
            reason = "The geometry cannot be read: it is not valid WKB."
            ledger.reject(index + 1, reason, stored[index].hex(), dropped=False)
    return stored.scatter(faulty, pl.Series(shapely.to_wkb(mended).tolist(), dtype=pl.Binary))
