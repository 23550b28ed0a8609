"""What live analytics have noticed lately, kept for the map whatever their outputs are."""

from wakeline.workspace.activity.reading import Activity, activity_of
from wakeline.workspace.activity.recorder import Recorder

__all__ = ["Activity", "Recorder", "activity_of"]
