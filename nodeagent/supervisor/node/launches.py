"""Takes each launch from its request to a live sandbox."""

import asyncio
import contextlib
import enum
import os
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError, NodeFullError, UnavailableError
from nodeagent.model.spec import Workload
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.audit.team_quotas import AuditQuotas
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.node.admission import Admission, Demand, Reservation
from nodeagent.supervisor.node.availability import Availability
from nodeagent.supervisor.node.ended import AnySandbox
from nodeagent.supervisor.node.launch_planner import LaunchPlanner
from nodeagent.supervisor.node.pool import WarmPool
from nodeagent.supervisor.node.registry import RequestName, SandboxRegistry
from nodeagent.supervisor.node.request_ids import RequestIds, RequestKey, require_same
from nodeagent.supervisor.planning.tightening import LaunchContext
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.factory import SandboxFactory
from nodeagent.supervisor.sandbox.launch_io import LaunchIO
from nodeagent.supervisor.sandbox.sandbox import Sandbox
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import halt

CALLER_LEFT = outcomes.stopped("its caller went away")

_IDLE_SECONDS = 0.01
"""By then a short command has ended, so work for the next launch holds nothing up."""
_STARTING_AT_ONCE = max(len(os.sched_getaffinity(0)), 2)
"""All teams share one launcher, so each may have only this many sandboxes being built."""
_BUILD_SECONDS = 0.005
"""This is about what a launch costs the launcher, and is charged with the supervisor's own time."""


class LaunchResult(enum.StrEnum):
    """A launch is refused before it has a sandbox, fails as that starts, or has started."""

    STARTED = "started"
    REFUSED = "refused"
    FAILED = "failed"


@dataclass
class _Launch:
    """This is one launch under way, which its retries share."""

    workload: Workload
    io: LaunchIO
    team: str
    key: RequestKey | None
    is_owned: bool
    waits_until: float
    callers: int = 0
    team_now: str = ""
    """Its id stays with `team`, even if a reload moves its agent while it waits."""
    planned_at: tuple[int, int] | None = None
    left: asyncio.Event = field(default_factory=asyncio.Event)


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
        audit_quotas: AuditQuotas,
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
        self._audit_quotas = audit_quotas
        self._on_halt_lifted = on_halt_lifted
        self._on_result = on_result
        self._under_way: dict[RequestName, tuple[_Launch, asyncio.Task[AnySandbox]]] = {}
        self._starting: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_STARTING_AT_ONCE)
        )

    async def require_open(self) -> None:
        """Reads the volume, so that what another node has acknowledged of a halt holds here too."""
        stored = await self._storage.run_quick(halt.current, self._storage.layout)
        if self._availability.halt and not stored:
            await self._on_halt_lifted()
        self._availability.require_open(stored)
        await self._trail.require_writable()

    async def knows_request(self, agent: str, request_id: str) -> bool:
        name = self._planner.team_of(agent), request_id
        return name in self._under_way or await self._request_ids.is_known_here(*name)

    async def launch(
        self,
        workload: Workload,
        launch_io: LaunchIO,
        *,
        owned: bool = False,
        wait_for_room: float = 0,
        left: asyncio.Event | None = None,
    ) -> Sandbox:
        """A launch that has room runs to its end. An `owned` one is stopped if its caller left.

        One that waits for room or for its image gives up if this is cancelled, or once `left` is
        set.
        """
        launch = self._new(workload, launch_io, None, owned, wait_for_room)
        launch.left = left or launch.left
        task = aio.spawn(self._launch(launch))
        try:
            await _attend(launch, task)
        except asyncio.CancelledError:
            if owned:
                aio.spawn(_stop_once_launched(task))
            raise
        return task.result()

    async def launch_once(
        self, workload: Workload, launch_io: LaunchIO, key: RequestKey, *, wait_for_room: float = 0
    ) -> AnySandbox:
        """Is `launch`, unless the request has been made before. Then it returns that sandbox."""
        new = self._new(workload, launch_io, key, False, wait_for_room)
        if (name := (new.team, key.id)) not in self._under_way:
            self._under_way[name] = new, aio.spawn(self._find_or_launch(new, key))
        launch, task = self._under_way[name]
        assert launch.key
        require_same(key, launch.key.fingerprint)
        launch.left.clear()
        launch.waits_until = max(launch.waits_until, new.waits_until)
        await _attend(launch, task)
        return task.result()

    def _new(
        self, workload: Workload, io: LaunchIO, key: RequestKey | None, owned: bool, wait: float
    ) -> _Launch:
        team = self._planner.team_of(workload.agent)
        return _Launch(workload, io, team, key, owned, wait and time.monotonic() + wait)

    async def _find_or_launch(self, launch: _Launch, key: RequestKey) -> AnySandbox:
        try:
            if known := await self._request_ids.find(launch.team, key):
                return known
            sandbox = await self._launch(launch)
            self._sandboxes.note_request(sandbox, (key.id, key.fingerprint))
            return sandbox
        finally:
            del self._under_way[launch.team, key.id]

    async def _launch(self, launch: _Launch) -> Sandbox:
        began, result, sandbox = time.monotonic(), LaunchResult.REFUSED, None
        try:
            with contextlib.ExitStack() as while_starting:
                sandbox = await self._planner.with_image(
                    lambda: self._admit(launch, while_starting), launch.left
                )
                result = LaunchResult.FAILED
                await sandbox.started()
            result = LaunchResult.STARTED
        except Exception:
            if sandbox and launch.key:
                await self._request_ids.withdraw(launch.team, launch.key, sandbox.id)
            raise
        finally:
            asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._factory.prepare_next)
            if self._on_result:
                self._on_result(result, time.monotonic() - began)
        return sandbox

    async def _admit(self, launch: _Launch, while_starting: contextlib.ExitStack) -> Sandbox:
        await self.require_open()
        launch_io, context = self._with_records(launch), await self._plan(launch)
        async with contextlib.AsyncExitStack() as if_refused:
            if_refused.callback(while_starting.close)
            if context.plan.session and not launch_io.lease_keeper:
                lease = await self._storage.take_lease(context.plan.agent, context.plan.session)
                if_refused.push_async_callback(lease.release)
                launch_io = replace(launch_io, lease_keeper=lease, on_gone=lease.release)
            room, may_build = None, not launch.team
            # Whatever is awaited here may outdate the plan, so each wait leads back to the top.
            while True:
                if launch.planned_at != self._planner.revision(launch.team_now):
                    context = await self._plan(launch)
                    continue
                self._availability.require_open()
                self._audit_quotas.require_room(context.plan.agent, error=NodeFullError)
                if not room or room.demand != Demand.of(context.plan):
                    if room:
                        room.release()
                    room, has_waited = await self._find_room(launch, Demand.of(context.plan))
                    if room:
                        if_refused.callback(room.release)
                    if has_waited:  # Another node may have halted, or changed the policy.
                        await self.require_open()
                        launch.planned_at = None
                elif not may_build:
                    may_build = await self._wait_for_launcher(launch.team, while_starting)
                else:
                    break
            # Nothing is awaited from here on: a halt or a tightening finds only live sandboxes.
            sandbox = self._factory.create(
                context,
                launch_io,
                self._trail,
                self._sandboxes.publish,
                self._pool.take(context.plan, is_blank=not context.base),
            )
            self._sandboxes.add(sandbox, room)
            if_refused.pop_all()
        return sandbox

    async def _plan(self, launch: _Launch) -> LaunchContext:
        launch.team_now = self._planner.team_of(launch.workload.agent)
        launch.planned_at = self._planner.revision(launch.team_now)
        base = launch.io.waking.base if launch.io.waking else None
        context = await self._planner.context_for(launch.workload, base)
        await self._admission.prepare(context.plan.team)
        return context

    async def _find_room(self, launch: _Launch, demand: Demand) -> tuple[Reservation | None, bool]:
        """Also says whether it had to wait. It finds none if the node closes meanwhile."""
        try:
            return self._admission.admit(demand), False
        except NodeFullError:
            if (seconds := launch.waits_until - time.monotonic()) <= 0:
                raise
        room, until = None, launch.waits_until
        try:
            room = await self._admission.wait_for(demand, seconds, launch.left)
        except NodeFullError:
            if launch.waits_until == until:  # Otherwise a retry has asked for more time.
                raise
        if not room and launch.left.is_set():
            raise UnavailableError("the caller left while the launch waited for room")
        return room, True

    async def _wait_for_launcher(self, team: str, while_starting: contextlib.ExitStack) -> bool:
        await self._starting[team].acquire()
        while_starting.callback(self._starting[team].release)
        await fair_share.turn()
        while_starting.enter_context(fair_share.launching(_BUILD_SECONDS))
        return True

    def _with_records(self, launch: _Launch) -> LaunchIO:
        """Has a sandbox that may outlive its caller recorded, and its id claimed, as it starts."""

        async def on_built(sandbox_id: str) -> None:
            key = launch.key
            await self._sandboxes.record_start(
                sandbox_id, (key.id, key.fingerprint) if key else None
            )
            if key:
                await self._request_ids.claim(launch.team, key, sandbox_id)
            if launch.io.on_built:
                await launch.io.on_built(sandbox_id)

        return launch.io if launch.is_owned else replace(launch.io, on_built=on_built)


async def _attend(launch: _Launch, task: asyncio.Task[AnySandbox] | asyncio.Task[Sandbox]) -> None:
    """Waits for the launch, which leaves the queue for room once all of its callers have gone."""
    if not launch.callers:  # Or a refusal that came after they had gone would be logged as a bug.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
    launch.callers += 1
    try:
        await asyncio.shield(task)
    finally:
        launch.callers -= 1
        if not launch.callers and not task.done():
            launch.left.set()


async def _stop_once_launched(launching: asyncio.Task[Sandbox]) -> None:
    with contextlib.suppress(NodeagentError):
        (await launching).stop(CALLER_LEFT)
