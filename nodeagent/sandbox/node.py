"""Every sandbox of the node: launching, finding, watching and forgetting them."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import nodeagent
from nodeagent.linux import aio
from nodeagent.model.errors import (
    ConflictError,
    HostError,
    NodeagentError,
    NotFoundError,
    UnavailableError,
    quoted,
)
from nodeagent.model.plan import Plan
from nodeagent.model.spec import Workload
from nodeagent.model.status import Event, NodeInfo, Outcome, State
from nodeagent.sandbox import outcomes
from nodeagent.sandbox.admission import Admission
from nodeagent.sandbox.host import Survey, named_paths, survey
from nodeagent.sandbox.machinery import Machinery
from nodeagent.sandbox.planner import BACKEND, make_plan
from nodeagent.sandbox.sandbox import Sandbox, Wiring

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
    def __init__(self, machinery: Machinery) -> None:
        self.machinery = machinery
        config = machinery.config
        memory = int(machinery.host.memory_bytes * config.overcommit)
        self.admission = Admission(config.ceilings.sandboxes, memory)
        self.live: dict[str, Sandbox] = {}
        self.ended: dict[str, Sandbox] = {}
        self.watchers: set[Callable[[Event], None]] = set()
        self.on_launch: Callable[[str, float], None] = lambda result, seconds: None
        self._requests: dict[str, tuple[RequestKey, asyncio.Task[Sandbox]]] = {}
        self._request_of: dict[str, str] = {}
        self._ended_output = self._ended_records = 0
        self._closing = False

    async def plan(self, workload: Workload) -> Plan:
        host, paths = self.machinery.host, named_paths(workload.spec)
        found = await asyncio.to_thread(survey, paths, host) if paths else Survey()
        return make_plan(workload, self.machinery.config, host, found)

    async def launch(
        self,
        workload: Workload,
        wiring: Wiring,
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
            launching = aio.spawn(self._launch(workload, wiring, key))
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

    def describe(self) -> NodeInfo:
        host, backend = self.machinery.host, self.machinery.bubblewrap
        return NodeInfo(
            version=nodeagent.__version__,
            kernel=os.uname().release,
            rootless=host.rootless,
            backends={} if isinstance(backend, HostError) else {BACKEND: backend.version},
            profiles=tuple(host.profiles),
            cgroup_version=self.machinery.cgroups.version,
            not_enforced=host.not_enforced,
            capacity=self.admission.capacity(),
            config=self.machinery.config_path,
        )

    async def close(self, why: Outcome, grace: float) -> None:
        self._closing = True
        sandboxes = list(self.live.values())
        for sandbox in sandboxes:
            sandbox.stop(why, grace)
        await asyncio.gather(*(sandbox.wait() for sandbox in sandboxes))

    async def _launch(self, workload: Workload, wiring: Wiring, key: RequestKey | None) -> Sandbox:
        began, result = time.monotonic(), "refused"
        try:
            plan = await self.plan(workload)
            async with contextlib.AsyncExitStack() as if_refused:
                if plan.session and not wiring.tenure:
                    tenure = await self.machinery.storage.hold(plan.agent, plan.session)
                    if_refused.push_async_callback(tenure.release)
                    wiring = replace(wiring, tenure=tenure, on_gone=tenure.release)
                if self._closing:
                    raise UnavailableError("the node is shutting down")
                self.admission.admit(plan.limits)
                if_refused.callback(self.admission.release, plan.limits)
                identity = self.machinery.identities.take()
                if_refused.pop_all()
            sandbox = Sandbox(identity, plan, wiring, self.machinery, self._publish)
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
        self.admission.release(sandbox.summary.limits)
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
    return sum(map(len, sandbox.summary.command)) + len(sandbox.egress) * _VERDICT_BYTES


async def _stop_once_launched(launching: asyncio.Task[Sandbox]) -> None:
    with contextlib.suppress(NodeagentError):
        (await launching).stop(CALLER_LEFT)
