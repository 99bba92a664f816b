"""This module turns HTTP/1 messages into events and back, with no I/O.

httptools does the parsing. This adds what it lacks: a bound on a head, trailers kept apart from
headers, and one clear framing for each body. Whatever is passed on is written anew from these
events, so the next hop cannot read a message differently.
"""

import re
from collections import deque
from collections.abc import Iterable
from itertools import chain

import httptools
from msgspec import Struct

MAX_HEAD = 64 * 1024
MAX_FIELDS = 256

Fields = list[tuple[bytes, bytes]]

_SLICE, _REPLY_SLICE = 4096, 16 * 1024
_MANY_EVENTS = 256
# httptools knows a closed list of methods, so another, like LIST, is parsed as PUT.
_UNUSUAL_METHOD = re.compile(rb"(?!(?:GET|POST|PUT|CONNECT|PRI) )[A-Z][A-Z_-]{0,31}(?= )")
_HOP_BY_HOP = frozenset(
    (b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"upgrade")
)
_NEVER_DROPPED = {b"content-length", b"transfer-encoding", b"host"}
"""A `Connection` header must not be able to remove the framing or the host."""
_NOTED = _HOP_BY_HOP | _NEVER_DROPPED
"""The parser notes these fields as they pass, so that nobody need search a head for them."""


class ProtocolError(Exception):
    """The peer's bytes are not one unambiguous HTTP/1 message."""


class Head(Struct):
    """This is the head of a request (`method`, `target`) or of a reply (`status`, `phrase`)."""

    fields: Fields = []
    method: bytes = b""
    target: bytes = b""
    status: int = 0
    phrase: bytes = b""
    version: str = "1.1"
    keep_alive: bool = True
    upgrade: bytes = b""
    """If the connection leaves HTTP after this head, this names the new protocol."""
    chunked: bool = False
    length: int | None = None
    authority: bytes = b""
    """In HTTP/2, this may stand in the place of a `Host` field."""
    hosts: tuple[bytes, ...] = ()
    """The parser puts here the values of the `Host` fields."""
    hop_by_hop: frozenset[bytes] = frozenset()
    """The parser puts here the names, in lower case, of the fields that concern only this hop."""

    def values(self, name: bytes) -> list[bytes]:
        return [value for key, value in self.fields if key.lower() == name]

    def end_to_end_fields(self) -> Fields:
        """Returns the fields without those that concern only this hop (RFC 9110, 7.6.1)."""
        if not (dropped := self.hop_by_hop):
            return [*self.fields]
        return [pair for pair in self.fields if pair[0].lower() not in dropped]


class End(Struct):
    """This event marks the end of a message, and holds its trailers."""

    trailers: Fields = []


Event = Head | bytes | End


class Parser:
    """A parser turns bytes into a `Head`, the body in pieces, and an `End`, for each message."""

    def __init__(self, *, requests: bool) -> None:
        kind = httptools.HttpRequestParser if requests else httptools.HttpResponseParser
        self._parser = kind(self)
        self._events: deque[Event | ProtocolError] = deque()
        self._head = Head()
        self._fields = self._head.fields
        self._noted: Fields = []
        self._pending = 0
        self._in_message = self._in_body = False
        self._ended = 0
        self._method = b""
        self.after_upgrade = b""
        """These bytes followed the head of an upgrade or a CONNECT."""

    @property
    def has_whole_message(self) -> bool:
        """Whether the next message can be read to its end. An interim reply does not count."""
        is_interim = 0 < self._head.status < 200
        return bool(self._events) and isinstance(self._events[-1], End) and not is_interim

    @property
    def has_head(self) -> bool:
        return Head in map(type, self._events)

    @property
    def is_between_messages(self) -> bool:
        return not self._events and not self._in_message

    def feed_one_message(self, data: bytes) -> bytes:
        """Parses little more than one message, and returns the bytes that are left.

        Once parsed, a pipeline of small messages would take 25 times the memory. It also stops
        after many tiny chunks, which take long to pass on.
        """
        if len(data) <= _SLICE:
            self.feed(data)
            return b""
        is_reply = isinstance(self._parser, httptools.HttpResponseParser)
        start, ended_before = 0, self._ended
        while start < len(data):
            size = _REPLY_SLICE if is_reply else _SLICE
            if is_reply and self._in_body and not self._head.chunked:
                size = len(data)
            self.feed(data[start : start + size])
            start += size
            if self._ended > ended_before or len(self._events) > _MANY_EVENTS:
                break
        return data[start:]

    def feed(self, data: bytes) -> None:
        self._pending += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError as error:
            cause = error.__context__ if isinstance(error.__context__, ProtocolError) else error
            self._events.append(ProtocolError(str(cause)))
        if self._pending > MAX_HEAD:
            self._events.append(ProtocolError(f"the head is longer than {MAX_HEAD} bytes"))

    def _parse(self, data: bytes) -> None:
        while True:
            if not self._in_message and (unusual := _UNUSUAL_METHOD.match(data)):
                self._method, data = unusual[0], b"PUT" + data[unusual.end() :]
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = data[upgrade.args[0] :]
            head = self._head
            if head.upgrade or head.status or head.method == b"CONNECT":
                self.after_upgrade = data
                return None
            # The offer is declined, but httptools has passed over the body: start again without it.
            del self._events[-1], self._events[-1]
            self._parser = httptools.HttpRequestParser(self)
            closing = [] if head.keep_alive else [(b"Connection", b"close")]
            fields = head.end_to_end_fields() + closing
            data = request_head(head.method, head.target, fields, head.version) + data

    def next_event(self) -> Event | None:
        """Returns None if more bytes are needed. An error is raised after the events before it."""
        if not self._events:
            return None
        if isinstance(event := self._events[0], ProtocolError):
            raise event
        self._events.popleft()
        return event

    # httptools calls the methods below.

    def on_message_begin(self) -> None:
        self._in_message = True
        self._head = Head()
        self._fields, self._noted = self._head.fields, []

    def on_url(self, part: bytes) -> None:
        self._head.target += part

    def on_status(self, part: bytes) -> None:
        self._head.phrase += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self._fields) == MAX_FIELDS:
            raise ProtocolError(f"there are more than {MAX_FIELDS} header fields")
        self._fields.append((name, value := value.strip(b" \t")))
        if (name := name.lower()) in _NOTED:
            self._noted.append((name, value))

    def on_headers_complete(self) -> None:
        head, parser = self._head, self._parser
        if isinstance(parser, httptools.HttpRequestParser):
            head.method, self._method = self._method or parser.get_method(), b""
        else:
            head.status = parser.get_status_code()
        head.version = parser.get_http_version()
        head.keep_alive = parser.should_keep_alive()
        if parser.should_upgrade():
            offer = b",".join(head.values(b"upgrade"))
            # Any other upgrade, h2c above all, would carry requests that the proxy does not read.
            head.upgrade = offer if head.status or offer.lower() == b"websocket" else b""
        _settle(head, self._noted)
        self._fields, self._in_body, self._pending = [], True, 0
        self._events.append(head)

    def on_body(self, data: bytes) -> None:
        self._pending = 0
        self._events.append(data)

    def on_message_complete(self) -> None:
        self._in_message = self._in_body = False
        self._ended += 1
        self._pending = 0
        self._events.append(End(self._fields))


def _settle(head: Head, noted: Fields) -> None:
    """Fills in what the noted fields say, and refuses a head that is too long or ambiguous."""
    if head.version not in ("1.0", "1.1"):
        raise ProtocolError(f"HTTP/{head.version} is not spoken here")
    codings = []
    for name, value in noted:
        if name == b"host":
            head.hosts += (value,)
        elif name == b"content-length":  # httptools refuses a second.
            head.length = int(value)
        elif name == b"transfer-encoding":
            codings.append(value.lower())
        else:
            head.hop_by_hop = head.hop_by_hop or _HOP_BY_HOP
            if name == b"connection" and (tokens := value.lower()) not in _HOP_BY_HOP:
                head.hop_by_hop |= {*map(bytes.strip, tokens.split(b","))} - _NEVER_DROPPED
    head.chunked = bool(codings)
    if len(head.target) + len(b"".join(chain(*head.fields))) + 4 * len(head.fields) > MAX_HEAD:
        raise ProtocolError(f"the head is longer than {MAX_HEAD} bytes")
    if codings and (codings != [b"chunked"] or head.version == "1.0" or head.length is not None):
        raise ProtocolError("the body's framing is ambiguous")
    if head.method and (head.upgrade or head.method == b"CONNECT") and (codings or head.length):
        raise ProtocolError("a WebSocket or a CONNECT cannot have a body")


def _lines(first: bytes, fields: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"\r\n".join([first, *map(b": ".join, fields), b"\r\n"])


def request_head(method: bytes, target: bytes, fields: Fields, version: str = "1.1") -> bytes:
    return _lines(b"%s %s HTTP/%s" % (method, target, version.encode()), fields)


def reply_head(status: int, phrase: bytes, fields: Fields) -> bytes:
    return _lines(b"HTTP/1.1 %03d %s" % (status, phrase), fields)


def body_bytes(event: bytes | End, *, chunked: bool) -> bytes:
    if isinstance(event, End):
        return _lines(b"0", event.trailers) if chunked else b""
    return b"%x\r\n%s\r\n" % (len(event), event) if chunked and event else event
