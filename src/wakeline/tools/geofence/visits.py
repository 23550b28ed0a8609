"""The loop that follows each track in each fence."""

from wakeline.core import pool
from wakeline.core.digest import mix
from wakeline.core.kernel import Flags, Record, Records, inline, kernel
from wakeline.core.moments import EXPIRY, FIRST, LATE, RETEST, TICK
from wakeline.core.pool import END
from wakeline.core.units import NEVER
from wakeline.geo.prefetch import AHEAD, prefetch, prefetch_ahead
from wakeline.tools.geofence.layout import (
    CROSSED,
    DWELL,
    DWELLING,
    ENTER,
    EXIT,
    EXPIRED,
    FENCE_CHANGED,
    FIRST_SEEN,
    FOUND,
    IGNORED,
    LOST,
    MOVED,
    TIMER,
    UNCONFIRMED,
    VISITING,
    WAITING,
    Rules,
    Work,
    emit,
)

# A moment's part of the hits or passages: the first, and one past the last.
Span = tuple[int, int]


@kernel
def follow(work: Work, rules: Rules, has_position: Flags, has_timers: bool) -> None:
    hits, passages = (0, 0), (0, 0)
    for moment in range(len(work.kinds)):
        kind, slot = work.kinds[moment], work.slots[moment]
        hits = _next_span(work.hits, hits, moment)
        passages = _next_span(work.passages, passages, moment)
        prefetch_ahead(work.tracks, work.slots, moment)
        soon = work.slots[min(moment + AHEAD, len(work.slots) - 1)]
        prefetch(work.stays, work.first[soon])
        track = work.tracks[slot]
        if kind == FIRST:
            track["located"], track["judged"] = False, -NEVER

        if kind == TICK:
            while work.due[slot] < work.times[moment]:
                _fire_next_timer(work, rules, moment)
                work.due[slot] = _next_timer(work, rules, slot)[0]
        elif kind == EXPIRY:
            _expire(work, rules, moment)
        elif kind != LATE and has_position[moment]:
            if work.first[slot] != END or hits[0] < hits[1] or passages[0] < passages[1]:
                _screen_passages(work, moment, hits, passages)
                _end_visits(work, rules, moment, hits)
                _cross(work, rules, moment, hits, passages)
                _begin_visits(work, rules, moment, hits)
                work.due[slot] = _next_timer(work, rules, slot)[0] if has_timers else NEVER
            track["located"] = True


@inline
def _next_span(entries: Records, previous: Span, moment: int) -> Span:
    start = end = previous[1]
    while end < len(entries) and entries[end]["moment"] == moment:
        end += 1
    return start, end


@inline
def _find_hit(work: Work, hits: Span, fence: int) -> int:
    low, high = hits
    while low < high:
        middle = (low + high) >> 1
        if work.hits[middle]["fence"] < fence:
            low = middle + 1
        else:
            high = middle
    return low if low < hits[1] and work.hits[low]["fence"] == fence else END


@inline
def _standing(work: Work, moment: int, hit: int) -> int:
    """VISITING if the hit's fence counts for this track now; else WAITING or IGNORED."""
    fence = work.fences[work.hits[hit]["fence"]]
    now = max(work.times[moment], work.tracks[work.slots[moment]]["judged"])
    if not work.hits[hit]["matches"] or now > fence["end"] or fence["start"] > fence["end"]:
        return IGNORED
    return WAITING if now < fence["start"] else VISITING


@inline
def _end_visits(work: Work, rules: Rules, moment: int, hits: Span) -> None:
    slot, time = work.slots[moment], work.times[moment]
    at = work.first[slot]
    while at != END:
        stay = work.stays[at]
        following = stay["next"]
        hit = _find_hit(work, hits, stay["fence"])
        standing = IGNORED if hit == END else _standing(work, moment, hit)
        if standing != VISITING:
            if stay["phase"] >= VISITING:
                moved = hit == END and work.kinds[moment] != RETEST
                event, cause = (EXIT, MOVED) if moved else (LOST, FENCE_CHANGED)
                emit(work, rules, moment, stay, event, cause, time, NEVER)
            stay["phase"] = standing
        # The margin keeps a visit going, but nothing else.
        if hit == END or (stay["phase"] < UNCONFIRMED and not work.hits[hit]["inside"]):
            pool.remove(work.stays, work.first, work.free, slot, at)
        at = following


@inline
def _begin_visits(work: Work, rules: Rules, moment: int, hits: Span) -> None:
    slot, time, is_row = work.slots[moment], work.times[moment], work.kinds[moment] != RETEST
    for hit in range(hits[0], hits[1]):
        if not work.hits[hit]["inside"]:
            continue
        fence = work.hits[hit]["fence"]
        at = pool.find(work.stays, work.first, slot, fence)
        cause = FENCE_CHANGED
        if at == END:
            at = pool.add(work.stays, work.first, work.free, slot, fence)
            work.stays[at]["phase"] = IGNORED
            if is_row:
                cause = MOVED if work.tracks[slot]["located"] else FIRST_SEEN
        stay = work.stays[at]

        if stay["phase"] < UNCONFIRMED:
            stay["phase"] = _standing(work, moment, hit)
            if stay["phase"] == VISITING:
                _open(work, moment, stay, cause, max(time, work.fences[fence]["start"]))
                if not is_row:
                    work.tracks[slot]["judged"] = max(time, work.tracks[slot]["judged"])
        if stay["phase"] == UNCONFIRMED:
            _confirm(work, rules, moment, stay, time if is_row else stay["start"], NEVER)
        # A visit can be confirmed after its dwell was due.
        if stay["phase"] == VISITING and stay["start"] + rules.dwell_after < time:
            _dwell(work, rules, moment, stay, NEVER)


@inline
def _open(work: Work, moment: int, stay: Record, cause: int, start: int) -> None:
    stay["phase"], stay["cause"], stay["start"] = UNCONFIRMED, cause, start
    stay["id"] = mix(mix(work.digests[moment], work.fences[stay["fence"]]["digest"]), start)


@inline
def _confirm(work: Work, rules: Rules, moment: int, stay: Record, seen: int, due: int) -> None:
    """Announce a visit if the track was still seen inside long enough after its start."""
    if rules.confirm_after == 0 or seen - stay["start"] >= rules.confirm_after:
        stay["phase"] = VISITING
        event = ENTER if stay["cause"] <= CROSSED else FOUND
        emit(work, rules, moment, stay, event, stay["cause"], stay["start"], due)


@inline
def _dwell(work: Work, rules: Rules, moment: int, stay: Record, due: int) -> None:
    stay["phase"] = DWELLING
    emit(work, rules, moment, stay, DWELL, TIMER, stay["start"] + rules.dwell_after, due)


@inline
def _screen_passages(work: Work, moment: int, hits: Span, passages: Span) -> None:
    """A leg crosses a fence only if the track is outside it at both ends."""
    for at in range(passages[0], passages[1]):
        passage = work.passages[at]
        hit = _find_hit(work, hits, passage["fence"])
        was_in = pool.find(work.stays, work.first, work.slots[moment], passage["fence"]) != END
        passage["counts"] = not was_in and (hit == END or not work.hits[hit]["inside"])


@inline
def _cross(work: Work, rules: Rules, moment: int, hits: Span, passages: Span) -> None:
    slot = work.slots[moment]
    for index in range(passages[0], passages[1]):
        passage = work.passages[index]
        if not passage["counts"]:
            continue
        at = pool.add(work.stays, work.first, work.free, slot, passage["fence"])
        stay = work.stays[at]
        _open(work, moment, stay, CROSSED, passage["start"])
        stay["phase"] = VISITING
        hit = _find_hit(work, hits, passage["fence"])
        ends_in_margin = hit != END and _standing(work, moment, hit) == VISITING
        if not (passage["event"] == EXIT and passage["is_last"] and ends_in_margin):
            emit(work, rules, moment, stay, passage["event"], CROSSED, passage["time"], NEVER)
            pool.remove(work.stays, work.first, work.free, slot, at)
        elif stay["start"] + rules.dwell_after < work.times[moment]:
            _dwell(work, rules, moment, stay, NEVER)


@inline
def _next_timer(work: Work, rules: Rules, slot: int) -> tuple[int, int]:
    """When the track's first timer is due, and for which stay."""
    soonest, whose = NEVER, END
    at = work.first[slot]
    while at != END:
        stay = work.stays[at]
        fence = work.fences[stay["fence"]]
        due = NEVER if stay["phase"] == IGNORED else fence["end"]
        if stay["phase"] == WAITING:
            # A fence counts from the very instant that it begins.
            due = fence["start"] - 1
        elif stay["phase"] == VISITING and rules.dwell_after != NEVER:
            due = min(due, stay["start"] + rules.dwell_after)
        if due < soonest:
            soonest, whose = due, at
        at = stay["next"]
    return soonest, whose


@inline
def _fire_next_timer(work: Work, rules: Rules, moment: int) -> None:
    track = work.tracks[work.slots[moment]]
    due, at = _next_timer(work, rules, work.slots[moment])
    stay = work.stays[at]
    if stay["phase"] == VISITING and due == stay["start"] + rules.dwell_after:
        _dwell(work, rules, moment, stay, due)
        return
    track["judged"] = max(track["judged"], due + 1)
    if stay["phase"] == WAITING:
        _open(work, moment, stay, FENCE_CHANGED, due + 1)
        _confirm(work, rules, moment, stay, due + 1, due)
        return
    if stay["phase"] >= VISITING:
        emit(work, rules, moment, stay, LOST, FENCE_CHANGED, due, due)
    stay["phase"] = IGNORED


@inline
def _expire(work: Work, rules: Rules, moment: int) -> None:
    slot, time = work.slots[moment], work.times[moment]
    while work.first[slot] != END:
        stay = work.stays[work.first[slot]]
        if stay["phase"] >= VISITING:
            emit(work, rules, moment, stay, LOST, EXPIRED, time, time)
        pool.remove(work.stays, work.first, work.free, slot, work.first[slot])
    work.due[slot] = NEVER
