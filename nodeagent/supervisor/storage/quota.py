"""Holds what a sandbox keeps on the volume to `limits.disk`, and the volume to its floor.

Few filesystems give a container quotas, so directories are measured. That is slow, so it is done
only for a sandbox that has used CPU, without which it cannot have written. It is done at once if
the volume as a whole has lost enough space for a bound to be in doubt, and otherwise now and then.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError, NodeFullError
from nodeagent.model.units import Size, rounded_size
from nodeagent.supervisor.storage.activity import Activity, Footprint
from nodeagent.supervisor.storage.space_watch import SetAlarm, SpaceWatch
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.storage.walks import Walk, Walks
from nodeagent.supervisor.volume import agents

_FIRST_PAUSE, _LONGEST_PAUSE = 2, 30
"""Seconds between measurements with no sign of growth, which others may hide by freeing space."""
_MOMENT, _LONGEST_LOOK = 0.05, 2
"""One that was seen to run a moment ago is looked at again soon, to learn when it fell idle."""
_LEEWAY = 16
"""One part in this many of a bound is left to a sandbox that starts beyond it, to clean up with."""
_SECONDS_FOR_THE_OTHERS = 1
_WORTH_WAITING_FOR = 256 * 1024
_NOTING_SECONDS = 2


class Wording(NamedTuple):
    """This is what a message calls the files that are watched, and the filesystem that has them."""

    files: str = "its files on the volume"
    filesystem: str = "the volume"


_ON_THE_VOLUME = Wording()


class Quota:
    """A quota watches the directories that one sandbox keeps on the volume, or in `cache_dir`."""

    def __init__(
        self,
        storage: Storage,
        watch: SpaceWatch,
        walks: Walks,
        *,
        agent: str,
        uid: int | None,
        paths: list[Path],
        limit: int,
        wording: Wording = _ON_THE_VOLUME,
    ) -> None:
        self._wording = wording
        self._storage = storage
        self._watch = watch
        self._walks = walks
        self._agent = agent
        self._directories = [walks.directory(path, agent, uid) for path in paths]
        self._limit = limit
        self._deleted = 0
        self._activity: Activity | None = None
        self._asked: list[Walk] = []
        self._is_due = asyncio.Event()
        self._is_suspected = asyncio.Event()
        """Set when it runs while the volume is running out of space."""
        self._has_run = False
        """Whether it has used CPU since its directories were last asked to be measured."""
        self._ran_at = -math.inf
        self._growth_under_floor = 0
        self._suspected_under_floor = 0
        """What the volume has lost under its floor while this ran, since it was last judged."""

    @property
    def size(self) -> int:
        """The size of the directories when they were last measured, for any sandbox."""
        return sum(each.size or 0 for each in self._directories) + self._deleted

    async def begin(self) -> None:
        paths = [each.path for each in self._directories]
        walks = [each.walks for each in self._directories]
        reading = self._storage.run(agents.read_notes, paths, self._limit)
        (sizes, self._baselines), _ = await asyncio.gather(reading, self._watch.refresh())
        for directory, walks_before, size in zip(self._directories, walks, sizes, strict=True):
            if directory.walks == walks_before:  # Or this node has learnt better meanwhile.
                directory.size = size
        self._is_guess = None in sizes
        self._judged_size = sum(filter(None, sizes))
        self._start_from(min(sum(self._baselines), self._judged_size))
        self._began_at = self._asked_at = time.monotonic()
        self._losses_when_judged = self._losses_when_seen = self._watch.losses
        self._space_at_first, self._losses_at_first = self._watch.latest, self._watch.losses
        self._margin = self._watch.latest.margin

    def follow(self, activity: Activity) -> None:
        """Comes once the sandbox is built, and before anything of its workload runs."""
        self._activity = activity

    async def until_passed(self, deleted_bytes: Callable[[int], int]) -> str:
        """Returns once a bound has been passed, and says which in words.

        `deleted_bytes` gives what `du` cannot see: the deleted files on a device that are open.
        """
        self._note_activity()
        checks = [
            asyncio.create_task(self._until_measured_over(deleted_bytes)),
            asyncio.create_task(self._until_draining()),
        ]
        try:
            done, _ = await asyncio.wait(checks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        except NodeagentError as error:
            return f"its disk limit cannot be checked: {error}"
        finally:
            await aio.cancel(*checks)

    async def judge_if_in_doubt(
        self, peak_memory: int, *, was_passed: bool = False, may_wait: bool = True
    ) -> str | None:
        """Says which bound a dead sandbox has passed. Returns None if it did not measure.

        What a sandbox writes passes through its page cache, so its memory is a second sign.
        """
        with contextlib.suppress(NodeagentError):
            await self._watch.refresh()
        self._note_activity()
        is_in_doubt = was_passed or self.size + peak_memory > self._limit or self._is_in_doubt()
        if may_wait and is_in_doubt:
            with contextlib.suppress(NodeagentError):
                return await self._judge(is_urgent=True, was_passed=was_passed)
        return None

    async def finish(self, peak_memory: int, *, was_passed: bool, may_wait: bool = True) -> str:
        """Has a dead sandbox's directories measured, and says which bound it has passed.

        It waits for that if a bound is in doubt, and briefly if the size may have changed by much.
        """
        judging = self.judge_if_in_doubt(peak_memory, was_passed=was_passed, may_wait=may_wait)
        if (problem := await judging) is not None:
            return problem
        change = max(
            self._watch.losses.since(self._losses_at_first).total,
            self._watch.latest.free - self._space_at_first.free,
        )
        waits = may_wait and change > _WORTH_WAITING_FOR
        walks = [self._walks.ask(each, is_urgent=waits) for each in self._directories]
        noting = self._storage.in_background(self._judge_quietly(walks))
        if waits:
            await asyncio.wait([noting], timeout=_NOTING_SECONDS)
        return ""

    async def _until_measured_over(self, deleted_bytes: Callable[[int], int]) -> str:
        with self._watch.alarm(lambda: self._look(set_alarm)) as set_alarm:
            while True:
                self._is_due.clear()
                self._set(set_alarm)
                await self._is_due.wait()
                has_run = self._has_run
                try:
                    if problem := await self._judge(deleted_bytes, has_run=has_run):
                        return problem
                except NodeFullError:  # The node lacks descriptors for now.
                    self._has_run |= has_run

    async def _until_draining(self) -> str:
        """Returns if it has a large part in a fall of free space far under the floor.

        This finds who writes where `du` cannot see, or makes files that take no bytes.
        """
        earlier = None
        while True:
            await self._is_suspected.wait()
            self._is_suspected.clear()
            with contextlib.suppress(NodeFullError):
                now = await self._footprint()
                if not earlier or not now.follows(earlier):
                    earlier = now
                elif self._watch.is_running_out(earlier.space.margin):
                    if now.shows_draining_since(earlier):
                        return self._under_floor()
                    earlier = now
            await asyncio.sleep(_SECONDS_FOR_THE_OTHERS)  # Those who are seen to grow go first.

    def _look(self, set_alarm: SetAlarm) -> None:
        """Decides whether it is time to measure."""
        self._note_activity()
        if self._watch.is_running_out(self._margin):
            self._margin = self._watch.latest.margin
            if time.monotonic() - self._ran_at < _MOMENT:
                self._is_suspected.set()
        self._margin = max(self._margin, self._watch.latest.margin)
        if self._has_run and self._is_in_doubt():
            for walk in self._asked:
                self._walks.hurry(walk)
            self._is_due.set()
        elif (self._has_run or self._is_guess) and time.monotonic() > self._stale_at():
            self._is_due.set()
        self._set(set_alarm)

    def _note_activity(self) -> None:
        losses = self._watch.losses
        if not self._activity or self._activity.has_run():
            self._has_run, self._ran_at = True, time.monotonic()
            self._suspected_under_floor += losses.since(self._losses_when_seen).under_floor
        self._losses_when_seen = losses

    def _set(self, set_alarm: SetAlarm) -> None:
        now, seen = time.monotonic(), self._losses_when_seen
        room = self._allowed - self._judged_size
        lost = self._losses_when_judged.total + room
        if not self._has_run:  # The loss was another's, so look again only after some more of it.
            lost = max(lost, seen.total + min(room, self._limit // _LEEWAY))
        leeway = self._watch.latest.leeway - self._growth_under_floor - self._suspected_under_floor
        if (due := self._stale_at()) < now:
            # On a whole second, so that many idle sandboxes are looked at in one poll.
            due = math.ceil(now + min(now - self._began_at, _LONGEST_PAUSE - 1))
        if now - self._ran_at < _MOMENT:
            due = min(due, now + min((now - self._began_at) / 2, _LONGEST_LOOK))
        set_alarm(lost, seen.under_floor + max(leeway, 0), due)

    def _stale_at(self) -> float:
        return self._asked_at + min(self._asked_at - self._began_at + _FIRST_PAUSE, _LONGEST_PAUSE)

    def _is_in_doubt(self) -> bool:
        lost, space = self._watch.losses.since(self._losses_when_judged), self._watch.latest
        under_floor = self._growth_under_floor + self._suspected_under_floor
        near_floor = space.margin < 1 and under_floor > space.leeway
        return self._judged_size + lost.total > self._allowed or near_floor

    def _start_from(self, size: int) -> None:
        self._baseline = size
        self._allowed = size + self._limit // _LEEWAY if size > self._limit else self._limit

    async def _judge_quietly(self, walks: list[Walk]) -> None:
        with contextlib.suppress(NodeagentError):  # Its session may have been deleted by now.
            sizes = [(await each.measurement()).amount for each in walks]
            is_renewed = self._is_guess or sum(sizes) > self._allowed
            await self._note_baselines(sizes, is_renewed=is_renewed)

    async def _judge(
        self,
        deleted_bytes: Callable[[int], int] = lambda device: 0,
        *,
        has_run: bool = True,
        is_urgent: bool = False,
        was_passed: bool = False,
    ) -> str:
        storage, watch = self._storage, self._watch
        is_urgent = is_urgent or (has_run and self._is_in_doubt())
        self._has_run, self._asked_at = False, time.monotonic()
        self._asked = [self._walks.ask(each, is_urgent=is_urgent) for each in self._directories]
        found = [await each.measurement() for each in self._asked]
        self._deleted = await storage.run_for(
            self._walks.owner_of(self._agent),
            lambda: deleted_bytes(storage.layout.root.stat().st_dev),
        )
        await watch.make_room()
        self._note_activity()
        sizes = [each.amount for each in found]
        size, lost = sum(sizes) + self._deleted, watch.losses.since(self._losses_when_judged)
        if self._is_guess:  # What the volume has not lost since the launch was there before it.
            self._judged_size = max(size - lost.total * has_run, 0)
            self._start_from(self._judged_size)
            self._baselines, self._is_guess = sizes, False
        # It may have grown by all that the volume lost above its floor, and is not blamed for that.
        growth = size - self._judged_size
        if growth > 0:
            growth = max(growth - (lost.total - lost.under_floor), 0)
        problem = self._problem_with(size, min(growth, self._suspected_under_floor))
        self._judged_size, self._losses_when_judged = size, min(each.losses for each in found)
        unseen = watch.losses.since(self._losses_when_judged).under_floor
        self._suspected_under_floor = min(self._suspected_under_floor, unseen)
        await self._note_baselines(sizes, is_renewed=bool(problem) or was_passed)
        return problem

    async def _note_baselines(self, sizes: list[int], *, is_renewed: bool) -> None:
        """Keeps the sizes from which leeway counts, or each launch would be given more."""
        kept: dict[Path, int | None] = dict.fromkeys(each.path for each in self._directories)
        if is_renewed or sum(sizes) <= max(self._limit, self._baseline):
            self._baselines, self._baseline = sizes, sum(sizes)
        else:
            kept.update(zip([*kept], self._baselines, strict=True))
        await self._storage.run_for(self._walks.owner_of(self._agent), agents.note_baselines, kept)

    def _problem_with(self, size: int, growth: int) -> str:
        if size > self._allowed:
            return (
                f"{self._wording.files} take {rounded_size(size)}, which is over the disk limit "
                f"of {Size(self._limit)}"
            )
        self._allowed = min(self._allowed, max(self._limit, size + self._limit // _LEEWAY))
        space = self._watch.latest
        self._growth_under_floor = max(self._growth_under_floor + growth, 0) * (space.margin < 1)
        return self._under_floor() if self._growth_under_floor > space.leeway else ""

    async def _footprint(self) -> Footprint:
        await self._watch.make_room()
        storage, space, output = self._storage, self._watch.latest, None
        if space.is_shorter_of_files:
            ask = self._walks.ask
            walks = [ask(each, is_urgent=True, counts_files=True) for each in self._directories]
            output = sum([(await each.measurement()).amount for each in walks])
        elif activity := self._activity:
            owner = self._walks.owner_of(self._agent)
            output = await storage.run_for(owner, activity.bytes_written, storage.filesystem)
        return Footprint(output, space, time.monotonic())

    def _under_floor(self) -> str:
        floor = rounded_size(self._watch.latest.floor)
        return f"{self._wording.filesystem} is under its floor of {floor} of free space"
