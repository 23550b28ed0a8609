from collections.abc import Sequence

from wakeline.core.operators import Operator
from wakeline.core.tool import BatchTool, Context


class ReconstructTracks(BatchTool):
    """A batch tool."""

    kind = "reconstruct_tracks"

    def build(self, context: Context) -> Sequence[Operator]:
        raise NotImplementedError
