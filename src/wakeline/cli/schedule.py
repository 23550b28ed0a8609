"""`wakeline schedule`."""

from itertools import islice
from typing import Annotated

import typer

from wakeline.cli.analytics import File

_MOST_RUNS = 100_000


def schedule_command(
    file: File,
    after: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Such as 2026-01-15T08:00:00Z.", show_default="now"),
    ] = None,
    count: Annotated[
        int, typer.Option(min=0, max=_MOST_RUNS, metavar="N", help="How many runs.")
    ] = 10,
) -> None:
    """Print an analytic's next runs, one UTC time a line."""
    from wakeline.analytic.defining.timing import schedule_in
    from wakeline.core.clock import wall_time
    from wakeline.core.errors import under
    from wakeline.core.occasion import iso, parse_time

    with under("--after"):
        time = wall_time() if after is None else parse_time(after)
    for run in islice(schedule_in(file).after(time), count):
        print(iso(run))
