import asyncio
import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import eventually
from wakeline.core.clock import wall_time
from wakeline.core.columns import ID, RECEIVED, SHAPE, TIME, X
from wakeline.core.units import DAY, HOUR, SECOND
from wakeline.feeds import ingest
from wakeline.formats.rows import FeedReader
from wakeline.plugin.receiving import Receipt
from wakeline.plugin.testing.feeds import KEYS, ScriptedFeed, message, row
from wakeline.store import feed_log


@pytest.fixture
def reads(monkeypatch):
    """The height of each batch that a FeedReader is given."""
    heights, read = [], FeedReader.read

    def counted(self, records, received):
        heights.append(records.frame.height)
        return read(self, records, received)

    monkeypatch.setattr(FeedReader, "read", counted)
    return heights


def feature(track, geometry):
    return json.dumps(
        {"type": "Feature", "properties": {"id": track}, "geometry": geometry}
    ).encode()


def all_at_once(consumer, puts):
    """The receipts of puts that queue up, in order, behind a commit that is under way."""
    with ThreadPoolExecutor(len(puts) + 1) as pool:
        with consumer.hosted.log.database.transaction():
            pool.submit(consumer.inbox.put, [])
            eventually(lambda: consumer.inbox._writing.locked())
            sent = []
            for messages, key in puts:
                sent.append(pool.submit(consumer.inbox.put, messages, key=key))
                eventually(lambda: len(consumer.inbox._queue) > len(sent))
        return [each.result() for each in sent]


def resend(consumer, records):
    """As the resend queue does, but with the receipt."""
    put = ingest.Put([each.encode() for each in records], resent_through=0)
    return consumer.inbox.submit(put, wait=False)


def test_a_sender_that_cannot_be_answered_costs_no_other_its_answer(consumer, caplog):
    consumer.open(ScriptedFeed(**KEYS))

    async def answers():
        got = asyncio.Queue()
        for track, answer in {"a": lambda _: 1 / 0, "b": got.put_nowait, "c": [].pop}.items():
            consumer.inbox.offer(message(track), None, answer)
        first = await got.get()
        consumer.inbox.offer(b"junk", None, got.put_nowait)
        return first, await got.get()

    assert asyncio.run(asyncio.wait_for(answers(), 30)) == (Receipt(1, 0), Receipt(0, 1))
    assert "could not be answered" in caplog.text


def test_rows_that_a_step_has_taken_are_no_backlog_and_do_not_outlast_the_run(consumer):
    consumer.open(ScriptedFeed(**KEYS))
    for track in "abc":
        consumer.inbox.put([message(track)])
        consumer.step()
        assert consumer.health["backlog_rows"] == 0
    consumer.cursor = None
    consumer.open(ScriptedFeed(**KEYS))
    consumer.step()
    assert (consumer.tracks, consumer.rejects) == (["a", "b", "c"], [])


# Decoding together


@pytest.mark.parametrize(
    ("options", "written"),
    [
        (KEYS, message),
        (KEYS, lambda n: json.dumps([row(n)], indent=1).encode()),
        ({"track": "id"}, lambda n: feature(n, {"type": "Point", "coordinates": [9, 53]})),
        ({"track": "column_1", "header": False}, lambda n: b"%d,9.5,53.5\n" % n),
    ],
)
def test_many_messages_are_read_in_one_go(consumer, reads, options, written):
    consumer.open(ScriptedFeed(**options))
    assert consumer.inbox.put([written(n) for n in range(100)]) == Receipt(100, 0)
    assert reads == [100]
    assert consumer.until_track(99) == [str(n) for n in range(100)]


def test_senders_share_a_commit_and_each_gets_its_own_counts(consumer, put, reads):
    puts = [
        ([message("a")], None),
        ([b'{"id": oops}'], None),
        ([message("b"), b'{"id": "no time"}'], "k"),
        ([b"junk"], None),
        ([message("c")], None),
        ([message("again")], "k"),
    ]
    counts = [(1, 0), (0, 1), (1, 1), (0, 1), (1, 0), (1, 1)]
    assert all_at_once(consumer, puts) == [Receipt(*each) for each in counts]
    table = consumer.step()
    assert consumer.tracks == ["a", "b", "c"]
    assert table.rows[RECEIVED].n_unique() == 1
    assert table.rejects["place"].to_list() == ["line 1", "line 1", "message"]
    assert len(reads) <= 2


@pytest.mark.parametrize(
    "bad",
    [
        b"junk",
        b"some, words\nand, more",
        b'{"id": "\xff"}',
        b'{"id": "x"',
        b'{"error": {"code": 498, "message": "Invalid token"}}',
        b"<html><title>Bad gateway</title></html>",
        b'{"a":' * 2_000 + b"1" + b"}" * 2_000,
        gzip.compress(message("cut"))[:-9],
        b'{"type": "Feature", "properties": {}, "geometry": null}',
    ],
    ids=range(9),
)
@pytest.mark.parametrize("at", [0, 1])
def test_a_bad_message_costs_no_other_row(consumer, put, bad, at):
    messages = [message("a"), message("b")]
    messages.insert(at, bad)
    assert put(messages) == Receipt(2, 1)
    assert consumer.until_track("b") == ["a", "b"]


def test_a_record_that_crashes_the_reader_costs_no_other_row(consumer, put, monkeypatch):
    def fussy(self, records, received, read=FeedReader.read):
        assert "b" not in records.frame["id"]
        return read(self, records, received)

    monkeypatch.setattr(FeedReader, "read", fussy)
    assert put([b"\n".join(map(message, "abcd"))]) == Receipt(3, 1)
    assert consumer.until_track("d") == ["a", "c", "d"]
    assert consumer.rejects[0]["place"] == "line 2"


def test_junk_does_not_settle_the_schema(consumer):
    stream = consumer.open(ScriptedFeed())
    assert consumer.inbox.put([b'{"hello": 1}']) == Receipt(0, 1)
    assert consumer.step().rejects.height == 1
    assert stream.schema is None
    consumer.inbox.put([message("a")])
    assert stream.schema is None
    consumer.step()
    assert list(stream.schema.fields) == ["id", "t", "lon", "lat"]


def test_refusals_and_ended_ids_share_the_commit_of_their_cursor(consumer):
    consumer.open(ScriptedFeed(id="id"), needs=())
    put = consumer.inbox.put
    assert put([message("a")], refusals=[(b"?", "Odd.")], ended=["b"], cursor=3) == Receipt(1, 1)
    table = consumer.step()
    assert (table.gone[ID].to_list(), table.rejects["reason"].to_list()) == (["b"], ["Odd."])
    put([], refusals=[(b"?", "Odd.")] * 10)
    assert consumer.inbox._writer.decoder.key_fields.trouble.endswith("rejected. Odd.")


def test_a_row_dated_too_far_ahead_counts_as_rejected(put):
    assert put([message("a"), message("b", t="2999-01-01T00:00:00Z")]) == Receipt(1, 1)


def test_a_rejected_feature_goes_back_with_its_geometry(consumer):
    consumer.open(ScriptedFeed(track="id", time="t"))
    sent = json.loads(feature("a", {"type": "Point", "coordinates": [9, 53]}))
    sent["properties"]["t"] = "2100-01-01T00:00:00Z"
    assert consumer.inbox.put([json.dumps(sent).encode()]) == Receipt(0, 1)
    consumer.step()
    consumer.open(ScriptedFeed(track="id", time="t", max_future="36500 d"))
    assert resend(consumer, [consumer.rejects[0]["record"]]) == Receipt(1, 0)
    assert consumer.step().rows[X].to_list() == [9]


def test_rejected_records_can_be_sent_again(consumer):
    consumer.open(ScriptedFeed(**KEYS, format="delimited", time_format="%d.%m.%Y"))
    assert consumer.inbox.put([b"id,t,lon,lat\na,2026/01/15,9,53"]) == Receipt(0, 1)
    consumer.step()
    consumer.open(ScriptedFeed(**KEYS, format="delimited", time_format="%Y/%m/%d"))
    assert resend(consumer, [consumer.rejects[0]["record"], "{junk"]) == Receipt(1, 1)
    assert consumer.step().rows[X].to_list() == [9]


# Reading the log


def test_a_batch_is_bounded_and_does_not_pass_the_clock(consumer, put, monkeypatch):
    monkeypatch.setattr(feed_log, "BATCH_ROWS", 4)
    before = wall_time() - 1
    put([message(n) for n in range(9)])
    put([message(9, speed=3)])
    stream = consumer.stream
    assert stream.horizon(before) is None
    assert stream.take(before) is None
    assert before < stream.horizon(wall_time()) <= wall_time()
    assert [consumer.step().rows.height for _ in range(3)] == [4, 4, 2]
    assert consumer.tables[-1].rows["speed"].to_list() == [None, 3]


def test_an_idle_stream_does_not_touch_its_file(consumer, put):
    put([message("a")])
    consumer.step()
    consumer.hosted.log.database.close()
    assert consumer.stream.horizon(wall_time()) is None
    assert consumer.step() is None
    consumer.stream.committed()


@pytest.mark.parametrize(("step", "followed"), [(SECOND, 0), (HOUR, HOUR)])
def test_the_time_of_receipt_falls_only_with_a_large_step(
    consumer, put, monkeypatch, step, followed
):
    put([message("a")])
    first = consumer.step().rows[RECEIVED][0]
    monkeypatch.setattr("wakeline.store.feed_log.wall_time", lambda: first - step)
    consumer.open(ScriptedFeed(**KEYS))
    put([message("b")])
    assert consumer.step().rows[RECEIVED][0] == first - followed


def test_the_connectors_cursor_and_the_schema_outlast_a_restart(consumer, put):
    put([message("a", speed=0)], cursor={"offset": 7})
    put([message("b")])
    stream = consumer.open(ScriptedFeed(**KEYS))
    assert consumer.inbox.cursor == {"offset": 7}
    assert "speed" in stream.schema.fields


def test_a_new_analytic_skips_what_waited_and_says_so(consumer, put, caplog):
    put([message("a"), message("b")], cursor=2, key="k")
    consumer.cursor = None
    consumer.open(ScriptedFeed(**KEYS))
    assert consumer.inbox.cursor is None
    assert "Skipped 2 acknowledged" in caplog.text
    put([message("c")], key="k")
    assert consumer.until_track("c") == ["c"]
    resend(consumer, [each["record"] for each in consumer.rejects])
    assert consumer.until_track("b") == ["c", "a", "b"]


def test_a_new_analytic_may_start_at_the_earliest_row(consumer, put):
    put([message("a")])
    consumer.cursor = None
    consumer.open(ScriptedFeed(**KEYS, start="earliest"))
    assert consumer.until_track("a") == ["a"]


def test_a_log_that_was_removed_starts_again(consumer, put, tmp_path, caplog):
    put([message("a")])
    consumer.step()
    consumer.close()
    (tmp_path / "feeds/vans.sqlite").unlink()
    consumer.open(ScriptedFeed(**KEYS))
    put([message("b")])
    assert consumer.until_track("b") == ["a", "b"]
    assert "was removed" in caplog.text


def test_logged_rows_follow_an_edit_of_the_feed(consumer):
    consumer.open(ScriptedFeed(**KEYS, fields={"spd": {"rename": "old"}}))
    consumer.inbox.put([message("a", spd=12, fleet="north", code="7"), message("b", spd=3)])
    fields = {"spd": {"rename": "speed"}, "code": "int", "lon": {"rename": "x"}}
    consumer.open(ScriptedFeed(track="fleet", time="t", x="x", y="lat", fields=fields))
    table = consumer.step()
    assert consumer.tracks == ["north"]
    assert table.rows.select("speed", "code", X).rows() == [(12, 7, 9.5)]
    assert "'fleet' has no value" in consumer.rejects[0]["reason"]


def test_an_edit_keeps_logged_geometry_and_times_of_receipt(consumer):
    ring = [[9, 53], [10, 53], [10, 54], [9, 53]]
    stream = consumer.open(ScriptedFeed(track="id"))
    consumer.inbox.put([feature("a", {"type": "Point", "coordinates": [9, 53]})])
    consumer.inbox.put(
        [feature("b", {"type": "Polygon", "coordinates": [ring]}), feature("c", None)]
    )
    before = stream.take(wall_time()).rows
    consumer.open(ScriptedFeed(track="id", fields={"other": "drop"}))
    kept = [X, SHAPE, TIME, RECEIVED]
    assert consumer.step().rows.select(kept).rows() == before.select(kept).rows()


# Keys and replies


def test_a_key_is_remembered_through_a_restart_for_its_lifetime(consumer, put, monkeypatch):
    assert put([message("a"), b"junk"], key="k") == Receipt(1, 1)
    consumer.open(ScriptedFeed(**KEYS, max_backlog=1))
    assert put([message("b")], key="k", wait=False) == Receipt(1, 1)
    consumer.step()
    monkeypatch.setattr(ingest, "wall_time", lambda: wall_time() + DAY)
    put([message("c")], key="k")
    assert consumer.until_track("c") == ["a", "c"]


def test_only_the_latest_keys_are_remembered(consumer, put, monkeypatch):
    monkeypatch.setattr(feed_log, "MOST_KEYS", 2)
    for key in "abccba":
        put([message(key)], key=key)
    assert consumer.until_track("c") == ["a", "b", "c", "a"]


def test_a_reply_drops_what_the_one_before_had(consumer, put):
    put([message("a", note=None), message("b")], reply="rows")
    consumer.open(ScriptedFeed(**KEYS))
    assert (
        put([message("a"), message("b", lon=10), message("c", new=1)], reply="rows").accepted == 2
    )
    put([message("c", new=1)], reply="rows")
    put([message("a")], reply="rows")
    assert consumer.step().gone is None
    assert consumer.tracks == ["a", "b", "b", "c", "a"]


def test_a_record_that_each_reply_repeats_is_rejected_once_and_ends_only_others(consumer):
    consumer.open(ScriptedFeed(id="id", time="t", x="lon", y="lat"), needs=())
    put = consumer.inbox.put
    put([message("bad"), message("left"), message("stays")], reply="snapshot")
    for _ in range(3):
        put([message("bad", t="soon"), message("stays")], reply="snapshot")
    table = consumer.step()
    assert (table.rejects.height, table.gone[ID].to_list()) == (1, ["left"])


def test_a_row_is_no_news_when_its_empty_field_becomes_text(consumer):
    consumer.open(ScriptedFeed(id="id", time="t", x="lon", y="lat"), needs=())
    put = consumer.inbox.put
    put([message("a", note="")], reply="rows")
    for _ in range(2):
        put([message("a", note=""), message("b", note="hi")], reply="rows")
    assert consumer.step().rows[ID].to_list() == ["a", "b"]


def test_a_snapshot_ends_what_a_whole_reply_leaves_out(consumer):
    consumer.open(ScriptedFeed(id="id", x="lon", y="lat", time="none"), needs=())
    put = consumer.inbox.put
    put([message("a"), message("b")], reply="snapshot")
    put([message("a"), b'[{"id": "b", "lo'], reply="snapshot")
    assert consumer.step().gone is None
    put([message("a")], reply="snapshot")
    put([b"[]"], reply="snapshot")
    table = consumer.step()
    assert table.gone[ID].to_list() == ["b", "a"]
    assert table.rows[RECEIVED][0] < table.gone[RECEIVED][1]


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_key_field_in_another_case_is_that_key(consumer, is_joined):
    consumer.open(ScriptedFeed(**KEYS))
    consumer.inbox.put([message("a")])
    loud = {"ID": "007", "t": row("a")["t"], "Lon": 9.25, "LAT": 50}
    consumer.inbox.put([json.dumps(loud).encode(), *[message("b")] * is_joined])
    table = consumer.step()
    assert table.rows.select("id", "lat", X).row(1) == ("007", 50, 9.25)
    assert table.rows[X].count() == 2 + is_joined
    assert list(table.schema.fields) == ["id", "t", "lon", "lat"]


@pytest.mark.parametrize(("new", "tolerated"), [("battery", 9), ("longitude", 0)])
def test_a_status_with_no_fix_is_not_at_once_a_lost_position(consumer, new, tolerated):
    consumer.open(ScriptedFeed(**KEYS))
    consumer.until_connected()
    consumer.inbox.put([message("a")])
    status = json.dumps({"id": "a", "t": row("a")["t"], new: 3}).encode()
    consumer.inbox.put([status] * tolerated)
    assert not consumer.hosted.health.cause
    consumer.inbox.put([status])
    assert "no position" in consumer.hosted.health.cause
