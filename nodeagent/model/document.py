"""Reads a YAML or JSON file into mappings, lists and text, within fixed bounds.

Every scalar stays the text that was written, and `decode` reads it by the type of its field. So
`VERSION: 1.10` and `COUNTRY: no` reach an environment as they were typed.
"""

import codecs
import json
from collections.abc import Iterator
from typing import Any

import yaml

from nodeagent.model.errors import InvalidInputError, child_field, quoted

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 16
MAX_ALIASES = 100
MAX_VALUES = 100_000
"""The values are counted with every alias expanded."""

_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep; no field needs that"
_NULLS = {"", "~", "null", "Null", "NULL"}
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_document(path: str) -> object:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidInputError(f"cannot be read: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InvalidInputError("larger than the limit of 1Mi")
    return parse_document(_as_text(content))


def _as_text(content: bytes) -> str:
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InvalidInputError(f"line {line} is not UTF-8; save the file as UTF-8") from None


def parse_document(text: str) -> object:
    # YAML 1.1 is not quite a superset of JSON: tabs and surrogate pairs differ.
    if text.lstrip().startswith("{"):
        try:
            tree = json.loads(
                text, object_pairs_hook=_Pairs, parse_int=str, parse_float=str, parse_constant=str
            )
        except RecursionError:
            raise InvalidInputError(_TOO_DEEP) from None
        except ValueError:
            pass
        else:
            return _from_json(tree, "", 0)
    try:
        return _YamlReader(yaml.parse(text, Loader=_LOADER)).document()
    except yaml.YAMLError as error:
        raise InvalidInputError(_syntax_error(error, text)) from None


def _duplicate(field: str, key: str) -> InvalidInputError:
    return InvalidInputError("is given twice; keep one", field=child_field(field, key))


class _Pairs(list[tuple[str, object]]):
    """This is a JSON object with its duplicate keys still in it."""


def _from_json(value: object, field: str, depth: int) -> object:
    if not isinstance(value, list):
        return value
    if depth == MAX_DEPTH:
        raise InvalidInputError(_TOO_DEEP)
    if not isinstance(value, _Pairs):
        return [_from_json(item, f"{field}[{i}]", depth + 1) for i, item in enumerate(value)]
    mapping = {}
    for key, item in value:
        if key in mapping:
            raise _duplicate(field, key)
        mapping[key] = _from_json(item, child_field(field, key), depth + 1)
    return mapping


def _syntax_error(error: yaml.YAMLError, text: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"not valid YAML or JSON: {str(error).splitlines()[0]}"
    number = error.problem_mark.line
    line = "".join(text.split("\n")[number : number + 1])
    if "alias" in (error.context or ""):
        problem = 'a value that starts with * needs quotes, like "*.example.com"'
    elif "\t" in line:
        problem = "YAML allows no tabs here; indent with spaces"
    else:
        problem = f"not valid YAML or JSON: {error.problem}"
    return f"line {number + 1}: {problem}"


class _YamlReader:
    """This builds the tree from the parser's events, so that a bound stops the work early."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[object, int]] = {}
        self._aliases = 0
        self._values = 0

    def document(self) -> object:
        documents = [
            self._value(next(self._events), "", 0)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        filled = [document for document in documents if document is not None]
        if len(filled) > 1:
            raise InvalidInputError("holds several YAML documents; keep one")
        return filled[0] if filled else None

    def _value(self, event: Any, field: str, depth: int) -> object:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event.anchor or "", field)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise InvalidInputError(f"remove the YAML tag {quoted(event.tag)}", field=field)
        values_before = self._values
        self._count(1)
        value: object
        if isinstance(event, yaml.ScalarEvent):
            value = None if event.implicit[0] and event.value in _NULLS else event.value
        elif depth == MAX_DEPTH:
            raise InvalidInputError(_TOO_DEEP)
        elif isinstance(event, yaml.SequenceStartEvent):
            items = enumerate(self._until(yaml.SequenceEndEvent))
            value = [self._value(item, f"{field}[{i}]", depth + 1) for i, item in items]
        else:
            value = self._mapping(field, depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._values - values_before)
        return value

    def _mapping(self, field: str, depth: int) -> dict[str, object]:
        mapping: dict[str, object] = {}
        for event in self._until(yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise InvalidInputError("a key must be plain text", field=field)
            key = event.value
            if key in mapping:
                raise _duplicate(field, key)
            mapping[key] = self._value(next(self._events), child_field(field, key), depth)
        merged = mapping.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise InvalidInputError("<< merges only mappings", field=field)
            mapping = defaults | mapping
        return mapping

    def _alias(self, name: str, field: str) -> object:
        if name not in self._anchors:
            problem = f"{quoted('*' + name)} names no anchor; put it in quotes if it is text"
            raise InvalidInputError(problem, field=field)
        self._aliases += 1
        if self._aliases > MAX_ALIASES:
            raise InvalidInputError(f"has more than the limit of {MAX_ALIASES} aliases")
        value, size = self._anchors[name]
        self._count(size)
        return value

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise InvalidInputError(
                f"has more than the limit of {MAX_VALUES:,} values, with its aliases expanded"
            )

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event
