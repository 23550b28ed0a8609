import logging
from collections.abc import Sequence, Set
from typing import Literal

from pydantic import Field

from wakeline.core.columns import POSITION, TIME, TRACK
from wakeline.core.component import FieldName, OneOrMore
from wakeline.core.errors import ConfigError, under
from wakeline.core.moments import EXPIRY, RETEST, TICK
from wakeline.core.operators import Operator, Recall, TrackOperator
from wakeline.core.schema import Key
from wakeline.core.tool import Context, Reference, ReferringTool
from wakeline.core.units import NEVER, Distance, Duration, PositiveDuration, quantity
from wakeline.tools.geofence.evidence import Evidence
from wakeline.tools.geofence.layout import EVENT_NAMES, TRACK_STATE, Rules
from wakeline.tools.geofence.watch import Watch
from wakeline.tools.parts.changing_rows import reference_rows
from wakeline.tools.parts.key_match import KeyMatch
from wakeline.tools.parts.results import ComputingTool

log = logging.getLogger(__name__)

Event = Literal["enter", "exit", "found", "lost", "dwell"]


class Geofence(ComputingTool, ReferringTool):
    """Follows each track in each fence, so nested and adjacent fences work. One row an event.

    An event has the observation's fields, `fence_id`, the fence's fields with `fence_` before
    them, `event`, `cause`, `event_time`, `visit_id`, `visit_start` and `visit_duration_s`.

    | `event` | `cause` | When |
    |---|---|---|
    | `enter`, `exit` | `moved` | the track was seen on one side and then on the other |
    | `enter`, `exit` | `crossed` | with `cross_within`, a leg passed through |
    | `found` | `first_seen` | the track's first position is inside |
    | `found`, `lost` | `fence_changed` | the fence began, ended or changed, or the `match` did |
    | `lost` | `expired` | `time_window` ran out; the visit lasted until its last row |
    | `dwell` | `timer` | once, when a visit has lasted `dwell_after` |

    For one observation, visits that end come first, then crossings by time, then visits that
    begin; otherwise fences keep their order. A fence with an `end_time` counts from its `time`
    until then, by the clock, however old a track's last position is. A line or polygon is inside
    a fence when any part of it is.

    ```yaml
    visits: {tool: geofence, with: zones, exit_margin: 20 m, dwell_after: 30 min}
    ```
    """

    kind = "geofence"
    group = "Places"

    with_: str = Field(alias="with")
    """The source, feed or step that has the fences."""
    match: dict[FieldName, str] = Field(default={})
    """Own fields, each with the fence's field that it must equal for the fence to count."""
    events: OneOrMore[Event] = ()
    """Emits only these. By default all."""
    exit_margin: Distance = quantity("0 m")
    """A visit ends only farther than this from the fence, so jitter on a border is one visit."""
    confirm_after: Duration = quantity("0 s")
    """A visit counts only once a row this much later is still inside. Its first event comes on
    that row, dated at the first."""
    dwell_after: PositiveDuration | None = None
    """Emits `dwell` when a visit has lasted this long, even with no new row."""
    cross_within: PositiveDuration | None = None
    """Counts a visit where the line between two positions outside, at most this far apart in
    time, passes through. Times are interpolated. Lines and polygons cross as their centres do."""

    @property
    def needs(self) -> Set[Key]:
        return {"track", "time", "position"}

    @property
    def references(self) -> Sequence[Reference]:
        return [self.reference(self.with_, "position")]

    def build(self, context: Context) -> Sequence[Operator]:
        own, fences = (
            context.schema,
            reference_rows(context.referenced[self.with_], self.with_window),
        )
        with under("with"):
            fences.check_inside()
            fences.check_ids()
        if self.events == ("dwell",) and self.dwell_after is None:
            raise ConfigError("Nothing can dwell.", "events", hint="Add `dwell_after: 30 min`.")
        if self.cross_within and self.confirm_after:
            log.warning("No row confirms a crossing, so with confirm_after none is counted.")

        keys = KeyMatch(self.match, own, fences) if self.match else None
        wanted = sum(1 << EVENT_NAMES.index(name) for name in set(self.events or EVENT_NAMES))
        watch = Watch(
            own,
            fences,
            Evidence(fences, keys, self.exit_margin),
            Rules(self.confirm_after, self.dwell_after or NEVER, wanted),
            None if self.confirm_after else self.cross_within,
            self.prefix,
        )
        following = fences.following("visits")
        keys_too = (TIME, TRACK) if following or self.cross_within else ()
        last_position = [
            name for name in (*POSITION, *self.match, *keys_too) if name in own.columns
        ]
        recalls = context.live or context.occasion.carries_state or following or self.cross_within
        recall = Recall(last_position, positioned=True, for_rows=bool(self.cross_within))
        operator = TrackOperator(
            "visits",
            watch.schema,
            watch.follow,
            self.time_window,
            arrays={"track": TRACK_STATE},
            pool=watch.pool,
            recall=recall if recalls else None,
            followings=(following,) if following else (),
            wants=frozenset({EXPIRY, RETEST, TICK} if watch.has_timers else {EXPIRY, RETEST}),
            has_fence_timers=watch.has_timers,
        )
        return [operator]
