"""An order to stop a sandbox."""

import asyncio

from nodeagent.model.status import Outcome


class Stopping:
    """The first reason stands, and so does the earliest deadline."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.why: asyncio.Future[Outcome] = self._loop.create_future()
        self.grace_over: asyncio.Future[None] = self._loop.create_future()
        self.actor = ""
        self._timers: list[asyncio.TimerHandle] = []

    def order(self, why: Outcome, grace: float, actor: str) -> None:
        if not self.why.done():
            self.why.set_result(why)
            self.actor = actor
        if grace:
            self._timers.append(self._loop.call_later(grace, self._end_grace))
        else:
            self._end_grace()

    def close(self) -> None:
        while self._timers:
            self._timers.pop().cancel()

    def _end_grace(self) -> None:
        if not self.grace_over.done():
            self.grace_over.set_result(None)
