"""Finding out what some data holds, and what is still to be said about it."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wakeline.analytic.defining.validation import validated
from wakeline.connectors.file import FileSource
from wakeline.connectors.file.local import local_files
from wakeline.core.connector import Table
from wakeline.core.errors import ConfigError, under
from wakeline.core.reading import NONE, InputOptions
from wakeline.core.schema import Key, KeyFields
from wakeline.formats.decoders import decode
from wakeline.formats.records import Records
from wakeline.formats.rows.batch import Batch
from wakeline.formats.rows.keys import check_names, derive_keys, given_keys
from wakeline.formats.rows.layout import Layout
from wakeline.formats.rows.series import is_unique
from wakeline.formats.rows.source import read_source

STANDARD_INPUT = "-"

_SAMPLE_BYTES = 32 * 2**20
_KEYS: tuple[Key, ...] = ("position", "time", "track")
# The settings that leave a key out, by the setting that an error about it asks for.
_WITHOUT: Mapping[str | int, tuple[Key, dict[str, Any]]] = {
    "time_format": ("time", {"time": (NONE,), "time_format": None}),
    **dict.fromkeys(
        ("crs", "x", "geometry"),
        ("position", {"geometry": NONE, "x": None, "y": None, "radius": None}),
    ),
}


@dataclass(frozen=True)
class Inspection:
    target: str
    # What the user said.
    settings: Mapping[str, Any]
    parts: Sequence[Records]
    # Whether there is more data than was read.
    is_sample: bool
    table: Table
    layout: Layout
    # Why a key was not derived. The data can be read without it.
    questions: Mapping[Key, ConfigError]
    # What must be set before the data can be read in full.
    errors: Mapping[Key, ConfigError]


def inspect(target: str, settings: Mapping[str, Any]) -> Inspection:
    """Read a file, a glob, an address or standard input as far as the settings allow."""
    options: InputOptions
    if target == STANDARD_INPUT:
        options = validated(InputOptions, settings, Path())
        parts = [decode(sys.stdin.buffer.read(), options, "standard input")]
        is_sample = False
    else:
        options = source = validated(FileSource, {**settings, "path": target}, Path())
        parts, is_sample = (
            (source.records(), False) if source.path.scheme else first_records(source)
        )
    return examine(parts, options, target, settings, is_sample=is_sample)


def examine(
    parts: Sequence[Records],
    options: InputOptions,
    target: str,
    settings: Mapping[str, Any],
    *,
    is_sample: bool,
) -> Inspection:
    batch = Batch(parts, options)
    needs, questions = _likely_keys(batch, options)
    errors: dict[Key, ConfigError] = {}
    while True:
        try:
            table, layout = read_source(parts, options, needs - errors.keys())
        except ConfigError as error:
            key, without = _WITHOUT.get(error.key[0] if error.key else "", (None, {}))
            if key is None or key in errors:
                raise
            errors[key], options = error, options.model_copy(update=without)
            continue
        # Without tracks, a time that was only guessed is not worth a row.
        is_guess = "time" in needs and "track" not in needs and not (options.time or options.track)
        if not is_guess or table.rows.height == batch.height or not layout.keys.time:
            return Inspection(target, settings, parts, is_sample, table, layout, questions, errors)
        needs.remove("time")
        names, lacking = " and ".join(layout.keys.time), batch.height - table.rows.height
        message = f"'{names}' could be it, but {lacking:,} of the rows would be rejected."
        questions["time"] = ConfigError(message, "time", hint="Set `time` to take it.")


def first_records(source: FileSource) -> tuple[list[Records], bool]:
    """The first records of local files, and whether any were left unread."""
    with under("path"):
        files = local_files(source.path)
    parts, size = [], 0
    for file in files:
        parts.append(decode(file, source, most_bytes=_SAMPLE_BYTES))
        size += file.stat().st_size
        if size > _SAMPLE_BYTES:
            break
    return parts, len(parts) < len(files) or any(part.is_sample for part in parts)


def _likely_keys(batch: Batch, options: InputOptions) -> tuple[set[Key], dict[Key, ConfigError]]:
    """The keys that a step could ask for and get, and what it would be told about the others."""
    if batch.columns:
        check_names(batch, options, is_whole=True)
    given = given_keys(options)
    needs: set[Key] = set()
    questions: dict[Key, ConfigError] = {}
    for key in _KEYS:
        try:
            keys = derive_keys(given, batch, options, {key}, live=False)
        except ConfigError as error:
            questions[key] = error
        else:
            if _suits(key, keys, batch, has_time="time" in needs):
                needs.add(key)
    return needs, questions


def _suits(key: Key, keys: KeyFields, batch: Batch, *, has_time: bool) -> bool:
    """Fences and events have ids and dates too, which should cost them no rows."""
    if key == "position":
        return True
    columns = [batch.column(name) for name in getattr(keys, key)]
    if any(column.null_count() * 2 > batch.height for column in columns):
        return False
    return key == "time" or (has_time and not all(map(is_unique, columns)))
