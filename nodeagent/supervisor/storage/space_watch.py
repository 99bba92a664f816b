"""Follows the volume's free space."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume.space import Space, space_of

_POLL_SECONDS = 0.1
_RECLAIM_SECONDS = 1
_PATIENCE_SECONDS = 2
_RINGS_A_SECOND = 2000
"""Each alarm rests after it has rung, for so long that all together ring no more often."""


class Losses(NamedTuple):
    """Losses are the sum of every fall in free space, and the part of it under the floor."""

    total: int = 0
    under_floor: int = 0

    def since(self, earlier: "Losses") -> "Losses":
        return Losses(self.total - earlier.total, self.under_floor - earlier.under_floor)


@dataclass(eq=False, slots=True)
class _Alarm:
    ring: Callable[[], None]
    lost: float = math.inf
    lost_under_floor: float = math.inf
    due: float = math.inf
    rests_until: float = 0


SetAlarm = Callable[[float, float, float], None]
"""Takes the two `Losses` and the monotonic time past any of which an alarm is to ring."""


class SpaceWatch:
    """The watch polls the volume's free space for as long as anyone has an alarm on it."""

    def __init__(self, storage: Storage, min_free: int | None) -> None:
        self._storage = storage
        self._min_free = min_free
        self._asker = ThreadPoolExecutor(1, "space")
        self._answer: Future[Space] | None = None
        self.latest = self._ask()
        self.losses = Losses()
        self.reclaim: Callable[[int], Awaitable[None]] | None = None
        """If set, this frees about that many bytes of what the node keeps only as a courtesy."""
        self._alarms: set[_Alarm] = set()
        self._first = _Alarm(lambda: None)
        """No alarm rings before this one would, so most polls need look at no other."""
        self._margin_at_last_warning = self.latest.margin
        self._poller: asyncio.Task[None] | None = None
        self._reclaimer: asyncio.Task[None] | None = None

    def measure(self) -> Space:
        """Asks the filesystem, from any thread. Raises TimeoutError if its server is silent."""
        if self._storage.is_local:
            return self._ask()
        if not self._answer or self._answer.done():
            self._answer = self._asker.submit(self._ask)
        return self._answer.result(_PATIENCE_SECONDS)

    def _ask(self) -> Space:
        return space_of(self._storage.layout.root, self._min_free)

    async def refresh(self) -> None:
        storage = self._storage
        if storage.is_local:
            space = await storage.run_quick(self.measure)
        else:
            space = await storage.run_for("space", storage.measure_space)
        if (fall := self.latest.free - space.free) > 0:
            under_floor = fall if self.latest.margin < 1 else min(fall, space.floor - space.free)
            total, before = self.losses
            self.losses = Losses(total + fall, before + max(under_floor, 0))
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

    def is_running_out(self, earlier_margin: float) -> bool:
        """Says whether the volume is far under its floor, and has fallen from that margin."""
        return self.latest.margin < min(1 / 4, earlier_margin - 1 / 64)

    @contextlib.contextmanager
    def alarm(self, ring: Callable[[], None]) -> Iterator[SetAlarm]:
        """Calls `ring` at each poll that is past what was last set, or finds space running out."""

        def set_alarm(lost: float, lost_under_floor: float, due: float) -> None:
            alarm.lost, alarm.lost_under_floor, alarm.due = lost, lost_under_floor, due
            first = self._first
            first.lost, first.due = min(first.lost, lost), min(first.due, due)
            first.lost_under_floor = min(first.lost_under_floor, lost_under_floor)

        self._alarms.add(alarm := _Alarm(ring))
        if not self._poller or self._poller.done():
            with fair_share.charged_to(""):
                self._poller = aio.spawn(self._poll())
        try:
            yield set_alarm
        finally:
            self._alarms.remove(alarm)

    async def _poll(self) -> None:
        pause = _POLL_SECONDS
        while self._alarms:
            began = time.monotonic()
            await (asyncio.sleep(pause) if pause < _POLL_SECONDS else aio.next_tick(pause))
            lost_before = self.losses.total
            with contextlib.suppress(NodeagentError):
                await self.refresh()
            if self.latest.margin < 1 and (not self._reclaimer or self._reclaimer.done()):
                self._reclaimer = aio.spawn(self._reclaim_ahead())
            self._ring()
            # The sooner the floor would be reached at this rate, the sooner the next poll.
            rate = (self.losses.total - lost_before) / (time.monotonic() - began)
            room = self.latest.free - self.latest.floor
            pause = min(max(room / rate / 4, _POLL_SECONDS / 10) if rate else 1, _POLL_SECONDS)

    async def _reclaim_ahead(self) -> None:
        with contextlib.suppress(NodeagentError):
            await self.make_room()
        await asyncio.sleep(_RECLAIM_SECONDS)

    def _ring(self) -> None:
        now, (lost, under_floor), first = time.monotonic(), self.losses, self._first
        if self.is_running_out(self._margin_at_last_warning):
            self._margin_at_last_warning, first.due = self.latest.margin, 0
            for alarm in self._alarms:
                alarm.due = 0
        self._margin_at_last_warning = max(self._margin_at_last_warning, self.latest.margin)
        if not (lost > first.lost or under_floor > first.lost_under_floor or now > first.due):
            return
        alarms = [*self._alarms]
        for alarm in [
            each
            for each in alarms
            if (lost > each.lost or under_floor > each.lost_under_floor or now > each.due)
            and now > each.rests_until
        ]:
            alarm.rests_until = now + len(alarms) / _RINGS_A_SECOND
            alarm.ring()
        first.lost = min([each.lost for each in alarms], default=math.inf)
        first.lost_under_floor = min([each.lost_under_floor for each in alarms], default=math.inf)
        first.due = min([each.due for each in alarms], default=math.inf)
