"""Runs a sandbox's lifecycle on the event loop."""

import asyncio
from collections.abc import Callable

from nodeagent.model.status import Outcome, State
from nodeagent.supervisor.sandbox.lifecycle import Event, Lifecycle, Phase
from nodeagent.supervisor.storage.lease_keeper import LeaseKeeper


class LifecycleTracker:
    """A tracker holds a sandbox's current `Lifecycle`, and wakes whoever waits for it to change.

    It also reports the two events that come from the clock: a deadline, and a lease that runs out.
    """

    def __init__(self, lease: LeaseKeeper | None, on_shown: Callable[[State], None]) -> None:
        """`on_shown` is called whenever the state that callers see has changed."""
        self.state = Lifecycle()
        self._lease = lease
        self._on_shown = on_shown
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    def report(self, event: Event) -> None:
        self._move_to(self.state.after(event))

    def stop(self, reason: Outcome, grace: float, actor: str) -> None:
        self._move_to(self.state.after_stop(reason, actor, self._loop.time(), grace))
        self.check_lease()

    def restart_grace(self) -> None:
        self._move_to(self.state.after_sigterm(self._loop.time()))

    def check_lease(self) -> None:
        """A lease runs out without notice, so this comes before each step that it would forbid."""
        if self._lease and not self._lease.is_held:
            self.report(Event.LEASE_LOST)

    async def until(self, condition: Callable[[Lifecycle], bool]) -> None:
        while not condition(self.state):
            await self._changed.wait()

    async def until_past(self, phase: Phase) -> None:
        """Returns at once unless the sandbox is in that phase."""
        await self.until(lambda state: state.phase is not phase)

    def _move_to(self, state: Lifecycle) -> None:
        before, self.state = self.state, state
        if (deadline := state.awaited_deadline) != before.awaited_deadline:
            if self._timer:
                self._timer.cancel()
            if deadline is not None:
                self._timer = self._loop.call_at(deadline, self.report, Event.DEADLINE_PASSED)
        self._changed.set()
        self._changed.clear()
        if state.shown is not before.shown:
            self._on_shown(state.shown)
