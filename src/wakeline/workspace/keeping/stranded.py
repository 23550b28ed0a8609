"""Rows that wait in the state of an analytic whose file was renamed or removed."""

from collections.abc import Set
from contextlib import suppress
from pathlib import Path

from wakeline.core.alarms import Trouble, Troubles
from wakeline.core.errors import RunError
from wakeline.core.folders import STATE
from wakeline.store.checkpoints import shared_database
from wakeline.store.held_rows import holders
from wakeline.store.queues import Queues


def stranded_rows(root: Path, analytics: Set[str]) -> Troubles:
    found: dict[tuple[Trouble, str], str] = {}
    for folder in (root / STATE / "analytics").glob("*/"):
        if folder.name not in analytics and _has_rows(folder):
            found["rows_stranded", f"analytics/{folder.name}"] = (
                "Its file is gone, and rows are still held or queued in its state. Put the file "
                f"back under that name until they have left, or remove '{folder}'."
            )
    return found


def _has_rows(folder: Path) -> bool:
    with suppress(RunError), shared_database(folder) as state:
        queues = Queues(state).all() if state.has_table("queues") else []
        is_holding = state.has_table("held") and holders(state)
        return bool(is_holding) or any(queue.standing().queued for queue in queues)
    return False
