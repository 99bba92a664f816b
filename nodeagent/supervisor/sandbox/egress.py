"""Keeps the proxy informed about one sandbox, and takes in what it reports."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Sequence

from nodeagent.ipc.proxy import AddSandbox, ReplaceRules, Traffic
from nodeagent.model.plan import EgressLayer
from nodeagent.model.spec import Rule
from nodeagent.model.status import Verdict
from nodeagent.policy.layers import REQUEST
from nodeagent.policy.widening import widenings
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.audit.chain import Row
from nodeagent.supervisor.audit.changes import change_fields, first_ways, is_large
from nodeagent.supervisor.audit.sandboxes import SandboxTrail
from nodeagent.supervisor.egress.identity import SandboxIdentity
from nodeagent.supervisor.egress.own_connector import ConnectInside, OwnConnector
from nodeagent.supervisor.egress.proxy_link import ProxyLink
from nodeagent.supervisor.egress.record import EgressRecord
from nodeagent.supervisor.planning.egress_plan import governed_hosts, plan_layers, refuse_shadowed
from nodeagent.supervisor.planning.tightening import LaunchContext, remaining_credential


class SandboxEgress:
    """This is one sandbox's way out: its rules, its placeholders for secrets, and its traffic."""

    def __init__(
        self,
        identity: SandboxIdentity,
        context: LaunchContext,
        proxy: ProxyLink,
        record: EgressRecord,
        trail: SandboxTrail,
    ) -> None:
        self._identity = identity
        self._context = context
        self._proxy = proxy
        self._record = record
        self._trail = trail
        self._subscribers: set[Callable[[Verdict], None]] = set()
        credentials = context.plan.credentials
        self._issued = {each.prefix + secrets.token_hex(24): each for each in credentials}
        self.env = {each.env: placeholder for placeholder, each in self._issued.items()}
        """The variables that hold the placeholders."""
        asked = context.workload.spec.egress
        self._rules = asked if context.policy else asked or ()
        """The request's own rules. None takes the agent's, if it had a policy at the launch."""
        self._terms = ReplaceRules(identity.id, context.plan.egress, self._issued)
        self._setting_rules = asyncio.Lock()

    @property
    def totals(self) -> dict[str, int]:
        """The fields of `Usage` that count traffic."""
        return self._record.totals

    @property
    def own_rules(self) -> tuple[Rule, ...] | None:
        return self._rules

    @property
    def verdict_count(self) -> int:
        return len(self._record)

    @property
    def inherits_a_governed_host(self) -> bool:
        """Whether the node's rules or the agent's govern one."""
        return any(governed_hosts(each) for each in self._terms.layers if each.name != REQUEST)

    def verdicts(self) -> list[Verdict]:
        return self._record.verdicts()

    def subscribe(self, on_verdict: Callable[[Verdict], None]) -> None:
        self._subscribers.add(on_verdict)

    def unsubscribe(self, on_verdict: Callable[[Verdict], None]) -> None:
        self._subscribers.discard(on_verdict)

    async def open(self, listeners: Sequence[int], connect: ConnectInside) -> None:
        """Has the proxy serve the sandbox's listeners, and reach its own addresses by `connect`."""
        for credential in self._issued.values():  # Fail now, not at the first request.
            await self._proxy.require_secret(credential.secret)
        terms = self._terms
        admit = AddSandbox(terms.sandbox, terms.layers, self._identity.authority, terms.credentials)
        self._proxy.admit(admit, listeners, self._on_traffic, OwnConnector(connect))

    async def refresh(self) -> None:
        """Returns once the traffic so far has been reported."""
        await self._proxy.refresh(self._identity.id)

    async def close(self) -> None:
        """Returns once its connections are closed, and all of its traffic has been reported."""
        await self._proxy.dismiss(self._identity.id)

    async def revise(self, context: LaunchContext) -> None:
        """Brings its rules and credentials under a new policy or config."""
        self._context = context
        await self._apply(self._rules)

    async def set_rules(self, rules: tuple[Rule, ...], actor: str) -> None:
        """Replaces the request's rules. A change that allows more is audited before it is made."""
        async with self._setting_rules:  # So that each is judged against the rules it replaces.
            policy, before = self._context.policy, self._rules
            if before is None:
                before = policy.spec.egress if policy else None
            fields = await fair_share.run_if(is_large(before, rules), _judge, before, rules)
            receipt = self._trail.record("config.update", actor=actor, **fields)
            async with receipt.before() if fields["weakening"] else contextlib.nullcontext():
                await self._apply(rules)
        await receipt.attempted()

    async def _apply(self, rules: tuple[Rule, ...] | None) -> None:
        """The rules have been checked, so nothing here goes through them again."""
        context = self._context
        layers = plan_layers(None if rules is None else (), context.policy, context.config)
        if rules:
            layers = (*layers[:-1], EgressLayer(layers[-1].name, rules))
        remaining = {key: remaining_credential(each, context) for key, each in self._issued.items()}
        credentials = {key: each for key, each in remaining.items() if each}
        terms = ReplaceRules(self._identity.id, layers, credentials)
        before, self._terms, self._rules = self._terms, terms, rules
        if terms != before:
            await self._proxy.replace(terms)

    def _on_traffic(self, traffic: Traffic) -> None:
        for verdict in traffic.verdicts:
            for subscriber in self._subscribers:
                subscriber(verdict)
        self._record.add(traffic)
        self._trail.traffic(traffic)


def _judge(before: tuple[Rule, ...] | None, after: tuple[Rule, ...]) -> Row:
    """Checks new rules, and returns the fields of the row about the change."""
    refuse_shadowed(after)
    wider = first_ways(widenings(before or (), after))
    return change_fields("sandbox", {"egress": before}, {"egress": after}, wider, "")
