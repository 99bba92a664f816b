"""Converts between the model and protobuf messages, whose fields have the same names."""

import functools
from collections.abc import Callable, Mapping
from datetime import UTC
from typing import Any, TypeVar

import msgspec
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from msgspec import Struct
from msgspec.structs import asdict

from nodeagent.model.errors import UnsupportedError

T = TypeVar("T")
M = TypeVar("M", bound=Message)

Convert = Callable[[Any], Any]

ACCEPTS_UNKNOWN_ENUMS = ("nodeagent-unknown-enums", "accept")
"""The gRPC metadata by which a caller says that it can read enum values newer than itself."""

_TIMESTAMP = "google.protobuf.Timestamp"


def to_message(kind: type[M], **fields: object) -> M:
    """Builds a message from the model's values. None leaves a field out."""
    return kind(**_outgoing(kind.DESCRIPTOR, fields))


def from_message(kind: type[T], message: Message) -> T:
    """Reads a node's reply. Fields that a newer node added are passed over."""
    return msgspec.convert(_incoming(message, True), kind, dec_hook=lambda text, raw: text(raw))


def given_fields(message: Message) -> dict[str, Any]:
    """The fields that a caller set, for `decode` to check."""
    return _incoming(message, False)


def refuse_unknown_fields(message: Message, within: str = "") -> None:
    """A newer client's field may ask for a boundary, so it must not be dropped unread."""
    for unknown in UnknownFieldSet(message):  # type: ignore[attr-defined]
        raise UnsupportedError.of(f"{within}field number {unknown.field_number}")
    for field, value in message.ListFields():
        if field.message_type is None:
            continue
        items = value.values() if _is_map(field) else value if field.is_repeated else [value]
        for item in items:
            if isinstance(item, Message):
                refuse_unknown_fields(item, f"{within}{field.name}.")


@functools.cache
def _is_map(field: Any) -> bool:
    return field.message_type is not None and field.message_type.GetOptions().map_entry is True


def _is_list(message_type: Any) -> bool:
    """Whether it only wraps a list, so that the list can be absent."""
    return bool(message_type.name.endswith("List"))


def _enum_names(enum_type: Any) -> dict[int, str]:
    prefix = enum_type.values[0].name.removesuffix("UNSPECIFIED")
    return {value.number: value.name.removeprefix(prefix).lower() for value in enum_type.values}


def _each(field: Any, convert: Convert) -> Convert:
    if _is_map(field):
        return lambda items: {key: convert(items[key]) for key in sorted(items)}
    return (lambda items: [*map(convert, items)]) if field.is_repeated else convert


def _outgoing(message_type: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    writers = _writers(message_type)
    return {name: writers[name](value) for name, value in fields.items() if value is not None}


@functools.cache
def _writers(message_type: Any) -> dict[str, Convert]:
    """Worked out once, since asking a descriptor takes longer than converting a value."""
    return {field.name: _each(field, _writer(field)) for field in message_type.fields}


def _writer(field: Any) -> Convert:
    if _is_map(field):
        return _writer(field.message_type.fields_by_name["value"])
    if field.enum_type:
        return {name: number for number, name in _enum_names(field.enum_type).items()}.__getitem__
    if not (kind := field.message_type):
        return str if field.type == field.TYPE_STRING else _same
    if _is_list(kind):
        return lambda items: _outgoing(kind, {"items": items})
    return lambda value: _outgoing(kind, asdict(value)) if isinstance(value, Struct) else value


def _incoming(message: Message, with_zeros: bool) -> dict[str, Any]:
    readers, zeros = _readers(message.DESCRIPTOR, with_zeros)
    return zeros | {field.name: readers[field.name](value) for field, value in message.ListFields()}


@functools.cache
def _readers(message_type: Any, with_zeros: bool) -> tuple[dict[str, Convert], dict[str, Any]]:
    """With what stands for each field that a message leaves out."""
    readers = {each.name: _each(each, _reader(each, with_zeros)) for each in message_type.fields}
    zeros = {
        each.name: readers[each.name](() if each.is_repeated else each.default_value)
        for each in message_type.fields
        if with_zeros and not each.has_presence
    }
    return readers, zeros


def _reader(field: Any, with_zeros: bool) -> Convert:
    if _is_map(field):
        return _reader(field.message_type.fields_by_name["value"], with_zeros)
    if field.enum_type:
        names = _enum_names(field.enum_type)
        return lambda number: names.get(number, number)
    if not (kind := field.message_type):
        return _same
    if kind.full_name == _TIMESTAMP:
        return lambda stamp: stamp.ToDatetime(UTC)
    if _is_list(kind):
        return lambda message: _incoming(message, with_zeros).get("items", [])
    return lambda message: _incoming(message, with_zeros)


def _same(value: object) -> object:
    return value
