"""The `simulator` feed."""

from collections.abc import Set
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import polars as pl
import shapely
from pydantic import Field, JsonValue

from wakeline.core.clock import SMALL_STEP
from wakeline.formats.rows import FeedReader, from_frame
from wakeline.plugin import (
    INSTANT,
    NEVER,
    SECOND,
    SHAPE,
    ConfigError,
    Distance,
    Floats,
    GeneratedFeed,
    InputOptions,
    Ints,
    Key,
    LocationOption,
    PositiveDuration,
    Speed,
    Stream,
    Table,
    WakelineError,
    quantity,
)

if TYPE_CHECKING:
    from wakeline.connectors.simulator.rounds import Rounds

_METRES_A_DEGREE = 111_195
# The share of each round that a van spends parked at its stop.
_PARKED = 0.2
# Each way, across the town.
_STREETS = 24
_MOST_ROWS_AT_ONCE = 100_000


class SimulatorFeed(GeneratedFeed):
    """A made-up fleet of vans that drive from stop to stop, in real time.

    Its rows have the fields `id`, `t`, `lon` and `lat`. Where a van is depends only on the time
    and these settings.

    ```yaml
    vans: {type: simulator, tracks: 200, center: [9.99, 53.55], extent: 4 km}
    ```
    """

    kind = "simulator"
    open_to_api = True

    tracks: int = Field(default=20, ge=1, le=1_000_000)
    """How many vans there are."""
    every: PositiveDuration = quantity("1 s")
    """How often each reports."""
    streets: LocationOption | None = None
    """A file of lines to drive along, in both directions. They join where they share a vertex.
    By default the streets are a grid."""
    center: tuple[
        Annotated[float, Field(ge=-180, le=180)], Annotated[float, Field(ge=-80, le=80)]
    ] = (9.99, 53.55)
    """The longitude and latitude of the middle of their town. With `streets`, by default the
    middle of those."""
    extent: Annotated[Distance, Field(ge=100, le=1_000_000)] = quantity("5 km")
    """The width of the town."""
    speed: Annotated[Speed, Field(gt=0)] = quantity("40 km/h")
    """Their usual speed. Some trips are over twice as fast."""
    duration: PositiveDuration | None = None
    """Ends the feed after it has run this long. By default it never ends."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """Another number gives other routes."""

    @property
    def has_end(self) -> bool:
        return self.duration is not None

    def connect(self, needs: Set[Key], cursor: JsonValue) -> Stream:
        # So that a fault in the streets shows now.
        _ = self._rounds
        return _Fleet(self, needs, cursor if isinstance(cursor, dict) else {})

    def in_tests(self) -> InputOptions:
        track, time, x, y = map(self.name_of, ("id", "t", "lon", "lat"))
        keys = {"track": (track,), "time": (time,), "x": x, "y": y}
        sample = [{"id": "van-1", "t": "2026-01-15T12:00:00Z", "lon": 9.99, "lat": 53.55}]
        unset = {key: value for key, value in keys.items() if not getattr(self, key)}
        return self.model_copy(update={**unset, "sample": sample})

    def positions(self, vans: Ints, times: Ints) -> tuple[Floats, Floats]:
        """Longitudes and latitudes."""
        if self._rounds:
            lons, lats = self._rounds.positions(vans, times / SECOND, self._random(vans, 0))
            return lons.round(6), lats.round(6)
        return self._on_grid(vans, times)

    @cached_property
    def _rounds(self) -> "Rounds | None":
        if self.streets is None:
            return None
        # These are slow to import, and a grid needs neither.
        from wakeline.connectors.file import FileSource
        from wakeline.connectors.simulator.rounds import Rounds

        center = self.center if "center" in self.model_fields_set else None
        try:
            rows = FileSource(path=self.streets).load({"position"}).rows
            shapes = shapely.from_wkb(rows.get_column(SHAPE, default=pl.Series()).to_numpy())
            return Rounds(shapes, center, self.extent, self.speed, self.seed)
        except WakelineError as error:
            raise ConfigError(error.message, "streets", hint=error.hint) from None

    def _on_grid(self, vans: Ints, times: Ints) -> tuple[Floats, Floats]:
        # Two random points of a square are, on average, two thirds of its width apart by road.
        round_s = self.extent * 2 / 3 / self.speed / (1 - _PARKED)
        rounds, share = np.divmod(times / SECOND / round_s + self._random(vans, 0), 1)
        stop = rounds.astype(np.int64) * 2 + 1
        corners = (np.floor(self._random(vans, stop + n) * _STREETS) for n in range(4))
        east, north, to_east, to_north = ((each + 0.5) / _STREETS - 0.5 for each in corners)
        along, across = abs(to_east - east), abs(to_north - north)
        driven = np.minimum(share / (1 - _PARKED), 1) * (along + across)
        east += np.sign(to_east - east) * np.minimum(driven, along)
        north += np.sign(to_north - north) * np.maximum(driven - along, 0)

        lon, lat = self.center
        degrees = self.extent / _METRES_A_DEGREE
        lons = (lon + east * degrees / np.cos(np.radians(lat)) + 180) % 360 - 180
        return lons.round(6), (lat + north * degrees).round(6)

    def _random(self, vans: Ints, draw: Ints | int) -> Floats:
        """A number from 0 to 1 that depends only on the seed, the van and the draw."""
        bits = (vans + (self.seed << 32)).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        bits += np.asarray(draw).astype(np.uint64)
        for _ in range(3):
            bits = (bits ^ (bits >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
        return bits / 2.0**64


class _Fleet(Stream):
    def __init__(self, feed: SimulatorFeed, needs: Set[Key], cursor: dict[str, Any]) -> None:
        self._feed, self._options = feed, feed.in_tests()
        self._reader = FeedReader(self._options, needs)
        self.schema = self._reader.schema
        self._reports_done: int = cursor.get("reports", 0)
        self._last: int = cursor.get("last", -NEVER)
        self._is_running = False

    @property
    def cursor(self) -> JsonValue:
        return {"reports": self._reports_done, "last": self._last}

    @property
    def ended(self) -> bool:
        return self._reports_left <= 0

    @property
    def _reports_left(self) -> int:
        return -(-(self._feed.duration or NEVER) // self._feed.every) - self._reports_done

    def horizon(self, until: int) -> int | None:
        """Reports that an analytic was too busy for have waited, as they would have in a log."""
        has_backlog = self._is_running and until - self._last >= 2 * self._feed.every
        return self._last + self._feed.every if has_backlog and not self.ended else None

    def take(self, now: int) -> Table | None:
        feed = self._feed
        if self._last > now + SMALL_STEP:
            # The clock has taken a step back.
            self._last, self._is_running = -NEVER, False
        if not self._is_running:
            # Nobody was listening while the analytic was stopped.
            self._last = max(self._last, now - now % feed.every - feed.every)
            self._is_running = True
        due = (now - self._last) // feed.every
        count = min(due, self._reports_left, max(_MOST_ROWS_AT_ONCE // feed.tracks, 1))
        if count <= 0:
            return None
        times = np.repeat(self._last + feed.every * np.arange(1, count + 1), feed.tracks)
        vans = np.tile(np.arange(1, feed.tracks + 1), count)
        self._last, self._reports_done = int(times[-1]), self._reports_done + count

        lon, lat = feed.positions(vans, times)
        ids, instants = "van-" + pl.Series(vans).cast(pl.String), pl.Series(times).cast(INSTANT)
        frame = pl.DataFrame({"id": ids, "t": instants, "lon": lon, "lat": lat})
        return self._reader.read(from_frame(frame, self._options), now)
