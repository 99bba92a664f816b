"""What every sandbox of a node is made with, and how it is set up and put away."""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import nodeagent
from nodeagent.linux import aio
from nodeagent.model import locations
from nodeagent.model.config import ApiAddress, Config
from nodeagent.model.errors import HostError
from nodeagent.model.hosts import split_port
from nodeagent.model.launcher_messages import Confinement
from nodeagent.model.plan import MountKind, Plan
from nodeagent.model.proxy_messages import Configure, NetworkFacts
from nodeagent.model.upstream import Upstream
from nodeagent.sandbox import outcomes
from nodeagent.sandbox.bubblewrap import Bubblewrap, Order
from nodeagent.sandbox.cgroups.base import Cgroup
from nodeagent.sandbox.cgroups.own import own_cgroup
from nodeagent.sandbox.cgroups.tree import CgroupTree
from nodeagent.sandbox.egress_plan import refuse_shadowed
from nodeagent.sandbox.filesystem import exposed_by
from nodeagent.sandbox.host import Host, survey
from nodeagent.sandbox.identity import Identities, Identity
from nodeagent.sandbox.jail import Jail
from nodeagent.sandbox.launcher_link import LauncherLink
from nodeagent.sandbox.profiles import load_profiles
from nodeagent.sandbox.proxy_link import ProxyLink
from nodeagent.sandbox.quota import Quota, SpaceWatch
from nodeagent.sandbox.secret_store import SecretStore
from nodeagent.sandbox.storage import Storage, open_volume
from nodeagent.sandbox.tenure import Tenure
from nodeagent.sandbox.trust import Roots
from nodeagent.volume.uids import UidPool

_CHORE_SECONDS = 5


@dataclass(frozen=True)
class Built:
    jail: Jail
    cgroup: Cgroup
    uid: int
    quota: Quota | None


class Machinery:
    """A host that cannot run sandboxes still gets one, so that it can plan and say why."""

    def __init__(
        self, config: Config, config_path: str, addresses: Sequence[ApiAddress], *, private: bool
    ) -> None:
        self.config_path = config_path
        self.config = config
        self._ready: asyncio.Task[None] | None = None
        layout, presence = open_volume(config, private=private)
        self.state_dir = str(layout.root)
        runtime_dir = os.path.realpath(locations.claim_runtime_dir())
        self.network = _network_facts(config)
        refuse_shadowed(config.egress)
        self.secrets = SecretStore(config.secrets, private=private)
        roots = Roots(config.network.ca_files)
        self.identities = Identities(roots)
        self.launcher = LauncherLink(presence.fd)
        self.storage = Storage(layout, presence, config, self.launcher)
        self.space = SpaceWatch(self.storage, config.volume.min_free)
        profiles = load_profiles()
        rootless = os.geteuid() != 0
        self._uids = None if rootless else UidPool(config.uids, f"{runtime_dir}/uids.lock")
        proxy_uid = self._uids.proxy_uid if self._uids else None
        upstream = config.network.upstream.parsed() if config.network.upstream else None
        self.proxy = ProxyLink(
            self.launcher,
            Configure(self.network, upstream, roots.der),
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
        mountable = sorted((os.path.realpath(root.path), root.writable) for root in config.mounts)
        self.host = Host(
            rootless,
            self.cgroups.memory_bytes,
            self.cgroups.cpus,
            self.cgroups.not_enforced,
            profiles,
            mount_roots=None if private else dict(mountable),
            protected={
                self.state_dir: "the node's state_dir",
                runtime_dir: "the node's sockets",
                **{address.path: "the API socket" for address in addresses},
                **{each.file: "a secret" for each in config.secrets.values() if each.file},
                **_protected_for(upstream, config_path),
            },
            own_code=tuple(map(os.path.realpath, (sys.prefix, *nodeagent.__path__))),
            volume=layout,
            volume_bytes=self.space.space.total,
        )

    async def start(self) -> None:
        """Returns while the proxy is still loading. `build` waits for it."""
        self._refuse_exposed_state()
        starting = aio.spawn(self._start_helpers())
        await asyncio.wait([starting])
        self._ready = starting if starting.exception() else aio.spawn(self.proxy.confirm())

    async def close(self) -> None:
        await aio.cancel(*filter(None, [self._ready]))
        await self.storage.finish_chores(_CHORE_SECONDS)
        await self.launcher.close()
        await asyncio.to_thread(self.cgroups.remove)

    @contextlib.asynccontextmanager
    async def build(
        self, identity: Identity, plan: Plan, tenure: Tenure | None
    ) -> AsyncIterator[Built]:
        """When the block ends, nothing of the sandbox is left on the host."""
        if isinstance(self.bubblewrap, HostError):
            raise HostError(self.bubblewrap.message)
        assert self._ready
        await asyncio.shield(self._ready)
        for credential in plan.credentials:
            await self.secrets.read(credential.secret)  # Fail now, not at the first request.
        profile = self.host.profiles[plan.isolation.profile]
        async with contextlib.AsyncExitStack() as held:
            if plan.agent:
                uid, quota = await self._prepare_agent(plan)
            else:
                uid, quota = held.enter_context(self._uids.lease()) if self._uids else None, None
            # Rootless, the cgroup's files are the sandbox's own, and a nested one can mount them.
            guard_files = self.host.rootless and profile.user_namespaces
            cgroup = await asyncio.to_thread(
                self.cgroups.add, identity.id, plan.limits, guard_files=guard_files
            )
            held.push_async_callback(asyncio.to_thread, cgroup.capped.remove)
            confinement = Confinement(uid, cgroup.join_files, profile.filters_for(plan.mounts))
            stores = identity.trust_stores
            scratch = min(plan.limits.disk_bytes, self.host.memory_bytes)
            deadline = tenure.deadline if tenure else None
            order = Order(plan, confinement, profile.user_namespaces, stores, scratch, deadline)
            try:
                jail = await held.enter_async_context(self.bubblewrap.build(self.launcher, order))
            except HostError:
                if cgroup.capped.oom_kills():
                    problem = f"the sandbox ran {outcomes.out_of_memory(plan.limits).message}"
                    raise HostError(f"{problem} as it started", field="limits.memory") from None
                raise
            identity.close_stores()
            if tenure:
                held.enter_context(tenure.followed_by(jail.extend))
            yield Built(jail, cgroup.capped, os.geteuid() if uid is None else uid, quota)

    async def _prepare_agent(self, plan: Plan) -> tuple[int | None, Quota | None]:
        kept = [Path(mount.source) for mount in plan.mounts if mount.kind is MountKind.VOLUME]
        uid = await self.storage.prepare(plan.agent, kept)
        if not kept:
            return uid, None
        quota = Quota(self.storage, self.space, kept, plan.limits.disk_bytes)
        await quota.begin(uid)
        return uid, quota

    async def _start_helpers(self) -> None:
        await self.launcher.connect()
        await self.proxy.start()
        self.storage.meanwhile(self.storage.empty_trash())

    def _refuse_exposed_state(self) -> None:
        protected = survey([], self.host).protected
        for profile in self.host.profiles.values():
            for mount in profile.system:
                exposed = exposed_by(mount.source, protected)
                if exposed and mount.kind is MountKind.SYSTEM:
                    raise HostError(f"every sandbox sees {mount.source}; move {exposed} out of it")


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
