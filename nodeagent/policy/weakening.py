"""This module tells whether a change lets a sandbox or a caller have more than before.

Each public function yields a description of every way in which the change loosens something, and
nothing if it does not. A change that cannot be shown to be safe counts as loosening.
"""

from collections.abc import Callable, Iterator
from math import inf
from typing import Any

from msgspec.structs import asdict, astuple, replace

from nodeagent.model.config import Config, Grant, Images, Network, NetworkStack, Secret, Team
from nodeagent.model.errors import NodeagentError
from nodeagent.model.governance import AgentPolicy
from nodeagent.model.spec import Rule, Spec, Tier, User
from nodeagent.policy import budgets, harness_bounds
from nodeagent.policy.bounds import GUARDS, Tiers, amounts_of, excesses, tier_of
from nodeagent.policy.rule_sets import NO_SETS, RuleSets, expanded
from nodeagent.policy.widening import widenings

_BOUNDS_WHILE_SET = ("image", "socket_only", "ephemeral", "review")
_FORBIDDEN_WHILE_FALSE = ("hibernate", "same_path", "awake_timeout_hibernates")


def of_agent(
    before: AgentPolicy | None, after: AgentPolicy | None, tiers: Tiers, config: Config
) -> Iterator[str]:
    """Judges a change to an agent's policy, where None means that it has none.

    An agent with no policy may have all that the node allows, unless the node admits only listed
    agents.
    """
    if after and not (before and tier_of(before.spec, tiers)):
        usual = config.defaults.tier or tiers.get(config.defaults.profile or "") or Tier.STANDARD
        if (tier := tier_of(after.spec, tiers)) and tier.weaker_than(usual):
            yield f"tier: a request that names none gets {tier}, not {usual}"
    if before is None:
        if after and config.only_listed_agents:
            yield "the agent is listed, so it may launch"
        if after and after.spec.user is User.ROOT:
            yield "user: a request that names none gets root"
    elif after is None:
        yield "its policy is removed"
    else:
        if before.disabled and not after.disabled:
            yield "the agent is enabled"
        yield from of_spec(before.spec, after.spec, tiers, config.rule_sets)


def of_spec(before: Spec, after: Spec, tiers: Tiers, sets: RuleSets = NO_SETS) -> Iterator[str]:
    """Judges a change to the spec in an agent's policy."""
    yield from (f"{field}: {problem}" for field, problem in excesses(after, before, tiers))
    lifted = [*amounts_of(before).keys() - amounts_of(after).keys()]
    lifted += [name for name in _BOUNDS_WHILE_SET if _is_lifted(before, after, name)]
    lifted += [f"labels.{key}" for key in before.labels.keys() - after.labels.keys()]
    lifted += harness_bounds.lifted(before, after)
    for name in _FORBIDDEN_WHILE_FALSE:
        if getattr(before, name) is False and getattr(after, name) is None:
            lifted.append(name)
    if before.explicit_wake and not after.explicit_wake:
        lifted.append("explicit_wake")
    if before.same_path is None and after.same_path:
        yield "same_path: a worktree's repository may be mounted"
    for name in GUARDS:
        dropped = {*(getattr(before, name) or ())} - {*(getattr(after, name) or ())}
        yield from (f"{name}: {glob} is no longer guarded" for glob in sorted(dropped))
    was, now = tier_of(before, tiers), tier_of(after, tiers)
    if was and (not now or (not after.tier and now.weaker_than(was))):
        lifted.append("tier")
    fit_for = tiers.get(before.profile or "")
    if _is_lifted(before, after, "profile") and not (fit_for and now and fit_for.weaker_than(now)):
        lifted.append("profile")
    yield from (f"{field}: is no longer bounded" for field in sorted(lifted))
    for host in budgets.new_exemptions(before, after, sets):
        yield f"budget: {host} may go uncounted"
    yield from (f"egress: {how}" for how in of_rules(before.egress or (), after.egress or (), sets))


def of_rules(before: tuple[Rule, ...], after: tuple[Rule, ...], sets: RuleSets) -> Iterator[str]:
    """Judges a change to a list of rules, under those sets."""
    try:
        rules = expanded(before, sets), expanded(after, sets)
    except NodeagentError:
        if after and after != before:
            yield "it cannot be compared, since a rule set is unknown"
        return
    yield from widenings(*rules)
    # Such a set adds nothing today, but the config may add to it.
    if added := {rule.use for rule in after if rule.use} - {rule.use for rule in before}:
        yield f"it follows the rule set {min(added)}"


def _is_lifted(before: Spec, after: Spec, name: str) -> bool:
    """Whether the field was set before, and no longer is."""
    return bool(asdict(before)[name]) and asdict(after)[name] is None


def of_config(before: Config, after: Config) -> Iterator[str]:
    """Judges a change to the node's config."""
    for name, now in asdict(after).items():
        was = asdict(before)[name]
        if name == "egress" and None not in (was, now):
            yield from (f"egress: {how}" for how in of_rules(was, now, after.rule_sets))
        elif was != now and not _IS_NO_LOOSER.get(name, lambda *_: False)(was, now):
            yield f"{name}: may allow more"


def _no_higher(was: Any, now: Any) -> bool:
    pairs = zip(astuple(was), astuple(now), strict=True)
    return all(most is None or (value is not None and value <= most) for most, value in pairs)


def _grants(callers: tuple[Grant, ...]) -> set[tuple[str, str, str | None, str | None]]:
    return {
        (grant.identity, permission, grant.team, agent)
        for grant in callers
        for permission in grant.permissions
        for agent in grant.agents or [None]
    }


def _fewer_callers(was: tuple[Grant, ...], now: tuple[Grant, ...]) -> bool:
    old = _grants(was)
    return all(
        any((identity, permission, t, a) in old for t in (team, None) for a in (agent, None))
        for identity, permission, team, agent in _grants(now)
    )


def _tighter_teams(was: dict[str, Team], now: dict[str, Team]) -> bool:
    """An agent that leaves a team escapes its quota, and one that joins gets its callers."""
    return all(
        name in now
        and {*now[name].agents} == {*old.agents}
        and _no_higher(old.quota, now[name].quota)
        for name, old in was.items()
    )


def _fewer_secrets(was: dict[str, Secret], now: dict[str, Secret]) -> bool:
    def is_narrower(old: Secret, new: Secret) -> bool:
        users, new_users = ({"*"} if each.agents is None else {*each.agents} for each in (old, new))
        return (
            replace(new, agents=old.agents, hosts=old.hosts, headers=old.headers, query=old.query)
            == old
            and ("*" in users or new_users <= users)
            and {*new.hosts} <= {*old.hosts}
            and {*new.headers} <= {*old.headers}
            and {*new.query} <= {*old.query}
        )

    return all(name in was and is_narrower(was[name], secret) for name, secret in now.items())


def _fewer_images(was: Images, now: Images) -> bool:
    """A login may open more of a registry, so only one that is taken away is safe."""
    allowed = {*was.registries, *(replace(each, login_file=None) for each in was.registries)}
    return now.max_size <= was.max_size and {*now.registries} <= allowed


def _fewer_rules(was: RuleSets, now: RuleSets) -> bool:
    """A set's denials also hold over the rules after it, so only plain allowances may go."""

    def is_narrower(old: tuple[Rule, ...], new: tuple[Rule, ...]) -> bool:
        kept = {*new}
        return new == (*(rule for rule in old if rule in kept or rule.deny or rule.governs),)

    return all(name in was and is_narrower(was[name], rules) for name, rules in now.items())


def _less_network(was: Network, now: Network) -> bool:
    same_otherwise = replace(now, private=was.private, ca_files=was.ca_files) == was
    return (
        same_otherwise and {*now.private} <= {*was.private} and {*now.ca_files} <= {*was.ca_files}
    )


_IS_NO_LOOSER: dict[str, Callable[[Any, Any], bool]] = {
    "allow_root": lambda _, now: not now,
    "audit": lambda was, now: now.stdout >= was.stdout and (now.keep or inf) >= (was.keep or inf),
    "callers": _fewer_callers,
    "ceilings": _no_higher,
    "drain": lambda *_: True,
    "egress": lambda was, _: was is None,
    "gvisor": lambda _, now: now.network is NetworkStack.OWN,
    "images": _fewer_images,
    "min_tier": lambda was, now: was.weaker_than(now),
    "mounts": lambda was, now: all(
        each in was or replace(each, writable=True) in was for each in now
    ),
    "network": _less_network,
    "only_listed_agents": lambda _, now: now,
    "overcommit": lambda was, now: now < was,
    "pool": lambda *_: True,
    "proxy": lambda *_: True,
    "retention": lambda *_: True,
    "rule_sets": _fewer_rules,
    "secrets": _fewer_secrets,
    "teams": _tighter_teams,
}
"""For each config key, this tells if a change is safe. Any change to another key loosens."""
