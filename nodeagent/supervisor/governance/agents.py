"""Setting and removing agents' policies."""

import asyncio
import contextlib
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from nodeagent.model.decode import suggestion, written
from nodeagent.model.errors import (
    ConflictError,
    InvalidInputError,
    NodeagentError,
    NotFoundError,
    UnauthorizedError,
    VolumeError,
    quoted,
)
from nodeagent.model.governance import AgentPolicy, PolicyChange
from nodeagent.model.spec import Spec
from nodeagent.policy import weakening
from nodeagent.supervisor.audit.changes import change_fields
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.governance.enforcement import Enforcer
from nodeagent.supervisor.node.launch_planner import LaunchPlanner
from nodeagent.supervisor.planning.egress_plan import refuse_shadowed
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.storage import Storage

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
        if not (policy := await self._planner.policy_of(agent)):
            raise NotFoundError(f"the agent {agent} has no policy")
        return policy

    async def all(self) -> list[AgentPolicy]:
        def read() -> list[AgentPolicy]:
            return [*filter(None, map(self._listed, self._storage.layout.agents()))]

        return await self._storage.run(read)

    async def change(self, proposal: Proposal) -> PolicyChange:
        """Returns once this node's sandboxes are under it."""
        self._check(proposal.spec or Spec())
        version, before, is_damaged = await self._storage.run(self._latest, proposal.agent)
        if proposal.if_version not in (None, version if before else 0):
            raise ConflictError(f"the policy is now at version {version}", field="if_version")
        if proposal.removes and not (before or is_damaged):
            raise NotFoundError(f"the agent {proposal.agent} has no policy")
        after = _next_policy(proposal, before, version + 1)
        kept = None if proposal.removes else after
        ways = await asyncio.to_thread(self._weakenings, before, kept)
        ways += ["the policy before it cannot be read"] * is_damaged
        fields = change_fields(
            "agent", _as_written(before), _as_written(kept), ways, proposal.reason
        )
        who = {"actor": proposal.actor, "agent": proposal.agent}
        record = partial(
            self._trail.record, "config.update", **who, **fields, version=after.version
        )
        store = partial(self._storage.policies.store, after, removed=proposal.removes)
        if ways:
            _require_may_weaken(proposal, ways)
            async with (receipt := record()).before(synced=True):
                await self._storage.run(store)
        else:
            await self._storage.run(store)
            receipt = record()
        self._planner.invalidate()
        with contextlib.suppress(NodeagentError):  # The change stands, and both are tried again.
            for stopped in await self._enforcer.enforce():
                await stopped.wait()
            await receipt.synced()
        return PolicyChange(after.version, tuple(fields["weakenings"]))

    def _listed(self, agent: str) -> AgentPolicy | None:
        """Shows a damaged policy as disabled, which in effect it is."""
        version, policy, is_damaged = self._latest(agent)
        if is_damaged:
            return AgentPolicy(agent, Spec(), True, version, datetime.now(UTC), "", "it is damaged")
        return policy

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

    def _latest(self, agent: str) -> tuple[int, AgentPolicy | None, bool]:
        self._storage.layout.check_format()
        try:
            return *self._storage.policies.latest(agent), False
        except VolumeError:
            return self._storage.policies.version(agent), None, True

    def _weakenings(self, before: AgentPolicy | None, after: AgentPolicy | None) -> list[str]:
        host, config = self._settings.host, self._settings.config
        return [*weakening.of_agent(before, after, host.tiers, config)]


def _require_may_weaken(proposal: Proposal, ways: list[str]) -> None:
    how = "; ".join(ways[:_SHOWN_WAYS]) + "; and more" * (len(ways) > _SHOWN_WAYS)
    if not proposal.may_weaken:
        raise UnauthorizedError(
            f"{proposal.actor} lacks weaken, and this loosens the policy: {how}"
        )
    if not proposal.reason.strip():
        raise InvalidInputError(f"is needed, since this loosens the policy: {how}", field="reason")


def _next_policy(proposal: Proposal, before: AgentPolicy | None, version: int) -> AgentPolicy:
    spec = proposal.spec if proposal.spec is not None else before.spec if before else Spec()
    disabled = bool(before and before.disabled) if proposal.disabled is None else proposal.disabled
    when = datetime.now(UTC)
    return AgentPolicy(
        proposal.agent, spec, disabled, version, when, proposal.actor, proposal.reason
    )


def _as_written(policy: AgentPolicy | None) -> object:
    return policy and written(policy.spec) | ({"disabled": True} if policy.disabled else {})
