"""This module does the framing, buffering and flow control for one end of an HTTP/2 relay."""

import asyncio
import contextlib
import functools
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import h2.settings
from h2.settings import SettingCodes

from nodeagent.proxy.parsers.http1 import MAX_HEAD, Fields
from nodeagent.proxy.transport.connection import Connection

MAX_STREAMS = 100
# Data is acknowledged only once it has been passed on, so these bound what is held.
_STREAM_WINDOW = 256 * 1024
_CONNECTION_WINDOW = 2 * 1024 * 1024
_PREFACE, _FRAME_HEADER = 24, 9
_SMALL_PART = 16 * 1024
_FIRST_WINDOW = 65535
_MAX_UNSENT = 512 * 1024
_HEADER_TABLE = 4096
_KNOWN_SETTINGS = frozenset(SettingCodes)
_THREE_SIZE_UPDATES = re.compile(rb"(?:[\x20-\x3e]|\x3f[\x80-\xff]*[\x00-\x7f]){3}")


@dataclass
class Part:
    """A part is a piece of a stream's body, or its trailers, that waits to be sent on."""

    data: bytes = b""
    trailers: Fields = field(default_factory=list)
    ends: bool = False
    window: int = 0
    """It used this much of its sender's flow-control window."""
    acknowledge: Callable[[int], None] = lambda window: None
    framed: int = 0
    """This much of the data has gone already."""

    def on_sent(self) -> None:
        self.acknowledge(self.window)


class _Connection(h2.connection.H2Connection):
    """This is h2's state machine, changed so that a peer cannot make it grow or take long.

    Also, a GOAWAY does not end the open streams.
    """

    MAX_CLOSED_STREAMS = 10 * MAX_STREAMS

    def __init__(self, config: h2.config.H2Configuration) -> None:
        super().__init__(config)
        # The library's Huffman coder is quadratic, and takes a third of a second for 64Ki.
        plain = functools.partial(self.encoder.encode, huffman=False)
        self.encoder.encode = plain  # type: ignore[method-assign]

    def _receive_headers_frame(self, frame: Any) -> tuple[list[Any], list[h2.events.Event]]:
        """h2 would decode a block of 1Mi, with any number of updates to the table's size."""
        if len(frame.data) > MAX_HEAD or _THREE_SIZE_UPDATES.match(frame.data):
            raise h2.exceptions.DenialOfServiceError
        return super()._receive_headers_frame(frame)

    def _receive_settings_frame(self, frame: Any) -> tuple[list[Any], list[h2.events.Event]]:
        """h2 would keep every unknown setting, and as large a header table as the peer offers."""
        settings = {code: n for code, n in frame.settings.items() if code in _KNOWN_SETTINGS}
        if settings.get(SettingCodes.HEADER_TABLE_SIZE, 0) > _HEADER_TABLE:
            settings[SettingCodes.HEADER_TABLE_SIZE] = _HEADER_TABLE
        frame.settings = settings
        result = super()._receive_settings_frame(frame)
        # Of many changes, only the smallest and the last are to be announced (RFC 7541, 4.2).
        if len(sizes := self.encoder.table_size_changes) > 2:
            sizes[:] = min(sizes), sizes[-1]
        return result

    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[h2.events.Event]]:
        """h2 would close at once, where RFC 9113, 6.8 lets the streams under way finish."""
        event = h2.events.ConnectionTerminated()
        event.last_stream_id = frame.last_stream_id
        return [], [event]


class Http2Endpoint:
    """An endpoint is one HTTP/2 connection, with the data that waits to be sent on it.

    After each write it calls `count` with the number of bytes, and then `on_progress`.
    """

    def __init__(
        self,
        connection: Connection,
        count: Callable[[int], None],
        on_progress: Callable[[], None],
        *,
        is_origin: bool,
    ) -> None:
        self._unparsed = b""
        self._preface = 0 if is_origin else _PREFACE
        self._connection = connection
        self._count = count
        self._on_progress = on_progress
        self.h2 = _Connection(
            h2.config.H2Configuration(
                client_side=is_origin,
                header_encoding=None,
                normalize_inbound_headers=False,
                normalize_outbound_headers=False,
                validate_outbound_headers=False,
            )
        )
        self.h2.local_settings = h2.settings.Settings(
            client=is_origin,
            initial_values={
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.INITIAL_WINDOW_SIZE: _STREAM_WINDOW,
                SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
                SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEAD,
            },
        )
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(_CONNECTION_WINDOW - _FIRST_WINDOW)
        self._waiting: dict[int, deque[Part]] = {}
        self._unsent = bytearray()
        self._has_unsent = asyncio.Event()
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._all_sent = asyncio.Event()

    async def receive(self) -> list[h2.events.Event]:
        """Returns the events of one frame.

        Given more frames, h2 could close a stream before the caller has seen it open. A peer that
        does not read is not read either, so it cannot make answers pile up.
        """
        await self._has_room.wait()
        while len(self._unparsed) < (size := self._next_size()):
            if not (data := await self._connection.receive()):
                raise EOFError
            self._unparsed += data
        await self._connection.scheduler.enter()
        frame, self._unparsed, self._preface = self._unparsed[:size], self._unparsed[size:], 0
        return self.h2.receive_data(frame)

    def _next_size(self) -> int:
        if self._preface:
            return self._preface
        length = int.from_bytes(self._unparsed[:3])
        if length > self.h2.max_inbound_frame_size:
            raise h2.exceptions.FrameTooLargeError
        return _FRAME_HEADER + length

    async def room(self) -> None:
        """Waits until the buffer of unsent bytes has room."""
        await self._has_room.wait()

    def queue(self, stream: int, part: Part) -> None:
        waiting = self._waiting.setdefault(stream, deque())
        if waiting and not part.ends and len(waiting[-1].data) < _SMALL_PART:
            # Unmerged, one-byte frames would take 400 times their window in memory.
            waiting[-1].data += part.data
            waiting[-1].window += part.window
        else:
            waiting.append(part)

    def is_waiting(self, stream: int) -> bool:
        return stream in self._waiting

    def drop(self, stream: int) -> None:
        for part in self._waiting.pop(stream, ()):
            part.on_sent()

    def reset(self, stream: int, code: int) -> None:
        self.drop(stream)
        with self.unless_closed():
            self.h2.reset_stream(stream, code)

    @contextlib.contextmanager
    def unless_closed(self) -> Iterator[None]:
        """Passes over a frame for a stream or a connection that has been closed meanwhile."""
        was_closed = self._is_closed
        with contextlib.suppress(
            h2.exceptions.ProtocolError if was_closed else h2.exceptions.NoSuchStreamError
        ):
            yield

    @property
    def _is_closed(self) -> bool:
        return self.h2.state_machine.state is h2.connection.ConnectionState.CLOSED

    def pump(self) -> None:
        """Frames as much as the peer's windows and our buffer have room for."""
        for stream, parts in list(self._waiting.items()):
            try:
                if self._is_closed:
                    raise h2.exceptions.NoSuchStreamError(stream)
                while parts and self._frame(stream, parts[0]):
                    parts.popleft().on_sent()
            except h2.exceptions.NoSuchStreamError:
                self.drop(stream)
            if not parts:
                self._waiting.pop(stream, None)
        self._collect()

    async def write_forever(self) -> None:
        while await self._has_unsent.wait():
            self._has_unsent.clear()
            data, self._unsent = bytes(self._unsent), bytearray()
            await self._connection.send(data)
            self._count(len(data))
            self._has_room.set()
            if not self._unsent:
                self._all_sent.set()
            self._on_progress()

    async def all_sent(self) -> None:
        self._collect()
        await self._all_sent.wait()

    def _frame(self, stream: int, part: Part) -> bool:
        """Frames as much of the part as there is room for, and returns whether that was all."""
        while part.framed < len(part.data):
            size = min(self.h2.local_flow_control_window(stream), self.h2.max_outbound_frame_size)
            if size <= 0 or len(self._unsent) >= _MAX_UNSENT // 2:
                return False
            self.h2.send_data(stream, piece := part.data[part.framed : part.framed + size])
            part.framed += len(piece)
            self._collect()
        if part.trailers:
            self.h2.send_headers(stream, part.trailers, end_stream=True)
        elif part.ends:
            self.h2.end_stream(stream)
        return True

    def _collect(self) -> None:
        self._unsent += self.h2.data_to_send()
        if self._unsent:
            self._has_unsent.set()
            self._all_sent.clear()
        if len(self._unsent) >= _MAX_UNSENT:
            self._has_room.clear()
