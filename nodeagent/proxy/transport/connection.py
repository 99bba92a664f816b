"""This module wraps a connected socket for the event loop."""

import contextlib
import select
import socket
import struct

from nodeagent.linux import aio
from nodeagent.proxy.transport.deadlines import NEVER
from nodeagent.proxy.transport.scheduler import FairScheduler

CHUNK = 128 * 1024
_MAX_UNSENT = 128 * 1024


def tune(tcp: socket.socket) -> None:
    # Otherwise a reply sent in two writes waits for the peer's delayed acknowledgement.
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def cap_buffers(tcp: socket.socket, received: int) -> None:
    """Stops the kernel from growing them. They are the proxy's memory, and can reach megabytes.

    Small buffers cost CPU in a bulk transfer, so a sandbox's first sockets are left without this.
    """
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT)
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, received)


def is_ready(sock: socket.socket, event: int) -> bool:
    """Asks without waiting. That is cheaper than the exception of a call that would block."""
    (poll := select.poll()).register(sock, event)
    return bool(poll.poll(0))


class Connection:
    """A connection is a non-blocking socket whose reads take turns through a scheduler."""

    def __init__(self, sock: socket.socket, scheduler: FairScheduler) -> None:
        """The socket must already be non-blocking."""
        self.socket = sock
        self.scheduler = scheduler
        self.unread = b""
        """These bytes have been read from the socket, and `receive` returns them next."""
        self.ended_cleanly = True
        """This becomes False if TLS ends without its close_notify alert."""
        self._ended = False
        """TLS sets this once it has read the end, which the socket need not show again."""
        self._aborted = False

    async def receive(self, deadline: float = NEVER) -> bytes:
        """Returns the next bytes, or none at the end. It waits for its turn at the scheduler."""
        while not (self.unread or self._ended):
            await self.scheduler.readable(self.socket.fileno(), deadline=deadline)
            try:
                return self._read_now()
            except BlockingIOError:
                continue
        data, self.unread = self.unread, b""
        return data

    async def read_ahead(self, deadline: float = NEVER) -> None:
        """Waits for more bytes and adds them to `unread`. Raises EOFError at the end."""
        so_far, self.unread = self.unread, b""
        try:
            if not (more := await self.receive(deadline)):
                raise EOFError
            so_far += more
        finally:
            self.unread = so_far

    def put_back(self, data: bytes) -> None:
        """Makes `data` the next bytes to be received."""
        self.unread = data + self.unread

    def take_unread(self) -> bytes:
        """Hands the buffered bytes to a caller that takes the socket over."""
        data, self.unread = self.unread, b""
        return data

    async def receive_exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await self.receive()):
                raise EOFError
            data += more
        self.unread = data[size:] + self.unread
        return data[:size]

    async def send(self, data: bytes) -> None:
        unsent = self._send_now(data) if data else b""
        while unsent:
            await aio.writable(self.socket.fileno())
            unsent = self._send_now(unsent)

    async def is_readable_before(self, other: "Connection") -> bool:
        """Waits until either peer has sent something or hung up, and says if it was this one."""
        own = self.socket.fileno()
        return await self.scheduler.readable(own, other.socket.fileno()) == own

    def is_quiet(self) -> bool:
        """Whether the peer has neither sent more nor hung up."""
        if not (self.unread or self._ended or is_ready(self.socket, select.POLLIN)):
            return True
        # With TLS, the first read may find only session tickets, and the end behind them.
        return not (self.read_ready() or self.read_ready())

    def read_ready(self) -> bool:
        """Reads into `unread` without waiting. Returns whether there are bytes, or an end."""
        try:
            self.unread = self.unread or self._read_now()
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    async def end_sending(self, *, cleanly: bool = True) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    async def linger(self, seconds: float) -> None:
        """Waits for the peer to close. To close with its data unread would reset our last reply."""
        if self._aborted:
            return
        with contextlib.suppress(OSError):
            await self.end_sending()
            deadline = self.scheduler.after(seconds)
            while await self.receive(deadline):
                pass

    def abort(self) -> None:
        """Makes `close` a reset, so that the peer sees a failure and not an end."""
        self._aborted = True
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def close(self) -> None:
        self.scheduler.forget(self.socket.fileno())
        self.socket.close()

    def _read_now(self) -> bytes:
        return self.socket.recv(CHUNK)

    def _send_now(self, data: bytes | memoryview) -> bytes | memoryview:
        """Returns what the socket had no room for."""
        try:
            sent = self.socket.send(data)
        except BlockingIOError:
            return data
        return memoryview(data)[sent:] if sent < len(data) else b""
