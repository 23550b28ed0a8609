from collections.abc import Sequence

from wakeline.core.operators import Operator
from wakeline.core.tool import BatchTool, Context


class FindPointClusters(BatchTool):
    """A batch tool."""

    kind = "find_point_clusters"

    def build(self, context: Context) -> Sequence[Operator]:
        raise NotImplementedError
