"""The events on their way to the caller that owns a command."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

import msgspec

from nodeagent.ipc.proxy import MAX_VERDICTS
from nodeagent.model.status import Cause, Output, Stream, Verdict

_MAX_BYTES = 256 * 1024
_EVENT_OVERHEAD = 256


class EventQueue:
    """The queue holds a command's output and verdicts until its caller reads them.

    It loses no output: while it is full, the command waits.
    """

    def __init__(self) -> None:
        self._events: deque[Output | Verdict] = deque()
        self._bytes = 0
        self._offset = 0
        self._seen: set[Verdict] = set()
        self.closed = False
        self._has_news = asyncio.Event()
        self._has_room = asyncio.Event()
        self._has_room.set()

    async def room(self) -> None:
        await self._has_room.wait()

    def write(self, stream: Stream, data: bytes) -> None:
        self._put(Output(stream, data, self._offset))
        self._offset += len(data)

    def add_verdict(self, verdict: Verdict) -> None:
        same = msgspec.structs.replace(verdict, count=1)
        most = (3 if verdict.cause is Cause.BUDGET else 2) * MAX_VERDICTS
        if same not in self._seen and len(self._seen) < most:
            self._seen.add(same)
            self._put(same)

    def close(self) -> None:
        """Takes no more. What it already holds can still be read."""
        self.closed = True
        self._has_news.set()
        self._has_room.set()

    async def __aiter__(self) -> AsyncIterator[Output | Verdict]:
        while self._events or not self.closed:
            if not self._events:
                self._has_news.clear()
                await self._has_news.wait()
                continue
            event = self._events.popleft()
            self._bytes -= _weight(event)
            if self._bytes < _MAX_BYTES:
                self._has_room.set()
            yield event

    def _put(self, event: Output | Verdict) -> None:
        if not self.closed:
            self._events.append(event)
            self._bytes += _weight(event)
            self._has_news.set()
            if self._bytes >= _MAX_BYTES:
                self._has_room.clear()


def _weight(event: Output | Verdict) -> int:
    return _EVENT_OVERHEAD + len(event.data) if isinstance(event, Output) else 0
