"""Gives a running harness its files, and what its adapter has to say to it."""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from nodeagent.model.errors import LimitError, NotFoundError, SandboxStateError, quoted
from nodeagent.model.status import State
from nodeagent.model.units import MI, Size
from nodeagent.supervisor.sandbox.files.operations import FileOperations
from nodeagent.supervisor.sandbox.files.writing import Source
from nodeagent.supervisor.sandbox.sandbox import Sandbox
from nodeagent.supervisor.sessions.bounds import TooLargeError

T = TypeVar("T")

MAX_UNREAD = Size(32 * MI)
_RETRY_SECONDS = 0.5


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


class SandboxFiles:
    """These calls are made inside the sandbox and as its user, so no link can lead out of it."""

    def __init__(self, sandbox: Sandbox, actor: str) -> None:
        self._sandbox = sandbox
        self._actor = actor

    async def read(self, path: str) -> bytes:
        def read(operations: FileOperations) -> bytes:
            data, is_all = next(operations.read(path))
            if not is_all:
                raise LimitError(f"{quoted(path)} is too large for a file of settings")
            return data

        return await self._run(read, file="read", path=path)

    async def write(self, files: dict[str, bytes]) -> None:
        def write(operations: FileOperations) -> None:
            for path, content in files.items():
                with contextlib.suppress(NotFoundError):  # What an earlier turn left there goes.
                    operations.remove(path, recursive=True)
                operations.write(path, Source([None, content].pop), None)

        if files:
            await self._run(write, file="write", path=next(iter(files)))

    async def _run(self, work: Callable[[FileOperations], T], *, file: str, path: str) -> T:
        """Waits while the sandbox is paused. The pause before a second try lets its exit show."""
        sandbox, has_failed = self._sandbox, False
        while True:
            try:
                async with sandbox.file_session(self._actor, file=file, path=path) as session:
                    return await session.run(functools.partial(work, FileOperations(session)))
            except SandboxStateError:
                if has_failed and sandbox.summary.state is not State.PAUSED:
                    raise
            has_failed = sandbox.summary.state is not State.PAUSED
            await asyncio.sleep(_RETRY_SECONDS)
