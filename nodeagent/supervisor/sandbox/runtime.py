"""Acts on the processes of a sandbox that has been built."""

import asyncio
import contextlib
import functools
import logging
import os
import signal
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from nodeagent.ipc.init import ProtocolError
from nodeagent.linux import aio
from nodeagent.linux.mountinfo import is_within
from nodeagent.model.errors import HostError, NodeagentError, SandboxStateError
from nodeagent.model.plan import WORKSPACE, MountKind, Plan
from nodeagent.model.status import Outcome
from nodeagent.supervisor.sandbox.builder import REPLY_SECONDS, BuiltSandbox
from nodeagent.supervisor.sandbox.commands.command import Command, Invocation, Sink
from nodeagent.supervisor.sandbox.commands.commands import OWN, Commands
from nodeagent.supervisor.sandbox.files import browser_trust
from nodeagent.supervisor.sandbox.files.session import FileSession
from nodeagent.supervisor.sandbox.files.writing import Writer
from nodeagent.supervisor.sandbox.launch_io import LaunchIO
from nodeagent.supervisor.sandbox.lifecycle import Event, Freezer, Phase, Request, Stop
from nodeagent.supervisor.sandbox.limits.meter import Meter
from nodeagent.supervisor.sandbox.limits.watchdog import GRACE_SECONDS
from nodeagent.supervisor.sandbox.suspending import Suspension
from nodeagent.supervisor.sandbox.tracker import LifecycleTracker

FREEZE_SECONDS = 10

_log = logging.getLogger(__name__)

_MOUNTS_OF_THE_NODE = (MountKind.HOST, MountKind.VOLUME)
_OWN_MOUNTS = (MountKind.TEMPORARY, MountKind.VOLUME)
_CLEAN_UP_SECONDS = 0.25
"""How long a kill waits for an upload under way to remove its unfinished file."""
_ANSWER_SECONDS = 0.5
"""How long a kill waits for init to say whether any other process is left."""
_SET_UP_SECONDS = 10
"""How long a launch waits for files that it writes in the sandbox, as a kept one may be slow."""


class Runtime:
    """A runtime starts, freezes, terminates and kills the processes of one sandbox.

    `PhaseRunner` says when, and the runtime reports what comes of it to the lifecycle.
    """

    def __init__(
        self, built: BuiltSandbox, plan: Plan, env: dict[str, str], lifecycle: LifecycleTracker
    ) -> None:
        self.jail = jail = built.jail
        self.cgroup = built.cgroup
        self.own_files = built.own_files
        self.quota = built.quota
        self.layer_quota = built.layer_quota
        self.held_quota = built.held_quota
        self.guards = built.guards
        self.meter = Meter(built.cgroup, jail.handles, jail.init_pid, jail.kernel_pid)
        self.commands = Commands(jail, self.meter, plan.limits, env, plan.exec_cwd, lifecycle)
        self.is_left_standing = False
        """Whether `kill` found only PID 1 left, and did not wait for it to go."""
        self._plan = plan
        self._untold_roots = built.own_roots
        self._lifecycle = lifecycle
        self._own_streams: asyncio.Task[int | None] | None = None
        self._all_dead: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def spawn(self, launch_io: LaunchIO, output: Sink) -> Outcome | None:
        """Starts the sandbox's own command, if any. Returns an outcome if it cannot be executed."""
        plan = self._plan
        # Any root but the first is the operator's.
        if plan.inspected or plan.budget or len(self._untold_roots) > 1:
            with self._killing_when_overdue():
                await self.tell_browsers_of_roots()
        if missing := _directories_to_make(plan):
            with self._killing_when_overdue():
                await self._make_directories(missing)
        exits: list[asyncio.Future[Any]] = [self.jail.collapsed]
        if plan.command:
            invocation = Invocation(plan.command, cwd=plan.cwd, terminal=launch_io.terminal)
            if isinstance(command := await self._start_own(invocation), Outcome):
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

    async def tell_browsers_of_roots(self) -> None:
        """Has Chromium trust the sandbox's own roots. If it cannot be told, all else goes on."""
        if not (roots := self._untold_roots):
            return
        env, mounts = self._plan.env, self._plan.mounts
        try:
            async with self._brief_file_session() as session:
                install = functools.partial(
                    browser_trust.install, session.calls, roots, env, mounts
                )
                self.own_files.written_by_node += filter(None, [await session.run(install)])
        except (OSError, NodeagentError, ProtocolError) as error:
            _log.info("Chromium will not trust a sandbox's own roots: %r", error)
        else:
            self._untold_roots = ()

    async def _make_directories(self, paths: list[str]) -> None:
        """If one cannot be made, each command that needs it says so."""
        with contextlib.suppress(OSError, NodeagentError, ProtocolError):
            async with self._brief_file_session() as session:
                writer = Writer(session.calls, allows_unnamed=False)
                for path in paths:
                    await session.run(functools.partial(writer.make_directories, os.fsencode(path)))

    @contextlib.asynccontextmanager
    async def _brief_file_session(self) -> AsyncIterator[FileSession]:
        patience = min(self._start_seconds or _SET_UP_SECONDS, _SET_UP_SECONDS)
        async with asyncio.timeout(patience), self.file_session() as session:
            yield session

    async def _start_own(self, invocation: Invocation) -> Command | Outcome:
        with self._killing_when_overdue():
            return await self.commands.start(OWN, invocation, self._start_seconds)

    @property
    def _start_seconds(self) -> float | None:
        """The sandbox's timeout does not wait for an init that does not answer."""
        timeout = self._plan.limits.timeout_seconds
        return timeout and max(timeout, GRACE_SECONDS)

    @contextlib.contextmanager
    def _killing_when_overdue(self) -> Iterator[None]:
        """Keeps a stop from waiting for an init that does not answer."""

        async def kill_when_overdue() -> None:
            await self._lifecycle.until(lambda state: state.stop is Stop.OVERDUE)
            self.jail.seal()

        killer = asyncio.create_task(kill_when_overdue())
        try:
            yield
        finally:
            killer.cancel()

    def file_session(
        self, *, keeps: bool = False
    ) -> contextlib.AbstractAsyncContextManager[FileSession]:
        # A rootless supervisor cannot see init's unnamed files, so the quota would miss them.
        is_hidden = (
            bool(self.quota or self.layer_quota or self.held_quota) and self.jail.uid is None
        )
        return self.commands.file_session(allows_unnamed_files=not is_hidden, keeps=keeps)

    async def set_frozen(self, frozen: bool) -> bool:
        """Returns whether that changed anything. No other change may be under way."""
        if self._lifecycle.state.freezer is (Freezer.FROZEN if frozen else Freezer.THAWED):
            return False
        self._lifecycle.report(Event.FREEZE_BEGUN if frozen else Event.THAW_BEGUN)
        await aio.seen_through(self._move_freezer(frozen))
        return True

    @contextlib.asynccontextmanager
    async def held_still(self) -> AsyncIterator[None]:
        """Runs the block while the workload stands still. No other change may be under way."""
        lifecycle, suspension = self._lifecycle, Suspension()
        was_paused = lifecycle.state.freezer is Freezer.FROZEN

        async def let_go() -> None:
            try:
                await aio.in_reserved_thread(suspension.resume)
                if lifecycle.state.phase is Phase.RUNNING and not was_paused:
                    await self._thaw()
            finally:
                lifecycle.report(Event.HOLD_ENDED)

        lifecycle.report(Event.HOLD_BEGUN)
        try:
            if self.cgroup.freezer_file():
                await self.set_frozen(True)
            else:
                stopping = asyncio.to_thread(
                    suspension.stop_all, self.jail.init_pid, FREEZE_SECONDS
                )
                await aio.seen_through(stopping)
            yield
        finally:
            await aio.seen_through(let_go())

    async def terminate(self) -> None:
        """Sends every process SIGTERM, and returns once they have exited or their time is up."""
        await self._thaw()
        await self.commands.end_file_sessions(patience=0)
        lifecycle, init = self._lifecycle, self.jail.init
        # A busy node may be late to ask or to hear, and a busy sandbox's init late to act.
        all_ended = init.terminate_all(on_sent=lifecycle.restart_grace)
        lifecycle.restart_grace()
        lifecycle.before_deadline = init.catch_up

        def report(_: object) -> None:
            if lifecycle.state.phase is Phase.TERMINATING:
                lifecycle.report(Event.ALL_EXITED)

        all_ended.add_done_callback(report)
        await lifecycle.until_past(Phase.TERMINATING)

    async def kill(self, *, may_leave_standing: bool) -> Outcome:
        """Returns the outcome, once no process of the workload is left and usage is final."""
        if not self._lifecycle.state.must_die_at_once:
            await self.commands.end_file_sessions(_CLEAN_UP_SECONDS)
        has_node_files = any(mount.kind in _MOUNTS_OF_THE_NODE for mount in self._plan.mounts)
        may_leave_standing = may_leave_standing and self.commands.have_ended
        if self._plan.isolation.own_kernel:
            # The host cannot count its processes. If init lies, they can reach nothing as they die.
            is_harmless = may_leave_standing and not has_node_files and self.meter.is_small()
            self.is_left_standing = is_harmless and await self._init_says_it_is_alone()
            self.jail.seal()
        else:
            if has_node_files:  # Before the count, as a taken-over init could write there.
                self.jail.seal()
            else:  # With its egress closed it reaches nothing, and its death would slow the reply.
                asyncio.get_running_loop().call_later(REPLY_SECONDS, self.jail.seal)
            if may_leave_standing and not self._plan.image:  # Its layer may take long to erase.
                self.is_left_standing = self.meter.is_bare(self.jail.idle_tasks)
        if self.is_left_standing:
            await self._thaw()
        else:
            await asyncio.gather(self.jail.kill(), self._thaw())
        self._all_dead.set_result(None)
        if self._own_streams:
            status = await self._own_streams
        else:
            status = signal.SIGKILL if self.jail.collapsed.result() else None
        reaped = None if self.is_left_standing else self.jail.collapsed.result()
        if self.meter.is_quick:
            self.meter.finish(reaped)
        else:
            await aio.in_reserved_thread(self.meter.finish, reaped)
        return self.commands.judge_own(status, has_command=bool(self._plan.command))

    async def _init_says_it_is_alone(self) -> bool:
        if self._lifecycle.state.must_die_at_once:
            return False
        answered, _ = await asyncio.wait([self.jail.init.ping()], timeout=_ANSWER_SECONDS)
        return any(each.result() == 0 for each in answered)

    async def _thaw(self) -> None:
        """A frozen process takes no SIGTERM, and on cgroup v1 not even SIGKILL."""
        await self._lifecycle.until(lambda state: state.is_freezer_settled)
        await self.set_frozen(False)

    async def _move_freezer(self, frozen: bool) -> None:
        try:
            await (self._freeze() if frozen else aio.in_reserved_thread(self.cgroup.thaw))
        except BaseException:
            self._lifecycle.report(Event.FREEZER_FAILED)
            raise
        self._lifecycle.report(Event.FREEZER_SETTLED)

    async def _freeze(self) -> None:
        """Returns once every process is frozen. If it gives up, all are thawed."""
        deadline, pause = time.monotonic() + FREEZE_SECONDS, 0.001
        try:
            while not await aio.in_reserved_thread(self.cgroup.freeze):
                if refusal := self._lifecycle.state.refusal(Request.CONTROL):
                    raise SandboxStateError(f"the sandbox {refusal}")
                if time.monotonic() > deadline:
                    raise HostError(
                        "a process of the sandbox is stuck in the kernel and cannot be paused"
                    )
                await asyncio.sleep(pause := min(2 * pause, 0.02))
        except Exception:
            await aio.in_reserved_thread(self.cgroup.thaw)
            raise


def _directories_to_make(plan: Plan) -> list[str]:
    """Returns the working directories that lie in a mount of the sandbox's own."""
    found = []
    for path in sorted({plan.cwd, plan.exec_cwd} - {WORKSPACE}):
        around = (mount for mount in plan.mounts if is_within(path, mount.at))
        nearest = max(around, key=lambda mount: len(mount.at), default=None)
        if nearest and nearest.at != path and nearest.kind in _OWN_MOUNTS:
            found.append(path)
    return found
