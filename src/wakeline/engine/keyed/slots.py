"""Gives each track a slot: the index of its state in every array of a step."""

import secrets

import numpy as np
import polars as pl
import pyarrow as pa

from wakeline.core.digest import mix
from wakeline.core.frames import rows_at
from wakeline.core.kernel import (
    AHEAD,
    Digests,
    Flags,
    Indexes,
    Ints,
    frozen,
    inline,
    kernel,
    prefetch,
)
from wakeline.engine.keyed.arrays import grown
from wakeline.engine.keyed.row_store import RowStore

_EMPTY = -1
_NAME = "track"
_FEWEST_SLOTS = 64
_SLOTS_IN_CACHE = 2**15
# Hashes never leave the process, and nobody can choose ids whose hashes crowd together.
_SEEDS = (secrets.randbits(63), secrets.randbits(63))
# Of a text that Arrow keeps within its view, which begins with its length.
_MOST_BYTES_IN_A_VIEW = 12
# In the key of a longer one, where a view has a length that no text reaches.
_IS_LONG = np.uint64(2**31)
_WITH_VIEWS = pl.CompatLevel.newest()


class Slots:
    """A hash table with linear probing.

    A track's *key* is two words. A short id is its own key, and a longer one has a hash for that.
    A bucket has a slot, and above that a *tag* from the key's hash, which spares most comparisons.
    """

    def __init__(self) -> None:
        self._keys: Digests = np.empty((0, 2), np.uint64)
        self._long_names: RowStore | None = None
        self._buckets: Indexes = np.empty(0, np.int32)
        # A stack of the slots that were given up.
        self._released: Indexes = np.empty(0, np.int32)
        # How many those are, and how many are in use.
        self._counts = np.zeros(2, np.int64)
        self._grow()

    @property
    def capacity(self) -> int:
        return len(self._keys)

    @property
    def used(self) -> int:
        return int(self._counts[1])

    def assign(self, tracks: pl.Series) -> tuple[Indexes, Indexes]:
        """Each row's slot, and the rows that brought a new track."""
        slots, is_new = np.empty(len(tracks), np.int32), np.zeros(len(tracks), np.bool_)
        done = 0
        for chunk in filter(len, tracks.get_chunks()):
            keys = _keys_of(chunk)
            while len(keys):
                table = self._buckets, self._keys, self._released, self._counts, _SEEDS[0]
                count = _assign(*table, keys, slots[done:], is_new[done:])
                keys, done = keys[count:], done + count
                if len(keys):
                    self._grow()
        new = np.flatnonzero(is_new).astype(np.int32)
        if len(new) and len(long := new[self._keys[slots[new], 0] & _IS_LONG > 0]):
            self._long_names = self._long_names or RowStore({_NAME: pl.String()})
            self._long_names.resize(self.capacity)
            self._long_names.put(slots[long], rows_at(tracks, long).to_frame(_NAME))
        return slots, new

    def names_of(self, slots: Indexes) -> pl.Series:
        keys = self._keys.take(slots, 0)
        if not (self._long_names and (is_long := keys[:, 0] & _IS_LONG > 0).any()):
            return _texts_in(keys)
        names = self._long_names.get(slots).to_series()
        if is_long.all():
            return names
        keys[is_long] = 0
        return names.zip_with(names.is_not_null(), _texts_in(keys))

    def release(self, slots: Indexes) -> None:
        _remove(self._buckets, self._keys, _SEEDS[0], frozen(slots))
        if self._long_names:
            self._long_names.clear(slots)
        self._released[self._counts[0] :][: len(slots)] = slots
        self._counts += len(slots), -len(slots)

    def _grow(self) -> None:
        """Double a table that has no unused slot."""
        size = max(2 * self.capacity, _FEWEST_SLOTS)
        self._keys, self._released = grown(self._keys, size), grown(self._released[:0], size)
        if self._long_names:
            self._long_names.resize(size)
        buckets_a_slot = 2 if size > _SLOTS_IN_CACHE else 4
        self._buckets = grown(self._buckets[:0], buckets_a_slot * size, _EMPTY)
        if self.used:
            _refill(self._buckets, self._keys, _SEEDS[0], self.used)


def _keys_of(texts: pl.Series) -> Digests:
    array = texts.to_arrow(compat_level=_WITH_VIEWS)
    views = np.frombuffer(array.buffers()[1], np.uint64).reshape(-1, 2)[array.offset :]
    keys = frozen(views[: len(texts)])
    if not len(long := _long_among(keys)):
        return keys
    names = (texts if len(long) == len(texts) else rows_at(texts, long)).to_frame()
    keys = keys.copy()
    keys[long, 0] = names.hash_rows(_SEEDS[0]).to_numpy() | _IS_LONG
    keys[long, 1] = names.hash_rows(_SEEDS[1]).to_numpy()
    return frozen(keys)


def _texts_in(views: Digests) -> pl.Series:
    array = pa.Array.from_buffers(pa.string_view(), len(views), [None, pa.py_buffer(views)])
    return pl.Series(_NAME, array)


@kernel
def _long_among(views: Digests) -> Indexes:
    """The rows whose text lies elsewhere."""
    long, count = np.empty(len(views), np.int32), 0
    for row in range(len(views)):
        long[count] = row
        count += int(np.uint32(views[row, 0]) > _MOST_BYTES_IN_A_VIEW)
    return long[:count]


@inline
def _hash(keys: Digests, at: int, seed: int) -> int:
    return int(np.int64(mix(mix(keys[at, 0], seed), keys[at, 1]) >> np.uint64(1)))


@inline
def _home(buckets: Indexes, hashed: int) -> int:
    return hashed >> 31 & (len(buckets) - 1)


@inline
def _tag(keys: Digests, hashed: int) -> int:
    return hashed & (2**31 - len(keys))


@inline
def _probe(buckets: Indexes, keys: Digests, hashed: int, wanted: Digests, row: int) -> int:
    """The bucket that holds a track, or the empty one where it would go."""
    at = _home(buckets, hashed)
    while buckets[at] != _EMPTY:
        slot = buckets[at] ^ _tag(keys, hashed)
        if slot < len(keys) and keys[slot, 0] == wanted[row, 0] and keys[slot, 1] == wanted[row, 1]:
            break
        at = (at + 1) & (len(buckets) - 1)
    return at


@kernel
def _assign(
    buckets: Indexes,
    keys: Digests,
    released: Indexes,
    counts: Ints,
    seed: int,
    wanted: Digests,
    slots: Indexes,
    is_new: Flags,
) -> int:
    """Stops early, at the row it returns, when no slot is left."""
    hashes, last, of_slot = np.empty(len(wanted), np.int64), len(wanted) - 1, len(keys) - 1
    for row in range(len(wanted)):
        hashes[row] = _hash(wanted, row, seed)
    for row in range(len(wanted)):
        if len(keys) > _SLOTS_IN_CACHE:
            prefetch(buckets, _home(buckets, hashes[min(row + 2 * AHEAD, last)]))
            prefetch(keys, buckets[_home(buckets, hashes[min(row + AHEAD, last)])] & of_slot)
        at = _probe(buckets, keys, hashes[row], wanted, row)
        if buckets[at] == _EMPTY:
            if counts[1] == len(keys):
                return row
            slot = released[counts[0] - 1] if counts[0] else counts[1]
            counts[0], counts[1] = max(counts[0] - 1, 0), counts[1] + 1
            keys[slot, 0], keys[slot, 1] = wanted[row, 0], wanted[row, 1]
            buckets[at], is_new[row] = _tag(keys, hashes[row]) | slot, True
        slots[row] = buckets[at] & of_slot
    return len(wanted)


@kernel
def _refill(buckets: Indexes, keys: Digests, seed: int, count: int) -> None:
    for slot in range(count):
        hashed = _hash(keys, slot, seed)
        buckets[_probe(buckets, keys, hashed, keys, slot)] = _tag(keys, hashed) | slot


@kernel
def _remove(buckets: Indexes, keys: Digests, seed: int, slots: Indexes) -> None:
    last = len(buckets) - 1
    for slot in slots:
        hole = _probe(buckets, keys, _hash(keys, slot, seed), keys, slot)
        at = (hole + 1) & last
        # Later entries move up, so that no probe stops short at the hole.
        while buckets[at] != _EMPTY:
            home = _home(buckets, _hash(keys, buckets[at] & (len(keys) - 1), seed))
            if (at - home) & last >= (at - hole) & last:
                buckets[hole] = buckets[at]
                hole = at
            at = (at + 1) & last
        buckets[hole] = _EMPTY
