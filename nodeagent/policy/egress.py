"""The one decision about a destination, which the proxy and `policy check` share."""

from collections.abc import Collection, Sequence
from ipaddress import ip_address, ip_network

from nodeagent.model.hosts import IPAddress, as_address, join_port
from nodeagent.model.plan import EgressLayer
from nodeagent.model.proxy_messages import NetworkFacts
from nodeagent.model.status import Decision, Verdict
from nodeagent.policy.addresses import Kind, classify, unwrap
from nodeagent.policy.rules import RuleSet


class EgressPolicy:
    """First the name is judged. Only an allowed one is looked up, and each address is judged."""

    def __init__(self, layers: Sequence[EgressLayer], network: NetworkFacts) -> None:
        self._layers = [(layer.name, RuleSet(layer.rules)) for layer in layers]
        self._pinned = network.pinned
        self._private = [ip_network(text) for text in network.private]
        self._listeners = [(ip_address(host), port) for host, port in network.listeners]

    def judge_name(self, host: str, port: int) -> Verdict:
        """`host` is normalised. Every layer must allow it, and there must be one."""
        verdict = Verdict(Decision.DENY, host, port, f"no rule allows {join_port(host, port)}")
        for layer, rules in self._layers:
            whose = "" if layer == "request" else f"{layer} "
            match = rules.first_match(host, port)
            if match is None:
                reason = f"no {whose}rule allows {join_port(host, port)}"
                if rules.allows_some_port(host):
                    reason += "; its rules are for other ports"
                return Verdict(Decision.DENY, host, port, reason)
            index, rule = match
            decision = Decision.ALLOW if rule.allow else Decision.DENY
            verdict = Verdict(decision, host, port, f"{whose}rule egress[{index}] ({rule})")
            if not verdict.allowed:
                break
        return verdict

    def known_addresses(self, host: str) -> list[IPAddress]:
        """The addresses of a host that needs no lookup; otherwise none."""
        if literal := as_address(host):
            return [literal]
        return [ip_address(text) for text in self._pinned.get(host, ())]

    def judge_address(
        self, named: Verdict, address: IPAddress, own: Collection[IPAddress]
    ) -> Verdict:
        """Carries a name's verdict on to one of its addresses. `own` are the node's."""
        decision, reason = named.verdict, named.reason
        if named.allowed and (objection := self._objection(named, address, own)):
            decision, reason = Decision.DENY, f"{address} is {objection}"
        return Verdict(decision, named.host, named.port, reason, str(address))

    def _objection(self, named: Verdict, address: IPAddress, own: Collection[IPAddress]) -> str:
        target = unwrap(address)
        kind, words = classify(target)
        if kind is Kind.NEVER:
            return f"{words}, which no setting allows"
        if kind is not Kind.LOCAL and (address in own or target in own):
            kind, words = Kind.LOCAL, "this node's own address"
        if self._is_listener(target, named.port, local=kind is Kind.LOCAL):
            return f"the supervisor's own listener on port {named.port}, which no setting allows"
        if kind is Kind.LOCAL and str(address) not in self._pinned.get(named.host, ()):
            return f"{words}; it is reached only through a name pinned in network.hosts"
        if kind is Kind.PRIVATE and not any(target in network for network in self._private):
            return f"{words}; to allow it, add its range to network.private in the node's config"
        return ""

    def _is_listener(self, address: IPAddress, port: int, *, local: bool) -> bool:
        return any(
            port == bound_port and (address == bound or (local and bound.is_unspecified))
            for bound, bound_port in self._listeners
        )
