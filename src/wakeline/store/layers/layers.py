"""All the layers of a workspace."""

from contextlib import suppress
from pathlib import Path
from threading import Lock

from wakeline.core.alarms import Alarms
from wakeline.core.errors import RunError
from wakeline.core.folders import LAYERS
from wakeline.store.layers import folders
from wakeline.store.layers.layer import Layer
from wakeline.store.layers.upkeep import Upkeep


class Layers:
    """Thread-safe. Other processes may add, write and remove layers at any time."""

    def __init__(self, folder: Path, alarms: Alarms | None = None) -> None:
        self.folder, self._alarms = folder, alarms or Alarms()
        # By layer, as `maintain` last saw it.
        self.expired_on_arrival: dict[str, int] = {}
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

    def drop_damaged(self, name: str, now: int) -> int:
        """Gives up the rows of a layer's damaged files, and gives how many they were."""
        return self._opened(name)[1].drop_damaged(now)

    def maintain(self, now: int) -> None:
        """Flush, expire, compact and vacuum what is due. Trouble with one layer stops no other."""
        damaged, expired = {}, {}
        for name in self.names():
            layer, upkeep = self._opened(name)
            upkeep.attend(now)
            if damage := layer.damage():
                damaged[f"{LAYERS}/{name}"] = f"{damage.message} {damage.hint}".strip()
            with suppress(RunError):
                expired[name] = layer.manifest.snapshot().state.expired_on_arrival
        self.expired_on_arrival = expired
        for item, cause in damaged.items():
            self._alarms.start("file_damaged", item, cause)
        for trouble, item in list(self._alarms.active):
            if item.startswith(f"{LAYERS}/") and item not in damaged:
                self._alarms.end(trouble, item)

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
