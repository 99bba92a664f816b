"""What a backend is: something that builds a plan into a jail."""

import contextlib
import os
import shutil
import socket
import subprocess
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self

from nodeagent.ipc import launcher as messages
from nodeagent.ipc.launcher import Confinement
from nodeagent.model import plan as inside
from nodeagent.model.config import Config, NetworkStack
from nodeagent.model.plan import MountKind, Plan, PlannedMount
from nodeagent.supervisor.backends.jail import Jail
from nodeagent.supervisor.backends.profiles import ReadyProfile
from nodeagent.supervisor.processes.launcher_link import LauncherLink, Process, StartError
from nodeagent.supervisor.processes.remedies import explain_failure

_USERS_OWN = (inside.HOME, inside.WORKSPACE)
_STAGED = (MountKind.HOST, MountKind.VOLUME)


@dataclass(frozen=True)
class BuildRequest:
    """A plan, with what is only settled at launch."""

    plan: Plan
    profile: ReadyProfile
    uid: int | None
    cgroup_files: tuple[str, ...]
    trust_stores: dict[str, int]
    """Descriptors, by path. They are too large to be copied from message to message."""
    scratch_bytes: int
    deadline: float | None
    spare_uids: tuple[int, ...]

    @property
    def image(self) -> str | None:
        return next(
            (each.source for each in self.plan.mounts if each.kind is MountKind.IMAGE), None
        )

    def staged(self, mount: PlannedMount) -> str:
        """Where the backend finds a mount's source."""
        if mount.kind is MountKind.TEMPORARY:
            return f"{messages.STAGED_SCRATCH}/{_scratch_name(mount)}"
        if mount.kind in _STAGED:
            return messages.staged_source(self._sources.index(mount))
        return messages.STAGED_PROXY if mount.kind is MountKind.PROXY else mount.source

    def message(
        self,
        token: int,
        argv: list[str],
        contents: list[bytes],
        confinement: Confinement,
        runsc_config: messages.RunscConfig | None = None,
    ) -> messages.Build:
        """After `contents` come the generated files."""
        mounts = self.plan.mounts
        return messages.Build(
            token,
            confinement,
            tuple(argv),
            (*contents, *map(str.encode, self.plan.files.values())),
            tuple(
                messages.Source(m.source, m.writable, m.kind is MountKind.VOLUME)
                for m in self._sources
            ),
            scratch_bytes=self.scratch_bytes,
            scratch_dirs={
                _scratch_name(mount): 0o755 if mount.at in _USERS_OWN else 0o1777
                for mount in mounts
                if mount.kind is MountKind.TEMPORARY
            },
            proxy_socket=os.path.basename(inside.PROXY_SOCKET),
            socket_only=self.plan.socket_only,
            deadline=self.deadline,
            root=self._root() if runsc_config or self.image else None,
            runsc_config=runsc_config,
        )

    @property
    def _sources(self) -> list[PlannedMount]:
        return [mount for mount in self.plan.mounts if mount.kind in _STAGED]

    def _root(self) -> messages.Root:
        mounts = [each for each in self.plan.mounts if each.kind is not MountKind.IMAGE]
        links = {each.at: each.source for each in mounts if each.kind is MountKind.LINK}
        files = [each.at for each in mounts if each.is_file]
        directories = [each.at for each in mounts if not each.is_file and each.at not in links]
        generated = (*self.plan.files, *self.trust_stores)
        return messages.Root(self.image, (*directories, "/sys"), (*files,), links, generated)


@dataclass(frozen=True)
class Traits:
    """How a backend differs from others, as far as the rest of the supervisor must know."""

    title: str
    """Its name in a message."""
    is_optional: bool
    """Whether a node is of use without it. If so, a tier that needs it is refused when planned."""
    proxy_address: str
    """Where a sandbox finds the proxy."""
    spare_uids: int
    """How many host uids it needs for itself, beside the sandbox's."""
    fixes_caps_at_boot: bool
    """Whether the sandbox is told its caps as it boots. Its cap on pids then cannot be lowered."""


class Backend(Protocol):
    """A way to build the box that a sandbox runs in, and to start init there."""

    traits: ClassVar[Traits]

    @classmethod
    def find(cls) -> Self:
        """Looks for the backend on this host. Raises HostError with a remedy if it is unusable."""

    @staticmethod
    def network_stack(config: Config, *, socket_only: bool) -> NetworkStack:
        """Says which network stack a sandbox is to have."""

    @property
    def version(self) -> str: ...

    def lack_under(self, config: Config) -> str:
        """Says why it has proved unable to do what that config asks, or returns ""."""

    def host_pids(self, pids: int) -> int:
        """How many tasks the host must allow, for a sandbox to have that many."""

    def build(
        self, launcher: LauncherLink, request: BuildRequest
    ) -> contextlib.AbstractAsyncContextManager[Jail]:
        """When the block ends, no process or mount of the sandbox is left."""


def version_of(program: str) -> tuple[str, str] | None:
    """Its path, and what it says of its version."""
    if not (path := shutil.which(program)):
        return None
    said = subprocess.run([path, "--version"], capture_output=True, text=True, check=False)
    return os.path.realpath(path), said.stdout


@contextlib.asynccontextmanager
async def built(
    launcher: LauncherLink,
    request: BuildRequest,
    message: Callable[[int], messages.Build],
    jail_of: Callable[[Process], Jail],
) -> AsyncIterator[Jail]:
    """For a program that runs an idle holder on its standard streams."""
    # Two, since gVisor takes a second copy of one socket to be non-blocking.
    (asking, stdin), (hearing, stdout) = socket.socketpair(), socket.socketpair()
    with asking, stdin, hearing, stdout:
        hearing.setblocking(False)
        hearing.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        try:
            fds = [stdin.fileno(), stdout.fileno(), *request.trust_stores.values()]
            monitor = await launcher.start(message, fds)
        except StartError as error:
            raise explain_failure(error.failed) from None
        stdin.close()
        stdout.close()
        jail = jail_of(monitor)
        try:
            await jail.find_holder(asking, hearing)
            yield jail
        finally:
            await jail.kill()
            await jail.release()


def _scratch_name(mount: PlannedMount) -> str:
    return mount.at.strip("/").replace("/", "-")
