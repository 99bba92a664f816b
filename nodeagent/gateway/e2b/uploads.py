"""Unwraps an upload as it arrives, from gzip and from a multipart form. Nothing is held whole."""

import asyncio
import collections
import zlib
from collections.abc import AsyncIterator

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from nodeagent.gateway.errors import HttpError
from nodeagent.model.units import Size

_PIECE = 64 * 1024
_GZIP = 16 + zlib.MAX_WBITS


async def unzipped(pieces: AsyncIterator[bytes], most: int) -> AsyncIterator[bytes]:
    member, size = zlib.decompressobj(_GZIP), 0
    async for piece in pieces:
        data, has_more = piece, True
        while has_more:
            if member.eof:
                member = zlib.decompressobj(_GZIP)
            try:
                plain = member.decompress(data, _PIECE)
            except zlib.error as error:
                raise HttpError(400, f"the body is not gzip: {error}") from None
            if (size := size + len(plain)) > most:
                raise HttpError(413, f"unpacked, the body is over the limit of {Size(most)}")
            data = member.unused_data if member.eof else member.unconsumed_tail
            has_more = bool(data) or (len(plain) == _PIECE and not member.eof)
            await asyncio.sleep(0)
            yield plain
    if not member.eof:
        raise HttpError(400, "the body's gzip is cut short")


class Form:
    """A form gives its parts in turn. Read each one's `content` to its end before the next."""

    def __init__(self, pieces: AsyncIterator[bytes], content_type: str) -> None:
        self._pieces = pieces
        self._events = collections.deque[dict[bytes, bytes] | bytes | None]()
        """For each part: the options of its Content-Disposition, its data, and None."""
        self._name, self._value, self._disposition = b"", b"", b""
        self._has_ended = False
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
            raise HttpError(400, "has no boundary", param="Content-Type")
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._on_header_field,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_headers_finished,
                    "on_part_data": lambda data, a, b: self._events.append(data[a:b]),
                    "on_part_end": lambda: self._events.append(None),
                    "on_end": self._on_end,
                },
            )
        except FormParserError as error:
            raise HttpError(400, str(error), param="Content-Type") from None

    async def next_part(self) -> tuple[str, str] | None:
        """Returns its field's name and its file's name, or None after the last."""
        if not isinstance(options := await self._next_event(), dict):
            return None
        field, file = (options.get(each, b"") for each in (b"name", b"filename"))
        return field.decode(errors="replace"), file.decode(errors="surrogateescape")

    async def content(self) -> AsyncIterator[bytes]:
        while isinstance(data := await self._next_event(), bytes):
            yield data

    async def _next_event(self) -> dict[bytes, bytes] | bytes | None:
        while not (self._events or self._has_ended):
            if (piece := await anext(self._pieces, None)) is None:
                raise HttpError(400, "the form is cut short")
            try:
                self._parser.write(piece)
            except FormParserError as error:
                raise HttpError(400, f"the form is malformed: {error}") from None
        return self._events.popleft() if self._events else None

    def _on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _on_header_end(self) -> None:
        if self._name.lower() == b"content-disposition":
            self._disposition = self._value
        self._name = self._value = b""

    def _on_headers_finished(self) -> None:
        self._events.append(parse_options_header(self._disposition)[1])
        self._disposition = b""

    def _on_end(self) -> None:
        self._has_ended = True
