"""An analytic's own feed is moved to `feeds/` in two edits, while its sender goes on."""

from tests.workspace.support import VANS, copying, running, van


def test_rows_that_come_between_the_two_edits_are_read(tmp_path):
    with running(tmp_path, analytics={"a": copying("a", feeds={"vans": VANS})}) as fleet:
        fleet.send(van(1))
        fleet.written("a", 1)
        fleet.save(feeds={"vans": VANS})
        fleet.send(van(2))
        fleet.save(analytics={"a": copying("a")})
        fleet.send(van(3))
        assert fleet.written("a", 3) == [1, 2, 3]
