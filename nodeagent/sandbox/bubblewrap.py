"""The bubblewrap backend.

bubblewrap builds the sandbox once, around an idle holder that is its PID 1. Every command, the
first included, then enters through the launcher, so there is one path for streams, signals and
exit status, and no environment ever appears among bubblewrap's arguments.
"""

import contextlib
import functools
import itertools
import os
import re
import shutil
import socket
import subprocess
from collections.abc import AsyncIterator
from dataclasses import dataclass

from nodeagent.model import launcher_messages as messages
from nodeagent.model import plan as inside
from nodeagent.model.doors import PROXY_DOOR
from nodeagent.model.errors import HostError
from nodeagent.model.launcher_messages import Confinement
from nodeagent.model.plan import MountKind, Plan, PlannedMount
from nodeagent.sandbox.jail import Jail
from nodeagent.sandbox.launcher_link import LauncherLink, StartError
from nodeagent.sandbox.remedies import explain_failure

_OLDEST = (0, 8)
# As PID 1 it takes no signal from inside, and with SIGCHLD ignored the kernel reaps its orphans.
_HOLDER = ("/usr/bin/env", "--ignore-signal=CHLD", "cat")
_STAGED = (MountKind.HOST, MountKind.VOLUME)
_USERS_OWN = (inside.HOME, inside.WORKSPACE)


@dataclass(frozen=True)
class Order:
    """A plan, with what is only settled at launch."""

    plan: Plan
    confinement: Confinement
    user_namespaces: bool
    trust_stores: dict[str, int]
    """Descriptors, by path. They are too large to be copied from message to message."""
    scratch_bytes: int
    deadline: float | None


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

    def request(self, token: int, order: Order) -> messages.Build:
        plan, confinement = order.plan, order.confinement
        # The launcher has already made the network namespace.
        argv = [self.path, "--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
        argv += ["--unshare-cgroup", "--hostname", inside.HOSTNAME]
        argv += ["--uid", str(inside.UID), "--gid", str(inside.UID)]
        argv += ["--as-pid-1", "--die-with-parent", "--new-session"]
        if not order.user_namespaces:
            argv.append("--disable-userns")
        contents = [*confinement.filters, *map(str.encode, plan.files.values())]
        descriptors = map(str, itertools.count(3))
        for _ in confinement.filters:
            argv += ["--add-seccomp-fd", next(descriptors)]
        for path in (*plan.files, *order.trust_stores):
            argv += ["--perms", "0644", "--file", next(descriptors), path]
        sources = [mount for mount in plan.mounts if mount.kind in _STAGED]
        for mount in plan.mounts:
            argv += _mount_arguments(mount, sources)
        # Both are bubblewrap's own tmpfs, which has no size.
        argv += ["--remount-ro", "/dev", "--remount-ro", "/", "--", *_HOLDER]
        return messages.Build(
            token,
            confinement,
            tuple(argv),
            tuple(contents),
            tuple(
                messages.Source(m.source, m.writable, m.kind is MountKind.VOLUME) for m in sources
            ),
            scratch_bytes=order.scratch_bytes,
            scratch_dirs={
                _scratch_name(mount): 0o755 if mount.at in _USERS_OWN else 0o1777
                for mount in plan.mounts
                if mount.kind is MountKind.TEMPORARY
            },
            proxy_socket=os.path.basename(inside.PROXY_SOCKET),
            socket_only=PROXY_DOOR not in plan.doors,
            deadline=order.deadline,
        )

    @contextlib.asynccontextmanager
    async def build(self, launcher: LauncherLink, order: Order) -> AsyncIterator[Jail]:
        """When the block ends, no process or mount of the sandbox is left."""
        request = functools.partial(self.request, order=order)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(False)
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            try:
                monitor = await launcher.start(
                    request, [theirs.fileno(), *order.trust_stores.values()]
                )
            except StartError as error:
                raise explain_failure(error.failed) from None
            theirs.close()
            jail = Jail(launcher, monitor, order.confinement)
            try:
                await jail.find_holder(ours)
                yield jail
            finally:
                await jail.kill()
                await jail.release()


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
        case MountKind.HOST | MountKind.VOLUME:
            staged = messages.staged_source(sources.index(mount))
            return ["--bind" if mount.writable else "--ro-bind", staged, mount.at]
