"""Holds what a sandbox keeps on the volume to `limits.disk`, and the volume to its floor.

Few filesystems give a container quotas, so directories are measured. That is slow, so it is done
only when the volume as a whole has lost enough space for a bound to be in doubt.
"""

import asyncio
import contextlib
import functools
import random
import time
from collections.abc import Callable
from pathlib import Path

from nodeagent.model.errors import NodeagentError, NodeFullError
from nodeagent.model.units import Size, rounded_size
from nodeagent.supervisor.storage.space_watch import SpaceWatch
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import agents

_FIRST_PAUSE, _LONGEST_PAUSE = 2, 30
"""Seconds between measurements with no sign of growth, which others may hide by freeing space."""
_LEEWAY = 16
"""One part in this many of a bound is left to a sandbox that starts beyond it, to clean up with."""
_SECONDS_FOR_THE_OTHERS = 1
_WORTH_NOTING = 256 * 1024


class Quota:
    """A quota watches the directories that one sandbox keeps on the volume."""

    def __init__(
        self, storage: Storage, watch: SpaceWatch, directories: list[Path], limit: int
    ) -> None:
        self._storage = storage
        self._watch = watch
        self._directories = directories
        self._limit = limit
        self._uid: int | None = None
        self.size = 0
        """The size of the directories when they were last measured."""

    async def begin(self, uid: int | None) -> None:
        self._uid = uid
        sizes = self._storage.run(lambda: [*map(agents.last_size, self._directories)])
        noted, _ = await asyncio.gather(sizes, self._watch.refresh())
        self._is_guess = None in noted
        self._start_from(sum(filter(None, noted)))
        self._began_at = self._measured_at = time.monotonic()
        self._lost_then = self._watch.lost
        self._growth_under_floor = 0

    async def until_passed(self, deleted_bytes: Callable[[int], int]) -> str:
        """Returns once a bound has been passed, and says which in words.

        `deleted_bytes` gives what `du` cannot see: the deleted files on a device that are open.
        """
        while True:
            margin = self._watch.latest.margin
            await self._watch.until(functools.partial(self._needs_measuring, margin))
            with contextlib.suppress(NodeFullError):
                if problem := await self._judge(deleted_bytes):
                    return problem
            if self._is_running_out(margin):
                # Those that were seen to grow go first. If it falls on, some writer cannot be seen.
                margin = await self._margin_after(_SECONDS_FOR_THE_OTHERS)
                await self._margin_after(_SECONDS_FOR_THE_OTHERS)
                if self._is_running_out(margin):
                    return self._under_floor()

    async def finish(self, peak_memory: int, *, was_passed: bool) -> str:
        """Says which bound a dead sandbox has passed. It measures only if a bound is in doubt.

        What a sandbox writes passes through its page cache, so its memory is a second sign.
        """
        with contextlib.suppress(NodeagentError):
            await self._watch.refresh()
            if was_passed or self.size + peak_memory > self._limit or self._is_in_doubt():
                return await self._judge(was_passed=was_passed)
            # By chance, so that many small runs are noted as soon as one large one.
            if self._watch.lost - self._lost_then > random.random() * _WORTH_NOTING:
                self._storage.in_background(self._judge())
        return ""

    async def _margin_after(self, seconds: float) -> float:
        moment = time.monotonic() + seconds
        await self._watch.until(lambda: time.monotonic() > moment)
        return self._watch.latest.margin

    def _start_from(self, size: int) -> None:
        self.size = self._noted = size
        self._allowed = size + self._limit // _LEEWAY if size > self._limit else self._limit

    def _needs_measuring(self, margin: float) -> bool:
        pause = min(self._measured_at - self._began_at + _FIRST_PAUSE, _LONGEST_PAUSE)
        is_stale = time.monotonic() - self._measured_at > pause
        return is_stale or self._is_in_doubt() or self._is_running_out(margin)

    def _is_in_doubt(self) -> bool:
        lost, space = self._watch.lost - self._lost_then, self._watch.latest
        near_floor = space.margin < 1 and self._growth_under_floor + lost > space.leeway
        return self.size + lost > self._allowed or near_floor

    def _is_running_out(self, earlier_margin: float) -> bool:
        return self._watch.latest.margin < min(1 / 4, earlier_margin - 1 / 64)

    def _under_floor(self) -> str:
        floor = rounded_size(self._watch.latest.floor)
        return f"the volume is under its floor of {floor} of free space"

    async def _judge(
        self, deleted_bytes: Callable[[int], int] = lambda device: 0, *, was_passed: bool = False
    ) -> str:
        storage, lost_so_far = self._storage, self._watch.lost
        try:
            sizes = [await storage.measure(each, self._uid) for each in self._directories]
            deleted = await storage.run(lambda: deleted_bytes(storage.layout.root.stat().st_dev))
            await self._watch.make_room()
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
        space = self._watch.latest
        self._growth_under_floor = max(self._growth_under_floor + growth, 0) * (space.margin < 1)
        return self._under_floor() if self._growth_under_floor > space.leeway else ""
