"""Holds live sandboxes to the policy and the config as they now are."""

import asyncio
from dataclasses import replace

from nodeagent.model.errors import NodeagentError
from nodeagent.model.governance import AgentPolicy
from nodeagent.supervisor.node.registry import SandboxRegistry
from nodeagent.supervisor.planning.host import Survey, named_paths, survey
from nodeagent.supervisor.planning.tightening import require_still_allowed
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.sandbox import Sandbox
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.storage import Storage


class Enforcer:
    """The enforcer tightens or stops each live sandbox whose policy or config has changed."""

    def __init__(
        self, settings: LiveSettings, sandboxes: SandboxRegistry, storage: Storage
    ) -> None:
        self._settings = settings
        self._sandboxes = sandboxes
        self._storage = storage
        self._one_at_a_time = asyncio.Lock()

    async def enforce(self) -> list[Sandbox]:
        """Stops those whose policy cannot be read or applied, and returns them as they stop."""
        async with self._one_at_a_time:
            sandboxes = self._sandboxes.live()
            if not sandboxes:
                return []
            agents = {each.summary.agent for each in sandboxes}
            policies = await self._storage.run(lambda: {a: self._read(a) for a in agents})
            stopped = await asyncio.gather(
                *(
                    self._revise(each, policy)
                    for each in sandboxes
                    if (policy := policies[each.summary.agent]) != each.context.policy
                    or each.context.config is not self._settings.config
                )
            )
        return [*filter(None, stopped)]

    def _read(self, agent: str) -> AgentPolicy | NodeagentError | None:
        try:
            return self._storage.policies.latest(agent)[1] if agent else None
        except NodeagentError as error:
            return error

    async def _revise(
        self, sandbox: Sandbox, policy: AgentPolicy | NodeagentError | None
    ) -> Sandbox | None:
        host, paths = self._settings.host, named_paths(sandbox.context.workload.spec)
        try:
            if isinstance(policy, NodeagentError):
                raise policy
            context = replace(sandbox.context, policy=policy, config=self._settings.config)
            found = await asyncio.to_thread(survey, paths, host) if paths else Survey()
            require_still_allowed(context, sandbox.summary.isolation.network_stack, host, found)
            await sandbox.revise(context)
        except NodeagentError as error:
            # With no grace, in which it would keep what it may no longer have.
            sandbox.stop(outcomes.stopped(f"stopped by a change of policy: {error}"), 0)
            return sandbox
        return None
