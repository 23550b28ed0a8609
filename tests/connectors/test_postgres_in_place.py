"""Corrections and `keep`, against a real PostgreSQL with PostGIS."""

import random
from contextlib import closing

import polars as pl
import psycopg
import pytest

import wakeline
from tests.formats.encoders.samples import every_type
from wakeline.connectors.postgres import PostgresOutput, PostgresSource
from wakeline.connectors.postgres.correcting import _ByLocator
from wakeline.core.columns import REVISION, TRACK, X, Y
from wakeline.core.errors import RunError
from wakeline.plugin.events import ENDS, EPISODE
from wakeline.plugin.output import SEQUENCE, Delivery, NotDelivered
from wakeline.plugin.testing.outputs import SCHEMA, OutputRun, make_results, make_rows

COLUMNS = """n bigint, note text, vehicle text, t timestamptz, lon float8, lat float8,
    geom geometry(MultiPoint, 3857), seen text"""
# By name: the table that is there already, and the output's rights on it. None: it is the owner.
TABLES = {
    "new": (None, None),
    "own": (f"(id serial PRIMARY KEY, {COLUMNS})", None),
    "keyed": (f"(id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, {COLUMNS})", "ALL"),
    "keyless": (f"({COLUMNS})", "ALL"),
}


class Table:
    def __init__(self, url, admin, folder):
        self.url, self._admin, self._folder = url.replace("tester", "writer"), admin, folder
        self.sent = 0

    def __call__(self, statement):
        cursor = self._admin.execute(statement)
        return cursor.fetchall() if cursor.description else None

    def make(self, definition, rights):
        if definition:
            self(f"CREATE TABLE t {definition}")
            self(f"GRANT {rights} ON t TO writer" if rights else "ALTER TABLE t OWNER TO writer")

    def send(self, *parts, schema=SCHEMA, **options):
        """As a run does that has just started. By number, why rows were refused."""
        rows = pl.concat(parts, how="diagonal")
        rows = rows.with_columns((pl.int_range(pl.len()) + self.sent).alias(SEQUENCE))
        output = PostgresOutput(url=self.url, table="t", **options)
        refused = {}
        with closing(output.appender(schema, Delivery("one", self._folder))) as appender:
            try:
                appender.append(rows, None)
            except NotDelivered as error:
                refused = {rows["n"][at]: reason for at, reason in error.refused.items()}
        self.sent += rows.height
        return refused

    @property
    def notes(self):
        return self("SELECT n, note FROM t ORDER BY n")


@pytest.fixture
def db(postgis, tmp_path):
    with psycopg.connect(postgis, autocommit=True) as admin:
        admin.execute("DROP TABLE IF EXISTS t, wakeline_deliveries CASCADE")
        admin.execute("CREATE ROLE writer LOGIN PASSWORD 'dummy-password'")
        admin.execute("GRANT CREATE ON SCHEMA public TO writer")
        yield Table(postgis, admin, tmp_path)
        admin.execute("DROP OWNED BY writer CASCADE; DROP ROLE writer; DROP TABLE IF EXISTS t")


def retracted(*numbers):
    return make_results(numbers, "retracted")


def changed(*numbers, note="new"):
    return make_results(numbers, "changed", note)


@pytest.mark.parametrize("kind", TABLES)
def test_any_corrections_and_crashes_leave_the_rows_that_stand(db, kind, monkeypatch):
    db.make(*TABLES[kind])
    rng, standing, sent, pending = random.Random(kind), {}, set(), []
    committing = _ByLocator.committing

    def die(results):
        committing(results)
        raise SystemExit

    for step in range(54):
        n, note = rng.randrange(9), f"note {step}"
        if n in standing and rng.random() < 0.5:
            pending.append(make_results([n], "retracted", standing.pop(n)))
        else:
            revision = "changed" if n in standing else "added" if n in sent else None
            pending.append(make_results([n], revision, note))
            standing[n] = note
            sent.add(n)
        if step % 6 < 5:
            continue
        if step % 18 == 5:
            # The commit goes through, and the news of it is lost.
            db.send(*pending[:4])
            db.sent -= 4
        elif step % 18 == 11 and TABLES[kind][1]:
            with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
                patch.setattr(_ByLocator, "committing", die)
                db.send(*pending)
        assert db.send(*pending) == {}
        assert db.notes == sorted(standing.items())
        pending = []


@pytest.mark.parametrize("kind", ["own", "keyed"])
def test_a_changed_row_keeps_its_key_and_the_users_columns(db, kind):
    db.make(*TABLES[kind])
    db.send(make_rows([9]))
    db.send(make_results([0, 1]))
    db("UPDATE t SET seen = 'Ann'")
    db.send(retracted(0), changed(1).with_columns(_wl_x=0.0, _wl_y=0.0))
    assert db("SELECT id, n, seen FROM t ORDER BY id") == [(1, 9, "Ann"), (3, 1, "Ann")]
    assert db("SELECT note, ST_AsText(geom) FROM t WHERE id = 3") == [("new", "MULTIPOINT((0 0))")]


@pytest.mark.parametrize("kind", TABLES)
def test_a_correction_does_not_scan_the_table(db, kind):
    db.make(*TABLES[kind])
    db.send(make_results(range(5_000)))
    # Only a scan would meet this policy's other rows, as index conditions are tested first.
    db("CREATE SEQUENCE reads; GRANT ALL ON reads TO writer; ALTER SEQUENCE reads OWNER TO writer")
    db("ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
    db("CREATE POLICY counted ON t USING (nextval('reads') > 0)")
    db.send(retracted(7), changed(8, 9))
    assert db("SELECT last_value < 50 FROM reads") == [(True,)]
    assert db.notes[6:10] == [(6, "fine"), (8, "new"), (9, "new"), (10, "fine")]


def test_rows_are_found_again_in_a_keyless_table_that_was_rewritten(db):
    db.make(*TABLES["keyless"])
    twins = make_results([3, 4]).with_columns(make_rows([3, 3]))
    db.send(make_results(range(3)), twins)
    db.send(retracted(0))
    db("VACUUM FULL t")
    db("ALTER TABLE t ADD extra int")
    db.send(retracted(1, 3), changed(2))
    assert db.notes == [(2, "new"), (3, "fine")]


def test_a_key_that_has_passed_to_another_row_is_left_alone(db):
    db.make(*TABLES["keyed"])
    db.send(make_results([0]))
    db("TRUNCATE t RESTART IDENTITY; INSERT INTO t (n, note) VALUES (7, 'theirs')")
    db.send(retracted(0))
    assert db.notes == [(7, "theirs")]


def test_rows_that_a_trigger_skips_mislead_no_correction(db):
    db.make(*TABLES["keyed"])
    db("""CREATE OR REPLACE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql
          AS 'BEGIN RETURN CASE WHEN NEW.n != 1 THEN NEW END; END';
          CREATE TRIGGER skip BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION skip()""")
    db.send(make_results(range(4)))
    db.send(retracted(1, 3))
    assert db.notes == [(0, "fine"), (2, "fine")]


@pytest.mark.parametrize("rights", ["INSERT", "INSERT, SELECT", None])
def test_a_table_that_cannot_be_edited_goes_on_taking_rows(db, rights):
    db.make(f"({COLUMNS})", rights)
    # With no key, a published table takes no UPDATE or DELETE.
    db("CREATE PUBLICATION copies FOR TABLE t; ALTER PUBLICATION copies OWNER TO writer")
    refused = db.send(make_results([0, 1]), retracted(0), changed(1), make_results([2], "added"))
    assert [n for n, reason in refused.items() if "cannot be corrected" in reason] == [0, 1]
    assert db.notes == [(0, "fine"), (1, "fine"), (2, "fine")]


def test_a_retraction_makes_room_and_a_refused_change_costs_no_other(db):
    db.make("(note text UNIQUE CHECK (note != 'bad'))", None)
    db.send(*(make_results([n], None, note) for n, note in enumerate("abc")))
    refused = db.send(changed(1, note="a"), changed(2, note="bad"), retracted(0))
    assert (list(refused), db.notes) == ([2], [(1, "a"), (2, "c")])


def test_the_column_is_only_for_corrections_and_no_source_reads_it(db):
    count = "SELECT count(*) FROM pg_attribute WHERE attrelid = 't'::regclass AND attname ~ '_wl'"
    db.send(make_rows([0]))
    db.send(make_results([1]), corrections="none")
    assert db(count) == [(0,)]
    db.send(make_results([2]).drop(REVISION))
    assert db(count) == [(1,)]
    assert PostgresSource(url=db.url, table="t").load(set()).schema.fields == SCHEMA.fields


def latest_of(rows, key):
    """By key: the latest row's number and note, and the latest longitude."""
    table = {}
    for row in sorted(rows, key=lambda row: row["n"]):
        before = table.get(row[key], (None,) * 3)[2]
        table[row[key]] = row["n"], row["note"], before if row["lon"] is None else row["lon"]
    return sorted(table.values())


@pytest.mark.parametrize("key", ["vehicle", "note"])
def test_the_latest_row_of_each_key_stands_through_any_corrections(db, key):
    rng, standing, sent = random.Random(key), {}, set()
    options = {"keep": "latest"} | ({"key": key} if key == "note" else {})
    for _ in range(12):
        batch = []
        for n in rng.choices(range(14), k=4):
            if n in standing and rng.random() < 0.6:
                batch.append(standing.pop(n).with_columns(pl.lit("retracted").alias(REVISION)))
                continue
            revision = "changed" if n in standing else "added" if n in sent else None
            row = make_results([n], revision, rng.choice("xyz"))
            row = row.with_columns(**dict.fromkeys(("vehicle", TRACK), pl.lit("ab"[n % 2])))
            if n % 3 == 0:
                row = row.with_columns(**dict.fromkeys(("lon", "lat", X, Y), pl.lit(None, float)))
            batch.append(row)
            standing[n] = row
            sent.add(n)
        for is_repeat in (True, False)[rng.random() < 0.7 :]:
            assert db.send(*batch, **options) == {}
            db.sent -= len(batch) * is_repeat
        expected = latest_of([row.row(0, named=True) for row in standing.values()], key)
        assert db("SELECT n, note, lon FROM t ORDER BY n") == expected
        assert db("SELECT n, note, ST_X(geom) FROM t ORDER BY n") == expected


def test_rows_that_were_there_become_their_keys(db):
    db.make("(id serial, vehicle text PRIMARY KEY, driver text)", None)
    db("INSERT INTO t (vehicle, driver) VALUES ('bus', 'Bo'), ('van', 'Ann')")
    for numbers in ([2, 4], [3]):
        db.send(make_rows(numbers), keep="latest")
    assert db("SELECT id, driver, n FROM t ORDER BY id") == [(1, "Bo", None), (2, "Ann", 4)]


def test_a_table_of_history_is_not_taken_for_one_of_latest_rows(db):
    db.send(make_rows([0, 1]))
    with pytest.raises(RunError, match="several rows with one vehicle"):
        db.send(make_rows([2]), keep="latest")


@pytest.mark.parametrize("before", [{"keep": "latest"}, {"keep": "latest", "key": "n"}])
def test_an_edit_of_the_key_leaves_no_row_under_an_old_one(db, before):
    db.send(make_results([0], None, "a"), make_results([1], None, "b"), **before)
    kept, after = db.notes, {"keep": "latest", "key": "note"}
    with pytest.raises(RunError, match="'keep: latest, key: note' would never replace"):
        db.send(make_results([2], None, "c"), **after)
    assert db.notes == kept
    db("TRUNCATE t")
    db.send(make_results([2], None, "c"), **after)
    db.send(make_results([1], "retracted", "b"), **after)
    assert db.notes == [(2, "c")]


def test_an_edit_that_is_refused_and_put_back_costs_nothing(db):
    db.send(make_results([0, 1]), keep="latest")
    with pytest.raises(RunError, match="rows of 'keep: latest'"):
        db.send(retracted(1), keep="latest", key="note")
    db.send(retracted(1), keep="latest", key="vehicle")
    assert db.notes == [(0, "fine")]


def test_a_table_that_does_not_say_how_it_was_kept_goes_on(db):
    db.send(make_results([0]), keep="latest")
    db("ALTER TABLE t DROP _wl_kept_by")
    db.send(make_results([1]), keep="latest")
    assert db.notes == [(1, "fine")]


def test_a_table_of_history_is_not_taken_for_one_of_what_is_open(db):
    db.send(make_results([0]))
    schema = SCHEMA.with_columns({EPISODE: pl.String(), ENDS: pl.Boolean()})
    opened = make_results([1]).with_columns(**{EPISODE: pl.lit("1"), ENDS: False})
    with pytest.raises(RunError, match="rows of 'keep: all'"):
        db.send(opened, schema=schema, keep="open")


def test_the_owner_is_told_what_keep_needs(db):
    db.make(*TABLES["keyed"])
    with pytest.raises(RunError, match="may not add them") as refusal:
        db.send(make_rows([0]), keep="latest")
    db(refusal.value.hint.removeprefix("As the owner, run: "))
    assert db.send(make_rows([0, 1, 2], {2: "a\0"}), keep="latest").keys() == {2}
    assert db.notes == [(1, "fine")]


def test_any_type_can_come_back_from_the_earlier_rows(db):
    extra = every_type().select(pl.all().name.prefix("a_"))
    schema = SCHEMA.with_columns(extra.schema)
    db.send(make_results([0]).hstack(extra[:1]), schema=schema, keep="latest")
    first = db("TABLE t")
    db.send(make_results([1]).hstack(extra[1:]), schema=schema, keep="latest")
    db.send(retracted(1).hstack(extra[1:]), schema=schema, keep="latest")
    assert db("TABLE t") == first


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keep": "open"}, [("b", "Started")]),
        ({"keep": "latest", "key": "incident_id"}, [("a", "Ended"), ("b", "Started")]),
    ],
)
def test_a_batch_run_keeps_incidents(db, tmp_path, options, expected):
    speeds = [("a", 90), ("b", 10), ("a", 10), ("b", 90)]
    rows = [{"id": i, "t": f"2026-01-15T12:0{n}:00Z", "kmh": v} for n, (i, v) in enumerate(speeds)]
    analytic = {
        "sources": {"vans": {"type": "inline", "rows": rows, "track": "id", "time": "t"}},
        "steps": {"fast": {"tool": "detect_incidents", "open": "kmh > 80"}},
        "outputs": {
            "t": {"type": "postgres", "url": db.url, "table": "t", "write": "append", **options}
        },
    }
    for _ in range(2):
        wakeline.run(analytic, state=tmp_path)
        assert db("SELECT id, incident_status FROM t ORDER BY id") == expected


def test_what_is_open_follows_its_ends_their_retractions_and_a_fresh_start(db, tmp_path):
    def events(numbers, ends, revision=None):
        rows = make_results(numbers, revision)
        return rows.with_columns(**{EPISODE: (pl.col("n") % 10).cast(pl.String), ENDS: ends})

    def open_after(run, rows):
        run.send(rows)
        run.until_delivered()
        return [n for n, _ in db.notes]

    outputs = {"out": PostgresOutput(url=db.url, table="t", keep="open")}
    schema = SCHEMA.with_columns({EPISODE: pl.String(), ENDS: pl.Boolean()})
    with OutputRun(tmp_path / "a", outputs, schema) as run:
        assert open_after(run, events([1, 2, 12], False)) == [1, 12]
        assert open_after(run, events([22], True)) == [1]
        assert open_after(run, events([22], True, "retracted")) == [1, 12]
        run.restart()
        assert open_after(run, events([1], False, "retracted")) == [12]
        with OutputRun(tmp_path / "b", outputs, schema) as other:
            assert open_after(other, events([3], False)) == [3, 12]
        run.store.start_afresh()
        run.restart()
        assert open_after(run, events([4], False)) == [3, 4]


def test_two_analytics_with_the_same_results_correct_only_their_own(db, tmp_path):
    outputs = {"out": PostgresOutput(url=db.url, table="t")}
    for name in "ab":
        with OutputRun(tmp_path / name, outputs) as run:
            run.send(make_results([0], None, name))
            run.until_delivered()
    with OutputRun(tmp_path / "a", outputs) as run:
        run.send(retracted(0))
        run.until_delivered()
    assert db.notes == [(0, "b")]
