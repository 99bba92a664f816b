"""This module finds all the ports of a host that one layer allows, for a DNS query's verdict.

A set of ports is an integer, in which bit N stands for port N.
"""

import bisect
from collections.abc import Iterable

from nodeagent.policy.rules import WEB_PORTS, RuleSet
from nodeagent.policy.steps import Steps

_PORT_BITS = 16
_STRIDE = 64


class PortIndex:
    """The index holds, for each host pattern, the ports that its own rules open and close.

    A rule counts only if it decides for its own pattern, which means that it comes before the rules
    of all wider patterns. So where two patterns name a port, the narrower one wins.
    """

    def __init__(self, rules: RuleSet) -> None:
        self._rules = rules
        self._opened = _PortLists()
        self._closed = _PortLists()

    def fill(self, named: Iterable[tuple[int, str, int]]) -> Steps[None]:
        """Takes the index, host pattern and port of each rule that names a port, in order."""
        opened: dict[str, list[int]] = {}
        closed: dict[str, list[int]] = {}
        for index, pattern, port in named:
            if port not in WEB_PORTS and self._rules.in_play(pattern, port).deciding == index:
                lists = opened if self._rules.allows(index) else closed
                lists.setdefault(pattern, []).append(index << _PORT_BITS | port)
            yield
        yield from self._opened.fill(opened)
        yield from self._closed.fill(closed)

    def allowed(self, host: str) -> int:
        rules, ports = self._rules, 0
        patterns = rules.patterns_of(host)
        denial = rules.first_total_denial(patterns)
        for pattern in reversed(patterns):
            ports &= ~self._closed.before(pattern, denial)
            ports |= self._opened.before(pattern, denial)
        web = (port for port in WEB_PORTS if rules.allows(rules.in_play(host, port).deciding))
        return ports | sum(1 << port for port in web)


class _PortLists:
    """This keeps each pattern's ports in the order of their rules, with ready sets at intervals."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[int, ...]] = {}
        """An entry is a rule's index, followed by its port in the low bits."""
        self._sets: dict[str, tuple[int, ...]] = {}

    def fill(self, lists: dict[str, list[int]]) -> Steps[None]:
        while lists:
            pattern, entries = lists.popitem()
            sets = [0]
            for end in range(_STRIDE, len(entries) + 1, _STRIDE):
                sets.append(sets[-1] | _set_of(entries[end - _STRIDE : end]))
                yield
            self._entries[pattern], self._sets[pattern] = tuple(entries), tuple(sets)
            yield

    def before(self, pattern: str, index: int) -> int:
        """Returns the ports of the pattern's rules that come before the rule with this index."""
        if not (entries := self._entries.get(pattern)):
            return 0
        count = bisect.bisect_left(entries, index << _PORT_BITS)
        strides = count // _STRIDE
        return self._sets[pattern][strides] | _set_of(entries[strides * _STRIDE : count])


def _set_of(entries: Iterable[int]) -> int:
    bits = bytearray(2**_PORT_BITS // 8)
    for entry in entries:
        byte, bit = divmod(entry % 2**_PORT_BITS, 8)
        bits[byte] |= 1 << bit
    return int.from_bytes(bits, "little")
