from collections.abc import Sequence

from wakeline.core.operators import Operator
from wakeline.core.tool import BatchTool, Context


class CalculateDensity(BatchTool):
    """A batch tool."""

    kind = "calculate_density"

    def build(self, context: Context) -> Sequence[Operator]:
        raise NotImplementedError
