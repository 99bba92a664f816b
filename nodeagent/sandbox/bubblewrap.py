"""The bubblewrap backend.

bubblewrap builds the sandbox once, around an idle holder that is its PID 1. Every command, the
first included, then enters through the launcher, so there is one path for streams, signals and
exit status, and no environment ever appears among bubblewrap's arguments.
"""

import asyncio
import contextlib
import functools
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

import msgspec

from nodeagent.linux import aio, channel
from nodeagent.model import launcher_messages as messages
from nodeagent.model import plan as inside
from nodeagent.model.errors import HostError
from nodeagent.model.launcher_messages import Confinement
from nodeagent.model.plan import MountKind, Plan, PlannedMount
from nodeagent.sandbox.command import Command, Invocation
from nodeagent.sandbox.launcher_link import Exit, LauncherLink, Process, StartError
from nodeagent.sandbox.planner import PROXY_DOOR
from nodeagent.sandbox.remedies import explain_bubblewrap, explain_failure

_OLDEST = (0, 8)
# As PID 1 it takes no signal from inside, and with SIGCHLD ignored the kernel reaps its orphans.
_HOLDER = ("/usr/bin/env", "--ignore-signal=CHLD", "cat")
_PING = b"\0"
_CREDENTIALS = struct.Struct("iII")


@dataclass(frozen=True)
class Bubblewrap:
    path: str
    version: str

    @classmethod
    def find(cls) -> "Bubblewrap":
        if not (path := shutil.which("bwrap")):
            raise HostError("bubblewrap (bwrap) is not on PATH; run: apt-get install bubblewrap")
        said = subprocess.run([path, "--version"], capture_output=True, text=True, check=False)
        version = re.search(r"(\d+)\.(\d+)\S*", said.stdout)
        if not version or (int(version[1]), int(version[2])) < _OLDEST:
            raise HostError(f"{path} is not bubblewrap 0.8 or later; install a newer one")
        return cls(os.path.realpath(path), version[0])

    def request(
        self, token: int, plan: Plan, confinement: Confinement, *, user_namespaces: bool
    ) -> messages.Build:
        # The launcher has already made the network namespace.
        argv = [self.path, "--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
        argv += ["--unshare-cgroup", "--hostname", inside.HOSTNAME]
        argv += ["--uid", str(inside.UID), "--gid", str(inside.UID)]
        argv += ["--as-pid-1", "--die-with-parent", "--new-session"]
        if not user_namespaces:
            argv.append("--disable-userns")
        contents = [*confinement.filters, *(text.encode() for text in plan.files.values())]
        descriptors = map(str, range(3, 3 + len(contents)))
        for _ in confinement.filters:
            argv += ["--add-seccomp-fd", next(descriptors)]
        for path in plan.files:
            argv += ["--perms", "0644", "--file", next(descriptors), path]
        sources = [mount for mount in plan.mounts if mount.kind is MountKind.HOST]
        for mount in plan.mounts:
            argv += _mount_arguments(mount, sources)
        # Both are bubblewrap's own tmpfs, which has no size.
        argv += ["--remount-ro", "/dev", "--remount-ro", "/", "--", *_HOLDER]
        return messages.Build(
            token,
            confinement,
            tuple(argv),
            tuple(contents),
            tuple(messages.Source(mount.source, mount.writable) for mount in sources),
            scratch_bytes=plan.limits.disk_bytes,
            scratch_dirs={
                _scratch_name(mount): 0o755 if mount.at in _USERS_OWN else 0o1777
                for mount in plan.mounts
                if mount.kind is MountKind.TEMPORARY
            },
            proxy_socket=os.path.basename(inside.PROXY_SOCKET),
            proxy_port=inside.PROXY_PORT if PROXY_DOOR in plan.doors else None,
        )

    @contextlib.asynccontextmanager
    async def build(
        self, launcher: LauncherLink, plan: Plan, confinement: Confinement, *, user_namespaces: bool
    ) -> AsyncIterator["Jail"]:
        """When the block ends, no process or mount of the sandbox is left."""
        request = functools.partial(
            self.request, plan=plan, confinement=confinement, user_namespaces=user_namespaces
        )
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(False)
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            try:
                monitor = await launcher.start(request, [theirs.fileno()])
            except StartError as error:
                raise explain_failure(error.failed) from None
            theirs.close()
            jail = Jail(launcher, monitor, confinement)
            try:
                await jail.find_holder(ours)
                yield jail
            finally:
                await jail.kill()
                await jail.release()


_USERS_OWN = (inside.HOME, inside.WORKSPACE)


def _scratch_name(mount: PlannedMount) -> str:
    return mount.at.strip("/").replace("/", "-")


def _mount_arguments(mount: PlannedMount, sources: list[PlannedMount]) -> list[str]:
    match mount.kind:
        case MountKind.SYSTEM:  # "try", because a package may have been removed since start-up.
            return ["--ro-bind-try", mount.source, mount.at]
        case MountKind.LINK:
            return ["--symlink", mount.source, mount.at]
        case MountKind.PROC | MountKind.DEV:
            return [f"--{mount.kind}", mount.at]
        case MountKind.TEMPORARY:
            return ["--bind", f"{messages.STAGED_SCRATCH}/{_scratch_name(mount)}", mount.at]
        case MountKind.PROXY:
            return ["--ro-bind", messages.STAGED_PROXY, mount.at]
        case MountKind.HOST:
            staged = messages.staged_source(sources.index(mount))
            return ["--bind" if mount.writable else "--ro-bind", staged, mount.at]


class Jail:
    """A built sandbox."""

    def __init__(self, launcher: LauncherLink, monitor: Process, confinement: Confinement) -> None:
        self._launcher = launcher
        self._monitor = monitor
        self._confinement = confinement
        self._holder: int | None = None
        self.holder_pid = 0

    @property
    def collapsed(self) -> Exit:
        return self._monitor.exited

    @property
    def scratch(self) -> int:
        """A descriptor of the temporary filesystem."""
        return self._monitor.handed_over[0]

    @property
    def doors(self) -> list[int]:
        return self._monitor.handed_over[1:]

    async def find_holder(self, line: socket.socket) -> None:
        """bubblewrap's --info-fd speaks before set-up is done, so wait for an echo from inside."""
        self.holder_pid = await _echo(line)
        holder = os.pidfd_open(self.holder_pid)
        try:
            await _echo(line)  # It is still alive, so that pid was still its own.
        except BaseException:
            os.close(holder)
            raise
        self._holder = holder

    async def start(self, invocation: Invocation) -> Command:
        with self._holder_copy() as holder:
            return await Command.start(self._launcher, holder, self._confinement, invocation)

    async def terminate_all(self) -> None:
        """Sends SIGTERM to every process, and returns once they have all ended."""
        outside_caps = msgspec.structs.replace(self._confinement, cgroup_files=())
        request = functools.partial(messages.Terminate, confinement=outside_caps)
        with self._holder_copy() as holder, contextlib.suppress(StartError):
            exited = await (await self._launcher.start(request, [holder])).wait()
            if exited and exited.status == 0:
                return
        await self._monitor.wait()  # With no word of them, they keep their grace period.

    async def kill(self) -> None:
        """The kernel kills all in a PID namespace with its PID 1, which is the last to go."""
        if self._holder is None:
            self._launcher.signal(self._monitor, signal.SIGKILL)
        else:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._holder, signal.SIGKILL)
            await aio.readable(self._holder)
        await self._monitor.wait()

    async def release(self) -> None:
        fds = [*self._monitor.handed_over, *([] if self._holder is None else [self._holder])]
        self._holder = None
        # The last close of the temporary filesystem frees all of its files.
        await asyncio.to_thread(channel.close_all, fds)

    @contextlib.contextmanager
    def _holder_copy(self) -> Iterator[int]:
        """A request may wait its turn, and the original's number be closed and used again."""
        assert self._holder is not None
        copy = os.dup(self._holder)
        try:
            yield copy
        finally:
            os.close(copy)


async def _echo(line: socket.socket) -> int:
    """The holder's pid, as the kernel attaches it to the echo. Other words are bubblewrap's."""
    said = b""
    with contextlib.suppress(BrokenPipeError):
        line.send(_PING)
    with contextlib.suppress(ConnectionResetError):
        while len(said) < 4096:
            await aio.readable(line.fileno())
            data, extras, _, _ = line.recvmsg(4096, socket.CMSG_SPACE(_CREDENTIALS.size))
            if data == _PING:
                return int(_CREDENTIALS.unpack(extras[0][2])[0])
            if not data:
                break
            said += data
    raise explain_bubblewrap(said.decode(errors="replace"))
