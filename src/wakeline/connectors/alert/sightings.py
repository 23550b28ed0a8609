"""What an output's rows say of the episodes that they belong to."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

import numpy as np
import orjson
import polars as pl
from polars.exceptions import PolarsError

from wakeline.connectors.template import Template, UnfitRowError
from wakeline.core.columns import HIDDEN, ORDER
from wakeline.core.digest import digest_texts
from wakeline.core.frames import frame_of, has_value, nulls, series_of
from wakeline.core.schema import conform
from wakeline.expr.tree import ANSWERS
from wakeline.formats.encoders import json_lines
from wakeline.plugin import RESULT, REVISION, SEQUENCE, TIME, TRACK, Schema, X, Y, occurred
from wakeline.plugin.alerting import AlertRule
from wakeline.plugin.events import ENDS, EPISODE, FROM_STATE, HAPPENED
from wakeline.plugin.output import BARE_END
from wakeline.store.alerts.recording import FOUND, GONE, OVER
from wakeline.store.alerts.store import as_searched

_HIDDEN = {
    **dict.fromkeys((EPISODE, TRACK, REVISION, ANSWERS), pl.String()),
    **dict.fromkeys((ENDS, BARE_END), pl.Boolean()),
    **dict.fromkeys((TIME, HAPPENED, SEQUENCE, ORDER), pl.Int64()),
    **dict.fromkeys((X, Y), pl.Float64()),
    RESULT: pl.UInt64(),
}
_TOLD = dict.fromkeys(("kind", "event", "fence", "fence_id"), pl.String())
_AT_A_FENCE = {
    "enter": "entered",
    "found": "is inside",
    "dwell": "is still inside",
    "exit": "left",
    "lost": "is no longer in",
    "cross": "crossed",
}
_IN_A_GAP = {"started": "has fallen silent", "ended": "is reporting again"}
_TITLE = f"{HIDDEN}title"
_TIME = r"^\d{4}-\d\d-\d\dT"
_ROWS_AT_ONCE = 10_000
# A shape as text may be megabytes.
_LONGEST_VALUE = 2_000
_LONGEST_TITLE, _LONGEST_SEARCHED = 300, 2_000


def is_fresh_start(rows: pl.DataFrame) -> pl.Series:
    """See `AlertingOutput.fresh_start`."""
    hidden = conform(rows, _HIDDEN)
    if not (hidden[EPISODE].has_nulls() and hidden[TRACK].has_nulls()):
        return series_of("", np.zeros(rows.height, np.bool_))
    return hidden[ENDS].fill_null(False) & hidden[EPISODE].is_null() & hidden[TRACK].is_null()


def in_parts(rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Each for a transaction, which keeps people's answers waiting. Corrections stay together,
    and a fresh start is by itself."""
    cuts = set(range(0, rows.height, _ROWS_AT_ONCE))
    if REVISION in rows and (corrections := np.flatnonzero(has_value(rows[REVISION]))).size:
        cuts = {at for at in cuts if not corrections[0] < at <= corrections[-1]}
    for at in is_fresh_start(rows).arg_true():
        cuts |= {at, at + 1}
    for start, end in pairwise(sorted({*cuts, rows.height})):
        yield rows[start:end]


def sightings(
    rows: pl.DataFrame, schema: Schema, rule: AlertRule, title: Template, identity: str
) -> pl.DataFrame:
    """As a `Recorder` takes them. `identity` is that of the rows' queue."""
    hidden = conform(rows, _HIDDEN).with_columns(role=_role(rule)).hstack(_told(rows, rule))
    if not rule.episodic:
        hidden = hidden.with_columns(pl.lit(None, pl.String).alias(EPISODE))
    needed = hidden.with_columns(is_needed=_is_needed(rule))["is_needed"]
    rows, hidden = rows.filter(needed), hidden.filter(needed)

    # Nothing of a bare end is shown.
    is_shown = hidden["role"] != "bare end"
    shown = _shown(rows.filter(is_shown), hidden.filter(is_shown), schema, rule, title)
    places = (is_shown.cum_sum().cast(pl.Int64) - 1).set(~is_shown, None)
    found = hidden.hstack([each.gather(places) for each in shown]).with_columns(
        time=hidden[HAPPENED].fill_null(occurred(rows))
    )
    is_from_state = pl.col(ORDER).eq_missing(FROM_STATE)
    end = pl.when(pl.col(HAPPENED).is_null()).then(pl.lit(GONE)).otherwise(pl.lit(OVER))
    of_state = pl.when(ENDS).then(end).otherwise(pl.lit(FOUND))
    return found.select(
        pl.when(is_from_state).then(of_state).otherwise(REVISION).alias(REVISION),
        episode=pl.coalesce(EPISODE, _own_episode(rule, identity)),
        role="role",
        result=pl.when(~is_from_state).then(pl.col(RESULT).reinterpret(signed=True)),
        time=pl.col("time").fill_null(0),
        track=TRACK,
        fence_id="fence_id",
        event="event",
        title="title",
        words="words",
        x=pl.col(X).fill_nan(None),
        y=pl.col(Y).fill_nan(None),
        located=TIME,
        json="json",
        digest=pl.col("digest").reinterpret(signed=True).fill_null(is_from_state.cast(pl.Int64)),
        answers=ANSWERS,
    )


def _shown(
    rows: pl.DataFrame, hidden: pl.DataFrame, schema: Schema, rule: AlertRule, title: Template
) -> pl.DataFrame:
    """What an alert has of each row, if that is its first."""
    lines = json_lines(rows.drop(REVISION, strict=False), schema).splitlines() if len(rows) else []
    fields = pl.Series("json", list(map(_shortened, lines)), pl.String)
    own = schema.fields
    kinds = {name: kind for name, kind in rows.schema.items() if name in own}
    if (filled := title.as_expression(kinds)) is None:
        titles = pl.Series([_title_of(each, title) for each in fields], dtype=pl.String)
    else:
        titles = rows.with_columns(filled.alias(_TITLE))[_TITLE]
    written = pl.lit(titles).str.strip_chars().replace("", None)
    text = pl.coalesce(written, _summary(rule)).str.replace_all(r"\s+", " ").str.strip_chars()
    texts = (pl.lit(rows[name]) for name, kind in kinds.items() if kind == pl.String)
    # A search for a van's number must not match an id or a time by chance.
    searched = (
        pl.when(each.ne_missing(pl.col(EPISODE)) & ~each.str.contains(_TIME)).then(each)
        for each in texts
    )
    words = pl.concat_str("title", TRACK, *searched, separator=" ", ignore_nulls=True)
    return hidden.with_columns(title=text.str.head(_LONGEST_TITLE)).select(
        "title",
        fields,
        words=as_searched(words.str.head(_LONGEST_SEARCHED)),
        digest=digest_texts(fields),
    )


def _title_of(fields: str, title: Template) -> str:
    """A row that does not fit the template is an alert all the same."""
    with suppress(UnfitRowError):
        return title.render(orjson.loads(fields))
    return ""


def _is_needed(rule: AlertRule) -> pl.Expr:
    is_on_time, is_needed = pl.col(REVISION).is_null(), pl.lit(True)
    if rule.episodic:
        # A correction of what came before this output did has no marks.
        kinds = [each.kind for each in rule.events if each.episodes]
        is_single = ~pl.col("kind").is_in(kinds) | pl.col("event").is_null()
        is_single = is_single.fill_null(True) & (not rule.is_all_episodic)
        is_needed &= is_on_time | pl.col(EPISODE).is_not_null() | is_single
    if not rule.is_filtered:
        # An incident may have a row a second, and its alert needs only the first and the last.
        goes_on = pl.when((pl.col("role") == "ongoing") & is_on_time).then(EPISODE)
        is_needed &= goes_on.is_null() | goes_on.is_first_distinct() | goes_on.is_last_distinct()
    return is_needed


def _role(rule: AlertRule) -> pl.Expr:
    may_open = pl.col(BARE_END).is_null() & pl.col(ORDER).ne_missing(FROM_STATE)
    may_open &= rule.ends_are_news
    return (
        pl.when(pl.col(EPISODE).is_null() | (not rule.episodic))
        .then(pl.lit("single"))
        .when(pl.col(ENDS) & may_open)
        .then(pl.lit("event" if rule.ends_pass_by_chance else "end"))
        .when(ENDS)
        .then(pl.lit("bare end"))
        .when(pl.col(HAPPENED).is_not_null())
        .then(pl.lit("event"))
        .otherwise(pl.lit("ongoing"))
    )


def _own_episode(rule: AlertRule, identity: str) -> pl.Expr:
    """Of a row that is an alert by itself. A batch run may meet the same row as the last did."""
    again = [] if rule.keeps_state else [pl.format("{} {}", TIME, "digest")]
    numbered = pl.format("{}-{}", pl.lit(identity), SEQUENCE)
    return "row " + pl.coalesce(pl.col(RESULT).cast(pl.String), *again, numbered)


def _told(rows: pl.DataFrame, rule: AlertRule) -> pl.DataFrame:
    """What the steps above say of their events, as far as the fields for that are left."""
    told = frame_of(nulls(name, kind, rows.height) for name, kind in _TOLD.items())
    for events in rule.events:
        with suppress(PolarsError):
            said = {"kind": events.kind, **events.describe(rows)}
            values = (pl.lit(said.get(name)).cast(pl.String).alias(name) for name in _TOLD)
            own = told.with_columns(values)
            is_known = told["event"].is_not_null()
            told = frame_of(told[name].zip_with(is_known, own[name]) for name in _TOLD)
    return told


def _summary(rule: AlertRule) -> pl.Expr:
    kind, event = pl.col("kind"), pl.col("event")
    name = (rule.conditions[-1].step if rule.conditions else rule.output).replace("_", " ")
    at_fence = event.replace_strict(_AT_A_FENCE, default=None)
    return pl.coalesce(
        pl.when(kind == "fence").then(pl.format("{} {} {}", TRACK, at_fence, "fence")),
        pl.when(kind == "gap").then(pl.format("{} {}", TRACK, event.replace(_IN_A_GAP))),
        pl.format("{}: {}", TRACK, pl.lit(name)),
        pl.lit(name),
    )


def _shortened(line: bytes) -> str:
    if len(line) > _LONGEST_VALUE:
        fields = orjson.loads(line)
        for name, value in fields.items():
            text = value if isinstance(value, str) else orjson.dumps(value).decode()
            if len(text) > _LONGEST_VALUE:
                fields[name] = f"{text[:_LONGEST_VALUE]}…"
        line = orjson.dumps(fields)
    return line.decode()
