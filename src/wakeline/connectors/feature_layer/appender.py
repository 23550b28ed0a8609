"""Rows into an ArcGIS layer."""

import logging
from contextlib import ExitStack
from typing import TYPE_CHECKING

import polars as pl
from pydantic import JsonValue

from wakeline.connectors.feature_layer.address import Address
from wakeline.connectors.feature_layer.edits import Edit, apply
from wakeline.connectors.feature_layer.layer import Layer, client_for
from wakeline.connectors.feature_layer.mapping import LayerMapping, features
from wakeline.connectors.feature_layer.tracks import OBJECT_ID, SHOWN_TIME, existing
from wakeline.connectors.web import StatusError
from wakeline.core.columns import POSITION, TIME, TRACK, X, Z
from wakeline.core.errors import RunError, WakelineError
from wakeline.core.output import Appender, NotDelivered
from wakeline.core.schema import KeyFields, Schema
from wakeline.store.layers.latest import position_fields

if TYPE_CHECKING:
    from wakeline.connectors.feature_layer.output import FeatureLayerOutput

log = logging.getLogger(__name__)


class LayerAppender(Appender):
    # Larger requests tend to run into a hosted service's time limit.
    most_rows = 250

    def __init__(self, output: "FeatureLayerOutput", schema: Schema) -> None:
        self._output, self._schema = output, schema
        self._address = Address.of(output.url, output.token)
        self._closing = ExitStack()
        self._web = self._closing.enter_context(client_for(self._address, output.timeout))
        self._target: tuple[Layer, LayerMapping] | None = None
        self._left_out: list[str] = []

    def append(self, rows: pl.DataFrame, after: JsonValue) -> None:
        try:
            self._target = self._target or self._describe()
            refused = self._send(*self._target, rows)
        except WakelineError as error:
            self._target = None
            wait = error.retry_after if isinstance(error, StatusError) else None
            # An expired token or a missing right is mended while the rows wait.
            raise NotDelivered(f"{error.message} {error.hint}".strip(), retry_after=wait) from None
        if refused:
            self._target = None  # The layer may have been changed.
            raise NotDelivered(refused[min(refused)], taken=rows.height, refused=refused)

    def close(self) -> None:
        self._closing.close()

    def _describe(self) -> tuple[Layer, LayerMapping]:
        layer, is_latest = Layer(self._web, self._address), self._output.keep == "latest"
        needed = ["Create", "Update", "Query"] if is_latest else ["Create"]
        allowed = str(layer.description.get("capabilities", needed))
        if lacking := [each for each in needed if each not in allowed]:
            raise RunError(f"'{layer.address}' does not allow: {', '.join(lacking)}.")
        mapping = LayerMapping(layer, self._schema, self._output.rename)
        for name in self._schema.keys.track if is_latest else ():
            if name not in mapping.fields:
                message = f"'{layer.address}' has no field for the track field '{name}'."
                raise RunError(message, hint="Add one, or set 'rename'.")
        if mapping.left_out and mapping.left_out != self._left_out:
            names = ", ".join(f"'{name}'" for name in mapping.left_out)
            log.warning("The layer has no field that can be set for %s. They are left out.", names)
        self._left_out = mapping.left_out
        return layer, mapping

    def _send(self, layer: Layer, mapping: LayerMapping, rows: pl.DataFrame) -> dict[int, str]:
        """By position, why some rows were refused."""
        if self._output.keep == "latest" and X in rows and rows[X].has_nulls():
            rows = _with_last_positions(rows, self._schema.keys)
        attributes, refused = mapping.attributes(rows)
        geometries, misshapen = mapping.geometries(rows)
        refused |= misshapen
        adds = pl.DataFrame({"at": range(rows.height), "feature": features(attributes, geometries)})
        if self._output.keep == "all":
            edits = adds.filter(_not_among(refused)).with_columns(is_update=False)
            return refused | self._apply(layer, edits)

        tracks = attributes[[mapping.fields[name][0] for name in self._schema.keys.track]]
        is_nameless = tracks.select(pl.any_horizontal(pl.all().is_null())).to_series()
        refused = dict.fromkeys(is_nameless.arg_true(), "Its track field is empty.") | refused
        times = rows.get_column(TIME, default=adds["at"])
        waiting = adds.with_columns(track=rows[TRACK], time=times).filter(_not_among(refused))
        time_field, placing = self._time_field(mapping), position_fields(self._schema.keys)
        coordinates = [name for own, (name, _) in mapping.fields.items() if own in placing]
        is_placed = rows.get_column(X, default=adds["at"]).is_not_null()
        while not waiting.is_empty():
            latest = waiting.sort("time", "at").unique("track", keep="last", maintain_order=True)
            at = latest["at"]
            found = existing(layer, tracks[at], time_field)
            with_id = attributes[at].with_columns(found[OBJECT_ID].alias(layer.id_field or ""))
            is_update = found[OBJECT_ID].is_not_null()
            # With no geometry a feature stays where it was, and so must its coordinates.
            unplaced = features(with_id.drop(coordinates), geometries[at])
            updates = features(with_id, geometries[at]).zip_with(is_placed[at], unplaced)
            texts = updates.zip_with(is_update, latest["feature"])
            edits = pl.DataFrame({"at": at, "feature": texts, "is_update": is_update})
            if time_field:
                is_late = attributes[time_field][at] < found[SHOWN_TIME]
                edits = edits.filter(~is_late.fill_null(False))
            failed = self._apply(layer, edits)
            refused |= failed
            # Where a track's latest row is refused, the one before is what the layer should show.
            waiting = waiting.filter(~_not_among(failed).all().over("track"), _not_among(failed))
        return refused

    def _apply(self, layer: Layer, edits: pl.DataFrame) -> dict[int, str]:
        return apply(layer, [*map(Edit._make, edits.rows())], self._describe)

    def _time_field(self, mapping: LayerMapping) -> str | None:
        """The layer's field that tells a late row from a new one."""
        match [mapping.fields.get(name) for name in self._schema.keys.time]:
            case [(name, "Date")]:
                return name
        return None


def _with_last_positions(rows: pl.DataFrame, keys: KeyFields) -> pl.DataFrame:
    """A row with no position gets that of its track's last row with one."""
    order = [TIME, "at"] if TIME in rows else ["at"]
    placed = pl.when(pl.col(X).is_not_null()).then("at").forward_fill().over(TRACK, order_by=order)
    numbered = rows.select(TRACK, X, *order[:-1]).with_row_index("at")
    origin = numbered.select(pl.coalesce(placed, "at")).to_series()
    names = {*POSITION, Z, *position_fields(keys)}
    return rows.with_columns(each.gather(origin) for each in rows if each.name in names)


def _not_among(refused: dict[int, str]) -> pl.Expr:
    return ~pl.col("at").is_in(list(refused))
