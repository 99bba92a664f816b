"""This module says where in a list of rules a newly allowed host goes."""

from nodeagent.model.hosts import HostPattern
from nodeagent.model.spec import Rule


def with_allowed(rules: tuple[Rule, ...], host: HostPattern) -> tuple[Rule, ...]:
    """A host that is spelt out wins over every rule. A wildcard leaves the denials in force."""
    added = Rule(allow=host)
    others = (rule for rule in rules if rule != added and not _restricts(rule, host))
    return (*others, added) if "*" in host else (added, *others)


def _restricts(rule: Rule, host: HostPattern) -> bool:
    return rule.deny == host or (rule.allow == host and rule.is_conditional)
