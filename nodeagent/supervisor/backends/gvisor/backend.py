"""The gVisor backend: `runsc run` around an idle holder, and `runsc exec` for each command."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import msgspec

from nodeagent.ipc import launcher as messages
from nodeagent.model import plan as inside
from nodeagent.model.config import Config, NetworkStack
from nodeagent.model.errors import HostError
from nodeagent.model.listeners import GATEWAY_PROXY
from nodeagent.model.plan import MountKind, PlannedMount
from nodeagent.supervisor.backends.gvisor.jail import (
    CONTAINER,
    NOBODY,
    STATE_FLAG,
    GvisorJail,
    holder_spec,
)
from nodeagent.supervisor.backends.jail import Jail
from nodeagent.supervisor.backends.protocol import BuildRequest, Traits, built, version_of
from nodeagent.supervisor.processes.launcher_link import LauncherLink

_OLDEST = "20240729"
"""With Debian 12's, a directory cannot be listed on a new kernel."""
_REMEDY = "install the package runsc, on Debian 12 from bookworm-backports"
_OWN_TASKS = 256
_REFUSAL = re.compile(f"root network namespace|{messages.STEP_VETH}.*not (supported|permitted)")
"""How a host says that it can never have gVisor's own network stack."""

_log = logging.getLogger(__name__)


@dataclass
class Gvisor:
    path: str
    version: str
    own_stack_refused: str = ""
    traits: ClassVar = Traits(
        title="gVisor",
        is_optional=True,
        proxy_address=GATEWAY_PROXY,
        spare_uids=2,
        fixes_caps_at_boot=True,
    )

    @classmethod
    def find(cls) -> Self:
        if os.geteuid() != 0:
            raise HostError("gVisor needs several host uids; run the node as root")
        path, said = version_of("runsc") or ("", "")
        if not (version := re.search(r"version (\S+)", said)):
            raise HostError(f"gVisor (runsc) is not on PATH; {_REMEDY}")
        if (date := re.search(r"20\d{6}", version[1])) and date[0] < _OLDEST:
            raise HostError(f"runsc {version[1]} is older than {_OLDEST}; {_REMEDY}")
        return cls(path, version[1])

    @staticmethod
    def network_stack(config: Config, *, socket_only: bool) -> NetworkStack:
        return NetworkStack.OWN if socket_only else config.gvisor.network

    def lack_under(self, config: Config) -> str:
        is_lacking = config.gvisor.network is NetworkStack.OWN and self.own_stack_refused
        return self._refusal() if is_lacking else ""

    def _refusal(self) -> str:
        return (
            "gVisor cannot have its own network stack here; set gvisor.network to auto or host, or "
            f"use a kernel and a runsc that allow it ({self.own_stack_refused})"
        )

    def host_pids(self, pids: int) -> int:
        """The cap itself is a limit inside, since gVisor dies if it cannot have a thread."""
        return _OWN_TASKS + 8 * pids

    @contextlib.asynccontextmanager
    async def build(self, launcher: LauncherLink, request: BuildRequest) -> AsyncIterator[Jail]:
        wanted, has_network = request.plan.isolation.network_stack, not request.plan.socket_only
        async with contextlib.AsyncExitStack() as held:
            jail = None
            if not has_network:
                jail = await held.enter_async_context(self._built(launcher, request, "none"))
            elif wanted != NetworkStack.HOST and not self.own_stack_refused:
                try:
                    jail = await held.enter_async_context(self._built(launcher, request, "sandbox"))
                except HostError as error:
                    if not _REFUSAL.search(error.message):
                        raise
                    self.own_stack_refused = error.message
                    if wanted != NetworkStack.OWN:
                        _log.info("gVisor uses the host's network stack, as %s", error.message)
            if not jail and wanted == NetworkStack.OWN:
                raise HostError(self._refusal())
            yield jail or await held.enter_async_context(self._built(launcher, request, "host"))

    def _built(
        self, launcher: LauncherLink, request: BuildRequest, network: str
    ) -> contextlib.AbstractAsyncContextManager[Jail]:
        assert request.uid
        filters = (request.profile.setuid_guard,)
        confinement = messages.Confinement(request.uid, request.cgroup_files, filters)
        uids = {
            0: request.spare_uids[0],
            inside.UID: request.uid,
            NOBODY: request.spare_uids[1],
        }
        config = msgspec.json.Encoder(enc_hook=str).encode(_config(request, network))
        argv = [
            self.path,
            STATE_FLAG,
            "--ignore-cgroups",
            f"--network={network}",
            "--host-uds=open",
        ]
        # The launcher makes any overlay itself, under the disk limit.
        argv += ["--overlay2=none", "run", "--bundle", messages.STAGED_BUNDLE, CONTAINER]
        runsc_config = messages.RunscConfig(uids, config, has_own_stack=network != "host")
        message = functools.partial(
            request.message,
            argv=argv,
            contents=[],
            confinement=confinement,
            runsc_config=runsc_config,
        )
        stack = NetworkStack.HOST if network == "host" else NetworkStack.OWN
        jail_of = functools.partial(GvisorJail, launcher, confinement=confinement, stack=stack)
        return built(launcher, request, message, jail_of)


def _config(request: BuildRequest, network: str) -> dict[str, Any]:
    """An OCI runtime configuration."""
    limits = {"NPROC": request.plan.limits.pids, "NOFILE": 65536, "CORE": 0}
    rlimits = [
        {"type": f"RLIMIT_{name}", "soft": most, "hard": most} for name, most in limits.items()
    ]
    namespaces = [{"type": kind} for kind in ("pid", "ipc", "uts", "mount")]
    if network != "host":
        namespaces.append({"type": "network", "path": "/proc/self/ns/net"})
    return {
        "ociVersion": "1.0.2",
        "hostname": inside.HOSTNAME,
        "process": holder_spec() | {"rlimits": rlimits},
        # The launcher has made it read-only if it is to be. runsc may not remount it.
        "root": {"path": messages.STAGED_ROOT},
        "mounts": [*filter(None, (_mount(each, request) for each in request.plan.mounts))],
        "linux": {"namespaces": namespaces},
    }


def _mount(mount: PlannedMount, request: BuildRequest) -> dict[str, Any] | None:
    if mount.kind is MountKind.PROC:
        return {"destination": mount.at, "type": "proc", "source": "proc"}
    if mount.kind in (MountKind.LINK, MountKind.DEV, MountKind.IMAGE):
        return None
    options = ["rbind", "nosuid", "nodev", "rw" if mount.writable else "ro"]
    return {
        "destination": mount.at,
        "type": "bind",
        "source": request.staged(mount),
        "options": options,
    }
