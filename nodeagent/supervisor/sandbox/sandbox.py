"""One sandbox, from its plan to its outcome."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from nodeagent.linux import aio
from nodeagent.model import status
from nodeagent.model.errors import (
    HaltedError,
    HostError,
    NodeagentError,
    SandboxStateError,
    shortage,
)
from nodeagent.model.hosts import HostPattern
from nodeagent.model.spec import Rule, Spec
from nodeagent.model.status import EXIT_FAILED, Outcome, Reason, SandboxInfo, State, Usage
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.audit.sandboxes import SandboxTrail, command_fields
from nodeagent.supervisor.audit.trail import Receipt
from nodeagent.supervisor.guards.keeper import GuardKeeper
from nodeagent.supervisor.planning.tightening import (
    LaunchContext,
    lowered_caps,
    moved_deadline,
    require_may_stay_awake,
    with_wake_terms,
)
from nodeagent.supervisor.sandbox import disk_limits, open_files, outcomes
from nodeagent.supervisor.sandbox.background import BackgroundProcess, BackgroundProcesses
from nodeagent.supervisor.sandbox.builder import Building, SandboxBuilder
from nodeagent.supervisor.sandbox.calls import CallKind, OpenCalls
from nodeagent.supervisor.sandbox.command import Input, Invocation
from nodeagent.supervisor.sandbox.commands import Execution
from nodeagent.supervisor.sandbox.egress import SandboxEgress
from nodeagent.supervisor.sandbox.event_queue import EventQueue
from nodeagent.supervisor.sandbox.files.session import FileSession
from nodeagent.supervisor.sandbox.launch_io import LaunchIO
from nodeagent.supervisor.sandbox.lifecycle import Event, Phase, Request
from nodeagent.supervisor.sandbox.output_log import OutputLog
from nodeagent.supervisor.sandbox.own_files import OwnTree
from nodeagent.supervisor.sandbox.runtime import Runtime
from nodeagent.supervisor.sandbox.tracker import LifecycleTracker
from nodeagent.supervisor.sandbox.watchdog import GRACE_SECONDS, Watchdog
from nodeagent.supervisor.volume.saved import Base

_log = logging.getLogger(__name__)

T = TypeVar("T")


class Sandbox:
    """A sandbox serves callers' requests, while a task of its own takes it through its phases.

    lifecycle.py decides which phase comes next, and which requests may be served in each.
    """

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
        plan = context.plan
        self.id = sandbox_id
        self.context = context
        self.egress = egress
        self.output = output
        self.processes = processes
        self.terminal = launch_io.terminal
        self.summary = SandboxInfo(
            id=sandbox_id,
            agent=plan.agent,
            session=plan.session,
            state=State.STARTING,
            command=plan.command,
            created=launch_io.waking.info.created if launch_io.waking else datetime.now(UTC),
            isolation=plan.isolation,
            limits=plan.limits,
            warnings=plan.warnings,
            team=plan.team,
            labels=plan.labels,
            snapshot=plan.snapshot,
            hibernate=plan.hibernate,
            budget_tokens=egress.budget_tokens,
            used_tokens=egress.used_tokens,
            awake_timeout_hibernates=plan.awake_timeout_hibernates,
            explicit_wake=plan.explicit_wake,
        )
        """What is known without measuring. `describe` adds its usage and its verdicts."""
        self._builder = builder
        self.trail = trail
        self._hibernator = launch_io.hibernator if plan.hibernate else None
        self._publish = publish
        self._lifecycle = LifecycleTracker(launch_io.lease_keeper, self._show)
        self._watchdog = Watchdog(self.stop, self.activity, self._on_idle)
        self._runtime: Runtime | None = None
        self._calls = OpenCalls()
        self._start_error: NodeagentError | None = None
        self._life = aio.spawn(self._live(context, building, launch_io))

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
        await self._lifecycle.until(lambda state: state.is_past_start)
        if self._start_error:
            raise self._start_error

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
        await asyncio.shield(self._life)

    def usage(self) -> Usage:
        """Measures the sandbox, which may block until it has ended. Any thread may call this."""
        runtime = self._runtime
        if final := self.summary.usage:
            return final
        measured = runtime.meter.sample() if runtime else {}
        measured["volume_bytes"] = runtime.quota.size if runtime and runtime.quota else 0
        if runtime and (in_layers := disk_limits.bytes_in_layers(runtime)):
            measured["disk_bytes"] = measured.get("disk_bytes", 0) + in_layers
        return msgspec.convert(measured | self.egress.totals, Usage, strict=False)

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
        if self._runtime:
            self._runtime.commands.note_exits()
        self._lifecycle.stop(reason, grace, actor)

    def kill_ahead_of_stop(self) -> None:
        """Sends SIGKILL if it is running. `stop` must follow with no wait, and with no grace."""
        if self._runtime and self._lifecycle.state.is_alive:
            self._runtime.jail.seal()

    async def set_paused(self, paused: bool, actor: str) -> None:
        runtime = await self._runtime_for(Request.CONTROL, to_freeze=True)
        if await runtime.set_frozen(paused) and self._lifecycle.state.phase is Phase.RUNNING:
            await self.trail.record("pause" if paused else "unpause", actor=actor).attempted()

    async def set_timeout(self, seconds: float, actor: str) -> None:
        await self._runtime_for(Request.CONTROL)
        caps = moved_deadline(self.summary.limits, self._watchdog.age, seconds, self.context.policy)
        self._set_caps(caps)
        await self.trail.record("deadline", actor=actor, timeout_seconds=seconds).attempted()

    async def set_awake_timeout(self, seconds: float, actor: str) -> None:
        await self._runtime_for(Request.CONTROL)
        require_may_stay_awake(seconds, self.context.policy)
        self._stay_awake_for(seconds)
        self._update()
        row = self.trail.record("deadline", actor=actor, timeout_seconds=seconds, awake=True)
        await row.attempted()

    @contextlib.asynccontextmanager
    async def own_files(self, *, held_still: bool) -> AsyncIterator[tuple[Base, list[OwnTree]]]:
        """Gives what it started from, and its trees. Use them inside `while_running`."""
        with self._calls.one_more(CallKind.SAVE if held_still else CallKind.DIFF):
            runtime = await self._runtime_for(Request.CONTROL, to_freeze=held_still)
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
            self.summary = replace(self.summary, awake_deadline=awake_deadline)
            self.stop(outcomes.HIBERNATED, 0, actor)
            self._runtime.jail.seal()

    def stay_awake(self, warning: str = "") -> None:
        """Lets a sandbox that was found idle go on, until it has been so for as long again."""
        self._watchdog.watch_idleness_anew()
        if warning and self._lifecycle.state.is_alive:
            self._update(warnings=(*self.context.plan.warnings, warning))

    async def revise(self, context: LaunchContext) -> None:
        """Brings its rules, credentials and caps under a new policy or config."""
        self.context = context
        self._lifecycle.report(Event.POLICY_CHANGED)
        await self._lifecycle.until_past(Phase.SPAWNING)
        # In an earlier phase, `_prepare` applies it before the command starts.
        if self._runtime and self._lifecycle.state.is_alive:
            await self._apply_context(self._runtime)
            if self.egress.inherits_a_governed_host:  # A sandbox could keep the caller waiting.
                aio.spawn(self._tell_browsers(self._runtime))

    async def signal(self, number: int, exec_id: str, actor: str) -> None:
        (await self._runtime_for(Request.SIGNAL)).commands.signal(number, exec_id)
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
        runtime = await self._runtime_for(Request.CONTROL)
        await self.egress.set_rules(rules, actor)
        if any(rule.governs for rule in rules):
            await self._tell_browsers(runtime)

    async def allow_egress(self, host: HostPattern, seconds: float, actor: str) -> None:
        await self._runtime_for(Request.CONTROL)
        await self.egress.allow(host, seconds, actor)

    async def _tell_browsers(self, runtime: Runtime) -> None:
        if not self._lifecycle.state.refusal(Request.ENTER):
            await runtime.tell_browsers_of_roots()

    async def _runtime_for(self, request: Request, *, to_freeze: bool = False) -> Runtime:
        """Waits for the launch and any hold to be over, and raises if the request is refused."""
        await self._lifecycle.until(
            lambda state: state.is_ready_to_freeze if to_freeze else state.is_ready_for_requests
        )
        self._lifecycle.check_lease()
        if refusal := self._lifecycle.state.refusal(request):
            raise SandboxStateError(f"sandbox {self.id} {refusal}")
        assert self._runtime
        return self._runtime

    @contextlib.asynccontextmanager
    async def _entering(self, actor: str, **purpose: Any) -> AsyncIterator[Runtime]:
        """Runs the block once the audit trail says that the caller has entered the sandbox."""
        await self._runtime_for(Request.ENTER)
        open_files.require_room_for_call()
        async with self.trail.record("exec", actor=actor, **purpose).before():
            yield await self._runtime_for(Request.ENTER)  # It may have been paused since.

    async def _live(self, first: LaunchContext, building: Building, launch_io: LaunchIO) -> None:
        self._update()
        if launch_io.events:
            self.egress.subscribe(launch_io.events.add_verdict)
        # The row goes to disk while the sandbox is being built.
        version = first.policy.version if first.policy else 0
        audited = self.trail.launch(first.plan, version, is_waking=bool(launch_io.waking))
        remains = None
        try:
            async with contextlib.AsyncExitStack() as held:
                built = await held.enter_async_context(building)
                env, stack = first.plan.env | self.egress.env, built.jail.network_stack
                runtime = self._runtime = Runtime(built, first.plan, env, self._lifecycle)
                isolation = replace(first.plan.isolation, host_uid=built.uid, network_stack=stack)
                warnings = self.summary.warnings + built.warnings
                self.summary = replace(self.summary, isolation=isolation, warnings=warnings)
                self._lifecycle.report(Event.BUILT)
                outcome = await self._run(runtime, launch_io, audited)
                outcome = await disk_limits.judge_layers(runtime, outcome, self.usage)
                if runtime.is_left_standing:  # Most of a short run would go on taking it down.
                    await built.marks.aclose()
                    remains = held.pop_all()
            outcome = await self._final_outcome(runtime, outcome)
        except Exception as error:
            self._lifecycle.report(Event.FAILED)
            outcome = self._outcome_of_failure(_as_node_error(error, self.id))
        await self._end(outcome, launch_io)
        if remains:
            await self._builder.take_down(remains)

    async def _run(self, runtime: Runtime, launch_io: LaunchIO, audited: Receipt) -> Outcome:
        """Does the work of each phase that the lifecycle passes through, up to KILLING."""
        lifecycle, not_executed = self._lifecycle, None
        guarding = [aio.spawn(self._keep_guarded(runtime.guards))] if runtime.guards else []
        try:
            await self._prepare(runtime, launch_io, audited)
            age = _age_of(launch_io.waking.info) if launch_io.waking else 0
            if lifecycle.state.phase is Phase.SPAWNING:
                self._note_deadline(age)
                self._begin_awake_time(launch_io)
                not_executed = await runtime.spawn(launch_io, self.output)
            if lifecycle.state.is_alive:
                quotas = disk_limits.watched(runtime)
                self._watchdog.start(runtime.meter, quotas, self.summary.limits, age)
                self._note_deadline(age)
                self._begin_awake_time(launch_io)
                await lifecycle.until_past(Phase.RUNNING)
            if lifecycle.state.phase is Phase.TERMINATING:
                await runtime.terminate()
        except Exception:
            lifecycle.report(Event.FAILED)
            raise
        finally:
            # An image stays in use, and a uid and the id taken, for as long as the jail stands.
            # So do placeholders and held changes.
            is_needed = self.summary.isolation.image or self.summary.hibernate
            is_needed = is_needed or bool(runtime.guards or runtime.held_quota)
            may_stand = self._builder.has_spare_resources() and not is_needed
            async with self._watchdog.closing():
                outcome = await runtime.kill(may_leave_standing=may_stand)
            await self.egress.close()
            if guarding:
                await aio.cancel(*guarding)
        return not_executed or outcome

    async def _keep_guarded(self, guards: GuardKeeper) -> None:
        """Has a guard made again, with the workload frozen, when the host takes it away."""
        path = "a path"
        try:
            while True:
                path = await guards.until_lost()
                if guards.why_not_renewable:
                    raise HostError(guards.why_not_renewable)
                runtime = await self._runtime_for(Request.CONTROL, to_freeze=True)
                async with runtime.held_still():
                    try:
                        await guards.renew()
                    except Exception as error:  # It is killed before it is let go.
                        self.stop(outcomes.unguarded(path, _as_node_error(error, self.id)), 0)
                        runtime.jail.seal()
                        return
                self.trail.record("guard", path=path)
        except Exception as error:
            self.stop(outcomes.unguarded(path, _as_node_error(error, self.id)), 0)

    async def _prepare(self, runtime: Runtime, launch_io: LaunchIO, audited: Receipt) -> None:
        await self.egress.open(runtime.jail.handles, runtime.jail.connect)
        runtime.jail.handles.store_soon()
        await audited.synced()
        if halt := self._lifecycle.state.halt_before_start:
            raise HaltedError(halt.message)
        if launch_io.on_built:
            await launch_io.on_built(self.id)
        self._lifecycle.check_lease()
        while self._lifecycle.state.phase is Phase.PREPARING:
            if self._lifecycle.state.is_outdated:
                await self._apply_context(runtime)
            else:
                self._lifecycle.report(Event.PREPARED)

    async def _apply_context(self, runtime: Runtime) -> None:
        self._lifecycle.report(Event.POLICY_TAKEN_UP)
        await self.egress.revise(context := self.context)
        if self.egress.budget_tokens != self.summary.budget_tokens and not self.has_ended:
            self._update(budget_tokens=self.egress.budget_tokens)
        if context.policy and not self.has_ended:
            self._bound_awake_time(context.policy.spec)
        caps = lowered_caps(self.summary.limits, context)
        if caps != self.summary.limits and not self.has_ended:
            runtime.commands.set_caps(caps)
            self._set_caps(caps)
            host_caps = self._builder.host_caps(context.plan, caps)
            await aio.in_reserved_thread(runtime.cgroup.apply, host_caps)

    def _set_caps(self, caps: status.Caps) -> None:
        self._watchdog.set_caps(caps)
        self.summary = replace(self.summary, limits=caps)
        if self._lifecycle.state.is_alive:
            self._note_deadline(self._watchdog.age)
        self._update()

    def _bound_awake_time(self, policy: Spec) -> None:
        before = self.summary
        self.summary = with_wake_terms(before, policy)
        most, left = policy.awake_timeout, _seconds_until(before.awake_deadline)
        if most and self._lifecycle.state.is_alive and (left is None or left > most):
            self._stay_awake_for(most)
        if self.summary != before:
            self._update()

    def _begin_awake_time(self, launch_io: LaunchIO) -> None:
        """One that idled or was drained goes on with the time that it has left."""
        left = _seconds_until(launch_io.waking.info.awake_deadline) if launch_io.waking else None
        if seconds := left or self.summary.limits.awake_timeout_seconds:
            policy = self.context.policy
            self._stay_awake_for(min(seconds, (policy and policy.spec.awake_timeout) or seconds))

    def _stay_awake_for(self, seconds: float) -> None:
        deadline = datetime.now(UTC) + timedelta(seconds=seconds)
        self.summary = replace(self.summary, awake_deadline=deadline)
        self._watchdog.set_awake_timeout(seconds, self._on_awake_timeout)

    def _on_awake_timeout(self) -> None:
        if self._hibernator and self.summary.awake_timeout_hibernates:
            self._hibernator.on_awake_timeout(self.id)
        else:
            self.stop(outcomes.AWAKE_TOO_LONG)

    def _note_deadline(self, age: float) -> None:
        if seconds := self.summary.limits.timeout_seconds:
            deadline = datetime.now(UTC) + timedelta(seconds=seconds - age)
            self.summary = replace(self.summary, deadline=deadline)

    async def _final_outcome(self, runtime: Runtime, outcome: Outcome) -> Outcome:
        self._lifecycle.check_lease()
        if self._lifecycle.state.has_lost_lease:
            return outcomes.LEASE_LOST
        if not runtime.quota:
            return outcome
        may_wait = not self._lifecycle.state.is_halted
        return await disk_limits.judge_volume(
            runtime.quota, outcome, self.usage(), may_wait=may_wait
        )

    def _outcome_of_failure(self, failure: NodeagentError) -> Outcome:
        if self._lifecycle.state.is_past_start:
            return Outcome(Reason.NODE_LOST, EXIT_FAILED, str(failure))
        self._start_error = failure
        self.trail.mark_recorded(failure)  # By the `fail` row that goes with the teardown.
        return Outcome(Reason.FAILED_TO_START, EXIT_FAILED, str(failure))

    async def _end(self, outcome: Outcome, launch_io: LaunchIO) -> None:
        self.output.close()
        self.processes.close()
        if launch_io.on_gone:
            await launch_io.on_gone()
        self.summary = replace(self.summary, used_tokens=self.egress.used_tokens)
        if self._hibernator:
            await self._hibernator.on_end(self.summary, outcome, self._lifecycle.state.stopped_by)
        final = replace(self.summary, ended=datetime.now(UTC), outcome=outcome, usage=self.usage())
        stopped_by, rules = self._lifecycle.state.stopped_by, self.egress.lasting_rules
        await self.trail.teardown(final, stopped_by, rules).attempted()
        self.summary, self._runtime = final, None
        self._lifecycle.report(Event.CLEANED_UP)
        if launch_io.events:
            self.egress.unsubscribe(launch_io.events.add_verdict)
            launch_io.events.close()

    def activity(self) -> object | None:
        """Gives a value that changes whenever something happens, or None while it is in use."""
        if not self._runtime or self.summary.state is State.PAUSED or self._calls.open.total():
            return None
        streams = self._runtime.commands.bytes_typed, self.output.end, self.processes.bytes_written
        return self._calls.begun, *streams, *self.egress.totals.values()

    def _on_idle(self, seconds: float) -> None:
        if self._hibernator:
            self._hibernator.on_idle(self.id)
        else:
            self.stop(outcomes.idle(seconds))

    def _show(self, state: State) -> None:
        has_hibernated = self.summary.outcome and self.summary.outcome.reason is Reason.HIBERNATED
        self._update(state=State.HIBERNATED if has_hibernated else state)

    def _update(self, **fields: object) -> None:
        self.summary = replace(self.summary, **fields)
        self._publish(status.Event(self.id, sandbox=self.summary))


def _age_of(hibernated: SandboxInfo) -> float:
    """Returns how much of its timeout a waking sandbox has used, since that runs on meanwhile."""
    began, timeout = hibernated.created, hibernated.limits.timeout_seconds
    if hibernated.deadline and timeout:
        began = hibernated.deadline - timedelta(seconds=timeout)
    return max((datetime.now(UTC) - began).total_seconds(), 0)


def _seconds_until(deadline: datetime | None) -> float | None:
    return max((deadline - datetime.now(UTC)).total_seconds(), 0) if deadline else None


def _as_node_error(error: Exception, sandbox: str) -> NodeagentError:
    if isinstance(error, NodeagentError):
        return error
    if lack := shortage(error):
        return lack
    _log.error("a sandbox failed", exc_info=error, extra={"sandbox": sandbox})
    return NodeagentError(f"internal error: {error!r}")
