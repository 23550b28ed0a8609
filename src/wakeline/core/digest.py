"""Digests that are the same in every run and release, for the ids that users see."""

from functools import lru_cache

import numpy as np
import polars as pl

from wakeline.core.frames import series_of
from wakeline.core.kernel import Bytes, Digests, Ints, frozen, inline, kernel
from wakeline.core.spelling import composed

_LETTERS = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz234567", np.uint8)
_ID_LENGTH = 13
_LAST_ASCII = 127
_OF_NOTHING = np.uint64(0)


@inline
def mix(digest: np.uint64, value: int | np.uint64) -> np.uint64:
    """Fold a number into a digest, with the SplitMix64 finaliser."""
    bits = (digest ^ np.uint64(value)) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def digest_texts(texts: pl.Series, before: np.uint64 = _OF_NOTHING) -> Digests:
    """However their accents are spelled. `before` is the digest of what each is to follow."""
    joined, lengths = _bytes_of(texts)
    if joined.max(initial=0) > _LAST_ASCII:
        joined, lengths = _bytes_of(composed(texts))
    return _digest_each(joined, lengths, before)


@lru_cache(maxsize=4096)
def digest_of(text: str) -> np.uint64:
    return np.uint64(digest_texts(pl.Series([text]))[0])


def as_ids(digests: Digests) -> pl.Series:
    """Digests as text. Each starts with a letter, so no spreadsheet takes it for a number."""
    letters = series_of("", _spell(frozen(digests)).ravel()).reshape((len(digests), _ID_LENGTH))
    return letters.cast(pl.List(pl.UInt8)).cast(pl.Binary).cast(pl.String)


def _bytes_of(texts: pl.Series) -> tuple[Bytes, Ints]:
    """All in a row, and how many each has. Polars would plan a query for each of the two."""
    array = texts.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())
    _, offsets, joined = array.buffers()
    offsets = np.frombuffer(offsets, np.int64)[array.offset :][: len(array) + 1]
    joined = np.frombuffer(joined, np.uint8)[offsets[0] : offsets[-1]]
    return frozen(joined), frozen(offsets[1:] - offsets[:-1])


@kernel
def _digest_each(joined: Bytes, lengths: Ints, before: np.uint64) -> Digests:
    digests = np.empty(len(lengths), np.uint64)
    at = 0
    for text in range(len(lengths)):
        digest = before
        for _ in range(lengths[text]):
            digest = mix(digest, joined[at])
            at += 1
        digests[text] = digest
    return digests


@kernel
def _spell(digests: Digests) -> Bytes:
    letters = np.empty((len(digests), _ID_LENGTH), np.uint8)
    for row in range(len(digests)):
        for place in range(_ID_LENGTH):
            shift = np.uint64(5 * (_ID_LENGTH - 1 - place))
            letters[row, place] = _LETTERS[(digests[row] >> shift) & np.uint64(31)]
    return letters
