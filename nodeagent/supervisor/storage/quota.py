"""Holds what a sandbox keeps on the volume to `limits.disk`, and the volume to its floor.

Few filesystems give a container quotas, so directories are measured. That is dear, so it is done
only when the volume as a whole has lost enough space for a bound to be in doubt.
"""

import asyncio
import contextlib
import functools
import random
import time
from collections.abc import Callable
from pathlib import Path

from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError, NodeFullError
from nodeagent.model.units import Size, rounded_size
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import agents
from nodeagent.supervisor.volume.space import space_of

_LOOK_SECONDS = 0.1
_FIRST_PAUSE, _LONGEST_PAUSE = 2, 30
"""Seconds between measurements with no sign of growth, which others may hide by freeing space."""
_LEEWAY = 16
"""One part in this many of a bound is left to a sandbox that starts beyond it, to clean up with."""
_SECONDS_FOR_THE_OTHERS = 1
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
        space = await self._storage.glance(space_of, self._storage.layout.root, self._min_free)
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
        pause = _LOOK_SECONDS
        while self._waiting:
            await asyncio.sleep(pause)
            lost_before = self.lost
            with contextlib.suppress(NodeagentError):
                await self.look()
            for met, condition in self._waiting.items():
                if condition():
                    met.set()
            # The sooner the floor would be reached at this rate, the sooner the next look.
            rate, room = (self.lost - lost_before) / pause, self.space.free - self.space.floor
            pause = min(max(room / rate / 4, _LOOK_SECONDS / 10) if rate else 1, _LOOK_SECONDS)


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
        self.deleted_bytes: Callable[[int], int] = lambda device: 0
        """What `du` cannot see."""

    async def begin(self, uid: int | None) -> None:
        self._uid = uid
        sizes = self._storage.run(lambda: [*map(agents.last_size, self._directories)])
        noted, _ = await asyncio.gather(sizes, self._watch.look())
        self._is_guess = None in noted
        self._start_from(sum(filter(None, noted)))
        self._began_at = self._measured_at = time.monotonic()
        self._lost_then = self._watch.lost
        self._growth_under_floor = 0

    async def until_passed(self) -> str:
        """Returns what was passed, in words."""
        while True:
            margin = self._watch.space.margin
            await self._watch.until(functools.partial(self._wants_a_look, margin))
            with contextlib.suppress(NodeFullError):
                if problem := await self._judge():
                    return problem
            if self._is_running_out(margin):
                # Those that were seen to grow go first. If it falls on, some writer cannot be seen.
                margin = await self._margin_after(_SECONDS_FOR_THE_OTHERS)
                await self._margin_after(_SECONDS_FOR_THE_OTHERS)
                if self._is_running_out(margin):
                    return self._under_floor()

    async def finish(self, peak_memory: int, *, was_passed: bool) -> str:
        """Once the sandbox is dead. It waits for a measurement only if a bound is in doubt.

        What a sandbox writes passes through its page cache, so its memory is a second sign.
        """
        self.deleted_bytes = lambda device: 0
        with contextlib.suppress(NodeagentError):
            await self._watch.look()
            if was_passed or self.size + peak_memory > self._limit or self._is_in_doubt():
                return await self._judge(was_passed=was_passed)
            # By chance, so that many small runs are noted as soon as one large one.
            if self._watch.lost - self._lost_then > random.random() * _WORTH_NOTING:
                self._storage.meanwhile(self._judge())
        return ""

    async def _margin_after(self, seconds: float) -> float:
        moment = time.monotonic() + seconds
        await self._watch.until(lambda: time.monotonic() > moment)
        return self._watch.space.margin

    def _start_from(self, size: int) -> None:
        self.size = self._noted = size
        self._allowed = size + self._limit // _LEEWAY if size > self._limit else self._limit

    def _wants_a_look(self, margin: float) -> bool:
        pause = min(self._measured_at - self._began_at + _FIRST_PAUSE, _LONGEST_PAUSE)
        is_stale = time.monotonic() - self._measured_at > pause
        return is_stale or self._is_in_doubt() or self._is_running_out(margin)

    def _is_in_doubt(self) -> bool:
        lost, space = self._watch.lost - self._lost_then, self._watch.space
        near_floor = space.margin < 1 and self._growth_under_floor + lost > space.leeway
        return self.size + lost > self._allowed or near_floor

    def _is_running_out(self, earlier_margin: float) -> bool:
        return self._watch.space.margin < min(1 / 4, earlier_margin - 1 / 64)

    def _under_floor(self) -> str:
        floor = rounded_size(self._watch.space.floor)
        return f"the volume is under its floor of {floor} of free space"

    async def _judge(self, *, was_passed: bool = False) -> str:
        storage, lost_so_far = self._storage, self._watch.lost
        try:
            sizes = [await storage.measure(each, self._uid) for each in self._directories]
            deleted = await storage.run(
                lambda: self.deleted_bytes(storage.layout.root.stat().st_dev)
            )
            await self._watch.look()
        except NodeFullError:
            raise
        except NodeagentError as error:
            return f"its disk limit cannot be checked: {error}"
        size, lost = sum(sizes) + deleted, self._watch.lost - self._lost_then
        if self._is_guess:  # What the volume has not lost since the launch was there before it.
            self._start_from(max(size - lost, 0))
        problem = self._problem_with(size, min(size - self.size, lost))
        self.size, self._is_guess = size, False
        self._measured_at, self._lost_then = time.monotonic(), lost_so_far
        # Leeway that was used is not noted, or each launch would be given more.
        if problem or was_passed or size <= max(self._limit, self._noted):
            self._noted = size
            await storage.run(lambda: [*map(agents.note_size, self._directories, sizes)])
        return problem

    def _problem_with(self, size: int, growth: int) -> str:
        if size > self._allowed:
            return (
                f"its files on the volume take {rounded_size(size)}, which is over the disk limit "
                f"of {Size(self._limit)}"
            )
        self._allowed = min(self._allowed, max(self._limit, size + self._limit // _LEEWAY))
        space = self._watch.space
        self._growth_under_floor = max(self._growth_under_floor + growth, 0) * (space.margin < 1)
        return self._under_floor() if self._growth_under_floor > space.leeway else ""
