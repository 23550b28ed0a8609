"""The commands that take an analytic's file."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from wakeline.core.errors import ConfigError, WakelineError
from wakeline.core.text import printable

File = Annotated[Path, typer.Argument(help="The analytic's YAML file.", show_default=False)]


def run_command(
    file: File,
    state: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Where state and rejected rows are kept.",
            show_default=".wakeline beside the file",
        ),
    ] = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Start with new state. No output is emptied.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only print the outputs' rows, and save nothing.")
    ] = False,
    port: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=65535,
            metavar="N",
            help="Serve `http` feeds, /healthz and /api/status here.",
            show_default="8080 with an http feed",
        ),
    ] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Listen here.")] = "127.0.0.1",
    cluster: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Run a batch analytic on this Dask scheduler."),
    ] = None,
    at: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Run a batch analytic as of this time. Later runs take no notice of it.",
        ),
    ] = None,
) -> None:
    """Run an analytic. A live one runs until stopped, and resumes where it was."""
    from wakeline.analytic.runs.running import run

    if not dry_run and file.parent.resolve().name == "analytics":
        from wakeline.workspace.keeping.written_files import check_sole_writer

        check_sole_writer(file)
    run(
        file,
        state=state,
        fresh=fresh,
        dry_run=dry_run,
        port=port,
        host=host,
        cluster=cluster,
        at=at,
        rerun=at is not None,
    )


def check_command(file: File) -> None:
    """Validate an analytic, and print the fields after each step."""
    from wakeline.analytic.checking import check
    from wakeline.workspace.keeping.scheduler import overruns_of
    from wakeline.workspace.keeping.written_files import check_sole_writer

    check_sole_writer(file)
    for line in check(file):
        print(printable(line))
    for warning in overruns_of(file):
        print(f"warning: {warning}", file=sys.stderr)


def test_command(
    files: Annotated[list[Path], typer.Argument(help="Analytics with `tests`.")],
) -> None:
    """Run the tests in analytics."""
    from wakeline.analytic.rehearsing.testing import run_tests

    passed = failed = status = 0
    for file in files:
        print(file)
        try:
            for verdict in run_tests(file):
                print(printable(f"  {'FAIL' if verdict.failure else 'ok  '}  {verdict.name}"))
                for line in verdict.failure:
                    print(printable(f"        {line}"))
                passed, failed = passed + (not verdict.failure), failed + bool(verdict.failure)
        except WakelineError as error:
            print(printable(f"error: {error}"), file=sys.stderr)
            failed, status = failed + 1, max(status, error.exit_status)
    if not passed and not failed:
        raise ConfigError("There are no tests.", hint="Add them to the analytic, under `tests`.")
    print(f"{passed} passed, {failed} failed")
    raise typer.Exit(status or min(failed, 1))
