"""Bounds the gateway's connections. uvicorn alone would wait for ever on one that stalls."""

import asyncio
from typing import Any

import h11
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from nodeagent.gateway.config import Limits
from nodeagent.model.units import MI

_MOST_FRAGMENTS = 1024
_PIECE = 64 * 1024


def sending_in_pieces(application: ASGIApp) -> ASGIApp:
    """Makes a large response wait for its client, and so count as open until it has been read.

    uvicorn would buffer all of it and call it complete.
    """

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_pieces(message: Message) -> None:
            body = message.get("body", b"")
            if len(body) > _PIECE:
                for start in range(0, len(body), _PIECE):
                    await send({**message, "body": body[start : start + _PIECE], "more_body": True})
                message = {**message, "body": b""}
            await send(message)

        await application(scope, receive, send_pieces)

    return serve


class BoundedConnection(H11Protocol):
    """This connection ends if no request comes on it, or if its client stops reading."""

    def __init__(self, *arguments: Any, limits: Limits, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._limits = limits
        self._free_since = self.loop.time()
        self._unsent = 0
        self._discards_input = False
        self._next_check: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(_PIECE)
        self._check_later()
        if len(self.connections) > self._limits.connections:
            # So those who have no key cannot lock out those who do, by holding connections.
            ours = (each for each in self.connections if isinstance(each, BoundedConnection))
            oldest = min((each for each in ours if each._is_free), key=lambda c: c._free_since)
            self.connections.discard(oldest)
            oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._next_check:
            self._next_check.cancel()

    def data_received(self, data: bytes) -> None:
        if not self._discards_input:
            super().data_received(data)

    def send_400_response(self, msg: str) -> None:
        """uvicorn's own raises if an answer has begun, and asyncio then logs a traceback."""
        if not self._is_free:
            self.cycle.disconnected = True
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        else:
            self.transport.close()

    def on_response_complete(self) -> None:
        self._free_since = self.loop.time()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    @property
    def _is_free(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _check_later(self) -> None:
        self._next_check = self.loop.call_later(self._limits.stall, self._check)

    def _check(self) -> None:
        is_closing = self.transport.is_closing()
        if is_closing and self.scheme == "https":
            return None  # asyncio bounds the end of TLS, and may have taken the transport apart.
        if self.transport.get_protocol() is not self and not is_closing:
            return self._check_later()  # It is a WebSocket now, which pings its client.
        if self.flow.read_paused and not (self._is_free or self.cycle.more_body):
            # A pipelined request has stopped the reading, so the client could leave unseen.
            self._discards_input, self.cycle.keep_alive = True, False
            self.flow.resume_reading()
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        if self._unsent:
            has_stalled = self._unsent == before
        else:
            has_waited = self.loop.time() - self._free_since >= self._limits.stall
            has_stalled = is_closing or (self._is_free and has_waited)
        return self.transport.abort() if has_stalled else self._check_later()


class BoundedWebSocket(WebSocketsSansIOProtocol):
    """uvicorn bounds the size of a message, but neither its fragments nor the unread pongs."""

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if len(self.frames) > _MOST_FRAGMENTS:
            self.frames = [b"".join(self.frames)]
        # Messages wait for the buffer to drain, so only pongs can take it this far.
        if self.transport.get_write_buffer_size() > self.config.ws_max_size + MI:
            self.transport.abort()
