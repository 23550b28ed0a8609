"""The rules of the stateful tools, one row at a time, written for clarity and never for speed.

It shares no code with the product: geometry is Shapely's and distances are pyproj's.
Times are seconds.
"""

from tests.tools.oracle.clock import Rule, follow
from tests.tools.oracle.fences import Exposures, Moves, Visits
from tests.tools.oracle.geometry import GEOD, place
from tests.tools.oracle.streams import deduplicated, delayed, neighbours, reordered
from tests.tools.oracle.tracks import Gaps, Incidents, Jumps, Motion, Previous, Volume

__all__ = [
    "GEOD",
    "Exposures",
    "Gaps",
    "Incidents",
    "Jumps",
    "Motion",
    "Moves",
    "Previous",
    "Rule",
    "Visits",
    "Volume",
    "deduplicated",
    "delayed",
    "follow",
    "neighbours",
    "place",
    "reordered",
]
