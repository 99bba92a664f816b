"""Takes each launch from its request to a live sandbox."""

import asyncio
import contextlib
import enum
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError
from nodeagent.model.spec import Workload
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.node.admission import Admission
from nodeagent.supervisor.node.availability import Availability
from nodeagent.supervisor.node.launch_planner import LaunchPlanner
from nodeagent.supervisor.node.pool import WarmPool
from nodeagent.supervisor.node.registry import SandboxRegistry
from nodeagent.supervisor.node.request_ids import RequestIds, RequestKey
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.factory import SandboxFactory
from nodeagent.supervisor.sandbox.launch_io import LaunchIO
from nodeagent.supervisor.sandbox.sandbox import Sandbox
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import halt

CALLER_LEFT = outcomes.stopped("its caller went away")

_IDLE_SECONDS = 0.01
"""By then a short command has ended, so work for the next launch holds nothing up."""


class LaunchResult(enum.StrEnum):
    """A launch is refused before it has a sandbox, fails as that starts, or has started."""

    STARTED = "started"
    REFUSED = "refused"
    FAILED = "failed"


class Launches:
    """This checks, plans and admits each launch, and then starts its sandbox."""

    def __init__(
        self,
        *,
        availability: Availability,
        planner: LaunchPlanner,
        admission: Admission,
        pool: WarmPool,
        factory: SandboxFactory,
        sandboxes: SandboxRegistry,
        request_ids: RequestIds,
        storage: Storage,
        trail: Trail,
        on_halt_lifted: Callable[[], Awaitable[None]],
        on_result: Callable[[LaunchResult, float], None] | None,
    ) -> None:
        """`on_result` is told how each launch went, and how many seconds it took."""
        self._availability = availability
        self._planner = planner
        self._admission = admission
        self._pool = pool
        self._factory = factory
        self._sandboxes = sandboxes
        self._request_ids = request_ids
        self._storage = storage
        self._trail = trail
        self._on_halt_lifted = on_halt_lifted
        self._on_result = on_result

    async def require_open(self) -> None:
        """Reads the volume, so that what another node has acknowledged of a halt holds here too."""
        stored = await self._storage.run_quick(halt.current, self._storage.layout)
        if self._availability.halt and not stored:
            await self._on_halt_lifted()
        self._availability.require_open(stored)
        await self._trail.require_writable()

    async def launch(
        self,
        workload: Workload,
        launch_io: LaunchIO,
        key: RequestKey | None = None,
        *,
        owned: bool = False,
        wait_for_room: float = 0,
    ) -> Sandbox:
        """A launch always runs to its end. An `owned` one is then stopped if its caller left."""
        if not (launching := self._request_ids.find(key) if key else None):
            launching = aio.spawn(self._launch(workload, launch_io, key))
            if key:
                self._request_ids.begin(key, launching)
        try:
            return await asyncio.shield(launching)
        except asyncio.CancelledError:
            if owned:
                aio.spawn(_stop_once_launched(launching))
            raise

    async def _launch(
        self, workload: Workload, launch_io: LaunchIO, key: RequestKey | None
    ) -> Sandbox:
        began, result = time.monotonic(), LaunchResult.REFUSED
        try:
            sandbox = await self._admit(workload, launch_io)
            result = LaunchResult.FAILED
            await sandbox.started()
            result = LaunchResult.STARTED
        except Exception:
            if key:
                self._request_ids.fail(key)
            raise
        finally:
            asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._factory.prepare_next)
            if self._on_result:
                self._on_result(result, time.monotonic() - began)
        if key:
            self._request_ids.succeed(key, sandbox.id)
        return sandbox

    async def _admit(self, workload: Workload, launch_io: LaunchIO) -> Sandbox:
        await self.require_open()
        revision = self._planner.revision
        plan = (context := await self._planner.context_for(workload)).plan
        async with contextlib.AsyncExitStack() as if_refused:
            if plan.session and not launch_io.lease_keeper:
                lease = await self._storage.take_lease(plan.agent, plan.session)
                if_refused.push_async_callback(lease.release)
                launch_io = replace(launch_io, lease_keeper=lease, on_gone=lease.release)
            while revision != self._planner.revision:
                revision = self._planner.revision
                plan = (context := await self._planner.context_for(workload)).plan
            # Nothing is awaited from here on: a halt or a tightening finds only live sandboxes.
            self._availability.require_open()
            self._admission.admit(plan.limits)
            if_refused.callback(self._admission.release, plan.limits)
            sandbox = self._factory.create(
                context, launch_io, self._trail, self._sandboxes.publish, self._pool.take(plan)
            )
            self._sandboxes.add(sandbox)
            if_refused.pop_all()
        return sandbox


async def _stop_once_launched(launching: asyncio.Task[Sandbox]) -> None:
    with contextlib.suppress(NodeagentError):
        (await launching).stop(CALLER_LEFT)
