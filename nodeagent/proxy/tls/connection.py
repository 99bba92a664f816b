"""This module runs TLS on top of a connection."""

import asyncio
import contextlib
import functools
import ssl

from nodeagent.linux import aio
from nodeagent.proxy.transport.connection import CHUNK, Connection

HTTP1, HTTP2 = "http/1.1", "h2"

_RECORD = 16 * 1024
_MAX_UNSENT = 256 * 1024
_SCRATCH = memoryview(bytearray(CHUNK))
"""All connections share this buffer, which is never in use across an `await`."""


@functools.cache
def client_context(roots: bytes, protocol: str) -> ssl.SSLContext:
    """Returns a context for origins, which always verifies the certificate and the name."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.hostname_checks_common_name = False
    context.options |= ssl.OP_NO_RENEGOTIATION
    if roots:
        context.load_verify_locations(cadata=roots)
    context.set_alpn_protocols([protocol])
    return context


class TlsConnection(Connection):
    """This takes over a plain connection's socket. One task may receive while another sends."""

    def __init__(self, plain: Connection, context: ssl.SSLContext, host: str | None = None) -> None:
        """With a `host` the proxy is the client, and without one it is the server."""
        super().__init__(plain.socket, plain.scheduler)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._incoming.write(plain.take_unread())
        self._tls = context.wrap_bio(self._incoming, self._outgoing, host is None, host)
        self._sending = asyncio.Lock()
        self._unsent: bytes | memoryview = b""
        """These records go out before any that `_outgoing` holds."""

    @property
    def protocol(self) -> str | None:
        return self._tls.selected_alpn_protocol()

    async def handshake(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                await self._flush()
                await self.scheduler.readable(self.socket.fileno())
                with contextlib.suppress(BlockingIOError):
                    self._take_in()
            except ssl.SSLError:
                with contextlib.suppress(OSError):  # A failure here would hide the cause.
                    await self._flush()  # This sends the alert.
                raise
        await self._flush()
        self.unread = self._decrypt()

    async def send(self, data: bytes) -> None:
        if data:
            self._tls.write(data)
            if not self._flush_now():
                await self._flush()

    async def end_sending(self, *, cleanly: bool = True) -> None:
        with contextlib.suppress(OSError):
            if cleanly:
                with contextlib.suppress(ssl.SSLWantReadError):  # The peer need not answer yet.
                    self._tls.unwrap()
                await self._flush()
        await super().end_sending()

    def _read_now(self) -> bytes:
        if not self._ended:
            self._take_in()
        data = self._decrypt()
        if not data and not self._ended:
            raise BlockingIOError
        return data

    def _take_in(self) -> None:
        if self._outgoing.pending > _MAX_UNSENT:
            raise ConnectionAbortedError("the peer asks for answers that it does not read")
        if size := self.socket.recv_into(_SCRATCH, CHUNK):
            self._incoming.write(_SCRATCH[:size])
        elif self._tls.version():
            # OpenSSL is not told of the end: it would then refuse to send, and break a half-close.
            self._ended, self.ended_cleanly = True, False
        else:
            raise ConnectionResetError(0, "it hung up during the handshake")

    def _decrypt(self) -> bytes:
        pieces = []
        try:
            while not self._ended and (self._incoming.pending or self._tls.pending()):
                pieces.append(piece := self._tls.read(_RECORD))
                self._ended = not piece
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self._ended = True
        return b"".join(pieces)

    def _flush_now(self) -> bool:
        """Sends what the socket has room for, and returns whether that was all."""
        while self._unsent or self._outgoing.pending:
            self._unsent = self._send_now(self._unsent or self._outgoing.read())
            if self._unsent:
                return False
        return True

    async def _flush(self) -> None:
        async with self._sending:  # Only one task can wait for a socket to be writable.
            while not self._flush_now():
                await aio.writable(self.socket.fileno())
