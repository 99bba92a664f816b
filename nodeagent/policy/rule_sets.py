"""This module puts the rules of the config's `rule_sets` where a list of rules says `use`."""

import threading
from collections.abc import Mapping
from types import MappingProxyType

from nodeagent.model.errors import InvalidInputError, quoted
from nodeagent.model.names import Name
from nodeagent.model.pausing import checkpoint
from nodeagent.model.spec import MAX_RULES, Rule

Rules = tuple[Rule, ...]
RuleSets = Mapping[Name, Rules]

NO_SETS: RuleSets = MappingProxyType({})
_REMEMBERED = 64

_lock = threading.Lock()
_recent: dict[tuple[int, int], tuple[Rules, RuleSets, Rules]] = {}
"""An entry holds on to the rules and the sets, so that their ids stay theirs."""


def expanded(rules: Rules, sets: RuleSets) -> Rules:
    """Returns the same object if no rule has `use`."""
    if not any(rule.use for rule in rules):
        return rules
    result: list[Rule] = []
    for index, rule in enumerate(rules):
        checkpoint()
        if rule.use and rule.use not in sets:
            known = f"choose from {', '.join(sets)}" if sets else "add it to `rule_sets`"
            problem = f"the node's config has no rule set {quoted(rule.use)}; {known}"
            raise InvalidInputError(problem, field=f"egress[{index}]")
        result += sets[rule.use] if rule.use else [rule]
        if len(result) > MAX_RULES:
            problem = f"has more than the limit of {MAX_RULES:,} entries, with those of its sets"
            raise InvalidInputError(problem, field="egress")
    return (*result,)


def expanded_once(rules: Rules, sets: RuleSets) -> Rules:
    """Is `expanded` for the node's or an agent's rules, which `LayerCache` knows by identity."""
    with _lock:
        known = _recent.pop(key := (id(rules), id(sets)), None)
    known = known or (rules, sets, expanded(rules, sets))
    with _lock:
        _recent[key] = known
        if len(_recent) > _REMEMBERED:
            del _recent[next(iter(_recent))]
    return known[2]
