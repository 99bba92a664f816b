"""This module finds the first rule of a layer whose methods and paths match a request."""

import array
from collections.abc import Iterable

from nodeagent.model.spec import Rule
from nodeagent.policy import globs
from nodeagent.policy.rules import NONE
from nodeagent.policy.steps import Budget, Steps

_ANY_METHOD = ""
_FEW = 8
"""A rule with more methods than this, and more paths too, is not filed under each pair of them."""
_ANY_PATH, _STRICT, _LOOSE = b"*", b"=", b"~"


class ConditionIndex:
    """The index files each rule under its globs, so a path leads straight to those that match it.

    A key is a group's number, a byte for the way of matching, and a compiled glob. Most keys
    belong to one rule. The later rules of a shared key are filed by their methods as well.
    """

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}
        """This numbers the keys."""
        self._first_rules = array.array("l")
        self._later_rules: dict[str, int] = {}
        """This maps "NUMBER METHOD" to the first of the key's later rules that has the method."""
        self._unfiled: dict[int, list[int]] = {}
        self._methods: dict[str, None] = {}
        """This holds "RULE METHOD" for each method of each rule."""
        self._labels: dict[bytes, None] = {}
        self._unsorted: list[bytes] = []
        self._wildcards: tuple[bytes, ...] = ()

    def add(self, index: int, group: int, rule: Rule) -> Steps[None]:
        """Rules must be added in their order, and `seal` must follow the last."""
        methods = rule.methods or (_ANY_METHOD,)
        for method in methods:
            self._methods[f"{index} {method}"] = None
            yield
        if not rule.paths:
            yield from self._file(_label(group, _ANY_PATH), index, methods)
            return
        label = _label(group, _LOOSE if rule.deny else _STRICT)
        self._labels[label] = None
        is_small = min(len(methods), len(rule.paths)) <= _FEW
        for glob in rule.paths:
            for form in globs.compiled(glob, loosely=bool(rule.deny)):
                if (key := label + form) not in self._numbers and globs.has_wildcard(form):
                    self._unsorted.append(key)
                yield from self._file(key, index, methods if is_small else None)

    def seal(self) -> Steps[None]:
        self._wildcards = yield from globs.in_order(self._unsorted)
        self._unsorted = []

    def _file(self, key: bytes, index: int, methods: Iterable[str] | None) -> Steps[None]:
        yield
        number = self._numbers.setdefault(key, len(self._first_rules))
        if number == len(self._first_rules):
            self._first_rules.append(index)
        elif methods is None:
            self._unfiled.setdefault(number, []).append(index)
        else:
            for method in methods:
                self._later_rules.setdefault(f"{number} {method}", index)
                yield

    def matching(self, groups: list[int], path: str, budget: Budget) -> Steps[list[int]]:
        """Returns the numbers of the keys, in these groups, that match the path."""
        keys = [_label(group, _ANY_PATH) for group in groups]
        for way in (_STRICT, _LOOSE):
            subject = None
            for group in groups:
                if (label := _label(group, way)) in self._labels:
                    subject = subject or globs.Subject(path, loosely=way == _LOOSE)
                    keys.append(label + subject.text)
                    budget.spend(1)
                    keys += yield from globs.search(self._wildcards, label, subject, budget)
                    yield
        return [number for number in map(self._numbers.get, keys) if number is not None]

    def first_rule(self, numbers: list[int], method: str, budget: Budget) -> Steps[int]:
        """Returns the first rule under those keys that matches the method, or NONE."""
        best = NONE
        for number in numbers:
            for each in (method, _ANY_METHOD):
                best = min(best, self._later_rules.get(f"{number} {each}", NONE))
            for rules in ([self._first_rules[number]], self._unfiled.get(number, ())):
                for index in rules:
                    if index >= best:
                        break
                    if self._has_method(index, method):
                        best = index
                    budget.spend(1)
                    yield
            yield
        return best

    def _has_method(self, index: int, method: str) -> bool:
        return f"{index} {method}" in self._methods or f"{index} {_ANY_METHOD}" in self._methods


def _label(group: int, way: bytes) -> bytes:
    return group.to_bytes(4) + way
