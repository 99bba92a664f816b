"""The commands in one live sandbox: starting each, and saying how it ended."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import msgspec

from nodeagent.ipc.launcher import STEP_FORK, Exited
from nodeagent.linux import aio
from nodeagent.model.errors import SandboxStateError, quoted, shortage
from nodeagent.model.status import Caps, Outcome
from nodeagent.supervisor.backends.jail import Jail
from nodeagent.supervisor.processes.launcher_link import StartError
from nodeagent.supervisor.processes.remedies import explain_failure
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.command import Command, Input, Invocation
from nodeagent.supervisor.sandbox.event_queue import EventQueue
from nodeagent.supervisor.sandbox.meter import Meter

OWN = ""
"""The exec id of the sandbox's own command."""

_START_SECONDS = 60
"""A workload can stop a new process before it has executed its program."""


@dataclass(frozen=True)
class Execution:
    """A command that a caller runs in a live sandbox."""

    id: str
    feed: EventQueue
    outcome: asyncio.Future[Outcome]
    command: Command | None = None

    def abandon(self, number: int = signal.SIGKILL) -> None:
        self.feed.close()
        if self.command:
            self.command.signal(number)


class Commands:
    def __init__(
        self,
        jail: Jail,
        meter: Meter,
        caps: Caps,
        env: dict[str, str],
        stop_reason: Callable[[], Outcome | None],
    ) -> None:
        self.jail = jail
        self._meter = meter
        self._caps = caps
        self._env = env
        self._stop_reason = stop_reason
        self.running: dict[str, Command] = {}
        self.execs_started = 0
        self._execs_starting = 0
        self._oom_kills_outlived = 0
        """Those that happened during an exec, and that the sandbox's own command lived through."""

    async def start(self, exec_id: str, invocation: Invocation) -> Command | Outcome:
        """An outcome, if it could not be executed."""
        try:
            command = await self.jail.start(replace(invocation, env=self._env | invocation.env))
        except OSError as error:
            raise shortage(error) or error from None
        except StartError as error:
            if outcome := outcomes.of_failed_start(error.failed):
                return outcome
            if exec_id != OWN and (self._stop_reason() or self.jail.collapsed.done()):
                raise SandboxStateError("the sandbox has ended") from None
            if error.failed.step == STEP_FORK:
                problem = f"the sandbox is at its cap of {self._caps.pids} pids"
                raise SandboxStateError(problem) from None
            raise explain_failure(error.failed) from None
        self.running[exec_id] = command
        return command

    @property
    def have_left_nothing(self) -> bool:
        """Whether its own command has ended, and the kernel counts no process that any made."""
        if self._execs_starting or self.running.keys() != {OWN}:
            return False
        return self.running[OWN].exited.done() and self._meter.is_bare(self.jail.idle_tasks)

    def set_caps(self, caps: Caps) -> None:
        self._caps = caps

    def signal(self, number: int, exec_id: str) -> None:
        if not (command := self.running.get(exec_id)) or command.exited.done():
            what = f"exec {quoted(exec_id)}" if exec_id else "command of its own"
            raise SandboxStateError(f"the sandbox has no running {what}")
        command.signal(number)

    async def exec(
        self,
        invocation: Invocation,
        source: Input | None,
        feed: EventQueue,
        timeout: float | None,
        before_end: Callable[[], Awaitable[None]],
    ) -> Execution:
        self.execs_started += 1
        exec_id, oom_kills = str(self.execs_started), self._meter.oom_kills()
        patience, began = min(timeout or _START_SECONDS, _START_SECONDS), time.monotonic()
        self._execs_starting += 1
        try:
            async with asyncio.timeout(patience):
                started = await self.start(exec_id, invocation)
        except TimeoutError:
            started = outcomes.timed_out(patience)
        finally:
            self._execs_starting -= 1

        async def see_out() -> Outcome:
            outcome = started
            if isinstance(outcome, Command):
                running = asyncio.create_task(outcome.run(source, [feed], outcome.exited))
                left = timeout and began + timeout - time.monotonic()
                if not (in_time := (await asyncio.wait([running], timeout=left))[0]):
                    outcome.signal(signal.SIGKILL)
                outcome = self._judge_exec(await running, oom_kills)
                del self.running[exec_id]
                if timeout and not in_time:
                    outcome = outcomes.timed_out(timeout)
            await before_end()
            feed.close()
            return outcome

        command = started if isinstance(started, Command) else None
        return Execution(exec_id, feed, aio.spawn(see_out()), command)

    def judge_own(self, exited: Exited | None, *, was_stopped: bool) -> Outcome:
        """With no command of the sandbox's own, `exited` is bubblewrap's."""
        why = self._stop_reason() if was_stopped else None
        if why and exited and OWN not in self.running:
            return why
        return self._judge(exited, self._oom_kills_outlived, why)

    def _judge_exec(self, exited: Exited | None, oom_kills_before: int) -> Outcome:
        own, oom_kills = self.running.get(OWN), self._meter.oom_kills()
        if oom_kills > oom_kills_before and own and not own.exited.done():
            self._oom_kills_outlived = oom_kills
        return self._judge(exited, oom_kills_before, self._stop_reason())

    def _judge(self, exited: Exited | None, other_oom_kills: int, why: Outcome | None) -> Outcome:
        if exited is None:
            return outcomes.NODE_LOST
        if why:
            code = why.exit_code or outcomes.exit_code(exited.status)
            return msgspec.structs.replace(why, exit_code=code)
        return outcomes.of_exit(
            exited.status,
            self._caps,
            oom_killed=self._meter.oom_kills() > other_oom_kills,
            filled_disk=self._meter.disk_is_full(),
        )
