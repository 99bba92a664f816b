"""Has bubblewrap confine the root that the launcher lays out, with init as its PID 1.

Init starts every command, so no command or environment appears among bubblewrap's arguments.
"""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import ClassVar, Self

from nodeagent.ipc import launcher as messages
from nodeagent.model import plan as inside
from nodeagent.model.config import Config, NetworkStack
from nodeagent.model.errors import HostError
from nodeagent.model.listeners import LOOPBACK_PROXY
from nodeagent.model.plan import MountKind, PlannedMount
from nodeagent.supervisor.backends import jail, root_user
from nodeagent.supervisor.backends.protocol import Traits, version_of
from nodeagent.supervisor.backends.request import BuildRequest
from nodeagent.supervisor.processes import remedies
from nodeagent.supervisor.processes.launcher_link import LauncherLink, StartError

_OLDEST = (0, 8)
_HARDWARE = ("devices/system/cpu", "devices/system/node", "kernel/mm/transparent_hugepage")
"""The parts of the node's /sys that a sandbox sees. Runtimes size their pools and heaps by them."""
_BOUND = (MountKind.HOST, MountKind.VOLUME, MountKind.PROXY)


@dataclass(frozen=True)
class Bubblewrap:
    """This `Backend` confines a sandbox with the node kernel's namespaces and seccomp."""

    path: str
    version: str
    traits: ClassVar = Traits(
        title="bubblewrap",
        is_optional=False,
        has_own_kernel=False,
        proxy_address=LOOPBACK_PROXY,
        spare_uids=0,
        fixes_caps_at_boot=False,
        takes_later_mounts=True,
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

    @contextlib.asynccontextmanager
    async def build(
        self, launcher: LauncherLink, request: BuildRequest
    ) -> AsyncIterator[jail.Jail]:
        filters = request.profile.filters_for(request.plan)
        argv = self._arguments(request, len(filters))
        cgroups = request.cgroup.view.items()
        sys = _hardware() | {f"fs/cgroup/{at}".rstrip("/"): path for at, path in cgroups}
        in_root = functools.partial(_is_part_of_root, request)
        blueprint = jail.Blueprint(
            message=lambda token: request.message(token, argv, in_root, filters, sys=sys),
            fds=request.fds,
            network_stack=NetworkStack.HOST,
            pid_1=lambda init: init,
            explain=explain,
            connect=jail.connect_on_loopback,
            idle_tasks=2,  # bubblewrap and init.
            has_layer_on_disk=bool(request.writable_layer),
            views=request.views,
            holds_writes=bool(request.held_changes),
        )
        async with contextlib.AsyncExitStack() as held:
            try:
                starting = jail.started(launcher, blueprint, request.cgroup.capped, request.uid)
                built = await held.enter_async_context(starting)
            except StartError as error:
                raise remedies.explain_failure(error.failed) from None
            yield built

    def _arguments(self, request: BuildRequest, filters: int) -> list[str]:
        # The launcher has already made the network namespace.
        argv = [self.path, "--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
        argv += ["--unshare-cgroup", "--hostname", inside.HOSTNAME]
        if request.plan.isolation.root_inside:
            argv += ["--uid", "0", "--gid", "0", "--cap-add", root_user.CAPABILITY]
            if request.profile.user_namespaces:
                argv += ["--cap-add", root_user.TO_NEST]
        else:
            argv += ["--uid", str(inside.UID), "--gid", str(inside.UID)]
        argv += ["--as-pid-1", "--die-with-parent", "--new-session"]
        if not request.profile.user_namespaces:
            argv.append("--disable-userns")
        descriptors = map(str, itertools.count(messages.INIT_PROGRAM_FD + 1))
        for _ in range(filters):
            argv += ["--add-seccomp-fd", next(descriptors)]
        # "dev" keeps the launcher's flags, under which only /dev has devices that work.
        argv += ["--dev-bind", messages.STAGED_ROOT, "/", "--proc", "/proc"]
        for mount in request.backend_mounts:
            if mount.kind in _BOUND and not _is_part_of_root(request, mount):
                flag = "--bind" if mount.writable else "--ro-bind"
                argv += [flag, request.staged(mount), request.destination(mount)]
        return [*argv, "--", f"/proc/self/fd/{messages.INIT_PROGRAM_FD}"]


def explain(said: str) -> HostError:
    """Gives bubblewrap's own words, and any switch of the host that forbids what it does."""
    if not said:
        return HostError("bubblewrap failed: it was killed")
    remedy = remedies.namespace_switch_remedy()
    return HostError(f"bubblewrap failed: {said}" + (f"; {remedy}" if remedy else ""))


@functools.cache
def _hardware() -> dict[str, str]:
    return {place: f"/sys/{place}" for place in _HARDWARE if os.path.isdir(f"/sys/{place}")}


def _is_part_of_root(request: BuildRequest, mount: PlannedMount) -> bool:
    """Says whether the launcher mounts it. bubblewrap reads the whole mount table for each mount.

    A copy in the root takes no later mounts, so what a guard may be renewed in is left out. So is
    a path of the host, which may lie in a directory whose links a sandbox has written.
    """
    if mount.kind in (MountKind.PROXY, MountKind.VOLUME):
        return not request.guards
    return mount.kind is MountKind.TEMPORARY
