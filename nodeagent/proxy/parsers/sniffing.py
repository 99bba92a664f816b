"""This module tells from a client's first bytes what protocol it speaks."""

import enum
import re
from typing import NamedTuple

MAX_HELLO = 64 * 1024
MAX_HELLO_RECORDS = 128

_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n"
# This is wider than HTTP's grammar, since many servers are.
_REQUEST_LINE = re.compile(rb"\s*[!-~]+[ \t][^\n]*[ \t]HTTP/", re.IGNORECASE)
_UNFINISHED_LINE = re.compile(rb"\s*(?:[!-~]+(?:[ \t][^\0\n]*)?)?")
# Node.js serves a request with no version, Go takes TLS with any version in its first record, and
# OpenSSL takes a hello in the form of SSL 2. Other protocols can begin in much the same way.
_LOOSE_REQUEST = re.compile(rb"\s*(?:GET\s|[A-Z_-]+\s+(?:[/*]|\w+://))")
_LOOSE_HELLO = re.compile(rb"(?s)\x16[\0-\x0f]...\x01|\x15[\0-\x0f].\0\x02|[\x80-\xc0].\x01\x03")
_UNFINISHED_HELLO = re.compile(rb"(?s)[\x15\x16][\0-\x0f].{0,3}|[\x80-\xc0](?:.\x01?)?")
_RECORD_TYPES = range(20, 25)
_HANDSHAKE, _CLIENT_HELLO = 22, 1
_SERVER_NAME, _ALPN = 0, 16


class Protocol(enum.Enum):
    """These are the kinds of traffic that the proxy tells apart."""

    TLS = enum.auto()
    HTTP1 = enum.auto()
    HTTP2 = enum.auto()
    OTHER = enum.auto()


class ClientHello(NamedTuple):
    """This holds the server name (SNI) and the protocols (ALPN) that a TLS client asked for."""

    server_name: bytes | None
    protocols: tuple[bytes, ...]


def classify(start: bytes) -> Protocol | None:
    """Returns None until there are enough bytes to tell."""
    if start and start[0] in _RECORD_TYPES:
        return {b"": None, b"\x03": Protocol.TLS}.get(start[1:2], Protocol.OTHER)
    if _HTTP2_PREFACE.startswith(start[: len(_HTTP2_PREFACE)]):
        return Protocol.HTTP2 if len(start) >= len(_HTTP2_PREFACE) else None
    if _REQUEST_LINE.match(start):
        return Protocol.HTTP1
    if _UNFINISHED_LINE.fullmatch(start):
        return None if len(start) <= MAX_HELLO else Protocol.HTTP1
    return Protocol.OTHER


def classify_warily(start: bytes) -> Protocol | None:
    """Does as `classify` does, but also takes for HTTP or TLS what only a lenient server would."""
    if (protocol := classify(start)) is not Protocol.OTHER:
        return protocol
    if _LOOSE_REQUEST.match(start):
        return Protocol.HTTP1
    if _LOOSE_HELLO.match(start):
        return Protocol.TLS
    return None if _UNFINISHED_HELLO.fullmatch(start) else Protocol.OTHER


def may_be_settings(start: bytes) -> bool:
    """Whether a server's first bytes are the frame with which HTTP/2 begins."""
    return start[:2] == b"\0\0" and start[3:9] == b"\x04\0\0\0\0\0"


class _Reader:
    """A reader takes TLS's length-prefixed fields from bytes, and refuses one that overruns."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0

    def __bool__(self) -> bool:
        return self._position < len(self._data)

    def take(self, size: int) -> bytes:
        self._position += size
        if self._position > len(self._data):
            raise ValueError("a field runs past its end")
        return self._data[self._position - size : self._position]

    def vector(self, length_size: int) -> bytes:
        return self.take(int.from_bytes(self.take(length_size)))

    def vectors(self, length_size: int) -> list[bytes]:
        found = []
        while self:
            found.append(self.vector(length_size))
        return found


def read_hello(start: bytes) -> ClientHello | None:
    """Returns None until the hello is whole, which may take several records (RFC 8446, 5.1).

    Raises ValueError if it is malformed. The ssl module is not used, since it cannot tell what
    protocols were offered.
    """
    message, position, records = bytearray(), 0, 0
    while len(message) < 4 or len(message) < 4 + int.from_bytes(message[1:4]):
        if (records := records + 1) > MAX_HELLO_RECORDS:
            raise ValueError(f"it is cut into more than {MAX_HELLO_RECORDS} records")
        header = start[position : position + 5]
        size = int.from_bytes(header[3:])
        if len(header) == 5 and (header[0] != _HANDSHAKE or not 0 < size <= 2**14):
            raise ValueError("it does not start with a handshake")
        if position + 5 + size > MAX_HELLO or int.from_bytes(message[1:4]) > MAX_HELLO:
            raise ValueError(f"it is longer than {MAX_HELLO} bytes")
        if position + 5 + size > len(start):
            return None
        message += start[position + 5 : position + 5 + size]
        position += 5 + size
    if message[0] != _CLIENT_HELLO:
        raise ValueError("its first message is another")
    return _hello_from(_Reader(_Reader(bytes(message[1:])).vector(3)))


def _hello_from(body: _Reader) -> ClientHello:
    body.take(2 + 32)  # The version and the random.
    for length_size in (1, 2, 1):  # The session id, the ciphers and the compression methods.
        body.vector(length_size)
    extensions: dict[int, _Reader] = {}
    listed = _Reader(body.vector(2) if body else b"")
    while listed:
        if (kind := int.from_bytes(listed.take(2))) in extensions:
            raise ValueError("it has an extension twice")
        extensions[kind] = _Reader(listed.vector(2))
    name = None
    if _SERVER_NAME in extensions:
        names = _Reader(extensions[_SERVER_NAME].vector(2))
        name_type, name = names.take(1), names.vector(2)
        if name_type != b"\0" or names or extensions[_SERVER_NAME]:
            raise ValueError("it names more than one server")
    if body:
        raise ValueError("something follows its extensions")
    offered = _Reader(extensions[_ALPN].vector(2)).vectors(1) if _ALPN in extensions else []
    return ClientHello(name, tuple(offered))
