"""This module finds the usage in a model's reply: one JSON object, an array of them, or events."""

import codecs
import re
import zlib

from nodeagent.ipc.proxy import Tokens
from nodeagent.policy.steps import Steps
from nodeagent.proxy.tokens.scanner import Found, JsonScanner
from nodeagent.proxy.tokens.usage import UsageSum

_STEP = 1024
_MAX_USAGE_LINE = 8192
_USAGE = {
    ("usage",): None,
    ("response", "usage"): True,
    ("message", "usage"): False,
    ("usagemetadata",): False,
    ("response", "usagemetadata"): False,
}
"""For each place of a usage object, this says whether one there can be the last of a stream.

With None it can, but only in an event that has no text.
"""
_IN_A_FIRST_EVENT = {("response", "usage"), ("message", "usage")}
_ENDINGS = {("candidates", "finishreason"), ("response", "candidates", "finishreason")}
"""Gemini's usage is the last if it follows one of these."""
_ERRORS = {("error",), ("response", "error")}
_WANTED = {*_USAGE, *_ENDINGS, *_ERRORS}
_TEXT_KEYS = {b"text", b"delta", b"content", b"refusal", b"arguments", b"partial_json"}
_TEXT_KEYS |= {b"thinking", b"reasoning", b"reasoning_content"}
_LINE_END = re.compile(rb"[\r\n]")
_DATA = b"data:"
_NO_CHOICES, _HAS_USAGE = re.compile(rb'"choices":\s*\[\s*\]'), re.compile(rb'"usage":\s*\{')
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class ReplyReader:
    """A reader takes a reply's body, split anywhere. It trusts the bytes, not `Content-Type`."""

    def __init__(self, coding: bytes = b"") -> None:
        is_deflated = coding in (b"gzip", b"x-gzip", b"deflate")
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB) if is_deflated else None
        self._is_readable = is_deflated or coding in (b"", b"identity")
        self._scanner = JsonScanner(_WANTED, _TEXT_KEYS)
        self._usage = UsageSum()
        self._is_events: bool | None = None
        self._line = b""
        """This is the start of the present line, as far as it takes to tell its kind."""
        self._after_cr = False
        self._text_before_event = 0
        self._has_data = self._has_ending = self._event_has_usage = False
        self.size = 0
        self.tokens = Tokens()
        self.has_usage = self.has_final_usage = self.has_error = False
        self.awaits_usage = False
        """The usage so far is from the start, or from before more text, so another is due."""

    @property
    def text_bytes(self) -> int:
        """This is how much the model has said. In a reply that cannot be read, all of it counts."""
        return self._scanner.text_bytes if self._is_readable and self._has_data else self.size

    def reading(self, data: bytes) -> Steps[None]:
        self.size += len(data)
        for start in range(0, len(data), _STEP):
            piece = data[start : start + _STEP]
            if self._inflater:
                yield from self._inflating(piece)
            elif self._is_readable:
                self._take(piece)
            yield

    def _inflating(self, data: bytes) -> Steps[None]:
        assert self._inflater
        try:
            while not self._inflater.eof and (piece := self._inflater.decompress(data, _STEP)):
                self._take(piece)
                data = self._inflater.unconsumed_tail
                yield
        except zlib.error:
            self._inflater, self._is_readable = None, False

    def _take(self, data: bytes) -> None:
        if self._is_events is None:
            if not (data := data.lstrip(b" \t\r\n" + codecs.BOM_UTF8)):
                return
            self._is_events = data[0] not in b"{["
        if not self._is_events:
            self._scan(data)
            return
        position = 0
        for end in _LINE_END.finditer(data):
            self._take_of_line(data[position : end.start()])
            self._end_line(end[0])
            position = end.end()
        self._take_of_line(data[position:])

    def _take_of_line(self, piece: bytes) -> None:
        lacking = len(_DATA) - len(self._line)
        self._line += piece[:lacking]
        if self._line == _DATA:
            self._scan(piece[lacking:])

    def _end_line(self, ending: bytes) -> None:
        is_blank = not self._line and not (self._after_cr and ending == b"\n")
        if is_blank or self._scanner.is_broken:
            self._scanner.restart()
        if self._scanner.is_between_documents:
            self._end_event()
        self._line, self._after_cr = b"", ending == b"\r"

    def _end_event(self) -> None:
        if self._event_has_text and not self._event_has_usage:
            self.has_final_usage, self.awaits_usage = False, True
        self._text_before_event, self._event_has_usage = self._scanner.text_bytes, False

    @property
    def _event_has_text(self) -> bool:
        return self._scanner.text_bytes > self._text_before_event

    def _scan(self, data: bytes) -> None:
        self._has_data = True
        self._scanner.feed(data)
        for found in self._scanner.found:
            if found.raw and found.raw.strip() != b"null":
                self._note(found, found.raw)
        self._scanner.found.clear()

    def _note(self, found: Found, raw: bytes) -> None:
        if found.path in _ENDINGS:
            self._has_ending = True
        elif found.path in _ERRORS:
            self.has_error = True
        elif self._usage.add(raw):
            self.has_usage = self._event_has_usage = True
            self.tokens = self._usage.tokens
            self.has_final_usage = self._has_ending or self._is_last(_USAGE[found.path])
            self.awaits_usage = found.path in _IN_A_FIRST_EVENT and not self.has_final_usage

    def _is_last(self, can_be: bool | None) -> bool:
        """Some servers begin with a usage of zero, or put the usage so far into every chunk."""
        if can_be is None:
            can_be = not (self._is_events and self._event_has_text)
        return can_be and (self.tokens.output > 0 or not self._is_events)


class UsageChunkHider:
    """This turns a chat stream's chunk of usage into a comment of the same length.

    That chunk has no choices, which breaks a client that did not ask for it.
    """

    def __init__(self) -> None:
        self._held = b""
        self._is_passing = False
        """The present line is too long to be that chunk."""

    def feed(self, data: bytes) -> bytes:
        lines, newline, rest = (self._held + data).rpartition(b"\n")
        if _HAS_USAGE.search(lines):
            first, *others = lines.split(b"\n")
            lines = b"\n".join(
                [first if self._is_passing else _hidden(first), *map(_hidden, others)]
            )
        self._is_passing = len(rest) > _MAX_USAGE_LINE or (self._is_passing and not newline)
        self._held = b"" if self._is_passing else rest
        return lines + newline + (rest if self._is_passing else b"")

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return held


def _hidden(line: bytes) -> bytes:
    if line.startswith(_DATA) and _NO_CHOICES.search(line) and _HAS_USAGE.search(line):
        return b":".ljust(len(_DATA)) + line[len(_DATA) :]
    return line
