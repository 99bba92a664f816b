"""Stops a sandbox that passes a bound which the kernel does not hold it to."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable

from nodeagent.model.status import Caps, Outcome
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.sandbox import outcomes, sockets
from nodeagent.supervisor.sandbox.meter import Meter
from nodeagent.supervisor.storage.quota import Quota

GRACE_SECONDS = 5.0
_BUSY_CORES = 0.02
"""More than a runtime's timers use, and far less than any work."""
_LONGEST_IDLE_PAUSE = 5


class Watchdog:
    """The watchdog stops a sandbox at its timeout, when idle, or over a limit on space."""

    def __init__(
        self, stop: Callable[[Outcome, float], None], activity: Callable[[], object | None]
    ) -> None:
        """`activity` gives a value that changes whenever something happens, or None while busy."""
        self._stop = stop
        self._activity = activity
        self._meter: Meter | None = None
        """Set from `start` until `closing`."""
        self._began = self._quiet_since = 0.0
        self._caps: Caps | None = None
        self._timeouts: list[asyncio.Task[None]] = []
        self._disk: asyncio.Task[None] | None = None
        self._sockets = contextlib.ExitStack()

    def start(self, meter: Meter, quota: Quota | None, caps: Caps) -> None:
        self._meter, self._began = meter, time.monotonic()
        if quota:
            self._disk = asyncio.create_task(self._watch_disk(quota, meter))
        if "memory" in meter.cgroup.paths:
            watch = sockets.watch_on(asyncio.get_running_loop())
            self._sockets.enter_context(watch.watching(meter, self._judge_sockets))
        self.set_caps(caps)

    def set_caps(self, caps: Caps) -> None:
        """Replaces the bounds, if it is watching. Time that has passed still counts."""
        if not self._meter:
            return
        if not (self._caps and self._caps.idle_timeout_seconds):
            self._quiet_since = time.monotonic()
        self._caps = caps
        self._cancel_timeouts()
        if seconds := caps.timeout_seconds:
            self._timeouts.append(asyncio.create_task(self._watch_timeout(seconds)))
        if seconds := caps.idle_timeout_seconds:
            self._timeouts.append(asyncio.create_task(self._watch_idleness(seconds, self._meter)))

    @contextlib.asynccontextmanager
    async def closing(self) -> AsyncIterator[None]:
        """Stops watching. The block, which kills the sandbox, does not wait for `du` to end."""
        self._meter = None
        self._cancel_timeouts()
        self._sockets.close()
        if self._disk:
            self._disk.cancel()
        try:
            yield
        finally:
            if self._disk:
                await asyncio.gather(self._disk, return_exceptions=True)

    def _cancel_timeouts(self) -> None:
        while self._timeouts:
            self._timeouts.pop().cancel()

    def _judge_sockets(self, size: int) -> None:
        if self._caps and size > self._caps.memory_bytes:
            self._stop(outcomes.too_much_in_sockets(size, self._caps), 0)

    async def _watch_disk(self, quota: Quota, meter: Meter) -> None:
        self._stop(outcomes.disk_full(await quota.until_passed(meter.deleted_bytes)), 0)

    async def _watch_timeout(self, seconds: float) -> None:
        await asyncio.sleep(self._began + seconds - time.monotonic())
        self._stop(outcomes.timed_out(seconds), GRACE_SECONDS)

    async def _watch_idleness(self, seconds: float, meter: Meter) -> None:
        interval = min(seconds / 4, _LONGEST_IDLE_PAUSE)
        cpu, seen = await _cpu_seconds(meter), self._activity()
        while True:
            # Sandboxes wake at the same moments, since waking the loop costs more than a reading.
            now = time.monotonic()
            next_look = (now / interval + 1.1) // 1 * interval  # A timer may fire a little early.
            await asyncio.sleep(max(min(next_look, self._quiet_since + seconds) - now, 0.002))
            seen_before, cpu_before = seen, cpu
            cpu, seen = await _cpu_seconds(meter), self._activity()
            has_rested = cpu - cpu_before <= _BUSY_CORES * interval
            if seen is None or seen != seen_before or not has_rested:
                self._quiet_since = time.monotonic()
            elif time.monotonic() >= self._quiet_since + seconds:
                return self._stop(outcomes.idle(seconds), GRACE_SECONDS)


async def _cpu_seconds(meter: Meter) -> float:
    """Gives NaN if the counter cannot be read, as when the node has no descriptor left."""
    if not meter.cgroup.cpu_file():
        return (await fair_share.run(meter.sample)).get("cpu_seconds", 0)
    return math.nan if (counted := meter.cgroup.cpu_seconds()) is None else counted
