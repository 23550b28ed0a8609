"""Undoes gzip and zip, and gathers the files that belong together."""

import gzip
import io
import re
import zipfile
import zlib
from pathlib import Path, PurePath, PurePosixPath
from typing import IO

from wakeline.core.errors import ConfigError, RunError
from wakeline.formats.decoders.layers import chosen_layer
from wakeline.formats.decoders.payload import (
    HEAD_BYTES,
    Payload,
    TooLargeError,
    size_text,
    unpacked_limit,
)
from wakeline.formats.decoders.recognise import has_record_a_line, marked_encoding, recognise
from wakeline.plugin.inputs import InputOptions

Members = dict[PurePosixPath, zipfile.ZipInfo]

# By a file's ending, those of the files that are read with it.
SIDE_FILES = {
    ".shp": (".shx", ".dbf", ".prj", ".cpg"),
    ".tab": (".dat", ".map", ".id", ".dbf"),
    ".mif": (".mid",),
}
# The table that lists those of a File Geodatabase.
CATALOG = "a00000001.gdbtable"
_TABLE = re.compile(r"a[0-9a-f]{8}\.gdbtabl[ex]", re.IGNORECASE)
_WORKBOOKS = ("workbook.xml", "workbook.bin")
_SPREADSHEET = b"opendocument.spreadsheet"
_KMZ_ROOT = PurePosixPath("doc.kml")

GZIP = b"\x1f\x8b"
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
# How a file starts that is packed in either way.
PACKED = (GZIP, b"PK")
_ZIP_ENTRY, _MOST_MEMBERS = b"PK\x01\x02", 10_000
# A server may gzip a file that is packed already.
_MOST_LAYERS = 2
_CHUNK_BYTES = 2**22
_DOCUMENTS = (".pdf", ".md", ".html", ".htm", ".doc", ".docx", ".png", ".jpg", ".xsd", ".gfs")
_NOTES = ("readme", "license", "licence", "copying", "metadata")


def is_table(path: PurePath) -> bool:
    """Whether it is a file of a geodatabase that has rows. Indexes and locks have none."""
    return bool(_TABLE.fullmatch(path.name))


def side_files(path: Path, ending: str) -> dict[str, Path]:
    """By their endings, in any letter case."""
    if not (endings := SIDE_FILES.get(ending)):
        return {}
    return {
        other.suffix.lower(): other
        for other in sorted(path.parent.iterdir(), key=lambda other: other.stem == path.stem)
        if other.stem.lower() == path.stem.lower() and other.suffix.lower() in endings
    }


def _geodatabase(folder: Path, name: str) -> Payload:
    tables = {each.name.lower(): each for each in folder.iterdir() if is_table(each)}
    if CATALOG not in tables:
        raise ConfigError(f"{name} is a folder, and no File Geodatabase: it has no {CATALOG}.")
    return Payload(tables.pop(CATALOG), name, tables)


def unpack(payload: Payload, options: InputOptions, enough: int | None = None) -> Payload:
    """What is inside, under the same name. Anything that is not packed stays as it is.

    Of gzipped text with one record a line, it may stop beyond `enough` bytes.
    """
    if isinstance(payload.data, Path) and payload.data.is_dir():
        return _geodatabase(payload.data, payload.name)
    limit = unpacked_limit(payload)
    for _ in range(_MOST_LAYERS + 1):
        packed = payload
        if payload.head.startswith(GZIP):
            payload = _gunzip(payload, limit, options, enough)
        elif payload.head.startswith(_ZIP):
            payload = _unzip(payload, limit, options)
        if payload is packed:
            return payload
    raise RunError(f"{payload} is packed more than {_MOST_LAYERS} times over.")


def _gunzip(payload: Payload, limit: int, options: InputOptions, enough: int | None) -> Payload:
    unpacked = io.BytesIO()
    try:
        with _open(payload) as packed, gzip.open(packed) as file:
            while chunk := file.read(_CHUNK_BYTES):
                if unpacked.tell() + len(chunk) > limit:
                    raise _too_large(payload, limit)
                unpacked.write(chunk)
                if enough and unpacked.tell() > enough and _is_lines(unpacked, payload, options):
                    break
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise RunError(f"{payload} is a truncated or damaged gzip file ({error}).") from error
    return Payload(unpacked.getvalue(), payload.name)


def _is_lines(unpacked: io.BytesIO, payload: Payload, options: InputOptions) -> bool:
    start = Payload(unpacked.getbuffer()[:HEAD_BYTES].tobytes(), payload.name)
    is_packed = start.head.startswith((GZIP, *_ZIP))
    is_recoded = options.encoding or marked_encoding(start.head) not in (None, "utf-8-sig")
    return not (is_packed or is_recoded) and has_record_a_line(*recognise(start, options))


def _unzip(payload: Payload, limit: int, options: InputOptions) -> Payload:
    """A workbook stays as it is."""
    if payload.is_screened and payload.read().count(_ZIP_ENTRY) > _MOST_MEMBERS:
        raise TooLargeError(f"{payload} is a zip file of more than {_MOST_MEMBERS:,} files.")
    try:
        with _open(payload) as packed, zipfile.ZipFile(packed) as archive:
            # Some Windows programs part folders with a backslash.
            members = {
                PurePosixPath(member.filename.lower().replace("\\", "/")): member
                for member in archive.infolist()
            }
            is_workbook = _is_workbook(archive, members, payload)
            paths = list(members) if is_workbook else _data_files(members, payload, options)
            if sum(members[path].file_size for path in paths) > limit:
                raise _too_large(payload, limit)
            if is_workbook:
                return payload
            main, *others = (_extract(archive, members[path], payload) for path in paths)
    except (EOFError, ValueError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        raise RunError(f"{payload} is a truncated or damaged zip file ({error}).") from error
    names = [_sibling_name(path) for path in paths[1:]]
    return Payload(main, payload.name, dict(zip(names, others, strict=True)))


def _sibling_name(path: PurePosixPath) -> str:
    return {".kml": str(path), ".gdbtable": path.name, ".gdbtablx": path.name}.get(
        path.suffix, path.suffix
    )


def _extract(archive: zipfile.ZipFile, member: zipfile.ZipInfo, payload: Payload) -> bytes:
    # zipfile unpacks the other methods with no bound on their size.
    is_bounded = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    is_encrypted = member.flag_bits & 1
    if is_encrypted or not is_bounded:
        message = f"{payload} is encrypted, or packed by a method other than Deflate."
        raise RunError(message, hint="Unpack it first.")
    with archive.open(member) as file:
        return file.read(member.file_size + 1)


def _is_workbook(archive: zipfile.ZipFile, members: Members, payload: Payload) -> bool:
    stated = members.get(PurePosixPath("mimetype"))
    if not stated and PurePosixPath("[content_types].xml") not in members:
        return False
    kind = _extract(archive, stated, payload) if stated and stated.file_size < HEAD_BYTES else b""
    if _SPREADSHEET in kind or any(path.name in _WORKBOOKS for path in members):
        return True
    raise RunError(f"{payload} is a document, not data.", hint="Save its table as CSV or Excel.")


def _data_files(members: Members, payload: Payload, options: InputOptions) -> list[PurePosixPath]:
    """The one file that is no note or litter, and then those that belong to it."""
    files = [
        path
        for path, member in members.items()
        if path.name and not (member.is_dir() or "__macosx" in path.parts or path.name[0] == ".")
    ]
    data = [path for path in files if path.suffix not in _DOCUMENTS and path.stem not in _NOTES]
    kml = [path for path in data if path.suffix == ".kml"]
    is_kmz = kml == data or payload.name.lower().endswith(".kmz") or _KMZ_ROOT in kml
    if kml and is_kmz:
        return kml
    # A .tab with no .map is text with tabs.
    layers = [path for path in files if path.suffix in SIDE_FILES]
    layers = [p for p in layers if p.suffix != ".tab" or p.with_suffix(".map") in members]
    found = [path for path in files if path.name == CATALOG] + layers or data
    if not found:
        raise RunError(f"{payload} is a zip file with no data file in it.")
    if len(found) > 1 and found == layers:
        is_unique = len({path.stem for path in found}) == len(found)
        spelled = [PurePosixPath(members[path].filename) for path in found]
        names = [each.stem if is_unique else str(each) for each in spelled]
        found = [found[names.index(chosen_layer(names, options.layer, payload))]]
    if len(found) > 1:
        listed = ", ".join(members[path].filename for path in found[:5])
        message = f"{payload} holds {len(found)} data files, such as {listed}."
        raise RunError(message, hint="Unpack it, and name one file or a glob in `path`.")
    [main] = found
    if main.name == CATALOG:
        return [main, *(p for p in files if p.parent == main.parent and p != main and is_table(p))]
    sides = map(main.with_suffix, SIDE_FILES.get(main.suffix, ()))
    return [main, *(path for path in sides if path in members)]


def _open(payload: Payload) -> IO[bytes]:
    return payload.data.open("rb") if isinstance(payload.data, Path) else io.BytesIO(payload.data)


def _too_large(payload: Payload, limit: int) -> RunError:
    message = f"{payload} unpacks to more than its limit of {size_text(limit)}."
    advice = "send it as it is, or in parts" if payload.is_message else "unpack it first"
    return TooLargeError(message, hint=f"If that is right, {advice}.")
