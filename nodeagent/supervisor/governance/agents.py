"""Setting and removing agents' policies."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple

from nodeagent.model.decode import suggestion
from nodeagent.model.errors import (
    ConflictError,
    InvalidInputError,
    LimitError,
    NodeagentError,
    NotFoundError,
    UnauthorizedError,
    quoted,
)
from nodeagent.model.governance import AgentPolicy, PolicyChange
from nodeagent.model.spec import Spec
from nodeagent.model.units import MI, Size
from nodeagent.policy import weakening
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.audit.chain import Row
from nodeagent.supervisor.audit.changes import (
    change_fields,
    first_ways,
    is_large,
    policy_as_written,
)
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.governance.enforcement import Enforcer
from nodeagent.supervisor.node.launch_planner import LaunchPlanner
from nodeagent.supervisor.planning.egress_plan import refuse_shadowed
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.auditing import audited
from nodeagent.supervisor.storage.policies import latest_policy
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import policies
from nodeagent.supervisor.volume.policies import DamagedError, OnlyDisabled, StoredPolicy
from nodeagent.supervisor.volume_steps import step, to_the_end

MAX_TEAM_BYTES = 256 * MI
"""A team whose agents' versions take this much can store no large policy that is new or looser."""
_SHOWN_WAYS = 3


@dataclass(frozen=True)
class Proposal:
    """A proposal is a change that a caller asks for in one agent's policy."""

    agent: str
    actor: str
    may_weaken: bool
    reason: str
    if_version: int | None
    spec: Spec | None = None
    disabled: bool | None = None
    """Like `spec`, None leaves it as it is."""
    removes: bool = False


class _Current(NamedTuple):
    """This is what the volume has for an agent. A damaged policy is None."""

    version: int
    policy: AgentPolicy | None
    is_damaged: bool


class _Version(NamedTuple):
    """A version is a change that has been judged, and is ready to be stored."""

    policy: StoredPolicy
    removes: bool
    text: bytes
    fields: Row


class AgentPolicies:
    """This reads and changes agents' policies. A change that loosens one is audited first."""

    def __init__(
        self,
        settings: LiveSettings,
        planner: LaunchPlanner,
        enforcer: Enforcer,
        storage: Storage,
        trail: Trail,
    ) -> None:
        self._settings = settings
        self._planner = planner
        self._enforcer = enforcer
        self._storage = storage
        self._trail = trail

    async def get(self, agent: str) -> AgentPolicy:
        if not (policy := (await latest_policy(self._storage, agent))[1]):
            raise NotFoundError(f"the agent {agent} has no policy")
        return policy

    def listed(self, is_wanted: Callable[[str], bool]) -> Iterator[AgentPolicy | None]:
        """Yields for each agent in turn its policy, if it has one and is wanted. It may block."""
        self._storage.layout.check_format()
        for agent in self._storage.layout.agents():
            yield self._as_listed(agent) if is_wanted(agent) else None

    async def change(self, proposal: Proposal) -> PolicyChange:
        """Returns once this node's sandboxes are under it."""
        if proposal.spec:
            await fair_share.run_if(is_large(proposal.spec), self._check, proposal.spec)
        current = await self._current(proposal.agent)
        version, before, is_damaged = current
        if proposal.if_version not in (None, version if before else 0):
            raise ConflictError(f"the policy is now at version {version}", field="if_version")
        if not (before or is_damaged):
            if proposal.removes:
                raise NotFoundError(f"the agent {proposal.agent} has no policy")
            if proposal.spec is None and not proposal.disabled:
                if not self._settings.config.only_listed_agents:  # It is enabled already.
                    return PolicyChange(0, ())
                proposal = replace(proposal, spec=Spec())  # To enable it is to list it.
        specs = proposal.spec, before and before.spec
        new = await fair_share.run_if(is_large(*specs), self._judge, proposal, current)
        if ways := new.fields["weakenings"]:
            _require_may_weaken(proposal, ways)
        if len(new.text) > policies.LARGE_BYTES and (ways or not before):
            await self._require_room(proposal.agent, len(new.text))
        await self._store(new)
        return PolicyChange(new.policy.version, tuple(ways))

    async def _store(self, new: _Version) -> None:
        storage, policy = self._storage, new.policy
        fields = {"actor": policy.actor, "agent": policy.agent, **new.fields}
        async with audited(
            storage,
            self._trail,
            "config.update",
            storage.policies.path(policy.agent, policy.version),
            mark=policy.updated.isoformat(),
            version=policy.version,
            **fields,
        ) as change:
            async with change.once_recorded() if fields["weakening"] else contextlib.nullcontext():
                await storage.run(storage.policies.store, policy, new.text, removed=new.removes)
            change.record()
            self._planner.invalidate(policy.agent)
            with contextlib.suppress(NodeagentError):  # The change stands, and this is tried again.
                for stopped in await self._enforcer.enforce(policy.agent):
                    await stopped.wait()
        if policy.version > policies.ALWAYS_KEPT:
            with contextlib.suppress(NodeagentError):
                await step(storage.policies.remove_old_versions, policy.agent)

    async def _current(self, agent: str) -> _Current:
        storage = self._storage
        await storage.run(storage.layout.check_format)
        try:
            return _Current(*await latest_policy(storage, agent), False)
        except DamagedError:
            return _Current(await storage.run(storage.policies.version, agent), None, True)

    def _as_listed(self, agent: str) -> AgentPolicy | None:
        """Shows a damaged policy as disabled, which in effect it is."""
        try:
            return self._storage.policies.latest(agent)[1]
        except DamagedError:
            version = self._storage.policies.version(agent)
            return AgentPolicy(agent, Spec(), True, version, datetime.now(UTC), "", "it is damaged")

    def _check(self, spec: Spec) -> None:
        """It is not checked against the config, since other nodes on the volume have their own."""
        refuse_shadowed(spec.egress)
        for name, harness in spec.harnesses.items():
            harness.check(name)
        if spec.profile not in (None, *(profiles := self._settings.host.profiles)):
            problem = (
                f"{quoted(spec.profile)} is unknown; {suggestion(spec.profile or '', profiles)}"
            )
            raise InvalidInputError(problem, field="profile")

    def _judge(self, proposal: Proposal, current: _Current) -> _Version:
        before = current.policy
        after, removes = _next_policy(proposal, current)
        kept = None if removes else after
        ways = first_ways(self._weakenings(before, kept))
        ways += ["the policy before it cannot be read"] * current.is_damaged
        fields = change_fields(
            "agent", policy_as_written(before), policy_as_written(kept), ways, proposal.reason
        )
        return _Version(after, removes, policies.encode(after, removed=removes), fields)

    def _weakenings(self, before: AgentPolicy | None, after: AgentPolicy | None) -> Iterator[str]:
        """Apart from being disabled, an agent that is `OnlyDisabled` is one with no policy."""
        if isinstance(after, OnlyDisabled):
            return
        if isinstance(before, OnlyDisabled):
            if not (after and after.disabled):
                yield "the agent is enabled"
            before = None
        host, config = self._settings.host, self._settings.config
        yield from weakening.of_agent(before, after, host.tiers, config)

    async def _require_room(self, agent: str, size: int) -> None:
        """Each agent's versions are bounded, but a glob lets a caller name any number of agents."""
        team = self._settings.config.team_of(agent)
        for frees_space in (False, True):
            (used,) = await to_the_end(self._bytes_of(team, frees_space))
            if used + size <= MAX_TEAM_BYTES:
                return
        whose = f"the team {team}" if team else "the agents that are in no team"
        raise LimitError(
            f"the policies of {whose} would be over their limit of {Size(MAX_TEAM_BYTES)} on the "
            "volume; make this one smaller, or remove others and try again in a minute"
        )

    def _bytes_of(self, team: str, frees_space: bool) -> Iterator[int | None]:
        config, stored, used = self._settings.config, self._storage.policies, 0
        for agent in self._storage.layout.agents():
            if config.team_of(agent) == team:
                if frees_space:
                    stored.empty_superseded(agent)
                used += stored.size(agent)
            yield None
        yield used


def _require_may_weaken(proposal: Proposal, ways: list[str]) -> None:
    how = "; ".join(ways[:_SHOWN_WAYS]) + "; and more" * (len(ways) > _SHOWN_WAYS)
    if not proposal.may_weaken:
        raise UnauthorizedError(
            f"{proposal.actor} lacks weaken, and this loosens the policy: {how}"
        )
    if not proposal.reason.strip():
        raise InvalidInputError(f"is needed, since this loosens the policy: {how}", field="reason")


def _next_policy(proposal: Proposal, current: _Current) -> tuple[StoredPolicy, bool]:
    """Returns the next version, and whether that leaves the agent with no policy."""
    version, before, is_damaged = current
    spec = proposal.spec if proposal.spec is not None else before.spec if before else Spec()
    disabled = bool(before and before.disabled) if proposal.disabled is None else proposal.disabled
    had_no_spec = isinstance(before, OnlyDisabled) or not (before or is_damaged)
    has_no_spec = had_no_spec and proposal.spec is None
    removes = proposal.removes or (has_no_spec and not disabled)
    kind = OnlyDisabled if has_no_spec and not removes else StoredPolicy
    when, actor = datetime.now(UTC), proposal.actor
    return kind(proposal.agent, spec, disabled, version + 1, when, actor, proposal.reason), removes
