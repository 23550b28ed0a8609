"""The rules of the tools that look at one track's rows alone."""

from itertools import pairwise
from statistics import fmean

from tests.tools.oracle.clock import Rule
from tests.tools.oracle.geometry import GEOD, metres, place


class Previous(Rule):
    def __init__(self, back):
        self.back = back

    def on_row(self, state, row):
        values = state.setdefault("values", [])
        yield {**row, "before": values[-self.back] if len(values) >= self.back else None}
        values.append(row["v"])

    def on_late(self, row):
        return [{**row, "before": None}]


class Motion(Rule):
    def __init__(self, history, idle_distance, idle_time):
        self.history, self.idle_distance, self.idle_time = history, idle_distance, idle_time

    def on_late(self, row):
        return [{**row, "distance_m": None, "idling": None, "total_duration_s": None}]

    def on_row(self, state, row):
        seen = state.setdefault("seen", [])
        if place(row) is None or (seen and seen[-1]["t"] == row["t"]):
            return self.on_late(row)
        seen.append(row)
        if len(seen) == 1 or metres(state["anchor"], row) > self.idle_distance:
            state["anchor"] = row
        if len(seen) == 1:
            return self.on_late(row)

        legs = list(pairwise(seen[-self.history :]))
        distances = [metres(a, b) for a, b in legs]
        durations = [b["t"] - a["t"] for a, b in legs]
        speeds = [d / t for d, t in zip(distances, durations, strict=True)]
        changes = [(b - a) / t for (a, b), t in zip(pairwise(speeds), durations[1:], strict=True)]
        climbs = [None if None in (a["v"], b["v"]) else b["v"] - a["v"] for a, b in legs]
        known = [climb for climb in climbs if climb is not None]
        out = {**row, "total_distance_m": sum(distances), "total_duration_s": sum(durations)}
        series = {
            "distance_m": distances,
            "duration_s": durations,
            "speed_mps": speeds,
            "acceleration_mps2": changes or [None],
        }
        for name, values in series.items():
            out[name] = values[-1]
            for word, statistic in (("min", min), ("max", max), ("avg", fmean)):
                out[f"{word}_{name}"] = None if values == [None] else statistic(values)
        last, anchored = seen[-2], row["t"] - state["anchor"]["t"]
        bearing = GEOD.inv(last["lon"], last["lat"], row["lon"], row["lat"])[0] % 360
        has_slope = climbs[-1] is not None and distances[-1]
        return [
            out
            | {
                "avg_speed_mps": sum(distances) / sum(durations),
                "bearing_deg": bearing if distances[-1] else None,
                "idling": anchored >= self.idle_time,
                "idle_s": anchored if anchored >= self.idle_time else 0,
                "climb_m": climbs[-1],
                "slope": climbs[-1] / distances[-1] if has_slope else None,
                "total_climb_m": sum(known) if known else None,
            }
        ]


class Incidents(Rule):
    """`v > 5` opens, and `v < 2` may close."""

    def __init__(self, *, close=False, confirm_after=0, emit="incidents"):
        self.close, self.confirm_after, self.emit = close, confirm_after, emit

    def on_late(self, row):
        return [{**row, "incident_status": None, "event_time": None}] if self.emit == "all" else []

    def on_row(self, state, row):
        if row["v"] is None:
            opens = ends = None
        else:
            opens, ends = row["v"] > 5, row["v"] < 2 if self.close else row["v"] <= 5
        if state.get("open"):
            rows = self.event(state, row, "Ended" if ends else "Ongoing", row["t"])
            if ends:
                state.clear()
            return rows
        if opens is False:
            state.clear()
        if opens and row["t"] - state.setdefault("start", row["t"]) >= self.confirm_after:
            state["open"] = True
            return self.event(state, row, "Started", state["start"])
        return self.on_late(row)

    def on_expiry(self, state, row, due):
        return self.event(state, row, "Ended", due) if state.get("open") else []

    def event(self, state, row, status, time):
        if status == "Ongoing" and self.emit == "changes":
            return []
        duration = row["t"] - state["start"]
        return [
            {**row, "incident_status": status, "event_time": time, "incident_duration_s": duration}
        ]


class Gaps(Rule):
    def __init__(self, after):
        self.after = after

    def on_row(self, state, row):
        if state.get("heard") == row["t"]:
            return
        if state.pop("silent", False):
            length = row["t"] - state["heard"]
            end = max(row["t"], state["heard"] + self.after)
            yield {**row, "gap_status": "Ended", "gap_duration_s": length, "event_time": end}
        state["heard"] = row["t"]

    def timers(self, state, row):
        def start():
            state["silent"] = True
            return [{**row, "gap_status": "Started", "event_time": row["t"] + self.after}]

        return [] if state.get("silent") else [(row["t"] + self.after, start, "track")]


class Volume(Rule):
    def __init__(self, per, limit):
        self.per, self.limit = per, limit

    def on_row(self, state, row):
        passed = state.setdefault("passed", [])
        if passed and row["t"] - passed[0] >= self.per:
            passed.clear()
        if len(passed) < self.limit:
            passed.append(row["t"])
            yield row


class Jumps(Rule):
    def __init__(self, max_speed):
        self.max_speed = max_speed

    def on_late(self, row):
        return [row]

    def on_row(self, state, row):
        def agrees(run):
            return not run or metres(run[-1], row) <= self.max_speed * (row["t"] - run[-1]["t"])

        def witnesses(run):
            return len({each["t"] for each in run})

        if place(row) is None:
            return [row]
        trusted, doubted = state.get("trusted", []), state.pop("doubted", [])
        if agrees(trusted):
            state["trusted"] = [*trusted, row]
            return [row]
        doubted = [*doubted, row] if agrees(doubted) else [row]
        if witnesses(doubted) >= 3 and witnesses(doubted) > witnesses(trusted):
            state["trusted"] = doubted
            return [row]
        state["doubted"] = doubted
        return [{**row, "lon": None, "lat": None}]
