import base64
import json
import logging
import traceback
from contextlib import closing
from email.utils import formatdate

import pytest
from google.transit.gtfs_realtime_pb2 import FeedMessage
from pydantic import ValidationError

from tests.feeds.polling import polls  # noqa: F401
from tests.servers import WebServer, serve  # noqa: F401
from tests.support import shared
from wakeline.connectors import poll as feed
from wakeline.connectors import tokens as signing
from wakeline.connectors.poll import PollFeed, poller
from wakeline.core.columns import X
from wakeline.core.errors import RunError
from wakeline.core.units import MINUTE, SECOND
from wakeline.plugin.testing.feeds import KEYS, FeedPeer, FeedSuite, row

# ruff: noqa: F811

NOON = 1_768_478_400_000_000
SECRET = "hunter2"
HTML = b"<!DOCTYPE html><html><title>Bad gateway</title></html>"


class Provider(WebServer, FeedPeer):
    """Each reply has all messages so far, one a line."""

    keeps_messages = True
    go_down = WebServer.close

    def __init__(self):
        self._lines = []
        super().__init__(self._answer)

    def feed(self, **options):
        return PollFeed(url=self.url, every="10 ms", **options)

    def send(self, messages):
        self._lines = [*self._lines, *messages]

    def _answer(self, request):
        lines = self._lines
        tag = f'"{len(lines)}"'
        if request.headers.get("If-None-Match") == tag:
            return 304, {}, b""
        return 200, {"ETag": tag}, b"\n".join(lines)


class TestPoll(FeedSuite):
    @pytest.fixture
    def peer(self):
        with closing(Provider()) as provider:
            yield provider


def rows(*tracks, **envelope):
    found = [row(track) for track in tracks]
    return json.dumps({"items": found, **envelope} if envelope else found).encode()


def fences(*ids):
    return json.dumps(
        [{"id": each, "wkt": "POLYGON ((1 1, 2 1, 2 2, 1 1))"} for each in ids]
    ).encode()


@pytest.fixture
def begin(polls, serve, sign_ins):
    """Start a feed of a server that gives these replies in turn. Gives its requests."""

    def begin(*replies, path="", keys=KEYS, **options):
        answers = iter(replies)
        url, requests = serve(replies[0] if callable(replies[0]) else lambda _: next(answers))
        polls.begin(PollFeed(url=url + path, every="1 h", **keys, **options))
        return requests

    return begin


@pytest.fixture
def clock(monkeypatch):
    now = [NOON]
    for module in (feed, poller):
        monkeypatch.setattr(module, "wall_time", lambda: now[0])
    return now


def test_a_row_that_the_previous_reply_had_is_dropped(polls, begin):
    begin(rows("a", "b"), rows("b", "c"), (204, {}, b""), rows("c", "d"))
    assert polls.poll(4) == ["a", "b", "c", "d"]
    assert 3000 < polls.pauses[1] <= 3600


def test_a_real_georss_feed(polls, begin):
    data = shared("data/formats/georss/usgs_2.5_week.atom").read_bytes()
    begin(data, data, keys={"id": "id"})
    assert len(polls.poll(2)) == data.count(b"<entry>") > 0
    assert polls.tables[0].rows[X].null_count() == 0


def test_real_gtfs_realtime(polls, begin):
    data = shared("data/formats/gtfs-rt/halifax_VehiclePositions.pb").read_bytes()
    begin(data, data, keys={})
    assert polls.poll(2) == [
        each.vehicle.vehicle.id for each in FeedMessage.FromString(data).entity
    ]
    assert polls.tables[0].rows[X].null_count() == 0


@pytest.mark.parametrize(
    "reply",
    [
        HTML,
        b"Service unavailable",
        b'{"status": "maintenance"}',
        b'{"error": "busy"}',
        fences("a", "b")[:-60],
        (200, {"Content-Length": 9999}, fences("a")),
        (500, {}, fences("a")),
        (206, {}, fences("a")),
    ],
    ids=lambda reply: str(reply)[:30],
)
def test_a_reply_that_is_not_data_fails_and_ends_no_fence(polls, begin, reply):
    begin(fences("a", "b"), reply, fences("b"), keys={"id": "id"}, snapshot=True)
    with pytest.raises(RunError):
        polls.poll(2)
    assert polls.ended == []
    polls.poll()
    assert polls.ended == ["a"]


@pytest.mark.parametrize(
    "reply",
    [
        b"",
        (204, {}, b""),
        (304, {}, b""),
        fences("a", None),
        fences("a")[1:-1] + b'\n{"id": "b", "w',
    ],
    ids=["empty", "204", "304", "no id", "torn line"],
)
def test_a_reply_that_is_not_whole_ends_no_fence(polls, begin, reply):
    begin(fences("a", "b"), reply, b"[]", keys={"id": "id"}, snapshot=True)
    polls.poll(2)
    assert polls.ended == []
    polls.poll()
    assert polls.ended == ["a", "b"]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_fence_that_slips_between_two_pages_does_not_end(polls, begin, restarts):
    def answer(request):
        first = int(request.parameters["offset"])
        # The first poll reads three pages twice. This is between two pages of the next.
        if len(asked) == 7:
            listed.remove("a")
        asked.append(first)
        return fences(*listed[first : first + 2])

    listed, asked = list("abcde"), []
    begin(answer, keys={"id": "id"}, snapshot=True, paging={"by": "offset", "size": 2})
    for count in (1, 1) if restarts else (2,):
        polls.poll(count)
    assert polls.ended == []
    polls.poll()
    assert polls.ended == ["a"]


def lines(kind, ids):
    """With no stated length."""
    found = json.loads(fences(*ids))
    csv = ["id,wkt", *(f'{each["id"]},"{each["wkt"]}"' for each in found)]
    body = "".join(f"{line}\n" for line in (csv if kind == "csv" else map(json.dumps, found)))
    return 200, {"Content-Length": None}, body.encode()


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("readings", "polled", "ended"),
    [
        ("abcd", 2, []),
        ("a abc", 2, []),
        ("bc b", 2, ["a"]),
        ("bc 429", 2, []),
        ("bc 429 bc", 3, ["a"]),
        ("a 429 abc", 3, []),
    ],
)
def test_only_what_two_readings_of_lines_lack_has_ended(
    polls, begin, kind, readings, polled, ended
):
    given = ["abc", "abc", *readings.split()]
    replies = [(429, {}, b"") if each == "429" else lines(kind, each) for each in given]
    requests = begin(*replies, keys={"id": "id"}, snapshot=True)
    polls.poll(polled)
    assert (polls.ended, len(requests)) == (ended, len(given))


@pytest.mark.parametrize(
    ("headers", "asked"),
    [
        ({"ETag": 'W/"1"'}, {"If-None-Match": 'W/"1"'}),
        (
            {"Last-Modified": formatdate(1, usegmt=True)},
            {"If-Modified-Since": formatdate(1, usegmt=True)},
        ),
        ({"Last-Modified": formatdate(2**33, usegmt=True)}, {}),
    ],
)
def test_it_asks_only_for_a_change(polls, begin, headers, asked):
    requests = begin((200, headers, rows("a")), (304, {}, b""), rows("b"))
    assert polls.poll(3) == ["a", "b"]
    sent = [{k: v for k, v in each.headers.items() if k.startswith("If-")} for each in requests]
    assert sent == [{}, asked, asked]


def test_the_last_good_poll_outlasts_failures_and_restarts(polls, begin, clock):
    replies = iter([(503, {}, b""), rows("a"), HTML, rows("b")])

    def slowly(request):
        clock[0] += MINUTE
        return next(replies)

    requests = begin(slowly, path="/?from={last_poll}&s={last_poll:epoch_s}", overlap="10 s")
    for _ in range(2):
        with pytest.raises(RunError):
            polls.poll(2)
        polls.begin(polls.feed)
    assert polls.poll() == ["b"]
    times = [each.parameters["from"][11:] for each in requests]
    assert times == ["11:59:50Z", "11:59:50Z", "12:00:50Z", "12:00:50Z"]
    assert requests[0].parameters["s"] == "1768478390"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["prompt", "next", "late"]),
        ({"overlap": "0 s"}, ["prompt", "next"]),
        ({"time": "none"}, ["prompt", "next"]),
    ],
)
def test_a_row_that_is_listed_late_comes_and_none_twice(polls, begin, clock, options, expected):
    # By track, the second of its row and the one at which that is listed.
    fixes = {"old": (-5, -5), "prompt": (10, 10), "next": (30, 30), "late": (15, 70)}

    def answer(request):
        since, now = int(request.query) - NOON // SECOND, (clock[0] - NOON) // SECOND
        return rows(
            *(track for track, (at, listed) in fixes.items() if since <= at and listed <= now)
        )

    begin(answer, path="/?{last_poll:epoch_s}", keys=KEYS | options)
    found = []
    for _ in range(8):
        polls.begin(polls.feed)
        found += polls.poll()
        clock[0] += 20 * SECOND
    assert found == expected


def test_a_time_that_was_saved_with_no_overlap_repeats_nothing(polls, begin, clock):
    requests = begin(rows(), path="/?{last_poll:epoch_s}")
    polls.inbox.put([], cursor={"last_poll": NOON - MINUTE})
    polls.poll()
    assert int(requests[0].query) * SECOND == NOON - MINUTE


@pytest.mark.parametrize(
    ("body", "kind", "sent"),
    [
        ({"a": {"b": "{last_poll:%Y %H}"}}, "application/json", '{"a": {"b": "1970 00"}}'),
        ('{"ms": {last_poll:epoch_ms}}', "application/json", '{"ms": 0}'),
        ("t={last_poll:%Y %H}", "application/x-www-form-urlencoded", "t=1970%2000"),
    ],
)
def test_a_body_is_posted(polls, begin, body, kind, sent):
    requests = begin(rows("a"), body=body, start="earliest")
    polls.poll()
    [request] = requests
    assert (request.method, request.headers["Content-Type"], request.body) == ("POST", kind, sent)


@pytest.mark.parametrize(
    ("paging", "replies", "queries"),
    [
        (
            {"by": "link"},
            [(200, {"Link": '</?p=2>; rel="next"'}, rows("a", "b")), rows("c")],
            ["", "p=2"],
        ),
        (
            {"by": "link", "path": "@odata.next"},
            [rows("a", "b", **{"@odata.next": "?p=2"}), rows("c", more=0)],
            ["", "p=2"],
        ),
        (
            {"by": "cursor", "path": "meta.next", "parameter": "after"},
            [rows("a", "b", meta={"next": "x+"}), rows(meta={"next": 7}), rows("c", meta=None)],
            ["", "after=x%2B", "after=7"],
        ),
        (
            {"by": "cursor", "path": "next"},
            [rows("a", "b", "c", next=3), rows(next=3)],
            ["", "cursor=3"],
        ),
        ({"by": "page"}, [rows("a", "b"), rows("c"), rows()], ["page=1", "page=2", "page=3"]),
        ({"by": "offset", "size": 2}, [rows("a", "b"), rows("c")], ["offset=0", "offset=2"]),
    ],
)
def test_pages(polls, begin, paging, replies, queries):
    requests = begin(*replies, paging=paging)
    assert polls.poll() == ["a", "b", "c"]
    assert [each.query for each in requests] == queries


@pytest.mark.parametrize(
    ("options", "replies", "queries"),
    [
        ({}, [rows("a", next=1), rows(next=1), rows("b", next=2), rows(next=2)], "- 1 1 2"),
        ({}, [rows("a", next=1), rows(next=2), rows(next=3), rows("b", next=3)], "- 1 2 3"),
        ({}, [rows(next=1), rows(next=1), rows("a", "b", next=2), rows(next=None)], "- 1 1 2"),
        ({}, [rows("a", next=1), rows(next=None), rows("b", next=None)], "- 1 -"),
        ({"resume": False}, [rows("a", next=1), rows(next=1), rows("b", next=None)], "- 1 -"),
    ],
)
def test_only_a_change_feed_starts_from_a_cursor(polls, begin, options, replies, queries):
    requests = begin(*replies, paging={"by": "cursor", "path": "next", **options})
    found = polls.poll()
    polls.begin(polls.feed)
    assert found + polls.poll() == ["a", "b"]
    assert " ".join(each.query.removeprefix("cursor=") or "-" for each in requests) == queries


@pytest.mark.parametrize("end", [rows(next=None), b'{"items": []}', (204, {}, b"")])
@pytest.mark.parametrize("newest", [0, 2, 99])
def test_a_change_feed_whose_empty_page_has_no_cursor(polls, begin, end, newest):
    def answer(request):
        after = int(request.query.removeprefix("cursor=") or max(total - newest, 0))
        page = range(after, min(after + 3, total))
        return rows(*page, next=str(after + len(page))) if page or not request.query else end

    begin(answer, paging={"by": "cursor", "path": "next"})
    found, total = [], 0
    for more in (0, 1, 0, 1, 2, 0, 8, 0, 1, 7):
        total += more
        polls.begin(polls.feed)
        found += polls.poll()
    assert found == list(map(str, range(total)))


@pytest.mark.parametrize("stale", [rows(next=None), (410, {}, b""), (500, {}, b"")])
def test_a_listing_that_ends_with_an_empty_page_starts_again(polls, begin, stale):
    def answer(request):
        if not request.query:
            return rows(f"van {poll}", "parked", next=f"c{poll}")
        return rows(next=None) if request.query == f"cursor=c{poll}" else stale

    begin(answer, paging={"by": "cursor", "path": "next"})
    found = []
    for poll in range(3):  # noqa: B007
        found += polls.poll()
    assert found == ["van 0", "parked", "van 1", "van 2"]


def test_a_change_feeds_backlog_comes_over_several_polls(polls, begin):
    replies = [rows(next=0), rows(next=0), *(rows(n, next=n) for n in (1, 2, 3)), rows(next=3)]
    begin(*replies, paging={"by": "cursor", "path": "next", "max_pages": 2})
    assert [polls.poll() for _ in range(3)] == [[], ["1", "2"], ["3"]]


@pytest.mark.parametrize("last", [{"has_more": "more"}, {"size": 2}])
@pytest.mark.parametrize("resume", [True, None, False])
def test_a_page_that_says_it_is_the_last_ends_the_poll(polls, begin, last, resume):
    paging = {"by": "cursor", "path": "next", "resume": resume, **last}
    begin(rows("a", "b", next=1, more=True), rows("c", next=2, more=False), paging=paging)
    assert polls.poll() == ["a", "b", "c"]


@pytest.mark.parametrize("last", [{}, {"has_more": "pagination.hasNextPage"}])
def test_a_feed_that_starts_with_its_newest_fix_loses_none(polls, begin, last):
    def answer(request):
        fixes = [row(n) for n in range(int(request.parameters.get("after", total - 1)), total)]
        pagination = {"endCursor": str(total), "hasNextPage": False}
        data = [{"gps": fixes}] if fixes else []
        return json.dumps({"data": data, "pagination": pagination}).encode()

    begin(
        answer, paging={"by": "cursor", "path": "pagination.endCursor", "parameter": "after"} | last
    )
    found = []
    for total in (1, 2, 2, 6, 7, 7, 20):  # noqa: B007
        polls.begin(polls.feed)
        found += polls.poll()
    assert found == list(map(str, range(20)))


@pytest.mark.parametrize(
    ("place", "is_signed"),
    [
        ({}, lambda request: request.headers["Authorization"] == "Bearer t1"),
        ({"header": "X-Session"}, lambda request: request.headers["X-Session"] == "t1"),
        ({"parameter": "sid"}, lambda request: request.query == "a=1&b=2&sid=t1"),
    ],
)
def test_a_sign_in_is_repeated_when_refused_and_its_token_stays_home(
    polls, begin, serve, place, is_signed
):
    url, asked = serve(lambda _: json.dumps({"session": {"id": f"t{len(asked) - 1}"}}).encode())
    other, there = serve(lambda _: rows("c"))
    sign_in = {"login_url": url, "body": "u={username}&p={password}", "path": "session.id", **place}
    options = {"paging": {"by": "link"}, "parameters": {"a": 0, "b": 2}, "headers": {"X-Key": "k"}}
    requests = begin(
        *(rows("a"), (401, {}, b""), (200, {"Link": f"<{other}>; rel=next"}, rows("b"))),
        path="/?a=1",
        auth={"username": "me", "password": "a&{username}", "sign_in": sign_in},
        **options,
    )
    assert polls.poll(2) == ["a", "b", "c"]
    assert [each.form for each in asked] == [{"u": "me", "p": "a&{username}"}] * 2
    assert is_signed(requests[-1])
    assert "t1" not in repr(there)
    assert "X-Key" not in asked[0].headers


def test_a_combined_gtfs_feed_is_up_while_no_vehicle_is_out(polls, begin):
    header, update = {"gtfs_realtime_version": "2.0", "timestamp": 1}, {"trip": {"trip_id": "t"}}
    night = FeedMessage(header=header, entity=[{"id": "1", "trip_update": update}])
    bus = {"id": "bus", "vehicle": {"position": {"latitude": 50, "longitude": 10}}}
    day = FeedMessage(header=header, entity=[*night.entity, bus])
    begin(*(each.SerializeToString() for each in (night, day, night)), keys={})
    assert (polls.poll(3), polls.rejects) == (["bus"], [])


def test_a_page_number_in_the_body(polls, begin):
    paging = {"by": "page", "parameter": "at.n", "in_body": True, "first": 0}
    requests = begin(rows("a"), rows(), body={"q": 1}, paging=paging)
    polls.poll()
    assert [json.loads(each.body) for each in requests] == [
        {"q": 1, "at": {"n": n}} for n in (0, 1)
    ]


@pytest.mark.parametrize(
    ("second", "options", "told"),
    [
        ((500, {}, b""), {}, "answered 500"),
        (HTML, {}, "HTML page"),
        (rows("a"), {}, "in a circle"),
        (rows("b"), {"paging": {"by": "page", "max_pages": 2}}, "over 2 pages"),
        (rows("b"), {"max_size": 100}, "Raise 'max_size'"),
    ],
)
def test_a_poll_whose_pages_fail_brings_nothing(polls, begin, second, options, told):
    begin(rows("a"), second, **{"paging": {"by": "page"}, **options})
    with pytest.raises(RunError, match=told):
        polls.poll()
    assert polls.tracks == []


@pytest.mark.parametrize("by", ["link", "cursor"])
@pytest.mark.parametrize(
    "path", ["meta.next_page", "meta.nextPgae", "meta.nxtPage", "metas.nextPage"]
)
def test_a_misspelt_path_does_not_pass_for_the_last_page(polls, begin, by, path):
    begin(rows("a", meta={"nextPage": "/2"}), root="items", paging={"by": by, "path": path})
    with pytest.raises(RunError, match=r"Did you mean 'meta\.nextPage'"):
        polls.poll()
    assert polls.tracks == []


@pytest.mark.parametrize(
    "meta", [{"prev": "1"}, {"text": "ok"}, {"next": None, "Next": "2"}, {"_next": False}, {}]
)
def test_a_last_page_may_have_names_like_that_of_the_cursor(polls, begin, meta):
    begin(rows("a", meta=meta), root="items", paging={"by": "cursor", "path": "meta.next"})
    assert polls.poll() == ["a"]


def test_credentials_stay_with_their_server(polls, begin, serve):
    other, there = serve(lambda request: rows("b"))
    first = (200, {"Link": f"<{other}>; rel=next"}, rows("a"))
    signed = {"auth": {"token": SECRET}, "headers": {"X-Key": SECRET}, "paging": {"by": "link"}}
    here = begin(first, **signed)
    assert polls.poll() == ["a", "b"]
    assert here[0].headers["Authorization"] == f"Bearer {SECRET}"
    begin((307, {"Location": other}, b""), body={"key": SECRET})
    with pytest.raises(RunError, match="may not see the body"):
        polls.poll()
    assert SECRET not in repr(there)


def basic(text):
    return f"Basic {base64.b64encode(text.encode()).decode()}"


def test_basic_authentication(polls, begin):
    requests = begin(rows("a"), auth={"username": "me", "password": "é:1"})
    polls.poll()
    assert requests[0].headers["Authorization"] == basic("me:é:1")


@pytest.mark.parametrize("in_header", [True, False])
def test_an_oauth_token_is_kept_until_it_expires_or_is_refused(
    polls, begin, serve, monkeypatch, in_header
):
    tokens = []

    def grant(request):
        is_known = request.headers.get("Authorization") == basic("me:a%2Bb")
        if not (is_known if in_header else request.form.get("client_secret") == "a+b"):
            return 401, {}, b'{"error": "invalid_client"}'
        tokens.append(f"t{len(tokens)}")
        return json.dumps({"access_token": tokens[-1], "expires_in": 3600}).encode()

    url, asked = serve(grant)
    auth = {"token_url": url, "client_id": "me", "client_secret": "a+b", "scope": "read"}
    replies = [rows("a"), (503, {}, b""), (401, {}, b""), rows("b"), rows("c")]
    requests = begin(*replies, auth=auth, headers={"X-Key": SECRET})
    with pytest.raises(RunError, match="503"):
        polls.poll(2)
    assert polls.poll() == ["b"]
    later = signing.time.monotonic() + 3600
    monkeypatch.setattr(signing, "time", type("Clock", (), {"monotonic": lambda: later}))
    assert polls.poll() == ["c"]
    assert [each.headers["Authorization"][-2:] for each in requests] == ["t0"] * 3 + ["t1", "t2"]
    assert asked[0].form == {"grant_type": "client_credentials", "scope": "read"}
    assert SECRET not in repr(asked)


def test_no_secret_is_shown_or_stored(polls, begin, serve, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    granted = [{"error": "invalid_client"}] * 2 + [{"access_token": SECRET}]
    url, _ = serve(lambda request: json.dumps(granted.pop(0)).encode())
    auth = {"token_url": f"{url}?k={SECRET}", "client_id": "me", "client_secret": SECRET}
    complaint = json.dumps({"error": f"{SECRET} is wrong"}).encode()
    begin(rows("a"), complaint, path=f"/?key={SECRET}&t={{last_poll}}", auth=auth)
    for told in ("gave no token .invalid_client", r"\*\*\* is wrong"):
        with pytest.raises(RunError, match=told) as raised:
            polls.poll(2)
        assert SECRET not in "".join(traceback.format_exception(raised.value)) + caplog.text
    assert not any(SECRET.encode() in file.read_bytes() for file in tmp_path.glob("feeds/*"))


@pytest.mark.parametrize(
    ("status", "asked", "pause"),
    [
        (429, "600", 600),
        (503, formatdate(2**33, usegmt=True), 3600),
        (429, None, 3600),
        (503, "?", 0),
    ],
)
def test_it_stays_away_as_long_as_it_is_asked_to(polls, begin, status, asked, pause):
    begin((status, {"Retry-After": asked}, b""), rows("a"))
    with pytest.raises(RunError, match=str(status)):
        polls.poll()
    assert polls.poll() == ["a"]
    assert polls.pauses[1] == pytest.approx(pause, rel=0.5)


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"url": "example.com"}, "must be a web address"),
        ({"url": "http://127.0.0.1/{last_poll:unix}"}, "must be epoch_s"),
        ({"snapshot": True}, "needs 'id'"),
        ({"snapshot": True, "id": "id", "body": "{last_poll}"}, "no 'snapshot'"),
        ({"method": "GET", "body": "a"}, "needs 'method: POST'"),
        ({"auth": {"username": "a"}}, "Set 'username' and 'password'"),
        ({"paging": {"by": "cursor"}}, "Set 'path'"),
        ({"paging": {"by": "link", "first": 0}}, "'first' has no meaning"),
        ({"paging": {"by": "page", "in_body": True}}, "a JSON object"),
    ],
)
def test_what_cannot_work_is_refused(options, told):
    with pytest.raises(ValidationError, match=told):
        PollFeed(**{"url": "http://127.0.0.1/", "every": "1 s", **options})
