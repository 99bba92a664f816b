"""Bounds what the calls of one account may hold of the supervisor's memory."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from google.protobuf.message import Message

from nodeagent.model.errors import LimitError
from nodeagent.model.units import GI, MI, Size
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.api.callers import Context


class _Bounds(NamedTuple):
    """These bound an account's open calls, their requests, and its watchers of the same thing."""

    calls: int
    request_bytes: int
    watchers: int


_WITH_TEAMS = _Bounds(4096, 64 * MI, 64)
_WITHOUT_TEAMS = _Bounds(8192, GI, 1024)
"""With no teams, one caller may use the whole node."""
MAX_UNREAD_STREAMS = 128
_SMALL_REQUEST = 4096
"""A request like a `Stop` is let in whatever bytes the others hold."""
_STALLED_SECONDS = 1


class CallLimits:
    """This counts one account's open calls, their requests, and its streams that nobody reads."""

    def __init__(self) -> None:
        self._calls = self._request_bytes = 0
        self._watchers = Counter[str]()
        self._sending = asyncio.Semaphore(MAX_UNREAD_STREAMS)
        self._last_progress = 0.0

    @contextlib.contextmanager
    def call(self, size: int) -> Iterator[None]:
        most_calls, most_bytes, _ = _bounds()
        if self._calls >= most_calls:
            raise _at_limit(f"{most_calls:,} open calls")
        if size > _SMALL_REQUEST and self._request_bytes + size > most_bytes:
            raise _at_limit(f"{Size(most_bytes)} in the requests of its open calls")
        self._calls += 1
        self._request_bytes += size
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)
            self._calls -= 1
            self._request_bytes -= size

    @contextlib.contextmanager
    def watcher(self, sandbox_id: str) -> Iterator[None]:
        """Each watcher adds to the work of every event. An empty id stands for all sandboxes."""
        if self._watchers[sandbox_id] >= (most := _bounds().watchers):
            what = "this sandbox" if sandbox_id else "every sandbox"
            raise _at_limit(f"{most:,} calls that watch {what}")
        self._watchers[sandbox_id] += 1
        try:
            yield
        finally:
            self._watchers[sandbox_id] -= 1
            if not self._watchers[sandbox_id]:
                del self._watchers[sandbox_id]

    @contextlib.asynccontextmanager
    async def sending(self) -> AsyncIterator[bool]:
        """Runs a block that holds data for a reader, and tells it whether to hold only a little.

        That is so, on a node with no teams, once too many such blocks have stalled. A team is
        refused instead.
        """
        if await self._wait_to_send():
            self._last_progress = time.monotonic()
            try:
                yield False
            finally:
                self._sending.release()
        elif fair_share.is_metered():
            raise _at_limit(f"{MAX_UNREAD_STREAMS} streams with data that is not being read")
        else:
            yield True

    async def _wait_to_send(self) -> bool:
        if not self._sending.locked():
            return await self._sending.acquire()
        while (seconds := self._last_progress + _STALLED_SECONDS - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    return await self._sending.acquire()
        return False


current: ContextVar[CallLimits] = ContextVar("call_limits")
"""This holds the limits of the call that the current task serves."""


def _bounds() -> _Bounds:
    return _WITH_TEAMS if fair_share.is_metered() else _WITHOUT_TEAMS


def _at_limit(what: str) -> LimitError:
    return LimitError(f"this caller or its team is at the limit of {what}; end some, and retry")


class PacedStream:
    """This stands in for the context of a streaming call, and makes each write take its turn."""

    def __init__(self, context: Context, limits: CallLimits | None) -> None:
        """`limits` is None for a stream whose sandbox already bounds how many there can be."""
        self._context = context
        self._limits = limits
        self._is_sending = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    @contextlib.asynccontextmanager
    async def sending(self) -> AsyncIterator[bool]:
        """Takes the turn before the block, so that a stream which waits holds no data meanwhile."""
        await fair_share.turn()
        gate = self._limits.sending() if self._limits else contextlib.nullcontext(False)
        async with gate as is_crowded:
            self._is_sending = True
            try:
                yield is_crowded
            finally:
                self._is_sending = False

    async def write(self, message: Message) -> None:
        if self._limits and not self._is_sending:
            async with self.sending():
                return await self._context.write(message)
        await fair_share.turn()
        return await self._context.write(message)
