"""Turns mappings, lists and text into the model's types, or says which field is wrong and why.

Files, flags, a client's dictionaries and API requests all come through here. A scalar type reads
itself with a `parse` class method, and a struct checks itself in `__post_init__`.
"""

import contextlib
import enum
import functools
import os
import posixpath
import types
import typing
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, Self, TypeVar

import msgspec

from nodeagent.model.errors import InvalidInputError, NodeagentError, child_field, quoted
from nodeagent.model.pausing import checkpoint
from nodeagent.model.units import Cores, Count, Factor, read_number

T = TypeVar("T")

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class HostPath(str):
    """This is an absolute path on the node."""

    @classmethod
    def resolve(cls, text: str, base: str | None) -> Self:
        """Makes a path absolute from `base`. With no `base`, a relative path is refused."""
        if not text:
            raise ValueError("is empty; write a path")
        if base is not None:
            text = posixpath.join(base, os.path.expanduser(text))
        if not text.startswith("/"):
            raise ValueError(f"{quoted(text)} is relative; write an absolute path")
        return cls(posixpath.normpath("/" + text.lstrip("/")))


def load(kind: type[T], path: str | os.PathLike[str]) -> T:
    """Reads a file, in which relative paths start at the file's directory."""
    from nodeagent.model.document import read_document  # YAML is slow to load, and often unused.

    path = os.fspath(path)
    try:
        document = read_document(path)
        base = os.path.dirname(os.path.abspath(path))
        return decode(kind, {} if document is None else document, base=base)
    except NodeagentError as error:
        error.source = path
        raise


def decode(kind: type[T], value: object, *, field: str = "", base: str | None = None) -> T:
    return typing.cast(T, _decode(kind, value, field, base))


def written(value: object) -> Any:
    """Returns a value as it would be written in a file, so that `decode` reads it back."""
    if isinstance(value, msgspec.Struct):
        checkpoint()
        fields = ((info, getattr(value, name)) for name, info in _fields(type(value)).items())
        given = {info.name: written(item) for info, item in fields if item != info.default}
        return {name: item for name, item in given.items() if item not in (None, {})}
    if isinstance(value, Mapping):
        return {str(key): written(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [*map(written, value)]
    if isinstance(value, Count | Cores | Factor):
        return int(value) if value == int(value) else float(value)
    return value if value is None or type(value) in (bool, int, float) else str(value)


def suggestion(word: str, choices: Iterable[str]) -> str:
    import difflib  # Only a mistake needs it.

    choices = list(choices)
    close = difflib.get_close_matches(word[:80].lower(), choices, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(choices)}"


def _decode(kind: Any, value: object, field: str, base: str | None) -> object:
    checkpoint()
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:  # Optional, or one item in place of a list of them.
        return _decode(arguments[-1 if _is_listed(arguments, value) else 0], value, field, base)
    if origin is tuple:
        if not isinstance(value, list | tuple):
            raise _wrong_type("a list, like [a, b]", value, field)
        items = enumerate(value)
        return tuple(_decode(arguments[0], item, f"{field}[{i}]", base) for i, item in items)
    if origin is dict:
        return _dictionary(arguments, value, field, base)
    if issubclass(kind, msgspec.Struct):
        return value if isinstance(value, kind) else _struct(kind, value, field, base)
    try:
        return _scalar(kind, _text(value, field), base)
    except ValueError as error:
        raise InvalidInputError(str(error), field=field) from None


def _is_listed(choices: tuple[Any, ...], value: object) -> bool:
    return typing.get_origin(choices[-1]) is tuple and isinstance(value, list | tuple)


def _dictionary(kinds: tuple[Any, ...], value: object, field: str, base: str | None) -> object:
    if not isinstance(value, Mapping):
        raise _wrong_type("a mapping, like {NAME: value}", value, field)
    decoded = {}
    for name, item in value.items():
        place = child_field(field, name)
        key = _decode(kinds[0], name, place, base)
        if key in decoded:
            raise InvalidInputError("is given twice; keep one", field=place)
        decoded[key] = _decode(kinds[1], item, place, base)
    return decoded


@functools.cache
def _fields(kind: type[msgspec.Struct]) -> dict[str, msgspec.structs.FieldInfo]:
    return {info.name: info for info in msgspec.structs.fields(kind)}


def _struct(kind: type[msgspec.Struct], value: object, field: str, base: str | None) -> object:
    fields = _fields(kind)
    if not isinstance(value, Mapping):
        raise _wrong_type(f"a mapping, like {{{next(iter(fields))}: ...}}", value, field)
    given = {}
    for key, item in value.items():
        place = child_field(field, key)
        if key not in fields:
            raise InvalidInputError(f"unknown key; {suggestion(str(key), fields)}", field=place)
        # `egress:` with nothing after it could mean no rules or no bound, so do not guess.
        if item is None:
            raise InvalidInputError("has no value; give it one or remove the key", field=place)
        given[key] = _decode(fields[key].type, item, place, base)
    for name, info in fields.items():
        if info.required and name not in given:
            raise InvalidInputError("is missing; add it", field=child_field(field, name))
    try:
        return kind(**given)
    except NodeagentError as error:
        error.field = ".".join(part for part in (field, error.field) if part)
        raise


def _text(value: object, field: str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if value is None:
        raise InvalidInputError('has no value; write "" for an empty one', field=field)
    if not isinstance(value, str | int | float | Decimal | os.PathLike):
        raise _wrong_type("a single value", value, field)
    text = str(value)
    if "\0" in text:
        raise ValueError("holds a NUL character; remove it")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{quoted(text)} is not valid UTF-8") from None
    return text


def _scalar(kind: Any, text: str, base: str | None) -> object:
    if kind is str:
        return text
    if kind is bool:
        if text.lower() not in _BOOLEANS:
            raise ValueError(f"{quoted(text)} is neither true nor false; write one of them")
        return _BOOLEANS[text.lower()]
    if issubclass(kind, enum.Enum):
        choices = [member.value for member in kind]
        if text.lower() not in choices:
            raise ValueError(f"{quoted(text)} is unknown; {suggestion(text, choices)}")
        return kind(text.lower())
    if kind is int:
        return _integer(text)
    return kind.resolve(text, base) if issubclass(kind, HostPath) else kind.parse(text)


def _integer(text: str) -> int:
    with contextlib.suppress(ValueError):
        return int(text, 0)
    number = read_number(text)
    # Digits alone are left only if they start with a zero, which in C would mean octal.
    if number is None or number != int(number) or text.isdigit():
        raise ValueError(f"{quoted(text)} is not a whole number; write one like 16 or 0x10")
    return int(number)


def _wrong_type(expected: str, value: object, field: str) -> InvalidInputError:
    if isinstance(value, Mapping | list | tuple):
        found = "a mapping" if isinstance(value, Mapping) else "a list"
    else:
        found = "nothing" if value is None else quoted(value)
    return InvalidInputError(f"expected {expected}, but found {found}", field=field)
