"""This module tells whether new egress rules let anything through that the old ones did not.

A change that cannot be shown to be safe counts as widening.
"""

import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nodeagent.model.hosts import join_port, split_port
from nodeagent.model.spec import Rule
from nodeagent.policy import globs
from nodeagent.policy.rules import NONE, WEB_PORTS, InPlay, RuleSet
from nodeagent.policy.steps import Budget, OverBudgetError

_ANY_OTHER_METHOD = ""
_MAX_COMPARED = 300
"""With more globs than this for one destination, a change widens. The cost is cubic."""
_FREE_STEPS, _STEPS_PER_ENTRY = 500_000, 20
"""A comparison may take so many steps, and so many more for each rule, method and path."""
_STEPS_PER_PATTERN = 5
"""This is what it costs to judge a port of a host, for each host pattern that matches."""
_END_OF_LITERAL = re.compile(r"[*%]|[^ -~]")


class _Clause(NamedTuple):
    """A clause is what a rule says about one method and one glob."""

    allows: bool
    glob: str | None
    websocket: bool


class _Side:
    """A side is the rules from before a change, or those from after it."""

    def __init__(self, numbers: list[int], rules: list[Rule], changed: set[int]) -> None:
        """Each number stands for one of `rules`, so that equal rules are quick to recognise."""
        self.rules = RuleSet()
        self.allowed_ports: dict[str, set[int]] = defaultdict(set)
        self.first_allow: dict[str, int] = {}
        self._numbers = numbers
        self._groups: dict[int | None, list[int]] = defaultdict(list)
        self._first_changed: dict[int | None, int] = {}
        for index, number in enumerate(numbers):
            group = self.rules.add(rule := rules[number])
            self._groups[group].append(index)
            if number in changed:
                self._first_changed.setdefault(group, index)
            if rule.allow:
                host, port = split_port(rule.allow)
                self.allowed_ports[host].update([port] if port else WEB_PORTS)
                self.first_allow.setdefault(host, index)

    def has_changed(self, in_play: InPlay) -> bool:
        firsts = (self._first_changed.get(group) for group in in_play.groups)
        return any(first is not None and first <= in_play.whole for first in firsts)

    def listed(self, in_play: InPlay) -> tuple[int, ...]:
        """Returns the numbers of the rules in play, but stops once they are too many to compare."""
        indexes = heapq.merge(*(self._groups[group] for group in in_play.groups))
        reached = itertools.takewhile(in_play.whole.__ge__, indexes)
        return (*(self._numbers[each] for each in itertools.islice(reached, _MAX_COMPARED + 1)),)


def widenings(before: Sequence[Rule], after: Sequence[Rule]) -> Iterator[str]:
    """Yields a description of each way in which `after` allows more.

    Each host pattern is judged as if it were a host. It stands for all the hosts that it matches
    and no narrower pattern does. A port that a host has only from a wider pattern is reported for
    that pattern alone.
    """
    if before == after:
        return
    steps = _FREE_STEPS + _STEPS_PER_ENTRY * sum(1 + r.condition_count for r in (*before, *after))
    try:
        yield from _Comparison(before, after, Budget(steps)).widenings()
    except OverBudgetError:
        yield f"the rules may allow more; to compare them takes over the limit of {steps:,} steps"


class _Comparison:
    """A comparison looks at the destinations that a changed rule covers."""

    def __init__(self, before: Sequence[Rule], after: Sequence[Rule], budget: Budget) -> None:
        numbers: dict[Rule, int] = {}
        new, old = (
            [*dict.fromkeys(numbers.setdefault(rule, len(numbers)) for rule in rules)]
            for rules in (after, before)
        )
        self._rules, self._budget = [*numbers], budget
        changed = _changed(old, new)
        self._old, self._new = _Side(old, self._rules, changed), _Side(new, self._rules, changed)
        self._changed = RuleSet(self._rules[number] for number in changed)
        self._known: dict[tuple[tuple[int, ...], ...], bool] = {}

    def widenings(self) -> Iterator[str]:
        own_ports: dict[str, set[int | None]] = defaultdict(set)
        for rule in self._rules:
            host, port = split_port(rule.pattern)
            own_ports[host].update([port] if port or rule.deny else WEB_PORTS)
        for host, own in own_ports.items():
            if not self._changed.patterns_of(host):
                continue
            patterns = self._new.rules.patterns_of(host)
            ports = {port for port in own if port}
            if None in own:  # Its own rule covers every port, so it may differ on any of them.
                ports |= self._inherited_ports(patterns)
            for port in sorted(ports):
                self._budget.spend(_STEPS_PER_PATTERN * len(patterns))
                yield from self._widening_at(host, port)

    def _inherited_ports(self, patterns: list[str]) -> set[int]:
        rules, ports = self._new.rules, set()
        denial = rules.first_total_denial(patterns)
        for pattern in patterns:
            if self._new.first_allow.get(pattern, NONE) < denial:
                self._budget.spend(len(self._new.allowed_ports[pattern]))
                ports |= self._new.allowed_ports[pattern]
        return ports

    def _widening_at(self, host: str, port: int) -> Iterator[str]:
        old, new = self._old.rules.in_play(host, port), self._new.rules.in_play(host, port)
        has_changed = self._old.has_changed(old) or self._new.has_changed(new)
        if not (has_changed and new.rules.allows(new.deciding)):
            return
        name = join_port(host, port)
        if not old.rules.allows(old.deciding):
            yield f"{name} is allowed"
        elif not new.is_governed and old.is_governed:
            yield f"requests to {name} are no longer read"
        elif _names_port(new) and not (new.is_governed or _names_port(old)):
            yield f"{name} takes any protocol"
        elif old.has_conditions and self._passes_more(old, new):
            yield f"more requests may go to {name}"

    def _passes_more(self, old: InPlay, new: InPlay) -> bool:
        lists = was, now = self._old.listed(old), self._new.listed(new)
        self._budget.spend((len(was) + len(now)) // 4)
        if len(was) > _MAX_COMPARED or len(now) > _MAX_COMPARED:
            return True
        if was == now:
            return False
        # With no path to judge, one that is too tangled to judge is no longer refused.
        if old.has_paths and not new.has_paths:
            return True
        if lists not in self._known:
            self._known[lists] = self._has_new_clause(*([self._rules[n] for n in x] for x in lists))
        return self._known[lists]

    def _has_new_clause(self, old: list[Rule], new: list[Rule]) -> bool:
        if sum(len(rule.paths or [None]) for rule in (*old, *new)) > _MAX_COMPARED:
            return True
        for was, now in self._by_method(old, new):
            denied_first: list[str | None] = []
            for clause in now:
                if not clause.allows:
                    denied_first.append(clause.glob)
                elif not self._was_allowed(clause, denied_first, was):
                    return True
        return False

    def _by_method(self, old: list[Rule], new: list[Rule]) -> Iterator[list[list[_Clause]]]:
        """Yields the old and the new clauses, once for all methods that the same rules name."""
        naming: dict[str, list[int]] = defaultdict(list, {_ANY_OTHER_METHOD: []})
        for index, rule in enumerate((*old, *new)):
            self._budget.spend(1 + rule.condition_count)
            for method in rule.methods or ():
                naming[method].append(index)
        for indexes in dict.fromkeys(map(frozenset, naming.values())):
            clauses = [_clauses(old, 0, indexes), _clauses(new, len(old), indexes)]
            self._budget.spend(len(old) + len(new) + sum(map(len, clauses)))
            yield clauses

    def _was_allowed(
        self, clause: _Clause, denied_first: list[str | None], old: list[_Clause]
    ) -> bool:
        """Whether the old clauses allowed all that this one does, but for what is denied first."""
        if self._any_covers(denied_first, clause.glob):
            return True  # It is never reached.
        for earlier in old:
            self._budget.spend(1)
            if _are_apart(earlier.glob, clause.glob):
                continue
            if not earlier.allows:
                if not self._any_covers(denied_first, earlier.glob):
                    return False
            elif clause.websocket and not earlier.websocket:
                return False
            elif self._any_covers([earlier.glob], clause.glob):
                return True
        return False

    def _any_covers(self, wider: list[str | None], narrow: str | None) -> bool:
        for wide in wider:
            self._budget.spend(1 + (wide or "").count("*"))
            if _covers(wide, narrow):
                return True
        return False


def _changed(old: list[int], new: list[int]) -> set[int]:
    """Returns the rules that only one list has, and one of any two that have changed places."""
    common = {*old} & {*new}
    pairs = zip(*([each for each in side if each in common] for side in (old, new)), strict=True)
    return ({*old} ^ {*new}) | {was for was, now in pairs if was != now}


def _names_port(in_play: InPlay) -> bool:
    return in_play.rules.names_port(in_play.last)


def _clauses(rules: list[Rule], start: int, naming_the_method: frozenset[int]) -> list[_Clause]:
    any_upgrade = not any(rule.is_conditional for rule in rules)
    return [
        _Clause(bool(rule.allow), glob, any_upgrade or bool(rule.websocket))
        for index, rule in enumerate(rules, start)
        if not rule.methods or index in naming_the_method
        for glob in rule.paths or [None]
    ]


def _covers(wide: str | None, narrow: str | None) -> bool:
    """Whether every path that `narrow` matches is known to match `wide`."""
    if wide is None or wide == narrow or (wide == "/**" and narrow):
        return True
    if narrow is None:
        return False
    if wide.endswith("/**") and _start_of(wide) == wide[:-2]:
        return f"{narrow}/".startswith(wide[:-2])
    is_plain = _start_of(narrow) == narrow and not (narrow.endswith("/") or wide.endswith("/"))
    return (
        is_plain and narrow.startswith(_start_of(wide).rstrip("/")) and globs.matches(wide, narrow)
    )


def _are_apart(one: str | None, other: str | None) -> bool:
    """Whether no path can match both, even where case and a final slash are overlooked."""
    first, second = (_start_of(each or "").lower().rstrip("/") for each in (one, other))
    return not (first.startswith(second) or second.startswith(first))


def _start_of(glob: str) -> str:
    """Returns the glob's literal prefix, up to any wildcard, escape or unusual character."""
    return _END_OF_LITERAL.split(glob, maxsplit=1)[0]
