"""What a layer remembers besides its rows."""

from collections.abc import Collection
from typing import Self

from pydantic import BaseModel

from wakeline.store.layers.freshness import Freshness
from wakeline.store.layers.query import Geometry, Keep


class Claim(BaseModel, frozen=True, defer_build=True):
    """What one analytic asks of a layer that it writes."""

    public: bool = False
    retain: int | None = None

    @classmethod
    def safest(cls, claims: Collection["Claim"]) -> Self:
        """Shows no row and removes no row that any of them would not."""
        times = [claim.retain for claim in claims]
        return cls(
            public=bool(claims) and all(claim.public for claim in claims),
            retain=None if None in times else max(filter(None, times), default=None),
        )


class State(BaseModel, defer_build=True):
    identity: str
    keep: Keep
    schema_digest: str
    summary: str | None = None
    # By the analytic's file, relative to the folder of all layers.
    claims: dict[str, Claim] = {}
    # By the same, and by what each of its outputs takes rows from, the fields that it writes.
    written: dict[str, dict[str, list[str]]] = {}
    # Those whose files could not be edited when the layer was unpublished.
    unpublished: set[str] = set()
    geometries: set[Geometry] = set()
    freshness: Freshness | None = None
    expired_on_arrival: int = 0

    # The highest position in stored order, and the highest number of a track, ever given.
    position: int = 0
    tracks: int = 0
    # Of the last writers, when each began and at which position. A copy that is put back gives
    # positions out again, but to another writer.
    epochs: list[tuple[int, int]] = []

    # Each of these rises when that happens. Readers compare them with what they saw before.
    tail_cuts: int = 0
    replacements: int = 0
    retypings: int = 0
    file_changes: int = 0

    # The `file_changes` that the Delta log shows.
    published: int = -1
    # When and at which position the tail was last cut, and how many blobs it has gained since.
    cut_at: int = 0
    cut_position: int = 0
    blobs: int = 0
    # When files that are no longer used can be deleted.
    sweep_at: int | None = None

    @property
    def granted(self) -> Claim:
        return Claim.safest(self.claims.values())

    def fields_of(self, claimants: Collection[str]) -> frozenset[str] | None:
        """Those that they write. None while one has only run under a release that did not say."""
        if not self.written.keys() >= {*claimants}:
            return None
        outputs = (fields for each in claimants for fields in self.written[each].values())
        return frozenset[str]().union(*outputs)
