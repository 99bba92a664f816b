"""Keeps new enum values from callers that would crash on them.

The client of 0.1.0 fails on an enum value that it does not know. A caller that can take one says so
with the metadata `ACCEPTS_UNKNOWN_ENUMS`. Every other caller gets a released value in its place.
"""

from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

from google.protobuf.message import Message

from nodeagent.model.wire import ACCEPTS_UNKNOWN_ENUMS
from nodeagent.v1 import status_pb2

StandIns = Mapping[str, Mapping[Any, Any]]

STAND_INS: StandIns = {
    "nodeagent.v1.Reason": {status_pb2.REASON_HIBERNATED: status_pb2.REASON_STOPPED},
    "nodeagent.v1.State": {status_pb2.STATE_HIBERNATED: status_pb2.STATE_PAUSED},
    "nodeagent.v1.Cause": {status_pb2.CAUSE_BUDGET: status_pb2.CAUSE_OUTER_LAYER},
    "nodeagent.v1.Harness.kind": dict.fromkeys(("acp", "gemini", "opencode"), "command"),
}
"""For each enum's full name, this maps every value added since 0.1.0 to the closest released one.

An enum that travels as text goes by its field's name. A test fails for each value that lacks one.
"""

_caller_accepts_unknown = ContextVar("caller_accepts_unknown_enums", default=False)


def note_metadata(metadata: Iterable[tuple[str, str | bytes]]) -> None:
    """Notes what the caller accepts, for the serializer, which gRPC runs in the call's own task."""
    _caller_accepts_unknown.set(any(tuple(each) == ACCEPTS_UNKNOWN_ENUMS for each in metadata))


def serializer_for(response: type[Message], stand_ins: StandIns) -> Callable[[Message], bytes]:
    """Returns the function that writes an RPC's responses as the current caller can read them."""
    affected = _types_that_hold(stand_ins, response)
    if not affected:
        return response.SerializeToString

    def serialize(message: Message) -> bytes:
        if _caller_accepts_unknown.get():
            return message.SerializeToString()
        copy = response()  # The handler may send the same message to another caller.
        copy.CopyFrom(message)
        _substitute(copy, stand_ins, affected)
        return copy.SerializeToString()

    return serialize


def _types_that_hold(stand_ins: StandIns, root: type[Message]) -> set[str]:
    """Names the message types in `root` that can hold one of those enums, at any depth."""
    holders: dict[str, set[str]] = {}
    unread = [root.DESCRIPTOR]
    while unread:
        message_type = unread.pop()
        for field in message_type.fields:
            holders[field.full_name] = {message_type.full_name}
            if held := field.message_type or field.enum_type:
                if field.message_type and held.full_name not in holders:
                    unread.append(field.message_type)
                holders.setdefault(held.full_name, set()).add(message_type.full_name)
    affected: set[str] = set()
    names = [*stand_ins]
    while names:
        found = holders.get(names.pop(), set()) - affected
        affected |= found
        names += found
    return affected


def _substitute(message: Message, stand_ins: StandIns, affected: set[str]) -> None:
    for field, value in message.ListFields():
        item, is_map = field, False
        if field.message_type and field.message_type.GetOptions().map_entry:
            item, is_map = field.message_type.fields_by_name["value"], True
        if table := stand_ins.get((item.enum_type or item).full_name):
            if field.is_repeated:
                for place in list(value) if is_map else range(len(value)):
                    value[place] = table.get(value[place], value[place])
            elif value in table:
                setattr(message, field.name, table[value])
        elif item.message_type and item.message_type.full_name in affected:
            for each in value.values() if is_map else value if field.is_repeated else [value]:
                _substitute(each, stand_ins, affected)
