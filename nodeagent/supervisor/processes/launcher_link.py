"""The supervisor's end of the launcher."""

import asyncio
import contextlib
import copy
import itertools
import signal
import socket
import subprocess
from collections.abc import Callable, Sequence
from typing import Self

import msgspec
from msgspec.structs import replace

from nodeagent.ipc.deadlines import Deadlines
from nodeagent.ipc.launcher import Build, Exited, Extend, Failed, Report, Signal, Start
from nodeagent.linux import aio, channel
from nodeagent.model.errors import UnavailableError
from nodeagent.supervisor.processes.descriptor_store import DescriptorStore
from nodeagent.supervisor.processes.interpreter import python_command
from nodeagent.supervisor.processes.listening import listen
from nodeagent.supervisor.processes.remedies import explain_failure

LOST = "the node's launcher has ended"

Exit = asyncio.Future[Exited | None]
"""None if the launcher itself ended, and took the process with it."""

_REPORTS = channel.Receiver[Report](Report)


class StartError(Exception):
    """A process of the launcher's gave up before it had executed its program."""

    def __init__(self, failed: Failed) -> None:
        super().__init__(failed)
        self.failed = failed


class Process(msgspec.Struct, frozen=True):
    """This is a process that the launcher started, with the descriptors that it handed over."""

    token: int
    exited: Exit
    handed_over: list[int]

    async def wait(self) -> Exited | None:
        return await asyncio.shield(self.exited)


class LauncherLink:
    """The link starts the launcher, sends it requests, and learns how each process ended."""

    def __init__(self, liveness_lock: int) -> None:
        """Starts the launcher. Nothing forks after this, so it comes before gRPC is loaded."""
        ours, theirs = channel.socket_pair()
        self._deadline_socket, for_deadlines = channel.socket_pair()
        self._deadline_socket.setblocking(False)
        to_store, for_store = channel.socket_pair()
        with theirs, for_deadlines, for_store:
            passed = [for_deadlines.fileno(), for_store.fileno()]
            self._process = subprocess.Popen(
                python_command("nodeagent.launcher", *map(str, passed)),
                stdin=theirs.fileno(),
                stdout=liveness_lock,
                pass_fds=passed,
                env={},
                start_new_session=True,
            )
        self.store = DescriptorStore(to_store, self._process.pid)
        self._socket, self._channel = ours, aio.Channel(ours, _REPORTS)
        self._tokens = itertools.count(1)
        self._running: dict[int, Exit] = {}
        self._deadlines: dict[int, Callable[[], float]] = {}
        self._deadline_of_builds: Callable[[], float] | None = None
        self.lost = asyncio.Event()

    def with_deadline(self, deadline: Callable[[], float]) -> Self:
        """Returns a view of this link, whose `Build`s follow that deadline until they exit."""
        view = copy.copy(self)
        view._deadline_of_builds = deadline
        return view

    def send_deadlines(self) -> None:
        """Tells the launcher every deadline as it now is. Any thread may call this."""
        by_token = {token: deadline() for token, deadline in self._deadlines.copy().items()}
        with contextlib.suppress(OSError):  # The launcher has ended, or hangs.
            channel.send(self._deadline_socket, Deadlines(by_token))

    async def connect(self) -> None:
        try:
            greeting, _ = await self._channel.receive()
        except EOFError:
            raise UnavailableError(LOST) from None
        if isinstance(greeting, Failed):
            raise explain_failure(greeting)
        aio.spawn(self._collect_exits())

    async def close(self) -> None:
        """Returns once every process of the node is dead."""
        self._channel.hang_up()
        self.store.hang_up()
        await asyncio.to_thread(self._process.wait)

    async def start(self, request: Callable[[int], Start], fds: Sequence[int]) -> Process:
        """Returns once the program has been executed. `request` is given the new token."""
        if self.lost.is_set():
            raise UnavailableError(LOST)
        ours, theirs = channel.socket_pair()
        process = Process(next(self._tokens), asyncio.get_running_loop().create_future(), [])
        with theirs:
            self._running[process.token] = process.exited
            try:
                message = request(process.token)
                if isinstance(message, Build) and (deadline := self._deadline_of_builds):
                    self._deadlines[process.token] = deadline
                    message = replace(message, deadline=deadline())
                await self._channel.send(message, [theirs.fileno(), *fds])
            except BaseException as error:
                ours.close()
                self._running.pop(process.token, None)
                self._deadlines.pop(process.token, None)
                if isinstance(error, ConnectionError):
                    raise UnavailableError(LOST) from None
                raise
        with ours:
            await self._read_reports(process, ours)
        return process

    async def _read_reports(self, process: Process, line: socket.socket) -> None:
        reports = aio.Channel(line, _REPORTS)
        try:
            while True:
                report, handed_over = await reports.receive()
                process.handed_over.extend(handed_over)
                if isinstance(report, Failed):
                    await process.wait()
                    raise StartError(report)
        except EOFError:
            return
        except BaseException:
            self.signal(process, signal.SIGKILL)
            channel.close_all(process.handed_over)
            raise

    def signal(self, process: Process, number: int) -> None:
        if not process.exited.done():
            aio.spawn(self._tell(Signal(process.token, int(number))))

    def extend(self, process: Process, deadline: float, pidfd: int) -> None:
        """Gives the launcher the pidfd of the PID 1 that it is to kill at a `Build`'s deadline."""
        aio.spawn(self._tell(Extend(process.token, deadline), channel.copy_all([pidfd])))

    async def _tell(self, request: Signal | Extend, fds: Sequence[int] = ()) -> None:
        with contextlib.suppress(ConnectionError):
            await self._channel.send(request, fds)
        channel.close_all(fds)

    def _on_exit(self, exited: Exited | None, _: list[int]) -> None:
        assert exited
        self._deadlines.pop(exited.token, None)
        self._running.pop(exited.token).set_result(exited)

    async def _collect_exits(self) -> None:
        await listen(self._socket, channel.Receiver[Exited](Exited), self._on_exit)
        self.lost.set()
        while self._running:
            self._running.popitem()[1].set_result(None)
