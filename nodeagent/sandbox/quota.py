"""Holds what a sandbox keeps on the volume to `limits.disk`, and the volume to its floor.

Few filesystems give a container quotas, so directories are measured. That is dear, so it is done
only when the volume as a whole has lost enough space for a bound to be in doubt.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError, NodeFullError
from nodeagent.model.units import Size, rounded_size
from nodeagent.sandbox.storage import Storage
from nodeagent.volume import agents
from nodeagent.volume.space import space_of

_LOOK_SECONDS = 0.1
_FIRST_PAUSE, _LONGEST_PAUSE = 2, 30
"""Seconds between measurements with no sign of growth, which others may hide by freeing space."""
_LEEWAY = 16
"""One part in this many of a bound is left to a sandbox that starts beyond it, to clean up with."""
_WORTH_NOTING = 256 * 1024


class SpaceWatch:
    """The volume's free space, looked at while anyone waits on it."""

    def __init__(self, storage: Storage, min_free: int | None) -> None:
        self._storage = storage
        self._min_free = min_free
        self.space = space_of(storage.layout.root, min_free)
        self.lost = 0
        """The sum of every fall in free space."""
        self._waiting: dict[asyncio.Event, Callable[[], bool]] = {}
        self._watcher: asyncio.Task[None] | None = None

    async def look(self) -> None:
        space = await self._storage.run(space_of, self._storage.layout.root, self._min_free)
        self.lost += max(self.space.free - space.free, 0)
        self.space = space

    async def until(self, condition: Callable[[], bool]) -> None:
        self._waiting[met := asyncio.Event()] = condition
        if not self._watcher or self._watcher.done():
            self._watcher = aio.spawn(self._watch())
        try:
            await met.wait()
        finally:
            del self._waiting[met]

    async def _watch(self) -> None:
        while self._waiting:
            await asyncio.sleep(_LOOK_SECONDS)
            with contextlib.suppress(NodeagentError):
                await self.look()
            for met, condition in self._waiting.items():
                if condition():
                    met.set()


class Quota:
    def __init__(
        self, storage: Storage, watch: SpaceWatch, directories: list[Path], limit: int
    ) -> None:
        self._storage = storage
        self._watch = watch
        self._directories = directories
        self._limit = limit
        self._uid: int | None = None
        self.size = 0
        """When it was last measured."""

    async def begin(self, uid: int | None) -> None:
        self._uid = uid
        sizes = self._storage.run(lambda: sum(map(agents.last_size, self._directories)))
        self.size, _ = await asyncio.gather(sizes, self._watch.look())
        over = self.size > self._limit
        self._allowed = self.size + self._limit // _LEEWAY if over else self._limit
        self._measured_at, self._lost_then = time.monotonic(), self._watch.lost
        self._began_at = self._measured_at
        self._growth_under_floor = 0
        self._best_margin = self._watch.space.margin

    async def until_passed(self) -> str:
        """Returns what was passed, in words."""
        while True:
            await self._watch.until(lambda: self._is_in_doubt() or self._is_stale())
            with contextlib.suppress(NodeFullError):
                if problem := await self._judge():
                    return problem

    async def finish(self, peak_memory: int, *, was_passed: bool) -> str:
        """Once the sandbox is dead. It waits for a measurement only if a bound is in doubt.

        What a sandbox writes passes through its page cache, so its memory is a second sign.
        """
        with contextlib.suppress(NodeagentError):
            await self._watch.look()
            if was_passed or self.size + peak_memory > self._limit or self._is_in_doubt():
                return await self._judge()
            if self._watch.lost - self._lost_then > _WORTH_NOTING:
                self._storage.meanwhile(self._measure())
        return ""

    def _is_stale(self) -> bool:
        pause = min(self._measured_at - self._began_at + _FIRST_PAUSE, _LONGEST_PAUSE)
        return time.monotonic() - self._measured_at > pause

    def _is_in_doubt(self) -> bool:
        lost, space = self._watch.lost - self._lost_then, self._watch.space
        near_floor = space.margin < 1 and self._growth_under_floor + lost > space.floor // _LEEWAY
        return self.size + lost > self._allowed or near_floor or self._is_running_out()

    def _is_running_out(self) -> bool:
        """No measurement sees a file that is open and deleted, so in the end every writer stops."""
        margin = self._watch.space.margin
        self._best_margin = max(self._best_margin, margin)
        return margin < min(1 / 4, self._best_margin - 2 / _LEEWAY)

    async def _measure(self) -> int:
        return sum([await self._storage.measure(each, self._uid) for each in self._directories])

    async def _judge(self) -> str:
        before, lost_before, self._lost_then = self.size, self._lost_then, self._watch.lost
        try:
            self.size = await self._measure()
        except NodeFullError:
            self._lost_then = lost_before
            raise
        except NodeagentError as error:
            return f"its disk limit cannot be checked: {error}"
        self._measured_at = time.monotonic()
        if self.size > self._allowed:
            return (
                f"its files on the volume take {rounded_size(self.size)}, which is over the disk "
                f"limit of {Size(self._limit)}"
            )
        self._allowed = min(self._allowed, max(self._limit, self.size + self._limit // _LEEWAY))
        space = self._watch.space
        grown = self._growth_under_floor + min(self.size - before, self._watch.lost - lost_before)
        self._growth_under_floor = max(grown, 0) if space.margin < 1 else 0
        if self._growth_under_floor > space.floor // _LEEWAY or self._is_running_out():
            return f"the volume is under its floor of {rounded_size(space.floor)} of free space"
        return ""
