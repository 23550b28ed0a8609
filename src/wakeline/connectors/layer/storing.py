"""Hands a run's rows to a layer, in the types that Delta Lake has."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

import polars as pl
from pydantic import JsonValue

from wakeline.core.clock import wall_time
from wakeline.core.columns import INSTANT
from wakeline.core.errors import ConfigError, RunError
from wakeline.core.occasion import Span
from wakeline.core.output import Appender, NotDelivered, Writer
from wakeline.core.schema import Schema
from wakeline.formats.encoders.fields import convert
from wakeline.formats.encoders.values import as_cell
from wakeline.store.layers.loading import Load
from wakeline.store.layers.upkeep import FLUSH_EVERY
from wakeline.store.layers.writing import LayerWriter, Target

# A server gets there first, so that no row waits behind a compaction.
_FLUSH_EVERY = 3 * FLUSH_EVERY
_WAIT_AT_END_S = 2


class LayerAppender(Appender):
    def __init__(self, target: Target, schema: Schema, identity: str) -> None:
        self._writer, self._identity = _writer(target, schema), identity
        self._is_open = False
        # A damaged layer must stop no other output. It is tried again, as is any that is down.
        with suppress(RunError):
            self._writer.open()
            self._is_open = True

    def append(self, rows: pl.DataFrame, after: JsonValue) -> None:
        if rows.is_empty():
            return
        with self._opened() as writer:
            reasons = writer.append(convert(rows, _storable), self._identity)
        self._writer.upkeep.attend(wall_time(), _FLUSH_EVERY)
        at = reasons.is_not_null().arg_true()
        if refused := dict(zip(at, reasons.drop_nulls(), strict=True)):
            raise NotDelivered(refused[at[0]], taken=rows.height, refused=refused)

    def catch_up(self, now: int, *, is_final: bool) -> None:
        with self._opened() as writer:
            if is_final:
                writer.upkeep.attend(wall_time(), flush_every=0, wait_s=_WAIT_AT_END_S)
            else:
                writer.upkeep.attend(wall_time(), _FLUSH_EVERY)

    def close(self) -> None:
        with closing(self._writer.manifest):
            self.catch_up(0, is_final=True)

    @contextmanager
    def _opened(self) -> Iterator[LayerWriter]:
        try:
            if not self._is_open:
                self._writer.open()
                self._is_open = True
            yield self._writer
        except ConfigError as error:
            # Something has taken the layer's place since the start.
            raise RunError(error.message, hint=error.hint) from None


class BatchWriter(Writer):
    def __init__(
        self, target: Target, schema: Schema, *, replaces: bool, period: Span | None
    ) -> None:
        self._load = Load(_writer(target, schema), replaces=replaces, period=period)

    def write(self, rows: pl.DataFrame) -> None:
        self._load.write(convert(rows, _storable))

    def finish(self) -> None:
        self._load.finish()

    def publish(self) -> None:
        self._load.commit(self.ticket)
        self._load.close()

    def discard(self) -> None:
        self._load.close()


def _writer(target: Target, schema: Schema) -> LayerWriter:
    kinds = dict(convert(schema.empty(), _storable).schema)
    return LayerWriter(target, replace(schema, columns=kinds))


def _storable(value: pl.Expr, kind: pl.DataType) -> pl.Expr:
    match kind:
        case pl.Null() | pl.Date() | pl.Binary() | pl.Float64():
            return value
        case pl.Datetime():
            return value.dt.epoch("us").cast(INSTANT)
        case pl.UInt64() | pl.Int128() | pl.UInt128() | pl.Decimal(scale=0):
            return value.cast(pl.Decimal(38, 0))
        case _ if kind.is_integer():
            return value.cast(pl.Int64)
        case _ if kind.is_float():
            # By way of its digits, since a Float32 of 0.1 would widen to more than 0.1.
            return value.cast(pl.String).cast(pl.Float64)
    return as_cell(value, kind)
