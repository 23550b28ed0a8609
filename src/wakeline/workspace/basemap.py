"""The `basemap` of `workspace.yaml`: what it is, and which files and hosts it needs.

Browsers draw it. The server only checks it and hands out its files, and never contacts its hosts.
"""

import os
import posixpath
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import Annotated, Any, Literal
from urllib.parse import quote, unquote

import orjson
from pydantic import Field

from wakeline.analytic.config.settings import validated
from wakeline.analytic.config.yaml_edit import rewritten
from wakeline.analytic.config.yaml_file import YamlFile
from wakeline.connectors.local_files import Stamps, stamps_of
from wakeline.core.errors import ConfigError, suggest, under
from wakeline.core.folders import DATA, SETTINGS
from wakeline.core.options import OneOrMore, Options
from wakeline.core.syncing import replacing
from wakeline.workspace.editing.limits import lies_in_data
from wakeline.workspace.errors import explained
from wakeline.workspace.status import Report

FILES_AT = "/basemap/"
MOST_STYLE_BYTES = 8 * 2**20

# Nothing that could end or widen a content policy.
_ORIGIN = re.compile(r"https?://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(:\d{1,5})?(?=[/?]|\Z)", re.I | re.A)
_REMOTE = re.compile(r"[a-z][a-z0-9+.-]+:|//", re.I)
_TILE_NUMBERS = re.compile(r"\{(z|quadkey|bbox-epsg-3857)\}")
_PLACEHOLDERS = {
    **dict.fromkeys(("{z}", "{x}", "{y}", "{quadkey}"), r"\d+"),
    "{ratio}": "(@2x)?",
    "{fontstack}": "[^/.][^/]*",
    "{range}": r"\d+-\d+",
}
# The magic, the version, four spans of bytes, two compressions and the type of the tiles.
_PMTILES_HEADER = struct.Struct("<7sB8Q25x3B27x")
_GZIP = 2
_TILE_TYPES = range(1, 7)


class BasemapSettings(Options):
    path: Annotated[str, Field(min_length=1, max_length=2000)]
    """A style or PMTiles file in `data/`, or the address of one, or of image tiles."""
    dark: Annotated[str, Field(min_length=1, max_length=2000)] | None = None
    """What takes its place for those who prefer dark colours."""
    credit: Annotated[str, Field(max_length=500)] | None = None
    """Shown on the map. By default, what the style or the file gives."""
    hosts: Annotated[OneOrMore[str], Field(max_length=20)] = ()
    """Further servers that a style at an address loads from."""


class Drawing(Report):
    kind: Literal["style", "pmtiles", "tiles"]
    url: str


@dataclass
class Basemap:
    settings: BasemapSettings | None = None
    """As written, even if what they name is faulty."""
    error: ConfigError | None = None
    light: Drawing | None = None
    dark: Drawing | None = None
    hosts: set[str] = field(default_factory=set)
    files: dict[str, re.Pattern[str]] = field(default_factory=dict)
    """Within `data/`, each with what it matches: a name may have placeholders such as `{z}`."""


class WorkspaceBasemap:
    """Follows the files. Any thread may use it."""

    def __init__(self, root: Path) -> None:
        self._root, self._lock = root, Lock()
        self._known: tuple[set[Path], Stamps, Basemap] | None = None

    def current(self) -> Basemap:
        with self._lock:
            if not self._known or stamps_of(self._known[0]) != self._known[1]:
                reader = _Reader(self._root)
                found = reader.read(None)
                self._known = reader.looked_at, reader.stamps, found
            return self._known[2]

    def file(self, name: str) -> Path | None:
        """A file of `data/`, if it is one of the basemap's."""
        if not name.isprintable() or "\\" in name:
            return None
        path = self._root / DATA / name
        is_named = any(each.fullmatch(name) for each in self.current().files.values())
        return path if is_named and lies_in_data(path, self._root) and _is_file(path) else None

    def change(self, settings: BasemapSettings | None) -> None:
        """Leaves the rest of the file as it is written. A faulty basemap is refused."""
        with self._lock:
            before = _settings_file(self._root)
            data = dict(before.data)
            if settings:
                written = settings.model_dump(mode="json", exclude_defaults=True)
                data["basemap"] = written if len(written) > 1 else settings.path
            else:
                data.pop("basemap", None)
            after = rewritten(before, data)
            if error := _Reader(self._root).read(after).error:
                raise error
            with explained(SETTINGS), replacing(before.path) as file:
                file.write(after.text.encode())


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - `Path.is_file` raises on a name that is too long


def _settings_file(root: Path) -> YamlFile:
    path = root / SETTINGS
    file = YamlFile(path, None if path.exists() else "")
    if not isinstance(file.data, dict):
        raise ConfigError(f"{SETTINGS} must be a mapping, such as `basemap: data/town.pmtiles`.")
    return file


class _Reader:
    def __init__(self, root: Path) -> None:
        self._root, self._found = root, Basemap()
        self.looked_at: set[Path] = set()
        self.stamps: Stamps = {}

    def read(self, file: YamlFile | None) -> Basemap:
        self._watch(self._root / SETTINGS)
        try:
            file = file or _settings_file(self._root)
            if (written := file.data.get("basemap")) is not None:
                with under("basemap"):
                    self._read(written if isinstance(written, dict) else {"path": written})
        except ConfigError as error:
            if file and not error.place:
                error.place = file.place_of(error.key)
            return Basemap(self._found.settings, error)
        return self._found

    def _read(self, written: dict[str, Any]) -> None:
        found = self._found
        settings = found.settings = validated(BasemapSettings, written, self._root)
        with under("path"):
            found.light = self._drawing(settings.path.strip())
        with under("dark"):
            found.dark = self._drawing(settings.dark.strip()) if settings.dark else None
        with under("hosts"):
            for host in settings.hosts:
                self._allow_host(host if "//" in host else f"https://{host}")

    def _drawing(self, text: str) -> Drawing:
        if "${" in text:
            raise ConfigError("A basemap cannot use a secret, since every browser gets it.")
        text = text.removeprefix("pmtiles://")
        is_archive = text.partition("?")[0].lower().endswith(".pmtiles")
        if _REMOTE.match(text):
            self._allow_host(text)
            if not _TILE_NUMBERS.search(text):
                return Drawing(kind="pmtiles" if is_archive else "style", url=text)
            if re.search(r"\.(pbf|mvt)(\?|$)", text):
                hint = "Give the address of a style that uses them."
                raise ConfigError("Vector tiles do not say how they are drawn.", hint=hint)
            return Drawing(kind="tiles", url=text)
        # Items, which lie a folder down, write `../data/`.
        name = text.replace("\\", "/").removeprefix("../").removeprefix("./")
        name = self._allow_file(name.removeprefix(f"{DATA}/"))
        if is_archive:
            self._check_archive(name)
        elif name.lower().endswith(".json"):
            self._read_style(name)
        else:
            hint = "Give a `.pmtiles` file or a style's `.json`."
            if name.lower().endswith(".mbtiles"):
                hint = "Convert it, with `pmtiles convert` or GDAL."
            raise ConfigError(f"'{DATA}/{name}' is not a kind of basemap.", hint=hint)
        return Drawing(kind="pmtiles" if is_archive else "style", url=FILES_AT + quote(name))

    def _allow_host(self, address: str) -> None:
        if not (origin := _ORIGIN.match(address)):
            raise ConfigError(
                "An address must start with https:// or http:// and a server's plain name.",
                hint="It can have no user name or password, and no `{s}` or `*` in the name.",
            )
        self._found.hosts.add(origin[0].lower())

    def _allow_file(self, name: str, *, is_needed: bool = True) -> str:
        name = posixpath.normpath(name)
        path = self._root / DATA / name
        is_hidden = any(part.startswith(".") for part in name.split("/"))
        if is_hidden or not name.isprintable() or not lies_in_data(path, self._root):
            raise ConfigError(f"'{name}' is hidden, or not in {DATA}/.")
        self._watch(path)
        if _is_file(path):
            self._found.files[name] = re.compile(re.escape(name))
        elif is_needed:
            beside = [each.name for each in path.parent.glob(f"*{path.suffix}")]
            raise ConfigError(f"There is no file '{DATA}/{name}'.", hint=suggest(path.name, beside))
        return name

    def _allow_files(self, template: str) -> None:
        name = posixpath.normpath(template)
        is_glyphs = "{fontstack}" in name
        if name.startswith((".", "/")):
            raise ConfigError(f"'{name}' is hidden, or not in {DATA}/.")
        if is_glyphs and not name.endswith("{fontstack}/{range}.pbf"):
            raise ConfigError("Its `glyphs` must end in `{fontstack}/{range}.pbf`.")
        parts = re.split(r"(\{\w+\})", name)
        pattern = "".join(_PLACEHOLDERS.get(part) or re.escape(part) for part in parts)
        self._found.files[name] = re.compile(pattern)

    def _watch(self, path: Path) -> None:
        """Before it is read, so that a change meanwhile is noticed."""
        if path not in self.looked_at:
            self.looked_at.add(path)
            self.stamps |= stamps_of([path])

    def _start_of(self, name: str, size: int) -> bytes:
        try:
            with (self._root / DATA / name).open("rb") as file:
                return file.read(size)
        except OSError as error:
            raise ConfigError(f"'{DATA}/{name}' cannot be read: {error.strerror}.") from None

    def _check_archive(self, name: str) -> None:
        path, shown = self._root / DATA / name, f"'{DATA}/{name}'"
        header = self._start_of(name, _PMTILES_HEADER.size)
        if not header.startswith(b"PMTiles"):
            hint = "An MBTiles file, or one of PMTiles version 2, needs `pmtiles convert`."
            raise ConfigError(f"{shown} is not a PMTiles file of version 3.", hint=hint)
        _, version, *spans, of_index, of_tiles, tile_type = _PMTILES_HEADER.unpack(
            header.ljust(_PMTILES_HEADER.size, b"\xff")
        )
        if path.stat().st_size < max(map(sum, zip(spans[::2], spans[1::2], strict=True))):
            raise ConfigError(f"{shown} is cut short.", hint="Copy or download it again.")
        if version != 3:
            raise ConfigError(f"{shown} is of PMTiles version {version}, and only 3 is read.")
        if max(of_index, of_tiles) > _GZIP:
            hint = "Make it again with gzip."
            raise ConfigError(f"{shown} is packed with Brotli or Zstandard.", hint=hint)
        if tile_type not in _TILE_TYPES:
            raise ConfigError(f"{shown} holds neither images nor vector tiles.")

    def _read_style(self, name: str) -> None:
        text, shown = self._start_of(name, MOST_STYLE_BYTES + 1), f"'{DATA}/{name}'"
        if len(text) > MOST_STYLE_BYTES:
            raise ConfigError(f"{shown} is over a style's limit of {MOST_STYLE_BYTES >> 20} MiB.")
        try:
            style = orjson.loads(text.decode("utf-8-sig", "replace"))
        except orjson.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise ConfigError(f"{shown} is not JSON: {error.msg}, at {where}.") from None
        with _as_style(shown):
            for layer in style["layers"]:
                if layer["type"] != "background" and layer["source"] not in style["sources"]:
                    raise ConfigError(
                        f"The layer '{layer['id']}' has no source '{layer['source']}'.",
                        hint=suggest(layer["source"], style["sources"]),
                    )
            for use, address in _addresses(style):
                self._allow(use, address, posixpath.dirname(name))

    def _allow(self, use: str, address: str, folder: str) -> None:
        if address.startswith("data:"):
            return
        is_archive = address.startswith("pmtiles://")
        address = address.removeprefix("pmtiles://")
        name = posixpath.join(folder, unquote(address.partition("?")[0]))
        if _REMOTE.match(address):
            self._allow_host(address)
        elif is_archive:
            self._check_archive(self._allow_file(name))
        elif use == "index":
            hint = f"Write `pmtiles://{address}` for a PMTiles file, or else list its `tiles`."
            raise ConfigError(f"A source's `url` cannot be the file '{address}'.", hint=hint)
        elif use == "template":
            self._allow_files(name)
        elif use == "sprite":
            for ending in (".json", ".png", "@2x.json", "@2x.png"):
                self._allow_file(name + ending, is_needed="@" not in ending)
        else:
            self._allow_file(name)


def _addresses(style: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """All that a style loads, each with how it is used."""
    for source in style["sources"].values():
        yield from (("template", each) for each in source.get("tiles", []))
        if isinstance(source.get("data"), str):
            yield "file", source["data"]
        if "url" in source:
            yield "file" if source["type"] == "image" else "index", source["url"]
    if style.get("glyphs"):
        yield "template", style["glyphs"]
    sprites = style.get("sprite") or []
    for each in [{"url": sprites}] if isinstance(sprites, str) else sprites:
        yield "sprite", each["url"]


@contextmanager
def _as_style(shown: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        error.message = f"In {shown}: {error.message}"
        raise
    except (AttributeError, KeyError, TypeError):
        hint = "A style has `sources`, and `layers` that each have an `id`, `type` and `source`."
        raise ConfigError(f"{shown} is not a MapLibre style.", hint=hint) from None
