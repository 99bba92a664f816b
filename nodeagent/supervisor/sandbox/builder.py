"""Builds a plan into a sandbox with nothing running in it, and takes that down again."""

import asyncio
import contextlib
import dataclasses
import logging
import os
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from nodeagent.linux import aio
from nodeagent.model.errors import HostError, NodeagentError
from nodeagent.model.plan import MountKind, Plan
from nodeagent.model.status import Caps
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.backends.jail import Jail
from nodeagent.supervisor.backends.protocol import Backend
from nodeagent.supervisor.backends.request import BuildRequest
from nodeagent.supervisor.cgroups.base import Cgroup
from nodeagent.supervisor.cgroups.tree import CgroupTree
from nodeagent.supervisor.egress.identity import SandboxIdentity
from nodeagent.supervisor.guards import placeholders
from nodeagent.supervisor.guards.keeper import GuardKeeper
from nodeagent.supervisor.images.cache import LayerCache, Stopped
from nodeagent.supervisor.processes.launcher_link import LauncherLink
from nodeagent.supervisor.review.store import HeldChangeStore
from nodeagent.supervisor.sandbox import bases, outcomes
from nodeagent.supervisor.sandbox.limits import open_files
from nodeagent.supervisor.sandbox.own_files import OwnFiles
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage import sharing
from nodeagent.supervisor.storage.activity import Activity
from nodeagent.supervisor.storage.cache_dir import CacheDir
from nodeagent.supervisor.storage.lease_keeper import LeaseKeeper
from nodeagent.supervisor.storage.quota import Quota
from nodeagent.supervisor.storage.space_watch import SpaceWatch
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.storage.threads import SharedThreads
from nodeagent.supervisor.storage.walks import Walks
from nodeagent.supervisor.storage.writable_layers import WritableLayers
from nodeagent.supervisor.volume.agent_use import Use
from nodeagent.supervisor.volume.saved import ROOT, Base, places_in
from nodeagent.supervisor.volume.uids import UidPool

_log = logging.getLogger(__name__)

_SPARE_UIDS = 64
REPLY_SECONDS = 0.003
"""The kernel's work of taking a sandbox down would hold up the reply to its caller."""


class BuiltSandbox(msgspec.Struct, frozen=True):
    """A built sandbox is what the host holds for a sandbox, apart from its workload."""

    jail: Jail
    cgroup: Cgroup
    uid: int
    quota: Quota | None
    own_roots: tuple[bytes, ...]
    """The certificates, in DER, that it trusts beside the system's."""
    layer_quota: Quota | None
    """This watches what it writes over its image, if that lies on disk."""
    warnings: tuple[str, ...]
    """Those that no plan could foresee."""
    own_files: OwnFiles
    marks: contextlib.AsyncExitStack
    """Closing this tells every node that it no longer uses its agent, image or snapshot."""
    guards: GuardKeeper | None = None
    held_quota: Quota | None = None
    """This watches what it writes to a workspace under review."""


Building = contextlib.AbstractAsyncContextManager[BuiltSandbox]
"""Entering it gives the built sandbox, and leaving it removes that from the host."""


class PrebuiltSandbox(msgspec.Struct, frozen=True):
    """A prebuilt sandbox was built before anyone asked for it, and waits for one launch."""

    identity: SandboxIdentity
    plan: Plan
    built: BuiltSandbox
    held: contextlib.AsyncExitStack
    """Closing this takes it down."""

    @property
    def is_sound(self) -> bool:
        return self.built.jail.is_sound

    @contextlib.asynccontextmanager
    async def claimed(self, plan: Plan) -> AsyncIterator[BuiltSandbox]:
        """Takes the place of `SandboxBuilder.build`, for a plan that it fits."""
        async with self.held:
            if _cgroup_caps(plan.limits) != _cgroup_caps(self.plan.limits):
                await asyncio.to_thread(self.built.cgroup.apply, plan.limits)
            yield self.built


class SandboxBuilder:
    """The builder gathers a sandbox's uids, directories and cgroup, and has a backend jail it."""

    def __init__(
        self,
        settings: LiveSettings,
        *,
        backends: Mapping[str, Backend],
        launcher: LauncherLink,
        cgroups: CgroupTree,
        uids: UidPool | None,
        storage: Storage,
        space: SpaceWatch,
        walks: Walks,
        layers: LayerCache,
        cache_dir: CacheDir,
        held_changes: HeldChangeStore,
        helpers_ready: asyncio.Task[None],
    ) -> None:
        """`helpers_ready` ends once the launcher and the proxy are up, or with why they are not."""
        self._settings = settings
        self._backends = backends
        self._launcher = launcher
        self._cgroups = cgroups
        self._uids = uids
        self._storage = storage
        self._space = space
        self._layers = layers
        self._writable = WritableLayers(cache_dir, storage, self._team_of)
        self._placeholder_lists = cache_dir.path / "placeholders"
        self._held_changes = held_changes
        self._walks = walks
        self._threads = SharedThreads()
        self._helpers_ready = helpers_ready
        self._takedowns: set[asyncio.Task[None]] = set()

    @property
    def has_lost_launcher(self) -> bool:
        return self._launcher.lost.is_set()

    def has_spare_resources(self, times: int = 1) -> bool:
        """Says whether there are uids and descriptors enough for sandboxes that no one is using."""
        has_uids = self._uids is None or self._uids.free >= times * _SPARE_UIDS
        return has_uids and open_files.are_spare(times)

    def host_caps(self, plan: Plan, caps: Caps) -> Caps:
        """Returns the caps that the cgroup must have, for the workload to have `caps`."""
        return replace(caps, pids=self._backends[plan.isolation.backend].host_pids(caps.pids))

    @contextlib.asynccontextmanager
    async def build(
        self,
        identity: SandboxIdentity,
        plan: Plan,
        lease_keeper: LeaseKeeper | None,
        stopped: Stopped | None = None,
        base: Base | None = None,
    ) -> AsyncIterator[BuiltSandbox]:
        """When the block ends, nothing of the sandbox is left on the host."""
        async with contextlib.AsyncExitStack() as held:
            with contextlib.closing(identity):
                built = await self._build(identity, plan, lease_keeper, stopped, base, held)
            yield built

    async def prebuild(self, identity: SandboxIdentity, plan: Plan) -> PrebuiltSandbox:
        async with contextlib.AsyncExitStack() as held:
            built = await held.enter_async_context(self.build(identity, plan, None))
            return PrebuiltSandbox(identity, plan, built, held.pop_all())

    def take_down(self, held: contextlib.AsyncExitStack) -> asyncio.Task[None]:
        """Removes, in the background, a built sandbox in which no process of a workload is left."""

        async def close() -> None:
            await asyncio.sleep(REPLY_SECONDS)
            try:
                await held.aclose()
            except (NodeagentError, OSError) as error:
                _log.error("cannot remove a sandbox: %s", error)

        self._takedowns.add(task := aio.spawn(close()))
        task.add_done_callback(self._takedowns.discard)
        return task

    async def tidy(self) -> None:
        """Erases the writable layers and the placeholders that dead supervisors have left."""
        await self._writable.sweep()
        await self._held_changes.sweep()
        if self._placeholder_lists.is_dir():
            await asyncio.to_thread(placeholders.sweep, self._placeholder_lists)

    async def finish_takedowns(self, patience: float) -> None:
        if self._takedowns:
            await asyncio.wait(self._takedowns, timeout=patience)

    async def _build(
        self,
        identity: SandboxIdentity,
        plan: Plan,
        lease_keeper: LeaseKeeper | None,
        stopped: Stopped | None,
        base: Base | None,
        held: contextlib.AsyncExitStack,
    ) -> BuiltSandbox:
        host = self._settings.host
        if not (backend := self._backends.get(plan.isolation.backend)):
            raise HostError(host.lacks[plan.isolation.backend])
        # A private node's one launch need not wait for a proxy that it has no use for.
        needs_proxy = plan.egress[-1].rules or not self._settings.options.private
        if needs_proxy or self._helpers_ready.done():
            await asyncio.shield(self._helpers_ready)
        marks = await held.enter_async_context(contextlib.AsyncExitStack())
        if lease_keeper and plan.session:
            caller = os.getppid() if self._settings.options.private else None
            await self._storage.run_quick(lease_keeper.name_user, identity.id, caller)
        if plan.agent:
            uid, quota = await self._prepare_agent(plan, identity.id, marks)
        else:
            uid, quota = held.enter_context(self._uids.lease()) if self._uids else None, None
        spare_uids = [
            held.enter_context(self._uids.lease())
            for _ in range(backend.traits.spare_uids)
            if self._uids
        ]
        base = await marks.enter_async_context(bases.held(self._storage, plan, identity.id, base))
        lower = {}
        for tree in bases.trees_to_mount(plan, base):
            holding = self._layers.holding(base, tree, plan.team, stopped)
            lower[tree] = await held.enter_async_context(holding)
        layer = None
        if plan.image:
            layer = await held.enter_async_context(self._writable.new(identity.id, plan, uid))
        warnings = await held.enter_async_context(sharing.announced(self._storage, plan))
        changes = None
        if plan.review:
            changes = await held.enter_async_context(self._held_changes.holding(identity.id, plan))
            warnings += changes.warnings
        profile = host.profiles[plan.isolation.profile]
        # Rootless, the cgroup's files are the sandbox's own, and a nested one can mount them.
        guard_files = host.rootless and profile.user_namespaces
        caps = self.host_caps(plan, plan.limits)
        cgroup = await self._threads.run(
            fair_share.current_account(),
            lambda: self._cgroups.add(identity.id, caps, guard_files=guard_files, team=plan.team),
        )
        held.push_async_callback(aio.in_reserved_thread, cgroup.capped.remove)
        request = BuildRequest(
            plan,
            profile,
            uid,
            cgroup,
            identity.trust_stores,
            scratch_bytes=min(plan.limits.disk_bytes, host.memory_bytes),
            deadline=lease_keeper.deadline if lease_keeper else None,
            spare_uids=(*spare_uids,),
            own_roots=identity.own_roots,
            image=lower.get(ROOT),
            writable_layer=str(layer.path) if layer else None,
            has_remote_files=bool(quota) and not self._storage.is_local,
            overlays={places_in(plan)[tree]: its for tree, its in lower.items() if tree != ROOT},
            held_changes=str(changes.directory) if changes else "",
        )
        launcher, keeper = self._launcher, None
        if request.guards:
            may_renew = backend.traits.takes_later_mounts and not profile.user_namespaces
            listed = placeholders.PlaceholderList(self._placeholder_lists, identity.id)
            keeper = GuardKeeper(request.guards, uid, launcher, listed, may_renew=may_renew)
            held.push_async_callback(keeper.close)
            request = dataclasses.replace(request, guard_reports=keeper.launchers_end.fileno())
        if lease_keeper:
            launcher = launcher.with_deadline(lambda: lease_keeper.deadline)
        try:
            jail = await held.enter_async_context(backend.build(launcher, request))
        except HostError:
            if cgroup.capped.oom_kills():
                problem = f"the sandbox ran {outcomes.out_of_memory(plan.limits).message}"
                raise HostError(f"{problem} as it started", field="limits.memory") from None
            raise
        if lease_keeper:
            jail.extend(lease_keeper.deadline)
        layer_quota, held_quota = layer.quota if layer else None, changes.quota if changes else None
        for each in filter(None, (quota, layer_quota, held_quota)):
            each.follow(Activity(cgroup.capped))
        host_uid = os.geteuid() if uid is None else uid
        own_files, roots = OwnFiles(base, lower, layer.path if layer else None), identity.own_roots
        if keeper:
            await keeper.catch_up()
            warnings, own_files.placeholders = warnings + keeper.warnings, keeper.own_placeholders
        return BuiltSandbox(
            jail,
            cgroup.capped,
            host_uid,
            quota,
            roots,
            layer_quota,
            warnings,
            own_files,
            marks,
            keeper,
            held_quota,
        )

    def _team_of(self, agent: str) -> str:
        return self._settings.config.team_of(agent)

    async def _prepare_agent(
        self, plan: Plan, sandbox_id: str, marks: contextlib.AsyncExitStack
    ) -> tuple[int | None, Quota | None]:
        kept = [Path(mount.source) for mount in plan.mounts if mount.kind is MountKind.VOLUME]
        use = Use.WORKSPACE if self._storage.layout.workspace(plan.agent) in kept else Use.AGENT
        using = self._storage.using_agent(plan.agent, sandbox_id, use, kept)
        uid = await marks.enter_async_context(using)
        if not kept:
            return uid, None
        quota = Quota(
            self._storage,
            self._space,
            self._walks,
            agent=plan.agent,
            uid=uid,
            paths=kept,
            limit=plan.limits.disk_bytes,
        )
        await quota.begin()
        return uid, quota


def _cgroup_caps(caps: Caps) -> tuple[int, int, float]:
    return caps.memory_bytes, caps.pids, caps.cpus
