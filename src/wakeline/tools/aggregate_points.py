from collections.abc import Sequence

from wakeline.core.operators import Operator
from wakeline.core.tool import BatchTool, Context


class AggregatePoints(BatchTool):
    """A batch tool."""

    kind = "aggregate_points"

    def build(self, context: Context) -> Sequence[Operator]:
        raise NotImplementedError
