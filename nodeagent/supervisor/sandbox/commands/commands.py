"""What init runs in one live sandbox: starting each command or copy, and saying how it ended."""

import asyncio
import contextlib
import errno
import functools
import os
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

import msgspec
from msgspec.structs import replace

from nodeagent.ipc.init import RequestKind, Step
from nodeagent.ipc.launcher import MAX_TERMINALS
from nodeagent.linux import aio
from nodeagent.model.errors import SandboxStateError, quoted, shortage
from nodeagent.model.status import Caps, Outcome
from nodeagent.model.units import MI, Duration
from nodeagent.supervisor.backends.jail import Jail
from nodeagent.supervisor.processes.init_link import ChildError
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.commands.command import Command, Input, Invocation, Sink
from nodeagent.supervisor.sandbox.files.calls import CutOffError
from nodeagent.supervisor.sandbox.files.session import BaseDirectories, FileSession, Server
from nodeagent.supervisor.sandbox.lifecycle import Freezer
from nodeagent.supervisor.sandbox.limits.meter import Meter
from nodeagent.supervisor.sandbox.tracker import LifecycleTracker

OWN = ""
"""The exec id of the sandbox's own command."""

_KEPT_SECONDS = 1
"""A file session waits this long for another call."""
_START_SECONDS = 60
"""A workload can stop a new process before it has executed its program."""
_OWN_OOM_LEAD, _MAX_OWN_OOM_LEAD_PERMILLE = 32 * MI, 200
"""The OOM killer takes the sandbox's own command for this much smaller than it is.

An exec that fills /tmp is no larger than any other process, and should die first. The lead is small
because it also holds between sandboxes, when the whole node runs out.
"""


class Execution(msgspec.Struct, frozen=True):
    """An execution is one exec in a live sandbox. It has no `command` if that did not start."""

    id: str
    events: Sink
    outcome: asyncio.Future[Outcome]
    command: Command | None = None

    def abandon(self) -> None:
        self.events.close()
        if self.command:
            self.command.signal(signal.SIGKILL)


class Commands:
    """This starts the commands and file sessions of one sandbox, and keeps track of them."""

    def __init__(
        self,
        jail: Jail,
        meter: Meter,
        caps: Caps,
        env: dict[str, str],
        cwd: str,
        lifecycle: LifecycleTracker,
    ) -> None:
        self._jail = jail
        self._meter = meter
        self._caps = caps
        self._env = env
        self._cwd = cwd
        self._lifecycle = lifecycle
        self._running: dict[str, Command] = {}
        self._file_sessions: set[FileSession] = set()
        self._kept_session: FileSession | None = None
        self._exited_first: set[str] = set()
        """The commands that had exited when the sandbox was ordered to stop."""
        self._execs_begun = self._starting = 0
        self._oom_kills_outlived = 0
        """Those that happened during an exec or a copy, and that its own command lived through."""

    @property
    def is_in_use(self) -> bool:
        """Whether a caller is running a command in the sandbox, or copying files."""
        return bool(self._starting or self._file_sessions or self._running.keys() - {OWN})

    @property
    def bytes_typed(self) -> int:
        return sum(command.bytes_in for command in self._running.values())

    @property
    def have_ended(self) -> bool:
        """Whether its own command has ended, and no caller is using it."""
        own = self._running.get(OWN)
        return bool(own and own.exited.done() and not self.is_in_use)

    def note_exits(self) -> None:
        """Comes before an order to stop, which must not take the credit for an earlier exit."""
        if not self._lifecycle.state.reason and not self._jail.collapsed.done():
            self._jail.init.catch_up()
            self._exited_first = {key for key, each in self._running.items() if each.has_exited}

    def set_caps(self, caps: Caps) -> None:
        self._caps = caps

    async def start(
        self, exec_id: str, invocation: Invocation, timeout: float | None
    ) -> Command | Outcome:
        """Returns an outcome if the command could not be executed, or not within its timeout."""
        cwd = os.path.join(self._cwd, invocation.cwd) if invocation.cwd else self._cwd
        whole = replace(invocation, env=self._env | invocation.env, cwd=cwd)
        patience = min(timeout or _START_SECONDS, _START_SECONDS)
        lead = min(1000 * _OWN_OOM_LEAD // self._caps.memory_bytes, _MAX_OWN_OOM_LEAD_PERMILLE)
        oom_permille = 1000 - lead if exec_id == OWN else 1000
        with self._starting_child():
            try:
                async with asyncio.timeout(patience):
                    await self._close_kept_session()
                    command = await Command.start(
                        self._jail.init, whole, self._jail.uid, oom_permille
                    )
            except TimeoutError:
                return outcomes.timed_out(patience)
            except ChildError as error:
                if outcome := outcomes.of_failed_start(error.failure, whole.argv[0], whole.cwd):
                    return outcome
                raise
        self._running[exec_id] = command
        return command

    def signal(self, number: int, exec_id: str) -> None:
        if not (command := self._running.get(exec_id)) or command.exited.done():
            what = f"exec {quoted(exec_id)}" if exec_id else "command of its own"
            raise SandboxStateError(f"the sandbox has no running {what}")
        command.signal(number)

    async def exec(
        self,
        invocation: Invocation,
        source: Input | None,
        events: Sink,
        timeout: float | None,
        before_end: Callable[[], Awaitable[None]] | None = None,
        exec_id: str = "",
    ) -> Execution:
        self._execs_begun += 1
        exec_id, oom_kills = exec_id or str(self._execs_begun), self._meter.oom_kills()
        deadline = timeout and time.monotonic() + timeout
        started = await self.start(exec_id, invocation, timeout)

        async def run(command: Command) -> Outcome:
            status = await command.run(source, [events], command.exited)
            del self._running[exec_id]
            return self._judge_exec(status, oom_kills, exited_first=exec_id in self._exited_first)

        async def see_out() -> Outcome:
            if isinstance(started, Outcome):
                outcome = started
            elif timeout and deadline:
                running = aio.spawn(run(started))
                is_late = await self._kill_at(deadline, started, running, events)
                outcome = outcomes.timed_out(timeout) if is_late else running.result()
            else:
                outcome = await run(started)
            if before_end:
                await before_end()
            events.close()
            return outcome

        command = started if isinstance(started, Command) else None
        return Execution(exec_id, events, aio.spawn(see_out()), command)

    @contextlib.asynccontextmanager
    async def file_session(
        self, *, allows_unnamed_files: bool, keeps: bool
    ) -> AsyncIterator[FileSession]:
        """With `keeps`, the session waits a moment for the next call, which then forks nothing."""
        oom_kills = self._meter.oom_kills()
        if (session := self._kept_session) and session.resume():
            self._kept_session = None
        else:
            session = await self._new_file_session(allows_unnamed_files)
        is_kept = False
        try:
            yield session
            is_kept = keeps and not self._kept_session
        except CutOffError:
            await asyncio.shield(session.close())
            status = session.exited.result() if session.exited.done() else signal.SIGKILL
            outcome, end = self._judge_exec(status, oom_kills), self._lifecycle.state.reason
            why = outcome.message or (end.message if end else "its process ended")
            raise SandboxStateError(f"the copy was cut off: {why}") from None
        finally:
            if is_kept:
                self._kept_session = session
                session.keep_for(_KEPT_SECONDS)
            else:
                await asyncio.shield(session.close())

    async def _close_kept_session(self) -> None:
        """So that it takes no pid from a new child, and no command sees it."""
        session, self._kept_session = self._kept_session, None
        if session:
            await asyncio.shield(session.close())

    async def _new_file_session(self, allows_unnamed_files: bool) -> FileSession:
        with self._starting_child():
            try:
                async with asyncio.timeout(_START_SECONDS):
                    await self._close_kept_session()
                    await self._jail.init.room()
                    session = await FileSession.start(
                        self._start_file_server,
                        BaseDirectories(self._cwd, self._env["HOME"]),
                        allows_unnamed_files=allows_unnamed_files,
                    )
            except TimeoutError:
                problem = f"the sandbox did not start the copy within {Duration(_START_SECONDS)}"
                raise SandboxStateError(problem) from None
        self._file_sessions.add(session)
        session.on_closed = self._file_sessions.discard
        return session

    async def end_file_sessions(self, patience: float) -> None:
        """Cuts off every copy, and gives each that long to remove its unfinished file."""
        if self._file_sessions:
            await asyncio.wait([each.close() for each in self._file_sessions], timeout=patience)

    def judge_own(self, status: int | None, *, has_command: bool) -> Outcome:
        """Gives the sandbox's outcome. If no command of its own ran, `status` is that of init."""
        state = self._lifecycle.state
        why = state.reason if state.was_stopped and OWN not in self._exited_first else None
        if why and status is not None and not has_command:
            return why
        if self._jail.fault and not why and status is not None:
            return outcomes.init_at_fault(self._jail.fault)
        return self._judge(status, self._oom_kills_outlived, why)

    async def _start_file_server(self, pipes: list[int]) -> Server:
        init = self._jail.init
        await init.start(child := init.new_child(), RequestKind.SERVE_FILES, pipes)
        return Server(child.exited, functools.partial(init.signal, child))

    async def _kill_at(
        self, deadline: float, command: Command, running: asyncio.Task[Outcome], events: Sink
    ) -> bool:
        """Returns whether the deadline ended the command. If it did not, `running` is done."""
        await asyncio.wait([running], timeout=max(deadline - time.monotonic(), 0))
        if not running.done():
            self._jail.init.catch_up()
        if command.has_exited:
            await running
            return False
        command.signal(signal.SIGKILL)
        # A paused sandbox's init acts only once it is unpaused, and the caller need not wait.
        paused = aio.spawn(self._lifecycle.until(lambda now: now.freezer is not Freezer.THAWED))
        await asyncio.wait([running, paused], return_when=asyncio.FIRST_COMPLETED)
        paused.cancel()
        if not command.has_exited:
            command.flush([events])
            return True
        await running
        return command.exited.result() == signal.SIGKILL

    @contextlib.contextmanager
    def _starting_child(self) -> Iterator[None]:
        """Counts a start as a use of the sandbox, and explains one that the sandbox fails."""
        self._starting += 1
        try:
            yield
        except OSError as error:
            raise shortage(error) or error from None
        except ChildError as error:
            step, number = error.failure
            if step is Step.FORK and number == errno.EAGAIN:
                problem = f"the sandbox is at its cap of {self._caps.pids} pids"
            elif step is Step.OPEN_TERMINAL and number == errno.ENOSPC:
                problem = (
                    f"the sandbox is at its limit of {MAX_TERMINALS} terminals, or the node at "
                    "kernel.pty.max"
                )
            else:
                action = "open a terminal" if step is Step.OPEN_TERMINAL else "start a process"
                problem = f"the sandbox cannot {action}: {os.strerror(number)}"
            raise SandboxStateError(problem) from None
        finally:
            self._starting -= 1

    def _judge_exec(
        self, status: int | None, oom_kills_before: int, *, exited_first: bool = False
    ) -> Outcome:
        own, oom_kills = self._running.get(OWN), self._meter.oom_kills()
        if oom_kills > oom_kills_before and own and not own.exited.done():
            self._oom_kills_outlived = oom_kills
        if self._jail.fault and status == signal.SIGKILL:
            return outcomes.init_at_fault(self._jail.fault)
        state = self._lifecycle.state
        if state.was_stopped:
            is_cut_short = not exited_first
        else:  # A sandbox that ends by itself sends only SIGKILL. gVisor dies whole for memory.
            has_run_out = oom_kills > oom_kills_before and self._jail.died_by_itself
            is_cut_short = status == signal.SIGKILL and not has_run_out
        return self._judge(status, oom_kills_before, state.reason if is_cut_short else None)

    def _judge(self, status: int | None, other_oom_kills: int, why: Outcome | None) -> Outcome:
        if status is None:
            return outcomes.NODE_LOST
        if why:
            code = why.exit_code or outcomes.exit_code(status)
            return msgspec.structs.replace(why, exit_code=code)
        return outcomes.of_exit(
            status,
            self._caps,
            oom_killed=self._meter.oom_kills() > other_oom_kills,
            filled_disk=self._meter.disk_is_full(),
        )
