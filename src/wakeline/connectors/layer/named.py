"""What the layer output and the layer source share."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, PrivateAttr

from wakeline.core.component import Component
from wakeline.core.folders import LAYERS, root_of
from wakeline.store.layers.folders import NAME


def _safe(name: str) -> str:
    if not NAME.fullmatch(name):
        raise ValueError(
            "A layer's name has up to 100 of the letters A to Z, digits, `_` and `-`, "
            "and starts with a letter or a digit."
        )
    return name


class NamedLayer(Component):
    name: Annotated[str, AfterValidator(_safe)]
    """The layer: a folder in `layers/`, in the workspace or beside a lone analytic."""

    _folder: Path = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        root = root_of((context or {}).get("folder", Path()))
        self._folder = root.resolve() / LAYERS / self.name
