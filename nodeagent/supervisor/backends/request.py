"""What a backend is asked to build, and the launcher's part of that."""

import functools
import os
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field

from nodeagent.ipc import launcher as messages
from nodeagent.ipc.guards import Guards
from nodeagent.linux.mountinfo import is_within
from nodeagent.model import plan as inside
from nodeagent.model.plan import MountKind, Plan, PlannedMount
from nodeagent.supervisor.backends.nesting import STAGED_KINDS, guards_of, is_nested
from nodeagent.supervisor.backends.profiles import ReadyProfile
from nodeagent.supervisor.cgroups.tree import SandboxCgroup
from nodeagent.supervisor.processes.init_program import init_program

_IN_RUN = ("lock", "postgresql", os.path.basename(inside.PROXY_DIR))
"""Debian makes the first two as it boots, and its programs expect them."""
_ADDED_ROOTS = "/usr/local/share/ca-certificates/nodeagent.crt"
"""When root installs ca-certificates, the bundle is made anew, and takes in what lies here."""


@dataclass(frozen=True)
class BuildRequest:
    """A build request is a plan, together with what is only settled at launch."""

    plan: Plan
    profile: ReadyProfile
    uid: int | None
    """The sandbox's uid on the host, or None on a rootless node."""
    cgroup: SandboxCgroup
    trust_stores: dict[str, int]
    """Descriptors, by their path in the sandbox. They are too large to be copied into a message."""
    scratch_bytes: int
    deadline: float | None
    """When the session's lease runs out, if it has one."""
    spare_uids: tuple[int, ...]
    own_roots: tuple[bytes, ...]
    """The certificates, in DER, that it trusts beside the system's."""
    image: messages.Layers | None = None
    writable_layer: str | None = None
    """The directory for what it writes over its image, unless that is held in memory."""
    has_remote_files: bool = False
    """Whether it has a workspace or a home on NFS, whose server goes by host uids alone."""
    overlays: dict[str, messages.Layers] = field(default_factory=dict)
    """The layers that temporary directories start from, by their paths in the sandbox."""
    held_changes: str = ""
    """The directory for what it writes to its workspace, under review."""
    guard_reports: int | None = None
    """Where the launcher reports on `guards`, if there are any."""

    @functools.cached_property
    def guards(self) -> Guards | None:
        return guards_of(self.plan, self.staged)

    @functools.cached_property
    def backend_mounts(self) -> list[PlannedMount]:
        """The plan's mounts, less those that the launcher puts within others."""
        return [mount for mount in self.plan.mounts if not is_nested(self.plan, mount)]

    @property
    def views(self) -> tuple[str, ...]:
        """The path in the sandbox of each overlay, in the order of the launcher's report."""
        return ("/",) * bool(self.image) + (*self.overlays,)

    @property
    def fds(self) -> list[int]:
        """The descriptors that go with `message`, after init's streams."""
        reports = [] if self.guard_reports is None else [self.guard_reports]
        return [init_program(), *self.trust_stores.values(), *reports]

    def staged(self, mount: PlannedMount) -> str:
        """Says where the backend's program finds a mount's source."""
        if mount.kind is MountKind.TEMPORARY:
            return f"{messages.STAGED_SCRATCH}/{scratch_name(mount.at)}"
        if mount.kind in STAGED_KINDS:
            return messages.staged_source(self._sources.index(mount))
        return messages.STAGED_PROXY if mount.kind is MountKind.PROXY else mount.source

    def destination(self, mount: PlannedMount) -> str:
        """Says where the backend's program is to put a mount."""
        if self.image:
            return messages.mount_point(self._mounted.index(mount))
        # bubblewrap 0.8 would look for the target of such a link outside the sandbox's root.
        for link, target in self._links.items():
            if is_within(mount.at, link):
                return target + mount.at.removeprefix(link)
        return mount.at

    def message(
        self,
        token: int,
        argv: list[str],
        is_part_of_root: Callable[[PlannedMount], bool],
        contents: tuple[bytes, ...] = (),
        runsc: messages.RunscConfig | None = None,
        sys: dict[str, str] | None = None,
    ) -> messages.Build:
        """The launcher makes the mounts that are part of the root, and the program makes the rest.

        That program finds `contents` in the descriptors that follow init's executable.
        """
        return messages.Build(
            token,
            self.uid,
            self.cgroup.join_files,
            tuple(argv),
            contents,
            tuple(map(self._source, self._sources)),
            scratch_bytes=self.scratch_bytes,
            scratch_dirs=self._scratch_dirs(),
            proxy_socket=os.path.basename(inside.PROXY_SOCKET),
            socket_only=self.plan.socket_only,
            deadline=self.deadline,
            root=self._root(is_part_of_root),
            runsc=runsc,
            sys=sys or {},
            overlays={scratch_name(at): layers for at, layers in self.overlays.items()},
            guards=self.guards,
        )

    def _source(self, mount: PlannedMount) -> messages.Source:
        held_in = self.held_changes if mount.at == self.plan.workspace else ""
        is_writable = mount.writable and not held_in
        return messages.Source(mount.source, is_writable, mount.kind is MountKind.VOLUME, held_in)

    @functools.cached_property
    def _sources(self) -> list[PlannedMount]:
        return [mount for mount in self.plan.mounts if mount.kind in STAGED_KINDS]

    @functools.cached_property
    def _mounted(self) -> list[PlannedMount]:
        """The mounts that need a mount point, but for the system's. One under a link has one."""
        kinds = (MountKind.IMAGE, MountKind.LINK, MountKind.SYSTEM)
        return [
            mount
            for mount in self.backend_mounts
            if mount.kind not in kinds
            and not (
                mount.kind is MountKind.HOST and any(is_within(mount.at, at) for at in self._links)
            )
        ]

    @functools.cached_property
    def _links(self) -> dict[str, str]:
        return {each.at: each.source for each in self.plan.mounts if each.kind is MountKind.LINK}

    def _scratch_dirs(self) -> dict[str, int]:
        modes, users_own = {}, (inside.home_of(self.plan.user_name), inside.WORKSPACE, inside.RUN)
        for mount in (each for each in self.plan.mounts if each.kind is MountKind.TEMPORARY):
            modes[name := scratch_name(mount.at)] = 0o755 if mount.at in users_own else 0o1777
            if mount.at == inside.RUN:
                modes |= {f"{name}/{each}": 0o755 for each in _IN_RUN}
        return modes

    def _root(self, is_part_of_root: Callable[[PlannedMount], bool]) -> messages.Root:
        def point(mount: PlannedMount) -> messages.MountPoint:
            source = messages.Source(self.staged(mount), mount.writable)
            return messages.MountPoint(
                mount.at, mount.is_file, source if is_part_of_root(mount) else None
            )

        plan = self.plan
        directories = dict.fromkeys((plan.cwd, plan.exec_cwd) if self.image else (), 0o755)
        optional_files = dict(plan.optional_files)
        if plan.isolation.root_inside:
            directories |= {inside.WORKSPACE: 0o755, "/tmp": 0o1777}
            directories[os.path.dirname(_ADDED_ROOTS)] = 0o755
            optional_files[_ADDED_ROOTS] = "".join(map(ssl.DER_cert_to_PEM_cert, self.own_roots))
        return messages.Root(
            self.image,
            tuple(map(point, self._mounted)),
            tuple(
                messages.SystemMount(each.at, each.source, each.is_file)
                for each in plan.mounts
                if each.kind is MountKind.SYSTEM
            ),
            self._links,
            plan.files,
            tuple(self.trust_stores),
            optional_files,
            directories,
            self.writable_layer,
        )


def scratch_name(at: str) -> str:
    """Names the directory of the scratch filesystem that is mounted there."""
    return at.strip("/").replace("/", "-")
