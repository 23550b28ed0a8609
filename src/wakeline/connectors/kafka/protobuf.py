"""One Protobuf message to JSON, by the descriptors in a schema registry.

Protobuf's own JSON would not do: it writes 64-bit numbers as text and bytes as base64.
"""

import re
from base64 import b64decode
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from importlib import import_module
from operator import attrgetter
from typing import Any

import orjson
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from wakeline.connectors.kafka.decoding import Decoder, UnreadableError, as_written
from wakeline.core.units import SECOND, to_datetime
from wakeline.formats.decoders.varint import varint
from wakeline.plugin import RunError

Convert = Callable[[Any], Any]

_MOST_INDEXES = 100


def _decimal(number: Any) -> object:
    unscaled = Decimal(int.from_bytes(number.value, signed=True))
    return orjson.Fragment(f"{unscaled}E{-number.scale}" if number.scale else str(unscaled))


# Messages that stand for one value.
_WRAPPED = ("Double", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String")
_AS_VALUES: dict[str, Convert] = {
    "google.protobuf.Timestamp": lambda time: to_datetime(
        time.seconds * SECOND + time.nanos // 1000
    ),
    "google.protobuf.Duration": lambda span: span.seconds + span.nanos / 1e9,
    "google.protobuf.FloatValue": lambda wrapper: as_written(wrapper.value),
    "google.protobuf.BytesValue": lambda wrapper: wrapper.value.hex(),
    "google.type.Date": lambda day: f"{day.year:04}-{day.month:02}-{day.day:02}",
    "confluent.type.Decimal": _decimal,
    **{f"google.protobuf.{each}Value": attrgetter("value") for each in _WRAPPED},
    **{f"google.protobuf.{each}": MessageToDict for each in ("Struct", "Value", "ListValue")},
}


def decoder(text: str, references: Mapping[str, str]) -> Decoder:
    files = {name: _parsed(name, each) for name, each in references.items()}
    main, pool = _parsed("", text), DescriptorPool()
    try:
        _add(pool, main, files, set())
    except (TypeError, KeyError) as error:
        raise UnreadableError(f"it is not valid Protobuf ({error!s:.200})") from None
    converter = _Converters()

    @lru_cache
    def reader(indexes: tuple[int, ...]) -> tuple[Convert, Convert]:
        """Each index picks a message among those in the file, or in the message before."""
        name, among = main.package, main.message_type
        for index in indexes:
            name, among = f"{name}.{among[index].name}", among[index].nested_type
        descriptor = pool.FindMessageTypeByName(name.lstrip("."))
        return GetMessageClass(descriptor).FromString, converter.of_message(descriptor)

    def decode(data: bytes) -> bytes:
        indexes, start = _indexes(data) if data[0] else ((0,), 1)
        parse, convert = reader(indexes)
        options = orjson.OPT_UTC_Z | orjson.OPT_NON_STR_KEYS
        return orjson.dumps(convert(parse(data[start:])), None, options)

    return decode


def _indexes(data: bytes) -> tuple[tuple[int, ...], int]:
    """A count and that many indexes, as zigzag varints. Gives also where they end."""
    head, numbers, at = data[:_MOST_INDEXES], list[int](), 0
    while not numbers or len(numbers) <= numbers[0]:
        number, at = varint(head, at)
        if number & 1:
            raise ValueError("An index is negative.")
        numbers.append(number >> 1)
    return tuple(numbers[1:]), at


def _parsed(name: str, text: str) -> Any:
    try:
        file = FileDescriptorProto.FromString(b64decode(text, validate=True))
    except (ValueError, DecodeError):
        raise RunError(
            "Messages wait for the schema registry. It gives Protobuf schemas only as text.",
            hint="It must be of a version that knows 'format=serialized'.",
        ) from None
    # Each is imported by the name of the reference to it.
    file.name = name or "<message>"
    return file


def _add(pool: Any, file: Any, references: Mapping[str, Any], added: set[str]) -> None:
    added.add(file.name)
    for name in file.dependency:
        if name not in added:
            _add(pool, references.get(name) or _built_in(name), references, added)
    pool.Add(file)


def _built_in(name: str) -> Any:
    """A file that registries know without a reference. Any other is taken to hold only options."""
    if re.fullmatch(r"google/(protobuf|type)/\w+\.proto", name):
        with suppress(ImportError):
            module = import_module(name.removesuffix(".proto").replace("/", ".") + "_pb2")
            return FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    file = FileDescriptorProto(name=name, syntax="proto3")
    if re.fullmatch(r"confluent/types?/decimal\.proto", name):
        file.package, decimal = "confluent.type", file.message_type.add(name="Decimal")
        decimal.field.add(name="value", number=1, type=Field.TYPE_BYTES)
        decimal.field.add(name="scale", number=3, type=Field.TYPE_INT32)
    return file


class _Converters:
    """Functions from parsed messages to what orjson writes. None stands for no change."""

    def __init__(self) -> None:
        self._known: dict[str, Convert] = dict(_AS_VALUES)

    def of_message(self, descriptor: Any) -> Convert:
        if descriptor.full_name in self._known:
            return self._known[descriptor.full_name]
        fields: list[tuple[str, Convert | None, bool, bool]] = []

        def convert(message: Any) -> dict[str, Any]:
            row: dict[str, Any] = {}
            for name, change, may_be_unset, is_nested in fields:
                if not may_be_unset or message.HasField(name):
                    value = getattr(message, name)
                    row[name] = change(value) if change else value
                elif not is_nested:
                    row[name] = None
            return row

        # Before its fields, which may lead back to it.
        self._known[descriptor.full_name] = convert
        for field in descriptor.fields:
            # In proto3, a plain field that is not on the wire is zero, and not missing.
            may_be_unset = field.has_presence and not field.has_default_value
            is_nested = bool(field.message_type) and field.message_type.full_name not in _AS_VALUES
            fields.append((field.name, self._of_field(field), may_be_unset, is_nested))
        return convert

    def _of_field(self, field: Any) -> Convert | None:
        if field.message_type and field.message_type.GetOptions().map_entry:
            of_value = self._of_item(field.message_type.fields_by_name["value"])
            if of_value is None:
                return lambda items: dict(sorted(items.items()))
            return lambda items: {key: of_value(items[key]) for key in sorted(items)}
        change = self._of_item(field)
        if field.is_repeated:
            return (lambda items: list(map(change, items))) if change else list
        return change

    def _of_item(self, field: Any) -> Convert | None:
        if field.message_type:
            return self.of_message(field.message_type)
        if field.enum_type:
            names = {each.number: each.name for each in reversed(field.enum_type.values)}
            return lambda number: names.get(number) or str(number)
        changes: dict[int, Convert] = {Field.TYPE_BYTES: bytes.hex, Field.TYPE_FLOAT: as_written}
        return changes.get(field.type)
