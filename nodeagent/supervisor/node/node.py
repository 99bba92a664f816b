"""Every sandbox of the node: launching, finding, watching and forgetting them."""

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import nodeagent
from nodeagent.linux import aio
from nodeagent.model.errors import (
    ConflictError,
    DrainingError,
    HaltedError,
    NodeagentError,
    NotFoundError,
    quoted,
)
from nodeagent.model.governance import AgentPolicy
from nodeagent.model.plan import Plan
from nodeagent.model.spec import Tier, Workload
from nodeagent.model.status import Capacity, Event, Halt, NodeInfo, Outcome, State
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.node.admission import Admission
from nodeagent.supervisor.node.pool import Pool
from nodeagent.supervisor.planning.host import Host, Survey, named_paths, survey
from nodeagent.supervisor.planning.planner import make_plan, under_policy
from nodeagent.supervisor.planning.settings import Settings
from nodeagent.supervisor.planning.tightening import LaunchContext
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.launch_io import LaunchIO
from nodeagent.supervisor.sandbox.machinery import Machinery
from nodeagent.supervisor.sandbox.sandbox import Sandbox
from nodeagent.supervisor.volume import halt
from nodeagent.supervisor.volume.policies import Policies

CALLER_LEFT = outcomes.stopped("its caller went away")

_LULL_SECONDS = 0.01
"""By then a short command has ended."""
_VERDICT_BYTES = 1024
_MAX_REMEMBERED_RECORDS = 64 * 1024 * 1024
"""Bytes of commands and verdicts, over all ended sandboxes."""


@dataclass(frozen=True)
class RequestKey:
    id: str
    fingerprint: bytes
    """Of the whole request."""


class Node:
    def __init__(self, machinery: Machinery, trail: Trail) -> None:
        self.machinery = machinery
        self.trail = trail
        self.policies = Policies(machinery.storage.layout)
        self.admission = Admission(*self._bounds())
        self.pool = Pool(machinery, self.admission, lambda: not (self.halt or self.is_draining))
        self.halt: Halt | None = None
        """As it was last seen."""
        self.on_halt_lifted: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0)
        self.is_draining = False
        self.revisions = 0
        """Counts the changes made here to a policy or the config."""
        self.live: dict[str, Sandbox] = {}
        self.ended: dict[str, Sandbox] = {}
        self.watchers: set[Callable[[Event], None]] = set()
        self.on_launch: Callable[[str, float], None] = lambda result, seconds: None
        self._requests: dict[str, tuple[RequestKey, asyncio.Task[Sandbox]]] = {}
        self._request_of: dict[str, str] = {}
        self._ended_output = self._ended_records = 0

    def adopt(self, settings: Settings, host: Host) -> None:
        self.machinery.adopt(settings, host)
        self.revisions += 1
        self.admission.resize(*self._bounds())
        self.pool.trim()
        self.trail.settings = settings.config.audit

    async def policy_of(self, agent: str) -> AgentPolicy | None:
        return (await self.machinery.storage.run(self.policies.latest, agent))[1] if agent else None

    async def under_policy(self, workload: Workload) -> Workload:
        policy = await self.policy_of(workload.agent)
        return under_policy(workload, policy, self.machinery.config, self.machinery.host)

    async def plan(self, workload: Workload) -> Plan:
        return (await self._context_for(workload)).plan

    async def require_open(self) -> None:
        """Reads the volume, so that what another node has acknowledged of a halt holds here too."""
        storage = self.machinery.storage
        stored = await storage.glance(halt.current, storage.layout)
        if self.halt and not stored:
            await self.on_halt_lifted()
        self._refuse_if_closed(stored)
        await self.trail.require_writable()

    def _refuse_if_closed(self, stored: Halt | None = None) -> None:
        if in_force := stored or self.halt:
            raise HaltedError(outcomes.halted(in_force.reason).message)
        if self.is_draining:
            raise DrainingError("the node is shutting down")

    async def _context_for(self, workload: Workload) -> LaunchContext:
        policy = await self.policy_of(workload.agent)
        host, config = self.machinery.host, self.machinery.config
        workload = under_policy(workload, policy, config, host)
        paths = named_paths(workload.spec)
        found = await asyncio.to_thread(survey, paths, host) if paths else Survey()
        if image := workload.spec.image:
            storage = self.machinery.storage
            found = replace(found, image=await storage.run(storage.images.find, image))
        return LaunchContext(
            workload, make_plan(workload, policy, config, host, found), policy, config
        )

    def _bounds(self) -> tuple[int, int]:
        config = self.machinery.config
        return config.ceilings.sandboxes, int(self.machinery.host.memory_bytes * config.overcommit)

    async def launch(
        self,
        workload: Workload,
        launch_io: LaunchIO,
        key: RequestKey | None = None,
        *,
        owned: bool = False,
    ) -> Sandbox:
        """A launch always runs to its end. An `owned` one is then stopped if its caller left."""
        if key and key.id in self._requests:
            first, launching = self._requests[key.id]
            if first != key:
                raise ConflictError("was already used for another request", field="request_id")
        else:
            launching = aio.spawn(self._launch(workload, launch_io, key))
            if key:
                self._requests[key.id] = (key, launching)
        try:
            return await asyncio.shield(launching)
        except asyncio.CancelledError:
            if owned:
                aio.spawn(_stop_once_launched(launching))
            raise

    def find(self, sandbox_id: str) -> Sandbox:
        if not (sandbox := self.live.get(sandbox_id) or self.ended.get(sandbox_id)):
            raise NotFoundError(f"this node has no sandbox {quoted(sandbox_id)}")
        return sandbox

    def capacity(self) -> Capacity:
        return self.admission.capacity(ready=len(self.pool))

    def describe(self) -> NodeInfo:
        host, config = self.machinery.host, self.machinery.config
        tiers = {str(tier): str(config.settings_of(tier)[0]) for tier in Tier}
        backends = self.machinery.backends
        lacks = host.lacks | {name: each.lack_under(config) for name, each in backends.items()}
        unavailable = {
            tier: lacks[backend] or f"it is below the node's min_tier of {config.min_tier}"
            for tier, backend in tiers.items()
            if lacks[backend] or Tier(tier).weaker_than(config.min_tier)
        }
        return NodeInfo(
            version=nodeagent.__version__,
            kernel=os.uname().release,
            rootless=host.rootless,
            backends={str(name): each.version for name, each in backends.items()},
            profiles=tuple(host.profiles),
            cgroup_version=self.machinery.cgroups.version,
            not_enforced=host.not_enforced,
            capacity=self.capacity(),
            config=self.machinery.invoked.config_path,
            name=self.machinery.name,
            halt=self.halt,
            draining=self.is_draining,
            shared_volume=self.machinery.config.volume.shared,
            tiers={tier: backend for tier, backend in tiers.items() if tier not in unavailable},
            unavailable_tiers=unavailable,
        )

    async def stop_all(self, why: Outcome, grace: float, actor: str = "") -> None:
        self.pool.trim()
        sandboxes = list(self.live.values())
        for sandbox in sandboxes:
            sandbox.stop(why, grace, actor)
        await asyncio.gather(*(sandbox.wait() for sandbox in sandboxes))

    async def _launch(
        self, workload: Workload, launch_io: LaunchIO, key: RequestKey | None
    ) -> Sandbox:
        began, result = time.monotonic(), "refused"
        try:
            await self.require_open()
            revisions = self.revisions
            plan = (context := await self._context_for(workload)).plan
            async with contextlib.AsyncExitStack() as if_refused:
                if plan.session and not launch_io.lease_keeper:
                    lease_keeper = await self.machinery.storage.hold(plan.agent, plan.session)
                    if_refused.push_async_callback(lease_keeper.release)
                    launch_io = replace(
                        launch_io, lease_keeper=lease_keeper, on_gone=lease_keeper.release
                    )
                while revisions != self.revisions:  # Until it is live, no tightening finds it.
                    revisions = self.revisions
                    plan = (context := await self._context_for(workload)).plan
                self._refuse_if_closed()
                self.admission.admit(plan.limits)
                if_refused.callback(self.admission.release, plan.limits)
                warm = self.pool.take(plan)
                identity = warm.identity if warm else self.machinery.identities.take()
                if_refused.pop_all()
            sandbox = Sandbox(
                identity, context, launch_io, self.machinery, self.trail, self._publish, warm
            )
            self.live[sandbox.id] = sandbox
            result = "failed"
            await sandbox.started()
            result = "started"
        except Exception:
            if key:
                del self._requests[key.id]
            raise
        finally:
            asyncio.get_running_loop().call_later(_LULL_SECONDS, self._prepare_next)
            self.on_launch(result, time.monotonic() - began)
        if key:
            self._request_of[sandbox.id] = key.id
        return sandbox

    def _prepare_next(self) -> None:
        with contextlib.suppress(OSError):  # Then the next launch says so.
            self.machinery.identities.prepare_next()

    def _publish(self, event: Event) -> None:
        if event.sandbox and event.sandbox.state is State.ENDED:
            self._retire(self.live.pop(event.id))
        for watcher in list(self.watchers):
            watcher(event)

    def _retire(self, sandbox: Sandbox) -> None:
        self.admission.release(sandbox.context.plan.limits)
        self.ended[sandbox.id] = sandbox
        self._ended_output += sandbox.output.final_size
        self._ended_records += _record_size(sandbox)
        retention = self.machinery.config.retention
        while len(self.ended) > 1 and (
            len(self.ended) > retention.ended
            or self._ended_output > retention.ended_output
            or self._ended_records > _MAX_REMEMBERED_RECORDS
        ):
            self._forget(self.ended.pop(next(iter(self.ended))))

    def _forget(self, sandbox: Sandbox) -> None:
        self._ended_output -= sandbox.output.final_size
        self._ended_records -= _record_size(sandbox)
        self._requests.pop(self._request_of.pop(sandbox.id, ""), None)
        sandbox.output.discard()


def _record_size(sandbox: Sandbox) -> int:
    plan = sandbox.context.plan
    texts = sum(map(len, (*plan.command, *plan.env.values())))
    rules = len(sandbox.context.workload.spec.egress or ())
    return texts + (len(sandbox.egress) + rules) * _VERDICT_BYTES


async def _stop_once_launched(launching: asyncio.Task[Sandbox]) -> None:
    with contextlib.suppress(NodeagentError):
        (await launching).stop(CALLER_LEFT)
