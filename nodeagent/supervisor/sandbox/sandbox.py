"""What callers can ask of one sandbox."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from datetime import datetime
from typing import Any, TypeVar

from msgspec.structs import replace

from nodeagent.linux import aio
from nodeagent.model import status
from nodeagent.model.errors import (
    HaltedError,
    NodeagentError,
    SandboxStateError,
)
from nodeagent.model.hosts import HostPattern
from nodeagent.model.spec import Rule
from nodeagent.model.status import Outcome, Reason, SandboxInfo, State, Usage
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.audit.sandboxes import SandboxTrail, command_fields
from nodeagent.supervisor.planning.tightening import (
    LaunchContext,
)
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.builder import Building, SandboxBuilder
from nodeagent.supervisor.sandbox.commands.background import BackgroundProcess, BackgroundProcesses
from nodeagent.supervisor.sandbox.commands.command import Input, Invocation
from nodeagent.supervisor.sandbox.commands.commands import Execution
from nodeagent.supervisor.sandbox.commands.event_queue import EventQueue
from nodeagent.supervisor.sandbox.commands.output_log import OutputLog
from nodeagent.supervisor.sandbox.egress import SandboxEgress
from nodeagent.supervisor.sandbox.files.session import FileSession
from nodeagent.supervisor.sandbox.launch_io import LaunchIO
from nodeagent.supervisor.sandbox.lifecycle import Event, Phase, Request
from nodeagent.supervisor.sandbox.limits import open_files
from nodeagent.supervisor.sandbox.limits.calls import CallKind, OpenCalls
from nodeagent.supervisor.sandbox.limits.watchdog import GRACE_SECONDS
from nodeagent.supervisor.sandbox.own_files import OwnTree
from nodeagent.supervisor.sandbox.phases import PhaseRunner
from nodeagent.supervisor.sandbox.runtime import Runtime
from nodeagent.supervisor.sandbox.summary import Summary
from nodeagent.supervisor.volume.saved import Base

T = TypeVar("T")


class Sandbox:
    """A sandbox serves callers' requests, while its runner takes it through its phases."""

    def __init__(
        self,
        sandbox_id: str,
        context: LaunchContext,
        launch_io: LaunchIO,
        *,
        building: Building,
        builder: SandboxBuilder,
        egress: SandboxEgress,
        output: OutputLog,
        processes: BackgroundProcesses,
        trail: SandboxTrail,
        publish: Callable[[status.Event], None],
    ) -> None:
        self.id = sandbox_id
        self.egress = egress
        self.output = output
        self.processes = processes
        self.terminal = launch_io.terminal
        self.trail = trail
        self._calls = OpenCalls()
        self._summary = Summary(sandbox_id, context.plan, launch_io.waking, egress, publish)
        self._runner = PhaseRunner(
            context,
            launch_io,
            self._summary,
            building=building,
            builder=builder,
            egress=egress,
            output=output,
            processes=processes,
            trail=trail,
            activity=self.activity,
            catch_up=self.egress.refresh,
        )
        self._lifecycle, self._terms = self._runner.lifecycle, self._runner.terms

    @property
    def summary(self) -> SandboxInfo:
        """What is known without measuring. `describe` adds its usage and its verdicts."""
        return self._summary.info

    @property
    def context(self) -> LaunchContext:
        return self._terms.context

    @property
    def _runtime(self) -> Runtime | None:
        return self._runner.runtime

    @property
    def has_ended(self) -> bool:
        return self._lifecycle.state.phase is Phase.ENDED

    @property
    def is_ending(self) -> bool:
        """Whether it has been told to stop, its command has exited, or it has ended."""
        state = self._lifecycle.state
        return bool(state.reason) or state.phase in (Phase.TERMINATING, Phase.KILLING, Phase.ENDED)

    @property
    def is_busy(self) -> bool:
        """Whether it is starting, or a command or a copy runs in it, so that a drain waits."""
        if self.summary.state is State.PAUSED or self.has_ended:
            return False
        is_idle = self.summary.state is State.RUNNING and not self.summary.command
        calls = self._calls.open.total() - self._calls.open[CallKind.PORT_FORWARD]
        return not is_idle or bool(calls or self.processes.running)

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        """While this is open, the sandbox is not idle."""
        return self._calls.one_more(CallKind.WAIT)

    async def started(self) -> None:
        """Returns once the launch is over, and raises if the node could not carry it out."""
        await self._runner.started()

    async def ended(self) -> None:
        """Returns once no process of its workload is left. Its namespaces and cgroup may be."""
        await self._lifecycle.until(lambda state: state.phase is Phase.ENDED)

    async def until_stopped(self) -> NodeagentError:
        """Waits for an order to stop, and returns the error for a launch that it cuts short."""
        while not (reason := self._lifecycle.state.reason):
            await self._lifecycle.until(lambda state: bool(state.reason))
        if reason.reason is Reason.HALTED:
            return HaltedError(reason.message)
        return SandboxStateError(
            f"sandbox {self.id} was stopped while its image was being unpacked"
        )

    async def wait(self) -> None:
        """Returns once nothing of it is left on the host."""
        await asyncio.shield(self._runner.task)

    def usage(self) -> Usage:
        """Measures the sandbox, which may block until it has ended. Any thread may call this."""
        return self._runner.usage()

    def cpu_seconds(self) -> float | None:
        """Is cheap enough to poll on the event loop. Returns None if it cannot be read."""
        return self._runtime.meter.cgroup.cpu_seconds() if self._runtime else None

    async def describe(self) -> SandboxInfo:
        def measure() -> Usage:
            if runtime := self._runtime:
                runtime.meter.measure_sockets()
            return self.usage()

        if not (usage := self.summary.usage):
            await self.egress.refresh()
            usage = await fair_share.run(measure)
        usage = self.summary.usage or usage
        verdicts, used = self.egress.verdicts(), self.egress.used_tokens
        return replace(self.summary, usage=usage, egress=verdicts, used_tokens=used)

    def stop(self, reason: Outcome, grace: float = GRACE_SECONDS, actor: str = "") -> None:
        self._runner.stop(reason, grace, actor)

    def kill_ahead_of_stop(self) -> None:
        """Sends SIGKILL if it has started. `stop` must follow with no wait, and with no grace."""
        if self._runtime and self._lifecycle.state.is_past_start:
            self._runtime.jail.seal()

    async def set_paused(self, paused: bool, actor: str) -> None:
        runtime = await self._runner.runtime_for(Request.CONTROL, to_freeze=True)
        if await runtime.set_frozen(paused) and self._lifecycle.state.phase is Phase.RUNNING:
            await self.trail.record("pause" if paused else "unpause", actor=actor).attempted()

    async def set_timeout(self, seconds: float, actor: str) -> None:
        await self._runner.runtime_for(Request.CONTROL)
        self._terms.set_timeout(seconds)
        await self.trail.record("deadline", actor=actor, timeout_seconds=seconds).attempted()

    async def set_awake_timeout(self, seconds: float, actor: str) -> None:
        await self._runner.runtime_for(Request.CONTROL)
        self._terms.set_awake_timeout(seconds)
        row = self.trail.record("deadline", actor=actor, timeout_seconds=seconds, awake=True)
        await row.attempted()

    @contextlib.asynccontextmanager
    async def own_files(self, *, held_still: bool) -> AsyncIterator[tuple[Base, list[OwnTree]]]:
        """Gives what it started from, and its trees. Use them inside `while_running`."""
        with self._calls.one_more(CallKind.SAVE if held_still else CallKind.DIFF):
            runtime = await self._runner.runtime_for(Request.CONTROL, to_freeze=held_still)
            with runtime.own_files.opened(self.context.plan, runtime.jail) as trees:
                async with runtime.held_still() if held_still else contextlib.nullcontext():
                    yield runtime.own_files.base, trees

    async def while_running(self, work: Coroutine[Any, Any, T]) -> T:
        """Gives the work up if the sandbox begins to end, since its files then change and go."""
        working, ending = aio.spawn(work), aio.spawn(self._lifecycle.until_past(Phase.RUNNING))
        try:
            await asyncio.wait([working, ending], return_when=asyncio.FIRST_COMPLETED)
        finally:
            await aio.seen_through(aio.cancel(working, ending))
        if refusal := self._lifecycle.state.refusal(Request.CONTROL):
            raise SandboxStateError(f"sandbox {self.id} {refusal}")
        return working.result()

    def end_as_hibernated(self, actor: str, awake_deadline: datetime | None) -> None:
        """Kills it while it is held still, so that nothing happens after what has been saved."""
        if self._runtime and self._lifecycle.state.phase is Phase.RUNNING:
            self._summary.note(awake_deadline=awake_deadline)
            self.stop(outcomes.HIBERNATED, 0, actor)
            self._runtime.jail.seal()

    def stay_awake(self, warning: str = "") -> None:
        """Lets a sandbox that was found idle go on, until it has been so for as long again."""
        self._terms.stay_awake(warning)

    async def revise(self, context: LaunchContext) -> None:
        """Brings its rules, credentials and caps under a new policy or config."""
        self._terms.context = context
        self._lifecycle.report(Event.POLICY_CHANGED)
        await self._lifecycle.until_past(Phase.SPAWNING)
        # In an earlier phase, the runner applies it before the command starts.
        if self._runtime and self._lifecycle.state.is_alive:
            await self._terms.apply(self._runtime)
            if self.egress.inherits_a_governed_host:  # A sandbox could keep the caller waiting.
                aio.spawn(self._tell_browsers(self._runtime))

    async def signal(self, number: int, exec_id: str, actor: str) -> None:
        (await self._runner.runtime_for(Request.SIGNAL)).commands.signal(number, exec_id)
        await self.trail.record("signal", actor=actor, signal=number).attempted()

    async def exec(
        self,
        invocation: Invocation,
        source: Input | None,
        events: EventQueue,
        timeout: float | None = None,
    ) -> Execution:
        async def take_last_verdicts() -> None:
            await self.egress.refresh()
            self.egress.unsubscribe(events.add_verdict)

        purpose = command_fields(invocation.argv)
        with contextlib.ExitStack() as counted:
            counted.enter_context(self._calls.one_more(CallKind.EXEC))
            async with self._entering(invocation.actor, **purpose) as runtime:
                execution = await runtime.commands.exec(
                    invocation, source, events, timeout, take_last_verdicts
                )
            until_ended = counted.pop_all()
        execution.outcome.add_done_callback(lambda _: until_ended.close())
        self.egress.subscribe(events.add_verdict)
        return execution

    async def spawn(
        self, invocation: Invocation, timeout: float | None, *, has_input: bool
    ) -> BackgroundProcess:
        async def execute(process: BackgroundProcess) -> Execution:
            purpose = command_fields(invocation.argv) | {"process": process.id}
            with self._calls.one_more(CallKind.EXEC):
                async with self._entering(invocation.actor, **purpose) as runtime:
                    return await runtime.commands.exec(
                        invocation, process.input(), process.output, timeout, exec_id=process.id
                    )

        return await self.processes.start(invocation, execute, has_input=has_input)

    @contextlib.asynccontextmanager
    async def file_session(
        self, actor: str, *, keeps: bool = False, **purpose: str
    ) -> AsyncIterator[FileSession]:
        """`purpose` is what the audit trail says of the copy."""
        async with contextlib.AsyncExitStack() as held:
            held.enter_context(self._calls.one_more(CallKind.COPY))
            async with self._entering(actor, **purpose) as runtime:
                session = await held.enter_async_context(runtime.file_session(keeps=keeps))
            yield session

    @contextlib.asynccontextmanager
    async def connection_to(self, port: int, actor: str) -> AsyncIterator[socket.socket]:
        with self._calls.one_more(CallKind.PORT_FORWARD):
            async with self._entering(actor, port_forward=port) as runtime:
                connection = await runtime.jail.connect(port)
            with connection:
                yield connection

    async def set_egress(self, rules: tuple[Rule, ...], actor: str) -> None:
        runtime = await self._runner.runtime_for(Request.CONTROL)
        await self.egress.set_rules(rules, actor)
        if any(rule.governs for rule in rules):
            await self._tell_browsers(runtime)

    async def allow_egress(self, host: HostPattern, seconds: float, actor: str) -> None:
        await self._runner.runtime_for(Request.CONTROL)
        await self.egress.allow(host, seconds, actor)

    async def _tell_browsers(self, runtime: Runtime) -> None:
        if not self._lifecycle.state.refusal(Request.ENTER):
            await runtime.tell_browsers_of_roots()

    @contextlib.asynccontextmanager
    async def _entering(self, actor: str, **purpose: Any) -> AsyncIterator[Runtime]:
        """Runs the block once the audit trail says that the caller has entered the sandbox."""
        await self._runner.runtime_for(Request.ENTER)
        open_files.require_room_for_call()
        async with self.trail.record("exec", actor=actor, **purpose).before():
            yield await self._runner.runtime_for(Request.ENTER)  # It may have been paused since.

    def activity(self) -> object | None:
        """Gives a value that changes whenever something happens, or None while it is in use."""
        if not self._runtime or self.summary.state is State.PAUSED or self._calls.open.total():
            return None
        streams = self._runtime.commands.bytes_typed, self.output.end, self.processes.bytes_written
        return self._calls.begun, *streams, *self.egress.totals.values()
