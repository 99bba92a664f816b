"""Makes the supervisor's parts, hands each what it needs, and closes them in reverse order."""

import asyncio
import contextlib
import logging
import os
import re
import shutil
import sys
from collections.abc import AsyncIterator, Awaitable, Callable

import nodeagent
from nodeagent.linux import aio
from nodeagent.model.config import Config
from nodeagent.model.errors import HostError
from nodeagent.supervisor.audit.chain import Chain
from nodeagent.supervisor.audit.team_quotas import AuditQuotas
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.backends.profiles import load_profiles
from nodeagent.supervisor.backends.search import BackendSearch
from nodeagent.supervisor.cgroups.own import own_cgroup
from nodeagent.supervisor.cgroups.tree import CgroupTree
from nodeagent.supervisor.egress.identity import IdentityIssuer
from nodeagent.supervisor.egress.proxies import Proxies
from nodeagent.supervisor.egress.proxy_link import ProxyLink
from nodeagent.supervisor.governance.agents import AgentPolicies
from nodeagent.supervisor.governance.cordoning import CordonController
from nodeagent.supervisor.governance.enforcement import Enforcer
from nodeagent.supervisor.governance.halting import HaltController
from nodeagent.supervisor.governance.polling import polling
from nodeagent.supervisor.governance.reloading import ConfigReloader
from nodeagent.supervisor.images.cache import LayerCache
from nodeagent.supervisor.images.downloads import Downloader
from nodeagent.supervisor.images.importing import ImageImporter
from nodeagent.supervisor.images.pulling import ImagePuller
from nodeagent.supervisor.node.admission import Admission
from nodeagent.supervisor.node.availability import Availability
from nodeagent.supervisor.node.launch_planner import LaunchPlanner
from nodeagent.supervisor.node.launches import Launches
from nodeagent.supervisor.node.output_space import OutputSpace
from nodeagent.supervisor.node.pool import WarmPool
from nodeagent.supervisor.node.records import Records
from nodeagent.supervisor.node.registry import SandboxRegistry
from nodeagent.supervisor.node.request_ids import RequestIds
from nodeagent.supervisor.node.retention import Retained
from nodeagent.supervisor.node.status import NodeStatus
from nodeagent.supervisor.node.team_storage import TeamStorage
from nodeagent.supervisor.node.trial import trial_launch
from nodeagent.supervisor.node.usage import UsageRecorder
from nodeagent.supervisor.planning.host import Host, refuse_exposed_state
from nodeagent.supervisor.planning.planner import check_defaults
from nodeagent.supervisor.processes.launcher_link import LauncherLink
from nodeagent.supervisor.review.store import HeldChangeStore
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.builder import SandboxBuilder
from nodeagent.supervisor.sandbox.commands.background import BackgroundProcesses, HasRoom
from nodeagent.supervisor.sandbox.commands.output_log import OutputLog
from nodeagent.supervisor.sandbox.factory import SandboxFactory
from nodeagent.supervisor.sandbox.limits.watchdog import GRACE_SECONDS
from nodeagent.supervisor.settings import LiveSettings, ServeOptions, Settings
from nodeagent.supervisor.storage.cache_dir import CacheDir
from nodeagent.supervisor.storage.space_watch import SpaceWatch
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.storage.walks import Walks
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.liveness import LivenessLock
from nodeagent.supervisor.volume.spool import UnnamedSpool
from nodeagent.supervisor.volume.uids import UidPool

_log = logging.getLogger(__name__)

_CLEAN_UP_SECONDS = 5

Drain = Callable[[asyncio.Event], Awaitable[None]]
"""Ends every sandbox. Running commands are given time to finish, until that event is set."""


@contextlib.asynccontextmanager
async def running_node(
    options: ServeOptions,
    first: Settings,
    launcher: LauncherLink,
    layout: Layout,
    liveness: LivenessLock,
    runtime_dir: str,
    backend_search: BackendSearch,
) -> AsyncIterator[Drain]:
    """Serves the API for as long as the block runs.

    A private node starts even on a host that cannot run sandboxes, so that it can plan and say why.
    """
    async with contextlib.AsyncExitStack() as running:
        # The host.
        config, state_dir = first.config, str(layout.root)
        storage = Storage(layout, liveness, config, launcher)
        space = SpaceWatch(storage, config.volume.min_free)
        cache_dir = CacheDir(
            config,
            storage,
            lambda own: Storage(own, liveness, config, launcher),
            private=options.private,
        )
        profiles = load_profiles()
        backends, lacks = backend_search.results()
        uids = UidPool(config.uids, f"{runtime_dir}/uids.lock") if os.geteuid() == 0 else None
        cgroups = CgroupTree(own_cgroup())
        running.push_async_callback(asyncio.to_thread, cgroups.remove)
        running.push_async_callback(launcher.close)

        def host_under(given: Settings) -> Host:
            own = {state_dir: "the node's state_dir", runtime_dir: "the node's sockets"}
            own[str(cache_dir.path)] = "the node's cache_dir"
            return Host(
                rootless=uids is None,
                memory_bytes=cgroups.memory_bytes,
                cpus=cgroups.cpus,
                not_enforced=cgroups.not_enforced,
                profiles=profiles,
                mount_roots=given.mount_roots,
                protected=own | given.protected,
                read_only=given.read_only,
                own_code=tuple(map(os.path.realpath, (sys.prefix, *nodeagent.__path__))),
                volume=layout,
                volume_bytes=space.latest.total,
                lacks=lacks,
                private=options.is_personal,
                kernel=(*map(int, re.findall(r"\d+", os.uname().release)[:2]),),
            )

        settings = LiveSettings(options, first, host_under)
        refuse_exposed_state(settings.host)

        # What one sandbox is made with.
        hidden = (runtime_dir, state_dir)
        layers = LayerCache(settings, storage, cache_dir)
        proxies = Proxies(launcher, lambda: settings.config, first.for_proxy, uids, cgroups, hidden)
        helpers_ready = await _start_helpers(launcher, proxies.first, storage)

        def team_of(agent: str) -> str:
            return settings.config.team_of(agent)

        walks = Walks(storage, space, team_of)
        held_changes = HeldChangeStore((storage, space, walks), cache_dir, team_of)
        builder = SandboxBuilder(
            settings,
            backends=backends,
            launcher=launcher,
            cgroups=cgroups,
            uids=uids,
            storage=storage,
            space=space,
            walks=walks,
            layers=layers,
            cache_dir=cache_dir,
            held_changes=held_changes,
            helpers_ready=helpers_ready,
        )
        running.push_async_callback(builder.finish_takedowns, _CLEAN_UP_SECONDS)
        running.push_async_callback(storage.finish_background_work, _CLEAN_UP_SECONDS)
        running.push_async_callback(aio.cancel, helpers_ready)
        identities = IdentityIssuer(lambda: settings.current.roots)
        records = Records(storage, None if options.private else options.node_name)
        sandboxes = SandboxRegistry(Retained(lambda: settings.config.retention), records)
        output_space = OutputSpace(sandboxes, space)

        async def reclaim(size: int) -> None:
            """Unpacked layers go before kept output, since they can be made again."""
            freed = await layers.give_way_to_volume(size)
            if not freed or freed < size:
                await output_space.reclaim(size - freed)

        space.reclaim = reclaim

        def new_output_log(sandbox_id: str) -> OutputLog:
            spool, size = records.spool(sandbox_id), settings.config.retention.output
            return OutputLog(spool, size, storage.run, output_space.has_room)

        def new_processes() -> BackgroundProcesses:
            def new_log(has_room: HasRoom) -> OutputLog:
                async def may_grow(log: OutputLog) -> bool:
                    return await has_room(log) and await output_space.has_room(log)

                return OutputLog(UnnamedSpool(layout.root), size, storage.run, may_grow)

            return BackgroundProcesses(new_log, size := settings.config.retention.output)

        factory = SandboxFactory(builder, identities, proxies, new_output_log, new_processes)
        chain = Chain(layout.audit, liveness.name)
        audit_quotas = AuditQuotas(lambda: settings.config)
        trail = Trail(chain, options.node_name, lambda: settings.config.audit, audit_quotas)
        running.push_async_callback(trail.close)

        # gRPC and the rest of the API load only now, while the proxy loads on another core.
        from nodeagent.supervisor.api import callers
        from nodeagent.supervisor.api.audit_service import AuditService
        from nodeagent.supervisor.api.authorizer import Authorizer
        from nodeagent.supervisor.api.image_service import ImageService
        from nodeagent.supervisor.api.node_service import NodeService
        from nodeagent.supervisor.api.policy_service import PolicyService
        from nodeagent.supervisor.api.sandbox_service import SandboxService
        from nodeagent.supervisor.api.server import Api
        from nodeagent.supervisor.api.session_service import SessionService
        from nodeagent.supervisor.api.tls import Certificates
        from nodeagent.supervisor.sessions.sessions import Sessions
        from nodeagent.supervisor.sessions.starting import TurnStarter, adapters
        from nodeagent.supervisor.snapshots.budget import SpaceBudget
        from nodeagent.supervisor.startup_data import make_data_parts

        metrics = None
        if config.metrics and not options.private:
            from nodeagent.supervisor.api.metrics import Metrics, NodeCollector

            metrics = Metrics(config.metrics, lambda: settings.config.teams)

        check_defaults(config, settings.host)
        if not options.private:
            adapters()  # Loading them at the first turn would hold up other callers.
            await _prove_ready(factory, config, settings.host)

        # All sandboxes.
        availability = Availability()
        team_storage = TeamStorage(settings, storage)
        admission = Admission(settings, availability, team_storage)
        request_ids = RequestIds(settings, storage, sandboxes, records)
        await running.enter_async_context(sandboxes.restored())
        usage = UsageRecorder(sandboxes, storage)
        await running.enter_async_context(usage.running())

        def require_running() -> None:
            if availability.halt or availability.is_draining:  # A cordoned node may pull.
                availability.require_open()

        def on_availability_change() -> None:
            admission.reconsider()
            puller.reconsider()

        importer = ImageImporter(settings, storage, space, layers)
        downloader = Downloader(settings, launcher, uids, cache_dir)
        puller = ImagePuller(settings, downloader, importer, storage, trail, require_running)
        availability.on_change = on_availability_change
        planner = LaunchPlanner(settings, storage, puller, callers.may_read)
        pool = WarmPool(settings, builder, identities, admission, availability)
        halts = HaltController(availability, sandboxes, pool, proxies, storage, trail)
        launches = Launches(
            availability=availability,
            planner=planner,
            admission=admission,
            pool=pool,
            factory=factory,
            sandboxes=sandboxes,
            request_ids=request_ids,
            storage=storage,
            trail=trail,
            audit_quotas=audit_quotas,
            on_halt_lifted=halts.follow_volume,
            on_result=metrics.count_launch if metrics else None,
        )
        status = NodeStatus(
            settings, backends, cgroups.version, availability, admission, pool, storage
        )
        sessions = Sessions(
            TurnStarter(launches, planner, settings, storage, space, options.node_name),
            storage,
            trail,
        )

        # Governance.
        enforcer = Enforcer(settings, sandboxes, storage)
        data = await make_data_parts(
            settings,
            launcher=launcher,
            storage=storage,
            walks=walks,
            budget=SpaceBudget(settings, space, admission, team_storage),
            layers=layers,
            held_changes=held_changes,
            trail=trail,
            planner=planner,
            launches=launches,
            sandboxes=sandboxes,
            sessions=sessions,
            usage=usage,
            policies=AgentPolicies(settings, planner, enforcer, storage, trail),
        )
        find_owner = data.hibernation.owner_of
        authorizer = Authorizer(lambda: settings.config, find_owner, storage, trail, audit_quotas)

        def on_reload() -> None:
            proxies.reconfigure(settings.current.for_proxy)
            planner.invalidate()
            pool.trim()
            admission.reconsider()
            puller.reconsider()
            authorizer.end_revoked_calls()

        cordon = CordonController(options.node_name, availability, storage, trail)
        if not options.private:
            await cordon.restore()
        reloader = ConfigReloader(settings, storage, trail, on_reload)

        async def tidy_images() -> None:
            await layers.tidy()
            await builder.tidy()
            storage.in_background(downloader.sweep())

        await running.enter_async_context(
            polling(halts, enforcer, reloader, settings, storage, trail, tidy_images, data.polls)
        )
        if not options.private:
            pool.start()
            running.push_async_callback(pool.close)

        # The API.
        certificates = Certificates(lambda: settings.config.tls)
        services = [
            *data.services,
            AuditService(storage, trail),
            ImageService(settings, importer, puller, storage, trail),
            NodeService(status, halts, cordon, launches, storage),
            PolicyService(planner, settings),
            SandboxService(launches, sandboxes, data.hibernation, planner),
            SessionService(sessions),
        ]
        api = Api(services, authorizer, certificates)
        if metrics:
            collector = NodeCollector(status, pool, proxies, space, trail, reloader, certificates)
            running.enter_context(metrics.serving(collector, sandboxes, usage))
        await api.start(options.addresses, None if options.private else config.health)
        running.push_async_callback(api.stop)

        async def until_idle(patience: float) -> None:
            await sessions.wait_for_turns(patience)
            await sandboxes.until_none_is_busy()

        async def drain(hurry: asyncio.Event) -> None:
            availability.begin_drain()
            await api.turn_unready()
            saving = aio.spawn(data.hibernation.save_all(time_is_up := asyncio.Event()))
            if not options.private:
                patience = settings.config.drain
                _log.info("shutting down; running commands have %s to finish", patience)
                waits = [aio.spawn(until_idle(patience)), aio.spawn(hurry.wait())]
                await asyncio.wait(waits, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
                await aio.cancel(*waits)
            pool.trim()
            reason = outcomes.stopped("the node shut down")
            for other in (each for each in sandboxes.live() if not each.summary.hibernate):
                other.stop(reason, GRACE_SECONDS)
            time_is_up.set()
            await saving
            await sandboxes.stop_all(reason, GRACE_SECONDS)
            await sessions.wait_for_turns(GRACE_SECONDS)

        yield drain


async def _start_helpers(
    launcher: LauncherLink, proxy: ProxyLink, storage: Storage
) -> asyncio.Task[None]:
    """Returns while the proxy is still loading. The task ends once it is up, or with the error."""

    async def start() -> None:
        await launcher.connect()
        await proxy.start()
        storage.in_background(storage.empty_trash())

    starting = aio.spawn(start())
    await asyncio.wait([starting])
    return starting if starting.exception() else aio.spawn(proxy.confirm())


async def _prove_ready(factory: SandboxFactory, config: Config, host: Host) -> None:
    """A node that cannot launch must not look like one that can."""
    if (uncapped := host.not_enforced) and not (config.allow_uncapped or host.private):
        raise HostError(
            f"caps on {', '.join(uncapped)} cannot be enforced: {next(iter(uncapped.values()))}; "
            "or, to serve without them, set `allow_uncapped: true` in the config"
        )
    for warning in await trial_launch(factory, config, host):
        _log.warning("%s", warning)
    if config.images.registries and not shutil.which("skopeo"):
        _log.warning("the config lists registries, but skopeo is not on PATH, so every pull fails")
    if config.tls and not config.callers:
        _log.warning("the config has no `callers`, so no certificate has any permission")
