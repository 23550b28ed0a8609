"""Finding the files that a local path or glob names."""

import glob
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from wakeline.connectors.file.side_files import READ_WITH_SHP, side_names, without_side_files
from wakeline.core.errors import ConfigError, suggest
from wakeline.core.location import Location

# Of each file that is there, what changes when it is written or replaced.
Stamps = dict[Path, tuple[int, int, int]]


def stamps_of(paths: Iterable[Path]) -> Stamps:
    stamps = {}
    for path in paths:
        with suppress(OSError):
            found = path.stat()
            # Unlike the time of modification, a copy cannot take this time along.
            stamps[path] = found.st_ctime_ns, found.st_size, found.st_ino
    return stamps


def stamps_at(location: Location) -> Stamps:
    """Of all the local files that are read for a path or glob."""
    if location.scheme is None:
        with suppress(ConfigError, OSError):
            files = local_files(location)
            sides = [f.with_name(n) for f in files for n in side_names(f.name, READ_WITH_SHP)]
            return stamps_of([*files, *sides])
    return {}


def local_files(location: Location) -> list[Path]:
    if location.is_glob:
        return _matches(location)
    if location.path.is_dir():
        pattern = Path(location.text) / "*"
        raise ConfigError(f"'{location}' is a folder.", hint=f"For its files, write '{pattern}'.")
    if not location.path.exists():
        raise ConfigError(f"There is no file '{location}'.", hint=_likely_fix(location.path))
    return [location.path]


def _matches(location: Location) -> list[Path]:
    # Unlike Path.glob, this takes an absolute pattern and leaves out hidden files.
    pattern = str(Path(location.text).expanduser())
    names = glob.glob(pattern, root_dir=location.folder, recursive=True)  # noqa: PTH207
    files = sorted(name for name in set(names) if (location.folder / name).is_file())
    if not files:
        raise ConfigError(f"No file matches '{location}'.", hint=_likely_fix(location.path))
    return [location.folder / name for name in without_side_files(files)]


def _likely_fix(path: Path) -> str:
    """What the nearest folder that does exist has in place of the missing part."""
    missing = path.absolute()
    while not missing.parent.is_dir():
        missing = missing.parent
    names = sorted(each.name for each in missing.parent.iterdir() if not each.name.startswith("."))
    return f"Looked in '{missing.parent}'. {suggest(missing.name, names)}".strip()
