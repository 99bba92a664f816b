"""This module shares the event loop fairly among sandboxes."""

import asyncio
import functools
import select
from collections.abc import Callable

_MOST_LAST_ROUNDS, _QUIET_ROUNDS = 100, 4


class FairScheduler:
    """Each sandbox has a scheduler, which lets one of its sockets be read in each loop iteration.

    So 256 busy connections delay a neighbour no more than one does. A socket stays registered
    between reads, since to add and remove it costs more than the read.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._lock = asyncio.Lock()
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callable[[], object] | None] = {}
        self._passes = 0
        self._loop.add_reader(self._epoll.fileno(), self._pass_one)

    def close(self) -> None:
        self._loop.remove_reader(self._epoll.fileno())
        self._epoll.close()
        self._callbacks.clear()

    async def enter(self) -> None:
        """Waits for a turn to work on bytes already read. One task passes in each iteration."""
        await self._lock.acquire()
        self._loop.call_soon(self._lock.release)

    async def drain(self) -> None:
        """Gives what is already queued its turns, so that a sandbox's last request is judged."""
        rounds_left, quiet_rounds = _MOST_LAST_ROUNDS, 0
        while rounds_left and quiet_rounds < _QUIET_ROUNDS and not self._epoll.closed:
            passes = self._passes
            await asyncio.sleep(0)
            rounds_left -= 1
            quiet_rounds = quiet_rounds + 1 if passes == self._passes else 0

    async def readable(self, *fds: int) -> int:
        """Waits until one of the descriptors is readable, and returns it."""
        ready: asyncio.Future[int] = self._loop.create_future()
        try:
            for fd in fds:
                self.watch(fd, functools.partial(_settle, ready, fd))
            return await ready
        finally:
            for fd in fds:
                self.pause(fd)

    def watch(self, fd: int, on_readable: Callable[[], object]) -> None:
        if fd not in self._callbacks:
            self._epoll.register(fd, select.EPOLLIN)
        self._callbacks[fd] = on_readable

    def pause(self, fd: int) -> None:
        if fd in self._callbacks:
            self._callbacks[fd] = None

    def forget(self, fd: int) -> None:
        """Unregisters a descriptor. This must be done before it is closed."""
        if fd in self._callbacks:
            del self._callbacks[fd]
            self._epoll.unregister(fd)

    def _pass_one(self) -> None:
        self._passes += 1
        for fd, _ in self._epoll.poll(0, 1):  # The kernel gives those that are ready in turn.
            if on_readable := self._callbacks[fd]:
                on_readable()
            else:
                self.forget(fd)


def _settle(ready: asyncio.Future[int], fd: int) -> None:
    if not ready.done():
        ready.set_result(fd)
