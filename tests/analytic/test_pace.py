from threading import Event, Thread

from tests.serving import eventually
from wakeline.analytic import pace
from wakeline.analytic.pace import Pace


def test_a_turn_is_waited_for_until_it_ends_or_lapses(monkeypatch):
    def take_turn():
        with shared.turn():
            has_had_turn.set()

    shared, has_had_turn = Pace(), Event()
    with shared.turn():
        Thread(target=take_turn).start()
        assert has_had_turn.wait(60)

    monkeypatch.setattr(pace, "_TURN_S", 600)
    has_had_turn.clear()
    with shared.turn():
        Thread(target=take_turn).start()
        assert not has_had_turn.wait(0.05)
    assert has_had_turn.wait(60)


def test_turns_grow_longer_and_shares_smaller_in_a_crowd(monkeypatch):
    def take_turn():
        with shared.turn() as share:
            shares.append(share)

    monkeypatch.setattr(pace, "_TURN_S", 0.001)
    monkeypatch.setattr(pace, "_LONGER_FOR_EACH", 10**6)
    monkeypatch.setattr(pace, "_LONGEST_TURN_S", 600)
    shared, shares = Pace(), []
    crowd = [Thread(target=take_turn) for _ in range(8)]
    with shared.turn() as first, shared.turn() as second:
        for each in crowd:
            each.start()
        eventually(lambda: len(shared._asked) == 10)
        assert (first, second, shares) == (1, 1, [])
    for each in crowd:
        each.join()
    assert shares == sorted(shares)
    assert (shares[0] <= 0.5, shares[-1]) == (True, 1)
