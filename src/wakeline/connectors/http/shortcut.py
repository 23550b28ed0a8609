"""A small request to `/ingest` read straight from a connection's bytes, and its reply as bytes.

Uvicorn, a task and the middleware take ten times as long as the rest of a row's way to the disk.
Whatever is unusual in a request is left to them.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from http import HTTPStatus
from typing import NamedTuple

import httptools
from starlette.responses import Response

from wakeline.connectors.http.heads import Head

# Uvicorn's own limit on a head.
_LONGEST_HEAD = 2**14
_LONGEST_BODY = 2**16
_HEADS_KEPT = 128
_FIRST_LINE = re.compile(rb"(GET|POST) /ingest/([\w.-]+)(?:\?([!-~]*))? HTTP/1\.([01])\r\n")
_UNUSUAL = frozenset({"content-encoding", "expect", "transfer-encoding", "upgrade"})


class SmallRequest(NamedTuple):
    head: Head
    # Where its body lies in the bytes, which may not have come yet.
    start: int
    end: int
    keeps_alive: bool


class _Headers(dict[str, str]):
    def on_header(self, name: bytes, value: bytes) -> None:
        self.setdefault(name.decode().lower(), value.decode("latin-1").rstrip(" \t"))


def small_request(data: bytes) -> SmallRequest | None:
    """The one that these bytes begin with, if they have its whole head."""
    return _request(data[: data.find(b"\r\n\r\n", 0, _LONGEST_HEAD) + 4])


# Senders repeat their heads, and those that put their row in the query repeat the rest.
@lru_cache(_HEADS_KEPT)
def _request(head: bytes) -> SmallRequest | None:
    if not ((line := _FIRST_LINE.match(head)) and (found := _headers(head[line.end() :]))):
        return None
    (method, feed, query, minor), (headers, size, closes) = line.groups(b""), found
    own = Head(method.decode(), feed.decode(), query, headers)
    return SmallRequest(own, len(head), len(head) + size, minor == b"1" and not closes)


@lru_cache(_HEADS_KEPT)
def _headers(lines: bytes) -> tuple[Mapping[str, str], int, bool] | None:
    """With the body's size, and whether the connection is to close."""
    headers = _Headers()
    try:
        httptools.HttpRequestParser(headers).feed_data(b"POST / HTTP/1.1\r\n" + lines)
        size = int(headers.get("content-length", 0))
    except (httptools.HttpParserError, httptools.HttpParserUpgrade, ValueError):
        return None
    if size > _LONGEST_BODY or "host" not in headers or not _UNUSUAL.isdisjoint(headers):
        return None
    return headers, size, "close" in headers.get("connection", "").lower()


@lru_cache(64)
def as_bytes(reply: Response, keeps_alive: bool, *common: tuple[bytes, bytes]) -> bytes:
    """`common` are the headers of every reply."""
    status = HTTPStatus(reply.status_code)
    headers = [*common, *reply.raw_headers, *([] if keeps_alive else [(b"connection", b"close")])]
    first = f"HTTP/1.1 {status.value} {status.phrase}".encode()
    return b"\r\n".join([first, *map(b": ".join, headers), b"", reply.body])
