"""All that an analytic is made from, as it was at one moment."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from wakeline.analytic.defining.yaml_file import YamlFile
from wakeline.core.errors import ConfigError
from wakeline.core.folders import Kind, item_files, root_of

# By kind and name. A file that cannot be read matters only to those who name it.
Shelf = Mapping[Kind, Mapping[str, YamlFile | ConfigError]]


@dataclass(frozen=True)
class Draft:
    """It can be pickled, so that another process runs just what was checked."""

    file: YamlFile
    # The workspace's feeds and sources.
    shelf: Shelf = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)

    @classmethod
    def from_disk(cls, path: Path) -> Self:
        file = YamlFile(path)
        if path.parent.resolve().name != "analytics":
            return cls(file)
        root = root_of(path.parent)
        kinds: tuple[Kind, ...] = ("feeds", "sources")
        return cls(file, {k: {n: read(p) for n, p in item_files(root, k).items()} for k in kinds})


def read(path: Path) -> YamlFile | ConfigError:
    try:
        return YamlFile(path)
    except ConfigError as error:
        return error
