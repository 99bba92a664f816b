"""A connected socket on the event loop, with no buffer of its own."""

import asyncio
import contextlib
import socket
import struct

from nodeagent.linux import aio

_CHUNK = 64 * 1024
_LINGER_SECONDS = 1


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            # Or a reply sent in two writes stalls for the peer's delayed acknowledgement.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket = sock

    async def receive(self) -> bytes:
        """Empty at the end. It always waits its turn, so that no busy peer starves the others."""
        while True:
            await aio.readable(self.socket.fileno())
            with contextlib.suppress(BlockingIOError):
                return self.socket.recv(_CHUNK)

    async def send(self, data: bytes) -> None:
        unsent = memoryview(data)
        while unsent:
            try:
                unsent = unsent[self.socket.send(unsent) :]
            except BlockingIOError:
                await aio.writable(self.socket.fileno())

    def is_quiet(self) -> bool:
        """Whether the peer has neither sent more nor hung up."""
        try:
            self.socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def end_sending(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    async def linger(self) -> None:
        """Lets the peer read our last words: a close with its data unread would reset them away."""
        self.end_sending()
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while await self.receive():
                    pass

    def reset_on_close(self) -> None:
        """So that the peer sees a failure, not an end."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def close(self) -> None:
        self.socket.close()
