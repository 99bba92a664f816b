"""This module judges destinations, for the resolver, the proxy and `policy check` alike."""

import functools
import itertools
from collections.abc import Collection, Sequence
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from msgspec.structs import replace

from nodeagent.ipc.proxy import NetworkFacts
from nodeagent.model.hosts import IPAddress, as_address, join_port, split_port
from nodeagent.model.plan import EgressLayer
from nodeagent.model.status import Cause, Decision, Verdict
from nodeagent.policy import paths
from nodeagent.policy.addresses import Kind, classify, unwrap
from nodeagent.policy.rules import Match, RuleSet, is_listed, matches_request

_NODE, _REQUEST = "node", "request"
_SHOWN_PATH = 200
_REMEMBERED = 64


class Request(NamedTuple):
    """This holds the parts of an HTTP request that rules can match."""

    methods: tuple[str, ...]
    """The request's own method comes first, then any that an override header names."""
    path: str
    """The path is as it was sent, without the query."""
    websocket: bool = False


class EgressPolicy:
    """A policy judges a name, then each request and address. Only an allowed name is looked up.

    Every `host` given to it must be normalised. Every layer of rules must allow, and with no layer
    nothing is allowed.
    """

    def __init__(self, layers: Sequence[EgressLayer], network: NetworkFacts) -> None:
        layers = layers or [EgressLayer(_REQUEST, ())]
        self._layers = {layer.name: RuleSet(layer.rules) for layer in layers}
        self._network = network
        self._private = [ip_network(text) for text in network.private]
        self._node_addresses = {*map(ip_address, network.node_addresses)}
        self._listeners = [(ip_address(host), port) for host, port in network.listeners]
        # A policy never changes, and a connection asks each of these several times.
        remembered = functools.lru_cache(_REMEMBERED)
        self.judge_lookup = remembered(self._judge_lookup)
        self.judge_name = remembered(self._judge_name)
        self.is_governed = remembered(self._is_governed)
        self.names_port = remembered(self._names_port)
        self.known_addresses = remembered(self._known_addresses)
        self._has_conditions = remembered(self._any_has_conditions)

    def _judge_lookup(self, host: str) -> Verdict:
        """Judges a DNS query. A name exists inside the sandbox if any port of it is allowed."""
        ports = {port for rules in self._layers.values() for port in rules.allowed_ports(host)}
        verdicts = [self._judge_name(host, port, shown=host) for port in sorted(ports or {443})]
        return replace(max(verdicts, key=lambda each: each.allowed), port=0)

    def _judge_name(self, host: str, port: int, shown: str = "") -> Verdict:
        """Judges whether anything at all may go there. `shown` replaces HOST:PORT in a reason."""
        for layer, rules in self._layers.items():
            in_play = rules.in_play(host, port)
            deciding = (match for match in in_play if match[1].allow or not match[1].is_conditional)
            what = shown or join_port(host, port)
            if not in_play and rules.allowed_ports(host):
                what += "; its rules are for other ports"
            if not (verdict := _verdict(layer, next(deciding, None), host, port, what)).allowed:
                break
        return verdict

    def judge_request(self, host: str, port: int, request: Request) -> Verdict:
        verdict = self.judge_name(host, port)
        if not (verdict.allowed and self._has_conditions(host, port)):
            return verdict
        for layer, rules in self._layers.items():
            verdict = _judge_request(layer, rules.in_play(host, port), host, port, request)
            if not verdict.allowed:
                break
        return verdict

    def _is_governed(self, host: str, port: int) -> bool:
        """Whether a rule needs the requests to be read."""
        layers = self._layers.values()
        return any(rule.governs for rules in layers for _, rule in rules.in_play(host, port))

    def _any_has_conditions(self, host: str, port: int) -> bool:
        layers = self._layers.values()
        return any(rule.is_conditional for rules in layers for _, rule in rules.in_play(host, port))

    def _names_port(self, host: str, port: int) -> bool:
        """Whether every layer's rule spells the port out, which opens it to any protocol."""
        last_rules = (rules.in_play(host, port)[-1:] for rules in self._layers.values())
        return all(last and split_port(last[0][1].pattern)[1] for last in last_rules)

    def uses_upstream(self, host: str, port: int) -> bool:
        return self._network.has_upstream and not is_listed(self._network.direct, host, port, None)

    def _known_addresses(self, host: str) -> list[IPAddress]:
        """Returns the addresses of a literal or a pinned name. Other hosts need a lookup."""
        if literal := as_address(host):
            return [literal]
        return [ip_address(text) for text in self._network.pinned.get(host, ())]

    def is_resolved_upstream(self, host: str, port: int) -> bool:
        by_upstream = self._network.upstream_resolves and self.uses_upstream(host, port)
        return by_upstream and not self.known_addresses(host)

    def judge_address(
        self, named: Verdict, address: IPAddress | None, own: Collection[IPAddress]
    ) -> Verdict:
        """Extends a name's verdict to one of its addresses. `own` are the node's addresses."""
        judged = replace(named, address=str(address or ""))
        if not named.allowed:
            return judged
        if self.is_resolved_upstream(named.host, named.port):
            return replace(
                judged, reason=f"{named.reason}; address unchecked", address_unchecked=True
            )
        if address and (problem := self._why_unreachable(named, address, own)):
            reason = f"{address} is {problem}"
            return replace(judged, verdict=Decision.DENY, reason=reason, cause=Cause.ADDRESS)
        return judged

    def _why_unreachable(
        self, named: Verdict, address: IPAddress, own: Collection[IPAddress]
    ) -> str:
        target = unwrap(address)
        kind, words = classify(target)
        if kind is Kind.NEVER:
            return f"{words}, which no setting allows"
        if kind is not Kind.LOCAL and {address, target} & {*own, *self._node_addresses}:
            kind, words = Kind.LOCAL, "this node's own address"
        if self._is_listener(target, named.port, local=kind is Kind.LOCAL):
            return f"the supervisor's own listener on port {named.port}, which no setting allows"
        if kind is Kind.LOCAL and str(address) not in self._network.pinned.get(named.host, ()):
            return f"{words}; it is reached only through a name pinned in network.hosts"
        if kind is Kind.PRIVATE and not any(target in network for network in self._private):
            return f"{words}; to allow it, add its range to network.private in the node's config"
        return ""

    def _is_listener(self, address: IPAddress, port: int, *, local: bool) -> bool:
        return any(
            port == bound_port and (address == bound or (local and bound.is_unspecified))
            for bound, bound_port in self._listeners
        )


def _judge_request(
    layer: str, in_play: list[Match], host: str, port: int, request: Request
) -> Verdict:
    if not any(rule.is_conditional for _, rule in in_play):
        return _verdict(layer, in_play[0], host, port, "")
    try:
        by_path = any(rule.paths for _, rule in in_play)
        readings = sorted(paths.readings(request.path)) if by_path else [request.path]
    except ValueError as error:
        return Verdict.denial(host, port, f"the request cannot be judged: {error}")
    for method, path in itertools.product(request.methods, readings):
        match = next((each for each in in_play if matches_request(each[1], method, path)), None)
        shown = path if len(path) <= _SHOWN_PATH else path[:_SHOWN_PATH] + "..."
        verdict = _verdict(layer, match, host, port, f"{method} {shown} on {join_port(host, port)}")
        if match and verdict.allowed and request.websocket and not match[1].websocket:
            reason = f"a WebSocket would escape the methods and paths; {verdict.reason} "
            cause = Cause.OUTER_LAYER if layer == _NODE else Cause.WEBSOCKET
            verdict = Verdict.denial(host, port, reason + "needs `websocket: true`", cause)
        if not verdict.allowed:
            return replace(verdict, method=method, path=shown)
    return verdict


def _verdict(layer: str, match: Match | None, host: str, port: int, what: str) -> Verdict:
    whose = "" if layer == _REQUEST else f"{layer} "
    if match is None:
        reason, cause = f"no {whose}rule allows {what}", Cause.NO_RULE
    else:
        reason, cause = f"{whose}rule egress[{match[0]}] ({str(match[1])[:300]})", Cause.DENY_RULE
        if match[1].allow:
            return Verdict(Decision.ALLOW, host, port, reason)
    return Verdict.denial(host, port, reason, Cause.OUTER_LAYER if layer == _NODE else cause)
