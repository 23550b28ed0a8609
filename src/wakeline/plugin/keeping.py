"""The setting `keep`: a table with one row for each key, in place of every row.

Of a key's rows, the one with the greatest DATED stands, then the one with the greatest TIE, and
then the one that came last. `store/layers/latest.py` applies that rule for every such output.
"""

from abc import ABC
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, Self

import polars as pl
from pydantic import PrivateAttr, model_validator

from wakeline.core.columns import HIDDEN, INSTANT, TIME, TRACK
from wakeline.core.errors import ConfigError, under
from wakeline.core.options import FieldName, OneOrMore
from wakeline.core.schema import Key, Schema, track_id, type_name
from wakeline.core.units import DAY, NEVER
from wakeline.plugin.events import ENDS, EPISODE, TIE, tie_of
from wakeline.plugin.output import FreshStart, TableOutput
from wakeline.plugin.tool import EVENT_TIME

KEY = f"{HIDDEN}key"  # text; a row in which it is null belongs to no key
DATED = f"{HIDDEN}dated"  # the time at which the row counts
ENDED = f"{HIDDEN}ended"  # whether the row only says that its key has none
SENDER = f"{HIDDEN}sender"  # with `keep: open` in a live run, the output that sent the row

Keep = Literal["all", "latest", "open"]


@dataclass(frozen=True)
class Keeping:
    """What an output keeps of rows with one schema."""

    keep: Literal["latest", "open"]
    # With none, `latest` goes by the track.
    key: tuple[str, ...]
    schema: Schema
    # How far back rows may be corrected.
    correct_late: int
    # Whether a correction can take from a key its row, or that row's time or position.
    may_go_back: bool = True

    @property
    def is_by_track(self) -> bool:
        return self.keep == "latest" and not self.key

    @property
    def setting(self) -> str:
        """What its keys are made by. Those of another setting mean something else."""
        is_own = self.key and self.key != tuple(self.schema.keys.track)
        return f"keep: {self.keep}" + (f", key: {', '.join(self.key)}" if is_own else "")

    @property
    def has_event_times(self) -> bool:
        return TIE in self.schema.columns or self._has_event_field

    def keyed(self, rows: pl.DataFrame) -> pl.DataFrame:
        """With KEY, DATED, TIE and ENDED."""
        time, ended = pl.col(TIME), pl.lit(False)
        ties = [pl.col(TIE)] if TIE in rows else []
        ties += [tie_of(pl.col(EVENT_TIME).dt.epoch("us"))] if self._has_event_field else []
        tie = pl.coalesce(*ties, tie_of(time))
        if self.keep == "open":
            key, dated, ended = pl.col(EPISODE), time, pl.col(ENDS).fill_null(False)
        elif self.key:
            key = track_id({name: rows.schema[name] for name in self.key})
            # A timer's row repeats an old one, and must not yield to other tracks' rows since then.
            dated = pl.max_horizontal(time, tie // 2)
            if EPISODE in rows:
                # But a slow track may end its visit before the time of a timer that has fired.
                is_own = key == pl.col(EPISODE)
                dated = pl.when(is_own).then(time).otherwise(dated)
                tie = pl.when(is_own & pl.col(ENDS)).then(NEVER).otherwise(tie)
        else:
            key, dated = pl.col(TRACK), time
        return rows.with_columns(**{KEY: key, DATED: dated, TIE: tie, ENDED: ended})

    def starts_afresh(self, rows: pl.DataFrame) -> pl.Series:
        """Of keyed rows, whether one says that all earlier rows of its SENDER have ended."""
        return rows[ENDED] & rows[KEY].is_null()

    @property
    def _has_event_field(self) -> bool:
        return EVENT_TIME in self.schema.computed and self.schema.columns.get(EVENT_TIME) == INSTANT


class KeepingOutput(TableOutput, ABC):
    """A table that may hold only what is current."""

    keep: Keep = "all"
    """`all` keeps every row. `latest` keeps one for each track or `key`, by the rows' own times; a
    row with no position leaves the last position in place. `open`, below `geofence` or
    `detect_incidents`, keeps the latest row of each visit or incident until it ends."""
    key: OneOrMore[FieldName] = ()
    """With `keep: latest`, the fields that take the place of the track, such as `visit_id`. A row
    in which one is null is left out."""

    _keys_are_final: bool = PrivateAttr(default=False)
    _opened_by: Collection[str] = PrivateAttr(default=())

    @model_validator(mode="after")
    def _has_use_for_key(self) -> Self:
        if self.key and self.keep != "latest":
            raise ValueError("`key` goes only with `keep: latest`.")
        return self

    def keeping(self, schema: Schema, correct_late: int = DAY) -> Keeping | None:
        """None if it keeps all rows."""
        if self.keep == "all":
            return None
        may_go_back = self.keep == "open" or bool(self.key) or not self._keys_are_final
        may_go_back &= self.corrected_by == "all"
        return Keeping(self.keep, self.key, schema, correct_late, may_go_back)

    def expect(self, *, final_keys: bool, opened_by: Collection[str] = ()) -> None:
        """Told whether corrections leave each row in place, with its track, time and position, and
        which steps open the visits or incidents."""
        self._keys_are_final, self._opened_by = final_keys, opened_by

    def fresh_start(self, schema: Schema) -> FreshStart | None:
        """Steps that have lost their state will never end what they had opened."""
        if self.keep != "open":
            return None
        end = schema.empty().clear(1).with_columns(pl.lit(True).alias(ENDS))
        return FreshStart(self._opened_by, end)

    def check(self, schema: Schema, *, live: bool) -> None:
        super().check(schema, live=live)
        if self.keep == "all":
            return
        needs: tuple[Key, ...] = ("time",) if self.key else ("track", "time")
        if lacking := [key for key in needs if not schema.has(key)]:
            message = f"'keep: {self.keep}' needs a {lacking[0]}, and these rows have none."
            raise ConfigError(message, "keep", hint=f"Set `{lacking[0]}` on their input.")
        with under("key"):
            for name in self.key:
                if (kind := schema.type_of(name)).is_nested() or kind in (pl.Binary, pl.Duration):
                    raise ConfigError(f"'{name}' is {type_name(kind)}, and cannot be a key.")
        if self.write == "replace_period":
            message = f"A table with 'keep: {self.keep}' holds no periods."
            raise ConfigError(message, "write", hint="Set 'write: append' or 'replace'.")
        if self.keep == "open" and EPISODE not in schema.columns:
            raise ConfigError("These rows belong to no visit or incident.", "keep")
        if self.keep == "open" and self.corrected_by != "all":
            raise ConfigError(
                "What a late row ends would stay open for ever.",
                "corrections",
                hint="Remove `corrections`, or set `correct_late: 0 s` on the analytic.",
            )
