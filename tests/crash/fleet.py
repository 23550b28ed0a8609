"""Vans that jump in and out of two yards, and the events that they must raise."""

import random
from datetime import UTC, datetime, timedelta
from itertools import count

VANS = 40
_START = datetime(2020, 1, 1, tzinfo=UTC)
LONGITUDES = {"west": 10.5, "east": 11.5, None: 13.5}

YARDS = [
    {"id": "west", "shape": "POLYGON ((10 50, 11 50, 11 51, 10 51, 10 50))"},
    {"id": "east", "shape": "POLYGON ((11 50, 12 50, 12 51, 11 51, 11 50))"},
]


def rows(seed):
    """Without end, numbered by `n`. Each van reports once a second, and starts in the west."""
    chance, yards = random.Random(seed), ["west"] * VANS
    for n in count():
        second, van = divmod(n, VANS)
        if second and chance.random() < 0.2:
            yards[van] = chance.choice(list(LONGITUDES))
        time = (_START + timedelta(seconds=second)).isoformat()
        yield {"n": n, "van": f"v{van}", "time": time, "lon": LONGITUDES[yards[van]], "lat": 50.5}


def events(sent):
    """A visit's duration shows that its start was remembered through every crash."""
    yard_at = {longitude: yard for yard, longitude in LONGITUDES.items()}
    visits = {}
    for row in sent:
        yard, time = yard_at[row["lon"]], datetime.fromisoformat(row["time"])
        is_known = row["van"] in visits
        before, since = visits.setdefault(row["van"], (None, None))
        if yard == before:
            continue
        if before:
            lasted = (time - since).total_seconds()
            yield {**row, "event": "exit", "fence_id": before, "visit_duration_s": lasted}
        if yard:
            event = "enter" if is_known else "found"
            yield {**row, "event": event, "fence_id": yard, "visit_duration_s": 0}
        visits[row["van"]] = yard, time
