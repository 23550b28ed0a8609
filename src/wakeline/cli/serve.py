"""`wakeline serve`."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_PORT = 8080

Port = Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="Listen on this port.")]


def serve_command(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="Has feeds/, sources/ and analytics/, or nothing yet."),
    ],
    port: Port = DEFAULT_PORT,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Listen here.")] = "127.0.0.1",
) -> None:
    """Run a workspace, with its API, layers and console."""
    from wakeline.server.serve import serve

    serve(folder, host, port)
