import polars as pl
import pytest
from pydantic import ValidationError

from tests.formats.rows.reading import column, read, utc
from wakeline.core.columns import TIME
from wakeline.core.errors import ConfigError
from wakeline.formats.rows.times.reading import TimeReader
from wakeline.plugin.inputs import InputOptions

MOMENT = utc("2026-01-15 13:04:00")
SPELLINGS = [
    "2026-01-15T13:04:00Z",
    "2026-01-15T14:04:00.000+01:00",
    "2026-01-15 14:04:00+01",
    "2026-01-15T14:04:00+01",
    "2026-01-15T08:04:00,0-0500",
    "2026-01-15T13:04Z",
    "2026-01-15 13:04",
    " 2026-01-15T13:04:00 ",
    "2026/1/15 13:04:00 UTC",
    "2026-01-15 13:04:00.000000000 +0000 UTC",
    "20260115T130400Z",
    "Thu, 15 Jan 2026 08:04:00 EST",
    "Thu, 15 Jan 2026 13:04:00 GMT",
    "January 15, 2026 1:04 PM",
    "15-Jan-26 13:04",
    "1768482240",
    "1768482240.0",
    "1768482240000",
    "1768482240000000000",
]


@pytest.mark.parametrize(
    "text", [*SPELLINGS, "15.01.2026 13:04", "1/15/26 1:04:00 pm", "20260115130400"]
)
def test_a_time_needs_no_format(text):
    assert column(text, time="v") == [MOMENT]


def test_spellings_may_be_mixed():
    assert column(*SPELLINGS, time="v") == [MOMENT] * len(SPELLINGS)


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("15/01/2026 13:04", "%d/%m/%Y %H:%M"),
        ("15/01/2026 13:04:00.0", "dd/MM/yyyy HH:mm:ss"),
        ("01-15-26 01:04 PM", "MM-dd-yy hh:mm a"),
        ("2026-01-15T14:04:00.000+01:00", "yyyy-MM-dd'T'HH:mm:ss.SSSXXX"),
        ("2026-01-15 13:04:00.000", "%Y-%m-%d %H:%M:%S.%f"),
        ("2026-01-15 13:04", "YYYY-MM-DD HH:mm"),
        ("2026015 1304", "%Y%j %H%M"),
        ("2026-01-15 05:04 PST", "%Y-%m-%d %H:%M %Z"),
        ("1768482240000", "epoch_ms"),
    ],
)
def test_a_given_format(text, pattern):
    assert column(text, time="v", time_format=pattern) == [MOMENT]


def test_a_fraction_is_a_fraction_at_any_length():
    [time] = column("15/01/2026 13:04:00.5", time="v", time_format="%d/%m/%Y %H:%M:%S.%f")
    assert time.microsecond == 500_000


@pytest.mark.parametrize(
    "pattern", ["%Q", "HH:mm", "dd/mm/yyyy", "dd/MM/yyyy hh:mm", "epoch", "%m/%d/%Y %H:%M"]
)
def test_a_wrong_format_is_refused(pattern):
    with pytest.raises(ConfigError) as raised:
        column("15/01/2026 13:04", time="v", time_format=pattern)
    assert raised.value.key == ("time_format",)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["01/06/2018", "02/06/2018"], "day or the month"),
        (["01.06.18 10:00"], "day or the month"),
        (["13/06/2018", "06/13/2018"], "'13/06/2018' has the day first, but '06/13/2018' has"),
    ],
)
def test_day_and_month_are_never_guessed(cells, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        read("date\n" + "\n".join(cells), header=True)
    assert raised.value.key == ("time_format",)


def test_one_row_anywhere_settles_day_and_month():
    assert column(*["01/06/2018"] * 5001, "06/13/2018", time="v")[0] == utc("2018-01-06")


@pytest.mark.parametrize(
    "text",
    [
        "date,time\n2026-01-15,13:04:00\n",
        "Date,UTC Time\n15/01/2026,1:04 PM\n",
        "year,month,day,hour,minute\n2026,1,15,13,4\n",
        "year,month,day,time\n2026,01,15,13:04\n",
        "eta,updated,timestamp\n2027-01-01T00:00Z,2027-01-01T00:00Z,1768482240\n",
    ],
)
def test_the_time_is_found_in_one_field_or_several(text):
    assert read(text, {"time"}).rows["_wl_time"].to_list() == [MOMENT.timestamp() * 1e6]


def test_a_date_is_not_taken_without_the_hour_beside_it():
    with pytest.raises(ConfigError, match="time"):
        read("date,hour\n2026-01-15,13\n", {"time"})


def test_among_other_spellings_a_date_counts_if_it_has_one_meaning():
    others = ["15/01/2026 13:04", "1/15/2026 13:04", "05.05.2026 13:04", "05/01/2026 13:04"]
    table = read(
        "\n".join(["n;t", *(f"1;{each}" for each in SPELLINGS[:1] * 5 + others)]), time="t"
    )
    assert table.rows["t"].to_list() == [MOMENT] * 7 + [utc("2026-05-05 13:04")]
    assert table.rejects["reason"].to_list() == [
        "'05/01/2026 13:04' in 't' may have day or month first. Write it as the other times are."
    ]


def test_among_other_spellings_a_short_year_is_not_taken_for_a_day():
    short = ["26/01/15 13:04", "26.01.15 13:04", "26-01-15 13:04"]
    assert column(*SPELLINGS[:1] * 9, *short, time="v") == [MOMENT] * 9


def test_rows_without_a_time_are_rejected_with_the_reason():
    table = read(
        "n,t\n1,2026-03-29 01:30\n2,\n3,soon\n4,2026-03-29 02:30\n5,0001-01-01T00:00:00Z\n",
        time="t",
        time_zone="Europe/Berlin",
    )
    assert table.rows["t"].to_list() == [utc("2026-03-29 00:30")]
    assert table.rejects["dropped"].to_list() == [True] * 4
    missing, unread, skipped, _ = table.rejects["reason"]
    assert "missing" in missing
    assert "'soon' in 't'" in unread
    assert "clock change" in skipped


@pytest.mark.parametrize("step", [1, -1])
def test_the_repeated_hour_is_placed_by_the_order_of_each_tracks_rows(step, caplog):
    clock = ["01:45", "02:15", "02:45", "02:15", "02:45", "03:15"]
    rows = [{"id": van, "t": f"2026-10-25 {each}"} for each in clock for van in "ab"]
    table = read(rows[::step], track="id", time="t", time_zone="Europe/Berlin")
    for _, track in table.rows[::step].group_by("id"):
        assert track["t"][0] == utc("2026-10-24 23:45")
        assert track["t"].diff().dt.total_minutes().to_list()[1:] == [30] * 5
    assert "twice" in caplog.text


def test_an_offset_wins_over_the_zone():
    cells = ["2026-10-25T02:30:00+02:00", "2026-10-25T02:10:00+02:00"]
    expected = [utc("2026-10-25 00:30"), utc("2026-10-25 00:10")]
    assert column(*cells, time="v", time_zone="Europe/Berlin") == expected


def test_a_wrong_zone_gets_a_suggestion():
    with pytest.raises(ValidationError, match="Europe/Berlin'"):
        InputOptions(time_zone="berlin")


def test_an_end_time_may_be_missing():
    table = read([{"to": "2026-01-15T13:04:00Z"}, {"to": None}, {"to": "?!"}], end_time="to")
    assert table.rows["_wl_end_time"].to_list() == [MOMENT.timestamp() * 1e6, None, None]
    assert table.rejects["dropped"].to_list() == [False]


def test_max_future_rejects_rows_ahead_of_the_clock():
    table = read([{"t": "2020-01-01T00:00Z"}, {"t": "2999-01-01T00:00Z"}], max_future="1 h")
    assert table.rows.height == 1
    assert "max_future" in table.rejects["reason"][0]


def test_an_end_time_takes_the_order_of_day_and_month_from_the_time():
    table = read("to,since\n01/02/2020,13/01/2020\n", time="since", end_time="to")
    assert table.rows["to"].to_list() == [utc("2020-02-01")]


@pytest.mark.parametrize("hour", ["%k", "%_H", "%0H", "%-H"])
def test_an_hour_alone_however_it_is_padded(hour):
    times = column("2026-01-15 8", time="v", time_format=f"%Y-%-m-%_d {hour}")
    assert times == [utc("2026-01-15 08:00")]


def test_seconds_need_an_hour():
    with pytest.raises(ConfigError, match="seconds but no hour"):
        column("2026-01-15 8", time="v", time_format="%F %S")


@pytest.mark.parametrize("fraction", ["", ".250", ".000250", ".25"])
@pytest.mark.parametrize("odd", [None, "2026-01-15 13:04:00", "2026-02-30T13:04:00"])
def test_many_times_that_look_alike_are_read_as_a_few_are(fraction, odd):
    few = pl.Series([f"2026-01-15T13:04:00{fraction}Z", odd and f"{odd}{fraction}Z"])
    reader = TimeReader(zone="Asia/Tokyo")
    assert reader.read(pl.concat([few] * 3_000)).to_list() == reader.read(few).to_list() * 3_000


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("id,time\na,46037.50069444\n", {}),
        ("id,time\na,46037.50069\nb,NaN\n", {}),
        ('id,time\na,"46,037.50069"\n', {}),
        ("id;Datum\na;46037,5006944444\n", {}),
        ("id,date,time\na,46037,12:01:00\n", {}),
        ("id,date,time\na,46037,0.500694444\n", {"time": ["date", "time"]}),
        ("id,created_at,time\na,2020-01-01T00:00:00Z,46037.50069444\n", {}),
        ("id,n\na,46037.54236111\n", {"time": "n", "time_zone": "Europe/Berlin"}),
        ("id,secs\na,46037.50069444\n", {"time": "secs", "time_format": "excel"}),
    ],
)
def test_excels_day_numbers(text, settings):
    rows = read(text, {"time"}, **settings).rows
    assert rows[TIME].cast(pl.Datetime("us", "UTC")).item() == utc("2026-01-15 12:01")


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (
            "46037",
            "Set `time_format: excel` for 2026-01-15 00:00:00, but only if that is the time.",
        ),
        ("46037.5", "but only if that is the time"),
        ("46037.5007", "but only if that is the time"),
        ("46037.500123", "but only if that is the time"),
        ("150126", "`time_format: '%d%m%y'` for 2026-01-15"),
        ("-500000000", "`time_format: epoch_s` for 1954-02-26"),
        ("0.5", "It has no date."),
        ("12:01:00", "It has no date."),
    ],
)
def test_only_a_format_that_gives_a_likely_time_is_offered(value, hint):
    with pytest.raises(ConfigError) as raised:
        read(f"id,time\na,{value}\n", time="time")
    assert hint in raised.value.hint
    assert "1970" not in raised.value.hint


def test_an_end_time_is_in_days_where_the_time_is():
    rows = read("id,time,end\na,46037.50069,46038\n", end_time="end").rows
    assert rows["end"].item() == utc("2026-01-16")


def test_days_that_are_read_as_seconds_get_a_warning(caplog):
    read("id,time\na,46037.50069444\n", time_format="epoch_s")
    assert "are in 1970" in caplog.text
