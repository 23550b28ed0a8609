"""The commands that take an analytic's file, and `inspect`, which writes one to start from."""

import sys
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from wakeline.core import startup
from wakeline.core.errors import ConfigError, WakelineError
from wakeline.core.logs import printable

File = Annotated[Path, typer.Argument(help="The analytic's YAML file.", show_default=False)]


_MOST_RUNS = _MOST_LISTED = 100_000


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
        typer.Option(metavar="ADDRESS", help="Use the workers of this Dask scheduler."),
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
    startup.describes_settings = False
    with startup.importing():
        from wakeline.analytic.run import run

    if not dry_run and file.parent.resolve().name == "analytics":
        from wakeline.workspace.deploy.written_files import check_sole_writer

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
    from wakeline.workspace.deploy.written_files import check_sole_writer
    from wakeline.workspace.scheduler import overruns_of

    check_sole_writer(file)
    for line in check(file):
        print(printable(line))
    for warning in overruns_of(file):
        print(f"warning: {warning}", file=sys.stderr)


def test_command(
    files: Annotated[list[Path], typer.Argument(help="Analytics with `tests`.")],
) -> None:
    """Run the tests in analytics."""
    from wakeline.analytic.testing import run_tests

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


def try_command(
    file: File,
    on: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FEED=LAYER",
            help="The layer that has a feed's history. Repeat for several feeds.",
            show_default="the one that stores its rows",
        ),
    ] = None,
    period: Annotated[
        str | None,
        typer.Option(metavar="SPAN", help="How far back, such as '30 d'.", show_default="all"),
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="An earlier version, to compare the results with."),
    ] = None,
    at: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="When the period ends.", show_default="now"),
    ] = None,
    rows: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=_MOST_LISTED,
            metavar="N",
            help="How many results to list, of each output and kind.",
            show_default="20 differences",
        ),
    ] = None,
) -> None:
    """Run a live analytic on stored history, and count its results. Nothing is sent or stored."""
    from wakeline.analytic.trial.command import try_files

    most = (20 if against else 0) if rows is None else rows
    for line in try_files(file, against, on or [], period, at, most):
        print(printable(line))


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
    from wakeline.analytic.config.schedule import schedule_in
    from wakeline.core.clock import wall_time
    from wakeline.core.errors import under
    from wakeline.core.run_context import iso, parse_time

    with under("--after"):
        time = wall_time() if after is None else parse_time(after)
    for run in islice(schedule_in(file).after(time), count):
        print(iso(run))


def _setting(help: str, metavar: str = "TEXT") -> Any:
    return typer.Option(help=help, metavar=metavar, show_default=False)


def inspect_command(
    target: Annotated[
        str,
        typer.Argument(
            metavar="PATH_OR_URL", help="A file, a glob, an address, or - for standard input."
        ),
    ],
    format: Annotated[str | None, _setting("How the data is written, such as json.")] = None,
    delimiter: Annotated[str | None, _setting("The character between fields.")] = None,
    header: Annotated[
        bool | None, typer.Option("--header/--no-header", help="Whether a row names the fields.")
    ] = None,
    encoding: Annotated[str | None, _setting("The character set, such as cp1252.")] = None,
    decimal: Annotated[str | None, _setting("The decimal mark: a point or a comma.")] = None,
    root: Annotated[str | None, _setting("The dotted path to the records.")] = None,
    layer: Annotated[str | None, _setting("The sheet or layer, of a file with several.")] = None,
    flatten: Annotated[
        bool | None, typer.Option("--flatten/--no-flatten", help="Whether to join nested names.")
    ] = None,
    track: Annotated[
        list[str] | None, _setting("The track id. Repeat for several.", "FIELD")
    ] = None,
    time: Annotated[list[str] | None, _setting("The time. Repeat for its parts.", "FIELD")] = None,
    time_format: Annotated[str | None, _setting("epoch_s, epoch_ms, excel or a pattern.")] = None,
    time_zone: Annotated[str | None, _setting("The zone of times with no offset.")] = None,
    x: Annotated[str | None, _setting("The longitude or easting.", "FIELD")] = None,
    y: Annotated[str | None, _setting("The latitude or northing.", "FIELD")] = None,
    geometry: Annotated[str | None, _setting("WKT, WKB, JSON or vertices.", "FIELD")] = None,
    degrees: Annotated[str | None, _setting("Such as e7, ddmm or 0-360.")] = None,
    axis_order: Annotated[str | None, _setting("lat_lon for a geometry's latitude first.")] = None,
    crs: Annotated[str | None, _setting("The coordinate system, such as EPSG:2263.")] = None,
    id: Annotated[str | None, _setting("What identifies a fence.", "FIELD")] = None,
) -> None:
    """Show the format, fields, key fields and first rows of some data, and YAML that reads it."""
    settings = {key: value for key, value in locals().items() if value is not None}
    del settings["target"]

    from wakeline.analytic.inspection import inspect, report, warnings_shown

    with warnings_shown():
        found = inspect(target, settings)
    encoding = sys.stdout.encoding or "utf-8"
    for line in report(found):
        print(line.encode(encoding, "backslashreplace").decode(encoding))
    for error in found.errors.values():
        raise error
