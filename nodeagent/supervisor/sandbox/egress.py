"""Keeps the proxy informed about one sandbox, and takes in what it reports."""

import asyncio
import contextlib
import functools
from collections.abc import Callable

from nodeagent.ipc.proxy import AddSandbox, BudgetTerms, HostBytes, ReplaceRules, Traffic
from nodeagent.linux import aio
from nodeagent.model.errors import LimitError, NodeagentError
from nodeagent.model.hosts import HostPattern
from nodeagent.model.plan import EgressLayer
from nodeagent.model.spec import Rule
from nodeagent.model.status import Verdict
from nodeagent.policy import budgets
from nodeagent.policy.allowing import with_allowed
from nodeagent.policy.layers import REQUEST
from nodeagent.policy.layers import is_large as has_many_rules
from nodeagent.policy.rule_sets import Rules, expanded
from nodeagent.policy.weakening import of_rules
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.audit.chain import Row
from nodeagent.supervisor.audit.changes import change_fields, first_ways, is_large
from nodeagent.supervisor.audit.sandboxes import SandboxTrail
from nodeagent.supervisor.backends.handles import Handles
from nodeagent.supervisor.egress import placeholders
from nodeagent.supervisor.egress.identity import SandboxIdentity
from nodeagent.supervisor.egress.own_connector import ConnectInside, OwnConnector
from nodeagent.supervisor.egress.proxy_link import ProxyLink
from nodeagent.supervisor.egress.record import EgressRecord
from nodeagent.supervisor.planning.egress_plan import governed_hosts, layers_over, refuse_shadowed
from nodeagent.supervisor.planning.tightening import (
    LaunchContext,
    lowered_budget,
    remaining_credential,
)

MAX_PASSING = 64
_BY_THE_CLOCK = "expiry"

Passing = dict[HostPattern, float]
"""This says until when, by the event loop's clock, each host is allowed."""


class SandboxEgress:
    """This is one sandbox's way out: its rules, its placeholders for secrets, and its traffic."""

    def __init__(
        self,
        identity: SandboxIdentity,
        context: LaunchContext,
        proxy: ProxyLink,
        record: EgressRecord,
        trail: SandboxTrail,
        used_tokens: int,
    ) -> None:
        self._identity = identity
        self._context = context
        self._proxy = proxy
        self._record = record
        self._trail = trail
        self._subscribers: set[Callable[[Verdict], None]] = set()
        self._issued = placeholders.issue(context.plan, identity.id)
        self.env = {each.env: placeholder for placeholder, each in self._issued.items()}
        """The variables that hold the placeholders."""
        asked = context.workload.spec.egress
        self._rules = asked if context.policy else asked or ()
        """The request's own rules. None takes the agent's, if it had a policy at the launch."""
        self._used_before = used_tokens
        self.budget_tokens = int(context.plan.budget.tokens) if context.plan.budget else None
        budget = _budget_terms(context, self.budget_tokens, context.plan.egress)
        self._terms = ReplaceRules(identity.id, context.plan.egress, self._issued, budget)
        self._passing: Passing = {}
        self._timer: asyncio.TimerHandle | None = None
        self._had_sets = bool(context.config.rule_sets)
        self._is_closed = False
        self._setting_rules = asyncio.Lock()
        """With this, each change is judged against the rules that it replaces."""

    @property
    def totals(self) -> dict[str, int]:
        """The fields of `Usage` that count traffic."""
        return self._record.totals

    @property
    def hosts(self) -> dict[str, HostBytes]:
        """The bytes that it has exchanged with each host. Any thread may read this."""
        return dict(self._record.hosts)

    @property
    def used_tokens(self) -> int:
        """What counts against its budget, with what it used before it last hibernated."""
        return self._used_before + self.totals["input_tokens"] + self.totals["output_tokens"]

    @property
    def own_rules(self) -> tuple[Rule, ...] | None:
        return self._rules

    @property
    def lasting_rules(self) -> Rules:
        """Its own rules, or else its agent's. Those that were added for a time are left out."""
        return _in_force(self._context, self._rules, {})

    @property
    def inherits_a_governed_host(self) -> bool:
        """Whether the node's rules or the agent's govern one, or a budget may."""
        return bool(self.budget_tokens) or any(
            governed_hosts(each) for each in self._terms.layers if each.name != REQUEST
        )

    def verdicts(self) -> list[Verdict]:
        return self._record.verdicts()

    def subscribe(self, on_verdict: Callable[[Verdict], None]) -> None:
        self._subscribers.add(on_verdict)

    def unsubscribe(self, on_verdict: Callable[[Verdict], None]) -> None:
        self._subscribers.discard(on_verdict)

    async def open(self, handles: Handles, connect: ConnectInside) -> None:
        """Has the proxy serve the sandbox's listeners, and reach its own addresses by `connect`."""
        for credential in self._issued.values():  # Fail now, not at the first request.
            await self._proxy.require_secret(credential.secret)
        terms = self._terms
        admit = AddSandbox(
            terms.sandbox,
            terms.layers,
            self._identity.authority,
            terms.credentials,
            terms.budget,
            self._used_before,
        )
        self._proxy.admit(admit, handles, self._on_traffic, OwnConnector(connect))

    async def refresh(self) -> None:
        """Returns once the traffic so far has been reported."""
        await self._proxy.refresh(self._identity.id)

    async def close(self) -> None:
        """Returns once its connections are closed, and all of its traffic has been reported."""
        self._is_closed = True
        self._set_timer()
        await self._proxy.dismiss(self._identity.id)

    async def revise(self, context: LaunchContext) -> None:
        """Brings its rules, credentials and budget under a new policy or config."""
        self._context = context
        self.budget_tokens = lowered_budget(self.budget_tokens, context)
        await self._apply()

    async def set_rules(self, rules: tuple[Rule, ...], actor: str) -> None:
        """Replaces the request's rules, and ends what was allowed for a time."""
        async with self._setting_rules:
            await self._change(rules, {}, actor)

    async def allow(self, host: HostPattern, seconds: float, actor: str) -> None:
        """Adds a rule for the host, which lasts that long unless `seconds` is 0."""
        async with self._setting_rules:
            if self._rules is None and self._context.policy:  # It has all that its agent may have.
                return
            rules, passing = self._rules, {h: t for h, t in self._passing.items() if h != host}
            if not seconds:
                rules = await fair_share.run(with_allowed, self.lasting_rules, host)
            elif len(passing) >= MAX_PASSING:
                raise LimitError(f"the sandbox is at its limit of {MAX_PASSING} rules for a time")
            else:
                passing[host] = asyncio.get_running_loop().time() + seconds
            await self._change(rules, passing, actor)

    async def _change(self, rules: Rules | None, passing: Passing, actor: str) -> None:
        """Hold `_setting_rules`. A change that allows more is audited before it is made."""
        context, before = self._context, (self._rules, self._passing)
        is_slow = is_large(self.lasting_rules, rules) or bool(context.config.rule_sets)
        fields = await fair_share.run_if(is_slow, _judge, context, before, (rules, passing))
        receipt = self._trail.record("config.update", actor=actor, **fields)
        async with receipt.before() if fields["weakening"] else contextlib.nullcontext():
            self._rules, self._passing = rules, passing
            self._set_timer()
            await self._apply()
        await receipt.attempted()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._passing and not self._is_closed:
            loop, first = asyncio.get_running_loop(), min(self._passing.values())
            self._timer = loop.call_at(first, lambda: aio.spawn(self._expire(first)))

    async def _expire(self, until: float) -> None:
        async with self._setting_rules:
            left = {host: end for host, end in self._passing.items() if end > until}
            if left != self._passing and not self._is_closed:
                with contextlib.suppress(NodeagentError):  # The sandbox is ending.
                    await self._change(self._rules, left, _BY_THE_CLOCK)

    async def _apply(self) -> None:
        """Sends the proxy the latest terms, even if they change while they are worked out."""
        state = None
        while state != (now := (id(self._context), id(self._rules), id(self._passing))):
            state, context, rules, passing = now, self._context, self._rules, self._passing
            is_slow = bool(passing or context.config.rule_sets) or self._had_sets
            layers = await fair_share.run_if(is_slow, _layers, context, rules, passing, is_slow)
            is_slow = bool(self.budget_tokens) and has_many_rules(layers)
            budget = await fair_share.run_if(
                is_slow, _budget_terms, context, self.budget_tokens, layers
            )
        self._had_sets |= bool(context.config.rule_sets)
        remaining = {key: remaining_credential(each, context) for key, each in self._issued.items()}
        credentials = {key: each for key, each in remaining.items() if each}
        terms = ReplaceRules(self._identity.id, layers, credentials, budget)
        before, self._terms = self._terms, terms
        if terms != before:
            await self._proxy.replace(terms)

    def _on_traffic(self, traffic: Traffic) -> None:
        for verdict in traffic.verdicts:
            for subscriber in self._subscribers:
                subscriber(verdict)
        self._record.add(traffic)
        self._trail.traffic(traffic)


def _in_force(context: LaunchContext, rules: Rules | None, passing: Passing) -> Rules:
    """Returns the sandbox's own rules, or else its agent's, with the hosts allowed for a time."""
    if rules is None:
        rules = (context.policy.spec.egress if context.policy else None) or ()
    return functools.reduce(with_allowed, passing, rules)


def _layers(
    context: LaunchContext, rules: Rules | None, passing: Passing, may_use_sets: bool
) -> tuple[EgressLayer, ...]:
    """The rules have been checked, so unless they `may_use_sets` nothing goes through them."""
    own = _in_force(context, rules, passing) if passing else rules
    if own and may_use_sets:
        own = expanded(own, context.config.rule_sets)
    return layers_over(own, context.policy, context.config)


def _budget_terms(
    context: LaunchContext, tokens: int | None, layers: tuple[EgressLayer, ...]
) -> BudgetTerms | None:
    policy = context.policy.spec if context.policy else None
    return budgets.terms_of(tokens, context.workload.spec, policy, layers)


def _judge(
    context: LaunchContext, old: tuple[Rules | None, Passing], new: tuple[Rules | None, Passing]
) -> Row:
    """Checks new rules, and returns the fields of the row about the change."""
    sets, before, after = (
        context.config.rule_sets,
        _in_force(context, *old),
        _in_force(context, *new),
    )
    if new[0] is not old[0]:
        refuse_shadowed(expanded(new[0] or (), sets))
    wider = first_ways(of_rules(before, after, sets))
    return change_fields("sandbox", {"egress": before}, {"egress": after}, wider, "")
