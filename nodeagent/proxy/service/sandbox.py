"""This module puts a sandbox's rules into force, without holding up any other sandbox."""

import asyncio

from nodeagent.ipc.proxy import EncodedLayer, NetworkFacts, ReceivedAddSandbox, ReceivedReplaceRules
from nodeagent.linux import aio
from nodeagent.model.status import Verdict
from nodeagent.policy.egress import EgressPolicy
from nodeagent.policy.steps import Steps
from nodeagent.proxy.inbound.listeners import SandboxListeners
from nodeagent.proxy.service.layers import LayerStore


class ServedSandbox:
    """A sandbox is served once its first rules are compiled.

    While later rules are compiled, the old ones still hold. If that takes too long, the sandbox is
    cut off until the new ones are ready, so that the supervisor's wait has a bound.
    """

    def __init__(
        self, listeners: SandboxListeners, store: LayerStore, network: NetworkFacts
    ) -> None:
        self.context = listeners.context
        self._listeners = listeners
        self._store = store
        self._network = network
        self._applying: asyncio.Task[None] | None = None
        self._cutting_off: asyncio.Task[None] | None = None
        self._is_current = asyncio.Event()
        """While this is set, nothing passes that the latest rules forbid."""
        self._is_current.set()
        self._has_rules = self._is_closed = False

    def set_rules(self, terms: ReceivedAddSandbox | ReceivedReplaceRules) -> None:
        if self._is_closed:
            return
        if self._applying:
            self._applying.cancel()
        self._applying = aio.spawn(self._apply(terms))
        if self._listeners.is_open and self._is_current.is_set():
            self._is_current.clear()
            self._cutting_off = aio.spawn(self._cut_off_when_overdue())

    async def wait_until_current(self) -> None:
        await self._is_current.wait()

    async def drain(self) -> None:
        """Lets the sandbox's last requests be judged, even if they came before its rules."""
        if self._applying and not self._applying.done():
            await asyncio.wait([self._applying], timeout=self.context.deadlines.new_rules)
        await self.context.scheduler.drain()

    async def close(self) -> None:
        self._is_closed = True
        for task in filter(None, (self._applying, self._cutting_off)):
            task.cancel()
        await self._listeners.close()
        # The context is part of a cycle, and large rules should not wait for the collector.
        self.context.policy, self._applying = EgressPolicy({}, self._network), None
        self._is_current.set()

    async def _apply(self, terms: ReceivedAddSandbox | ReceivedReplaceRules) -> None:
        policy = await self.context.scheduler.in_slices(self._compiling(terms.layers))
        await self.context.replace_rules(policy, terms.credentials, terms.budget)
        if self._cutting_off:
            self._cutting_off.cancel()
        self._listeners.open()
        self._is_current.set()

    def _compiling(self, layers: tuple[EncodedLayer, ...]) -> Steps[EgressPolicy]:
        compiled = {}
        for layer in layers:
            compiled[layer.name] = yield from self._store.compiling(layer)
        if layers and not self._has_rules:
            yield from self.context.names.expect(compiled[layers[-1].name].names)
        self._has_rules = True
        return EgressPolicy(compiled, self._network)

    async def _cut_off_when_overdue(self) -> None:
        await asyncio.sleep(seconds := self.context.deadlines.new_rules)
        if self.context.connections:
            reason = f"closed by a change of rules that took over the limit of {seconds:g} s"
            self.context.traffic.record(Verdict.denial("", 0, reason))
        await self._listeners.suspend()
        self._is_current.set()
