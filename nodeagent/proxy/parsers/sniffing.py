"""This module tells from a client's first bytes what protocol it speaks."""

import enum
import re
import struct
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
_EXTENSION_HEAD = struct.Struct("!HH")
_OVERRUN = "a field runs past its end"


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
    return _hello_from(_vector(bytes(message), 1, 3)[0])


def _vector(data: bytes, start: int, length_size: int) -> tuple[bytes, int]:
    """Returns the length-prefixed field at `start`, and where it ends."""
    body = start + length_size
    if (end := body + int.from_bytes(data[start:body])) > len(data):
        raise ValueError(_OVERRUN)
    return data[body:end], end


def _hello_from(body: bytes) -> ClientHello:
    position = 2 + 32  # The version and the random.
    for length_size in (1, 2, 1):  # The session id, the ciphers and the compression methods.
        position = _vector(body, position, length_size)[1]
    listed, position = _vector(body, position, 2) if position < len(body) else (b"", position)
    extensions, name, offered = _extensions(listed), None, []
    if (extension := extensions.get(_SERVER_NAME)) is not None:
        names, names_end = _vector(extension, 0, 2)
        name, name_end = _vector(names, 1, 2)
        if names[0] or name_end < len(names) or names_end < len(extension):
            raise ValueError("it names more than one server")
    if position < len(body):
        raise ValueError("something follows its extensions")
    if (extension := extensions.get(_ALPN)) is not None:
        protocols, position = _vector(extension, 0, 2)[0], 0
        while position < len(protocols):
            protocol, position = _vector(protocols, position, 1)
            offered.append(protocol)
    return ClientHello(name, tuple(offered))


def _extensions(listed: bytes) -> dict[int, bytes]:
    found, end = {}, 0
    while (start := end + _EXTENSION_HEAD.size) <= len(listed):
        kind, size = _EXTENSION_HEAD.unpack_from(listed, end)
        if kind in found:
            raise ValueError("it has an extension twice")
        found[kind] = listed[start : (end := start + size)]
    if end != len(listed):
        raise ValueError(_OVERRUN)
    return found
