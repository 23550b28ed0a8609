"""The centres and hulls of groups of points."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
import polars as pl
import shapely

from wakeline.core.columns import SHAPE, X, Y
from wakeline.core.errors import ConfigError
from wakeline.core.kernel import Floats, Ints
from wakeline.geo.antimeridian import centres, crosses, split
from wakeline.geo.space import in_space, on_ground

Emit = Literal["points", "centres", "hulls"]

# In degrees, about 10 cm: widens the hull of points that lie in one line, so that it has an area.
_MARGIN = 1e-6
# A millimetre would be noise from the sums.
_DECIMALS = 9


def check_unused(**settings: object) -> None:
    """Refuse settings that have no effect on points."""
    for name, value in settings.items():
        if value:
            raise ConfigError("This is only for `emit: centres` and `emit: hulls`.", name)


def outline_columns(emit: Emit) -> Mapping[str, pl.DataType]:
    return {X: pl.Float64(), Y: pl.Float64()} | ({SHAPE: pl.Binary()} if emit == "hulls" else {})


def outline_geometry(emit: Emit, x: Floats, y: Floats, group: Ints) -> pl.DataFrame:
    """The hidden position columns of groups whose points come one group after another."""
    firsts = np.flatnonzero(np.diff(group, prepend=-1))
    middle_x, middle_y = on_ground(np.add.reduceat(in_space(x, y), firsts))
    if emit != "hulls":
        return pl.DataFrame({X: middle_x.round(_DECIMALS), Y: middle_y.round(_DECIMALS)})

    unbroken = np.column_stack([x + 360 * np.round((middle_x[group] - x) / 360), y])
    # A line needs two points, and costs far less than an object for each.
    twice = np.insert(np.arange(len(x)), firsts, firsts)
    hulls = np.asarray(
        shapely.convex_hull(shapely.linestrings(unbroken[twice], indices=group[twice]))
    )
    is_flat = shapely.area(hulls) < _MARGIN**2
    widened = shapely.buffer(hulls[is_flat], _MARGIN, cap_style="square", join_style="bevel")
    hulls[is_flat] = shapely.clip_by_rect(widened, -540, -90, 540, 90)
    # An edge of over 180 degrees would be taken to go the other way round.
    hulls = shapely.segmentize(hulls, 90)
    for at in np.flatnonzero(crosses(hulls)):
        hulls[at] = split(hulls[at])
    middle_x, middle_y = centres(hulls)
    return pl.DataFrame({X: middle_x, Y: middle_y, SHAPE: shapely.to_wkb(hulls).tolist()})
