"""Builds the console into the package. Without npm the package is built without it."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

STATIC = Path("src/wakeline/server/static")
_PATIENCE_S = 600
_COMMANDS = (("ci", "--omit=dev", "--ignore-scripts", "--no-audit", "--no-fund"), ("run", "build"))


class ConsoleHook(BuildHookInterface):
    _scratch: tempfile.TemporaryDirectory[str] | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if os.environ.get("WAKELINE_BUILD_CONSOLE") == "no":
            return
        root = Path(self.root)
        is_carried = (root / "PKG-INFO").exists() and (root / STATIC).exists()
        built = root / STATIC if is_carried else self._build(root)
        if built is None:
            return
        if version != "editable":
            place = STATIC if self.target_name == "sdist" else STATIC.relative_to("src")
            build_data["force_include"][str(built)] = place.as_posix()
        elif not is_carried:
            shutil.copytree(built, root / STATIC, dirs_exist_ok=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._scratch:
            self._scratch.cleanup()

    def _build(self, root: Path) -> Path | None:
        """In a copy, so that a developer's `node_modules` is left as it is."""
        npm = shutil.which("npm")
        if npm is None:
            self.app.display_warning("npm is not installed, so Wakeline gets no console.")
            return None
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        copy = Path(self._scratch.name, "console")
        shutil.copytree(root / "console", copy, ignore=shutil.ignore_patterns("node_modules"))
        try:
            for command in _COMMANDS:
                subprocess.run([npm, *command], cwd=copy, check=True, timeout=_PATIENCE_S)
        except (OSError, subprocess.SubprocessError) as error:
            self.app.display_warning(f"Wakeline gets no console, since npm failed: {error}")
            return None
        return copy.parent / STATIC
