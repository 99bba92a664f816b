"""Follows the volume's free space."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume.space import Space, space_of

_POLL_SECONDS = 0.1


class SpaceWatch:
    """The watch polls the volume's free space for as long as anyone waits on it."""

    def __init__(self, storage: Storage, min_free: int | None) -> None:
        self._storage = storage
        self._min_free = min_free
        self.latest = self.measure()
        self.lost = 0
        """The sum of every fall in free space."""
        self.reclaim: Callable[[int], Awaitable[None]] | None = None
        """If set, this frees about that many bytes of what the node keeps only as a courtesy."""
        self._waiting: dict[asyncio.Event, Callable[[], bool]] = {}
        self._poller: asyncio.Task[None] | None = None

    def measure(self) -> Space:
        """Asks the filesystem, which may block. Any thread may call this."""
        return space_of(self._storage.layout.root, self._min_free)

    async def refresh(self) -> None:
        space = await self._storage.run_quick(self.measure)
        self.lost += max(self.latest.free - space.free, 0)
        self.latest = space

    async def make_room(self, size: int = 0) -> None:
        """Refreshes, and has `reclaim` free what is lacking for `size` bytes above the floor.

        It comes before anything is refused or stopped for lack of space.
        """
        await self.refresh()
        space = self.latest
        lacking = space.floor + size - space.free
        if self.reclaim and space.total and (lacking > 0 or space.margin < 1):
            await self.reclaim(max(lacking, 0) + space.leeway)
            await self.refresh()

    async def until(self, condition: Callable[[], bool]) -> None:
        """Returns once the condition holds after a poll."""
        self._waiting[met := asyncio.Event()] = condition
        if not self._poller or self._poller.done():
            self._poller = aio.spawn(self._poll())
        try:
            await met.wait()
        finally:
            del self._waiting[met]

    async def _poll(self) -> None:
        pause = _POLL_SECONDS
        while self._waiting:
            await asyncio.sleep(pause)
            lost_before = self.lost
            with contextlib.suppress(NodeagentError):
                await self.refresh()
            for met, condition in self._waiting.items():
                if condition():
                    met.set()
            # The sooner the floor would be reached at this rate, the sooner the next poll.
            rate, room = (self.lost - lost_before) / pause, self.latest.free - self.latest.floor
            pause = min(max(room / rate / 4, _POLL_SECONDS / 10) if rate else 1, _POLL_SECONDS)
