"""Looks up what the pure planner needs to know, and has it plan a workload."""

from collections import Counter
from dataclasses import replace

from nodeagent.model.governance import AgentPolicy
from nodeagent.model.plan import Plan
from nodeagent.model.spec import Spec, Workload
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.planning.host import Survey, named_paths, survey
from nodeagent.supervisor.planning.planner import make_plan, under_policy
from nodeagent.supervisor.planning.tightening import LaunchContext
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.policies import latest_policy
from nodeagent.supervisor.storage.storage import Storage

_FEW_ENTRIES = 100


class LaunchPlanner:
    """This plans a workload under the config, its agent's policy and the host as they now are."""

    def __init__(self, settings: LiveSettings, storage: Storage) -> None:
        self._settings = settings
        self._storage = storage
        self._changes = Counter[str | None]()
        """This counts the changes of each team's policies, and under None those of the config."""

    def revision(self, team: str) -> tuple[int, int]:
        """Returns a value that changes whenever the team's earlier plans may no longer hold."""
        return self._changes[None], self._changes[team]

    def invalidate(self, agent: str = "") -> None:
        """Notes that this node has changed the agent's policy, or else taken up a new config."""
        self._changes[self.team_of(agent) if agent else None] += 1

    def team_of(self, agent: str) -> str:
        return self._settings.config.team_of(agent)

    async def policy_of(self, agent: str) -> AgentPolicy | None:
        return (await latest_policy(self._storage, agent))[1] if agent else None

    async def under_policy(self, workload: Workload) -> Workload:
        policy = await self.policy_of(workload.agent)
        config, host = self._settings.config, self._settings.host
        is_large = _is_large(workload.spec) or bool(policy and _is_large(policy.spec))
        return await fair_share.run_if(is_large, under_policy, workload, policy, config, host)

    async def plan(self, workload: Workload) -> Plan:
        return (await self.context_for(workload)).plan

    async def context_for(self, workload: Workload) -> LaunchContext:
        policy = await self.policy_of(workload.agent)
        host, config = self._settings.host, self._settings.config
        is_large = _is_large(workload.spec) or bool(policy and _is_large(policy.spec))
        workload = await fair_share.run_if(is_large, under_policy, workload, policy, config, host)
        paths = named_paths(workload.spec)
        found = await self._storage.run(survey, paths, host) if paths else Survey()
        if image := workload.spec.image:
            found = replace(found, image=await self._storage.run(self._storage.images.find, image))
        plan = await fair_share.run_if(is_large, make_plan, workload, policy, config, host, found)
        return LaunchContext(workload, plan, policy, config)


def _is_large(spec: Spec) -> bool:
    """Says, in a time that does not grow with it, whether planning it would hold others up."""
    rules = spec.egress or ()
    if len(rules) + len(spec.env) > _FEW_ENTRIES:
        return True
    return sum(len(rule.paths or ()) + len(rule.methods or ()) for rule in rules) > _FEW_ENTRIES
