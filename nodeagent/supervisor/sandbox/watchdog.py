"""Stops a sandbox that passes a bound which the kernel does not hold it to."""

import asyncio
import time
from collections.abc import Callable

from nodeagent.linux import aio
from nodeagent.model.status import Caps, Outcome
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.meter import Meter
from nodeagent.supervisor.storage.quota import Quota

GRACE_SECONDS = 5.0
_BUSY_CORES = 0.02
"""More than a runtime's timers use, and far less than any work."""


class Watchdog:
    """The watchdog stops a running sandbox at its timeout, when idle, or over its disk limit."""

    def __init__(
        self, stop: Callable[[Outcome, float], None], activity: Callable[[], object | None]
    ) -> None:
        """`activity` gives a value that changes whenever something happens, or None while busy."""
        self._stop = stop
        self._activity = activity
        self._meter: Meter | None = None
        """Set from `start` to `close`."""
        self._began = 0.0
        self._timeouts: list[asyncio.Task[None]] = []
        self._disk: asyncio.Task[None] | None = None

    def start(self, meter: Meter, quota: Quota | None, caps: Caps) -> None:
        self._meter, self._began = meter, time.monotonic()
        if quota:
            self._disk = asyncio.create_task(self._watch_disk(quota, meter))
        self.set_timeouts(caps)

    def set_timeouts(self, caps: Caps) -> None:
        """Replaces the timeouts, if it is watching. The first still counts from `start`."""
        self._cancel_timeouts()
        if self._meter and (seconds := caps.timeout_seconds):
            self._timeouts.append(asyncio.create_task(self._watch_timeout(seconds)))
        if self._meter and (seconds := caps.idle_timeout_seconds):
            self._timeouts.append(asyncio.create_task(self._watch_idleness(seconds, self._meter)))

    async def close(self) -> None:
        self._meter = None
        self._cancel_timeouts()
        if self._disk:  # It may be running `du`, which must have ended first.
            await aio.cancel(self._disk)

    def _cancel_timeouts(self) -> None:
        while self._timeouts:
            self._timeouts.pop().cancel()

    async def _watch_disk(self, quota: Quota, meter: Meter) -> None:
        self._stop(outcomes.disk_full(await quota.until_passed(meter.deleted_bytes)), 0)

    async def _watch_timeout(self, seconds: float) -> None:
        await asyncio.sleep(self._began + seconds - time.monotonic())
        self._stop(outcomes.timed_out(seconds), GRACE_SECONDS)

    async def _watch_idleness(self, seconds: float, meter: Meter) -> None:
        interval = min(seconds / 4, 5)
        quiet_since = time.monotonic()
        seen, cpu = self._activity(), await _cpu_seconds(meter)
        while (left := quiet_since + seconds - time.monotonic()) > 0:
            await asyncio.sleep(min(interval, left))
            seen_before, cpu_before = seen, cpu
            cpu, seen = await _cpu_seconds(meter), self._activity()
            if seen is None or seen != seen_before or cpu - cpu_before > _BUSY_CORES * interval:
                quiet_since = time.monotonic()
        self._stop(outcomes.idle(seconds), GRACE_SECONDS)


async def _cpu_seconds(meter: Meter) -> float:
    return (await asyncio.to_thread(meter.sample)).get("cpu_seconds", 0)
