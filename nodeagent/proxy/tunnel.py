"""A tunnel carries bytes both ways between two connections, without parsing them."""

import asyncio
import contextlib
import fcntl
import functools
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass

from nodeagent.linux import aio
from nodeagent.proxy.credentials.masking import Masker
from nodeagent.proxy.traffic import HostCounter
from nodeagent.proxy.transport.connection import Connection

_CHUNK = 256 * 1024

Count = Callable[[int], None]


async def tunnel(client: Connection, origin: Connection, traffic: HostCounter) -> None:
    """Splices two plain sockets together until both directions have ended.

    The bytes never leave the kernel. A half-close is passed on, and so is a failure.
    """
    try:
        await _Splicing(client, origin, traffic).run()
    except OSError:
        client.abort()
        origin.abort()


async def masked_tunnel(
    client: Connection, origin: Connection, traffic: HostCounter, masker: Masker, hold: float
) -> None:
    """Does as `tunnel` does on any connections, and masks secrets in what the origin sends.

    A WebSocket message may really end as a secret begins, with nothing after it to show that. So
    the bytes that the masker holds back are released after `hold` seconds.
    """
    up = client.scheduler.spawn(_copy(client, origin, traffic.count_sent, Masker(()), hold))
    down = client.scheduler.spawn(_copy(origin, client, traffic.count_received, masker, hold))
    try:
        await asyncio.gather(up, down)
    except OSError:
        client.abort()
        origin.abort()
    finally:
        await aio.cancel(up, down)


async def _copy(
    source: Connection, sink: Connection, count: Count, masker: Masker, hold: float
) -> None:
    while True:
        try:
            async with asyncio.timeout(hold if masker.is_holding else None) as deadline:
                data = await source.receive()
        except TimeoutError:
            if not deadline.expired():
                raise
            await sink.send(masker.flush())
            continue
        count(len(data))
        await sink.send(masker.feed(data) if data else masker.flush())
        if not data:
            return await sink.end_sending(cleanly=source.ended_cleanly)


@dataclass(eq=False)
class _Direction:
    """This is the state of one direction of a spliced tunnel."""

    source: socket.socket
    sink: socket.socket
    count: Count
    unsent: bytes
    is_blocked: bool = False


class _Splicing:
    """This runs a spliced tunnel by callbacks, as waking a task costs as much as moving 64Ki."""

    def __init__(self, client: Connection, origin: Connection, traffic: HostCounter) -> None:
        self._loop, self._scheduler = asyncio.get_running_loop(), client.scheduler
        self._over = self._loop.create_future()
        self._open = [
            _Direction(client.socket, origin.socket, traffic.count_sent, client.take_unread()),
            _Direction(origin.socket, client.socket, traffic.count_received, origin.take_unread()),
        ]

    async def run(self) -> None:
        try:
            for direction in self._open:
                if direction.unsent:
                    direction.count(len(direction.unsent))
                self._send(direction)
            await self._over
        finally:
            for direction in self._open:
                self._scheduler.pause(direction.source.fileno())
                self._loop.remove_writer(direction.sink.fileno())

    def _pass_on(self, direction: _Direction) -> None:
        try:
            size, direction.unsent = _splice_once(
                direction.source.fileno(), direction.sink.fileno()
            )
        except BlockingIOError:
            return
        except OSError as error:
            self._end(error)
            return
        if size:
            direction.count(size)
        if direction.unsent:
            self._send(direction)
        elif not size:
            self._scheduler.forget(direction.source.fileno())
            self._open.remove(direction)
            if not self._open:
                self._end(None)  # To close the sockets passes this end on.
                return
            with contextlib.suppress(OSError):
                direction.sink.shutdown(socket.SHUT_WR)

    def _send(self, direction: _Direction) -> None:
        """The source is read again only once the sink has taken all."""
        source, sink = direction.source.fileno(), direction.sink.fileno()
        try:
            if direction.unsent:
                with contextlib.suppress(BlockingIOError):
                    direction.unsent = direction.unsent[direction.sink.send(direction.unsent) :]
            if direction.is_blocked:
                self._loop.remove_writer(sink)
            direction.is_blocked = bool(direction.unsent)
            if direction.is_blocked:
                self._scheduler.pause(source)
                self._loop.add_writer(sink, self._send, direction)
            else:
                self._scheduler.watch(source, functools.partial(self._pass_on, direction))
        except OSError as error:
            self._end(error)

    def _end(self, error: OSError | None) -> None:
        if self._over.done():
            return
        if error:
            self._over.set_exception(error)
        else:
            self._over.set_result(None)


@functools.cache
def _shared_pipe() -> tuple[int, int]:
    """Returns the pipe that all tunnels use. Each empties it before the event loop goes on."""
    ends = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with contextlib.suppress(PermissionError):
        fcntl.fcntl(ends[1], fcntl.F_SETPIPE_SZ, _CHUNK)
    return ends


def _splice_once(source: int, sink: int) -> tuple[int, bytes]:
    """Returns how many bytes were read, and those of them that the sink had no room for."""
    pipe_out, pipe_in = _shared_pipe()
    size = left = os.splice(source, pipe_in, _CHUNK, flags=os.SPLICE_F_NONBLOCK)
    try:
        while left:
            left -= os.splice(pipe_out, sink, left, flags=os.SPLICE_F_NONBLOCK)
    except BlockingIOError:
        pass
    finally:
        unsent = os.read(pipe_out, left) if left else b""
    return size, unsent
