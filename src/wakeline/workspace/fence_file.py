"""The fences that can be edited on the map."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from shapely.errors import ShapelyError
from shapely.geometry import mapping, shape

from wakeline.core.errors import ConfigError, RunError
from wakeline.core.folders import DATA
from wakeline.core.side_process import LARGE_BYTES, SideProcesses
from wakeline.core.syncing import replacing
from wakeline.formats.decoders.geojson import FENCE_FILE_MARK
from wakeline.geo.prepare import position_columns
from wakeline.plugin.events import name_field
from wakeline.plugin.inputs import Source
from wakeline.workspace.errors import ConflictError, NoSuchItemError

Json = dict[str, Any]
T = TypeVar("T")

FORMAT_VERSION = 1
MOST_BYTES = 32 * 2**20

# GeoJSON allows members of one's own, and other programs pass over them.
_WGS_84 = ("CRS84", "4326")
EDIT_LOCK = Lock()
# The map reads the fences again after each edit.
_SIDE = SideProcesses(kept_s=60)


class NotEditableError(ConflictError):
    """The shapes can be shown, but not changed."""


class Fence(NamedTuple):
    id: str
    name: str
    # Differs after any change to this fence.
    version: str
    geometry: Json


class FenceFile:
    """Fences that can be edited: a GeoJSON file in `data/`, read by a source that sets `id`."""

    def __init__(self, path: Path, id_field: str, fields: tuple[str, ...] = ()) -> None:
        """`fields` are those that the source declares."""
        self.path, self._id_field, self._declared = path, id_field, fields

    @classmethod
    def of(cls, source: Source, root: Path) -> Self:
        """Raises NotEditableError, with the reason."""
        location = source.reads()
        location = None if location and location.scheme else location
        path = location.path.resolve() if location and not location.is_glob else Path()
        if path.suffix.lower() != ".geojson" or not path.is_relative_to((root / DATA).resolve()):
            raise NotEditableError("Only a GeoJSON file in the data folder can be edited.")
        if not source.id:
            raise NotEditableError("Set the source's `id` to edit its fences.")
        settings = ("crs", "radius", "x", "geometry", "root", "time", "track", "encoding")
        if given := [name for name in settings if getattr(source, name)]:
            raise NotEditableError(f"A source that sets `{given[0]}` cannot be edited here.")
        if any(field.rename for field in source.fields.values()):
            raise NotEditableError("A source that renames fields cannot be edited here.")
        return cls(path, source.id, tuple(source.fields))

    def fences(self, most: int) -> list[Fence]:
        """The first that can be drawn."""
        return self._work(self._first, most)

    def add(self, name: str, geometry: Json) -> Fence:
        """If there is one of this name and shape, the request is a repeat, and gets that."""
        _check_geometry(geometry)
        with EDIT_LOCK:
            return self._work(self._add, name, geometry)

    def change(
        self, identity: str, version: str, name: str | None, geometry: Json | None
    ) -> tuple[Fence, Fence]:
        """Returns it as it was, and as it is."""
        if geometry:
            _check_geometry(geometry)
        with EDIT_LOCK:
            return self._work(self._change, identity, version, name, geometry)

    def delete(self, identity: str, version: str) -> Fence:
        """Returns it as it was."""
        with EDIT_LOCK:
            return self._work(self._delete, identity, version)

    def _work(self, method: Callable[..., T], *arguments: object) -> T:
        """A large file must not hold up the server's feeds."""
        size = 0
        with suppress(OSError):
            size = self.path.stat().st_size
        is_large = LARGE_BYTES < size <= MOST_BYTES
        return _SIDE.call(method, *arguments) if is_large else method(*arguments)

    def _first(self, most: int) -> list[Fence]:
        features = self._read()["features"]
        naming = self._naming(features)
        fences = (self._fence(each, naming) for each in features if each.get("geometry"))
        drawable = (each._replace(geometry=drawn) for each in fences if (drawn := _drawable(each)))
        return list(islice(drawable, most))

    def _add(self, name: str, geometry: Json) -> Fence:
        with self._editing() as collection:
            features = collection["features"]
            naming, taken = self._naming(features), [self._id(each) for each in features]
            for each in features:
                if self._is_like(each, naming, name, geometry):
                    return self._fence(each, naming)
            if naming == self._id_field and name in map(str, taken):
                raise ConflictError(f"There is already a fence called '{name}'.", "name")
            number = collection[FENCE_FILE_MARK]["next_id"]
            identity = number if {type(each) for each in taken} == {int} else str(number)
            properties = dict.fromkeys(self._declared) | {self._id_field: identity, naming: name}
            features.append({"type": "Feature", "properties": properties, "geometry": geometry})
            collection[FENCE_FILE_MARK]["next_id"] += 1
            return self._fence(features[-1], naming)

    def _change(
        self, identity: str, version: str, name: str | None, geometry: Json | None
    ) -> tuple[Fence, Fence]:
        with self._editing() as collection:
            features = collection["features"]
            feature, naming = self._find(features, identity), self._naming(features)
            before = self._fence(feature, naming)
            # A change that has been made already conflicts with nobody's.
            if not self._is_like(feature, naming, name, geometry):
                self._check_version(feature, version)
            if name and name != before.name:
                if naming == self._id_field:
                    message = f"The field '{naming}' is the fences' id, so it cannot change."
                    raise ConfigError(message, "name")
                feature["properties"] = _properties(feature) | {naming: name}
            if geometry:
                feature["geometry"] = geometry
                feature.pop("bbox", None)
            return before, self._fence(feature, naming)

    def _delete(self, identity: str, version: str) -> Fence:
        with self._editing() as collection:
            features = collection["features"]
            self._check_version(feature := self._find(features, identity), version)
            before = self._fence(feature, self._naming(features))
            others = [each for each in features if each is not feature]
            # An empty file has the fields that its source declares.
            left = _fields(others) if others else {self._id_field, *self._declared}
            if _fields([feature]) <= left:
                collection["features"] = others
            else:
                # Steps may use a field that only this fence has. With no shape, it fences nothing.
                feature["geometry"] = None
            return before

    @contextmanager
    def _editing(self) -> Iterator[Json]:
        collection = self._read()
        ids = (str(self._id(each)) for each in collection["features"])
        numbers = [int(each) + 1 for each in ids if each.isdecimal() and len(each) < 18]
        next_id = max([collection.get(FENCE_FILE_MARK, {}).get("next_id", 1), *numbers])
        collection[FENCE_FILE_MARK] = {"version": FORMAT_VERSION, "next_id": next_id}
        collection.pop("bbox", None)
        yield collection
        write_collection(self.path, collection)

    def _read(self) -> Json:
        try:
            if self.path.stat().st_size > MOST_BYTES:
                raise NotEditableError(f"A file of over {MOST_BYTES >> 20} MiB cannot be edited.")
            collection: Json = json.loads(self.path.read_bytes())
        except OSError as error:
            raise NotEditableError(f"Cannot read '{self.path.name}': {error.strerror}.") from None
        except (ValueError, RecursionError):
            collection = {}
        features = collection.get("features") if isinstance(collection, dict) else None
        if not (isinstance(features, list) and all(isinstance(each, dict) for each in features)):
            raise NotEditableError(f"'{self.path.name}' is not one GeoJSON feature collection.")
        if (crs := collection.get("crs")) and not any(name in str(crs) for name in _WGS_84):
            raise NotEditableError(f"'{self.path.name}' is not in WGS 84.")
        match collection.get(FENCE_FILE_MARK):
            case None | {"version": 1, "next_id": int()}:
                pass
            case _:
                raise NotEditableError(f"'{self.path.name}' was written by a newer Wakeline.")
        ids = [self._id(each) for each in features]
        if None in ids or len(set(map(str, ids))) < len(ids):
            raise NotEditableError(f"Each fence needs a '{self._id_field}' of its own.")
        return collection

    def _id(self, feature: Json) -> object:
        own = feature.get("id") if self._id_field in ("id", "feature_id") else None
        return _properties(feature).get(self._id_field, own)

    def _naming(self, features: list[Json]) -> str:
        present = dict.fromkeys(name for each in features for name in _properties(each))
        return name_field([*present, *self._declared]) or "name"

    def _fence(self, feature: Json, naming: str) -> Fence:
        identity = str(self._id(feature))
        name = _properties(feature).get(naming)
        version = hashlib.sha256(json.dumps(feature, sort_keys=True).encode()).hexdigest()[:16]
        return Fence(identity, str(name or identity), version, feature["geometry"])

    def _is_like(self, feature: Json, naming: str, name: str | None, geometry: Json | None) -> bool:
        """In what is given."""
        has_shape = geometry in (None, feature.get("geometry"))
        return has_shape and name in (None, self._fence(feature, naming).name)

    def _check_version(self, feature: Json, version: str) -> None:
        if self._fence(feature, self._id_field).version != version:
            raise ConflictError("Someone else has changed this fence.", "version")

    def _find(self, features: list[Json], identity: str) -> Json:
        for feature in features:
            if str(self._id(feature)) == identity and feature.get("geometry"):
                return feature
        raise NoSuchItemError(f"There is no fence '{identity}'.", hint="It may have been deleted.")


def write_collection(path: Path, collection: Json) -> None:
    """One feature a line, so that an edit shows as a small difference."""
    members = {name: value for name, value in collection.items() if name != "features"}
    lines = ",\n".join(json.dumps(each, ensure_ascii=False) for each in collection["features"])
    text = f'{json.dumps(members, ensure_ascii=False)[:-1]}, "features": [\n{lines}\n]}}\n'
    try:
        with replacing(path) as file:
            file.write(text.encode(errors="backslashreplace"))
    except OSError as error:
        raise RunError(f"Cannot write '{path.name}': {error.strerror}.") from None


def _properties(feature: Json) -> Json:
    properties = feature.get("properties")
    return properties if isinstance(properties, dict) else {}


def _fields(features: list[Json]) -> set[str]:
    return {n for each in features for n, value in _properties(each).items() if value is not None}


def _drawable(fence: Fence) -> Json | None:
    """Its geometry with closed rings. None for a malformed one, which analytics reject too."""
    try:
        if _is_plain_polygon(fence.geometry):
            return {"type": "Polygon", "coordinates": fence.geometry["coordinates"]}
        return dict(mapping(shape(fence.geometry)))
    except (ShapelyError, ValueError, TypeError, LookupError, AttributeError):
        return None


def _is_plain_polygon(geometry: Json) -> bool:
    """Such a one needs no Shapely, which takes five times as long as reading the file."""
    rings = list(map(np.array, geometry["coordinates"])) if geometry["type"] == "Polygon" else []
    return bool(rings) and all(
        xy.dtype == float and xy.shape[1:] == (2,) and len(xy) > 3 and all(xy[0] == xy[-1])
        for xy in rings
    )


def _check_geometry(geometry: Json) -> None:
    """A file's fences are repaired as they are read. One that is being drawn can be put right."""
    drawn = shape(geometry)
    if drawn.convex_hull.area == 0:
        raise ConfigError("The fence has no area.", "geometry", hint="Its corners are in a line.")
    if fault := position_columns(np.array([drawn])).repaired.get(0):
        hint = "Move its corners so that no edges cross."
        raise ConfigError(f"The fence is not a valid shape: {fault}.", "geometry", hint=hint)
