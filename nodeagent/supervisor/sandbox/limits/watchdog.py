"""Stops a sandbox that passes a bound which the kernel does not hold it to."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from nodeagent.model.status import Caps, Outcome
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.limits import sockets
from nodeagent.supervisor.sandbox.limits.idleness import IdleWatch
from nodeagent.supervisor.sandbox.limits.meter import Meter
from nodeagent.supervisor.storage.quota import Quota

GRACE_SECONDS = 5.0

DeletedBytes = Callable[[int], int]
"""Given the device of a quota's directories, says what their deleted files still take."""


class Watchdog:
    """The watchdog stops a sandbox at its timeout or over a limit, and tells when it is idle."""

    def __init__(
        self,
        stop: Callable[[Outcome, float], None],
        activity: Callable[[], object | None],
        catch_up: Callable[[], Awaitable[None]],
        on_idle: Callable[[float], None],
    ) -> None:
        """`activity` gives a value that changes whenever something happens, or None while busy."""
        self._stop = stop
        self._activity = activity
        self._catch_up = catch_up
        self._on_idle = on_idle
        self._meter: Meter | None = None
        """Set from `start` until `closing`."""
        self._began = 0.0
        self._caps: Caps | None = None
        self._timeout: asyncio.TimerHandle | None = None
        self._awake_timeout: asyncio.TimerHandle | None = None
        self._idle: IdleWatch | None = None
        self._disks: list[asyncio.Task[None]] = []
        self._sockets = contextlib.ExitStack()

    @property
    def age(self) -> float:
        """The seconds that count against the timeout so far."""
        return time.monotonic() - self._began

    def start(
        self, meter: Meter, quotas: Mapping[Quota, DeletedBytes], caps: Caps, age: float
    ) -> None:
        self._meter, self._began = meter, time.monotonic() - age
        self._disks = [asyncio.create_task(self._watch_disk(*each)) for each in quotas.items()]
        if "memory" in meter.cgroup.paths:
            watch = sockets.watch_on(asyncio.get_running_loop())
            self._sockets.enter_context(watch.watching(meter, self._judge_sockets))
        self.set_caps(caps)

    def set_caps(self, caps: Caps) -> None:
        """Changes the bounds, if it is watching. Time that has passed still counts."""
        if not self._meter:
            return
        self._caps = caps
        if self._timeout:
            self._timeout.cancel()
        if seconds := caps.timeout_seconds:
            left = self._began + seconds - time.monotonic()
            self._timeout = asyncio.get_running_loop().call_later(
                left, self._stop, outcomes.timed_out(seconds), GRACE_SECONDS
            )
        if (seconds := caps.idle_timeout_seconds) and self._idle:
            self._idle.seconds = seconds
        elif seconds:
            self._idle = IdleWatch(
                self._meter, self._activity, self._catch_up, seconds, self._on_idle
            )

    def set_awake_timeout(self, seconds: float, on_passed: Callable[[], None]) -> None:
        """Replaces any earlier one, if it is watching."""
        if self._awake_timeout:
            self._awake_timeout.cancel()
        if self._meter:
            self._awake_timeout = asyncio.get_running_loop().call_later(seconds, on_passed)

    def watch_idleness_anew(self) -> None:
        """Is for a sandbox that was found idle, and goes on all the same."""
        if self._idle and self._caps:
            self._idle.close()
            self._idle = None
            self.set_caps(self._caps)

    @contextlib.asynccontextmanager
    async def closing(self) -> AsyncIterator[None]:
        """Stops watching. The block, which kills the sandbox, does not wait for `du` to end."""
        self._meter = None
        for timer in filter(None, (self._timeout, self._awake_timeout)):
            timer.cancel()
        if self._idle:
            self._idle.close()
        self._sockets.close()
        for each in self._disks:
            each.cancel()
        try:
            yield
        finally:
            if self._disks:
                await asyncio.gather(*self._disks, return_exceptions=True)

    def _judge_sockets(self, size: int) -> None:
        if self._caps and size > self._caps.memory_bytes:
            self._stop(outcomes.too_much_in_sockets(size, self._caps), 0)

    async def _watch_disk(self, quota: Quota, deleted_bytes: DeletedBytes) -> None:
        self._stop(outcomes.disk_full(await quota.until_passed(deleted_bytes)), 0)
