"""This module tells whether new egress rules let anything through that the old ones did not.

A change that cannot be shown to be safe counts as widening.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nodeagent.ipc.proxy import NetworkFacts
from nodeagent.model.hosts import join_port, split_port
from nodeagent.model.plan import EgressLayer
from nodeagent.model.spec import Rule
from nodeagent.policy import paths
from nodeagent.policy.egress import EgressPolicy
from nodeagent.policy.rules import RuleSet

_ANY_OTHER_METHOD = ""
_MAX_COMPARED = 300
"""With more globs than this for one destination, a change widens. The cost is cubic."""


class _Clause(NamedTuple):
    """A clause is what a rule says about one method and one glob."""

    allows: bool
    glob: str | None
    websocket: bool


def widenings(before: Sequence[Rule], after: Sequence[Rule]) -> Iterator[str]:
    """Yields a description of each way in which `after` allows more.

    Each host pattern is judged as if it were a host. It stands for all the hosts that it matches
    and no narrower pattern does.
    """
    if before == after:
        return
    old, new = (
        EgressPolicy([EgressLayer("", (*rules,))], NetworkFacts()) for rules in (before, after)
    )
    old_rules, new_rules = RuleSet(before), RuleSet(after)
    for host in dict.fromkeys(split_port(rule.pattern)[0] for rule in (*after, *before)):
        for port in sorted(new_rules.allowed_ports(host)):
            place, name = (host, port), join_port(host, port)
            if not new.judge_name(*place).allowed:
                continue
            if not old.judge_name(*place).allowed:
                yield f"{name} is allowed"
            elif not new.is_governed(*place) and old.is_governed(*place):
                yield f"requests to {name} are no longer read"
            elif new.names_port(*place) and not (new.is_governed(*place) or old.names_port(*place)):
                yield f"{name} takes any protocol"
            elif _passes_more(
                *([r for _, r in each.in_play(*place)] for each in (old_rules, new_rules))
            ):
                yield f"more requests may go to {name}"


def _passes_more(old: list[Rule], new: list[Rule]) -> bool:
    if old == new or not any(rule.is_conditional for rule in old):
        return False
    # With no path to judge, one that is too tangled to judge is no longer refused.
    if any(rule.paths for rule in old) and not any(rule.paths for rule in new):
        return True
    if sum(len(rule.paths or [None]) for rule in (*old, *new)) > _MAX_COMPARED:
        return True
    for method in {_ANY_OTHER_METHOD}.union(*(rule.methods or () for rule in (*old, *new))):
        was, now = _clauses(old, method), _clauses(new, method)
        for index, clause in enumerate(now):
            denied_first = [each.glob for each in now[:index] if not each.allows]
            if clause.allows and not _was_allowed(clause, denied_first, was):
                return True
    return False


def _clauses(rules: list[Rule], method: str) -> list[_Clause]:
    any_upgrade = not any(rule.is_conditional for rule in rules)
    return [
        _Clause(bool(rule.allow), glob, any_upgrade or bool(rule.websocket))
        for rule in rules
        if not rule.methods or method in rule.methods
        for glob in rule.paths or [None]
    ]


def _was_allowed(clause: _Clause, denied_first: list[str | None], old: list[_Clause]) -> bool:
    """Whether the old clauses allowed all that this one does, apart from what is denied first."""
    if any(_covers(denial, clause.glob) for denial in denied_first):
        return True  # It is never reached.
    for earlier in old:
        if _are_apart(earlier.glob, clause.glob):
            continue
        if not earlier.allows:
            if not any(_covers(denial, earlier.glob) for denial in denied_first):
                return False
        elif clause.websocket and not earlier.websocket:
            return False
        elif _covers(earlier.glob, clause.glob):
            return True
    return False


def _covers(wide: str | None, narrow: str | None) -> bool:
    """Whether every path that `narrow` matches is known to match `wide`."""
    if wide is None or wide == narrow or (wide == "/**" and narrow):
        return True
    if narrow is None:
        return False
    if wide.endswith("/**") and _start_of(wide) == wide[:-2]:
        return f"{narrow}/".startswith(wide[:-2])
    is_plain = _start_of(narrow) == narrow and not (narrow.endswith("/") or wide.endswith("/"))
    return is_plain and paths.matches(wide, narrow)


def _are_apart(one: str | None, other: str | None) -> bool:
    """Whether no path can match both, even where case and a final slash are overlooked."""
    first, second = (_start_of(each or "").lower().rstrip("/") for each in (one, other))
    return not (first.startswith(second) or second.startswith(first))


def _start_of(glob: str) -> str:
    """Returns the glob's literal prefix, up to any wildcard, escape or unusual character."""
    return re.split(r"[*%]|[^ -~]", glob, maxsplit=1)[0]
