"""Notices that steps meet values which they cannot use, and so take for null."""

from collections.abc import Iterable, Mapping

import polars as pl

from wakeline.core.alarms import Troubles
from wakeline.core.columns import NOW, TRACK
from wakeline.core.conversions import MARKERS, Conversion
from wakeline.core.units import MINUTE
from wakeline.engine.graph import Graph

# A track that sent an odd value and then no other is forgotten, once others have sent good ones.
_REMEMBERED = 10 * MINUTE
_NO_VALUES = pl.DataFrame(schema={"track": pl.String, "value": pl.String, "at": pl.Int64})


class UnfitValues:
    """The trouble lasts while a track's latest value is unfit, so that one broken sender among
    many is one alarm, and not one for each of its rows."""

    def __init__(self) -> None:
        self._watched: dict[tuple[str, str, str], tuple[Conversion, list[str]]] = {}
        self._unfit: dict[tuple[str, str, str], pl.DataFrame] = {}

    @property
    def troubles(self) -> Troubles:
        return {
            ("field_unfit", step): (
                f"This step needs {wanted} in '{field}', but a row has {rows['value'][-1]!r:.60}. "
                "It takes such values for null."
            )
            for (step, field, wanted), rows in self._unfit.items()
            if rows.height
        }

    def follow(self, graph: Graph, conversions: Iterable[Conversion]) -> None:
        self._watched = {}
        for each in conversions:
            if step := graph.steps.get(each.step):
                # The field is one of the step's rows, of those it looks at, or of its own making.
                places = [*step.inputs, *step.followed, each.step]
                self._watched[each.step, each.field, each.wanted] = each, places
        self._unfit = {use: rows for use, rows in self._unfit.items() if use in self._watched}

    def see(self, passed: Mapping[str, pl.DataFrame]) -> None:
        """`passed` has the rows that have just left each input and step."""
        for use, (conversion, places) in self._watched.items():
            found = (passed[at] for at in places if at in passed and conversion.field in passed[at])
            if (rows := next(found, None)) is not None and rows.height:
                self._unfit[use] = _still_unfit(self._unfit.get(use, _NO_VALUES), rows, conversion)


def _still_unfit(before: pl.DataFrame, rows: pl.DataFrame, conversion: Conversion) -> pl.DataFrame:
    value = pl.col(conversion.field)
    text = value.cast(pl.String, strict=False)
    latest = rows.select(
        track=TRACK if TRACK in rows else pl.lit(""),
        value=text,
        at=NOW,
        fits=conversion.convert(value).is_not_null(),
    )
    if before.is_empty() and latest["fits"].all():
        return before
    says_something = ~pl.col("value").str.strip_chars().str.to_lowercase().is_in(MARKERS)
    latest = latest.filter(says_something).unique("track", keep="last", maintain_order=True)
    before = before.join(latest, on="track", how="anti", maintain_order="left")
    if latest["fits"].any():
        before = before.filter(pl.col("at") > rows[NOW][-1] - _REMEMBERED)
    return pl.concat([before, latest.filter(~pl.col("fits")).drop("fits")])
