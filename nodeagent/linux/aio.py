"""Helps with tasks, descriptors and channels on an event loop."""

import asyncio
import errno
import os
import select
import socket
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from nodeagent.linux import channel

T = TypeVar("T")

_TIMER_ERROR_SECONDS = 0.002
_background: set[asyncio.Task[Any]] = set()
_reserved = ThreadPoolExecutor(32, "reserved")


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Starts a task and keeps it alive, since the loop itself holds only a weak reference."""
    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(_background.discard)
    return task


async def cancel(*tasks: asyncio.Task[Any]) -> None:
    """Cancels the tasks and waits for them to end, so that their descriptors can be closed."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def seen_through(work: Coroutine[Any, Any, T]) -> T:
    """Awaits the work. If the caller is cancelled, that takes effect once the work is over."""
    task = spawn(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.shield(asyncio.gather(task, return_exceptions=True))
        raise


async def next_tick(period: float) -> None:
    """Sleeps until the clock's next multiple of the period, so that polls wake the loop together.

    For a short poll, waking costs more than the work does.
    """
    # A timer may fire a little early, which must not lead to a second poll for the same tick.
    now = asyncio.get_running_loop().time()
    await asyncio.sleep(period - (now + _TIMER_ERROR_SECONDS) % period + _TIMER_ERROR_SECONDS)


async def in_reserved_thread(work: Callable[..., T], *args: Any) -> T:
    """Makes a blocking call that a halt may wait for. No caller's work gets these threads."""
    return await asyncio.get_running_loop().run_in_executor(_reserved, work, *args)


async def readable(fd: int) -> None:
    loop = asyncio.get_running_loop()
    await _ready(fd, loop.add_reader, loop.remove_reader)


async def writable(fd: int) -> None:
    loop = asyncio.get_running_loop()
    await _ready(fd, loop.add_writer, loop.remove_writer)


async def _ready(fd: int, watch: Callable[..., None], unwatch: Callable[[int], bool]) -> None:
    ready = asyncio.get_running_loop().create_future()
    watch(fd, lambda: None if ready.done() else ready.set_result(None))
    try:
        await ready
    finally:
        unwatch(fd)


async def connect(sock: socket.socket, address: str | tuple[str, int]) -> None:
    """Connects the socket to an IP address or a path. A host name would block on its lookup."""
    sock.setblocking(False)
    if (failure := sock.connect_ex(address)) == errno.EINPROGRESS:
        (poll := select.poll()).register(sock, select.POLLOUT)
        if not poll.poll(0):  # On this host it is made at once.
            await writable(sock.fileno())
        failure = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    if failure:
        raise OSError(failure, os.strerror(failure))


class Channel(Generic[T]):
    """This is one end of a `channel` on an event loop. Any task may send, and one may receive."""

    def __init__(self, sock: socket.socket, receiver: channel.Receiver[T]) -> None:
        sock.setblocking(False)
        self._socket = sock
        self._receiver = receiver
        self._sending = asyncio.Lock()

    async def send(self, message: object, fds: Sequence[int] = ()) -> None:
        async with self._sending:
            while True:
                try:
                    return channel.send(self._socket, message, fds)
                except BlockingIOError:
                    await writable(self._socket.fileno())

    async def receive(self) -> tuple[T, list[int]]:
        while True:
            await readable(self._socket.fileno())
            try:
                return self._receiver.receive(self._socket)
            except BlockingIOError:
                continue

    def hang_up(self) -> None:
        """Shuts the socket down, so that both ends read the end of the stream."""
        self._socket.shutdown(socket.SHUT_RDWR)

    async def close(self) -> None:
        self.hang_up()
        async with self._sending:
            self._socket.close()
