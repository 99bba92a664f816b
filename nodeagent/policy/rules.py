"""This module finds the rules of one layer that match a destination.

Rules with the same host pattern and the same ports form a *group*. Only three groups of each
pattern can cover a destination, and only a name's own suffixes can be its patterns. Each group
notes its first rule of every kind that matters, so no question has to go through the rules.

The indexes hold only plain text and numbers, which the garbage collector need not visit.
"""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence

from nodeagent.model.errors import InvalidInputError
from nodeagent.model.hosts import as_address, join_port, split_port
from nodeagent.model.pausing import checkpoint
from nodeagent.model.spec import Rule

WEB_PORTS = (80, 443)
NONE = sys.maxsize
"""This stands for no rule, or no port. It comes after any real one."""

_SHOWN_RULE = 300
_WEB, _EVERY_PORT = "web", "every"
_ALLOWS, _WEBSOCKET, _NAMES_PORT = 1, 2, 4


class RuleSet:
    """A rule set is one layer's ordered rules, indexed so that their number costs nothing.

    Every `host` given to it must be normalised.
    """

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self._flags = bytearray()
        self._shown: dict[int, str] = {}
        self._has_wildcards = False
        self._lowest_ports: dict[str, int] = {}
        """This is the lowest port that an allow rule covers, for every host pattern."""
        # Each of these maps a group to the index of one of its rules.
        self._first: dict[str, int] = {}
        self._last: dict[str, int] = {}
        self._first_whole: dict[str, int] = {}
        self._first_deciding: dict[str, int] = {}
        self._first_governing: dict[str, int] = {}
        self._first_with_paths: dict[str, int] = {}
        for rule in rules:
            checkpoint()
            self.add(rule)

    def __len__(self) -> int:
        return len(self._flags)

    def add(self, rule: Rule) -> int | None:
        """Appends a rule. Returns its group's number, or None if the group never gets that far."""
        index, (host, port) = len(self), split_port(rule.pattern)
        host, is_whole = str(host), not rule.is_conditional
        flags = ((_ALLOWS, rule.allow), (_WEBSOCKET, rule.websocket), (_NAMES_PORT, port))
        self._flags.append(sum(flag for flag, is_set in flags if is_set))
        self._has_wildcards |= host.startswith("*")
        lowest = (port or WEB_PORTS[0]) if rule.allow else NONE
        self._lowest_ports[host] = min(lowest, self._lowest_ports.get(host, NONE))
        group = f"{host} {port or (_WEB if rule.allow else _EVERY_PORT)}"
        if group in self._first_whole:
            return None
        self._shown[index], self._last[group] = rule.abridged(_SHOWN_RULE), index
        for firsts, is_of_the_kind in (
            (self._first_whole, is_whole),
            (self._first_deciding, is_whole or rule.allow),
            (self._first_governing, rule.governs),
            (self._first_with_paths, rule.paths),
        ):
            if is_of_the_kind:
                firsts.setdefault(group, index)
        return self._first.setdefault(group, index)

    def allows(self, index: int) -> bool:
        return index != NONE and bool(self._flags[index] & _ALLOWS)

    def takes_websockets(self, index: int) -> bool:
        return bool(self._flags[index] & _WEBSOCKET)

    def names_port(self, index: int) -> bool:
        return index != NONE and bool(self._flags[index] & _NAMES_PORT)

    def shown(self, index: int) -> str:
        return f"egress[{index}] ({self._shown[index]})"

    def patterns_of(self, host: str) -> list[str]:
        """Returns the rules' host patterns that match the host, the narrowest first."""
        fitting = _patterns_of(host) if self._has_wildcards else [host]
        return [pattern for pattern in fitting if pattern in self._lowest_ports]

    def lowest_port(self, host: str) -> int:
        """Returns the lowest port that an allow rule covers, even if an earlier rule denies it."""
        return min(map(self._lowest_ports.__getitem__, self.patterns_of(host)), default=NONE)

    def first_total_denial(self, patterns: Iterable[str]) -> int:
        """Returns the first rule that denies every port and every request to one of these."""
        return _earliest(self._first_whole, [f"{each} {_EVERY_PORT}" for each in patterns])

    def in_play(self, host: str, port: int) -> "InPlay":
        kinds = (port, _EVERY_PORT, _WEB) if port in WEB_PORTS else (port, _EVERY_PORT)
        groups = (f"{pattern} {kind}" for pattern in self.patterns_of(host) for kind in kinds)
        return InPlay(self, [group for group in groups if group in self._first])


class InPlay:
    """These are the rules that match a destination, up to the first with no methods or paths.

    A rule is given by its index, or as NONE.
    """

    def __init__(self, rules: RuleSet, groups: list[str]) -> None:
        self.rules = rules
        self._groups = groups
        self.whole = _earliest(rules._first_whole, groups)
        """This rule has no methods or paths, so it takes every request that gets to it."""

    @property
    def groups(self) -> list[int]:
        """These are the numbers of the groups. A group's number is the index of its first rule."""
        firsts = map(self.rules._first.__getitem__, self._groups)
        return [first for first in firsts if first <= self.whole]

    @property
    def is_empty(self) -> bool:
        return not self._groups

    @property
    def deciding(self) -> int:
        """This rule decides whether anything at all may go to the destination."""
        return _earliest(self.rules._first_deciding, self._groups)

    @property
    def last(self) -> int:
        if self.whole != NONE:
            return self.whole
        return max(map(self.rules._last.__getitem__, self._groups), default=NONE)

    @property
    def has_conditions(self) -> bool:
        return _earliest(self.rules._first, self._groups) < self.whole

    @property
    def has_paths(self) -> bool:
        return _earliest(self.rules._first_with_paths, self._groups) < self.whole

    @property
    def is_governed(self) -> bool:
        first = _earliest(self.rules._first_governing, self._groups)
        return first != NONE and first <= self.whole


def _earliest(firsts: dict[str, int], groups: list[str]) -> int:
    return min(map(firsts.get, groups, itertools.repeat(NONE)), default=NONE)


def refuse_shadowed(rules: Sequence[Rule]) -> None:
    """Refuses a restricting rule that has no effect, since a broader rule allows everything."""
    if not _can_override(rules):
        return
    indexed = RuleSet(rules)
    for index, rule in enumerate(rules):
        checkpoint()
        if not (rule.allow and rule.governs):
            continue
        host, named = split_port(rule.pattern)
        for port in [named] if named else WEB_PORTS:
            broad = indexed.in_play(host, port).whole
            if broad == index or not indexed.allows(broad):
                continue
            if broad < index:
                problem = f"is never reached, since {indexed.shown(broad)} matches first; "
                raise InvalidInputError(problem + "move it up", field=f"egress[{index}]")
            if not rule.websocket:
                problem = f"restricts nothing, since {indexed.shown(broad)} allows the rest; "
                fix = f'add {{deny: "{rule.pattern}"}} between them'
                raise InvalidInputError(problem + fix, field=f"egress[{index}]")


def idle_denials(rules: Sequence[Rule]) -> Iterator[str]:
    """Yields a warning for each deny rule that an earlier allow rule overrides."""
    if not _can_override(rules):
        return
    indexed = RuleSet(rules)
    for index, rule in enumerate(rules):
        checkpoint()
        if rule.deny:
            host, named = split_port(rule.deny)
            broad = indexed.in_play(host, named or 443).whole
            if broad < index and indexed.allows(broad):
                idle = f"egress[{index}] ({rule.abridged(_SHOWN_RULE)})"
                yield f"{idle} loses to {indexed.shown(broad)}; move it up"


def _can_override(rules: Sequence[Rule]) -> bool:
    return any(rule.allow and not rule.is_conditional for rule in rules)


def _patterns_of(host: str) -> Iterator[str]:
    """A pattern may be given for a host. It stands for the hosts that no narrower one matches."""
    if not host.startswith("*"):
        yield host
    if not as_address(host):
        while host := host.partition(".")[2]:
            yield f"*.{host}"


def is_listed(patterns: Iterable[str], host: str, port: int, default_port: int | None) -> bool:
    """Whether a pattern matches. One with no port means `default_port`, or any if that is None."""
    return not spellings_of(host, port, default_port).isdisjoint(patterns)


def spellings_of(host: str, port: int, default_port: int | None) -> set[str]:
    """Returns every normalised pattern that `is_listed` would find to match."""
    ports = (port, None) if default_port in (None, port) else (port,)
    return {join_port(pattern, each) for pattern in _patterns_of(host) for each in ports}
