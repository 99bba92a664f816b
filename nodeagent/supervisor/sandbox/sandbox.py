"""One sandbox, from its plan to its outcome."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from nodeagent.ipc.launcher import Exited
from nodeagent.ipc.proxy import Traffic
from nodeagent.linux import aio
from nodeagent.model.errors import HaltedError, NodeagentError, SandboxStateError, shortage
from nodeagent.model.plan import Plan
from nodeagent.model.spec import Rule
from nodeagent.model.status import (
    EXIT_FAILED,
    Event,
    Outcome,
    Reason,
    SandboxInfo,
    State,
    Usage,
)
from nodeagent.policy.widening import widenings
from nodeagent.supervisor.audit.changes import change_fields
from nodeagent.supervisor.audit.sandboxes import SandboxTrail, command_fields
from nodeagent.supervisor.audit.trail import Receipt, Trail
from nodeagent.supervisor.cgroups.base import Cgroup
from nodeagent.supervisor.egress.identity import Identity
from nodeagent.supervisor.egress.record import EgressRecord
from nodeagent.supervisor.egress.registration import ProxyRegistration
from nodeagent.supervisor.node.admission import require_descriptors
from nodeagent.supervisor.node.pool import Warm
from nodeagent.supervisor.planning.egress_plan import refuse_shadowed
from nodeagent.supervisor.planning.tightening import LaunchContext, lowered_caps
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.command import Input, Invocation, Sink
from nodeagent.supervisor.sandbox.commands import OWN, Commands, Execution
from nodeagent.supervisor.sandbox.feed import Feed
from nodeagent.supervisor.sandbox.freezer import Freezer
from nodeagent.supervisor.sandbox.launch_io import LaunchIO
from nodeagent.supervisor.sandbox.machinery import Built, Machinery
from nodeagent.supervisor.sandbox.meter import Meter
from nodeagent.supervisor.sandbox.output_log import OutputLog
from nodeagent.supervisor.sandbox.stopping import Stopping
from nodeagent.supervisor.sandbox.watchdog import GRACE_SECONDS, Watchdog
from nodeagent.supervisor.storage.quota import Quota

_log = logging.getLogger(__name__)


class Sandbox:
    def __init__(
        self,
        identity: Identity,
        context: LaunchContext,
        launch_io: LaunchIO,
        machinery: Machinery,
        trail: Trail,
        publish: Callable[[Event], None],
        warm: Warm | None = None,
    ) -> None:
        plan = context.plan
        self.context = self._first_context = context
        self.trail = SandboxTrail(trail, identity.id, plan.agent, context.workload.actor)
        self._registration = ProxyRegistration(identity.id, context, machinery.proxy)
        self._lease_keeper = launch_io.lease_keeper
        self._freezer: Freezer | None = None
        self._watchdog: Watchdog | None = None
        self._cgroup: Cgroup | None = None
        self._identity = identity
        self.id = identity.id
        self.summary = SandboxInfo(
            id=self.id,
            agent=plan.agent,
            session=plan.session,
            state=State.STARTING,
            command=plan.command,
            created=datetime.now(UTC),
            isolation=plan.isolation,
            limits=plan.limits,
            warnings=plan.warnings,
        )
        """Without what has to be measured or may be long."""
        self.output = OutputLog(machinery.state_dir, machinery.config.retention.output)
        self.egress = EgressRecord(lambda verdict: publish(Event(self.id, verdict=verdict)))
        self._machinery = machinery
        self._publish = publish
        self._meter: Meter | None = None
        self._quota: Quota | None = None
        self._commands: Commands | None = None
        """While it runs."""
        self._forwards = 0
        self._is_built = False
        self._is_bare = False
        """Its command ended, and left only the holder, which has been sent SIGKILL."""
        self._start_error: NodeagentError | None = None
        self._started, self._ended = asyncio.Event(), asyncio.Event()
        self._stopping = Stopping()
        self._life = aio.spawn(self._live(plan, launch_io, warm))

    @property
    def has_ended(self) -> bool:
        return self.summary.state is State.ENDED

    async def started(self) -> None:
        await self._started.wait()
        if self._start_error:
            raise self._start_error

    async def ended(self) -> None:
        """No process of its workload is left. Its namespaces and its cgroup may be."""
        await self._ended.wait()

    async def wait(self) -> None:
        """Nothing of it is left."""
        await asyncio.shield(self._life)

    def usage(self) -> Usage:
        """May block until the sandbox has ended. Any thread may call it."""
        measured = self._meter.sample() if self._meter else {}
        measured["volume_bytes"] = self._quota.size if self._quota else 0
        return msgspec.convert(measured | self.egress.totals, Usage, strict=False)

    async def describe(self) -> SandboxInfo:
        usage = self.summary.usage
        if usage is None:
            await self._machinery.proxy.refresh(self.id)
            usage = await asyncio.to_thread(self.usage)
        usage = self.summary.usage or usage
        return replace(self.summary, usage=usage, egress=self.egress.verdicts())

    def stop(self, why: Outcome, grace: float = GRACE_SECONDS, actor: str = "") -> None:
        if not self.has_ended:
            self._stopping.order(why, grace, actor)

    async def set_paused(self, paused: bool, actor: str) -> None:
        await self._running(may_be_paused=True)
        assert self._freezer
        if (
            self._lease_keeper and not self._lease_keeper.is_held
        ):  # It must not run for one more moment.
            raise SandboxStateError(outcomes.LEASE_LOST.message)
        if await self._freezer.set(paused) and not self._stopping.why.done():
            self._change(state=State.PAUSED if paused else State.RUNNING)
            await self.trail.record("pause" if paused else "unpause", actor=actor).attempted()

    async def revise(self, context: LaunchContext) -> None:
        """Brings its rules, credentials and caps under a new policy or config."""
        self.context = context
        if self._is_built:  # If not, it takes the context up before its command starts.
            await self._started.wait()
            if self._commands:
                await self._apply_context(self._commands)

    async def _apply_context(self, commands: Commands) -> None:
        await self._registration.revise(context := self.context, self._registration.rules)
        caps = lowered_caps(self.summary.limits, context)
        if caps != self.summary.limits and self._cgroup:
            if self._watchdog:
                self._watchdog.set_clocks(caps)
            commands.caps = caps
            self._change(limits=caps)
            await asyncio.to_thread(
                self._cgroup.apply, self._machinery.host_caps(context.plan, caps)
            )

    async def signal(self, number: int, exec_id: str, actor: str) -> None:
        await self._started.wait()
        if not self._commands:
            raise SandboxStateError(f"sandbox {self.id} has ended, so it has no running command")
        self._commands.signal(number, exec_id)
        await self.trail.record("signal", actor=actor, signal=number).attempted()

    async def exec(
        self,
        invocation: Invocation,
        source: Input | None,
        feed: Feed,
        timeout: float | None = None,
    ) -> Execution:
        async def take_last_verdicts() -> None:
            await self._machinery.proxy.refresh(self.id)
            self.egress.feeds.discard(feed)

        commands = await self._running()
        require_descriptors()
        purpose = invocation.purpose or command_fields(invocation.argv)
        async with self.trail.record("exec", actor=invocation.actor, **purpose).before():
            execution = await commands.exec(invocation, source, feed, timeout, take_last_verdicts)
        self.egress.feeds.add(feed)
        return execution

    async def set_egress(self, rules: tuple[Rule, ...], actor: str) -> None:
        await self._running(may_be_paused=True)
        refuse_shadowed(rules)
        policy, before = self.context.policy, self._registration.rules
        if before is None:
            before = policy.spec.egress if policy else None
        wider = await asyncio.to_thread(lambda: [*widenings(before or (), rules)])
        receipt = self.trail.record(
            "config.update",
            actor=actor,
            **change_fields("sandbox", {"egress": before}, {"egress": rules}, wider, ""),
        )
        async with receipt.before() if wider else contextlib.nullcontext():
            await self._registration.revise(self.context, rules)
        await receipt.attempted()

    @contextlib.asynccontextmanager
    async def connection_to(self, port: int, actor: str) -> AsyncIterator[socket.socket]:
        jail = (await self._running()).jail
        require_descriptors()
        async with self.trail.record("exec", actor=actor, port_forward=port).before():
            connection = await jail.connect(port)
        with connection:
            self._forwards += 1
            try:
                yield connection
            finally:
                self._forwards -= 1

    async def _running(self, *, may_be_paused: bool = False) -> Commands:
        await self._started.wait()
        if not self._commands or self._stopping.why.done():
            state = "has ended" if self.has_ended else "is stopping"
            raise SandboxStateError(f"sandbox {self.id} {state}")
        if self.summary.state is State.PAUSED and not may_be_paused:
            raise SandboxStateError(f"sandbox {self.id} is paused; unpause it first")
        return self._commands

    async def _live(self, plan: Plan, launch_io: LaunchIO, warm: Warm | None) -> None:
        self._change()
        if launch_io.feed:
            self.egress.feeds.add(launch_io.feed)
        policy, remains = self._first_context.policy, None
        audited = self.trail.launch(plan, policy.version if policy else 0)  # While it is built.
        try:
            async with contextlib.AsyncExitStack() as held:
                built = await held.enter_async_context(
                    warm.claimed(plan)
                    if warm
                    else self._machinery.build(self._identity, plan, launch_io.lease_keeper)
                )
                outcome = await self._run(built, plan, launch_io, audited)
                if self._is_bare:  # Most of a short run's time would go on taking it down.
                    remains = held.pop_all()
            is_fenced = launch_io.lease_keeper and not launch_io.lease_keeper.is_held
            outcome = outcomes.LEASE_LOST if is_fenced else await self._with_quota(outcome)
        except Exception as error:
            outcome = self._outcome_of(_as_node_error(error, self.id))
        await self._end(outcome, launch_io)
        if remains:
            await self._machinery.take_down(remains)

    def _outcome_of(self, failure: NodeagentError) -> Outcome:
        if self._started.is_set():
            return Outcome(Reason.NODE_LOST, EXIT_FAILED, str(failure))
        self._start_error, failure.is_audited = failure, True
        return Outcome(Reason.FAILED_TO_START, EXIT_FAILED, str(failure))

    async def _end(self, outcome: Outcome, launch_io: LaunchIO) -> None:
        self._stopping.close()
        self.output.close()
        self._identity.close_stores()
        if launch_io.on_gone:
            await launch_io.on_gone()
        end = {"ended": datetime.now(UTC), "outcome": outcome, "usage": self.usage()}
        await self.trail.teardown(replace(self.summary, **end), self._stopping.actor).attempted()
        self._change(state=State.ENDED, **end)
        self._started.set()
        self._ended.set()
        if launch_io.feed:
            self.egress.feeds.remove(launch_io.feed)
            launch_io.feed.close()

    async def _run(
        self, built: Built, plan: Plan, launch_io: LaunchIO, audited: Receipt
    ) -> Outcome:
        for credential in plan.credentials:  # Fail now, not at the first request.
            await self._machinery.secrets.read(credential.secret)
        jail, self._quota, self._cgroup = built.jail, built.quota, built.cgroup
        freezer = self._freezer = Freezer(built.cgroup)
        meter = self._meter = Meter(built.cgroup, jail.scratch, jail.holder_pid)
        commands = Commands(
            jail, meter, plan.limits, plan.env | self._registration.env, self._stopping.why
        )
        isolation = replace(plan.isolation, host_uid=built.uid, network_stack=jail.network_stack)
        self.summary = replace(self.summary, isolation=isolation)
        own: asyncio.Task[Exited | None] | None = None
        all_dead = asyncio.get_running_loop().create_future()
        try:
            self._registration.present(self._identity.authority, jail.listeners, self._on_traffic)
            await audited.synced()
            await self._clear_for_start(commands, launch_io)
            if self._stopping.grace_over.done():
                return self._stopping.why.result()
            if plan.command:
                invocation = Invocation(plan.command, cwd=plan.cwd, terminal=launch_io.terminal)
                if isinstance(command := await commands.start(OWN, invocation), Outcome):
                    return command
                sinks: list[Sink] = [self.output, *filter(None, [launch_io.feed])]
                # Beyond its own exit, for the last words of others in their grace period.
                own = asyncio.create_task(command.run(launch_io.input, sinks, all_dead))
            self._commands = commands
            self._change(state=State.RUNNING)
            self._started.set()
            was_stopped = await self._until_end(commands, meter, freezer)
        finally:
            self._commands = None
            await self._kill_workload(commands, freezer)
            all_dead.set_result(None)
            exited = await own if own else jail.collapsed.result()
            await self._close_accounts(meter, exited or Exited(0, 0))
        return commands.judge_own(exited, was_stopped=was_stopped)

    async def _clear_for_start(self, commands: Commands, launch_io: LaunchIO) -> None:
        if self._stopping.grace_over.done() and self._stopping.why.result().reason is Reason.HALTED:
            raise HaltedError(self._stopping.why.result().message)
        if launch_io.on_built:
            await launch_io.on_built(self.id)
        self._is_built = True
        if self.context is not self._first_context:
            await self._apply_context(commands)

    async def _kill_workload(self, commands: Commands, freezer: Freezer) -> None:
        commands.jail.seal()  # Before the count: the workload may have taken the holder over.
        # An image stays in use, and a uid taken, for as long as the jail stands.
        may_stand = self._machinery.has_plenty() and not self.summary.isolation.image
        if may_stand and commands.have_left_nothing:
            self._is_bare = True
            await freezer.thaw_for_good()
        else:
            await asyncio.gather(commands.jail.kill(), freezer.thaw_for_good())

    async def _close_accounts(self, meter: Meter, used: Exited) -> None:
        if self._is_bare:  # Then it has a cgroup, whose counters are quickly read.
            meter.finish(used.cpu_seconds, used.peak_bytes)
        else:
            await asyncio.to_thread(meter.finish, used.cpu_seconds, used.peak_bytes)
        await self._machinery.proxy.dismiss(self.id)

    async def _with_quota(self, outcome: Outcome) -> Outcome:
        """A command may have passed its limit and exited before that was seen."""
        if self._quota:
            peak = self.usage().memory_peak_bytes
            passed = await self._quota.finish(peak, was_passed=outcome.reason is Reason.DISK_FULL)
            if passed and outcome.reason in (Reason.EXITED, Reason.SIGNALED):
                return outcomes.disk_full(passed, outcome.exit_code)
        return outcome

    async def _until_end(self, commands: Commands, meter: Meter, freezer: Freezer) -> bool:
        """Whether it was stopped, as against ending by itself."""
        jail = commands.jail
        ends: list[asyncio.Future[Any]] = [self._stopping.why, jail.collapsed]
        if own := commands.running.get(OWN):
            ends.append(own.exited)
        self._watchdog = Watchdog(self.stop, meter, self._quota, self._activity)
        self._watchdog.set_clocks(self.summary.limits)
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        was_stopped = self._stopping.why.done()
        if was_stopped:
            self._change(state=State.STOPPING)
        else:
            self._stopping.why.set_result(outcomes.stopped("the sandbox ended"))
        if was_stopped and not self._stopping.grace_over.done():
            await freezer.thaw_for_good()
            terminating = asyncio.create_task(jail.terminate_all())
            await asyncio.wait(
                [terminating, self._stopping.grace_over], return_when=asyncio.FIRST_COMPLETED
            )
            await aio.cancel(terminating)
        await self._watchdog.close()
        return was_stopped

    def _on_traffic(self, traffic: Traffic) -> None:
        self.egress.add(traffic)
        self.trail.traffic(traffic)

    def _activity(self) -> object | None:
        commands, is_paused = self._commands, self.summary.state is State.PAUSED
        if not commands or is_paused or self._forwards or commands.running.keys() - {OWN}:
            return None
        typed = sum(command.bytes_in for command in commands.running.values())
        return commands.execs_started, typed, self.output.end, *self.egress.totals.values()

    def _change(self, **fields: object) -> None:
        self.summary = replace(self.summary, **fields)
        self._publish(Event(self.id, sandbox=self.summary))


def _as_node_error(error: Exception, sandbox: str) -> NodeagentError:
    if isinstance(error, NodeagentError):
        return error
    if lack := shortage(error):
        return lack
    _log.error("a sandbox failed", exc_info=error, extra={"sandbox": sandbox})
    return NodeagentError(f"internal error: {error!r}")
