"""Runs a sandbox's lifecycle on the event loop."""

import asyncio
import time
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
        self.before_deadline: Callable[[], None] = lambda: None
        """Is called as a deadline falls due, and may still move it."""
        self._lease = lease
        self._on_shown = on_shown
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    def report(self, event: Event) -> None:
        self._move_to(self.state.after(event))

    def stop(self, reason: Outcome, grace: float, actor: str) -> None:
        self._move_to(self.state.after_stop(reason, actor, time.monotonic(), grace))
        self.check_lease()

    def restart_grace(self) -> None:
        self._move_to(self.state.after_sigterm(time.monotonic()))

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

    def _set_timer(self, deadline: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        if deadline is not None:
            delay = max(deadline - time.monotonic(), 0.001)
            self._timer = self._loop.call_later(delay, self._check_deadline)

    def _check_deadline(self) -> None:
        """The loop's clock stands still during each round, so on a busy node a timer is early."""
        self.before_deadline()
        deadline = self.state.awaited_deadline
        if deadline is not None and deadline <= time.monotonic():
            self.report(Event.DEADLINE_PASSED)
        else:
            self._set_timer(deadline)

    def _move_to(self, state: Lifecycle) -> None:
        before, self.state = self.state, state
        if (deadline := state.awaited_deadline) != before.awaited_deadline:
            self._set_timer(deadline)
        self._changed.set()
        self._changed.clear()
        if state.shown is not before.shown:
            self._on_shown(state.shown)
