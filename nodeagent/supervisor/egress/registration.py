"""A sandbox's standing with the proxy: its rules, and the placeholders that it was given."""

import secrets
from collections.abc import Callable, Sequence

from nodeagent.ipc.proxy import AddSandbox, Authority, ReplaceRules, Traffic
from nodeagent.model.spec import Rule
from nodeagent.supervisor.egress.proxy_link import ProxyLink
from nodeagent.supervisor.planning.egress_plan import plan_layers
from nodeagent.supervisor.planning.tightening import LaunchContext, remaining_credential


class ProxyRegistration:
    def __init__(self, sandbox: str, context: LaunchContext, proxy: ProxyLink) -> None:
        self._proxy = proxy
        credentials = context.plan.credentials
        self._issued = {each.prefix + secrets.token_hex(24): each for each in credentials}
        self.env = {each.env: placeholder for placeholder, each in self._issued.items()}
        asked = context.workload.spec.egress
        self.rules = asked if context.policy else asked or ()
        """The request's own. None takes the agent's, but never those of a later first policy."""
        self._terms = ReplaceRules(sandbox, context.plan.egress, self._issued)

    def present(
        self, authority: Authority, listeners: Sequence[int], on_traffic: Callable[[Traffic], None]
    ) -> None:
        terms = self._terms
        admit = AddSandbox(terms.sandbox, terms.layers, authority, terms.credentials)
        self._proxy.admit(admit, listeners, on_traffic)

    async def revise(self, context: LaunchContext, rules: tuple[Rule, ...] | None) -> None:
        layers = plan_layers(rules, context.policy, context.config)
        remaining = {key: remaining_credential(each, context) for key, each in self._issued.items()}
        terms = ReplaceRules(
            self._terms.sandbox, layers, {k: each for k, each in remaining.items() if each}
        )
        before, self._terms, self.rules = self._terms, terms, rules
        if terms != before:
            await self._proxy.replace(terms)
