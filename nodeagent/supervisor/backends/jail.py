"""A built sandbox: entering its namespaces, and ending it."""

import asyncio
import contextlib
import functools
import os
import signal
import socket
import struct
from collections.abc import Callable, Iterator

import msgspec

from nodeagent.ipc import launcher as messages
from nodeagent.ipc.launcher import Confinement
from nodeagent.linux import aio, channel
from nodeagent.model.config import NetworkStack
from nodeagent.model.errors import HostError, SandboxStateError
from nodeagent.supervisor.processes.launcher_link import (
    Exit,
    LauncherLink,
    Process,
    StartError,
    Starting,
)
from nodeagent.supervisor.processes.remedies import explain_bubblewrap
from nodeagent.supervisor.sandbox.command import Command, Invocation

_PING = b"\0"
_CREDENTIALS = struct.Struct("iII")


class Jail:
    network_stack = NetworkStack.HOST
    idle_tasks: int | None = 2
    """What its cgroup counts when nothing runs in it: bubblewrap and the holder."""

    def __init__(self, launcher: LauncherLink, monitor: Process, confinement: Confinement) -> None:
        self._launcher = launcher
        self._monitor = monitor
        self._confinement = confinement
        self._uncapped = msgspec.structs.replace(confinement, cgroup_files=())
        self._holder: int | None = None
        self._waiting: Starting | None = None
        self._is_sealed = False
        self.holder_pid = 0

    @property
    def collapsed(self) -> Exit:
        return self._monitor.exited

    @property
    def scratch(self) -> int:
        """A descriptor of the temporary filesystem."""
        return self._monitor.handed_over[0]

    @property
    def listeners(self) -> list[int]:
        return self._monitor.handed_over[1:]

    async def find_holder(self, asking: socket.socket, hearing: socket.socket) -> None:
        """bubblewrap's --info-fd speaks before set-up is done, so wait for an echo from inside."""
        echo = functools.partial(_echo, asking, hearing, self._explain)
        self.holder_pid = self._first_process(await echo())
        try:
            holder = os.pidfd_open(self.holder_pid)
        except OSError:
            await echo()  # If it has died, this says why.
            raise
        try:
            await echo()  # It is still alive, so that pid was still its own.
        except BaseException:
            os.close(holder)
            raise
        self._holder = holder

    def extend(self, deadline: float) -> None:
        self._launcher.extend(self._monitor, deadline)

    async def prepare_start(self) -> None:
        """Has a process enter now, and wait for the first command."""
        self._waiting = await self._enter()

    def dismiss_waiting(self) -> None:
        if self._waiting:
            self._waiting.abandon()
            self._waiting = None

    @property
    def is_sound(self) -> bool:
        return not (
            self.collapsed.done() or (self._waiting and self._waiting.process.exited.done())
        )

    async def start(self, invocation: Invocation) -> Command:
        size = invocation.terminal
        program = messages.Program(
            invocation.argv,
            invocation.whole_env,
            invocation.cwd,
            (size.rows, size.columns) if size else None,
        )

        async def begin(streams: list[int]) -> Starting:
            if (uid := self._confinement.uid) is not None:
                for stream in streams:
                    os.fchown(stream, uid, uid)  # Or the command could not open /dev/stdout.
            waiting, self._waiting = self._waiting, None
            return waiting or await self._enter()

        return await Command.start(self._launcher, begin, bool(size), program)

    async def connect(self, port: int) -> socket.socket:
        """To a server on the sandbox's loopback."""
        for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
            request = functools.partial(messages.MakeSocket, family=int(family))
            with (
                contextlib.ExitStack() as unless_connected,
                contextlib.suppress(StartError, OSError),
            ):
                with self._holder_copy() as holder:
                    made = await self._launcher.start(request, [holder])
                for fd in made.handed_over:
                    sock = unless_connected.enter_context(socket.socket(fileno=fd))
                    await aio.connect(sock, (address, port))
                    unless_connected.pop_all()
                    return sock
        raise SandboxStateError(f"nothing in the sandbox listens on port {port}")

    async def terminate_all(self) -> None:
        """Sends SIGTERM to every process, and returns once they have all ended."""
        request = functools.partial(messages.Terminate, confinement=self._uncapped)
        with self._holder_copy() as holder, contextlib.suppress(StartError):
            exited = await (await self._launcher.start(request, [holder])).wait()
            if exited and exited.status == 0:
                return
        await self._monitor.wait()  # With no word of them, they keep their grace period.

    def seal(self) -> None:
        """Sends the holder SIGKILL, without waiting. No command starts from now on."""
        self._is_sealed = True
        self.dismiss_waiting()
        if self._holder is not None:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._holder, signal.SIGKILL)

    async def kill(self) -> None:
        """The kernel kills all in a PID namespace with its PID 1, which is the last to go."""
        self.seal()
        if self._holder is None:
            self._launcher.signal(self._monitor, signal.SIGKILL)
        else:
            await aio.readable(self._holder)
        await self._monitor.wait()

    async def release(self) -> None:
        fds = [*self._monitor.handed_over, *([] if self._holder is None else [self._holder])]
        self._holder = None
        # The last close of the temporary filesystem frees all of its files.
        await asyncio.to_thread(channel.close_all, fds)

    async def _enter(self) -> Starting:
        request = functools.partial(messages.Enter, confinement=self._confinement)
        with self._holder_copy() as holder:
            return await self._launcher.begin(request, [holder])

    def _first_process(self, echoing: int) -> int:
        """The PID 1 whose death ends the sandbox."""
        return echoing

    def _explain(self, said: str) -> HostError:
        return explain_bubblewrap(said)

    @contextlib.contextmanager
    def _holder_copy(self) -> Iterator[int]:
        """A request may wait its turn, and the original's number be closed and used again."""
        if self._holder is None or self._is_sealed:
            raise SandboxStateError("the sandbox has ended")
        copy = os.dup(self._holder)
        try:
            yield copy
        finally:
            os.close(copy)


async def _echo(
    asking: socket.socket, hearing: socket.socket, explain: Callable[[str], HostError]
) -> int:
    """The holder's pid, as the kernel attaches it to the echo. Other words are the backend's."""
    said = b""
    with contextlib.suppress(BrokenPipeError):
        asking.send(_PING)
    with contextlib.suppress(ConnectionResetError):
        while len(said) < 4096:
            await aio.readable(hearing.fileno())
            data, extras, _, _ = hearing.recvmsg(4096, socket.CMSG_SPACE(_CREDENTIALS.size))
            if data == _PING:
                return int(_CREDENTIALS.unpack(extras[0][2])[0])
            if not data:
                break
            said += data
    raise explain(said.decode(errors="replace"))
