"""The analytic that ends an inspection: it reads the data, and prints its rows."""

import io
import re
from pathlib import Path, PurePath
from typing import Any

import polars as pl
import shapely
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from wakeline.analytic.inspecting.inspection import STANDARD_INPUT, Inspection
from wakeline.core.columns import is_hidden
from wakeline.core.location import Location
from wakeline.core.schema import type_name
from wakeline.formats.records import GEOMETRY
from wakeline.formats.rows.values import to_text

_MOST_ROWS_INLINE = 100
# These are about the bytes, so they do not apply to rows that are written out.
_OF_THE_BYTES = ("format", "delimiter", "header", "encoding", "root", "flatten")


def starter_analytic(found: Inspection) -> str:
    said = {**format_settings(found), **key_settings(found), **found.settings}
    settings = {key: _short(value) for key, value in said.items()}
    if found.target == STANDARD_INPUT:
        name, source = "pasted", _inline(found, settings)
    else:
        location = Location(found.target)
        # Absolute, since an analytic's paths are relative to wherever it is saved.
        path = found.target if location.scheme else str(Path(found.target).expanduser().absolute())
        stem = PurePath(str(location)).name.partition(".")[0]
        name = re.sub(r"^[^a-z]+|_+$", "", re.sub(r"[^a-z0-9]+", "_", stem.lower())) or "data"
        source = {"type": "file", "path": path, **settings}
    output = "printed" if name != "printed" else "shown"
    analytic = {"sources": {name: source}, "outputs": {output: _on_one_line({"type": "stdout"})}}

    yaml, text = YAML(), io.StringIO()
    yaml.width = 10**6
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(analytic, text)
    asked = " and ".join(f"`{error.key[0]}`" for error in found.errors.values())
    lead = f"Add {asked}, then save" if asked else "Save"
    # Written twice, a dollar sign starts no variable.
    body = re.sub(r"\$(?=\{[A-Za-z_]\w*\})", "$$", text.getvalue().rstrip())
    return f"# {lead} this as analytic.yaml and try `wakeline run analytic.yaml`.\n{body}"


def format_settings(found: Inspection) -> dict[str, Any]:
    """What was derived about the format, where it holds for every file."""
    first, *others = (part.derived for part in found.parts)
    return {key: value for key, value in first.items() if all(o.get(key) == value for o in others)}


def key_settings(found: Inspection) -> dict[str, Any]:
    names = ("id", "track", "time", "x", "y", "z", "geometry")
    return {key: value for key in names if (value := getattr(found.layout.keys, key))}


def _short(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    return value[0] if len(value) == 1 else _on_one_line(list(value))


def _inline(found: Inspection, settings: dict[str, Any]) -> dict[str, Any]:
    """The records as they came, with the types that their text no longer shows."""
    records = found.parts[0]
    frame = records.frame.head(_MOST_ROWS_INLINE)
    columns = [_plain(column) for column in frame if not is_hidden(column.name)]
    source = {key: value for key, value in settings.items() if key not in _OF_THE_BYTES}
    # The first rows alone may not show whether day or month comes first.
    if pattern := found.layout.guessed_time_format():
        source.setdefault("time_format", pattern)
    types = {name: type_name(kind) for name, kind in found.table.schema.fields.items()}
    source["fields"] = _on_one_line(
        {name: types[name] for name in frame.columns if types.get(name) in ("int", "float", "bool")}
    )
    if not source["fields"]:
        del source["fields"]
    if found.layout.uses_own_geometry:
        name = "geometry_wkt" if "geometry" in frame else "geometry"
        text = shapely.to_wkt(shapely.from_wkb(frame[GEOMETRY].to_numpy()), rounding_precision=-1)
        columns.append(pl.Series(name, text.tolist(), pl.String))
        source |= {"geometry": name} | ({"crs": records.crs} if records.crs else {})
    rows = [_on_one_line(row) for row in pl.DataFrame(columns).iter_rows(named=True)]
    return {"type": "inline", **source, "rows": rows}


def _plain(column: pl.Series) -> pl.Series:
    return column if column.dtype in (pl.Int64, pl.Float64, pl.Boolean) else to_text(column)


def _on_one_line(value: dict[str, Any] | list[str]) -> CommentedMap | CommentedSeq:
    flow = CommentedMap(value) if isinstance(value, dict) else CommentedSeq(value)
    flow.fa.set_flow_style()
    return flow
