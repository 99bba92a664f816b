"""This module holds whole request bodies, for those who must read one before its head is sent."""

import abc
import asyncio

MAX_BODY = 32 * 1024 * 1024
MAX_HELD = 2 * MAX_BODY
"""All of one sandbox's held bodies together take at most this many bytes."""


class BodyTooLargeError(Exception):
    """A body is longer than `MAX_BODY`."""


class NoRoomError(Exception):
    """A sandbox's held bodies have reached `MAX_HELD`, and this one cannot wait."""


class BodyAllowance:
    """An allowance bounds the memory that one sandbox's held bodies take."""

    def __init__(self) -> None:
        self._free = MAX_HELD
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    async def wait_for(self, size: int) -> None:
        async with self._queue:
            while self._free < size:
                self._freed.clear()
                await self._freed.wait()
            self._free -= size

    def take(self, size: int) -> None:
        if self._free < size:
            raise NoRoomError
        self._free -= size

    def give_back(self, size: int) -> None:
        self._free += size
        self._freed.set()


class RequestBody(abc.ABC):
    """This is one request's body. It is streamed, unless someone calls `read`."""

    def __init__(self, allowance: BodyAllowance, *, is_empty: bool) -> None:
        self.is_empty = is_empty
        self.data: bytearray | None = None
        """This is the whole body, from when it has been read until it has been sent on."""
        self.trailers: list[tuple[bytes, bytes]] = []
        self._allowance = allowance
        self._held = 0

    async def read(self) -> bytearray:
        """Returns the whole body, without HTTP's own framing. The relay still sends it on.

        It takes `Expect` out of the head, since the proxy has answered that. Let its errors pass:
        the inspection turns them into replies.
        """
        if self.data is None:
            self.data = await self._collect()
        return self.data

    @abc.abstractmethod
    def step_aside(self) -> None:
        """Lets the other requests of the client's connection go on while this one waits."""

    @abc.abstractmethod
    def is_abandoned(self) -> bool:
        """Whether the client has hung up since it sent the body."""

    def release(self) -> None:
        if self._held:
            self._allowance.give_back(self._held)
        self.data, self._held = None, 0

    @abc.abstractmethod
    async def _collect(self) -> bytearray: ...
