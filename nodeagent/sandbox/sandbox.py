"""One sandbox, from its plan to its outcome."""

import asyncio
import contextlib
import logging
import secrets
import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import msgspec

from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError, NodeFullError, SandboxStateError, quoted
from nodeagent.model.launcher_messages import STEP_FORK, Exited
from nodeagent.model.plan import Plan
from nodeagent.model.proxy_messages import Admit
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
from nodeagent.sandbox.bubblewrap import Jail
from nodeagent.sandbox.command import Command, Input, Invocation, Sink
from nodeagent.sandbox.egress_record import EgressRecord
from nodeagent.sandbox.feed import Feed
from nodeagent.sandbox.idle import until_idle
from nodeagent.sandbox.launcher_link import StartError
from nodeagent.sandbox.machinery import Machinery
from nodeagent.sandbox.meter import Meter
from nodeagent.sandbox.output_log import OutputLog
from nodeagent.sandbox.remedies import explain_failure

_log = logging.getLogger(__name__)

GRACE_SECONDS = 5.0


@dataclass(frozen=True)
class Wiring:
    """How a caller is connected to a sandbox's own command."""

    terminal: TerminalSize | None = None
    input: Input | None = None
    feed: Feed | None = None


@dataclass(frozen=True)
class Execution:
    """A command that a caller runs in a live sandbox."""

    id: str
    feed: Feed
    outcome: asyncio.Future[Outcome]
    command: Command | None = None

    def abandon(self, number: int = signal.SIGKILL) -> None:
        self.feed.close()
        if self.command:
            self.command.signal(number)


class Sandbox:
    def __init__(
        self, plan: Plan, wiring: Wiring, machinery: Machinery, publish: Callable[[Event], None]
    ) -> None:
        self.id = secrets.token_hex(6)
        self.summary = SandboxInfo(
            id=self.id,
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
        self._env = plan.env
        self._jail: Jail | None = None
        self._meter: Meter | None = None
        self._commands: dict[str, Command] = {}
        """The running ones, by exec id. The sandbox's own has the empty id."""
        self._execs_started = 0
        self._oom_kills_of_execs = 0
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

    def signal(self, number: int, exec_id: str = "") -> None:
        if not (command := self._commands.get(exec_id)) or command.exited.done():
            what = f"exec {quoted(exec_id)}" if exec_id else "command of its own"
            raise SandboxStateError(f"sandbox {self.id} has no running {what}")
        command.signal(number)

    async def exec(
        self, invocation: Invocation, source: Input | None, feed: Feed, timeout: float | None = None
    ) -> Execution:
        await self._started.wait()
        if not self._jail or not self._meter or self._stopping.done():
            state = "has ended" if self.has_ended else "is stopping"
            raise SandboxStateError(f"sandbox {self.id} {state}")
        self._execs_started += 1
        exec_id, oom_kills = str(self._execs_started), self._meter.oom_kills()
        command = await self._start(self._jail, replace(invocation, env=self._env | invocation.env))
        if isinstance(command, Outcome):
            feed.close()
            failed = asyncio.get_running_loop().create_future()
            failed.set_result(command)
            return Execution(exec_id, feed, failed)
        self._commands[exec_id] = command
        self.egress.feeds.add(feed)
        outcome = aio.spawn(self._see_out(exec_id, source, feed, timeout, oom_kills))
        return Execution(exec_id, feed, outcome, command)

    async def _see_out(
        self, exec_id: str, source: Input | None, feed: Feed, timeout: float | None, oom_before: int
    ) -> Outcome:
        command = self._commands[exec_id]
        running = asyncio.create_task(command.run(source, [feed], command.exited))
        in_time, _ = await asyncio.wait([running], timeout=timeout)
        if not in_time:
            command.signal(signal.SIGKILL)
        exited = await running
        del self._commands[exec_id]
        assert self._meter
        oom_kills = self._meter.oom_kills() - oom_before
        self._oom_kills_of_execs += oom_kills
        outcome = self._judge(exited, oom_killed=oom_kills > 0)
        await self._machinery.proxy.refresh(self.id)
        self.egress.feeds.remove(feed)
        feed.close()
        return outcome if in_time or not timeout else outcomes.timed_out(timeout)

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
        self._change(
            state=State.ENDED, ended=datetime.now(UTC), outcome=outcome, usage=self.usage()
        )
        self._started.set()
        self._env = {}
        if wiring.feed:
            self.egress.feeds.remove(wiring.feed)
            wiring.feed.close()

    async def _build_and_run(self, plan: Plan, wiring: Wiring) -> Outcome:
        proxy = self._machinery.proxy
        main: asyncio.Task[Exited | None] | None = None
        async with self._machinery.build(self.id, plan) as built:
            jail = built.jail
            meter = self._meter = Meter(built.cgroup, jail.scratch, jail.holder_pid)
            isolation = msgspec.structs.replace(plan.isolation, host_uid=built.uid)
            self.summary = msgspec.structs.replace(self.summary, isolation=isolation)
            try:
                admit = Admit(self.id, plan.egress, self._machinery.network)
                await proxy.admit(admit, jail.doors, self.egress.add)
                if plan.command:
                    invocation = Invocation(plan.command, plan.env, terminal=wiring.terminal)
                    command = await self._start(jail, invocation)
                    if isinstance(command, Outcome):
                        return command
                    self._commands[""] = command
                    sinks: list[Sink] = [self.output, *filter(None, [wiring.feed])]
                    # Beyond its own exit, for the last words of others in their grace period.
                    main = asyncio.create_task(command.run(wiring.input, sinks, jail.collapsed))
                self._jail = jail
                self._change(state=State.RUNNING)
                self._started.set()
                was_stopped = await self._until_end(jail, meter)
            finally:
                self._jail = None
                await jail.kill()
                exited = await main if main else jail.collapsed.result()
                used = exited or Exited(0, 0)
                await asyncio.gather(
                    proxy.dismiss(self.id),
                    asyncio.to_thread(meter.finish, used.cpu_seconds, used.peak_bytes),
                )
        if was_stopped and not main:
            return self._stopping.result()
        oom_killed = meter.oom_kills() > (self._oom_kills_of_execs if main else 0)
        return self._judge(exited, oom_killed=oom_killed, own=not was_stopped)

    async def _until_end(self, jail: Jail, meter: Meter) -> bool:
        """Whether it was stopped, as against ending by itself."""
        ends: list[asyncio.Future[Any]] = [self._stopping, jail.collapsed]
        if main := self._commands.get(""):
            ends.append(main.exited)
        watchers = self._watch_clocks(meter)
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

    def _watch_clocks(self, meter: Meter) -> list[asyncio.Task[None]]:
        async def stop_at_timeout(seconds: float) -> None:
            await asyncio.sleep(seconds)
            self.stop(outcomes.timed_out(seconds))

        async def stop_when_idle(seconds: float) -> None:
            await until_idle(seconds, meter, self._activity)
            self.stop(outcomes.idle(seconds))

        caps = self.summary.limits
        clocks = [
            (stop_at_timeout, caps.timeout_seconds),
            (stop_when_idle, caps.idle_timeout_seconds),
        ]
        return [asyncio.create_task(watch(seconds)) for watch, seconds in clocks if seconds]

    def _activity(self) -> object | None:
        if self._commands.keys() - {""}:
            return None
        typed = sum(command.bytes_in for command in self._commands.values())
        return self._execs_started, typed, self.output.end, *self.egress.totals.values()

    async def _start(self, jail: Jail, invocation: Invocation) -> Command | Outcome:
        try:
            return await jail.start(invocation)
        except StartError as error:
            if outcome := outcomes.of_failed_start(error.failed):
                return outcome
            if self._started.is_set() and (self._stopping.done() or jail.collapsed.done()):
                raise SandboxStateError(f"sandbox {self.id} has ended") from None
            if error.failed.step == STEP_FORK:
                problem = f"sandbox {self.id} is at its cap of {self.summary.limits.pids} pids"
                raise SandboxStateError(problem) from None
            raise explain_failure(error.failed) from None

    def _judge(self, exited: Exited | None, *, oom_killed: bool, own: bool = False) -> Outcome:
        """`own`: it ended the sandbox, and so was not ended by it."""
        if exited is None:
            return outcomes.NODE_LOST
        if self._stopping.done() and not own:
            why = self._stopping.result()
            code = why.exit_code or outcomes.exit_code(exited.status)
            return msgspec.structs.replace(why, exit_code=code)
        assert self._meter
        disk_full = self._meter.disk_is_full()
        caps = self.summary.limits
        return outcomes.of_exit(exited.status, caps, oom_killed=oom_killed, disk_full=disk_full)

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
