"""Converts between the model and protobuf messages, whose fields have the same names."""

import functools
from collections.abc import Mapping
from datetime import UTC
from typing import Any, TypeVar

import msgspec
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from nodeagent.model.errors import UnsupportedError

T = TypeVar("T")
M = TypeVar("M", bound=Message)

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


@functools.cache
def _enum_prefix(enum_type: Any) -> str:
    return str(enum_type.values[0].name.removesuffix("UNSPECIFIED"))


def _outgoing(message_type: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    converted: dict[str, Any] = {}
    for name, value in fields.items():
        field = message_type.fields_by_name[name]
        if value is None:
            continue
        if isinstance(value, Mapping) and _is_map(field):
            entry = field.message_type.fields_by_name["value"]
            converted[name] = {key: _outgoing_value(entry, item) for key, item in value.items()}
        elif field.is_repeated:
            converted[name] = [_outgoing_value(field, item) for item in value]
        else:
            converted[name] = _outgoing_value(field, value)
    return converted


def _outgoing_value(field: Any, value: Any) -> object:
    if field.enum_type:
        return _enum_prefix(field.enum_type) + value.upper()
    if field.type == field.TYPE_STRING:
        return str(value)
    if isinstance(value, msgspec.Struct):
        return _outgoing(field.message_type, msgspec.structs.asdict(value))
    if field.message_type and _is_list(field.message_type):
        return _outgoing(field.message_type, {"items": value})
    return value


def _incoming(message: Message, with_zeros: bool) -> dict[str, Any]:
    given = {field.name for field, _ in message.ListFields()}
    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        if field.name not in given and (field.has_presence or not with_zeros):
            continue
        value = getattr(message, field.name)
        if _is_map(field):
            value = {key: _incoming_value(field, value[key], with_zeros) for key in sorted(value)}
        elif field.is_repeated:
            value = [_incoming_value(field, item, with_zeros) for item in value]
        else:
            value = _incoming_value(field, value, with_zeros)
        fields[field.name] = value
    return fields


def _incoming_value(field: Any, value: Any, with_zeros: bool) -> object:
    if field.enum_type:
        known = field.enum_type.values_by_number.get(value)
        return known.name.removeprefix(_enum_prefix(field.enum_type)).lower() if known else value
    if not isinstance(value, Message):
        return value
    if value.DESCRIPTOR.full_name == _TIMESTAMP:
        return value.ToDatetime(UTC)  # type: ignore[attr-defined]
    fields = _incoming(value, with_zeros)
    return fields.get("items", []) if _is_list(value.DESCRIPTOR) else fields
