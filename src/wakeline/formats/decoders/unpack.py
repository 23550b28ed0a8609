"""Undoes gzip and zip, within the limit on unpacked size."""

import gzip
import io
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import IO

from wakeline.core.errors import RunError
from wakeline.core.reading import InputOptions
from wakeline.formats.decoders.limits import (
    TooLargeError,
    size_text,
    unpacked_limit,
)
from wakeline.formats.decoders.payload import HEAD_BYTES, Payload
from wakeline.formats.decoders.recognise import has_record_a_line, recognise

SHAPEFILE_SIBLINGS = (".shx", ".dbf", ".prj", ".cpg")

_GZIP = b"\x1f\x8b"
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_ZIP_ENTRY, _MOST_MEMBERS = b"PK\x01\x02", 10_000
# A server may gzip a file that is packed already.
_MOST_LAYERS = 2
_CHUNK_BYTES = 2**22
_DOCUMENTS = (".pdf", ".md", ".html", ".htm", ".doc", ".docx", ".png", ".jpg")
_NOTES = ("readme", "license", "licence", "copying", "metadata")


def unpack(payload: Payload, options: InputOptions, enough: int | None = None) -> Payload:
    """What is inside, under the same name. Anything that is not packed stays as it is.

    Of gzipped text with one record a line, it may stop beyond `enough` bytes.
    """
    limit = unpacked_limit(payload)
    for _ in range(_MOST_LAYERS):
        if payload.head.startswith(_GZIP):
            payload = _gunzip(payload, limit, options, enough)
        elif payload.head.startswith(_ZIP):
            payload = _unzip(payload, limit)
    if payload.head.startswith((_GZIP, *_ZIP)):
        raise RunError(f"{payload} is packed more than {_MOST_LAYERS} times over.")
    return payload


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
    is_packed = start.head.startswith((_GZIP, *_ZIP))
    return not (is_packed or options.encoding) and has_record_a_line(*recognise(start, options))


def _unzip(payload: Payload, limit: int) -> Payload:
    if payload.is_screened and payload.read().count(_ZIP_ENTRY) > _MOST_MEMBERS:
        raise TooLargeError(f"{payload} is a zip file of more than {_MOST_MEMBERS:,} files.")
    try:
        with _open(payload) as packed, zipfile.ZipFile(packed) as archive:
            members = {PurePosixPath(m.filename.lower()): m for m in archive.infolist()}
            main = _data_file(members, payload)
            endings = SHAPEFILE_SIBLINGS if main.suffix == ".shp" else ()
            paths = [main, *(path for path in map(main.with_suffix, endings) if path in members)]
            if sum(members[path].file_size for path in paths) > limit:
                raise _too_large(payload, limit)
            files = {path.suffix: _extract(archive, members[path], payload) for path in paths}
    except (EOFError, ValueError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        raise RunError(f"{payload} is a truncated or damaged zip file ({error}).") from error
    return Payload(files.pop(main.suffix), payload.name, files)


def _extract(archive: zipfile.ZipFile, member: zipfile.ZipInfo, payload: Payload) -> bytes:
    # zipfile unpacks the other methods with no bound on their size.
    is_bounded = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    is_encrypted = member.flag_bits & 1
    if is_encrypted or not is_bounded:
        message = f"{payload} is encrypted, or packed by a method other than Deflate."
        raise RunError(message, hint="Unpack it first.")
    with archive.open(member) as file:
        return file.read(member.file_size + 1)


def _data_file(members: dict[PurePosixPath, zipfile.ZipInfo], payload: Payload) -> PurePosixPath:
    """The one Shapefile, or else the one file that is no note or litter."""
    if PurePosixPath("[content_types].xml") in members or PurePosixPath("mimetype") in members:
        raise RunError(f"{payload} is a spreadsheet or document.", hint="Save it as CSV.")
    files = [
        path
        for path, member in members.items()
        if path.name and not (member.is_dir() or "__macosx" in path.parts or path.name[0] == ".")
    ]
    shapefiles = [path for path in files if path.suffix == ".shp"]
    data = [path for path in files if path.suffix not in _DOCUMENTS and path.stem not in _NOTES]
    found = shapefiles or data
    if not found:
        raise RunError(f"{payload} is a zip file with no data file in it.")
    if len(found) > 1:
        names = ", ".join(members[path].filename for path in found[:5])
        message = f"{payload} holds {len(found)} data files, such as {names}."
        raise RunError(message, hint="Unpack it, and name one file or a glob in `path`.")
    return found[0]


def _open(payload: Payload) -> IO[bytes]:
    return payload.data.open("rb") if isinstance(payload.data, Path) else io.BytesIO(payload.data)


def _too_large(payload: Payload, limit: int) -> RunError:
    message = f"{payload} unpacks to more than its limit of {size_text(limit)}."
    advice = "send it as it is, or in parts" if payload.is_message else "unpack it first"
    return TooLargeError(message, hint=f"If that is right, {advice}.")
