"""The rows that a step looks at: fences, routes, other tracks or a plain table.

They are all there from the start, or they arrive one by one and the latest for each id counts.
Tools treat both alike, through `ReferenceRows`.
"""

from wakeline.plugin import ConfigError, Referenced
from wakeline.tools.shared.reference.changing import ChangingRows
from wakeline.tools.shared.reference.fixed import (
    ID_SEPARATOR,
    ReferenceRows,
    joined_names,
    overlap,
    refuse_same_track,
)
from wakeline.tools.shared.reference.joined import JoinedRows

__all__ = [
    "ID_SEPARATOR",
    "ChangingRows",
    "ReferenceRows",
    "joined_names",
    "overlap",
    "reference_rows",
    "refuse_same_track",
]


def reference_rows(referenced: Referenced) -> ReferenceRows:
    if referenced.joined_by:
        return JoinedRows(referenced)
    if referenced.changes:
        return ChangingRows(referenced)
    if referenced.window:
        message = f"The rows of '{referenced.name}' do not arrive over time, so none can grow old."
        raise ConfigError(message, "with_window", hint="Leave `with_window` out.")
    rows = ReferenceRows(referenced)
    if "index" in referenced.kept and rows.schema.has("position"):
        # After an edit a step is built beside the live loop, which would wait for a later index.
        _ = rows.index
    return rows
