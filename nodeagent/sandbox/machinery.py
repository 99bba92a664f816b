"""What every sandbox of a node is made with, and how it is set up and put away."""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

import nodeagent
from nodeagent.linux import aio
from nodeagent.model import locations
from nodeagent.model.config import ApiAddress, Config
from nodeagent.model.errors import HostError
from nodeagent.model.hosts import split_port
from nodeagent.model.launcher_messages import Confinement
from nodeagent.model.plan import MountKind, Plan
from nodeagent.model.proxy_messages import Authority, Configure, NetworkFacts
from nodeagent.model.upstream import Upstream
from nodeagent.sandbox import outcomes
from nodeagent.sandbox.bubblewrap import Bubblewrap, Order
from nodeagent.sandbox.cgroups.base import Cgroup
from nodeagent.sandbox.cgroups.own import own_cgroup
from nodeagent.sandbox.cgroups.tree import CgroupTree
from nodeagent.sandbox.egress_plan import refuse_shadowed
from nodeagent.sandbox.filesystem import exposed_by
from nodeagent.sandbox.host import Host, survey
from nodeagent.sandbox.jail import Jail
from nodeagent.sandbox.launcher_link import LauncherLink
from nodeagent.sandbox.profiles import load_profiles
from nodeagent.sandbox.proxy_link import ProxyLink
from nodeagent.sandbox.secret_store import SecretStore
from nodeagent.sandbox.trust import Roots
from nodeagent.volume.uids import UidPool


@dataclass(frozen=True)
class Built:
    jail: Jail
    cgroup: Cgroup
    uid: int


class Machinery:
    """A host that cannot run sandboxes still gets one, so that it can plan and say why."""

    def __init__(
        self, config: Config, config_path: str, addresses: Sequence[ApiAddress], *, private: bool
    ) -> None:
        self.config_path = config_path
        self.config = config
        self._ready: asyncio.Task[None] | None = None
        self.state_dir = _claim_state_dir(config, private=private)
        runtime_dir = os.path.realpath(locations.claim_runtime_dir())
        self.network = _network_facts(config)
        refuse_shadowed(config.egress)
        self.secrets = SecretStore(config.secrets, private=private)
        self._roots = Roots(config.network.ca_files)
        self.launcher = LauncherLink()
        profiles = load_profiles()
        rootless = os.geteuid() != 0
        self._uids = None if rootless else UidPool(config.uids, f"{runtime_dir}/uids.lock")
        proxy_uid = self._uids.proxy_uid if self._uids else None
        upstream = config.network.upstream.parsed() if config.network.upstream else None
        self.proxy = ProxyLink(
            self.launcher,
            Configure(self.network, upstream, self._roots.der),
            self.secrets,
            proxy_uid,
            hidden=(runtime_dir, self.state_dir),
        )
        self.bubblewrap: Bubblewrap | HostError
        try:
            self.bubblewrap = Bubblewrap.find()
        except HostError as error:
            self.bubblewrap = error
        self.cgroups = CgroupTree(own_cgroup())
        roots = sorted((os.path.realpath(root.path), root.writable) for root in config.mounts)
        self.host = Host(
            rootless,
            self.cgroups.memory_bytes,
            self.cgroups.cpus,
            self.cgroups.not_enforced,
            profiles,
            mount_roots=None if private else dict(roots),
            protected={
                self.state_dir: "the node's state_dir",
                runtime_dir: "the node's sockets",
                **{address.path: "the API socket" for address in addresses},
                **{each.file: "a secret" for each in config.secrets.values() if each.file},
                **_protected_for(upstream, config_path),
            },
            own_code=tuple(map(os.path.realpath, (sys.prefix, *nodeagent.__path__))),
        )

    async def start(self) -> None:
        """Returns while the proxy is still loading. `build` waits for it."""
        self._refuse_exposed_state()
        starting = aio.spawn(self._start_helpers())
        await asyncio.wait([starting])
        self._ready = starting if starting.exception() else aio.spawn(self.proxy.confirm())

    async def close(self) -> None:
        await aio.cancel(*filter(None, [self._ready]))
        await self.launcher.close()
        await asyncio.to_thread(self.cgroups.remove)

    @contextlib.asynccontextmanager
    async def build(self, name: str, plan: Plan, authority: Authority) -> AsyncIterator[Built]:
        """When the block ends, nothing of the sandbox is left on the host."""
        if isinstance(self.bubblewrap, HostError):
            raise HostError(self.bubblewrap.message)
        assert self._ready
        await asyncio.shield(self._ready)
        for credential in plan.credentials:
            await self.secrets.read(credential.secret)  # Fail now, not at the first request.
        profile = self.host.profiles[plan.isolation.profile]
        async with contextlib.AsyncExitStack() as held:
            uid = held.enter_context(self._uids.lease()) if self._uids else None
            # Rootless, the cgroup's files are the sandbox's own, and a nested one can mount them.
            guard_files = self.host.rootless and profile.user_namespaces
            cgroup = await asyncio.to_thread(
                self.cgroups.add, name, plan.limits, guard_files=guard_files
            )
            held.push_async_callback(asyncio.to_thread, cgroup.capped.remove)
            confinement = Confinement(uid, cgroup.join_files, profile.filters_for(plan.mounts))
            stores = self._roots.stores_with(authority)
            order = Order(plan, confinement, profile.user_namespaces, stores)
            try:
                jail = await held.enter_async_context(self.bubblewrap.build(self.launcher, order))
            except HostError:
                if cgroup.capped.oom_kills():
                    problem = f"the sandbox ran {outcomes.out_of_memory(plan.limits).message}"
                    raise HostError(f"{problem} as it started", field="limits.memory") from None
                raise
            yield Built(jail, cgroup.capped, os.geteuid() if uid is None else uid)

    async def _start_helpers(self) -> None:
        await self.launcher.connect()
        await self.proxy.start()

    def _refuse_exposed_state(self) -> None:
        protected = survey([], self.host).protected
        for profile in self.host.profiles.values():
            for mount in profile.system:
                exposed = exposed_by(mount.source, protected)
                if exposed and mount.kind is MountKind.SYSTEM:
                    raise HostError(f"every sandbox sees {mount.source}; move {exposed} out of it")


def _claim_state_dir(config: Config, *, private: bool) -> str:
    path = config.state_dir or locations.default_state_dir(private=private)
    try:
        os.makedirs(path, mode=0o700, exist_ok=True)
        if not os.access(path, os.W_OK):
            raise PermissionError(0, "it is not writable")
    except OSError as error:
        problem = f"cannot use {path}: {error.strerror}; set state_dir or XDG_STATE_HOME"
        raise HostError(problem) from None
    return os.path.realpath(path)


def _protected_for(upstream: Upstream | None, config_path: str) -> dict[str, str]:
    protected = {}
    if upstream and upstream.port is None:
        protected[upstream.host] = "the upstream proxy's socket"
    if upstream and upstream.login:
        protected[config_path] = "the upstream proxy's login"
    return protected


def _network_facts(config: Config) -> NetworkFacts:
    listeners: list[tuple[str, int]] = []
    if config.metrics:
        host, port = split_port(config.metrics)
        with contextlib.suppress(OSError):  # Then it cannot be listened on either.
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            listeners = [(str(entry[4][0]), port or 0) for entry in found]
    network = config.network
    return NetworkFacts(
        network.private,
        network.pinned(),
        tuple(listeners),
        has_upstream=network.upstream is not None,
        direct=network.direct,
        upstream_resolves=network.upstream_resolves,
    )
