"""The commands that take a workspace."""

import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from wakeline.core import heap
from wakeline.core.startup import importing

if TYPE_CHECKING:
    from wakeline.workspace.workspace import Workspace


Port = Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="Listen on this port.")]

DEFAULT_PORT = 8080


def serve_command(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="Has feeds/, sources/ and analytics/, or nothing yet."),
    ],
    port: Port = DEFAULT_PORT,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Listen here.")] = "127.0.0.1",
) -> None:
    """Run a workspace, with its API, layers and console."""
    heap.share()
    with importing():
        from wakeline.server.app import serve

    serve(folder, host, port)


def demo_command(
    folder: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DIR]", help="Keep the workspace here.", show_default="a temporary folder"
        ),
    ] = None,
    port: Port = DEFAULT_PORT,
) -> None:
    """Serve a ready workspace with a fleet in a made-up town. It needs no network."""
    heap.share()
    from wakeline.server.app import serve, signing_in
    from wakeline.workspace.demo import lay_out, make_first_run

    def greeting(url: str, workspace: "Workspace") -> str:
        print(signing_in(url, workspace), flush=True)
        fate = "" if folder else ", which is deleted at the end"
        return (
            "Open that address to see the demo. Ctrl+C stops it.\n"
            f"Once you are signed in, its dashboard is at {url}/maps/town.\n"
            f"Its feeds, sources and analytics are in {workspace.root}{fate}."
        )

    with ExitStack() as stack:
        root = folder or Path(stack.enter_context(TemporaryDirectory(prefix="wakeline-demo-")))
        lay_out(root)
        serve(root, "127.0.0.1", port, greeting, make_first_run)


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
