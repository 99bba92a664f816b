"""This module ends waits that take too long, with one timer for all of them."""

import asyncio
import math
from typing import Any

NEVER = math.inf


class DeadlineTimer:
    """This fails each future that is still waited for at its deadline, with TimeoutError.

    Nearly every wait ends long before then, and `asyncio.timeout` would start and stop a timer of
    the event loop for each.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waits: dict[asyncio.Future[Any], float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._due = NEVER

    def add(self, wait: asyncio.Future[Any], deadline: float) -> None:
        """The deadline is on the loop's clock. Unless this raises, call `remove` after the wait."""
        if deadline < self._due:
            # A timer would never find this waiting, if its peer always has more to read.
            if deadline <= self._loop.time():
                raise TimeoutError
            self._start(deadline)
        self._waits[wait] = deadline

    def remove(self, wait: asyncio.Future[Any]) -> None:
        del self._waits[wait]

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._due = None, NEVER

    def _start(self, due: float) -> None:
        self.stop()
        self._timer, self._due = self._loop.call_at(due, self._expire), due

    def _expire(self) -> None:
        now = max(self._loop.time(), self._due)  # A timer may fire a little early.
        self.stop()
        for wait, deadline in self._waits.items():
            if deadline <= now and not wait.done():
                wait.set_exception(TimeoutError())
        if later := [deadline for deadline in self._waits.values() if deadline > now]:
            self._start(min(later))
