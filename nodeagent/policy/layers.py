"""This module compiles a layer of rules, and keeps what many sandboxes have in common."""

import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import msgspec

from nodeagent.model.hosts import as_address, split_port
from nodeagent.model.plan import EgressLayer
from nodeagent.model.spec import Rule
from nodeagent.policy.conditions import ConditionIndex
from nodeagent.policy.ports import PortIndex
from nodeagent.policy.rules import RuleSet
from nodeagent.policy.steps import Steps, finish

T = TypeVar("T")

NODE, REQUEST = "node", "request"
_KEPT_LAYERS, _KEPT_ENTRIES = 64, 500_000
_SMALL = 64


class CompiledRules:
    """These are one layer's rules, in the form that answers questions. They never change."""

    def __init__(self) -> None:
        self.destinations = RuleSet()
        self.conditions = ConditionIndex()
        self.ports = PortIndex(self.destinations)
        self.names: tuple[str, ...] = ()
        """These are the host names that allow rules spell out, in order."""
        self.entries = 0
        """This counts the rules, methods and paths."""


def compiling(rules: Iterable[Rule]) -> Steps[CompiledRules]:
    compiled, with_ports, names = CompiledRules(), [], []
    for index, rule in enumerate(rules):
        group = compiled.destinations.add(rule)
        if group is not None and rule.is_conditional:
            yield from compiled.conditions.add(index, group, rule)
        host, port = split_port(rule.pattern)
        if port:
            with_ports.append((index, str(host), port))
        if rule.allow and "*" not in host and not as_address(host):
            names.append(str(host))
        compiled.entries += 1 + rule.condition_count
        yield
    compiled.names = tuple(names)
    yield from compiled.conditions.seal()
    yield from compiled.ports.fill(with_ports)
    return compiled


class LayerCache(Generic[T]):
    """The cache keeps what a function makes of the node's and the agents' most recent layers.

    It knows a layer by the identity of its rules, since to compare them would take as long as to
    go through them. A request's layer is never kept. Any thread may use the cache.
    """

    def __init__(self, make: Callable[[tuple[Rule, ...]], T]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self._kept: dict[int, tuple[tuple[Rule, ...], T, int]] = {}
        """An entry holds on to the rules, so that their id stays theirs. The oldest is first."""

    def __call__(self, layer: EgressLayer) -> T:
        rules = layer.rules
        if layer.name == REQUEST:
            return self._make(rules)
        with self._lock:
            if kept := self._kept.pop(id(rules), None):
                self._kept[id(rules)] = kept
                return kept[1]
        made, entries = self._make(rules), sum(1 + rule.condition_count for rule in rules)
        with self._lock:
            self._kept[id(rules)] = rules, made, entries
            while is_too_much([size for _, _, size in self._kept.values()]):
                del self._kept[next(iter(self._kept))]
        return made


def is_too_much(entries: list[int]) -> bool:
    """Whether a cache of layers with so many entries each must drop one."""
    return len(entries) > _KEPT_LAYERS or (len(entries) > 1 and sum(entries) > _KEPT_ENTRIES)


compiled = LayerCache(lambda rules: finish(compiling(rules)))
_encoded = LayerCache(lambda rules: msgspec.Raw(msgspec.msgpack.encode(rules, enc_hook=str)))


def encoded(layers: Iterable[EgressLayer]) -> tuple[EgressLayer, ...]:
    """Returns layers that serve only to be sent to the proxy, and cost no more than a copy then."""
    return tuple(msgspec.structs.replace(layer, rules=_encoded(layer)) for layer in layers)


def is_large(layers: Iterable[EgressLayer]) -> bool:
    """Whether to compile or encode these may take too long for an event loop that others share."""
    return any(
        len(layer.rules) > _SMALL or sum(rule.condition_count for rule in layer.rules) > _SMALL
        for layer in layers
    )
