from collections.abc import Sequence

from wakeline.core.operators import Operator
from wakeline.core.tool import BatchTool, Context


class SummarizeVisits(BatchTool):
    """A batch tool."""

    kind = "summarize_visits"

    def build(self, context: Context) -> Sequence[Operator]:
        raise NotImplementedError
