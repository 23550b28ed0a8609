"""A stable sort of more rows than fit in memory: sorted runs on disk, merged block by block."""

from wakeline.engine.sorting.runs import Run, SpillFile
from wakeline.engine.sorting.sorter import Frames, Sorter, joined, merged

__all__ = ["Frames", "Run", "Sorter", "SpillFile", "joined", "merged"]
