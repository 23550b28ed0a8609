"""Where a workspace keeps what. A lone analytic's folder serves as its workspace."""

from pathlib import Path
from typing import Final, Literal, get_args

Kind = Literal["feeds", "sources", "analytics"]
KINDS: tuple[Kind, ...] = get_args(Kind)

DATA = "data"
LAYERS = "layers"
MAPS: Final = "maps"
SETTINGS = "workspace.yaml"
STATE = ".wakeline"
ENDINGS = (".yaml", ".yml")


def root_of(folder: Path) -> Path:
    """The workspace of the items in a folder."""
    whole = folder.resolve()
    return whole.parent if whole.name in KINDS else folder


def item_files(root: Path, kind: Kind | Literal["maps"]) -> dict[str, Path]:
    """By name. Editors' hidden files are no items."""
    files = sorted((root / kind).glob("[!.]*"), reverse=True)
    return dict(sorted({file.stem: file for file in files if file.suffix in ENDINGS}.items()))
