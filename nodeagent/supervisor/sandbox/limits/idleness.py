"""Finds out when a sandbox has been idle for long enough."""

import asyncio
import contextvars
import functools
import time
from collections.abc import Awaitable, Callable

from nodeagent.linux import aio
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.sandbox.limits.meter import Meter

_BUSY_CORES = 0.02
"""More than a runtime's timers use, and far less than any work."""
_KERNELS_WEIGHT = 0.1
"""gVisor's kernel uses several percent of a core while nothing runs in it."""
_LONGEST_PAUSE = 5


class IdleWatch:
    """This looks at one sandbox every few seconds, and calls `on_idle` once it has been idle."""

    def __init__(
        self,
        meter: Meter,
        activity: Callable[[], object | None],
        catch_up: Callable[[], Awaitable[None]],
        seconds: float,
        on_idle: Callable[[float], None],
    ) -> None:
        """`activity` gives a value that changes whenever something happens, or None while busy."""
        self.seconds = seconds
        """It may be changed, which takes effect at the next look."""
        self._meter = meter
        self._has_counter = bool(meter.cgroup.cpu_file())
        self._activity = activity
        self._catch_up = catch_up
        self._on_idle = on_idle
        self._timers = _timers_of(asyncio.get_running_loop())
        self._is_closed = False
        self._quiet_since = time.monotonic()
        self._seen: object = None
        self._cpu: float | None = None
        self._look()

    def close(self) -> None:
        self._is_closed = True

    def _look(self) -> None:
        async def sum_over_processes() -> None:
            self._judge((await fair_share.run(self._meter.sample)).get("cpu_seconds"))

        if self._is_closed:
            return
        if self._has_counter:
            self._judge(self._meter.cgroup.cpu_seconds())
        else:
            aio.spawn(sum_over_processes())

    def _judge(self, cpu: float | None) -> None:
        """A sandbox whose CPU time cannot be read, as for want of a descriptor, is not idle."""
        now, pause = time.monotonic(), min(self.seconds / 4, _LONGEST_PAUSE)
        if cpu is not None:
            cpu -= self._meter.kernel_seconds() * (1 - _KERNELS_WEIGHT)
        seen_before, self._seen = self._seen, self._activity()
        cpu_before, self._cpu = self._cpu, cpu
        has_worked = cpu is None or cpu_before is None or cpu - cpu_before > _BUSY_CORES * pause
        if has_worked or self._seen is None or self._seen != seen_before:
            self._quiet_since = now
        if now < self._quiet_since + self.seconds:
            next_look = (now / pause + 1.1) // 1 * pause  # A timer may fire a little early.
            self._timers.call_at(min(next_look, self._quiet_since + self.seconds), self._look)
        else:
            aio.spawn(self._confirm())

    async def _confirm(self) -> None:
        """The proxy reports in batches, so `catch_up` asks it for what `activity` may yet lack."""
        await self._catch_up()
        if self._activity() != self._seen:
            self._look()
        elif not self._is_closed:
            self._on_idle(self.seconds)


class _SharedTimers:
    """Callbacks for the same moment share one timer, which costs more than a look does."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._due: dict[float, list[Callable[[], None]]] = {}

    def call_at(self, moment: float, callback: Callable[[], None]) -> None:
        if moment not in self._due:
            delay = max(moment - time.monotonic(), 0.002)
            self._loop.call_later(delay, self._fire, moment, context=contextvars.Context())
        self._due.setdefault(moment, []).append(callback)

    def _fire(self, moment: float) -> None:
        for callback in self._due.pop(moment):
            self._loop.call_soon(callback)  # So that one that raises takes no other with it.


_timers_of = functools.cache(_SharedTimers)
