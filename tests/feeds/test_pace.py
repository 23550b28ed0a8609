import random
from contextlib import closing

import polars as pl
import pytest

from wakeline.engine.intake.pace import Pace
from wakeline.store.feed_log import FeedLog


class Watched:
    def __init__(self, log):
        self._log, self.now = log, 0.0
        # The seconds for which timers stood still, and how often the feed went down.
        self.stalled, self.outages, self._cause = 0.0, 0, ""
        self.restart()

    def restart(self):
        self.pace = Pace(self._log, lambda: self.now)

    def wait(self, seconds):
        end = self.now + seconds
        while self.now < end:
            step = min(0.3, end - self.now)
            self.now += step
            before, self._cause = self._cause, self.pace.review()
            self.outages += bool(self._cause and not before)
            self.stalled += step * self.pace.is_overdue
            self.pace.save()

    def play(self, reports):
        """Each is a time from now, and the tracks that are heard then."""
        start = self.now
        for at, tracks in sorted(reports):
            self.wait(start + at - self.now)
            self.pace.heard(pl.Series([str(each) for each in tracks]))

    @property
    def is_down(self):
        return self.pace.is_overdue and bool(self._cause)


@pytest.fixture
def feed():
    log = FeedLog(None)
    with closing(log.database):
        yield Watched(log)


def in_turn(size, every, rounds):
    return [((r + n / size) * every, [n]) for r in range(rounds) for n in range(size)]


def at_once(size, every, rounds):
    return [(r * every, range(size)) for r in range(rounds)]


def at_random(size, every, rounds):
    rng = random.Random(1)
    return [(rng.uniform(0, every * rounds), [n]) for _ in range(rounds) for n in range(size)]


def in_bursts(size, every, rounds):
    return [(r * every + post / 10, range(size)) for r in range(rounds) for post in range(5)]


@pytest.mark.parametrize("pattern", [in_turn, at_once, at_random, in_bursts])
@pytest.mark.parametrize(("size", "every"), [(50, 1), (40, 30), (2000, 2)])
def test_a_busy_feed_is_up_until_it_stops(feed, pattern, size, every):
    feed.play(pattern(size, every, 8))
    assert feed.outages == 0
    assert feed.stalled < 0.02 * feed.now
    feed.wait(1.25 * every + 0.6)
    assert feed.pace.is_overdue
    feed.wait(2 * every)
    assert feed.is_down
    feed.play([(0, [0])])
    assert not feed.pace.is_overdue


@pytest.mark.parametrize("pattern", [in_turn, at_once])
@pytest.mark.parametrize("size", [1, 10])
def test_a_small_fleet_falls_silent(feed, pattern, size):
    feed.play(pattern(size, 1, 10))
    feed.wait(60)
    assert (feed.outages, feed.stalled) == (0, 0)


def test_one_upload_shows_no_pace(feed):
    feed.play(at_once(100, 0.1, 20))
    feed.wait(60)
    assert (feed.outages, feed.stalled) == (0, 0)


@pytest.mark.parametrize(("size", "leaving"), [(50, 1), (50, 5), (400, 20)])
def test_a_fleet_that_goes_off_duty_is_no_outage(feed, size, leaving):
    reports = in_turn(size, 5, 5 + size // leaving)
    feed.play((at, [n]) for at, (n,) in reports if at < 5 * (5 + n / leaving))
    feed.wait(60)
    assert feed.outages == 0


def test_neither_an_outage_nor_a_night_is_taken_for_the_pace(feed):
    feed.play([(0, [0]), (900, [0])])
    for outage in (1, 2):
        feed.play(at_once(50, 1, 6))
        feed.wait(2)
        assert feed.pace.is_overdue
        feed.wait(60)
        assert feed.outages == outage


def test_a_sender_that_does_not_outlast_a_restart(feed):
    feed.play(at_once(50, 10, 5))
    feed.wait(1)
    feed.restart()
    feed.wait(10)
    assert (feed.pace.is_overdue, feed.outages) == (True, 0)
    feed.wait(15)
    assert feed.is_down
    feed.restart()
    assert feed.pace.review()
