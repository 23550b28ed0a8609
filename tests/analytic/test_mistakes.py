"""A wrong analytic stops before it starts, with the file, the line and a likely fix."""

import pytest

import wakeline
from wakeline import ConfigError

ANALYTIC = """\
sources:
  vans: {type: file, path: vans.csv, track: id, time: t, x: lon, y: lat}
  zones: {type: inline, id: name, x: lon, y: lat, radius: 1 km, rows: [{name: a, lon: 1, lat: 1}]}
steps:
  motion:
    tool: calculate_motion_statistics
    history: 5
  fast:
    tool: detect_incidents
    open: speed_mps > 3 AND inside(zones)
    confirm_after: 10 s
  visits: {tool: geofence, from: vans, with: zones, events: [enter]}
outputs:
  log: {type: file, from: fast, path: log.csv}
"""
# What is replaced and by what, the line that is blamed, and what the message must say.
MISTAKES = [
    ("steps:", "step:", 4, "Did you mean 'steps'?"),
    ("history:", "histroy:", 7, "Did you mean 'history'?"),
    ("history: 5", "history: 1", 7, "greater than or equal to 2"),
    ("history: 5", "history:", 7, "no value"),
    ("history: 5", "fields: [speed]", 7, "Did you mean 'speed_mps'?"),
    ("history: 5", "history: 5\n    history: 6", 8, "here twice"),
    ("history: 5", "history: !!python/name:os.system", 7, "is not allowed"),
    ("history: 5", "history: ${NOT_SET_ANYWHERE}", 7, "NOT_SET_ANYWHERE is not set"),
    ("history: 5", "history: 5\n\tfields: a", 8, "not valid YAML"),
    ("history: 5", "from: fast", 5, "wait for each other"),
    ("tool: detect_incidents", "tool: detect_incident", 9, "Did you mean 'detect_incidents'?"),
    ("tool: detect_incidents", "type: detect_incidents", 8, "Write `tool`"),
    ("open:", "close:", 8, "'open' is missing"),
    ("speed_mps >", "sped_mps >", 10, "Did you mean 'speed_mps'?"),
    ("speed_mps >", "avg(speed_mps) >", 10, "row"),
    ("inside(zones)", "inside(zone)", 10, "Did you mean 'zones'?"),
    ("10 s", "10", 11, "needs a unit"),
    ("10 s", "10 m", 11, "Did you mean 'min'?"),
    ("10 s", "-1 s", 11, "not negative"),
    ("[enter]", "[entered]", 12, "Did you mean 'enter'?"),
    ("from: vans", "from: van", 12, "Did you mean 'vans'?"),
    ("radius: 1 km, ", "", 10, "Give 'zones' a radius"),
    ("track: id", "track: ID", 2, "Did you mean 'id'?"),
    ("track: id", "fields: {id: {renam: x}}", 2, "Did you mean 'rename'?"),
    ("path: vans.csv", "path: van.csv", 2, "vans.csv"),
    ("type: file, path: vans", "type: replay, path: vans", 2, "Move it under `feeds`"),
    ("log.csv", "./vans.csv", 14, "would be overwritten"),
    ("path: vans.csv", "path: '*.csv'", 14, "would be overwritten"),
    ("log.csv}", "log.csv}\n  copy: {type: file, path: log.csv}", 15, "also writes"),
    ("file, from: fast, path: log.csv", "notify, from: fast, to: 'json://localhost'", 8, "emit"),
    ("visits:", "zones:", 12, "A source is also called"),
]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "vans.csv").write_text("id,t,lon,lat\na,2026-01-15T12:00:00Z,10,50\n")
    return tmp_path / "job.yaml"


def refusal(path, text):
    path.write_text(text)
    with pytest.raises(ConfigError) as error:
        wakeline.run(path)
    assert not (path.parent / "log.csv").exists()
    return str(error.value)


def test_the_analytic_itself_is_right_even_as_windows_saves_it(path):
    path.write_text(ANALYTIC, encoding="utf-8-sig", newline="\r\n")
    assert wakeline.run(path).read == 1


@pytest.mark.parametrize(
    ("right", "wrong", "line", "words"), MISTAKES, ids=[m[1] for m in MISTAKES]
)
def test_a_mistake(path, right, wrong, line, words):
    message = refusal(path, ANALYTIC.replace(right, wrong))
    assert message.startswith(f"{path}:{line}: ")
    assert words in message


@pytest.mark.parametrize(
    "text",
    [
        "a: " + "[" * 5_000,
        "a: &a [*a]",
        "a0: &a0 [x]\n"
        + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25)),
        "#" * 3_000_000,
        f"a: &a {'x' * 5_000}\nb: &b [{'*a, ' * 100}]\nc: [{'*b, ' * 100}]",
    ],
    ids=["deep", "endless", "unfolding", "large", "long text unfolding"],
)
def test_a_file_past_the_limits_is_refused(path, text):
    assert "limit" in refusal(path, text)


@pytest.mark.parametrize("text", ["%YAML 1.3\n---\na: 1", r'a: "\UFFFFFFFF"', r'a: "\U00110000"'])
def test_what_the_parser_does_not_check_itself(path, text):
    assert "not valid YAML" in refusal(path, text)


def test_a_variables_value_is_never_shown(path, monkeypatch):
    monkeypatch.setenv("FIELD", "hunter2")
    message = refusal(path, ANALYTIC.replace("track: id", "track: '${FIELD}'"))
    assert "${FIELD}" in message
    assert "hunter2" not in message


def test_nor_is_a_part_of_it(path, monkeypatch):
    monkeypatch.setenv("LIMIT", "Hunter2-Secret")
    assert "hunter2" not in refusal(path, ANALYTIC.replace("> 3", "> ${LIMIT}")).lower()
