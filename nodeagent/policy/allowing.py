"""This module says where in a list of rules a newly allowed host goes."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from nodeagent.model.hosts import HostPattern, join_port, split_port
from nodeagent.model.pausing import checkpoint
from nodeagent.model.spec import Rule
from nodeagent.policy.rules import WEB_PORTS


def with_allowed(rules: tuple[Rule, ...], host: HostPattern) -> tuple[Rule, ...]:
    """It wins over a denial of all of the host. One of a part, such as a path, stays in force."""
    added = Rule(allow=host)
    place = next((at for at, rule in enumerate(rules) if _closes(rule, added)), len(rules))
    if added in rules[:place]:
        return rules
    # The denial at that place made these idle, and they must not lose to the new rule.
    parts = [
        replace(rule, deny=host) if _covers(rule, added) and not _covers(added, rule) else rule
        for rule in rules[place:]
        if _denies_part(rule, added)
    ]
    gone = {added, Rule(deny=host), *parts}
    after = [rule for rule in rules[place:] if rule not in gone]
    return (*_still_needed([*rules[:place], *parts], added), added, *_unshadowed(after, added))


def _still_needed(before: Sequence[Rule], added: Rule) -> Iterator[Rule]:
    """A rule that allows some requests stays only as the exception to a denial of its host."""
    denials: list[Rule] = []
    kept: list[Rule] = []
    for rule in reversed(before):
        checkpoint()
        if rule.deny:
            denials.append(rule)
        is_partial = rule.allow and rule.is_conditional and not rule.websocket
        if is_partial and _covers(added, rule) and not any(_closes(e, rule) for e in denials):
            kept += _on_other_ports(rule, added)
        else:
            kept.append(rule)
    return reversed(kept)


def _unshadowed(after: Sequence[Rule], added: Rule) -> Iterator[Rule]:
    for rule in after:
        if rule.allow and rule.governs and _covers(added, rule):
            yield from _on_other_ports(rule, added)
        else:
            yield rule


def _on_other_ports(rule: Rule, added: Rule) -> list[Rule]:
    """Returns what is left of an allow rule without the ports that the new one takes over."""
    if not _shares_port(rule, added):
        return [rule]
    name, ports = split_port(rule.pattern)[0], _ports(rule) - _ports(added)
    return [replace(rule, allow=HostPattern(join_port(name, port))) for port in ports]


def _closes(rule: Rule, allowing: Rule) -> bool:
    """Says whether it denies every request that the other allows, on some port."""
    is_whole = bool(rule.deny) and not rule.is_conditional
    return is_whole and _covers(rule, allowing) and _shares_port(rule, allowing)


def _denies_part(rule: Rule, allowing: Rule) -> bool:
    overlaps = rule.deny and (_covers(rule, allowing) or _covers(allowing, rule))
    return bool(overlaps) and _shares_port(rule, allowing) and not _closes(rule, allowing)


def _covers(wide: Rule, narrow: Rule) -> bool:
    """Says whether the first matches every name that the second does."""
    outer, inner = split_port(wide.pattern)[0], split_port(narrow.pattern)[0]
    return outer == inner or (outer.startswith("*.") and inner.endswith(outer[1:]))


def _shares_port(rule: Rule, allowing: Rule) -> bool:
    """A denial that names no port is for all of them."""
    is_for_all = bool(rule.deny) and split_port(rule.pattern)[1] is None
    return is_for_all or not _ports(rule).isdisjoint(_ports(allowing))


def _ports(rule: Rule) -> set[int]:
    port = split_port(rule.pattern)[1]
    return {port} if port else {*WEB_PORTS}
