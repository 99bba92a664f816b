"""A sandbox that a backend has built, with init running in it. It is the same for every backend."""

import asyncio
import contextlib
import functools
import os
import select
import signal
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence

import msgspec

from nodeagent.ipc import launcher as messages
from nodeagent.linux import aio, channel
from nodeagent.model.config import NetworkStack
from nodeagent.model.errors import HostError, SandboxStateError
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.backends.handles import Handles
from nodeagent.supervisor.cgroups.base import Cgroup
from nodeagent.supervisor.processes.init_link import InitLink
from nodeagent.supervisor.processes.launcher_link import Exit, LauncherLink, Process, StartError

BOOT_SECONDS = 120
"""How long a backend has to start init. Under emulation, gVisor takes a good part of it."""

MAX_CONNECTING = 8
"""Connections into a sandbox that are being made at once. Each takes a process of the launcher."""
_CONNECT_SECONDS = 0.005
"""An account is charged this much for that process."""
_LOOPBACK = ("127.0.0.1", "::1")

_GREETING = b"\0"
_CREDENTIALS = struct.Struct("iII")
_MAX_COMPLAINT = 4096

Connect = Callable[[LauncherLink, int, int, Sequence[str]], Awaitable[socket.socket | None]]
"""Given the pidfd of a jail's PID 1, a port and addresses, connects. None means no one listens."""


class Blueprint(msgspec.Struct, frozen=True):
    """A blueprint is all that a backend supplies to have a jail started."""

    message: Callable[[int], messages.Build]
    fds: list[int]
    """The descriptors that follow init's three streams."""
    network_stack: NetworkStack
    pid_1: Callable[[int], int]
    """Finds the host's process whose death ends the sandbox, from the one that speaks for init."""
    explain: Callable[[str], HostError]
    """Makes an error of what the backend's program said as it failed."""
    connect: Connect
    idle_tasks: int | None
    """What the cgroup counts when only init runs, if that is always the same."""
    has_layer_on_disk: bool
    views: tuple[str, ...]
    holds_writes: bool


class Jail:
    """A jail is a built sandbox. Commands go through `init`, but ending it needs no help."""

    def __init__(
        self,
        launcher: LauncherLink,
        blueprint: Blueprint,
        monitor: Process,
        pipes: tuple[socket.socket, int],
        cgroup: Cgroup,
        uid: int | None,
    ) -> None:
        self._launcher = launcher
        self._blueprint = blueprint
        self._monitor = monitor
        """The backend's own program, which ends when the sandbox does."""
        self._pidfd: int | None = None
        self._is_sealed = self._is_signalled = False
        self._connecting = asyncio.Semaphore(MAX_CONNECTING)
        self.init = InitLink(*pipes, self._on_fault, cgroup)
        self.handles = Handles(
            launcher.store,
            monitor.handed_over,
            blueprint.views,
            has_layer_on_disk=blueprint.has_layer_on_disk,
            holds_writes=blueprint.holds_writes,
        )
        self.init_pid = 0
        self.kernel_pid = 0
        """The process that is the sandbox's own kernel, if it has one."""
        self.died_by_itself = False
        """Whether it collapsed before anyone had it killed."""
        self.fault = ""
        """What init did wrong, if the sandbox was killed for that."""
        self.uid = uid
        """Its uid on the host, unless the node is rootless."""
        self.network_stack = blueprint.network_stack
        self.idle_tasks = blueprint.idle_tasks
        monitor.exited.add_done_callback(self._on_collapse)

    @property
    def collapsed(self) -> Exit:
        """Is done once the backend's program has ended."""
        return self._monitor.exited

    @property
    def is_sound(self) -> bool:
        return not (self.collapsed.done() or self._is_sealed)

    async def meet_init(self, startup: socket.socket) -> None:
        """Waits until init is ready, and takes hold of the process whose death ends the sandbox."""
        speaker = await _hear(startup, self._blueprint.explain)
        try:
            pidfd = os.pidfd_open(pid := self._blueprint.pid_1(speaker))
        except ProcessLookupError:
            raise self._blueprint.explain("") from None
        try:
            # Only if init still answers was that pid still its own.
            if await self.init.ping() != 0:
                raise self._blueprint.explain("")
        except BaseException:
            os.close(pidfd)
            raise
        self._pidfd, self.init_pid = pidfd, pid
        self.kernel_pid = 0 if speaker == pid else speaker

    def extend(self, deadline: float) -> None:
        """Lets the launcher kill PID 1 when the lease runs out, should the supervisor hang."""
        if self._pidfd is not None:
            self._launcher.extend(self._monitor, deadline, self._pidfd)

    async def connect(self, port: int, addresses: Sequence[str] = _LOOPBACK) -> socket.socket:
        """Connects to a server in the sandbox, at the first of its own addresses that has one."""
        async with self._connecting:
            await fair_share.turn()
            fair_share.charge(_CONNECT_SECONDS)
            with self._pidfd_copy() as pidfd, contextlib.suppress(StartError):
                if made := await self._blueprint.connect(self._launcher, pidfd, port, addresses):
                    return made
        raise SandboxStateError(f"nothing in the sandbox listens on port {port}")

    def seal(self) -> None:
        """Sends SIGKILL to PID 1, without waiting. The kernel then kills all of its namespace."""
        self._is_sealed = True
        if self._pidfd is None:
            self._launcher.signal(self._monitor, signal.SIGKILL)
        elif not self._is_signalled:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)
            self._is_signalled = True

    def collapse(self) -> None:
        """Is `seal`, for a sandbox that is as good as dead by its own doing."""
        self.died_by_itself |= not self._is_sealed
        self.seal()

    async def kill(self) -> None:
        """Returns once every process is dead. PID 1 is the last to go."""
        self.seal()
        await self._monitor.wait()
        if self._pidfd is not None and not _has_exited(self._pidfd):
            await aio.readable(self._pidfd)
        self._on_collapse(self.collapsed)

    async def release(self) -> None:
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None
        await self.handles.close()

    def _on_fault(self, fault: str) -> None:
        if self.is_sound:
            self.fault = fault
        self.seal()

    def _on_collapse(self, collapsed: Exit) -> None:
        self.collapse()  # A PID 1 that has been taken over need not die with its parent.
        self.init.close(signal.SIGKILL if collapsed.result() else None)

    @contextlib.contextmanager
    def _pidfd_copy(self) -> Iterator[int]:
        """A request may wait its turn, and the original's number be closed and used again."""
        if self._pidfd is None or self._is_sealed:
            raise SandboxStateError("the sandbox has ended")
        copy = os.dup(self._pidfd)
        try:
            yield copy
        finally:
            os.close(copy)


@contextlib.asynccontextmanager
async def started(
    launcher: LauncherLink, blueprint: Blueprint, cgroup: Cgroup, uid: int | None
) -> AsyncIterator[Jail]:
    """Runs a backend's program, whose three streams become init's. Raises StartError or HostError.

    When the block ends, no process or mount of the sandbox is left.
    """
    startup, its_startup = socket.socketpair()
    with startup:
        with its_startup, contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            requests, its_requests = channel.socket_pair()
            ours.enter_context(requests)
            theirs.enter_context(its_requests)
            # One way only. To close a descriptor that init had sent could block the supervisor.
            requests.shutdown(socket.SHUT_RD)
            events, its_events = channel.pipe(ours, theirs)
            startup.setblocking(False)
            startup.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            streams = [its_requests.fileno(), its_events, its_startup.fileno()]
            monitor = await launcher.start(blueprint.message, [*streams, *blueprint.fds])
            ours.pop_all()
        jail = Jail(launcher, blueprint, monitor, (requests, events), cgroup, uid)
        try:
            try:
                async with asyncio.timeout(BOOT_SECONDS):
                    await jail.meet_init(startup)
            except TimeoutError:
                raise blueprint.explain(f"init did not start within {BOOT_SECONDS}s") from None
            startup.close()
            yield jail
        finally:
            await jail.kill()
            await jail.release()


async def connect_on_loopback(
    launcher: LauncherLink, pidfd: int, port: int, addresses: Sequence[str]
) -> socket.socket | None:
    """A `Connect` for a sandbox whose sockets are the host kernel's."""
    for address in addresses:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        request = functools.partial(messages.MakeSocket, family=int(family))
        with contextlib.ExitStack() as unless_connected, contextlib.suppress(StartError, OSError):
            for fd in (await launcher.start(request, [pidfd])).handed_over:
                sock = unless_connected.enter_context(socket.socket(fileno=fd))
                await aio.connect(sock, (address, port))
                unless_connected.pop_all()
                return sock
    return None


def _has_exited(pidfd: int) -> bool:
    (exited := select.poll()).register(pidfd, select.POLLIN)
    return bool(exited.poll(0))


async def _hear(startup: socket.socket, explain: Callable[[str], HostError]) -> int:
    """Returns the pid that the kernel attaches to init's greeting, or explains other words."""
    said = b""
    while len(said) < _MAX_COMPLAINT:
        await aio.readable(startup.fileno())
        data, extras, _, _ = startup.recvmsg(_MAX_COMPLAINT, socket.CMSG_SPACE(_CREDENTIALS.size))
        if data == _GREETING:
            return int(_CREDENTIALS.unpack(extras[0][2])[0])
        if not data:
            break
        said += data
    raise explain(" ".join(said.decode(errors="replace").split()))
