from collections.abc import Sequence

from wakeline.core.operators import Operator
from wakeline.core.tool import BatchTool, Context


class FindDwellLocations(BatchTool):
    """A batch tool."""

    kind = "find_dwell_locations"

    def build(self, context: Context) -> Sequence[Operator]:
        raise NotImplementedError
