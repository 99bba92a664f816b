"""Gives a running harness its files, and what its adapter has to say to it."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator

from nodeagent.model.errors import NotFoundError
from nodeagent.model.units import MI, Size
from nodeagent.supervisor.sandbox.files.operations import FileOperations
from nodeagent.supervisor.sandbox.files.writing import Source
from nodeagent.supervisor.sandbox.sandbox import Sandbox
from nodeagent.supervisor.sessions.turn_files import TooLargeError

MAX_UNREAD = Size(32 * MI)


class HarnessInput:
    """This holds the bytes that are on their way to a harness's standard input."""

    def __init__(self) -> None:
        self._unread: deque[bytes] = deque()
        self._size = 0
        self._has_ended = False
        self._has_news = asyncio.Event()

    def put(self, data: bytes, *, ends: bool = False) -> None:
        """Raises if a harness keeps asking and does not read the answers."""
        if self._size > MAX_UNREAD and data:
            raise TooLargeError(f"it has left over the limit of {MAX_UNREAD} of its input unread")
        self._unread += [data] if data else []
        self._size += len(data)
        self._has_ended |= ends
        self._has_news.set()

    async def pieces(self) -> AsyncIterator[bytes]:
        while self._unread or not self._has_ended:
            if self._unread:
                self._size -= len(self._unread[0])
                yield self._unread.popleft()
            else:
                self._has_news.clear()
                await self._has_news.wait()


async def write_files(sandbox: Sandbox, files: dict[str, bytes], actor: str) -> None:
    """Writes as the sandbox's own user and from inside it, so no link can lead out of it."""

    def write() -> None:
        operations = FileOperations(session)
        for path, content in files.items():
            with contextlib.suppress(NotFoundError):  # Whatever an earlier turn left there goes.
                operations.remove(path, recursive=True)
            operations.write(path, Source([None, content].pop), None)

    async with sandbox.file_session(actor, file="write", path=next(iter(files))) as session:
        await session.run(write)
