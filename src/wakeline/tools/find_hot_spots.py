from collections.abc import Sequence

from wakeline.core.operators import Operator
from wakeline.core.tool import BatchTool, Context


class FindHotSpots(BatchTool):
    """A batch tool."""

    kind = "find_hot_spots"

    def build(self, context: Context) -> Sequence[Operator]:
        raise NotImplementedError
