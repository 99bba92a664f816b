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
    def __init__(
        self,
        stop: Callable[[Outcome, float], None],
        meter: Meter,
        quota: Quota | None,
        activity: Callable[[], object | None],
    ) -> None:
        """`activity` gives a value that changes whenever something happens, or None while busy."""
        self._stop = stop
        self._meter = meter
        self._activity = activity
        self._began = time.monotonic()
        self._clocks: list[asyncio.Task[None]] = []
        self._disk = [asyncio.create_task(self._watch_disk(quota))] if quota else []

    def set_clocks(self, caps: Caps) -> None:
        for clock in self._clocks:
            clock.cancel()
        wanted = (
            (self._watch_timeout, caps.timeout_seconds),
            (self._watch_idleness, caps.idle_timeout_seconds),
        )
        self._clocks = [asyncio.create_task(watch(seconds)) for watch, seconds in wanted if seconds]

    async def close(self) -> None:
        await aio.cancel(*self._clocks, *self._disk)

    async def _watch_disk(self, quota: Quota) -> None:
        quota.deleted_bytes = self._meter.deleted_bytes
        self._stop(outcomes.disk_full(await quota.until_passed()), 0)

    async def _watch_timeout(self, seconds: float) -> None:
        await asyncio.sleep(self._began + seconds - time.monotonic())
        self._stop(outcomes.timed_out(seconds), GRACE_SECONDS)

    async def _watch_idleness(self, seconds: float) -> None:
        interval = min(seconds / 4, 5)
        quiet_since = time.monotonic()
        seen, cpu = self._activity(), await self._cpu_seconds()
        while (left := quiet_since + seconds - time.monotonic()) > 0:
            await asyncio.sleep(min(interval, left))
            seen_before, cpu_before = seen, cpu
            cpu, seen = await self._cpu_seconds(), self._activity()
            if seen is None or seen != seen_before or cpu - cpu_before > _BUSY_CORES * interval:
                quiet_since = time.monotonic()
        self._stop(outcomes.idle(seconds), GRACE_SECONDS)

    async def _cpu_seconds(self) -> float:
        return (await asyncio.to_thread(self._meter.sample)).get("cpu_seconds", 0)
