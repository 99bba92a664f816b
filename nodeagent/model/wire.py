"""Converts between the model and protobuf messages, whose fields have the same names."""

import functools
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from google.protobuf.timestamp_pb2 import Timestamp
from google.protobuf.unknown_fields import UnknownFieldSet
from msgspec import Struct
from msgspec.structs import asdict, replace

from nodeagent.model.enums import UNKNOWN_VALUE, OpenEnum
from nodeagent.model.errors import InvalidInputError, UnsupportedError
from nodeagent.model.pausing import checkpoint

T = TypeVar("T")
M = TypeVar("M", bound=Message)
S = TypeVar("S", bound=Struct)

Convert = Callable[[Any], Any]

ACCEPTS_UNKNOWN_ENUMS = ("nodeagent-unknown-enums", "accept")
"""The gRPC metadata by which a caller says that it can read enum values newer than itself."""

_TIMESTAMP = "google.protobuf.Timestamp"


def to_message(kind: type[M], /, **fields: object) -> M:
    """Builds a message from the model's values. None leaves a field out."""
    return kind(**_outgoing(kind.DESCRIPTOR, fields))


def from_message(kind: type[T], message: Message) -> T:
    """Reads a response. It skips a newer node's fields, and reads its enum values as `UNKNOWN`."""
    return msgspec.convert(_incoming(message, True), kind, dec_hook=lambda text, raw: text(raw))


def with_raw_names(kind: type[M], value: Struct, *fields: str) -> M:
    """Is `to_message` for a value whose fields may hold file names that are not UTF-8."""
    given = asdict(value)
    for field in fields:
        name = given.pop(field).encode(errors="surrogateescape")
        text = name.decode(errors="replace")
        given |= {field: text} if text.encode() == name else {f"raw_{field}": name}
    return to_message(kind, **given)


def from_raw_names(kind: type[S], message: Message, *fields: str) -> S:
    """Is `from_message` for what `with_raw_names` has made."""
    raw = {field: getattr(message, f"raw_{field}") for field in fields}
    names = {key: name.decode(errors="surrogateescape") for key, name in raw.items() if name}
    return replace(from_message(kind, message), **names)


def given_fields(message: Message) -> dict[str, Any]:
    """Returns the fields that a caller set, for `decode` to check."""
    return _incoming(message, False)


def refuse_unknown_fields(message: Message, within: str = "") -> None:
    """Refuses a newer client's field or enum value, since it may ask for a boundary."""
    checkpoint()
    for unknown in UnknownFieldSet(message):  # type: ignore[attr-defined]
        raise UnsupportedError.of(f"{within}field number {unknown.field_number}")
    for field, value in message.ListFields():
        if field.message_type is None and field.enum_type is None:
            continue
        is_map = _is_map(field)
        enum_type = (_map_value(field) if is_map else field).enum_type
        for item in value.values() if is_map else value if _is_repeated(field) else [value]:
            if isinstance(item, Message):
                refuse_unknown_fields(item, f"{within}{field.name}.")
            elif enum_type and item not in enum_type.values_by_number:
                raise UnsupportedError.of(f"{within}{field.name} value {item}")


def _is_repeated(field: Any) -> bool:
    try:
        return bool(field.is_repeated)
    except AttributeError:  # It came during protobuf 6, and `label` went in protobuf 7.
        return bool(field.label == field.LABEL_REPEATED)


def _map_value(field: Any) -> Any:
    return field.message_type.fields_by_name["value"]


@functools.cache
def _is_map(field: Any) -> bool:
    return field.message_type is not None and field.message_type.GetOptions().map_entry is True


def _is_list(message_type: Any) -> bool:
    """Says whether a message only wraps a list, which lets that list be absent."""
    return bool(message_type.name.endswith("List"))


def _enum_names(enum_type: Any) -> dict[int, str]:
    """Returns the model's name for each value but the unspecified one, which is 0."""
    prefix = enum_type.values_by_number[0].name.removesuffix("UNSPECIFIED")
    names = {each.number: each.name.removeprefix(prefix).lower() for each in enum_type.values}
    return {number: name for number, name in names.items() if number}


def _each(field: Any, convert: Convert) -> Convert:
    if _is_map(field):
        return lambda items: {key: convert(items[key]) for key in sorted(items)}
    return (lambda items: [*map(convert, items)]) if _is_repeated(field) else convert


def _outgoing(message_type: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    checkpoint()
    writers = _writers(message_type)
    return {name: writers[name](value) for name, value in fields.items() if value is not None}


@functools.cache
def _writers(message_type: Any) -> dict[str, Convert]:
    """Returns a converter for each field. Asking a descriptor each time would be much slower."""
    return {field.name: _each(field, _writer(field)) for field in message_type.fields}


def _writer(field: Any) -> Convert:
    if _is_map(field):
        write, kind = _writer(value_field := _map_value(field)), value_field.message_type
        # protobuf 5 takes no dict for a message in a map.
        return (lambda value: GetMessageClass(kind)(**write(value))) if kind else write
    if field.enum_type:
        numbers = {name: number for number, name in _enum_names(field.enum_type).items()}
        return lambda name: numbers[_text(name)]
    if not (kind := field.message_type):
        return _text if field.type == field.TYPE_STRING else _same
    if kind.full_name == _TIMESTAMP:
        return _timestamp
    if _is_list(kind):
        return lambda items: _outgoing(kind, {"items": items})
    return lambda value: _outgoing(kind, asdict(value)) if isinstance(value, Struct) else value


def _timestamp(moment: datetime) -> Timestamp:
    """Before 5.28, protobuf takes no datetime in its place."""
    (stamp := Timestamp()).FromDatetime(moment)
    return stamp


def _incoming(message: Message, is_response: bool) -> dict[str, Any]:
    checkpoint()
    readers, zeros = _readers(message.DESCRIPTOR, is_response)
    return zeros | {field.name: readers[field.name](value) for field, value in message.ListFields()}


@functools.cache
def _readers(message_type: Any, is_response: bool) -> tuple[dict[str, Convert], dict[str, Any]]:
    """Returns a converter for each field, and the value of each field that a response omits."""
    readers = {each.name: _each(each, _reader(each, is_response)) for each in message_type.fields}
    zeros = {
        each.name: readers[each.name](() if _is_repeated(each) else each.default_value)
        for each in message_type.fields
        if is_response and not each.has_presence
    }
    return readers, zeros


def _reader(field: Any, is_response: bool) -> Convert:
    if _is_map(field):
        return _reader(_map_value(field), is_response)
    if field.enum_type:
        names = _enum_names(field.enum_type)
        return lambda number: names.get(number, UNKNOWN_VALUE if is_response else number)
    if not (kind := field.message_type):
        return _same
    if kind.full_name == _TIMESTAMP:
        return functools.partial(_moment, field.name)
    if _is_list(kind):
        return lambda message: _incoming(message, is_response).get("items", [])
    return lambda message: _incoming(message, is_response)


def _moment(name: str, stamp: Timestamp) -> datetime:
    try:
        return stamp.ToDatetime(UTC)
    except (ValueError, OverflowError):
        raise InvalidInputError("is no time in the years 1 to 9999", field=name) from None


def _text(value: object) -> str:
    if isinstance(value, OpenEnum) and value == UNKNOWN_VALUE:
        kind = type(value).__name__
        raise ValueError(f"{kind}.UNKNOWN stands for a newer node's value; upgrade this client")
    return str(value)


def _same(value: object) -> object:
    return value
