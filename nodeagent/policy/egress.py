"""This module judges destinations, for the resolver, the proxy and `policy check` alike."""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from msgspec.structs import replace

from nodeagent.ipc.proxy import NetworkFacts
from nodeagent.model.hosts import IPAddress, as_address, join_port
from nodeagent.model.plan import EgressLayer
from nodeagent.model.status import Cause, Decision, Verdict
from nodeagent.policy import paths
from nodeagent.policy.addresses import Kind, classify, unwrap
from nodeagent.policy.layers import NODE, REQUEST, CompiledRules, compiled
from nodeagent.policy.own_address import own_addresses_of
from nodeagent.policy.rules import NONE, InPlay, RuleSet, is_listed
from nodeagent.policy.steps import Budget, OverBudgetError, Steps, finish

MAX_MATCHING_STEPS = 250_000
"""This is for one request in one layer. A step is about one byte of a glob that had to be tried."""
_SHOWN_PATH = 200
_REMEMBERED = 64


class Request(NamedTuple):
    """This holds the parts of an HTTP request that rules can match."""

    methods: tuple[str, ...]
    """The request's own method comes first, then any that an override header names."""
    path: str
    """The path is as it was sent, without the query."""
    websocket: bool = False


class _Destination(NamedTuple):
    """This is all that the rules say about a host and a port."""

    verdict: Verdict
    is_governed: bool
    names_port: bool
    in_play: dict[str, InPlay]
    has_conditions: bool


Layers = Mapping[str, CompiledRules]


class EgressPolicy:
    """A policy judges a name, then each request and address. Only an allowed name is looked up.

    Every `host` given to it must be normalised. Every layer of rules must allow, and with no layer
    nothing is allowed.
    """

    def __init__(self, layers: Sequence[EgressLayer] | Layers, network: NetworkFacts) -> None:
        if not isinstance(layers, Mapping):
            layers = {layer.name: compiled(layer) for layer in layers}
        self._layers = layers = layers or {REQUEST: CompiledRules()}
        self._network = network
        self._private = [ip_network(text) for text in network.private]
        self._node_addresses = {*map(ip_address, network.node_addresses)}
        self._listeners = [(ip_address(host), port) for host, port in network.listeners]
        # A policy never changes, and a connection asks each of these several times. None refers
        # back to the policy, so its rules are freed as soon as it is dropped.
        remembered = functools.lru_cache(_REMEMBERED)
        self.judge_lookup = remembered(functools.partial(_judge_lookup, layers))
        self.known_addresses = remembered(functools.partial(_known_addresses, network))
        self._destination = remembered(functools.partial(_destination, layers, network))
        self._address_verdicts: dict[object, Verdict] = {}

    def addresses_inside(self, host: str) -> tuple[IPAddress, ...]:
        """Returns the sandbox's own addresses that a host means, or none if it means another."""
        return _addresses_inside(self._network, host)

    def judge_name(self, host: str, port: int) -> Verdict:
        """Judges whether anything at all may go there."""
        return self._destination(host, port).verdict

    def judge_request(self, host: str, port: int, request: Request) -> Verdict:
        return finish(self.judging_request(host, port, request))

    def judging_request(self, host: str, port: int, request: Request) -> Steps[Verdict]:
        destination = self._destination(host, port)
        verdict, readings = destination.verdict, None
        if not (verdict.allowed and destination.has_conditions):
            return verdict
        for layer, in_play in destination.in_play.items():
            if not in_play.has_conditions:
                verdict = _verdict(layer, in_play.rules, in_play.whole, host, port, "")
                continue
            try:
                if by_path := in_play.has_paths:
                    readings = readings or sorted((yield from paths.readings(request.path)))
            except ValueError as error:
                return Verdict.denial(host, port, f"the request cannot be judged: {error}")
            judged = readings if by_path and readings else [request.path]
            try:
                verdict = yield from self._judging(layer, in_play, host, port, request, judged)
            except OverBudgetError:
                problem = f"to match its path takes over the limit of {MAX_MATCHING_STEPS:,} steps"
                return Verdict.denial(host, port, f"the request cannot be judged: {problem}")
            if not verdict.allowed:
                break
        return verdict

    def _judging(
        self, layer: str, in_play: InPlay, host: str, port: int, request: Request, ways: list[str]
    ) -> Steps[Verdict]:
        """Judges each of the request's methods with each way of reading its path, in one layer."""
        conditions, rules = self._layers[layer].conditions, in_play.rules
        budget, keys = Budget(MAX_MATCHING_STEPS), {}
        for method, path in itertools.product(request.methods, ways):
            if path not in keys:
                keys[path] = yield from conditions.matching(in_play.groups, path, budget)
            rule = yield from conditions.first_rule(keys[path], method, budget)
            rule = min(rule, in_play.whole)
            shown = path if len(path) <= _SHOWN_PATH else path[:_SHOWN_PATH] + "..."
            what = f"{method} {shown} on {join_port(host, port)}"
            verdict = _verdict(layer, rules, rule, host, port, what)
            if verdict.allowed and request.websocket and not rules.takes_websockets(rule):
                reason = f"a WebSocket would escape the methods and paths; {verdict.reason} "
                cause = Cause.OUTER_LAYER if layer == NODE else Cause.WEBSOCKET
                verdict = Verdict.denial(host, port, reason + "needs `websocket: true`", cause)
            if not verdict.allowed:
                return replace(verdict, method=method, path=shown)
        return verdict

    def has_conditions(self, host: str, port: int) -> bool:
        """Whether a request's verdict can differ from that of its destination."""
        return self._destination(host, port).has_conditions

    def is_governed(self, host: str, port: int) -> bool:
        """Whether a rule needs the requests to be read."""
        return self._destination(host, port).is_governed

    def names_port(self, host: str, port: int) -> bool:
        """Whether every layer's rule spells the port out, which opens it to any protocol."""
        return self._destination(host, port).names_port

    def uses_upstream(self, host: str, port: int) -> bool:
        return self._network.has_upstream and not is_listed(self._network.direct, host, port, None)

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

    def recall_address(
        self, named: Verdict, address: IPAddress, own: frozenset[IPAddress]
    ) -> Verdict:
        """Does as `judge_address` does, and remembers the latest answers."""
        if not (verdict := self._address_verdicts.get(key := (named, address, own))):
            if len(self._address_verdicts) == _REMEMBERED:
                self._address_verdicts.clear()
            verdict = self._address_verdicts[key] = self.judge_address(named, address, own)
        return verdict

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


def _known_addresses(network: NetworkFacts, host: str) -> list[IPAddress]:
    """Returns the addresses of a literal or a pinned name. Other hosts need a lookup."""
    if literal := as_address(host):
        return [literal]
    return [ip_address(text) for text in network.pinned.get(host, ())]


def _addresses_inside(network: NetworkFacts, host: str) -> tuple[IPAddress, ...]:
    return () if host in network.pinned else own_addresses_of(host)


def _destination(layers: Layers, network: NetworkFacts, host: str, port: int) -> _Destination:
    if _addresses_inside(network, host):
        reason = (
            f"{host} is the sandbox itself, which needs no rule; "
            "for a server on the node, pin another name in network.hosts"
        )
        return _Destination(
            Verdict.denial(host, port, reason, Cause.ADDRESS), False, False, {}, False
        )
    in_play = _in_play(layers, host, port)
    return _Destination(
        _judge_name(in_play, host, port, join_port(host, port)),
        any(each.is_governed for each in in_play.values()),
        all(each.rules.names_port(each.last) for each in in_play.values()),
        in_play,
        any(each.has_conditions for each in in_play.values()),
    )


def _in_play(layers: Layers, host: str, port: int) -> dict[str, InPlay]:
    return {layer: each.destinations.in_play(host, port) for layer, each in layers.items()}


def _judge_lookup(layers: Layers, host: str) -> Verdict:
    """Judges a DNS query. A name exists inside the sandbox if any port of it is allowed."""
    if allowed := functools.reduce(int.__and__, (x.ports.allowed(host) for x in layers.values())):
        port = (allowed & -allowed).bit_length() - 1
    elif (port := min(each.destinations.lowest_port(host) for each in layers.values())) == NONE:
        port = 443
    return replace(_judge_name(_in_play(layers, host, port), host, port, host), port=0)


def _judge_name(layers: dict[str, InPlay], host: str, port: int, shown: str) -> Verdict:
    for layer, in_play in layers.items():
        what, rules = shown, in_play.rules
        if in_play.is_empty and rules.lowest_port(host) != NONE:
            what += "; its rules are for other ports"
        if not (verdict := _verdict(layer, rules, in_play.deciding, host, port, what)).allowed:
            break
    return verdict


def _verdict(layer: str, rules: RuleSet, index: int, host: str, port: int, what: str) -> Verdict:
    whose = "" if layer == REQUEST else f"{layer} "
    if index == NONE:
        reason, cause = f"no {whose}rule allows {what}", Cause.NO_RULE
    else:
        reason, cause = f"{whose}rule {rules.shown(index)}", Cause.DENY_RULE
        if rules.allows(index):
            return Verdict(Decision.ALLOW, host, port, reason)
    return Verdict.denial(host, port, reason, Cause.OUTER_LAYER if layer == NODE else cause)
