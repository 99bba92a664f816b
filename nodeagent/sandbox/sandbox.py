"""One sandbox, from its plan to its outcome."""

import asyncio
import contextlib
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec

from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError, NodeFullError, SandboxStateError
from nodeagent.model.launcher_messages import Exited
from nodeagent.model.plan import Plan
from nodeagent.model.proxy_messages import Admit
from nodeagent.model.spec import Rule
from nodeagent.model.status import (
    EXIT_FAILED,
    Event,
    Outcome,
    Reason,
    SandboxInfo,
    State,
    TerminalSize,
    Usage,
)
from nodeagent.sandbox import outcomes
from nodeagent.sandbox.command import Input, Invocation, Sink
from nodeagent.sandbox.commands import OWN, Commands, Execution
from nodeagent.sandbox.egress_plan import plan_layers
from nodeagent.sandbox.egress_record import EgressRecord
from nodeagent.sandbox.feed import Feed
from nodeagent.sandbox.identity import Identity
from nodeagent.sandbox.idle import until_idle
from nodeagent.sandbox.machinery import Machinery
from nodeagent.sandbox.meter import Meter
from nodeagent.sandbox.output_log import OutputLog
from nodeagent.sandbox.quota import Quota
from nodeagent.sandbox.tenure import Tenure

_log = logging.getLogger(__name__)

GRACE_SECONDS = 5.0


@dataclass(frozen=True)
class Wiring:
    """How a caller is connected to a sandbox's own command."""

    terminal: TerminalSize | None = None
    input: Input | None = None
    feed: Feed | None = None
    tenure: Tenure | None = None
    """The session's lease. A caller that passes one releases it itself."""
    on_built: Callable[[str], Awaitable[None]] | None = None
    """Given the sandbox's id before any command runs. If it raises, the launch fails."""
    on_gone: Callable[[], Awaitable[None]] | None = None
    """Once nothing of the sandbox is left, and before anyone is told."""


class Sandbox:
    def __init__(
        self,
        identity: Identity,
        plan: Plan,
        wiring: Wiring,
        machinery: Machinery,
        publish: Callable[[Event], None],
    ) -> None:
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
        self._start_error: NodeagentError | None = None
        self._started = asyncio.Event()
        loop = asyncio.get_running_loop()
        self._stopping: asyncio.Future[Outcome] = loop.create_future()
        self._grace_over: asyncio.Future[None] = loop.create_future()
        self._kill_timers: list[asyncio.TimerHandle] = []
        self._life = aio.spawn(self._live(plan, wiring))

    @property
    def has_ended(self) -> bool:
        return self.summary.state is State.ENDED

    async def started(self) -> None:
        await self._started.wait()
        if self._start_error:
            raise self._start_error

    async def wait(self) -> None:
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
        return msgspec.structs.replace(self.summary, usage=usage, egress=self.egress.verdicts())

    def stop(self, why: Outcome, grace: float = GRACE_SECONDS) -> None:
        """The first reason stands, and so does the earliest deadline."""
        if self.has_ended:
            return
        if not self._stopping.done():
            self._stopping.set_result(why)
        self._kill_timers.append(asyncio.get_running_loop().call_later(grace, self._end_grace))

    async def signal(self, number: int, exec_id: str = OWN) -> None:
        await self._started.wait()
        if not self._commands:
            raise SandboxStateError(f"sandbox {self.id} has ended, so it has no running command")
        self._commands.signal(number, exec_id)

    async def exec(
        self, invocation: Invocation, source: Input | None, feed: Feed, timeout: float | None = None
    ) -> Execution:
        async def take_last_verdicts() -> None:
            await self._machinery.proxy.refresh(self.id)
            self.egress.feeds.discard(feed)

        commands = await self._running()
        execution = await commands.exec(invocation, source, feed, timeout, take_last_verdicts)
        self.egress.feeds.add(feed)
        return execution

    async def set_egress(self, rules: tuple[Rule, ...]) -> None:
        layers = plan_layers(rules, self._machinery.config)
        await self._running()
        await self._machinery.proxy.replace(self.id, layers)

    @contextlib.asynccontextmanager
    async def connection_to(self, port: int) -> AsyncIterator[socket.socket]:
        with await (await self._running()).jail.connect(port) as connection:
            self._forwards += 1
            try:
                yield connection
            finally:
                self._forwards -= 1

    async def _running(self) -> Commands:
        await self._started.wait()
        if not self._commands or self._stopping.done():
            state = "has ended" if self.has_ended else "is stopping"
            raise SandboxStateError(f"sandbox {self.id} {state}")
        return self._commands

    async def _live(self, plan: Plan, wiring: Wiring) -> None:
        self._change()
        if wiring.feed:
            self.egress.feeds.add(wiring.feed)
        try:
            outcome = await self._build_and_run(plan, wiring)
        except Exception as error:
            failure = _as_node_error(error)
            outcome = Outcome(Reason.NODE_LOST, EXIT_FAILED, str(failure))
            if not self._started.is_set():
                self._start_error = failure
                outcome = Outcome(Reason.FAILED_TO_START, EXIT_FAILED, str(failure))
        while self._kill_timers:
            self._kill_timers.pop().cancel()
        self.output.close()
        self._identity.close_stores()
        if wiring.on_gone:
            await wiring.on_gone()
        self._change(
            state=State.ENDED, ended=datetime.now(UTC), outcome=outcome, usage=self.usage()
        )
        self._started.set()
        if wiring.feed:
            self.egress.feeds.remove(wiring.feed)
            wiring.feed.close()

    async def _build_and_run(self, plan: Plan, wiring: Wiring) -> Outcome:
        proxy, authority = self._machinery.proxy, self._identity.authority
        placeholders = {each.prefix + secrets.token_hex(24): each for each in plan.credentials}
        env = plan.env | {each.env: placeholder for placeholder, each in placeholders.items()}
        own: asyncio.Task[Exited | None] | None = None
        async with self._machinery.build(self._identity, plan, wiring.tenure) as built:
            jail, self._quota = built.jail, built.quota
            meter = self._meter = Meter(built.cgroup, jail.scratch, jail.holder_pid)
            commands = Commands(jail, meter, plan.limits, env, self._stopping)
            isolation = msgspec.structs.replace(plan.isolation, host_uid=built.uid)
            self.summary = msgspec.structs.replace(self.summary, isolation=isolation)
            try:
                admit = Admit(self.id, plan.egress, authority, placeholders)
                await proxy.admit(admit, jail.doors, self.egress.add)
                if wiring.on_built:
                    await wiring.on_built(self.id)
                if plan.command:
                    invocation = Invocation(plan.command, terminal=wiring.terminal)
                    if isinstance(command := await commands.start(OWN, invocation), Outcome):
                        return command
                    sinks: list[Sink] = [self.output, *filter(None, [wiring.feed])]
                    # Beyond its own exit, for the last words of others in their grace period.
                    own = asyncio.create_task(command.run(wiring.input, sinks, jail.collapsed))
                self._commands = commands
                self._change(state=State.RUNNING)
                self._started.set()
                was_stopped = await self._until_end(commands, meter)
            finally:
                self._commands = None
                await jail.kill()
                exited = await own if own else jail.collapsed.result()
                used = exited or Exited(0, 0)
                await asyncio.gather(
                    proxy.dismiss(self.id),
                    asyncio.to_thread(meter.finish, used.cpu_seconds, used.peak_bytes),
                )
        if wiring.tenure and not wiring.tenure.is_held:
            return outcomes.LEASE_LOST
        return await self._with_quota(commands.judge_own(exited, was_stopped=was_stopped))

    async def _with_quota(self, outcome: Outcome) -> Outcome:
        """A command may have passed its limit and exited before that was seen."""
        if self._quota:
            peak = self.usage().memory_peak_bytes
            passed = await self._quota.finish(peak, was_passed=outcome.reason is Reason.DISK_FULL)
            if passed and outcome.reason in (Reason.EXITED, Reason.SIGNALED):
                return outcomes.disk_full(passed, outcome.exit_code)
        return outcome

    async def _until_end(self, commands: Commands, meter: Meter) -> bool:
        """Whether it was stopped, as against ending by itself."""
        jail = commands.jail
        ends: list[asyncio.Future[Any]] = [self._stopping, jail.collapsed]
        if own := commands.running.get(OWN):
            ends.append(own.exited)
        watchers = self._watch_bounds(meter)
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        was_stopped = self._stopping.done()
        if was_stopped:
            self._change(state=State.STOPPING)
            watchers.append(terminating := asyncio.create_task(jail.terminate_all()))
            await asyncio.wait([terminating, self._grace_over], return_when=asyncio.FIRST_COMPLETED)
        else:
            self._stopping.set_result(outcomes.stopped("the sandbox ended"))
        await aio.cancel(*watchers)
        return was_stopped

    def _watch_bounds(self, meter: Meter) -> list[asyncio.Task[None]]:
        async def stop_at_timeout(seconds: float) -> None:
            await asyncio.sleep(seconds)
            self.stop(outcomes.timed_out(seconds))

        async def stop_when_idle(seconds: float) -> None:
            await until_idle(seconds, meter, self._activity)
            self.stop(outcomes.idle(seconds))

        async def stop_when_full(quota: Quota) -> None:
            self.stop(outcomes.disk_full(await quota.until_passed()), grace=0)

        caps = self.summary.limits
        clocks = [
            (stop_at_timeout, caps.timeout_seconds),
            (stop_when_idle, caps.idle_timeout_seconds),
        ]
        watches = [watch(seconds) for watch, seconds in clocks if seconds]
        watches += [stop_when_full(self._quota)] if self._quota else []
        return [*map(asyncio.create_task, watches)]

    def _activity(self) -> object | None:
        commands = self._commands
        if not commands or self._forwards or commands.running.keys() - {OWN}:
            return None
        typed = sum(command.bytes_in for command in commands.running.values())
        return commands.execs_started, typed, self.output.end, *self.egress.totals.values()

    def _end_grace(self) -> None:
        with contextlib.suppress(asyncio.InvalidStateError):
            self._grace_over.set_result(None)

    def _change(self, **fields: object) -> None:
        self.summary = msgspec.structs.replace(self.summary, **fields)
        self._publish(Event(self.id, sandbox=self.summary))


def _as_node_error(error: Exception) -> NodeagentError:
    if isinstance(error, NodeagentError):
        return error
    _log.error("a sandbox failed", exc_info=error)
    if isinstance(error, OSError):
        return NodeFullError(f"the supervisor is short of resources: {error.strerror}")
    return NodeagentError(f"internal error: {error!r}")
