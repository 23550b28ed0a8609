"""Holds a feed to the limit on its fields."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Set

import numpy as np
import polars as pl

from wakeline.formats.records import MOST_FEED_FIELDS
from wakeline.formats.rows.batch import Batch
from wakeline.formats.rows.keys import named_fields
from wakeline.formats.rows.layout import Layout

log = logging.getLogger(__name__)

# More names than this with one stem are data, such as tags or ids, and not fields.
_MOST_ALIKE = 50
# What a feed starts with, if its first record has too many fields and they are not alike.
_FIRST_FEW = 100
_STEM = re.compile(r"[^_\d]*")
_ADVICE = "Under `fields`, drop what holds them, or list those that you need."


def leave_out_surplus(batch: Batch, layout: Layout) -> None:
    """Take out of a batch the new fields that a feed has no room for. Their rows flow on."""
    if len(batch.columns) + len(layout.types) <= MOST_FEED_FIELDS:
        return
    named = _named(layout)
    new = [name for name in batch.columns if name not in layout.types and name not in named]
    filled = [name for name in new if batch.columns[name].count()]
    room = MOST_FEED_FIELDS - len(layout.types)
    if len(filled) <= max(room, 0):
        return
    kept = _fitting(filled, room, at_least=0 if layout.types else _FIRST_FEW)
    surplus = {name: batch.columns.pop(name) for name in new if name not in kept}
    has_some = np.zeros(batch.height, bool)
    for column in surplus.values():
        has_some |= column.is_not_null().to_numpy()
    left_out = [name for name in filled if name not in kept]
    reason = (
        f"A feed has at most {MOST_FEED_FIELDS:,} fields, so {len(left_out):,} new ones are left "
        f"out, such as {left_out[0]!r:.60}."
    )
    layout.say_once(logging.ERROR, "surplus", f"{reason} {_ADVICE}")
    batch.set_aside(pl.Series(has_some), reason, dropped=False)


def shed_surplus(layout: Layout) -> None:
    """Narrow a saved schema that is past the limit, or has the many fields of a dropped object."""
    named = _named(layout)
    own = [name for name in layout.types if name not in named]
    gone: set[str] = set()
    for name, setting in layout.options.fields.items():
        nested = {each for each in own if each.startswith(f"{name}_")}
        if setting.type == "drop" and len(nested) > _MOST_ALIKE:
            gone |= nested
    if len(own := [name for name in own if name not in gone]) > MOST_FEED_FIELDS:
        surplus = set(own) - _fitting(own, MOST_FEED_FIELDS, at_least=_FIRST_FEW)
        message = "A feed has at most %s fields, so it leaves out %s of its own, such as '%s'. %s"
        log.warning(message, f"{MOST_FEED_FIELDS:,}", f"{len(surplus):,}", min(surplus), _ADVICE)
        gone |= surplus
    layout.types = {name: kind for name, kind in layout.types.items() if name not in gone}


def _fitting(names: Collection[str], room: int, *, at_least: int) -> Set[str]:
    """Filling the room would leave none for the fields that are yet to come."""
    stems = [_STEM.findall(name)[0] for name in names]
    counts = Counter(stems)
    few = [name for name, stem in zip(names, stems, strict=True) if counts[stem] <= _MOST_ALIKE]
    return set(few if len(few) <= room else few[:at_least])


def _named(layout: Layout) -> set[str]:
    options = layout.options
    keys = {name for _, name in named_fields(layout.keys, options)}
    return keys | set(map(options.name_of, options.fields))
