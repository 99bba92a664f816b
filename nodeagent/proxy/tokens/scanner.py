"""This module finds a few values in a stream of JSON, in flat memory.

Streaming libraries such as yajl hold each string whole, and one string can be an image of many
megabytes. This follows only the nesting and the quoting, which is all that tells a real member from
text that looks like one.
"""

import json
import re
from collections.abc import Collection
from typing import NamedTuple

Path = tuple[str, ...]
"""These are the keys that lead to a value, in folded case. Arrays on the way are left out."""

MAX_VALUE = 256 * 1024
_MAX_KEY = 256
_MAX_DEPTH = 8
# Each finds what gives JSON its structure, or any byte that JSON does not have outside a string.
_NEXT_IN_SKIPPED = re.compile(rb"[^ \t\r\n0-9+\-.Etruefalsn,:]")
_NEXT_IN_FOLLOWED = re.compile(rb"[^ \t\r\n0-9+\-.Etruefalsn]")
_NEXT_AT_TOP = re.compile(rb"[^ \t\r\n]")
_STRING = re.compile(rb'[^"\\]*+(?:\\.[^"\\]*+)*+', re.DOTALL)
_QUOTE, _COLON, _COMMA, _OPEN_OBJECT = b'":,{'


class Found(NamedTuple):
    """This is one of the values that were wanted."""

    path: Path
    key: str
    """This is its own key, in the case in which it was written."""
    raw: bytes | None
    """It is None if it is longer than `MAX_VALUE`."""
    start: int
    end: int


class JsonScanner:
    """A scanner takes any number of objects and arrays, split anywhere, and collects `found`.

    It also sums the lengths of the strings that stand under one of `text_keys`, at any depth.
    """

    def __init__(self, wanted: Collection[Path], text_keys: Collection[bytes] = ()) -> None:
        self._wanted = wanted
        self._on_the_way = {path[:size] for path in wanted for size in range(len(path))}
        self._text_keys = text_keys
        self.found: list[Found] = []
        self.text_bytes = 0
        self.documents = 0
        self._offset = 0
        self.restart()

    def restart(self) -> None:
        """Forgets a document that is unfinished or broken."""
        self.is_broken = False
        self._followed: list[tuple[Path, bool]] = []
        """For each open container that may hold a wanted value, its path and if it is an object."""
        self._skipped = 0
        """This many other containers are open within those."""
        self._in_string = self._is_escaped = self._is_text = False
        self._string = b""
        self._key = ""
        self._path: Path = ()
        self._value: bytearray | None = None
        self._value_start = 0

    @property
    def is_between_documents(self) -> bool:
        return not (self._followed or self.is_broken)

    def feed(self, data: bytes) -> None:
        position, value_from = 0, 0
        while position < len(data) and not self.is_broken:
            if self._in_string:
                position = self._read_string(data, position)
                continue
            pattern = _NEXT_IN_FOLLOWED if self._followed else _NEXT_AT_TOP
            match = (_NEXT_IN_SKIPPED if self._skipped else pattern).search(data, position)
            stop = match.end() if match else None
            if self._string in self._text_keys and data.find(b",", position, stop) >= 0:
                self._string = b""  # It was a value, or its own value was no string.
            if not match:
                break
            position = match.end()
            byte = data[position - 1]
            if byte in b"{[":
                self._open(is_object=byte == _OPEN_OBJECT)
            elif not self._followed or byte not in b'":,]}':
                self.is_broken = True
            elif byte == _QUOTE:
                self._is_text = self._string in self._text_keys
                self._in_string, self._string = True, b""
            elif self._skipped:
                self._skipped -= 1
            elif byte == _COLON:
                self._begin_member(self._offset + position)
                value_from = position
            else:
                if self._value is not None:
                    self._end_value(data[value_from : position - 1], self._offset + position - 1)
                if byte != _COMMA:
                    self._followed.pop()
                    self.documents += not self._followed
        if self._value is not None and len(self._value) <= MAX_VALUE:
            self._value += data[value_from:]
        self._offset += len(data)

    def _read_string(self, data: bytes, start: int) -> int:
        match = _STRING.match(data, start + self._is_escaped)
        assert match
        end = match.end()
        self._in_string = data[end : end + 1] != b'"'
        self._is_escaped = self._in_string and end < len(data)
        end += self._is_escaped
        if self._is_text:
            self.text_bytes += end - start
        if len(self._string) <= _MAX_KEY:
            self._string += data[start : min(end, start + _MAX_KEY + 1)]
        return end + (not self._in_string)

    def _open(self, *, is_object: bool) -> None:
        self._string = b""
        outer, in_object = self._followed[-1] if self._followed else ((), False)
        path = self._path if in_object else outer
        is_skipped = self._skipped or self._value is not None or path not in self._on_the_way
        if is_skipped or len(self._followed) == _MAX_DEPTH:
            self._skipped += 1
        else:
            self._followed.append((path, is_object))

    def _begin_member(self, offset: int) -> None:
        self._key = _decoded(self._string)
        self._path = (*self._followed[-1][0], self._key.casefold())
        self._value = bytearray() if self._path in self._wanted else None
        self._value_start = offset

    def _end_value(self, rest: bytes, offset: int) -> None:
        assert self._value is not None
        raw = bytes(self._value + rest) if offset - self._value_start <= MAX_VALUE else None
        self.found.append(Found(self._path, self._key, raw, self._value_start, offset))
        self._value = None


def _decoded(key: bytes) -> str:
    if len(key) > _MAX_KEY:
        return ""
    text = key.decode(errors="replace")
    try:
        return json.loads(f'"{text}"') if "\\" in text else text
    except ValueError:
        return ""
