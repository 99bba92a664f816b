"""Has `runsc run` build a sandbox with init as its PID 1."""

import contextlib
import enum
import errno
import functools
import logging
import os
import re
import signal
import socket
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import msgspec
import psutil

from nodeagent.ipc import launcher as messages
from nodeagent.linux import aio
from nodeagent.model.config import Config, NetworkStack
from nodeagent.model.errors import HostError, SandboxStateError
from nodeagent.model.listeners import GATEWAY_PROXY
from nodeagent.model.profile import Guard
from nodeagent.supervisor.backends import jail
from nodeagent.supervisor.backends.gvisor import oci
from nodeagent.supervisor.backends.nesting import has_boundaries
from nodeagent.supervisor.backends.profiles import SETUID_FILES
from nodeagent.supervisor.backends.protocol import Traits, version_of
from nodeagent.supervisor.backends.request import BuildRequest
from nodeagent.supervisor.backends.seccomp import guard_filter
from nodeagent.supervisor.processes.launcher_link import LauncherLink, StartError
from nodeagent.supervisor.processes.remedies import explain_failure

_OLDEST = "20240729"
"""With Debian 12's, a directory cannot be listed on a new kernel."""
_REMEDY = "install the package runsc, on Debian 12 from bookworm-backports"
_CONTAINER = "sandbox"
_STATE_FLAG = f"--root={messages.STAGED_BUNDLE}/state"
_OWN_TASKS = 256
_CACHED_FILES = 8192
"""Each holds a descriptor or two on the host. The default is less than one build uses."""
_NO_ATTRIBUTES = (Guard(calls=("fgetxattr",), error="EOPNOTSUPP"),)
"""runsc asks for a link's attributes through an O_PATH descriptor, and `ls -l` shows the EBADF."""

_log = logging.getLogger(__name__)


class _Network(enum.StrEnum):
    """These are the values of runsc's --network."""

    NONE = "none"
    OWN = "sandbox"
    HOST = "host"


class _OwnStackRefusedError(HostError):
    """This host can never give gVisor a network stack of its own."""


@dataclass
class Gvisor:
    """This `Backend` gives a sandbox gVisor's kernel, which runs in user space."""

    path: str
    version: str
    helpers: str | None
    """The directory of the programs that come with runsc, if its release has any."""
    own_stack_refused: str = ""
    """Why this host cannot give gVisor its own network stack, once a launch has shown that."""
    traits: ClassVar = Traits(
        title="gVisor",
        is_optional=True,
        has_own_kernel=True,
        proxy_address=GATEWAY_PROXY,
        spare_uids=2,
        fixes_caps_at_boot=True,
        takes_later_mounts=False,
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
        helpers = os.path.realpath(os.path.join(os.path.dirname(path), messages.RUNSC_HELPERS))
        return cls(path, version[1], helpers if os.path.isdir(helpers) else None)

    @staticmethod
    def network_stack(config: Config, *, socket_only: bool) -> NetworkStack:
        return NetworkStack.OWN if socket_only else config.gvisor.network

    def lack_under(self, config: Config) -> str:
        is_lacking = config.gvisor.network is NetworkStack.OWN and self.own_stack_refused
        return self._refusal() if is_lacking else ""

    def host_pids(self, pids: int) -> int:
        """The cap itself is a limit inside, since gVisor dies if it cannot have a thread."""
        return _OWN_TASKS + 8 * pids

    @contextlib.asynccontextmanager
    async def build(
        self, launcher: LauncherLink, request: BuildRequest
    ) -> AsyncIterator[jail.Jail]:
        async with contextlib.AsyncExitStack() as held:

            async def start(network: _Network) -> jail.Jail:
                blueprint = self._blueprint(request, network)
                starting = jail.started(launcher, blueprint, request.cgroup.capped, request.uid)
                try:
                    return await held.enter_async_context(starting)
                except StartError as error:
                    raise _explain_launcher(error.failed) from None

            wanted = request.plan.isolation.network_stack
            built = await start(_Network.NONE) if request.plan.socket_only else None
            if not built and wanted != NetworkStack.HOST and not self.own_stack_refused:
                try:
                    built = await start(_Network.OWN)
                except _OwnStackRefusedError as error:
                    self.own_stack_refused = error.message
                    if wanted != NetworkStack.OWN:
                        _log.info("gVisor uses the host's network stack, as %s", error.message)
            if not built and wanted == NetworkStack.OWN:
                raise HostError(self._refusal())
            built = built or await start(_Network.HOST)
            if "memory" in request.cgroup.capped.paths:
                held.push_async_callback(aio.cancel, aio.spawn(_end_at_oom_kill(built, request)))
            yield built

    def _refusal(self) -> str:
        return (
            "gVisor cannot have its own network stack here; set gvisor.network to auto or host, or "
            f"use a kernel and a runsc that allow it ({self.own_stack_refused})"
        )

    def _blueprint(self, request: BuildRequest, network: _Network) -> jail.Blueprint:
        assert request.uid
        has_own_stack = network is not _Network.HOST
        configuration = oci.configuration(request, has_own_stack=has_own_stack)
        uids = {0: request.spare_uids[0], oci.NOBODY: request.spare_uids[1]}
        runsc = messages.RunscConfig(
            uids | {oci.workload_uid(request): request.uid},
            msgspec.json.Encoder(enc_hook=str).encode(configuration),
            guard_filter(request.profile.guards_for(request.plan)[SETUID_FILES], _NO_ATTRIBUTES),
            has_own_stack,
            self.helpers,
        )
        argv = [self.path, _STATE_FLAG, "--ignore-cgroups", f"--network={network}"]
        # The launcher makes any overlay itself, under the disk limit.
        argv += ["--host-uds=open", "--overlay2=none", f"--dcache={_CACHED_FILES}"]
        if has_boundaries(request.plan):
            # Otherwise gVisor's kernel uses the files from a mount namespace of its own, in which
            # nothing is a mount point, and so anything may be removed.
            argv.append("--directfs=false")
        argv += ["run", f"--exec-fd={messages.INIT_PROGRAM_FD}"]
        argv += ["--bundle", messages.STAGED_BUNDLE, _CONTAINER]
        return jail.Blueprint(
            message=functools.partial(
                request.message, argv=argv, runsc=runsc, is_part_of_root=oci.is_part_of_root
            ),
            fds=request.fds,
            network_stack=NetworkStack.OWN if has_own_stack else NetworkStack.HOST,
            pid_1=_runsc_of,
            explain=_explain_runsc,
            connect=_CONNECT[network],
            idle_tasks=None,
            has_layer_on_disk=bool(request.writable_layer),
            views=request.views,
            holds_writes=bool(request.held_changes),
        )


async def _end_at_oom_kill(built: jail.Jail, request: BuildRequest) -> None:
    """gVisor's kernel waits for ever for a process that the host has killed beneath it."""
    await request.cgroup.capped.until_oom_kill()
    built.collapse()


def _runsc_of(kernel: int) -> int:
    """gVisor's kernel speaks for init. Its parent is runsc, which is a PID 1 on the host."""
    try:
        return psutil.Process(kernel).ppid()
    except psutil.Error:
        raise ProcessLookupError from None


def _explain_launcher(failed: messages.Failed) -> Exception:
    error = explain_failure(failed)
    if failed.step is messages.Step.MAKE_VETH and failed.errno in (errno.EOPNOTSUPP, errno.EPERM):
        return _OwnStackRefusedError(error.message)
    return error


def _explain_runsc(said: str) -> HostError:
    """runsc has one exit status for every failure, so only its words can tell a refusal.

    To take any failure for one would let a passing fault weaken every later sandbox.
    """
    kind = _OwnStackRefusedError if "root network namespace" in said else HostError
    return kind(f"runsc failed: {said or 'it was killed'}")


async def _connect_through_runsc(
    launcher: LauncherLink, pidfd: int, port: int, addresses: Sequence[str]
) -> socket.socket | None:
    """runsc takes no address, and always connects to 127.0.0.1."""
    listener_path = f"/proc/self/fd/{messages.RUNSC_LISTENER_FD}"
    argv = (_STATE_FLAG, "port-forward", "--stream", listener_path, _CONTAINER, f"{port}")
    process = await launcher.start(functools.partial(messages.ForwardPort, argv=argv), [pidfd])
    with socket.socket(fileno=process.handed_over[0]) as listener:
        listener.setblocking(False)
        try:
            exited = await process.wait()
        finally:  # It would wait for as long as the sandbox is paused.
            launcher.signal(process, signal.SIGKILL)
        if exited and not exited.status:
            (connection := listener.accept()[0]).setblocking(False)
            return connection
    return None


async def _refuse_to_connect(
    launcher: LauncherLink, pidfd: int, port: int, addresses: Sequence[str]
) -> None:
    raise SandboxStateError("gVisor cannot forward a port into a socket_only sandbox")


_CONNECT: dict[_Network, jail.Connect] = {
    _Network.NONE: _refuse_to_connect,
    _Network.OWN: _connect_through_runsc,
    _Network.HOST: jail.connect_on_loopback,
}
