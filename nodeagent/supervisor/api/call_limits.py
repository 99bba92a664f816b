"""Bounds what the calls of one account may hold of the supervisor's memory."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from typing import Any

from google.protobuf.message import Message

from nodeagent.model.errors import LimitError
from nodeagent.model.units import GI, MI, Size
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.api.callers import Context

_WITH_TEAMS, _WITHOUT_TEAMS = (4096, 64 * MI), (8192, GI)
"""These bound open calls and their requests. With no teams, one caller may use the whole node."""
MAX_UNREAD_STREAMS = 128
MAX_WATCHERS = 64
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
        most_calls, most_bytes = _WITH_TEAMS if fair_share.is_metered() else _WITHOUT_TEAMS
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
        if self._watchers[sandbox_id] >= MAX_WATCHERS:
            what = "this sandbox" if sandbox_id else "every sandbox"
            raise _at_limit(f"{MAX_WATCHERS} calls that watch {what}")
        self._watchers[sandbox_id] += 1
        try:
            yield
        finally:
            self._watchers[sandbox_id] -= 1
            if not self._watchers[sandbox_id]:
                del self._watchers[sandbox_id]

    @contextlib.asynccontextmanager
    async def sending(self) -> AsyncIterator[None]:
        """Runs a block that holds data for a reader. It raises if too many such blocks stall."""
        if not self._sending.locked():
            await self._sending.acquire()
        else:
            await self._wait_to_send()
        self._last_progress = time.monotonic()
        try:
            yield
        finally:
            self._sending.release()

    async def _wait_to_send(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_STALLED_SECONDS):
                    await self._sending.acquire()
                    return
            if time.monotonic() - self._last_progress >= _STALLED_SECONDS:
                raise _at_limit(f"{MAX_UNREAD_STREAMS} streams with data that is not being read")


current: ContextVar[CallLimits] = ContextVar("call_limits")
"""This holds the limits of the call that the current task serves."""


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
    async def sending(self) -> AsyncIterator[None]:
        """Takes the turn before the block, so that a stream which waits holds no data meanwhile."""
        await fair_share.turn()
        async with self._limits.sending() if self._limits else contextlib.nullcontext():
            self._is_sending = True
            try:
                yield
            finally:
                self._is_sending = False

    async def write(self, message: Message) -> None:
        if self._limits and not self._is_sending:
            async with self.sending():
                return await self._context.write(message)
        await fair_share.turn()
        return await self._context.write(message)
