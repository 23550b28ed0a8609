"""`wakeline backup`."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def backup_command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A workspace, running or not.")],
    to: Annotated[Path, typer.Argument(metavar="TO", help="A new folder.")],
) -> None:
    """Copy a workspace as of one instant. To restore it, serve the copy."""
    from wakeline.core.errors import RunError
    from wakeline.workspace.backup import back_up

    backup = back_up(folder, to)
    print(f"Copied {backup.files:,} files, {backup.size / 1e6:,.1f} MB, to {to}.", file=sys.stderr)
    if backup.damage:
        raise RunError(
            " ".join(dict.fromkeys(backup.damage)), hint="The backup has the same damage."
        )
