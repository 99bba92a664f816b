"""What a backend is asked to build, and the launcher's part of that."""

import os
from dataclasses import dataclass

from nodeagent.ipc import launcher as messages
from nodeagent.model import plan as inside
from nodeagent.model.plan import MountKind, Plan, PlannedMount
from nodeagent.supervisor.backends.profiles import ReadyProfile
from nodeagent.supervisor.cgroups.base import Cgroup
from nodeagent.supervisor.processes.init_program import init_program

_USERS_OWN = (inside.HOME, inside.WORKSPACE)
_STAGED = (MountKind.HOST, MountKind.VOLUME)


@dataclass(frozen=True)
class BuildRequest:
    """A build request is a plan, together with what is only settled at launch."""

    plan: Plan
    profile: ReadyProfile
    uid: int | None
    """The sandbox's uid on the host, or None on a rootless node."""
    cgroup: Cgroup
    cgroup_files: tuple[str, ...]
    """The files through which a process joins that cgroup."""
    trust_stores: dict[str, int]
    """Descriptors, by their path in the sandbox. They are too large to be copied into a message."""
    scratch_bytes: int
    deadline: float | None
    """When the session's lease runs out, if it has one."""
    spare_uids: tuple[int, ...]
    image: messages.Layers | None = None

    @property
    def fds(self) -> list[int]:
        """The descriptors that go with `message`, after init's streams."""
        return [init_program(), *self.trust_stores.values()]

    def staged(self, mount: PlannedMount) -> str:
        """Says where the backend's program finds a mount's source."""
        if mount.kind is MountKind.TEMPORARY:
            return f"{messages.STAGED_SCRATCH}/{_scratch_name(mount)}"
        if mount.kind in _STAGED:
            return messages.staged_source(self._sources.index(mount))
        return messages.STAGED_PROXY if mount.kind is MountKind.PROXY else mount.source

    def message(
        self,
        token: int,
        argv: list[str],
        contents: tuple[bytes, ...] = (),
        runsc: messages.RunscConfig | None = None,
    ) -> messages.Build:
        """The program finds `contents` after init's executable, and then any generated files."""
        return messages.Build(
            token,
            self.uid,
            self.cgroup_files,
            tuple(argv),
            (*contents, *map(str.encode, self.plan.files.values())),
            tuple(
                messages.Source(each.source, each.writable, each.kind is MountKind.VOLUME)
                for each in self._sources
            ),
            scratch_bytes=self.scratch_bytes,
            scratch_dirs={
                _scratch_name(mount): 0o755 if mount.at in _USERS_OWN else 0o1777
                for mount in self.plan.mounts
                if mount.kind is MountKind.TEMPORARY
            },
            proxy_socket=os.path.basename(inside.PROXY_SOCKET),
            socket_only=self.plan.socket_only,
            deadline=self.deadline,
            root=self._root() if runsc or self.image else None,
            runsc=runsc,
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


def _scratch_name(mount: PlannedMount) -> str:
    return mount.at.strip("/").replace("/", "-")
