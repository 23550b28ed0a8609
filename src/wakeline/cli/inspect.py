"""The `inspect` command."""

import sys
from typing import Annotated, Any

import typer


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
    flatten: Annotated[
        bool | None, typer.Option("--flatten/--no-flatten", help="Whether to join nested names.")
    ] = None,
    track: Annotated[
        list[str] | None, _setting("The track id. Repeat for several.", "FIELD")
    ] = None,
    time: Annotated[list[str] | None, _setting("The time. Repeat for its parts.", "FIELD")] = None,
    time_format: Annotated[str | None, _setting("epoch_s, epoch_ms or a pattern.")] = None,
    time_zone: Annotated[str | None, _setting("The zone of times with no offset.")] = None,
    x: Annotated[str | None, _setting("The longitude or easting.", "FIELD")] = None,
    y: Annotated[str | None, _setting("The latitude or northing.", "FIELD")] = None,
    geometry: Annotated[str | None, _setting("WKT, WKB or JSON geometry.", "FIELD")] = None,
    crs: Annotated[str | None, _setting("The coordinate system, such as EPSG:2263.")] = None,
    id: Annotated[str | None, _setting("What identifies a fence.", "FIELD")] = None,
) -> None:
    """Show the format, fields, key fields and first rows of some data, and YAML that reads it."""
    settings = {key: value for key, value in locals().items() if value is not None}
    del settings["target"]

    from wakeline.analytic.inspecting.inspection import inspect
    from wakeline.analytic.inspecting.inspection_report import report, warnings_shown

    with warnings_shown():
        found = inspect(target, settings)
    encoding = sys.stdout.encoding or "utf-8"
    for line in report(found):
        print(line.encode(encoding, "backslashreplace").decode(encoding))
    for error in found.errors.values():
        raise error
