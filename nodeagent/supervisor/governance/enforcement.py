"""Holds live sandboxes to the policy and the config as they now are.

Each agent's policy is read, and each sandbox revised, by a task of its own, so that none waits for
another. What grows with a policy is done in threads that no caller can fill.
"""

import asyncio
import collections
import weakref
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from nodeagent.linux import aio
from nodeagent.model.config import Config
from nodeagent.model.errors import NodeagentError
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.governance.policy_watch import PolicyOrDamage, PolicyWatch
from nodeagent.supervisor.node.registry import SandboxRegistry
from nodeagent.supervisor.planning.host import Survey, named_paths, survey
from nodeagent.supervisor.planning.tightening import LaunchContext, require_still_allowed
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.sandbox import Sandbox
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.storage.threads import SharedThreads

T = TypeVar("T")


class _Revision(msgspec.Struct, frozen=True):
    """A revision brings one sandbox under a policy and a config, or stops it."""

    policy: PolicyOrDamage
    config: Config
    was_stopped: asyncio.Task[bool]


class Enforcer:
    """The enforcer tightens or stops each live sandbox whose policy or config has changed."""

    def __init__(
        self, settings: LiveSettings, sandboxes: SandboxRegistry, storage: Storage
    ) -> None:
        self._settings = settings
        self._sandboxes = sandboxes
        self._watch = PolicyWatch(storage)
        self._threads = SharedThreads()
        self._revisions: dict[Sandbox, _Revision] = {}
        """The latest of each live sandbox that has had one."""
        self._reading = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._planning = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._settled: tuple[list[Sandbox], Config, set[str]] | None = None
        """The sandboxes, the config and the agents, if the last poll found nothing to do."""
        self._failure: BaseException | None = None

    async def poll(self) -> None:
        """Starts what any change calls for, and raises what has failed since the last poll."""
        live, config = self._sandboxes.live(), self._settings.config
        if self._settled and self._settled[0] == live and self._settled[1] is config:
            by_agent, agents = None, self._settled[2]
        else:
            agents = (by_agent := self._by_agent(live)).keys() - {""}
        if (changed := await self._watch.changed(agents)) or by_agent is not None:
            self._settled = live, config, agents
            for agent, sandboxes in (by_agent or self._by_agent(live)).items():
                reading = self._watch.readings.get(agent)
                policy = reading.policy if reading else None
                if agent in changed or self._not_under(policy, sandboxes):
                    self._settled = None
                    if not _lock_of(self._reading, agent).locked():
                        self._spawn(agent, self._start_revisions(agent, sandboxes))
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    async def enforce(self, agent: str | None = None) -> list[Sandbox]:
        """Returns once the sandboxes of that agent, or of all, are under what is now stored.

        It stops those whose policy cannot be read or applied, and returns them as they stop.
        """
        by_agent = self._by_agent(self._sandboxes.live())
        by_agent = {a: group for a, group in by_agent.items() if agent in (None, a)}
        starting = [self._spawn(a, self._start_revisions(a, by_agent[a])) for a in by_agent]
        revisions = [each for task in starting for each in (await asyncio.shield(task)).items()]
        return [sandbox for sandbox, stopped in revisions if await asyncio.shield(stopped)]

    def _by_agent(self, live: list[Sandbox]) -> dict[str, list[Sandbox]]:
        by_agent = collections.defaultdict[str, list[Sandbox]](list)
        for sandbox in live:
            by_agent[sandbox.summary.agent].append(sandbox)
        for ended in [each for each in self._revisions if each.has_ended]:
            del self._revisions[ended]
        return by_agent

    def _not_under(self, policy: PolicyOrDamage, sandboxes: list[Sandbox]) -> list[Sandbox]:
        """Compares by identity, which costs the same for a policy of any size."""
        config, behind = self._settings.config, []
        for sandbox in sandboxes:
            latest = self._revisions.get(sandbox) or sandbox.context
            if latest.policy is not policy or latest.config is not config:
                behind.append(sandbox)
        return behind

    def _spawn(self, agent: str, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        def note_failure(task: asyncio.Task[T]) -> None:
            if not task.cancelled() and (failure := task.exception()):
                self._failure, self._settled = failure, None

        # Not the team's own account, or it could put its tightening off by keeping that busy.
        with fair_share.charged_to(f"enforcing for {self._settings.config.team_of(agent)}"):
            task = aio.spawn(work)
        task.add_done_callback(note_failure)
        return task

    async def _start_revisions(
        self, agent: str, sandboxes: list[Sandbox]
    ) -> dict[Sandbox, asyncio.Task[bool]]:
        """The sandboxes were listed before the read, so none is taken back to an older policy."""
        async with _lock_of(self._reading, agent):
            policy = await self._watch.read(agent) if agent else None
        config, revisions, self._settled = self._settings.config, self._revisions, None
        for sandbox in self._not_under(policy, sandboxes):
            revising = self._revise(sandbox, policy, config, revisions.get(sandbox))
            revisions[sandbox] = _Revision(policy, config, self._spawn(agent, revising))
        return {each: revisions[each].was_stopped for each in sandboxes if each in revisions}

    async def _revise(
        self, sandbox: Sandbox, policy: PolicyOrDamage, config: Config, earlier: _Revision | None
    ) -> bool:
        try:
            if isinstance(policy, NodeagentError):
                raise policy.with_traceback(None)
            before = earlier or sandbox.context
            context = replace(sandbox.context, policy=policy, config=config)
            is_same = before.config is config and await self._compute(
                sandbox, lambda: before.policy == policy
            )
            if not is_same:  # A stop does not wait for an earlier revision, which may be stuck.
                await self._require_allowed(sandbox, context)
            if earlier is not None:
                await asyncio.shield(earlier.was_stopped)
                if earlier.was_stopped.result():
                    return True
            if not is_same:
                await sandbox.revise(context)
        except NodeagentError as error:
            # With no grace, in which it would keep what it may no longer have.
            sandbox.stop(outcomes.stopped(f"stopped by a change of policy: {error}"), 0)
            return True
        except Exception:
            self._revisions.pop(sandbox, None)  # So that the next poll tries again.
            raise
        return False

    async def _require_allowed(self, sandbox: Sandbox, context: LaunchContext) -> None:
        host, stack = self._settings.host, sandbox.summary.isolation.network_stack
        found = Survey()
        if paths := named_paths(context.workload.spec):
            owner = "survey", fair_share.current_account()
            found = await self._threads.run(owner, lambda: survey(paths, host))
        await self._compute(sandbox, lambda: require_still_allowed(context, stack, host, found))

    async def _compute(self, sandbox: Sandbox, work: Callable[[], T]) -> T:
        """Runs it off the event loop, with one thread at a time for each agent."""
        async with _lock_of(self._planning, sandbox.summary.agent):
            return await self._threads.run(fair_share.current_account(), work)


def _lock_of(locks: weakref.WeakValueDictionary[str, asyncio.Lock], agent: str) -> asyncio.Lock:
    return locks.setdefault(agent, asyncio.Lock())
