"""The bubblewrap backend.

bubblewrap builds the sandbox once, around an idle holder that is its PID 1. Every command, the
first included, then enters through the launcher, so there is one path for streams, signals and
exit status, and no environment ever appears among bubblewrap's arguments.
"""

import contextlib
import functools
import itertools
import re
from dataclasses import dataclass
from typing import ClassVar, Self

from nodeagent.ipc import launcher as messages
from nodeagent.model import plan as inside
from nodeagent.model.config import Config, NetworkStack
from nodeagent.model.errors import HostError
from nodeagent.model.listeners import LOOPBACK_PROXY
from nodeagent.model.plan import MountKind, PlannedMount
from nodeagent.supervisor.backends.jail import Jail
from nodeagent.supervisor.backends.protocol import BuildRequest, Traits, built, version_of
from nodeagent.supervisor.planning import tools
from nodeagent.supervisor.processes.launcher_link import LauncherLink

_OLDEST = (0, 8)
_HOLDER = ("/usr/bin/env", "--ignore-signal=CHLD", "cat")
"""As `tools.HOLDER`, where the node's own /usr is there."""


@dataclass(frozen=True)
class Bubblewrap:
    path: str
    version: str
    traits: ClassVar = Traits(
        title="bubblewrap",
        is_optional=False,
        proxy_address=LOOPBACK_PROXY,
        spare_uids=0,
        fixes_caps_at_boot=False,
    )

    @classmethod
    def find(cls) -> Self:
        if not (found := version_of("bwrap")):
            raise HostError("bubblewrap (bwrap) is not on PATH; run: apt-get install bubblewrap")
        version = re.search(r"(\d+)\.(\d+)\S*", found[1])
        if not version or (int(version[1]), int(version[2])) < _OLDEST:
            raise HostError(f"{found[0]} is not bubblewrap 0.8 or later; install a newer one")
        return cls(found[0], version[0])

    @staticmethod
    def network_stack(config: Config, *, socket_only: bool) -> NetworkStack:
        return NetworkStack.HOST

    def lack_under(self, config: Config) -> str:
        return ""

    def host_pids(self, pids: int) -> int:
        return pids

    def build(
        self, launcher: LauncherLink, request: BuildRequest
    ) -> contextlib.AbstractAsyncContextManager[Jail]:
        message = functools.partial(self._request, request=request)
        return built(
            launcher,
            request,
            message,
            lambda monitor: Jail(launcher, monitor, _confinement(request)),
        )

    def _request(self, token: int, request: BuildRequest) -> messages.Build:
        # The launcher has already made the network namespace.
        argv = [self.path, "--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
        argv += ["--unshare-cgroup", "--hostname", inside.HOSTNAME]
        argv += ["--uid", str(inside.UID), "--gid", str(inside.UID)]
        argv += ["--as-pid-1", "--die-with-parent", "--new-session"]
        if not request.profile.user_namespaces:
            argv.append("--disable-userns")
        descriptors = map(str, itertools.count(3))
        for _ in (confinement := _confinement(request)).filters:
            argv += ["--add-seccomp-fd", next(descriptors)]
        for path in () if request.image else (*request.plan.files, *request.trust_stores):
            argv += ["--perms", "0644", "--file", next(descriptors), path]
        for mount in request.plan.mounts:
            argv += _mount_arguments(mount, request)
        # bubblewrap's own tmpfs has no size.
        argv += ["--remount-ro", "/dev"]
        argv += ["--", *tools.HOLDER] if request.image else ["--remount-ro", "/", "--", *_HOLDER]
        return request.message(token, argv, [*confinement.filters], confinement)


def _confinement(request: BuildRequest) -> messages.Confinement:
    filters = request.profile.filters_for(request.plan.mounts)
    return messages.Confinement(request.uid, request.cgroup_files, filters)


def _mount_arguments(mount: PlannedMount, request: BuildRequest) -> list[str]:
    match mount.kind:
        case MountKind.SYSTEM:  # "try", because a package may have been removed since start-up.
            return ["--ro-bind-try", mount.source, mount.at]
        case MountKind.LINK:
            return ["--symlink", mount.source, mount.at]
        case MountKind.PROC | MountKind.DEV:
            return [f"--{mount.kind}", mount.at]
        case MountKind.IMAGE:
            return ["--bind", messages.STAGED_ROOT, "/"]
    return ["--bind" if mount.writable else "--ro-bind", request.staged(mount), mount.at]
