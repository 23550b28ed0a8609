"""A few inputs for each target. `python -m tests.fuzz` runs them for longer."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The caps are Linux's limits.")


def test_each_target_takes_its_seeds_and_survives_damage_to_them():
    from tests.fuzz.runner import NAMES, fuzz

    tallies = dict(fuzz(NAMES, mutants=6))
    assert {name: tally.findings for name, tally in tallies.items() if tally.findings} == {}
    assert all(tally.inputs > 6 and tally.accepted for tally in tallies.values())
