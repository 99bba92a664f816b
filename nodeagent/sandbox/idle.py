"""Notices when a sandbox has done nothing for a while."""

import asyncio
import time
from collections.abc import Callable

from nodeagent.sandbox.meter import Meter

_BUSY_CORES = 0.02
"""More than a runtime's timers use, and far less than any work."""


async def until_idle(seconds: float, meter: Meter, activity: Callable[[], object | None]) -> None:
    """`activity` gives a value that changes whenever something happens, or None while busy."""
    interval = min(seconds / 4, 5)
    quiet_since = time.monotonic()
    seen, cpu = activity(), await _cpu_seconds(meter)
    while (left := quiet_since + seconds - time.monotonic()) > 0:
        await asyncio.sleep(min(interval, left))
        seen_before, cpu_before = seen, cpu
        cpu, seen = await _cpu_seconds(meter), activity()
        if seen is None or seen != seen_before or cpu - cpu_before > _BUSY_CORES * interval:
            quiet_since = time.monotonic()


async def _cpu_seconds(meter: Meter) -> float:
    return (await asyncio.to_thread(meter.sample))["cpu_seconds"]
