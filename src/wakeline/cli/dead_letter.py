"""The commands for rows that were rejected or not delivered."""

import sys
from collections import Counter
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from wakeline.cli.analytics import File


class RowStatus(StrEnum):
    rejected = "rejected"
    nulled = "nulled"
    too_late = "too_late"
    resent = "resent"
    undelivered = "undelivered"
    queued = "queued"


State = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="As given to `run`.", show_default=".wakeline beside the file"
    ),
]
Items = Annotated[
    list[str] | None,
    typer.Option("--item", metavar="NAME", help="Only rows of this input, step or output."),
]
Ids = Annotated[
    list[str] | None, typer.Option("--id", metavar="ID", help="Only the row with this id.")
]
Reason = Annotated[str, typer.Option(metavar="TEXT", help="Only rows with this in their reason.")]


def rejected_command(
    file: File,
    state: State = None,
    items: Items = None,
    ids: Ids = None,
    reason: Reason = "",
    statuses: Annotated[
        list[RowStatus] | None, typer.Option("--status", help="Only rows with this status.")
    ] = None,
) -> None:
    """List rejected, undelivered and queued rows, each with its reason."""
    from wakeline.analytic.dead_letter.listing import (
        LISTING,
        Choice,
        count_dropped,
        find_state,
        listing,
    )
    from wakeline.connectors.stdout import StdoutOutput

    choice = Choice(items or (), ids or (), reason, [each.value for each in statuses or ()])
    printer, counts = StdoutOutput().writer(LISTING), Counter[str]()
    folder = find_state(file, state)
    for rows in listing(folder, choice):
        printer.write(rows)
        counts.update(dict(rows["status"].value_counts().iter_rows()))
    found = ", ".join(f"{counts[each]:,} {each}" for each in RowStatus if counts[each])
    print(found or f"No such rows in '{folder}'.", file=sys.stderr)
    if dropped := count_dropped(folder):
        print(f"Older rejected rows, deleted for want of room: {dropped:,}.", file=sys.stderr)


def resend_command(
    file: File,
    state: State = None,
    items: Items = None,
    ids: Ids = None,
    reason: Reason = "",
    rejected: Annotated[
        bool, typer.Option("--rejected", help="Hand rejected records back to their feed instead.")
    ] = False,
) -> None:
    """Send undelivered rows again, with the same event_id."""
    from wakeline.analytic.dead_letter.listing import Choice, find_state
    from wakeline.analytic.dead_letter.resending import resend_rejected, resend_undelivered

    resend = resend_rejected if rejected else resend_undelivered
    choice = Choice(items or (), ids or (), reason)
    print(resend(file, find_state(file, state), choice), file=sys.stderr)
