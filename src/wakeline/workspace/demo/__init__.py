"""A ready workspace that needs no network."""

import shutil
from pathlib import Path

from wakeline.core.errors import ConfigError
from wakeline.core.folders import STATE

_FILES = Path(__file__).with_name("files")


def lay_out(folder: Path) -> None:
    """Fill an empty folder. One that has been served before stays as it is."""
    if (folder / STATE).is_dir():
        return
    try:
        if folder.exists() and any(folder.iterdir()):
            raise ConfigError(f"'{folder}' is not empty.", hint="Name a new folder for the demo.")
        for file in _FILES.glob("*/*"):
            copy = folder / file.relative_to(_FILES)
            copy.parent.mkdir(parents=True, exist_ok=True)
            # Without its mode, since an installed package may be read-only.
            shutil.copyfile(file, copy)
    except OSError as error:
        raise ConfigError(f"Cannot use '{folder}': {error.strerror}.") from None
