"""Cuts values down to the size that a row may have, at a cost that does not grow with them."""

import hashlib
from collections.abc import Iterable
from json.encoder import encode_basestring_ascii
from typing import Any

import msgspec

from nodeagent.supervisor.audit.chain import Row

MAX_TEXT = 8192
"""This many characters of any one field's text are kept."""
MAX_FIELD_BYTES = 64 * 1024
_NUMBER_BYTES = 8
_KEYS_THAT_SHARE = 64


def size_of(value: object, most: int) -> int:
    """Returns about the value's size as JSON. It stops looking once that is over `most`."""
    if isinstance(value, str):
        return len(encode_basestring_ascii(value)) if len(value) <= most else len(value)
    parts: Iterable[object]
    if isinstance(value, list | tuple):
        parts = value
    elif isinstance(value, dict):
        parts = (part for pair in value.items() for part in pair)
    elif isinstance(value, msgspec.Struct):
        parts = filter(None, msgspec.structs.astuple(value))
    else:
        return _NUMBER_BYTES
    size = 2
    for part in parts:
        if (size := size + size_of(part, most - size) + 1) > most:
            break
    return size


def cut(value: Any, most: int) -> Any:
    """Returns the start of a value, in the same shape and of at most `most` bytes as JSON."""
    if size_of(value, most) <= most:
        return value
    if isinstance(value, str):
        text = value[: max(most - 2, 0)]
        while text and size_of(text, most) > most:
            text = text[: len(text) * 3 // 4]
        return text
    if isinstance(value, dict):
        if len(value) <= _KEYS_THAT_SHARE and size_of([*value], most) <= most // 2:
            return _cut_evenly(value, most)
        return dict(_whole_items(value.items(), most))
    if isinstance(value, list | tuple):
        return _whole_items(value, most) or [cut(each, most - 3) for each in value[:1]]
    return value


def _whole_items(items: Iterable[Any], most: int) -> list[Any]:
    kept, room = [], most - 2
    for item in items:
        if (room := room - size_of(item, room) - 1) < 0:
            break
        kept.append(item)
    return kept


def _cut_evenly(mapping: dict[str, Any], most: int) -> dict[str, Any]:
    """Keeps every key, so that one huge value, such as an `env`, hides none of the others."""
    kept, room = dict(mapping), most - size_of([*mapping], most) - len(mapping)
    smallest_first = sorted(mapping, key=lambda key: size_of(mapping[key], most))
    for done, key in enumerate(smallest_first):
        kept[key] = cut(mapping[key], room // (len(mapping) - done))
        room -= size_of(kept[key], most)
    return kept


def hashed_field(name: str, value: object, most: int) -> Row:
    """Returns the field. A large one is cut, and its size and a hash stand for the whole.

    Unlike the rest of this module, that takes time in proportion to the value.
    """
    if size_of(value, most) <= most:
        return {name: value}
    whole = msgspec.json.encode(value, order="sorted")
    return {
        name: cut(value, most),
        f"{name}_bytes": len(whole),
        f"{name}_sha256": hashlib.sha256(whole).hexdigest(),
        "cut": [name],
    }


def joined(*parts: Row) -> Row:
    """Puts fields together in one row, whose `cut` names all those that were cut."""
    row = {name: value for part in parts for name, value in part.items() if name != "cut"}
    names = [name for part in parts for name in part.get("cut", ())]
    return row | {"cut": [*dict.fromkeys(names)]} if names else row


def bounded(row: Row) -> tuple[Row, int]:
    """Returns the row, with any field cut that is still too large, and about its size."""
    if (size := size_of(row, MAX_TEXT)) <= MAX_TEXT:
        return row, size
    shorter = {}
    for name, value in row.items():
        if isinstance(value, str) and len(value) > MAX_TEXT:
            shorter[name] = cut(value[:MAX_TEXT], MAX_FIELD_BYTES)
        elif size_of(value, MAX_FIELD_BYTES) > MAX_FIELD_BYTES:
            shorter[name] = cut(value, MAX_FIELD_BYTES)
    row = joined(row, shorter | {"cut": [*shorter]})
    return row, size_of(row, len(row) * MAX_FIELD_BYTES)
