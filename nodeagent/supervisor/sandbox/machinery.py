"""What every sandbox of a node is made with, and how it is set up and put away."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

import nodeagent
from nodeagent.ipc.proxy import NetworkFacts
from nodeagent.linux import aio, descriptors
from nodeagent.model import locations
from nodeagent.model.config import Config
from nodeagent.model.errors import HostError, NodeagentError
from nodeagent.model.plan import MountKind, Plan
from nodeagent.model.status import Caps
from nodeagent.supervisor.backends.jail import Jail
from nodeagent.supervisor.backends.profiles import load_profiles
from nodeagent.supervisor.backends.protocol import Backend, BuildRequest
from nodeagent.supervisor.backends.registry import BACKENDS
from nodeagent.supervisor.cgroups.base import Cgroup
from nodeagent.supervisor.cgroups.own import own_cgroup
from nodeagent.supervisor.cgroups.tree import CgroupTree
from nodeagent.supervisor.egress.identity import Identities, Identity
from nodeagent.supervisor.egress.proxy_link import ProxyLink
from nodeagent.supervisor.egress.secret_store import SecretStore
from nodeagent.supervisor.planning.host import Host, refuse_exposed_state
from nodeagent.supervisor.planning.settings import Invoked, Settings
from nodeagent.supervisor.processes.launcher_link import LauncherLink
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.storage.lease_keeper import LeaseKeeper
from nodeagent.supervisor.storage.quota import Quota, SpaceWatch
from nodeagent.supervisor.storage.storage import Storage, open_volume
from nodeagent.supervisor.volume.uids import UidPool

_log = logging.getLogger(__name__)

_CHORE_SECONDS = 5
_PLENTY_OF_UIDS, _PLENTY_OF_DESCRIPTORS = 64, 256
_REPLY_SECONDS = 0.003
"""The kernel's work of taking a sandbox down would hold up the reply to its caller."""


@dataclass(frozen=True)
class Built:
    jail: Jail
    cgroup: Cgroup
    uid: int
    quota: Quota | None


class Machinery:
    """A host that cannot run sandboxes still gets one, so that it can plan and say why."""

    def __init__(self, config: Config, invoked: Invoked) -> None:
        self.invoked = invoked
        self.name = os.environ.get("NODEAGENT_NODE_NAME") or socket.gethostname()
        self.settings = settings = Settings(config, invoked)
        self._ready: asyncio.Task[None] | None = None
        self._leftovers: set[asyncio.Task[None]] = set()
        layout, self.presence = open_volume(config, private=invoked.private)
        self.state_dir = str(layout.root)
        self._runtime_dir = os.path.realpath(locations.claim_runtime_dir())
        self.secrets = SecretStore(config.secrets)
        self.identities = Identities(settings.roots)
        self.launcher = LauncherLink(self.presence.fd)
        self.storage = Storage(layout, self.presence, config, self.launcher)
        self.space = SpaceWatch(self.storage, config.volume.min_free)
        with ThreadPoolExecutor() as threads:  # Each waits for a program to tell its version.
            finding = {name: threads.submit(each.find) for name, each in BACKENDS.items()}
            self._profiles = load_profiles()
        rootless = os.geteuid() != 0
        self._uids = None if rootless else UidPool(config.uids, f"{self._runtime_dir}/uids.lock")
        self.proxy = ProxyLink(
            self.launcher,
            settings.for_proxy,
            self.secrets,
            self._uids.proxy_uid if self._uids else None,
            hidden=(self._runtime_dir, self.state_dir),
        )
        self.backends: dict[str, Backend] = {}
        self._lacks: dict[str, str] = {}
        for name, found in finding.items():
            try:
                self.backends[name] = found.result()
            except HostError as error:
                self._lacks[name] = error.message
        self.cgroups = CgroupTree(own_cgroup())
        self.host = self.host_under(settings)

    @property
    def config(self) -> Config:
        return self.settings.config

    @property
    def network(self) -> NetworkFacts:
        return self.settings.network

    def has_plenty(self, times: int = 1) -> bool:
        """Of uids and descriptors, for sandboxes that are not yet, or no longer, anyone's."""
        has_uids = self._uids is None or self._uids.free >= times * _PLENTY_OF_UIDS
        return has_uids and descriptors.free() >= times * _PLENTY_OF_DESCRIPTORS

    def host_under(self, settings: Settings) -> Host:
        own = {self.state_dir: "the node's state_dir", self._runtime_dir: "the node's sockets"}
        return Host(
            os.geteuid() != 0,
            self.cgroups.memory_bytes,
            self.cgroups.cpus,
            self.cgroups.not_enforced,
            self._profiles,
            mount_roots=settings.mount_roots,
            protected=own | settings.protected,
            read_only=dict.fromkeys(settings.reloaded, "a file that the node reloads"),
            own_code=tuple(map(os.path.realpath, (sys.prefix, *nodeagent.__path__))),
            volume=self.storage.layout,
            volume_bytes=self.space.space.total,
            lacks=self._lacks,
        )

    def adopt(self, settings: Settings, host: Host) -> None:
        self.settings, self.host = settings, host
        self.secrets.secrets = settings.config.secrets
        self.identities.renew(settings.roots)
        self.proxy.reconfigure(settings.for_proxy)

    async def start(self) -> None:
        """Returns while the proxy is still loading. `build` waits for it."""
        refuse_exposed_state(self.host)
        starting = aio.spawn(self._start_helpers())
        await asyncio.wait([starting])
        self._ready = starting if starting.exception() else aio.spawn(self.proxy.confirm())

    async def close(self) -> None:
        await aio.cancel(*filter(None, [self._ready]))
        await self.storage.finish_chores(_CHORE_SECONDS)
        if self._leftovers:
            await asyncio.wait(self._leftovers, timeout=_CHORE_SECONDS)
        await self.launcher.close()
        await asyncio.to_thread(self.cgroups.remove)

    @contextlib.asynccontextmanager
    async def build(
        self, identity: Identity, plan: Plan, lease_keeper: LeaseKeeper | None
    ) -> AsyncIterator[Built]:
        """When the block ends, nothing of the sandbox is left on the host."""
        if not (backend := self.backends.get(plan.isolation.backend)):
            raise HostError(self._lacks[plan.isolation.backend])
        assert self._ready
        # A private node's one launch need not wait for a proxy that it has no use for.
        if self._ready.done() or plan.egress[-1].rules or not self.invoked.private:
            await asyncio.shield(self._ready)
        profile = self.host.profiles[plan.isolation.profile]
        async with contextlib.AsyncExitStack() as held:
            if plan.agent:
                uid, quota = await self._prepare_agent(plan)
            else:
                uid, quota = held.enter_context(self._uids.lease()) if self._uids else None, None
            spare_uids = [
                held.enter_context(self._uids.lease())
                for _ in range(backend.traits.spare_uids)
                if self._uids
            ]
            if plan.image:
                mark = await self.storage.run(self.storage.images.mark, plan.image, identity.id)
                held.push_async_callback(self.storage.run, self.storage.images.unmark, mark)
            # Rootless, the cgroup's files are the sandbox's own, and a nested one can mount them.
            guard_files = self.host.rootless and profile.user_namespaces
            cgroup = await asyncio.to_thread(
                self.cgroups.add,
                identity.id,
                self.host_caps(plan, plan.limits),
                guard_files=guard_files,
            )
            held.push_async_callback(asyncio.to_thread, cgroup.capped.remove)
            stores = identity.trust_stores
            scratch = min(plan.limits.disk_bytes, self.host.memory_bytes)
            deadline = lease_keeper.deadline if lease_keeper else None
            request = BuildRequest(
                plan,
                profile,
                uid,
                cgroup.join_files,
                stores,
                scratch,
                deadline,
                (*spare_uids,),
            )
            try:
                jail = await held.enter_async_context(backend.build(self.launcher, request))
            except HostError:
                if cgroup.capped.oom_kills():
                    problem = f"the sandbox ran {outcomes.out_of_memory(plan.limits).message}"
                    raise HostError(f"{problem} as it started", field="limits.memory") from None
                raise
            identity.close_stores()
            if lease_keeper:
                held.enter_context(lease_keeper.followed_by(jail.extend))
            yield Built(jail, cgroup.capped, os.geteuid() if uid is None else uid, quota)

    def take_down(self, held: contextlib.AsyncExitStack) -> asyncio.Task[None]:
        """In the background: what `build` made, when no process of a workload is in it."""

        async def close() -> None:
            await asyncio.sleep(_REPLY_SECONDS)
            try:
                await held.aclose()
            except (NodeagentError, OSError) as error:
                _log.error("cannot remove a sandbox: %s", error)

        self._leftovers.add(task := aio.spawn(close()))
        task.add_done_callback(self._leftovers.discard)
        return task

    def host_caps(self, plan: Plan, caps: Caps) -> Caps:
        return replace(caps, pids=self.backends[plan.isolation.backend].host_pids(caps.pids))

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
