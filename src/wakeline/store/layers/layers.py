"""All the layers of a workspace."""

from pathlib import Path
from threading import Lock

from wakeline.store.layers import folders
from wakeline.store.layers.layer import Layer
from wakeline.store.layers.upkeep import Upkeep


class Layers:
    """Thread-safe. Other processes may add, write and remove layers at any time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._turn = Lock()
        self._open: dict[str, tuple[Layer, Upkeep]] = {}

    def names(self) -> list[str]:
        return folders.names_in(self.folder)

    def open(self, name: str) -> Layer | None:
        """None for any text that names no layer."""
        if folders.NAME.fullmatch(name) and folders.exists(self.folder / name):
            return self._opened(name)[0]
        return None

    def remove(self, name: str) -> bool:
        """Gives whether there was one. An analytic that still writes it makes it anew."""
        if layer := self.open(name):
            folders.remove(self.folder / name)
            layer.manifest.close()
        return layer is not None

    def maintain(self, now: int) -> None:
        """Flush, expire, compact and vacuum what is due. Trouble with a layer is only logged."""
        for name in self.names():
            self._opened(name)[1].attend(now)

    def close(self) -> None:
        with self._turn:
            for layer, _ in self._open.values():
                layer.manifest.close()

    def _opened(self, name: str) -> tuple[Layer, Upkeep]:
        with self._turn:
            if name not in self._open:
                layer = Layer(self.folder / name)
                self._open[name] = layer, Upkeep(layer.manifest)
            return self._open[name]
