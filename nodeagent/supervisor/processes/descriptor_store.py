"""The supervisor's end of the descriptor store, which is the launcher's parent process.

A sandbox's listeners and filesystems must stay open for as long as it lives, but the supervisor
seldom uses them. With those in the store, it has room for far more sandboxes under its own limit.
"""

import asyncio
import contextlib
import errno
import os
import socket
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterator

from nodeagent.ipc.descriptor_store import Close, Keep, Lend, Stored, StoreRequest
from nodeagent.linux import aio, channel
from nodeagent.supervisor.processes.listening import listen

STORE_AFTER_SECONDS = 0.5
"""A sandbox that ends sooner is spared the work."""
_CLOSING_AT_ONCE = 24
"""Each sandbox that is being closed takes a few of the supervisor's descriptors for a moment."""

_ANSWERS = channel.Receiver[Stored](Stored)

_Answer = tuple[list[int], list[int]]
"""These are the numbers in an answer, and the descriptors that came with it."""


class DescriptorStore:
    """This sends requests to the store. One that fails is answered with nothing."""

    def __init__(self, sock: socket.socket, pid: int) -> None:
        """The store is the supervisor's child, so `pid` is its own until the node has closed."""
        self.pid = pid
        self.closing = asyncio.Semaphore(_CLOSING_AT_ONCE)
        self._channel = aio.Channel(sock, _ANSWERS)
        self._awaited: deque[asyncio.Future[_Answer]] = deque()
        self._reader = aio.spawn(self._read_answers(sock))

    def hang_up(self) -> None:
        self._channel.hang_up()

    async def ask(self, request: StoreRequest, fds: list[int]) -> _Answer:
        try:
            await self._channel.send(request, fds)
        except OSError:
            return [], []
        if self._reader.done():
            return [], []
        answer: asyncio.Future[_Answer] = asyncio.get_running_loop().create_future()
        self._awaited.append(answer)
        try:
            return await answer
        except asyncio.CancelledError:
            if not answer.cancelled():
                channel.close_all(answer.result()[1])
            raise

    async def _read_answers(self, sock: socket.socket) -> None:
        await listen(sock, _ANSWERS, self._answer)
        while self._awaited:
            self._answer(None, [])

    def _answer(self, stored: Stored | None, fds: list[int]) -> None:
        if (answer := self._awaited.popleft()).cancelled():
            channel.close_all(fds)
        else:
            answer.set_result((stored.numbers if stored else [], fds))


class HeldDescriptors:
    """These are one sandbox's descriptors. They begin in the supervisor, and may go to the store.

    If the store is full they stay where they are, and so count against the supervisor's limit.
    """

    def __init__(self, store: DescriptorStore, fds: list[int]) -> None:
        self._store = store
        self._numbers = fds
        self._is_stored = False
        self._timer: asyncio.TimerHandle | None = None
        self._in_use = asyncio.Lock()
        self._moving = threading.Lock()
        """No number changes its meaning while a thread has this."""

    def own(self, part: slice) -> list[int]:
        """Returns the supervisor's own descriptors, which it has only until `store_soon`."""
        assert not self._timer
        return self._numbers[part]

    def store_soon(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(
            STORE_AFTER_SECONDS, lambda: aio.spawn(self._move_to_store())
        )

    @contextlib.contextmanager
    def path(self, index: int) -> Iterator[str]:
        """Gives a path to a descriptor's file, for one quick call. Any thread may call this."""
        with self._moving:
            if not self._numbers:
                raise OSError(errno.EBADF, os.strerror(errno.EBADF))
            yield _path(self._store.pid if self._is_stored else "self", self._numbers[index])

    @contextlib.asynccontextmanager
    async def borrowed(self, part: slice) -> AsyncIterator[list[int]]:
        """Gives descriptors for the length of the block. It gives none if they cannot be had."""
        async with self._in_use:
            if not self._is_stored:
                yield self._numbers[part]
                return
            _, copies = await self._store.ask(Lend(self._numbers[part]), [])
            try:
                yield copies
            finally:
                channel.close_all(copies)

    async def close(self) -> None:
        """The last close can take long, as it frees a filesystem. So a thread of ours makes it."""
        if self._timer:
            self._timer.cancel()
        async with self._in_use:
            with self._moving:
                numbers, self._numbers = self._numbers, []
            if not self._is_stored:
                await aio.in_reserved_thread(channel.close_all, numbers)
                return
            async with self._store.closing:
                _, copies = await self._store.ask(Lend(numbers), [])
                await self._store.ask(Close(numbers), [])
                await aio.in_reserved_thread(channel.close_all, copies)

    async def _move_to_store(self) -> None:
        async with self._in_use:
            numbers, _ = await self._store.ask(Keep(), own := self._numbers)
            if numbers and _leads_to(_path(self._store.pid, numbers[0]), own[0]):
                with self._moving:
                    self._numbers, self._is_stored = numbers, True
                channel.close_all(own)
            elif numbers:
                await self._store.ask(Close(numbers), [])


def _path(process: int | str, number: int) -> str:
    return f"/proc/{process}/fd/{number}"


def _leads_to(path: str, fd: int) -> bool:
    """A security module may hide another process's descriptors, or /proc number it otherwise."""
    try:
        return os.path.samestat(os.stat(path), os.fstat(fd))
    except OSError:
        return False
