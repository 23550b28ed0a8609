"""The Getis-Ord Gi* statistic of cells, and the study area that it is measured in."""

from typing import Literal

import numpy as np
import shapely

from wakeline.core.kernel import Floats, Ints
from wakeline.geo.buffer import outlines
from wakeline.geo.cells import Grid, Near, covered_count
from wakeline.geo.index import FenceIndex
from wakeline.geo.paths import single_parts
from wakeline.geo.shapes import Shapes
from wakeline.geo.space import chord, in_space
from wakeline.tools.batch.cell_limits import CellLimits

Correction = Literal["fdr", "bonferroni", "none"]

# In spacings: reaches the cells that share an edge or a corner.
ADJACENT = 1.5
# In spacings: half of the widest gap between occupied cells that is part of the study area.
BRIDGED = 5.1


def enclosed_area(grid: Grid, occupied: Ints, limits: CellLimits) -> Ints:
    """The occupied cells and the gaps between them, in order: their morphological closing.

    A rim of empty cells would make all that it surrounds look hot, and so would the empty ground
    out to one stray position.
    """
    from scipy.spatial import KDTree

    reach, centres = BRIDGED * grid.spacing, grid.centres(occupied)
    limits.check(lambda each, _: covered_count(each, *centres, BRIDGED * each.spacing))
    grown = grid.around(occupied, reach)
    outside = np.setdiff1d(grid.around(grown, ADJACENT * grid.spacing), grown, assume_unique=True)
    rim = KDTree(in_space(*grid.centres(outside)))
    depth, _ = rim.query(in_space(*grid.centres(grown)), distance_upper_bound=chord(reach))
    return np.extract(np.isinf(depth) | np.isin(grown, occupied, assume_unique=True), grown)


def area_within(grid: Grid, polygons: Shapes, limits: CellLimits) -> Ints:
    """The cells whose centres lie in any of the polygons, in order."""
    boxes = shapely.bounds(single_parts(outlines(polygons))[0])
    limits.check(lambda each, _: each.count_in_boxes(boxes))
    index, found = FenceIndex(polygons), [np.empty(0, np.int64)]
    for box in boxes:
        for cells in grid.in_box(*box):
            found.append(cells[index.relate(Shapes(*grid.centres(cells)), "intersects").row])
    return np.unique(np.concatenate(found))


def z_scores(grid: Grid, cells: Ints, values: Floats, metres: float) -> Floats:
    """Gi* with a weight of 1 for each cell within `metres`. NaN where it is not defined."""
    count = len(cells)
    if np.ptp(values) == 0:
        return np.full(count, np.nan)
    deviations = (values - values.mean()) / values.std()
    sums, neighbours = np.empty(count), np.empty(count)

    def add_up(near: Near) -> None:
        at = np.minimum(np.searchsorted(cells, near.cells), count - 1)
        is_studied = cells[at] == near.cells
        sums[near.homes] = np.bincount(near.home, (deviations[at] * is_studied)[near.other])
        neighbours[near.homes] = np.bincount(near.home, is_studied[near.other])

    grid.near(cells, metres, add_up)
    neighbours[neighbours == count] = np.nan
    return np.asarray(sums / np.sqrt(neighbours * (count - neighbours) / (count - 1)))


def p_values(z: Floats, correction: Correction) -> tuple[Floats, Floats]:
    """Two-sided, as they are and corrected for the number of tests."""
    from scipy.stats import false_discovery_control, norm

    plain = 2 * norm.sf(np.abs(z))
    corrected, tested = plain.copy(), ~np.isnan(z)
    if correction == "fdr":
        corrected[tested] = false_discovery_control(plain[tested])
    elif correction == "bonferroni":
        corrected = np.minimum(plain * tested.sum(), 1)
    return plain, corrected
