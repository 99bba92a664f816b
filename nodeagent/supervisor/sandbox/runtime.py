"""Acts on the processes of a sandbox that has been built."""

import asyncio

from nodeagent.ipc.launcher import Exited
from nodeagent.linux import aio
from nodeagent.model.plan import Plan
from nodeagent.model.status import Outcome
from nodeagent.supervisor.sandbox.builder import BuiltSandbox
from nodeagent.supervisor.sandbox.command import Invocation, Sink
from nodeagent.supervisor.sandbox.commands import OWN, Commands
from nodeagent.supervisor.sandbox.launch_io import LaunchIO
from nodeagent.supervisor.sandbox.lifecycle import Event, Freezer, Phase
from nodeagent.supervisor.sandbox.meter import Meter
from nodeagent.supervisor.sandbox.tracker import LifecycleTracker


class Runtime:
    """A runtime starts, freezes, terminates and kills the processes of one sandbox.

    `Sandbox` says when, and the runtime reports what comes of it to the lifecycle.
    """

    def __init__(
        self, built: BuiltSandbox, plan: Plan, env: dict[str, str], lifecycle: LifecycleTracker
    ) -> None:
        self.jail = jail = built.jail
        self.cgroup = built.cgroup
        self.quota = built.quota
        self.meter = Meter(built.cgroup, jail.scratch, jail.holder_pid)
        self.commands = Commands(jail, self.meter, plan.limits, env, lambda: lifecycle.state.reason)
        self.is_left_standing = False
        """Whether `kill` found only PID 1 left, and did not wait for it to go."""
        self._plan = plan
        self._lifecycle = lifecycle
        self._own_streams: asyncio.Task[Exited | None] | None = None
        self._all_dead: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def spawn(self, launch_io: LaunchIO, output: Sink) -> Outcome | None:
        """Starts the sandbox's own command, if any. Returns an outcome if it cannot be executed."""
        plan, exits = self._plan, [self.jail.collapsed]
        if plan.command:
            invocation = Invocation(plan.command, cwd=plan.cwd, terminal=launch_io.terminal)
            if isinstance(command := await self.commands.start(OWN, invocation), Outcome):
                self._lifecycle.report(Event.FAILED)
                return command
            sinks = [output, launch_io.events] if launch_io.events else [output]
            # Other processes may still write to its streams in their grace period.
            streams = command.run(launch_io.input, sinks, self._all_dead)
            self._own_streams = asyncio.create_task(streams)
            exits.append(command.exited)
        self._lifecycle.report(Event.SPAWNED)
        for each in exits:
            each.add_done_callback(lambda _: self._lifecycle.report(Event.EXITED))
        return None

    async def set_frozen(self, frozen: bool) -> bool:
        """Returns whether that changed anything. No other change may be under way."""
        if self._lifecycle.state.freezer is (Freezer.FROZEN if frozen else Freezer.THAWED):
            return False
        self._lifecycle.report(Event.FREEZE_BEGUN if frozen else Event.THAW_BEGUN)
        await aio.seen_through(self._move_freezer(frozen))
        return True

    async def terminate(self) -> None:
        """Sends every process SIGTERM, and returns once they have exited or their time is up."""
        await self._thaw()
        terminating = asyncio.create_task(self.jail.terminate_all())
        terminating.add_done_callback(lambda _: self._lifecycle.report(Event.ALL_EXITED))
        await self._lifecycle.until_past(Phase.TERMINATING)
        await aio.cancel(terminating)

    async def kill(self, *, may_leave_standing: bool) -> Outcome:
        """Returns the outcome, once no process of the workload is left and usage is final."""
        self.jail.seal()  # Before the count: the workload may have taken PID 1 over.
        self.is_left_standing = may_leave_standing and self.commands.have_left_nothing
        if self.is_left_standing:
            await self._thaw()
        else:
            await asyncio.gather(self.jail.kill(), self._thaw())
        self._all_dead.set_result(None)
        exited = await self._own_streams if self._own_streams else self.jail.collapsed.result()
        used = exited or Exited(0, 0)
        if self.is_left_standing:  # Then it has a cgroup, whose counters are quickly read.
            self.meter.finish(used.cpu_seconds, used.peak_bytes)
        else:
            await asyncio.to_thread(self.meter.finish, used.cpu_seconds, used.peak_bytes)
        return self.commands.judge_own(exited, was_stopped=self._lifecycle.state.was_stopped)

    async def _thaw(self) -> None:
        """A frozen process takes no SIGTERM, and on cgroup v1 not even SIGKILL."""
        await self._lifecycle.until(lambda state: state.is_freezer_settled)
        await self.set_frozen(False)

    async def _move_freezer(self, frozen: bool) -> None:
        try:
            await asyncio.to_thread(self.cgroup.set_frozen, frozen)
        except BaseException:
            self._lifecycle.report(Event.FREEZER_FAILED)
            raise
        self._lifecycle.report(Event.FREEZER_SETTLED)
