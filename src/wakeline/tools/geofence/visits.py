"""The loop that follows each track in each fence."""

from wakeline.core import pool
from wakeline.core.digest import mix
from wakeline.core.kernel import Flags, Record, Records, inline, kernel
from wakeline.core.moments import EXPIRY, FIRST, LATE, RETEST, TICK, is_missed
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
# In place of a phase, where the track has no stay.
_NO_STAY = -1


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
            # Timers that the clock has passed come first, and then those before the next row.
            for by_clock in (True, False):
                while _fire_next_timer(work, rules, moment, by_clock):
                    pass
            _set_timers(work, rules, moment)
        elif kind == EXPIRY:
            _expire(work, rules, moment)
        elif kind != LATE and has_position[moment]:
            if work.first[slot] != END or hits[0] < hits[1] or passages[0] < passages[1]:
                _screen_passages(work, moment, hits, passages)
                _end_visits(work, rules, moment, hits)
                _cross(work, rules, moment, hits, passages)
                _begin_visits(work, rules, moment, hits)
                work.due[slot] = NEVER
                if has_timers:
                    _set_timers(work, rules, moment)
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
def _event_time(work: Work, moment: int) -> int:
    return int(work.clocks[moment]["date"] if work.kinds[moment] == RETEST else work.times[moment])


@inline
def _note_judged(work: Work, slot: int, time: int) -> None:
    work.tracks[slot]["judged"] = max(work.tracks[slot]["judged"], time)


@inline
def _standing(work: Work, moment: int, hit: int, phase: int) -> int:
    """VISITING if the hit's fence counts for this track now; else WAITING or IGNORED.

    A row counts at its own time, but takes back nothing that the clock has decided.
    """
    fence, now = work.fences[work.hits[hit]["fence"]], work.times[moment]
    start, end, is_retest = fence["start"], fence["end"], work.kinds[moment] == RETEST
    if not work.hits[hit]["matches"] or start > end:
        return IGNORED
    if phase == IGNORED:
        now = max(now, work.tracks[work.slots[moment]]["judged"])
    elif phase == WAITING and is_retest:
        if is_missed(work.clocks[moment], work.row_times[moment], start, end):
            return WAITING
    elif phase >= UNCONFIRMED and (not is_retest or start <= work.clocks[moment]["date"]):
        now = max(now, start)
    if now > end:
        return IGNORED
    return WAITING if now < start else VISITING


@inline
def _end_visits(work: Work, rules: Rules, moment: int, hits: Span) -> None:
    slot, time = work.slots[moment], _event_time(work, moment)
    at = work.first[slot]
    while at != END:
        stay = work.stays[at]
        following = stay["next"]
        hit = _find_hit(work, hits, stay["fence"])
        standing = IGNORED if hit == END else _standing(work, moment, hit, stay["phase"])
        if standing != VISITING:
            if stay["phase"] >= VISITING:
                moved = hit == END and work.kinds[moment] != RETEST
                event, cause = (EXIT, MOVED) if moved else (LOST, FENCE_CHANGED)
                emit(work, rules, moment, stay, event, cause, time, NEVER)
                if work.kinds[moment] == RETEST and hit != END and standing == IGNORED:
                    _note_judged(work, slot, work.times[moment])
            stay["phase"] = standing
        # The margin keeps a visit going, but nothing else.
        if hit == END or (stay["phase"] < UNCONFIRMED and not work.hits[hit]["inside"]):
            pool.remove(work.stays, work.first, work.free, slot, at)
        at = following


@inline
def _begin_visits(work: Work, rules: Rules, moment: int, hits: Span) -> None:
    slot, time, is_row = work.slots[moment], _event_time(work, moment), work.kinds[moment] != RETEST
    for hit in range(hits[0], hits[1]):
        if not work.hits[hit]["inside"]:
            continue
        fence = work.hits[hit]["fence"]
        at = pool.find(work.stays, work.first, slot, fence)
        cause = FENCE_CHANGED
        if at == END:
            at = pool.add(work.stays, work.first, work.free, slot, fence)
            work.stays[at]["phase"] = _NO_STAY
            if is_row:
                cause = MOVED if work.tracks[slot]["located"] else FIRST_SEEN
        stay = work.stays[at]

        if stay["phase"] < UNCONFIRMED:
            stay["phase"] = _standing(work, moment, hit, stay["phase"])
            if stay["phase"] == VISITING:
                start = min(max(time, work.fences[fence]["start"]), work.fences[fence]["end"])
                _open(work, moment, stay, cause, start)
        if stay["phase"] == UNCONFIRMED:
            _confirm(work, rules, moment, stay, time if is_row else stay["start"], NEVER)
        # A visit can be confirmed after its dwell was due.
        if is_row and stay["phase"] == VISITING and stay["start"] + rules.dwell_after < time:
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
        ends_in_margin = hit != END and _standing(work, moment, hit, _NO_STAY) == VISITING
        if not (passage["event"] == EXIT and passage["is_last"] and ends_in_margin):
            emit(work, rules, moment, stay, passage["event"], CROSSED, passage["time"], NEVER)
            pool.remove(work.stays, work.first, work.free, slot, at)
        elif stay["start"] + rules.dwell_after < work.times[moment]:
            _dwell(work, rules, moment, stay, NEVER)


@inline
def _fence_due(work: Work, stay: Record) -> int:
    if stay["phase"] == IGNORED:
        return NEVER
    fence = work.fences[stay["fence"]]
    # A fence counts from the very instant that it begins.
    return int(fence["start"] - 1 if stay["phase"] == WAITING else fence["end"])


@inline
def _dwell_due(rules: Rules, stay: Record) -> int:
    has_timer = stay["phase"] == VISITING and rules.dwell_after != NEVER
    return int(stay["start"] + rules.dwell_after) if has_timer else NEVER


@inline
def _timer(work: Work, rules: Rules, moment: int, stay: Record, is_dwell: bool) -> tuple[int, int]:
    """When a timer is due on the track's clock, and on the fences'. One at least is NEVER."""
    row_time = work.row_times[moment]
    if is_dwell:
        # A visit that no row has shown yet has only the fences' clock to go by.
        due = _dwell_due(rules, stay)
        return (NEVER, due) if stay["start"] > row_time else (due, NEVER)
    fence = work.fences[stay["fence"]]
    missed = is_missed(work.clocks[moment], row_time, fence["start"], fence["end"])
    return NEVER, NEVER if missed and stay["phase"] == WAITING else _fence_due(work, stay)


@inline
def _set_timers(work: Work, rules: Rules, moment: int) -> None:
    slot, soonest, soonest_fence = work.slots[moment], NEVER, NEVER
    at = work.first[slot]
    while at != END:
        for is_dwell in (True, False):
            due, fence_due = _timer(work, rules, moment, work.stays[at], is_dwell)
            soonest, soonest_fence = min(soonest, due), min(soonest_fence, fence_due)
        at = work.stays[at]["next"]
    work.due[slot], work.fence_due[slot] = soonest, soonest_fence


@inline
def _fire_next_timer(work: Work, rules: Rules, moment: int, by_clock: bool) -> bool:
    clock = work.clocks[moment]
    first, whose, dwells = (NEVER, NEVER), END, False
    at = work.first[work.slots[moment]]
    while at != END:
        stay = work.stays[at]
        for is_dwell in (True, False):
            due = _dwell_due(rules, stay) if is_dwell else _fence_due(work, stay)
            by_track, by_fences = _timer(work, rules, moment, stay, is_dwell)
            is_overdue = by_track < work.times[moment]
            if not by_clock:
                fired, has_passed = NEVER, is_overdue or due < clock["row"]
            else:
                fired = max(by_fences, clock["earliest"])
                fired = max(by_track + clock["lead"], clock["known"]) if is_overdue else fired
                has_passed = fired < clock["now"]
            if has_passed and (fired, due) < first:
                first, whose, dwells = (fired, due), at, is_dwell
        at = stay["next"]
    if whose != END:
        fired = first[0] - clock["lead"] if by_clock else NEVER
        _fire(work, rules, moment, work.stays[whose], dwells, fired)
    return whose != END


@inline
def _fire(work: Work, rules: Rules, moment: int, stay: Record, is_dwell: bool, fired: int) -> None:
    due = _fence_due(work, stay)
    # A fence may end by the clock before a slow track's own time has come to its dwell.
    if is_dwell or _dwell_due(rules, stay) <= due < NEVER:
        _dwell(work, rules, moment, stay, fired)
    elif stay["phase"] == WAITING:
        _open(work, moment, stay, FENCE_CHANGED, due + 1)
        _confirm(work, rules, moment, stay, due + 1, fired)
    else:
        if stay["phase"] >= VISITING:
            emit(work, rules, moment, stay, LOST, FENCE_CHANGED, due, fired)
        stay["phase"] = IGNORED
        _note_judged(work, work.slots[moment], due + 1)


@inline
def _expire(work: Work, rules: Rules, moment: int) -> None:
    slot, time = work.slots[moment], work.times[moment]
    while work.first[slot] != END:
        stay = work.stays[work.first[slot]]
        if stay["phase"] >= VISITING:
            emit(work, rules, moment, stay, LOST, EXPIRED, time, time)
        pool.remove(work.stays, work.first, work.free, slot, work.first[slot])
    work.due[slot] = NEVER
